//! A service's requests: how long they took, and what is said of that.

use std::{collections::BTreeMap, ops::AddAssign, time::Duration};

use colo_common::{
    kernel::latency::{BUCKETS, Untimed, bucket, bucket_start},
    units::{self, Share},
};
use serde::{Deserialize, Serialize};

use crate::policy::whole;

/// If more than one turn in this many was not timed, the rest do not stand for the service.
const UNTIMED_ONE_IN: u64 = 5;

/// The requests of some span of time. Only the kernel's counters that are not zero are kept.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Requests(BTreeMap<u16, u32>);

impl FromIterator<(u16, u32)> for Requests {
    fn from_iter<I: IntoIterator<Item = (u16, u32)>>(counters: I) -> Self {
        Self(counters.into_iter().filter(|(_, count)| *count > 0).collect())
    }
}

impl AddAssign<&Self> for Requests {
    fn add_assign(&mut self, more: &Self) {
        for (counter, count) in &more.0 {
            let sum = self.0.entry(*counter).or_default();
            *sum = sum.saturating_add(*count);
        }
    }
}

impl Requests {
    pub fn sum<'a>(parts: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut sum = Self::default();
        parts.into_iter().for_each(|part| sum += part);
        sum
    }

    /// Counts one as the kernel would.
    pub fn record(&mut self, nanoseconds: u64) {
        *self.0.entry(bucket(nanoseconds)).or_default() += 1;
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Each bucket's bounds in nanoseconds, and its count.
    fn buckets(&self) -> impl Iterator<Item = ([f64; 2], f64)> {
        let timed = self.0.iter().take_while(|(counter, _)| usize::from(**counter) < BUCKETS);
        timed
            .map(|(at, count)| ([*at, at + 1].map(|at| bucket_start(at) as f64), f64::from(*count)))
    }

    pub fn timed(&self) -> u64 {
        whole(self.buckets().map(|(_, count)| count).sum())
    }

    fn untimed(&self, why: Untimed) -> u64 {
        self.0.get(&why.counter()).map_or(0, |count| u64::from(*count))
    }

    /// The commonest reason, if too many turns were not timed for a figure to be given.
    pub fn why_unmeasured(&self) -> Option<Unmeasured> {
        let untimed: u64 = Untimed::ALL.iter().map(|why| self.untimed(*why)).sum();
        let commonest = Untimed::ALL.into_iter().max_by_key(|why| self.untimed(*why))?;
        (untimed * UNTIMED_ONE_IN > untimed + self.timed()).then_some(match commonest {
            Untimed::Stream => Unmeasured::Streams,
            Untimed::LongPoll => Unmeasured::LongPolls,
            Untimed::Multiplexed => Unmeasured::Multiplexed,
        })
    }

    /// The nanoseconds within which this share of them were answered. `None` if none was timed.
    pub fn quantile(&self, share: f64) -> Option<f64> {
        let mut left = share.clamp(0.0, 1.0) * self.timed() as f64;
        self.buckets().find_map(|([start, end], count)| {
            left -= count;
            (left <= 0.0).then(|| end + (end - start) * left / count)
        })
    }

    /// How many took longer than this.
    pub fn slower_than(&self, nanoseconds: f64) -> f64 {
        let part = |[start, end]: [f64; 2]| ((end - nanoseconds) / (end - start)).clamp(0.0, 1.0);
        self.buckets().map(|(bounds, count)| part(bounds) * count).sum()
    }

    pub fn summary(&self, span: Duration) -> Latency {
        let not_measured = self.why_unmeasured();
        let quantile = |share| self.quantile(share).filter(|_| not_measured.is_none()).map(whole);
        Latency {
            seconds: span.as_secs_f64(),
            requests: self.timed(),
            p50_ns: quantile(0.5),
            p99_ns: quantile(0.99),
            untimed: Untimed::ALL.iter().map(|why| self.untimed(*why)).sum(),
            not_measured,
        }
    }
}

/// Why a workload's traffic is not request and reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Unmeasured {
    Streams,
    LongPolls,
    Multiplexed,
}

impl std::fmt::Display for Unmeasured {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Streams => "it sends streams",
            Self::LongPolls => "it holds long polls",
            Self::Multiplexed => "its requests are multiplexed, or are uploads",
        })
    }
}

/// What `--json` prints of a workload's requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Latency {
    /// The span that the rest is of.
    pub seconds: f64,
    pub requests: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub p50_ns: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub p99_ns: Option<u64>,
    /// The exchanges that were not request and reply.
    pub untimed: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub not_measured: Option<Unmeasured>,
}

impl Latency {
    pub fn per_second(&self) -> f64 {
        self.requests as f64 / self.seconds.max(1.0)
    }
}

/// What Colo is to keep a service's p99 within. At least one of the two is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Objective {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slowdown: Option<Share>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub latency: Option<units::Latency>,
}

impl std::fmt::Display for Objective {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let slowdown = self.slowdown.map(|share| format!("slowed by {share}"));
        let parts = slowdown.into_iter().chain(self.latency.map(|most| most.to_string()));
        write!(f, "p99 {} at most", parts.collect::<Vec<_>>().join(" and "))
    }
}

/// How an objective stands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Standing {
    #[default]
    Measuring,
    Kept,
    /// Batch makes it miss, and the limit that keeps it is being looked for.
    Searching,
    /// It misses with batch held back too.
    NotBatch,
    /// It misses even when its culprits are at their floors.
    AtFloor,
    TooFewRequests,
    NotMeasured,
    /// Colo may not hold batch back: this is a dry run, or `latency` or `interference` is off.
    NotEnforced,
}

impl std::fmt::Display for Standing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(match self {
            Self::Measuring => "being measured",
            Self::Kept => "kept",
            Self::Searching => "missed, and batch is being limited",
            Self::NotBatch => "missed, but not because of batch",
            Self::AtFloor => "missed, even when batch is at its floor",
            Self::TooFewRequests => "not judged, for lack of requests",
            Self::NotMeasured => "not judged, since its requests cannot be timed",
            Self::NotEnforced => "not enforced, since batch may not be held back",
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_quantile_is_within_2_percent_of_the_exact_one(
            mut times in prop::collection::vec(2000..4_000_000_000_u64, 1..400),
            percent in 1..=100_usize,
        ) {
            let mut requests = Requests::default();
            times.iter().for_each(|time| requests.record(*time));
            times.sort_unstable();
            // Just under the rank, so that rounding cannot carry it to the next.
            let found = requests.quantile(percent as f64 / 100.0 - 1e-9).unwrap();
            let exact = times[(times.len() * percent).div_ceil(100) - 1] as f64;
            prop_assert!((found / exact - 1.0).abs() < 0.02);
            let above = (100 - percent) as f64 / 100.0 * times.len() as f64;
            prop_assert!((requests.slower_than(found) - above).abs() < 1e-3);
        }
    }

    #[test]
    fn no_figure_is_given_for_what_is_mostly_not_request_and_reply() {
        let with = |streams| {
            let counters = [(bucket(1_000_000), 80), (Untimed::Stream.counter(), streams)];
            let summary = Requests::from_iter(counters).summary(Duration::ZERO);
            (summary.requests, summary.p99_ns.is_some(), summary.not_measured)
        };
        assert_eq!(with(20), (80, true, None));
        assert_eq!(with(21), (80, false, Some(Unmeasured::Streams)));
    }
}
