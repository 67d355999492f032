//! Times each service's requests, runs `colo verify`, and keeps objectives.

mod meter;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use colo_core::{
    model::{
        Feature, FeatureName, Health,
        latency::{Objective, Standing},
    },
    policy::latency::{
        history::History,
        objective::{Node, Objectives},
        verify::Verification,
        windows::{Floors, Reading},
    },
};
use jiff::Timestamp;

use self::meter::Meter;
use crate::{
    actuator::{FastOutcome, Originals, TransientPlan},
    controllers::{Controller, Fast, FastReport, Status, Survey, Tick},
    kernel::latency::Probe,
};

/// How often the requests are read, outside an experiment.
const PERIOD: Duration = Duration::from_secs(1);
/// A `colo verify` that has not asked for its progress for this long has gone.
const CALLER_TIMEOUT: Duration = Duration::from_secs(5);

/// What the fast loop and the engine both use. Neither holds it for long.
#[derive(Clone, Default)]
pub(crate) struct SharedLatency(Arc<Mutex<Latencies>>);

#[derive(Default)]
pub(crate) struct Latencies {
    pub history: History,
    pub verify: Option<Verify>,
}

/// The engine adds it, and takes it away once it is over.
pub(crate) struct Verify {
    pub verification: Verification,
    /// The process that asked for it, and when it last did.
    pub caller: Option<i32>,
    pub asked: Instant,
    /// Why it could not go on.
    pub failure: Option<String>,
}

impl SharedLatency {
    pub(crate) fn lock(&self) -> MutexGuard<'_, Latencies> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Default)]
pub(super) struct Latency {
    meter: Meter,
    objectives: Objectives,
    is_following: bool,
    next_reading: Duration,
    /// As of the last tick.
    lock_holders: BTreeSet<String>,
    has_other_experiment: bool,
    /// Whether it had one itself.
    has_experiment: bool,
}

impl Controller<Fast> for Latency {
    const FEATURES: &[&str] = &["latency"];
    const SWITCH: Option<FeatureName> = Some(FeatureName::Latency);
    const NEEDS_BATCH: bool = false;

    fn probe(survey: &Survey) -> Vec<Feature> {
        let check = |root| Probe::load(&root).map_or_else(|health| health, |_| Health::ENFORCED);
        let health = survey.hierarchies.root().map(|root| Survey::as_root(|| check(root)));
        vec![Feature::new("latency", health.unwrap_or_else(meter::without_cgroup_v2))]
    }

    fn plan(&mut self, tick: &mut Tick, plan: &mut TransientPlan) {
        let (now, input) = (tick.now, tick.input);
        if tick.news.is_new_input || !std::mem::replace(&mut self.is_following, true) {
            self.objectives.follow(&input.members);
        }
        let node = Node {
            members: &input.members,
            floors: Floors {
                cpu: input.config.interference.floor.of(1000),
                disk: (!input.is_off(FeatureName::Io) && !input.io.disks.is_empty())
                    .then(|| input.config.io.floor()),
            },
            may_hold: !tick.actuator.is_dry_run()
                && !input.switched_off.contains_key(&FeatureName::Interference),
            is_busy: self.has_other_experiment,
            lock_holders: &self.lock_holders,
        };
        let mut shared = tick.news.latency.lock();
        let Latencies { history, verify } = &mut *shared;
        verify.take_if(|verify| verify.asked.elapsed() > CALLER_TIMEOUT);
        let is_wanted = input.no_batch.is_none()
            || input.config.latency.always
            || !self.objectives.is_empty()
            || verify.is_some();
        let is_on = self.meter.follow(tick, is_wanted);
        if let Some(verify) = verify {
            let refusal = (!node.may_hold).then(|| "`interference` was turned off".to_owned());
            verify.failure = verify.failure.take().or(refusal).or(self.meter.failure());
        }
        if !is_on {
            self.has_experiment = false;
            return history.pause(Timestamp::now().as_second());
        }
        let running = verify.as_mut().filter(|verify| verify.failure.is_none());
        let mut verification =
            running.map(|verify| &mut verify.verification).filter(|it| !it.is_over());

        let due = |verification: &Option<&mut Verification>, objectives: &Objectives| {
            verification.as_ref().map_or(objectives.due(), |verification| verification.due())
        };
        if now >= due(&verification, &self.objectives).unwrap_or(self.next_reading) {
            let is_judged = verification.is_some() || !self.objectives.is_empty();
            let reading: Reading = self.meter.read(tick, is_judged);
            self.next_reading =
                now + if is_judged { PERIOD } else { input.members.stretch(PERIOD) };
            history.add(&reading, Timestamp::now().as_second());
            match &mut verification {
                Some(verification) => {
                    self.objectives.interrupt();
                    verification.observe(now, &reading);
                }
                None => self.objectives.observe(now, &reading, node),
            }
        }
        let due = due(&verification, &self.objectives);
        tick.next = tick.next.min(due.unwrap_or(Duration::MAX));
        (self.has_experiment, plan.has_experiment) = (due.is_some(), due.is_some());
        if let Some(verification) = verification {
            verification.state(node.members, node.lock_holders, node.floors, plan);
        }
        self.objectives.state(node, plan);
        self.objectives.take_events().into_iter().for_each(|event| tick.log.record(event));
    }

    fn stand_down(&mut self, tick: &mut Tick, _: &mut TransientPlan) {
        *self = Self::default();
        let mut shared = tick.news.latency.lock();
        shared.history.pause(Timestamp::now().as_second());
        shared
            .verify
            .iter_mut()
            .for_each(|it| it.failure = Some("`latency` was turned off".into()));
    }

    fn revise(&mut self, _: &mut Tick, plan: &mut TransientPlan) {
        self.has_other_experiment = plan.has_experiment && !self.has_experiment;
        self.lock_holders.clone_from(&plan.lock_holders);
    }

    fn report(&mut self, _: &FastOutcome, report: &mut FastReport) -> Status {
        let is_blind = self.meter.failure().is_some();
        let standings = self.objectives.standings().map(|(path, objective, standing)| {
            (path.clone(), (objective, if is_blind { Standing::NotMeasured } else { standing }))
        });
        report.objectives = standings.collect();
        let unkept = Health::of_paths(&unkept(&report.objectives));
        unkept.into_iter().fold(self.meter.health(), Health::or_worse).into()
    }
}

/// By path: the objectives that Colo cannot keep, or cannot judge.
fn unkept(objectives: &BTreeMap<String, (Objective, Standing)>) -> BTreeMap<String, Health> {
    let unkept = objectives.iter().filter_map(|(path, (_, standing))| {
        let fix = match standing {
            Standing::AtFloor => {
                "stop the batch that `colo explain` names, or loosen the objective"
            }
            Standing::NotMeasured => "remove the objective; the other protection still holds",
            Standing::TooFewRequests => {
                "none, if the service is idle: it takes 50 requests a second"
            }
            Standing::NotEnforced => "turn `interference` on, outside a dry run",
            _ => return None,
        };
        Some((path.clone(), Health::degraded(format!("its objective is {standing}"), fix)))
    });
    unkept.collect()
}
