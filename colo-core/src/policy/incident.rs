//! Finds harm, proves who causes it, and stops it.
//!
//! A signal that stays above its line raises an incident ([`watch`]). The busy batch workloads are
//! then paused for moments, to see whether the victim recovers ([`experiment`]), and fewer and
//! fewer of them until only the guilty are left ([`bisection`]). Those are throttled until the
//! signal is normal ([`hold`]). Eviction is asked for only when a second experiment convicts them
//! at the floor.
//!
//! There is one experiment at a time, since each would spoil the other's readings.
//!
//! The tests need a model of a service, so they are in `colo-sim`.

mod bisection;
mod experiment;
mod hold;
mod watch;

use std::{collections::BTreeMap, time::Duration};

pub use self::bisection::Suspect;
pub(super) use self::bisection::{Bisection, Stage, names};
use self::{
    experiment::{Experiment, Hypothesis, Proof, Verdict},
    hold::Hold,
    watch::Watch,
};
use super::measures::ControlPlan;
use crate::{
    model::{Event, Members},
    profile::{
        baseline::Baselines,
        signal::{Sample, Signal, Source},
    },
};

const REVIEW: Duration = Duration::from_secs(1);
/// After a conviction, time for other victims of the same culprit to recover.
const RESPITE: Duration = Duration::from_secs(3);
/// An experiment that convicts nobody is followed by this many times its length without one.
const RESPITE_FACTOR: u32 = 3;
const AUDIT_GAP: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// In millicores.
    pub floor: u64,
    pub learn: Duration,
    /// In a dry run no pause is real, so no experiment could prove anything.
    pub dry_run: bool,
}

/// The readings that only an experiment needs. Each covers the time since the last call.
pub trait SignalReader {
    /// `None` if nothing can be said, as when the workload did not run.
    fn reading(&mut self, source: &Source) -> Option<f64>;
    fn suspects(&mut self) -> Vec<Suspect>;
}

#[derive(Default)]
pub struct Incidents {
    pub baselines: Baselines,
    watches: BTreeMap<Source, Watch>,
    holds: BTreeMap<Source, Hold>,
    experiment: Option<Experiment>,
    is_interrupted: bool,
    next_review: Duration,
    next_experiment: Duration,
    next_audit: Duration,
    events: Vec<Event>,
}

impl Incidents {
    /// Takes a routine sample, of about a second or more.
    pub fn observe(&mut self, now: Duration, source: &Source, sample: Sample, settings: &Settings) {
        // Pauses colour every workload's samples.
        if self.experiment.is_some() || !sample.value.is_finite() || sample.span.is_zero() {
            return;
        }
        let goal = self.holds.get_mut(source).map(|hold| {
            hold.observe(now, sample.value, settings.floor);
            hold.goal
        });
        let (watch, baseline) =
            (self.watches.entry(source.clone()).or_default(), self.baselines.of(source));
        watch.observe(now, source.signal, sample, baseline, settings.learn, goal);
    }

    pub fn step(
        &mut self,
        now: Duration,
        settings: &Settings,
        signal_reader: &mut impl SignalReader,
    ) {
        if let Some(mut experiment) = self.experiment.take() {
            match experiment.step(now, settings, signal_reader) {
                Some(verdict) => self.conclude(now, &experiment, verdict, settings),
                None => self.experiment = Some(experiment),
            }
        } else if now >= self.next_review {
            self.next_review = now + REVIEW;
            for (source, _) in self.holds.extract_if(.., |_, hold| hold.give_back(now)) {
                let message = format!("its {} incident is over", source.signal.name());
                self.events.push(Event::state(message).about(&source.workload));
            }
            if now >= self.next_experiment && !self.is_interrupted {
                self.experiment =
                    self.accuse(now, settings).map(|it| Experiment::open(now, it, signal_reader));
            }
        }
    }

    /// While another experiment runs, there is none here, and so no eviction. Throttles go on.
    pub fn interrupt(&mut self, is_interrupted: bool) {
        self.is_interrupted = is_interrupted;
        self.experiment.take_if(|_| is_interrupted);
    }

    /// States all that is wanted now.
    pub fn state(&self, settings: &Settings, measures: &mut ControlPlan) {
        for (source, hold) in &self.holds {
            if source.signal == Signal::Cpi {
                measures.culprits.extend(hold.culprits());
            }
            hold.throttle(settings.floor, measures);
            hold.culprits().for_each(|culprit| measures.blame(&culprit, &source.workload));
            // No sample counts during an experiment, so a recovery would go unseen.
            if self.experiment.is_none() && !self.is_interrupted {
                hold.ask_for_eviction(measures);
            }
        }
        self.experiment.iter().for_each(|experiment| experiment.state(settings, measures));
        measures.has_experiment |= self.experiment.is_some();
    }

    /// When [`Self::step`] must be called, for a pause to end on time.
    pub fn due(&self) -> Option<Duration> {
        self.experiment.as_ref().map(|experiment| experiment.due)
    }

