//! Reads a comparison against an objective. All latencies and ratios here are natural logarithms.

use crate::{
    model::latency::Objective,
    policy::latency::comparison::{Comparison, Estimate, Interval},
};

pub(super) const P99: f64 = 0.99;
const P90: f64 = 0.9;
const GROSS: f64 = 0.05;
/// Batch is looked at after every pair, and the first look that convicts it counts. To allow for
/// that, its interval is made this much wider.
const REPEATED_LOOKS: f64 = 1.3;
const MIN_PAIRS_TO_CONVICT: usize = 4;
/// A limit is tuned to this much of a slowdown, or of a latency, so that scatter seldom breaks it.
const AIM: (f64, f64) = (0.9, 0.97);

/// What the pairs so far say.
#[derive(Clone, Copy)]
pub(super) struct Verdict {
    pub estimate: Estimate,
    /// How far the p99 is above the objective, leaving out a latency that batch is not to blame for.
    pub excess: Interval,
    /// The same, above the aim.
    pub above_aim: Interval,
    /// Whether the p99 is above its latency even without batch.
    pub misses_alone: bool,
    /// Whether batch is shown to slow it, and to make it miss.
    pub is_slowed: bool,
    pub convicts: bool,
}

impl Verdict {
    pub(super) fn of(comparison: &Comparison, objective: Objective) -> Option<Self> {
        let estimate @ Estimate { latency, ratio } = comparison.estimate(P99)?;
        let most = objective.latency.map(|most| (most.get().as_nanos() as f64).ln());
        let misses_alone = most.is_some_and(|most| latency.held.estimate > most);
        let above = |(of_slowdown, of_latency): (f64, f64)| {
            let allowed = objective.slowdown.map(|share| (share.fraction() * of_slowdown).ln_1p());
            let slowed = allowed.map(|allowed| ratio.map(|ratio| ratio - allowed));
            let most = most.filter(|_| !misses_alone).map(|most| most + of_latency.ln());
            let late = most.map(|most| latency.running.map(|running| running - most));
            let worst =
                slowed.into_iter().chain(late).max_by(|a, b| a.estimate.total_cmp(&b.estimate));
            worst.unwrap_or(Interval::default().map(|_| f64::NEG_INFINITY))
        };
        let excess = above((1.0, 1.0));
        // With few requests, one slow one leaves the p99's interval open. Gross harm shows sooner at p90.
        let is_gross =
            comparison.estimate(P90).is_some_and(|it| it.ratio.widened(REPEATED_LOOKS).low > GROSS);
        let is_slowed = is_gross || ratio.low > 0.0;
        let convicts = comparison.pairs() >= MIN_PAIRS_TO_CONVICT
            && excess.estimate > 0.0
            && (is_gross || ratio.widened(REPEATED_LOOKS).low > 0.0);
        Some(Self { estimate, excess, above_aim: above(AIM), misses_alone, is_slowed, convicts })
    }

    pub(super) fn ratio(&self) -> Interval {
        self.estimate.ratio
    }

    /// It gives no latency, since anyone may read the events.
    pub(super) fn evidence(&self) -> String {
        let Interval { estimate, low, high } = self.ratio().map(|ratio| ratio.exp_m1() * 100.0);
        format!("its p99 is {estimate:+.0}% with batch running, within {low:+.0}% to {high:+.0}%")
    }
}
