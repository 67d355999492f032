//! Each application's healthy line: mean + 3 sigma.
//!
//! Samples count equally at first, and fade once there is more than [`MEMORY`] of them, so the line
//! follows slow drift. The caller chooses which samples are healthy.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::signal::{Sample, Signal, Source};

const SIGMAS: f64 = 3.0;
const MEMORY: Duration = Duration::from_secs(1800);
/// Fewer than this say nothing of the spread.
const MIN_SAMPLES: u32 = 5;
/// Beyond this many, applications that no longer run here are forgotten.
const MAX_APPLICATIONS: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Line {
    pub mean: f64,
    /// How far from the mean a healthy sample may be.
    pub reach: f64,
}

impl Line {
    pub fn top(self) -> f64 {
        self.mean + self.reach
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Baseline {
    mean: f64,
    variance: f64,
    samples: u32,
    learnt: Duration,
    /// The lowest mean since it was last shown to owe nothing to batch.
    vouched: Option<f64>,
}

impl Baseline {
    pub fn learn(&mut self, signal: Signal, Sample { value, span }: Sample) {
        let mut deviation = value - self.mean;
        // One spike must not widen the line for the next half hour.
        if self.samples >= 2 * MIN_SAMPLES {
            let reach = self.so_far(signal).reach;
            deviation = deviation.min(reach).max(-reach);
        }
        self.samples = self.samples.saturating_add(1);
        self.learnt = self.learnt.saturating_add(span);
        let weight = span.div_duration_f64(self.learnt.min(MEMORY)).min(1.0);
        self.mean += weight * deviation;
        self.variance = (1.0 - weight) * (self.variance + weight * deviation * deviation);
        self.vouched = self.vouched.map(|vouched| vouched.min(self.mean));
    }

    /// `None` until it has learnt for `learn`, unless the signal has a presumed level.
    pub fn line(&self, signal: Signal, learn: Duration) -> Option<Line> {
        if self.is_vouched() || self.has_learnt(learn) {
            return Some(self.so_far(signal));
        }
        signal.presumed().map(|mean| Line { mean, reach: signal.margin(mean) })
    }

    /// The line so far and how long it has learnt, once there is any to show.
    pub fn progress(&self, signal: Signal) -> Option<(Line, Duration)> {
        self.has_learnt(Duration::ZERO).then(|| (self.so_far(signal), self.learnt))
    }

    pub fn has_learnt(&self, time: Duration) -> bool {
        self.learnt >= time && self.samples >= MIN_SAMPLES
    }

    pub fn is_vouched(&self) -> bool {
        self.vouched.is_some()
    }

    /// Whether harm may have been learnt as health: it was there from the start, or it crept in.
    pub fn is_in_doubt(&self, signal: Signal) -> bool {
        self.mean > signal.margin(self.mean)
            && self.vouched.is_none_or(|vouched| self.mean > vouched * 1.25)
    }

    /// Notes that the mean owes nothing to batch.
    pub fn vouch(&mut self) {
        self.vouched = Some(self.mean);
    }

    /// Takes out the part of the mean that batch turned out to cause. The new mean rests on a few short
    /// readings, so their standard error widens the line.
    pub fn correct(&mut self, mean: f64, error: f64) {
        self.variance = self.variance * (mean / self.mean).min(1.0).powi(2) + error * error;
        self.mean = mean;
        self.vouch();
    }

    fn so_far(&self, signal: Signal) -> Line {
        let reach = (SIGMAS * self.variance.sqrt()).max(signal.margin(self.mean));
        Line { mean: self.mean, reach }
    }
}

/// The baselines of one workload, or of one application.
pub type Lines = BTreeMap<Signal, Baseline>;

/// Takes from `others` each baseline that has learnt for longer.
pub fn keep_longer(lines: &mut Lines, others: Lines) {
    // JSON has no other numbers, so one of them would spoil the whole stored history.
    let is_sound = |it: &Baseline| it.mean.is_finite() && (0.0..f64::MAX).contains(&it.variance);
    for (signal, other) in others.into_iter().filter(|(_, other)| is_sound(other)) {
        if lines.get(&signal).is_none_or(|own| own.learnt < other.learnt) {
            lines.insert(signal, other);
        }
    }
}

/// What the fast loop and the profiler leave for each other, by workload.
#[derive(Debug, Default)]
pub struct Exchange {
    /// Its application's, for a workload that is new.
    pub stored: BTreeMap<String, Lines>,
    pub learnt: BTreeMap<String, Lines>,
}

/// By workload. Instances of one application may differ, so each goes its own way from the stored one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Baselines(BTreeMap<String, Lines>);

impl Baselines {
    pub fn of(&mut self, source: &Source) -> &mut Baseline {
        self.0.entry(source.workload.clone()).or_default().entry(source.signal).or_default()
    }

    /// Takes what was stored, and leaves what is known of `workloads`.
    pub fn exchange<'a>(
        &mut self,
        exchange: &mut Exchange,
        workloads: impl Iterator<Item = &'a String>,
    ) {
        for (path, stored) in std::mem::take(&mut exchange.stored) {
            keep_longer(self.0.entry(path).or_default(), stored);
        }
        exchange
            .learnt
            .extend(workloads.filter_map(|it| Some((it.clone(), self.0.get(it)?.clone()))));
    }

    /// An application that has stopped may start again, so it is kept while there is room.
    pub fn trim(&mut self, is_running: impl Fn(&str) -> bool) {
        if self.0.len() > MAX_APPLICATIONS {
            self.0.retain(|application, _| is_running(application));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn taught(values: impl IntoIterator<Item = f64>) -> Baseline {
        let mut baseline = Baseline::default();
        for value in values {
            baseline.learn(Signal::Cpi, Sample { value, span: SECOND });
        }
        baseline
    }

    fn line(baseline: &Baseline) -> Line {
        baseline.line(Signal::Cpi, SECOND).unwrap()
    }

    #[test]
    fn the_line_is_mean_plus_three_sigma_once_there_is_enough() {
        let baseline = taught([1.9, 2.1].repeat(50));
        assert!((line(&baseline).top() - 2.3).abs() < 1e-9);
        assert_eq!(baseline.line(Signal::Cpi, 101 * SECOND), None);
        assert_eq!(taught([2.0; 4]).line(Signal::Cpi, SECOND), None);
    }

    #[test]
    fn it_follows_drift_and_shrugs_off_a_spike() {
        let drifted = line(&taught((0..36_000).map(|at| 1.0 + f64::from(at) / 180_000.0)));
        assert!((1.18..1.2).contains(&drifted.mean), "{drifted:?}");
        let spiked = line(&taught([1.0; 100].into_iter().chain([50.0])));
        assert!(spiked.top() < 1.06, "{spiked:?}");
    }

    #[test]
    fn baselines_survive_storage_and_only_the_stopped_are_trimmed() {
        let mut all = Baselines::default();
        for index in 0..=MAX_APPLICATIONS {
            *all.of(&Source { workload: index.to_string(), signal: Signal::IoStall }) =
                taught([0.5; 8]);
        }
        all.trim(|application| application == "7");
        all.trim(|_| false);
        assert_eq!(all.0.len(), 1);
        let text = serde_json::to_string(&all).unwrap();
        assert_eq!(serde_json::from_str::<Baselines>(&text).unwrap(), all);
    }

    #[test]
    fn a_new_workload_starts_from_the_stored_line_unless_it_knows_better() {
        let source = |workload: &str| Source { workload: workload.into(), signal: Signal::Cpi };
        let (mut all, paths) = (Baselines::default(), ["new", "old"].map(String::from));
        *all.of(&source("new")) = taught([9.0]);
        *all.of(&source("old")) = taught([3.0; 90]);
        let stored = paths.clone().map(|path| (path, [(Signal::Cpi, taught([2.0; 60]))].into()));
        let mut exchange = Exchange { stored: stored.into(), ..Exchange::default() };
        all.exchange(&mut exchange, paths.iter());
        assert_eq!(paths.map(|path| line(&exchange.learnt[&path][&Signal::Cpi]).mean), [2.0, 3.0]);
        assert!(exchange.stored.is_empty());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_mean_stays_among_the_samples(values in prop::collection::vec(0.1..1e6f64, 5..60)) {
            let line = line(&taught(values.clone()));
            prop_assert!(values.iter().any(|value| *value <= line.mean));
            prop_assert!(values.iter().any(|value| *value >= line.mean));
            prop_assert!(line.reach.is_finite() && line.reach > 0.0);
        }
    }
}
