//! Samples the disks, and holds batch's `io.max` on those where it harms online work.
//!
//! A cgroup's files are read only after some disk has completed IO.

use std::{collections::BTreeMap, time::Duration};

use colo_core::{
    model::{Cgroup, Device, Feature, FeatureName, IoLimit, Knob, Knobs, Member, Setting, cgroup},
    policy::io::limit::{Limiter, MIN_REQUEST, Sample, weight},
};

use super::blocked::Blocked;
use crate::{
    actuator::{FastOutcome, TransientPlan},
    controllers::{Controller, Fast, FastReport, Status, Survey, TICK, Tick},
    input::Watched,
    kernel::{
        NodeView,
        disks::Disk,
        io::{Counters, Flows, merge},
        pressure::{Pressure, Resource},
    },
};

/// The least time between two samples that each cgroup and device adds.
const PER_CGROUP: Duration = Duration::from_millis(8);
const PER_DEVICE: Duration = Duration::from_millis(2);
/// How long a batch workload keeps its part of a disk's rate after its last IO there.
const KEEP_PART: Duration = Duration::from_secs(35);
/// The least bytes and requests a second that any workload is left. The kernel refuses 1.
const LEAST: (u64, u64) = (2 * MIN_REQUEST, 2);

#[derive(Default)]
struct Contest {
    limiter: Limiter,
    /// By batch cgroup id and device: when it last sent IO to this disk that way.
    users: BTreeMap<(u64, Device), Duration>,
}

impl Contest {
    /// The batch workloads that use the disk, and the sum of their levels.
    fn sharers<'a>(&self, batch: &'a [Member]) -> (Vec<&'a Member>, u64) {
        let sharers: Vec<_> = batch.iter().filter(|it| self.devices(it).next().is_some()).collect();
        let levels = sharers.iter().map(|it| level(it)).sum();
        (sharers, levels)
    }

    /// A volume that has left the disk goes at once: its number may come back on another.
    fn forget_users(&mut self, now: Duration, disk: &Disk) {
        let is_here = |device: &Device| *device == disk.device || disk.above.contains_key(device);
        self.users.retain(|(_, device), at| now < *at + KEEP_PART && is_here(device));
    }

    fn devices(&self, member: &Member) -> impl Iterator<Item = Device> {
        let id = member.cgroup.id;
        let all = (id, Device(0, 0))..=(id, Device(u32::MAX, u32::MAX));
        self.users.range(all).map(|((_, device), _)| *device)
    }
}

#[derive(Default)]
pub(in crate::controllers) struct Limits {
    sampled: Option<(Duration, Counters)>,
    /// By cgroup id.
    cgroups: BTreeMap<u64, Counters>,
    /// By online cgroup id: the milliseconds for which it had been blocked on IO, at its last IO.
    blocked: BTreeMap<u64, u64>,
    contests: BTreeMap<Device, Contest>,
    /// By path: the rates that objectives ask for, each with its evidence.
    asked: BTreeMap<String, (u64, String)>,
    knobs: Knobs,
    waiters: Blocked,
    /// Whether they are lifted, since online work is blocked behind them.
    gives_way: bool,
}

impl Controller<Fast> for Limits {
    const FEATURES: &[&str] = &[];
    const SWITCH: Option<FeatureName> = Some(FeatureName::Io);

    fn probe(_: &Survey) -> Vec<Feature> {
        Vec::new()
    }

    fn plan(&mut self, tick: &mut Tick, plan: &mut TransientPlan) {
        let Watched { disks, batch, online } = &tick.input.io;
        if disks.is_empty() || batch.is_empty() {
            return *self = Self::default();
        }
        let count = |items: usize| u32::try_from(items).unwrap_or(u32::MAX);
        let is_due = self.sampled.as_ref().is_none_or(|(at, all)| {
            let rest =
                PER_CGROUP * count(batch.len() + online.len()) + PER_DEVICE * count(all.0.len());
            tick.now >= *at + rest.max(TICK / 2)
        });
        if is_due {
            self.sample(tick);
        }
        if is_due || tick.news.is_new_input || plan.disk_limits != self.asked {
            self.asked.clone_from(&plan.disk_limits);
            self.knobs = self.limits(tick);
        }
        self.gives_way = self.waiters.tick(tick, !self.knobs.is_empty(), &mut plan.actions);
    }

