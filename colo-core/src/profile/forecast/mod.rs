//! A bound on the next hour's peak of one series, which is missed no more often than was asked.
//!
//! The agent and `colo replay` run this same code. It sees one step at a time, so it cannot look
//! ahead, and it has no randomness, so the same steps always give the same bounds.

mod brief;
mod conformal;
mod ensemble;
mod history;
#[cfg(test)]
mod tests;
mod trees;

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

pub use self::brief::brief;
use self::{
    conformal::Account,
    ensemble::{Ensemble, Predictions},
    history::History,
    trees::{Model, TrainingSet},
};

/// In seconds.
pub const STEP: i64 = 300;
/// In steps, as are the next two.
pub const HORIZON: usize = 12;
const DAY: usize = 288;
/// How far it looks back.
pub const MEMORY: usize = 14 * DAY;
const WEEK: usize = 7 * DAY;
/// The quantiles that the trees learn. Rarer ones have too few examples; the correction does the
/// rest.
const QUANTILES: [f64; 2] = [0.7, 0.95];
/// History is kept in single precision.
const LARGEST: f64 = 1e30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Method {
    /// It has seen less than a day, and errs far on the safe side.
    Cold,
    Simple,
    Trees,
}

/// Of the next hour's peak.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Forecast {
    pub bound: f64,
    /// What is likely, with no margin.
    pub expected: f64,
    pub method: Method,
}

/// A step whose hour is not over.
struct Pending {
    predictions: Predictions,
    /// `None` once it has been missed.
    bound: Option<f64>,
}

pub struct Forecaster {
    history: History,
    last_time: Option<i64>,
    /// How many seconds the clock has gone back, and not yet made up.
    behind: i64,
    /// How many steps have had a sample.
    seen: usize,
    /// `None` if it is never to train.
    trains_at: Option<usize>,
    models: Option<[Model; 2]>,
    ensemble: Ensemble,
    account: Account,
    /// One for each of the last steps, the oldest first; `None` for a step with no sample.
    pending: VecDeque<Option<Pending>>,
}

impl Forecaster {
    pub fn new(miss_rate: f64) -> Self {
        Self { trains_at: Some(DAY / 2), ..Self::without_trees(miss_rate) }
    }

    pub fn without_trees(miss_rate: f64) -> Self {
        Self {
            history: History::default(),
            last_time: None,
            behind: 0,
            seen: 0,
            trains_at: None,
            models: None,
            ensemble: Ensemble::new(miss_rate),
            account: Account::new(miss_rate),
            pending: VecDeque::new(),
        }
    }

    /// Takes one step, and trains if that is due. `time` is Unix seconds. `ceiling` is the request
    /// or the capacity, which the bound never passes, or 0 where there is none.
    pub fn observe(&mut self, time: i64, used: f64, ceiling: f64) -> Forecast {
        let used = if used > 0.0 { used.min(LARGEST) } else { 0.0 };
        for _ in 0..self.steps_skipped(time) {
            self.advance(None);
            self.pending.push_back(None);
        }
        self.advance(Some(used));
        self.seen += 1;
        self.train();

        let features = self.history.features(self.history.len() - 1).unwrap_or_default();
        let trees =
            self.models.as_ref().map(|models| models.each_ref().map(|it| it.predict(&features)));
        let predictions = self.ensemble.ask(&features, trees, self.account.level());
        let verdict = self.ensemble.verdict(&predictions);
        let (method, expected) = match trees.zip(verdict) {
            _ if self.seen < DAY => (Method::Cold, features.simple),
            Some(([likely, _], (_, share))) if share >= 0.5 => (Method::Trees, likely),
            _ => (Method::Simple, features.simple),
        };
        let bound = verdict.map_or(features.simple, |(bound, _)| bound).max(used);
        let forecast = publish(Forecast { bound, expected, method }, self.seen, ceiling);
        self.pending.push_back(Some(Pending { predictions, bound: Some(forecast.bound) }));
        forecast
    }

    /// A clock that goes back skips nothing, and neither does its correction. Whole weeks are left
    /// out of a gap, which keeps the habits in phase, and lets a clock that leaps by years lose no
    /// more than a week.
    fn steps_skipped(&mut self, time: i64) -> usize {
        let elapsed = self.last_time.replace(time).map_or(STEP, |last| time.saturating_sub(last));
        let extra = elapsed.saturating_sub(STEP).saturating_sub(self.behind);
        self.behind = extra.min(0).saturating_neg();
        usize::try_from(extra.saturating_add(STEP / 2) / STEP).unwrap_or(0) % WEEK
    }

    /// Adds a step to the history, and settles the bounds that it bears on.
    fn advance(&mut self, used: Option<f64>) {
        self.history.push(used);
        if let Some(used) = used {
            let missed = self
                .pending
                .iter_mut()
                .flatten()
                .filter_map(|it| it.bound.take_if(|bound| used > *bound));
            self.account.settle(missed.count());
        }
        if self.pending.len() == HORIZON
            && let Some(Some(over)) = self.pending.pop_front()
            && let Some(peak) = self.history.peak_after(self.history.len() - 1 - HORIZON)
        {
            self.ensemble.learn(&over.predictions, peak);
        }
    }

    /// Every six hours at first, and then daily.
    fn train(&mut self) {
        if self.trains_at.is_some_and(|due| self.seen >= due) {
            self.trains_at = Some(self.seen + (self.seen / 4).clamp(DAY / 4, DAY));
            let training_set = TrainingSet::of(&self.history);
            self.models = training_set.map(|it| QUANTILES.map(|level| Model::train(&it, level)));
        }
    }
}

/// A cold bound starts halfway to the ceiling, and comes down over the first day of `seen` steps.
fn publish(
    Forecast { bound: warm, expected, method }: Forecast,
    seen: usize,
    ceiling: f64,
) -> Forecast {
    let ceiling = Some(ceiling).filter(|ceiling| *ceiling > 0.0);
    let caution = DAY.saturating_sub(seen) as f64 / DAY as f64 / 2.0;
    let bound = warm + (ceiling.unwrap_or(3.0 * warm) - warm).max(0.0) * caution;
    // Single precision must not make a flat series miss.
    let bound = (bound * (1.0 + 1e-6)).min(ceiling.unwrap_or(f64::MAX));
    Forecast { bound, expected: expected.max(0.0).min(bound), method }
}
