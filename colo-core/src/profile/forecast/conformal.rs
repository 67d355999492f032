//! The correction that holds the miss rate, whatever the predictors are worth.
//!
//! A bound is a guess plus a high quantile of that predictor's past errors. Which quantile depends on
//! a running account of misses: every step earns its share, and every miss spends one.

use std::collections::VecDeque;

/// One burst makes every bound of the hour before it miss, so the account keeps some in hand.
const RESERVE: f64 = 11.0;
/// How many misses below or above the reserve change the level by a factor of e.
const TIGHTENS: f64 = 10.0;
const LOOSENS: f64 = 30.0;
/// The most that the level exceeds the miss rate by.
const LOOSEST: f64 = 1.3;
/// A step earns a little less than its share, so that the rate stays under the promise.
const EARNS: f64 = 0.9;
/// What is remembered of a long calm, and of a long run of misses that no bound could have covered.
const MOST_SAVED: f64 = 40.0;
const MOST_OWED: f64 = 60.0;

pub(super) struct Account {
    miss_rate: f64,
    balance: f64,
}

impl Account {
    pub(super) fn new(miss_rate: f64) -> Self {
        Self { miss_rate, balance: 0.0 }
    }

    /// Passes one step, which has shown this many earlier bounds to be too low.
    pub(super) fn settle(&mut self, misses: usize) {
        let balance = self.balance + self.miss_rate * EARNS - misses as f64;
        self.balance = balance.clamp(-MOST_OWED, MOST_SAVED);
    }

    /// The share of past errors that the next bound may leave uncovered.
    pub(super) fn level(&self) -> f64 {
        let surplus = self.balance - RESERVE;
        let factor = (surplus / if surplus > 0.0 { LOOSENS } else { TIGHTENS }).exp();
        self.miss_rate * factor.min(LOOSEST)
    }
}

/// How often the tail is drawn afresh from the window, in steps. New errors enter it at once.
const RESORT: usize = 72;
/// Errors come in runs, so there are fewer independent ones than there seem to be.
const RUN: f64 = 2.0;
/// Past the largest error, each factor of e in the level adds this much of the tail's width.
const BEYOND: f64 = 0.05;
/// A quantile is the mean of three, whose ranks are this factor apart.
const BLUR: f64 = 1.6;

/// The latest errors of one predictor.
pub(super) struct Errors {
    window: usize,
    recent: VecDeque<f32>,
    /// One in this many is in the tail.
    one_in: usize,
    /// The largest first.
    tail: Vec<f32>,
    unsorted: usize,
}

impl Errors {
    pub(super) fn new(window: usize, miss_rate: f64) -> Self {
        let one_in = if miss_rate > 0.02 { 1 } else { 8 };
        Self { window, recent: VecDeque::new(), one_in, tail: Vec::new(), unsorted: 0 }
    }

    pub(super) fn push(&mut self, error: f32) {
        if self.recent.len() == self.window {
            self.recent.pop_front();
        }
        self.recent.push_back(error);
        self.unsorted += 1;
        if self.unsorted < RESORT && self.recent.len() > RESORT {
            let rank = self.tail.partition_point(|larger| *larger > error);
            if rank < self.tail.len() {
                self.tail.insert(rank, error);
            }
            return;
        }
        self.sort();
    }

    /// Of exactly these.
    pub(super) fn of(recent: VecDeque<f32>, miss_rate: f64) -> Self {
        let mut errors = Self::new(recent.len(), miss_rate);
        errors.recent = recent;
        if errors.window > 0 {
            errors.sort();
        }
        errors
    }

    fn sort(&mut self) {
        let mut all = Vec::from(self.recent.clone());
        let kept = all.len().div_ceil(self.one_in);
        all.select_nth_unstable_by(kept - 1, |a, b| b.total_cmp(a));
        (self.tail, self.unsorted) = (all[..kept].to_vec(), 0);
        self.tail.sort_by(|a, b| b.total_cmp(a));
    }

    /// The error that only a share `level` of new ones should pass. `None` before the first.
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it is an index")]
    pub(super) fn quantile(&self, level: f64) -> Option<f64> {
        let (most, least) = (f64::from(*self.tail.first()?), f64::from(*self.tail.last()?));
        let above = level * (self.recent.len() + 1) as f64;
        if above < RUN + 1.0 {
            return Some(most + (most - least) * BEYOND * ((RUN + 1.0) / above).ln());
        }
        let at = |rank: f64| self.tail.get(rank as usize).map_or(least, |it| f64::from(*it));
        let rank = above - RUN - 1.0;
        Some((at(rank / BLUR) + at(rank) + at(rank * BLUR)) / 3.0)
    }
}