    /// Limits wait for this phase, since none is put on the released holder of a lock.
    fn revise(&mut self, _: &mut Tick, plan: &mut TransientPlan) {
        let holds = |path: &str| {
            !self.gives_way && !plan.released.iter().any(|holder| cgroup::is_within(holder, path))
        };
        let mut knobs = self.knobs.clone();
        knobs.retain(|_, setting| holds(&setting.workload));
        plan.settings.extend(knobs);
    }

    fn report(&mut self, _: &FastOutcome, _: &mut FastReport) -> Status {
        Status::default()
    }
}

impl Limits {
    fn sample(&mut self, tick: &Tick) {
        let (now, watched, config) = (tick.now, &tick.input.io, &tick.input.config.io);
        let Some(all) = Counters::of_disks() else { return };
        let (length, completed) = match &self.sampled {
            Some((at, earlier)) => (now.saturating_sub(*at), all.since(earlier)),
            None => <_>::default(),
        };
        let is_busy = watched.disks.iter().any(|disk| completed.0.contains_key(&disk.device));
        let sent =
            if is_busy || self.sampled.is_none() { self.sent(watched) } else { <_>::default() };
        self.sampled = Some((now, all));
        let blocked =
            self.blocked(tick.node, watched.online.iter().filter(|it| sent.contains_key(&it.id)));

        self.contests.retain(|device, _| watched.disks.iter().any(|it| it.device == *device));
        for disk in watched.disks.iter().filter(|disk| disk.is_timed) {
            let contest = self.contests.entry(disk.device).or_default();
            let of_online = |cgroup: &Cgroup| {
                sent.get(&cgroup.id).map(|it| it.reaching(disk, &watched.disks)).unwrap_or_default()
            };
            // Batch is limited on each layer, so its busiest one counts.
            let of = |cgroup: &Cgroup| {
                let layers = sent.get(&cgroup.id).into_iter();
                let layers = layers.flat_map(|sent| disk.stack().map(|it| sent.get(it)));
                layers.fold(Flows::default(), |most, it| merge(most, it, u64::max))
            };
            for (member, sent) in
                watched.batch.iter().filter_map(|it| Some((it, sent.get(&it.cgroup.id)?)))
            {
                let used = disk.stack().filter(|device| sent.0.contains_key(device));
                contest.users.extend(used.map(|device| ((member.cgroup.id, device), now)));
            }
            contest.forget_users(now, disk);

            let (sharers, levels) = contest.sharers(&watched.batch);
            let sum = |sum, flows| merge(sum, flows, u64::saturating_add);
            let demands =
                sharers.iter().map(|it| weight(of(&it.cgroup)).saturating_mul(levels) / level(it));
            let here = blocked.iter().filter(|(cgroup, _)| weight(of_online(cgroup)) > 0);
            let sample = Sample {
                length,
                disk: completed.get(disk.device),
                online: watched.online.iter().map(of_online).fold(Flows::default(), sum),
                batch: sharers.iter().map(|it| of(&it.cgroup)).fold(Flows::default(), sum),
                blocked: here.map(|(_, millis)| millis).sum(),
                demand: demands.max().unwrap_or_default(),
            };
            self.waiters.written.0 += sample.online[1].bytes;
            self.waiters.written.1 += sample.batch[1].bytes;
            contest.limiter.observe(now, &sample, config);
        }
    }

    /// By cgroup id: what each has sent since it was last read.
    fn sent(&mut self, watched: &Watched) -> BTreeMap<u64, Counters> {
        let cgroups = watched.batch.iter().map(|it| &it.cgroup).chain(&watched.online);
        let read = cgroups.filter_map(|it| Some((it.id, Counters::of_cgroup(it)?))).collect();
        let earlier = std::mem::replace(&mut self.cgroups, read);
        let sent =
            self.cgroups.iter().filter_map(|(id, now)| Some((*id, now.since(earlier.get(id)?))));
        sent.filter(|(_, sent)| !sent.0.is_empty()).collect()
    }

