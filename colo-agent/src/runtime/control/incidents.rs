//! Feeds the incident policy with CPI and stalls, and passes on what it wants.

mod signal_reader;
mod stalls;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
    time::Duration,
};

use colo_core::{
    model::{Cgroup, FeatureName, Health, cgroup},
    policy::{
        incident::{self, Settings},
        measures::ControlPlan,
    },
    profile::{
        baseline::Exchange,
        signal::{Signal, Source},
    },
};

use self::{
    signal_reader::{Kernel, Marks},
    stalls::Stalls,
};
use super::{ControlInput, Tick};
use crate::kernel::{
    perf::{Orders, Survey},
    pressure,
};

/// How often the lists of whom to sample are renewed, while anyone is urgent.
const ROLL_CALL: Duration = Duration::from_secs(1);
/// How often the profiler is given the baselines to store.
const EXCHANGE: Duration = Duration::from_secs(5);

/// What exists only while the feature is on.
struct Senses {
    /// The error says why there is no CPI.
    survey: Result<Survey, Health>,
    stalls: Stalls,
    marks: Marks,
    next_roll_call: Duration,
    /// Whether anyone was urgent at the last one.
    had_urgent: bool,
}

impl Senses {
    fn open(root: &Cgroup) -> Self {
        let survey = Survey::start(root).map_err(|mut health| {
            if let Some(no_psi) = pressure::support(root).reason {
                health.reason = health.reason.map(|reason| format!("{reason}; but {no_psi}"));
            }
            health
        });
        let (stalls, marks) = <_>::default();
        Self { survey, stalls, marks, next_roll_call: Duration::ZERO, had_urgent: true }
    }
}

#[derive(Default)]
pub(super) struct Incidents {
    policy: incident::Incidents,
    senses: Option<Senses>,
    off: Option<Health>,
    baselines: Arc<Mutex<Exchange>>,
    next_exchange: Duration,
}

impl Incidents {
    pub(super) fn new(baselines: Arc<Mutex<Exchange>>) -> Self {
        Self { baselines, ..Self::default() }
    }

    /// With the probe, waiting for a CPU is answered by what the probe saw, and needs no experiment.
    pub(super) fn tick(&mut self, tick: &mut Tick, has_probe: bool, plan: &mut ControlPlan) {
        let (now, input) = (tick.now, tick.input);
        self.off = input.off.get(&FeatureName::Interference).cloned();
        let Some(root) = input.root.as_ref().filter(|_| self.off.is_none()) else {
            if self.senses.take().is_some() {
                self.policy.retain(&input.members, |_| false);
            }
            return;
        };
        let senses = self.senses.get_or_insert_with(|| Senses::open(root));
        let settings = Settings {
            floor: input.config.interference.floor.of(1000),
            learn: input.config.interference.learn.get(),
            dry_run: tick.enforcer.is_none(),
        };

        let cpi = senses.survey.iter().flat_map(Survey::samples);
        let cpi = cpi.map(|(workload, sample)| (Source { workload, signal: Signal::Cpi }, sample));
        for (source, sample) in cpi.chain(senses.stalls.samples(now, has_probe)) {
            self.policy.observe(now, &source, sample, &settings);
        }
        let was_on_experiment = self.policy.on_experiment().is_some();
        let survey = senses.survey.as_ref().ok();
        let mut kernel = Kernel { members: &input.members, survey, marks: &mut senses.marks };
        self.policy.step(now, &settings, &mut kernel);

        let is_new_experiment = !was_on_experiment && self.policy.on_experiment().is_some();
        if now >= senses.next_roll_call || tick.is_new_input || is_new_experiment {
            senses.next_roll_call = now + ROLL_CALL;
            let is_urgent = self.policy.urgent(now).next().is_some();
            let was_urgent = std::mem::replace(&mut senses.had_urgent, is_urgent);
            if is_urgent || was_urgent || tick.is_new_input || now >= self.next_exchange {
                roll_call(&mut self.policy, senses, tick, has_probe);
            }
            // If the profiler has the lock, the next roll call will do.
            if let Ok(mut exchange) = self.baselines.try_lock()
                && (now >= self.next_exchange || !exchange.stored.is_empty())
            {
                self.next_exchange = now + input.members.stretch(EXCHANGE);
                let online = input.members.online().map(|member| &member.path);
                self.policy.baselines.exchange(&mut exchange, online);
            }
        }
        self.policy.state(&settings, plan);
        tick.next = self.policy.due().map_or(tick.next, |due| due.min(tick.next));
        self.policy.take_events().into_iter().for_each(|event| tick.log.record(event));
    }

    pub(super) fn health(&self) -> Health {
        let Some(Senses { survey, .. }) = &self.senses else {
            return self
                .off
                .clone()
                .unwrap_or_else(|| Health::unsupported("cgroup v2 is not mounted", "mount it"));
        };
        survey.as_ref().map_or_else(Health::clone, Survey::health)
    }
}

fn roll_call(policy: &mut incident::Incidents, senses: &mut Senses, tick: &Tick, has_probe: bool) {
    let workloads = victims(tick.input);
    policy.retain(&tick.input.members, |source| {
        workloads.contains_key(&source.workload)
            && !(has_probe && source.signal == Signal::CpuStall)
    });
    let (cpi, stalled): (Vec<_>, Vec<_>) =
        policy.urgent(tick.now).partition(|source| source.signal == Signal::Cpi);
    senses.stalls.follow(&workloads, &stalled.iter().map(|it| it.workload.as_str()).collect());
    if let Ok(survey) = &mut senses.survey {
        let urgent = cpi.iter().map(|source| source.workload.clone()).collect();
        survey.order(Orders { workloads, urgent });
    }
}

/// A workload with batch inside it is left out: its figures include batch's own, which any pause
/// cures.
fn victims(input: &ControlInput) -> BTreeMap<String, Cgroup> {
    let batch = input.members.batch();
    let around_batch: BTreeSet<_> = batch.flat_map(|(it, _)| cgroup::ancestors(&it.path)).collect();
    let online = input.members.online().filter(|member| {
        input.own.as_ref() != Some(&member.path) && !around_batch.contains(&*member.path)
    });
    online.map(|member| (member.path.clone(), member.cgroup.clone())).collect()
}

#[cfg(test)]
mod tests {
    use colo_core::model::Member;

    use super::*;

    #[test]
    fn the_agent_batch_and_what_holds_batch_are_no_victims() {
        let members = [("web", 0), ("agent", 0), ("user", 0), ("user/job", 3)];
        let members = members.into_iter().map(|(path, level)| Member::sample(path, level));
        let input = ControlInput {
            members: members.collect(),
            own: Some("agent".into()),
            ..ControlInput::default()
        };
        assert_eq!(victims(&input).into_keys().collect::<Vec<_>>(), ["web"]);
    }
}
