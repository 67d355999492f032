//! When a job that states its memory may start: once the forecast leaves that much for batch.
//!
//! Jobs wait in order of level and then of age. One that would not fit even with no other batch
//! holds nobody up. Users' jobs never hold up root's, but for the memory that they really use.

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use colo_common::units::format_bytes;

use crate::{
    model::jobs::Job,
    policy::{lend::Offer, whole},
};

/// A job that has not asked for this long has given up its place.
const SILENCE: Duration = Duration::from_secs(10);

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Start,
    Wait(String),
    Never(String),
}

struct Waiter {
    job: Job,
    since: Duration,
    asked: Duration,
    reason: String,
}

/// By path.
#[derive(Default)]
pub struct Queue(BTreeMap<String, Waiter>);

impl Queue {
    pub fn forget_silent(&mut self, now: Duration) {
        self.0.retain(|_, waiter| now < waiter.asked + SILENCE);
    }

    /// Each with its path, and the reason.
    pub fn waiting(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(path, waiter)| (path.as_str(), waiter.reason.as_str()))
    }

    /// `running` are the jobs that have a cgroup, each with the bytes that it uses.
    pub fn ask(
        &mut self,
        now: Duration,
        job: &Job,
        memory: &Offer,
        running: &[(Job, u64)],
    ) -> Verdict {
        self.forget_silent(now);
        let (path, need) = (job.path(), job.memory_bytes().unwrap_or(0));
        let since = self.0.remove(&path).map_or(now, |waiter| waiter.since);
        let most = whole(memory.supply.capacity - memory.reserve);
        if need > most {
            let (need, most) = (format_bytes(need), format_bytes(most));
            return Verdict::Never(format!(
                "{need} will never fit, since this machine lends {most} at most: ask for less"
            ));
        }
        let is_root = |job: &Job| job.place.owner() == 0;
        let counts = |other: &Job| is_root(other) || !is_root(job);
        let (mut limits, mut unused) = (0_u64, 0_u64);
        for (other, used) in running.iter().filter(|(other, _)| other != job && counts(other)) {
            let limit =
                other.memory_bytes().filter(|_| !self.0.contains_key(&other.path())).unwrap_or(0);
            (limits, unused) =
                (limits.saturating_add(limit), unused.saturating_add(limit.saturating_sub(*used)));
        }
        // The offer's figure for batch is a moment older than those of the jobs.
        let booked = whole(memory.supply.batch).saturating_add(unused).max(limits);
        let allowance = whole(memory.allowance);
        let turn = |job: &Job, since| (!is_root(job), Reverse(job.level), since);
        let ahead =
            self.0.values().filter(|waiter| turn(&waiter.job, waiter.since) < turn(job, since));
        let ahead =
            ahead.filter_map(|waiter| waiter.job.memory_bytes()).filter(|need| *need <= allowance);
        let (room, promised) =
            (allowance.saturating_sub(booked), ahead.fold(0, u64::saturating_add));
        if need <= room.saturating_sub(promised) {
            return Verdict::Start;
        }
        let mut reason =
            format!("it needs {}, and {} can be lent", format_bytes(need), format_bytes(room));
        if promised > 0 {
            reason += &format!("; jobs ahead of it need {}", format_bytes(promised));
        }
        self.0.insert(path, Waiter { job: job.clone(), since, asked: now, reason: reason.clone() });
        Verdict::Wait(reason)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{
        policy::lend::Supply,
        profile::forecast::{Forecast, Method},
    };

    const MIB: f64 = (1 << 20) as f64;

    /// Of a machine that lends 900 MiB at most, and 600 now.
    fn offer(batch_mib: f64) -> Offer {
        let forecast = Forecast { bound: 300.0 * MIB, expected: 0.0, method: Method::Trees };
        let supply =
            Supply { capacity: 1000.0 * MIB, online: 0.0, batch: batch_mib * MIB, forecast };
        Offer { supply, reserve: 100.0 * MIB, allowance: 600.0 * MIB, lendable: 0.0 }
    }

    fn job(uid: u32, pid: i32, mib: u64) -> Job {
        Job { memory_mib: Some(mib), ..Job::sample(uid, pid) }
    }

    #[test]
    fn a_large_job_keeps_its_place_unless_it_could_not_fit_or_falls_silent() {
        let (mut queue, at) = (Queue::default(), Duration::from_secs);
        let mut starts = |second, job: Job, batch| {
            queue.ask(at(second), &job, &offer(batch), &[]) == Verdict::Start
        };
        assert!(!starts(0, job(0, 1, 700), 0.0) && starts(1, job(0, 2, 100), 0.0));
        assert!(!starts(2, job(0, 3, 500), 300.0) && !starts(3, job(0, 4, 100), 300.0));
        assert!(starts(13, job(0, 4, 100), 300.0));
        assert!(matches!(queue.ask(at(14), &job(0, 5, 901), &offer(0.0), &[]), Verdict::Never(_)));
    }

    #[test]
    fn room_that_a_user_does_not_use_holds_up_other_users_but_not_root() {
        let idle = [(job(7, 1, 600), 0)];
        let ask = |uid| Queue::default().ask(Duration::ZERO, &job(uid, 2, 300), &offer(0.0), &idle);
        assert_eq!(ask(0), Verdict::Start);
        assert_eq!(ask(8), Verdict::Wait("it needs 300 MiB, and 0 B can be lent".into()));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn room_is_never_given_twice(needs in prop::collection::vec((1..700_u64, 0..=100_u64), 1..20)) {
            let (mut queue, mut running) = (Queue::default(), Vec::new());
            for ((mib, percent_used), pid) in needs.into_iter().zip(1..) {
                let job = job(0, pid, mib);
                if queue.ask(Duration::ZERO, &job, &offer(0.0), &running) == Verdict::Start {
                    running.push((job, (mib << 20) * percent_used / 100));
                }
            }
            prop_assert!(running.iter().filter_map(|(job, _)| job.memory_mib).sum::<u64>() <= 600);
        }
    }
}
