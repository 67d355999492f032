//! Each service's latest requests, and its last hours minute by minute. It is kept only in memory.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use super::windows::Reading;
use crate::{
    model::latency::{Latency, Requests},
    policy::harm::Waits,
};

/// The latest requests are those of the last three slices, and of the one in progress.
const SLICE: Duration = Duration::from_secs(20);
const SLICES: usize = 3;
pub const KEPT: Duration = Duration::from_secs(6 * 3600);
/// Past this many, a further workload has no minutes.
const MAX_WORKLOADS: usize = 256;

/// What one online workload went through in a minute.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Minute {
    /// When it ended, in Unix seconds.
    pub end: i64,
    pub requests: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub p50_ns: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub p99_ns: Option<u64>,
    /// How long it waited for a CPU behind batch, and behind whom for longest.
    pub waited_ns: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub behind: Option<Arc<str>>,
}

#[derive(Default)]
pub struct History {
    /// The newest first.
    slices: VecDeque<Reading>,
    /// How many have ended since the last minute did.
    ended: usize,
    /// In this minute: nanoseconds by victim and culprit.
    waits: BTreeMap<String, BTreeMap<String, u64>>,
    minutes: BTreeMap<String, VecDeque<Minute>>,
}

impl History {
    /// `time` is in Unix seconds.
    pub fn add(&mut self, reading: &Reading, time: i64) {
        if self.slices.front().is_some_and(|slice| slice.span >= SLICE) {
            self.ended += 1;
            if self.ended == SLICES {
                self.end_minute(time);
            }
            self.slices.truncate(SLICES);
            self.slices.push_front(Reading::default());
        } else if self.slices.is_empty() {
            self.slices.push_front(Reading::default());
        }
        self.slices[0] += reading;
        self.slices[0].batch.clear();
    }

    /// Takes one tick's waits, by victim.
    pub fn add_waits(&mut self, waits: &BTreeMap<String, Waits>) {
        for (victim, culprits) in waits.iter().filter(|_| !self.slices.is_empty()) {
            let totals = self.waits.entry(victim.clone()).or_default();
            for (culprit, blamed) in culprits {
                *totals.entry(culprit.clone()).or_default() += blamed.total();
            }
        }
    }

    /// While nothing is measured, no request is recent.
    pub fn pause(&mut self, time: i64) {
        if !self.slices.is_empty() {
            self.ended += 1;
            self.end_minute(time);
            self.slices.clear();
        }
    }

    fn of(&self, path: &str, slices: usize) -> Latency {
        let slices = self.slices.iter().take(slices);
        let requests = Requests::sum(slices.clone().filter_map(|slice| slice.requests.get(path)));
        requests.summary(slices.map(|slice| slice.span).sum())
    }

    /// Of the last minute or a little more. `None` while nothing is measured.
    pub fn latest(&self, path: &str) -> Option<Latency> {
        (!self.slices.is_empty()).then(|| self.of(path, SLICES + 1))
    }

    fn this_minute(&self, path: &str, slices: usize, end: i64) -> Option<Minute> {
        let (latency, culprits) = (self.of(path, slices), self.waits.get(path));
        let culprits = culprits.into_iter().flatten();
        let minute = Minute {
            end,
            requests: latency.requests.try_into().unwrap_or(u32::MAX),
            p50_ns: latency.p50_ns,
            p99_ns: latency.p99_ns,
            waited_ns: culprits.clone().map(|(_, waited)| waited).sum(),
            behind: culprits.max_by_key(|(_, waited)| **waited).map(|(path, _)| (**path).into()),
        };
        (minute.requests > 0 || minute.waited_ns > 0).then_some(minute)
    }

    fn paths(&self) -> Vec<String> {
        let served = self.slices.iter().flat_map(|slice| slice.requests.keys());
        let mut paths: Vec<_> =
            served.chain(self.waits.keys()).chain(self.minutes.keys()).cloned().collect();
        paths.sort();
        paths.dedup();
        paths
    }

    fn end_minute(&mut self, time: i64) {
        for path in self.paths() {
            let Some(mut minute) = self.this_minute(&path, self.ended, time) else { continue };
            if self.minutes.len() < MAX_WORKLOADS || self.minutes.contains_key(&path) {
                let minutes = self.minutes.entry(path).or_default();
                if let Some(last) = minutes.back().filter(|last| last.behind == minute.behind) {
                    // One copy of the name serves both.
                    minute.behind.clone_from(&last.behind);
                }
                minutes.push_back(minute);
            }
        }
        self.minutes.retain(|_, minutes| {
            // By distance, so that a clock that is put back does not keep them for longer.
            minutes.retain(|minute| minute.end.abs_diff(time) < KEPT.as_secs());
            !minutes.is_empty()
        });
        (self.ended, self.waits) = <_>::default();
    }

    /// The oldest first, up to the one in progress. Minutes in which nothing happened are left out.
    pub fn minutes(&self, path: &str, time: i64) -> Vec<Minute> {
        let ended = self.minutes.get(path).into_iter().flatten().cloned();
        ended.chain(self.this_minute(path, self.ended + 1, time)).collect()
    }

    /// By victim: the minutes in which it waited longest behind this workload.
    pub fn victims_of(&self, culprit: &str, time: i64) -> BTreeMap<String, Vec<Minute>> {
        let victims = self.paths().into_iter().filter_map(|path| {
            let mut minutes = self.minutes(&path, time);
            minutes.retain(|minute| minute.behind.as_deref() == Some(culprit));
            (!minutes.is_empty()).then_some((path, minutes))
        });
        victims.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::harm::Blamed;

    #[test]
    fn each_request_is_in_one_minute_and_old_minutes_go() {
        let (mut history, mut requests) = (History::default(), Requests::default());
        requests.record(1_000_000);
        let span = Duration::from_secs(1);
        let reading =
            Reading { span, requests: [("web".into(), requests)].into(), ..<_>::default() };
        let total = |history: &History, time| {
            history.minutes("web", time).iter().map(|minute| minute.requests).sum::<u32>()
        };
        for time in 1..=200 {
            history.add(&reading, time.into());
            assert_eq!(total(&history, time.into()), time);
        }
        assert_eq!(history.latest("web").unwrap().requests, 80);

        let blamed = Blamed { by_cpu: [(0, 7)].into(), direct: 0 };
        history.add_waits(&[("db".into(), [("job".into(), blamed)].into())].into());
        assert_eq!(history.victims_of("job", 200)["db"][0].waited_ns, 7);
        history.pause(200);
        assert_eq!((history.latest("web"), total(&history, 200)), (None, 200));

        (201..30_000).for_each(|time| history.add(&reading, time));
        assert_eq!(history.minutes("web", 30_000).len(), 361);
        assert!(history.victims_of("job", 30_000).is_empty());
    }
}
