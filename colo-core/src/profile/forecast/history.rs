//! The recent past of one series, and what the predictors read from it.

use std::collections::VecDeque;

use super::{DAY, HORIZON, MEMORY};

pub(super) const FEATURES: usize = 19;

/// One value a step, the oldest first. A step with no sample is NaN.
#[derive(Default)]
pub(super) struct History {
    values: VecDeque<f32>,
    /// How many steps have been forgotten. Times of day are counted in steps, so no clock moves them.
    forgotten: usize,
}

/// What was known at one step.
#[derive(Default)]
pub(super) struct Features {
    pub now: f64,
    /// The simple forecast: the peak of the last hour, or that of the coming hour on most days.
    pub simple: f64,
    /// The standard deviation over six hours.
    pub unrest: f64,
    /// Levels are given as distances from the present one, so that they outlast a level shift.
    pub features: [f64; FEATURES],
}

impl History {
    #[expect(clippy::cast_possible_truncation, reason = "single precision is plenty")]
    pub(super) fn push(&mut self, value: Option<f64>) {
        if self.values.len() == MEMORY {
            self.values.pop_front();
            self.forgotten += 1;
        }
        self.values.push_back(value.unwrap_or(f64::NAN) as f32);
    }

    pub(super) fn len(&self) -> usize {
        self.values.len()
    }

    /// The samples of the `steps` that end at `at`.
    fn window(&self, at: usize, steps: usize) -> impl Iterator<Item = f64> {
        let values = self.values.range((at + 1).saturating_sub(steps)..=at);
        values.filter(|value| !value.is_nan()).map(|value| f64::from(*value))
    }

    /// The peak of the hour after `at`, if that is over and half of it was seen.
    pub(super) fn peak_after(&self, at: usize) -> Option<f64> {
        let seen = (at + HORIZON < self.len()).then(|| self.window(at + HORIZON, HORIZON))?;
        let (count, peak) = seen.fold((0, 0.0), |(count, peak), it| (count + 1, it.max(peak)));
        (count >= HORIZON / 2).then_some(peak)
    }

    /// The peak of the hour that ends at `at`, if that step has a sample.
    pub(super) fn last_hours_peak(&self, at: usize) -> Option<f64> {
        Some(self.window(at, HORIZON).fold(self.window(at, 1).next()?, f64::max))
    }

    /// The peak, mean and standard deviation of a window that has a sample.
    fn summary(&self, at: usize, steps: usize, now: f64) -> [f64; 3] {
        let (mut count, mut peak, mut sum, mut squares) = (0.0, 0.0, 0.0, 0.0);
        for value in self.window(at, steps).map(|value| value - now) {
            (count, sum, squares) = (count + 1.0, sum + value, squares + value * value);
            peak = if value > peak { value } else { peak };
        }
        let mean = sum / count;
        [peak, mean, (squares / count - mean * mean).max(0.0).sqrt()]
    }

    /// `None` if that step has no sample. It reads nothing later than `at`.
    pub(super) fn features(&self, at: usize) -> Option<Features> {
        let now = self.window(at, 1).next()?;
        let ago = |steps| {
            at.checked_sub(steps).map_or(f64::NAN, |then| f64::from(self.values[then]) - now)
        };
        let on_day =
            |days: usize| self.peak_after(at.checked_sub(days * DAY)?).map(|peak| peak - now);
        let mut days: Vec<_> = (1..=7).filter_map(on_day).collect();
        let usual = usual(&mut days);
        let [hour, hours, day] = [HORIZON, 6 * HORIZON, DAY].map(|it| self.summary(at, it, now));
        let [yesterday, last_week, usual, worst] =
            [on_day(1), on_day(7), usual, days.last().copied()].map(|it| it.unwrap_or(f64::NAN));
        let step = self.forgotten + at;
        let [of_day, of_hour] = [DAY, HORIZON].map(|period| (step % period) as f64);
        let recent = [now, ago(1), ago(3), ago(HORIZON)];
        let features = [
            recent.as_slice(),
            &hour,
            &hours,
            &day,
            &[yesterday, last_week, usual, worst, of_day, of_hour],
        ];
        Some(Features {
            now,
            simple: now + hour[0].max(usual),
            unrest: hours[2],
            features: features.concat().try_into().ok()?,
        })
    }
}

/// Sorts the peaks that an hour had on earlier days, and gives their median.
pub(super) fn usual(days: &mut [f64]) -> Option<f64> {
    days.sort_by(f64::total_cmp);
    days.get(days.len() / 2).copied()
}
