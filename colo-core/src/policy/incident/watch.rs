//! One source between experiments: which samples teach its baseline, and when it raises an incident.
//!
//! Time above a level counts up and time below it counts down, so a spike raises nothing and one good
//! sample ends nothing. Nothing teaches until that count is back at zero.

use std::time::Duration;

use super::experiment::Hypothesis;
use crate::profile::{
    baseline::{Baseline, Line},
    signal::{Sample, Signal, Source},
};

/// How long a signal must stay high.
const SUSTAINED: Duration = Duration::from_secs(5);
/// The most that one sample counts for, so that it takes several.
const MAX_CREDIT: Duration = Duration::from_secs(2);
/// A sample older than this says nothing of the present.
const STALE: Duration = Duration::from_secs(15);
/// How long a new level must last, to become the normal one.
const LASTING: Duration = Duration::from_secs(45);
/// The first waits after an experiment that clears batch, and after any other that changes nothing.
const EXCUSED: Duration = Duration::from_secs(60);
const ADJOURNED: Duration = Duration::from_secs(15);
const MAX_DOUBLINGS: u32 = 4;
/// With no need of an experiment for this long after a wait, the next wait is a first one again.
const FORGOTTEN: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct Watch {
    seen: Duration,
    /// The last few samples, smoothed.
    level: f64,
    line: Option<Line>,
    /// The line, or what a throttle aims for.
    bar: f64,
    /// The count above the line.
    heat: Duration,
    /// The count above the bar, and above what is excused.
    alarm: Duration,
    is_in_doubt: bool,
    /// Until `wait_ends`, a signal below this raises nothing.
    excused: f64,
    wait_ends: Duration,
    waits: u32,
    /// The samples since batch was cleared, for as long as the signal stays high.
    risen: Option<Baseline>,
    /// The present run of samples that are too low for the baseline to be true.
    fallen: Baseline,
}

impl Watch {
    /// `goal` is what the throttles for this source aim for, if there are any.
    pub(super) fn observe(
        &mut self,
        now: Duration,
        signal: Signal,
        sample: Sample,
        baseline: &mut Baseline,
        learn: Duration,
        goal: Option<f64>,
    ) {
        let Sample { value, span } = sample;
        if self.line.is_none() || now.saturating_sub(self.seen) > STALE {
            (self.level, self.heat, self.alarm) = (value, Duration::ZERO, Duration::ZERO);
        }
        self.seen = now;
        self.level += (value - self.level) * 0.4;
        self.line = baseline.line(signal, learn);
        let Some(line) = self.line else { return baseline.learn(signal, sample) };

        let count = |so_far: Duration, is_above: bool| match span.min(MAX_CREDIT) {
            credit if is_above => (so_far + credit).min(2 * SUSTAINED),
            credit => so_far.saturating_sub(credit),
        };
        self.bar = goal.unwrap_or(line.top());
        let is_excused = now < self.wait_ends && value <= self.excused;
        self.alarm = count(self.alarm, value > self.bar && !is_excused);
        self.heat = count(self.heat, value > line.top());

        let is_healthy = self.heat.is_zero() && goal.is_none();
        if is_healthy {
            self.risen = None;
            self.teach(signal, sample, baseline, line);
        } else if let Some(risen) = self.risen.as_mut().filter(|_| value <= self.excused) {
            risen.learn(signal, sample);
        }
        self.is_in_doubt = is_healthy && baseline.has_learnt(learn) && baseline.is_in_doubt(signal);
    }

    /// A lasting fall replaces the baseline. Averaged in, it would widen the line for an hour.
    fn teach(&mut self, signal: Signal, sample: Sample, baseline: &mut Baseline, line: Line) {
        if sample.value >= line.mean {
            self.fallen = Baseline::default();
        } else if baseline.is_vouched() && self.level < line.mean - line.reach {
            self.fallen.learn(signal, sample);
            if self.fallen.has_learnt(LASTING) {
                *baseline = std::mem::take(&mut self.fallen);
                baseline.vouch();
            }
            return;
        }
        baseline.learn(signal, sample);
    }

    pub(super) fn is_high(&self, now: Duration) -> bool {
        !self.heat.is_zero() && now.saturating_sub(self.seen) <= STALE
    }

    /// What an experiment should look into, if anything.
    pub(super) fn hypothesis(
        &self,
        now: Duration,
        source: &Source,
        may_audit: bool,
    ) -> Option<Hypothesis> {
        let line = self.line.filter(|_| now.saturating_sub(self.seen) <= STALE)?;
        let is_audit = self.alarm < SUSTAINED;
        (!is_audit || (may_audit && self.is_in_doubt && now >= self.wait_ends)).then(|| {
            Hypothesis { source: source.clone(), level: self.level, line, bar: self.bar, is_audit }
        })
    }

    /// Batch is not the cause of `level`, and only a further rise is news. Returns whether batch was
    /// cleared of the same level before, which has lasted and so becomes the baseline.
    pub(super) fn excuse(
        &mut self,
        now: Duration,
        level: f64,
        line: Line,
        baseline: &mut Baseline,
    ) -> bool {
        let level = level.max(self.level);
        let lasted = self.risen.take().filter(|it| it.has_learnt(LASTING) && level <= self.excused);
        let Some(risen) = lasted else {
            self.wait(now, EXCUSED, level + line.reach.max(level * 0.1));
            self.risen = Some(Baseline::default());
            return false;
        };
        *baseline = risen;
        baseline.vouch();
        self.heat = Duration::ZERO;
        self.start_again();
        true
    }

    /// Another experiment now would say the same.
    pub(super) fn adjourn(&mut self, now: Duration) {
        self.risen = None;
        self.wait(now, ADJOURNED, f64::INFINITY);
    }

    /// An experiment was worth its cost, so the next need not wait.
    pub(super) fn forgive(&mut self) {
        (self.risen, self.wait_ends, self.waits) = (None, Duration::ZERO, 0);
    }

    /// Sets aside what earlier samples say about the need for an experiment.
    pub(super) fn start_again(&mut self) {
        (self.alarm, self.is_in_doubt) = (Duration::ZERO, false);
    }

    fn wait(&mut self, now: Duration, first: Duration, excused: f64) {
        if now > self.wait_ends + FORGOTTEN {
            self.waits = 0;
        }
        (self.wait_ends, self.excused) = (now + first * (1 << self.waits), excused);
        self.waits = MAX_DOUBLINGS.min(self.waits + 1);
        self.start_again();
    }
}