    /// The paths of the workloads that are throttled as proven culprits.
    pub fn culprits(&self) -> impl Iterator<Item = String> {
        self.holds.values().flat_map(Hold::culprits)
    }

    pub fn on_experiment(&self) -> Option<&Source> {
        self.experiment.as_ref().map(|experiment| &experiment.hypothesis.source)
    }

    /// The sources that should be sampled every second, the most pressing first. Some come twice.
    pub fn urgent(&self, now: Duration) -> impl Iterator<Item = &Source> {
        let high = self.watches.iter().filter(move |(_, watch)| watch.is_high(now));
        self.on_experiment()
            .into_iter()
            .chain(self.holds.keys())
            .chain(high.map(|(source, _)| source))
    }

    /// Lets go of sources that are no longer sampled, and of culprits that are no longer batch.
    pub fn retain(&mut self, members: &Members, is_sampled: impl Fn(&Source) -> bool) {
        let is_batch = |path: &str| members.get(path).is_some_and(|it| it.level.is_some());
        self.watches.retain(|source, _| is_sampled(source));
        self.holds.retain(|source, hold| is_sampled(source) && hold.retain(is_batch));
        self.experiment.take_if(|experiment| !is_sampled(&experiment.hypothesis.source));
        self.baselines.trim(|path| members.get(path).is_some());
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    /// The worst incident that a throttle is not already answering, or else a baseline in doubt.
    fn accuse(&mut self, now: Duration, settings: &Settings) -> Option<Hypothesis> {
        let may_audit = now >= self.next_audit && !settings.dry_run;
        let hypotheses = self.watches.iter().filter_map(|(source, watch)| {
            let hypothesis = watch.hypothesis(now, source, may_audit)?;
            self.holds
                .get(source)
                .is_none_or(|it| it.is_spent(settings.floor))
                .then_some(hypothesis)
        });
        let hypothesis = hypotheses.max_by(|a, b| a.gravity().total_cmp(&b.gravity()))?;
        if !hypothesis.is_audit {
            let event =
                Event::warning(format!("its {} stays high", hypothesis.source.signal.name()));
            self.events
                .push(event.about(&hypothesis.source.workload).because(hypothesis.to_string()));
        }
        Some(hypothesis)
    }

    fn conclude(
        &mut self,
        now: Duration,
        experiment: &Experiment,
        verdict: Verdict,
        settings: &Settings,
    ) {
        let hypothesis @ Hypothesis { source, is_audit, .. } = &experiment.hypothesis;
        let name = source.signal.name();
        self.next_experiment = now + (now - experiment.began) * RESPITE_FACTOR;
        if *is_audit {
            self.next_audit = now + AUDIT_GAP;
        }
        let watch = self.watches.entry(source.clone()).or_default();
        let baseline = self.baselines.of(source);
        let (message, evidence) = match verdict {
            Verdict::Guilty(proof) => return self.convict(now, hypothesis, &proof, settings),
            Verdict::Innocent { evidence, .. } if *is_audit => {
                baseline.vouch();
                (format!("its usual {name} owes nothing to batch"), evidence)
            }
            Verdict::Innocent { level, evidence } => {
                self.holds.remove(source);
                let sequel = if watch.excuse(now, level, hypothesis.line, baseline) {
                    "it has lasted, and is the new normal"
                } else {
                    "batch runs on"
                };
                (format!("batch is not the cause of its {name}: {sequel}"), evidence)
            }
            Verdict::Unproven(why) => {
                watch.adjourn(now);
                self.holds.get_mut(source).map(Hold::spare);
                (format!("nothing is proven about its {name}: {why}"), hypothesis.to_string())
            }
        };
        self.events.push(Event::state(message).about(&source.workload).because(evidence));
    }

    fn convict(
        &mut self,
        now: Duration,
        hypothesis: &Hypothesis,
        proof: &Proof,
        settings: &Settings,
    ) {
        let source = &hypothesis.source;
        let baseline = self.baselines.of(source);
        if hypothesis.is_audit {
            baseline.correct(proof.without_batch, proof.error);
        }
        let line = baseline.line(source.signal, settings.learn).unwrap_or(hypothesis.line);
        // What is left with every suspect stopped, no throttle can take away.
        let goal = line.mean.max(proof.without_batch) + line.reach;
        let hold = self.holds.entry(source.clone()).or_default();
        let is_incurable = hold.sentence(now, proof, goal, settings.floor);

        self.next_experiment = now + RESPITE;
        self.watches.values_mut().for_each(Watch::start_again);
        let watch = self.watches.entry(source.clone()).or_default();
        let how = if is_incurable {
            watch.adjourn(now);
            ", even at the floor"
        } else {
            watch.forgive();
            ""
        };
        let (name, culprits) = (source.signal.name(), names(&proof.culprits));
        let event = Event::warning(format!("its {name} is raised by {culprits}{how}"));
        self.events.push(event.about(&source.workload).because(&proof.evidence));
    }
}