    /// For how many milliseconds each has been blocked on IO since it was last read. Nothing
    /// without PSI.
    fn blocked<'a>(
        &mut self,
        node: &NodeView,
        cgroups: impl Iterator<Item = &'a Cgroup>,
    ) -> Vec<(&'a Cgroup, u64)> {
        self.blocked.retain(|id, _| self.cgroups.contains_key(id));
        let since = |cgroup: &'a Cgroup| {
            let total =
                u64::try_from(Pressure::read(&node.cgroup(cgroup), Resource::Io)?.some.as_millis())
                    .ok()?;
            Some((cgroup, total.saturating_sub(self.blocked.insert(cgroup.id, total)?)))
        };
        cgroups.filter_map(since).collect()
    }

    fn limits(&self, tick: &Tick) -> Knobs {
        let Watched { disks, batch, .. } = &tick.input.io;
        // A device that spans several disks gets the least of their rates.
        let mut rates = BTreeMap::new();
        for disk in disks {
            let Some(contest) = self.contests.get(&disk.device) else { continue };
            let shared = contest.limiter.limit(&tick.input.config.io);
            let (sharers, levels) = contest.sharers(batch);
            for member in sharers {
                let part = shared.map(|(rate, why)| {
                    (
                        rate / levels * level(member),
                        format!("{why}; from here the rate follows that latency"),
                    )
                });
                let asked = self.asked.get(&member.path).cloned();
                let Some((part, why)) = part.into_iter().chain(asked).min() else { continue };
                let part = part.max(LEAST.0);
                for device in contest.devices(member) {
                    let candidate = (part, member, disk, why.clone());
                    let held = rates.entry((&member.path, device)).or_insert(candidate.clone());
                    if part < held.0 {
                        *held = candidate;
                    }
                }
            }
        }
        let mut knobs = Knobs::new();
        for ((_, device), (bytes, member, disk, why)) in rates {
            // The kernel takes `u32::MAX` requests to mean no limit.
            let requests = (bytes / MIN_REQUEST).clamp(LEAST.1, u64::from(u32::MAX - 1));
            let action =
                format!("limited its IO on {} to {:.1} MB/s", disk.name, bytes as f64 / 1e6);
            for (limit, most) in [
                (IoLimit::Rbps, bytes),
                (IoLimit::Wbps, bytes),
                (IoLimit::Riops, requests),
                (IoLimit::Wiops, requests),
            ] {
                let knob = Knob::IoMax(device, limit);
                let own = tick.original_value(&member.cgroup, knob);
                if own.is_some_and(|own| own.parse::<u64>().ok().is_none_or(|own| most < own)) {
                    let setting = Setting {
                        workload: member.path.clone(),
                        value: most.to_string(),
                        action: action.clone(),
                        evidence: why.clone(),
                    };
                    knobs.insert((member.cgroup.clone(), knob), setting);
                }
            }
        }
        knobs
    }
}

fn level(member: &Member) -> u64 {
    member.level.map_or(1, |level| level.get().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_removed_volume_is_no_longer_limited() {
        let (kept, removed, now) = (Device(253, 0), Device(253, 1), Duration::ZERO);
        let disk = Disk { above: [(kept, "dm-0".into())].into(), ..Disk::sample("sda", 0) };
        let member = Member::sample("job", 3);
        let users = [disk.device, kept, removed].map(|it| ((member.cgroup.id, it), now));
        let mut contest = Contest { users: users.into(), ..Contest::default() };
        contest.forget_users(now, &disk);
        assert_eq!(Vec::from_iter(contest.devices(&member)), [disk.device, kept]);
        contest.forget_users(KEEP_PART, &disk);
        assert!(contest.users.is_empty());
    }
}
