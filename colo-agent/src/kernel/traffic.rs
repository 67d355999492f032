//! Turns the packet path's running totals into rates.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use colo_common::kernel::Direction;
use colo_core::model::Traffic;

/// What a total is of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Subject {
    /// By interface index.
    LinkOnline(u32, Direction),
    LinkBatch(u32, Direction),
    /// By cgroup id.
    Workload(u64, Direction),
}

pub(crate) type Totals = BTreeMap<Subject, Traffic>;

/// A shorter span than this says more about packet sizes than about a rate.
const SHORTEST: Duration = Duration::from_millis(500);

/// The last two samples.
#[derive(Default)]
pub(crate) struct Meter {
    older: Option<(Instant, Totals)>,
    newer: Option<(Instant, Totals)>,
}

impl Meter {
    pub(crate) fn sample(&mut self, now: Instant, totals: Totals) {
        self.older = self.newer.replace((now, totals));
    }

    /// Fills in the rates of fresh `totals`, against the latest sample that is old enough.
    pub(crate) fn rates(&self, now: Instant, mut totals: Totals) -> Totals {
        let old_enough = self.newer.as_ref().filter(|(at, _)| now - *at >= SHORTEST);
        if let Some((at, before)) = old_enough.or(self.older.as_ref()).or(self.newer.as_ref()) {
            let micros = (now - *at).as_micros().max(1);
            for (subject, traffic) in &mut totals {
                let earlier = before.get(subject).map_or(0, |earlier| earlier.bytes);
                let bits = u128::from(traffic.bytes.saturating_sub(earlier)) * 8;
                traffic.rate_bps = u64::try_from(bits * 1_000_000 / micros).unwrap_or(u64::MAX);
            }
        }
        totals
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_skips_a_sample_that_is_too_recent() {
        let subject = Subject::Workload(1, Direction::Egress);
        let totals = |bytes| Totals::from([(subject, Traffic { bytes, ..Traffic::default() })]);
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        let mut meter = Meter::default();
        meter.sample(at(0), totals(0));
        meter.sample(at(1000), totals(1000));
        assert_eq!(meter.rates(at(1250), totals(1000))[&subject].rate_bps, 6400);
        assert_eq!(meter.rates(at(1500), totals(2000))[&subject].rate_bps, 16_000);
    }
}
