//! Feeds each virtual link's learner from the packet path's counters.

use std::{collections::BTreeMap, time::Instant};

use colo_common::kernel::{Congestion, Direction::Egress};
use colo_core::policy::{
    capacity::{Learner, Sample},
    network::Plan,
};

use crate::kernel::traffic::{Subject, Totals};

/// Fewer sampled packets than this say nothing.
const ENOUGH: u64 = 4;

pub(super) struct Capacities {
    started: Instant,
    /// By interface index, each with batch's ceiling there.
    learners: BTreeMap<u32, (Learner, u64)>,
    last: Congestion,
}

impl Default for Capacities {
    fn default() -> Self {
        Self { started: Instant::now(), learners: BTreeMap::new(), last: Congestion::default() }
    }
}

impl Capacities {
    /// By interface index.
    pub(super) fn learnt(&self) -> BTreeMap<u32, u64> {
        self.learners.iter().filter_map(|(index, (it, _))| Some((*index, it.ceiling()?))).collect()
    }

    pub(super) fn follow(&mut self, plan: &Plan) {
        self.learners.retain(|index, _| plan.ports.get(index).is_some_and(|port| port.learns));
        for (index, _, rates) in plan.paced().filter(|(_, port, _)| port.learns) {
            self.learners.entry(index).or_default().1 = rates.ceiling;
        }
    }

    pub(super) fn is_learning(&self) -> bool {
        !self.learners.is_empty()
    }

    /// `is_limited` is whether some batch workload has a limit of its own.
    pub(super) fn observe(&mut self, rates: &Totals, counts: Congestion, is_limited: bool) {
        let last = std::mem::replace(&mut self.last, counts);
        let sampled = counts.sampled.saturating_sub(last.sampled);
        let mean = |now: u64, then| match sampled {
            ..ENOUGH => 0.0,
            _ => now.saturating_sub(then) as f64 / sampled as f64,
        };
        let of_batch = rates.iter().filter(|(it, _)| matches!(it, Subject::LinkBatch(_, Egress)));
        let all_batch: u64 = of_batch.map(|(_, it)| it.rate_bps).sum();
        for (index, (learner, ceiling)) in &mut self.learners {
            let [online, batch] =
                [Subject::LinkOnline(*index, Egress), Subject::LinkBatch(*index, Egress)]
                    .map(|it| rates.get(&it).map_or(0, |it| it.rate_bps));
            let sample = Sample {
                online,
                batch,
                congested: mean(counts.congested, last.congested),
                queued: mean(counts.queued, last.queued),
                retransmitted: mean(counts.retransmitted, last.retransmitted) / 1024.0,
                // The samples are of all links together.
                is_held: is_limited || batch >= *ceiling / 5 * 4 || batch < all_batch / 5 * 4,
            };
            learner.observe(self.started.elapsed(), sample);
        }
    }
}
