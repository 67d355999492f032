//! Missed and lent.
//!
//! Each step after the warm-up that has a whole next hour is scored, with its bound clipped to its
//! request. It is missed if the next hour's peak passes the bound, and it lends the part of the
//! request above the bound. A node that never has a request is not clipped, and lends nothing.

use std::{iter::Sum, ops::Range};

use colo_core::profile::forecast::HORIZON;

use crate::replay::Series;

/// Three days.
pub(super) const WARM_UP: usize = 3 * 288;

pub(super) fn scored(steps: usize) -> Range<usize> {
    WARM_UP..steps.saturating_sub(HORIZON)
}

/// Sums over steps, so that those of nodes add up.
#[derive(Clone, Copy, Default)]
pub(super) struct Score {
    steps: usize,
    missed: usize,
    /// Missed steps whose peak passed even the request.
    beyond_request: usize,
    without_samples: usize,
    with_request: usize,
    lent_shares: f64,
    lent_amounts: f64,
}

impl Score {
    pub(super) fn of(series: &Series, bounds: &[f64]) -> Self {
        let has_request = series.has_request();
        let step = |step: usize| {
            let peak = series.used[step + 1..=step + HORIZON].iter().copied().fold(0.0, f64::max);
            let request = series.request[step];
            let ceiling = if has_request { request } else { f64::INFINITY };
            let bound = bounds[step].max(0.0).min(ceiling);
            let lent = (request - bound).max(0.0);
            Self {
                steps: 1,
                missed: usize::from(peak > bound),
                beyond_request: usize::from(peak > ceiling),
                without_samples: usize::from(!series.present[step]),
                with_request: usize::from(request > 0.0),
                lent_shares: if request > 0.0 { lent / request } else { 0.0 },
                lent_amounts: lent,
            }
        };
        scored(bounds.len()).map(step).sum()
    }

    fn per_step(&self, sum: f64) -> Option<f64> {
        (self.steps > 0).then(|| sum / self.steps as f64)
    }

    pub(super) fn missed(&self) -> Option<f64> {
        self.per_step(self.missed as f64)
    }

    pub(super) fn beyond_request(&self) -> Option<f64> {
        self.per_step(self.beyond_request as f64)
    }

    pub(super) fn without_samples(&self) -> Option<f64> {
        self.per_step(self.without_samples as f64)
    }

    pub(super) fn lent(&self) -> Option<f64> {
        (self.with_request > 0).then(|| self.lent_shares / self.with_request as f64)
    }

    /// The mean for one node, in cores or bytes.
    pub(super) fn lent_amount(&self) -> Option<f64> {
        self.lent().and(self.per_step(self.lent_amounts))
    }
}

impl Sum for Score {
    fn sum<I: Iterator<Item = Self>>(scores: I) -> Self {
        scores.fold(Self::default(), |a, b| Self {
            steps: a.steps + b.steps,
            missed: a.missed + b.missed,
            beyond_request: a.beyond_request + b.beyond_request,
            without_samples: a.without_samples + b.without_samples,
            with_request: a.with_request + b.with_request,
            lent_shares: a.lent_shares + b.lent_shares,
            lent_amounts: a.lent_amounts + b.lent_amounts,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEPS: usize = WARM_UP + 100 + HORIZON;

    fn steady(request: f64) -> Series {
        Series { used: vec![2.0; STEPS], request: vec![request; STEPS], present: vec![true; STEPS] }
    }

    #[test]
    fn a_spike_is_missed_by_the_hour_before_it_and_only_after_the_warm_up() {
        let mut series = steady(8.0);
        (series.used[WARM_UP], series.used[WARM_UP + 50], series.used[STEPS - 1]) = (3.0, 3.0, 9.0);
        let score = Score::of(&series, &[2.0; STEPS]);
        assert_eq!((score.missed(), score.beyond_request()), (Some(0.13), Some(0.01)));
        assert_eq!((score.lent(), score.lent_amount()), (Some(0.75), Some(6.0)));
    }

    #[test]
    fn the_request_clips_the_bound_unless_there_never_is_one() {
        let mut series = steady(8.0);
        series.request[WARM_UP] = 0.0;
        let score = Score::of(&series, &[4.0; STEPS]);
        assert_eq!((score.missed(), score.lent()), (Some(0.01), Some(0.5)));
        let score = Score::of(&steady(1.0), &[4.0; STEPS]);
        assert_eq!((score.missed(), score.lent()), (Some(1.0), Some(0.0)));
        let score = Score::of(&steady(0.0), &[4.0; STEPS]);
        assert_eq!((score.missed(), score.lent()), (Some(0.0), None));
    }
}
