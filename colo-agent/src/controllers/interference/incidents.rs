//! Feeds the incident policy with CPI and stalls, and passes on what it wants.

mod signal_reader;
mod stalls;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use colo_core::{
    model::{Cgroup, Health, Members, cgroup},
    policy::{
        incident::{self, Settings},
        measures::ControlPlan,
    },
    profile::signal::{Signal, Source},
};

use self::{
    signal_reader::{Kernel, Marks},
    stalls::Stalls,
};
use crate::{
    actuator::Originals,
    controllers::Tick,
    input::Input,
    kernel::{
        perf::{Orders, Survey},
        pressure,
    },
};

/// How often the lists of whom to sample are renewed, while anyone is urgent.
const RESELECT: Duration = Duration::from_secs(1);
/// How often the profiler is given the baselines to store.
const EXCHANGE: Duration = Duration::from_secs(5);

/// What exists only while the feature is on.
struct Samplers {
    /// The error says why there is no CPI.
    survey: Result<Survey, Health>,
    stalls: Stalls,
    marks: Marks,
    next_selection: Duration,
    /// Whether anyone was urgent at the last one.
    had_urgent: bool,
}

impl Samplers {
    fn open(root: &Cgroup) -> Self {
        let survey = Survey::start(root).map_err(|mut health| {
            if let Some(no_psi) = pressure::support(root).reason {
                health.reason = health.reason.map(|reason| format!("{reason}; but {no_psi}"));
            }
            health
        });
        let (stalls, marks) = <_>::default();
        Self { survey, stalls, marks, next_selection: Duration::ZERO, had_urgent: true }
    }
}

#[derive(Default)]
pub(super) struct Incidents {
    policy: incident::Incidents,
    samplers: Option<Samplers>,
    next_exchange: Duration,
}

impl Incidents {
    pub(super) fn stand_down(&mut self, members: &Members) {
        if self.samplers.take().is_some() {
            self.policy.retain(members, |_| false);
        }
    }

    /// With the probe, waiting for a CPU is answered by what the probe saw, and needs no experiment.
    pub(super) fn tick(&mut self, tick: &mut Tick, has_probe: bool, plan: &mut ControlPlan) {
        let (now, input) = (tick.now, tick.input);
        let Some(root) = &input.root else { return self.stand_down(&input.members) };
        let samplers = self.samplers.get_or_insert_with(|| Samplers::open(root));
        let settings = Settings {
            floor: input.config.interference.floor.of(1000),
            learn: input.config.interference.learn.get(),
            dry_run: tick.actuator.is_dry_run(),
        };

        let cpi = samplers.survey.iter().flat_map(Survey::samples);
        let cpi = cpi.map(|(workload, sample)| (Source { workload, signal: Signal::Cpi }, sample));
        self.policy.interrupt(plan.has_experiment);
        for (source, sample) in cpi.chain(samplers.stalls.samples(now, has_probe)) {
            self.policy.observe(now, &source, sample, &settings);
        }
        let had_experiment = self.policy.on_experiment().is_some();
        let survey = samplers.survey.as_ref().ok();
        let mut kernel = Kernel { members: &input.members, survey, marks: &mut samplers.marks };
        self.policy.step(now, &settings, &mut kernel);

        let is_new_experiment = !had_experiment && self.policy.on_experiment().is_some();
        if now >= samplers.next_selection || tick.news.is_new_input || is_new_experiment {
            samplers.next_selection = now + RESELECT;
            let is_urgent = self.policy.urgent(now).next().is_some();
            let was_urgent = std::mem::replace(&mut samplers.had_urgent, is_urgent);
            if is_urgent || was_urgent || tick.news.is_new_input || now >= self.next_exchange {
                select_workloads(&mut self.policy, samplers, tick, has_probe);
            }
            // If the profiler has the lock, the next round will do.
            if let Ok(mut exchange) = tick.news.baselines.try_lock()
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
        let Some(Samplers { survey, .. }) = &self.samplers else {
            return Health::unsupported("cgroup v2 is not mounted", "mount it");
        };
        survey.as_ref().map_or_else(Health::clone, Survey::health)
    }
}

fn select_workloads(
    policy: &mut incident::Incidents,
    samplers: &mut Samplers,
    tick: &Tick,
    has_probe: bool,
) {
    let workloads = victims(tick.input);
    policy.retain(&tick.input.members, |source| {
        workloads.contains_key(&source.workload)
            && !(has_probe && source.signal == Signal::CpuStall)
    });
    let (cpi, stalled): (Vec<_>, Vec<_>) =
        policy.urgent(tick.now).partition(|source| source.signal == Signal::Cpi);
    samplers.stalls.follow(&workloads, &stalled.iter().map(|it| it.workload.as_str()).collect());
    if let Ok(survey) = &mut samplers.survey {
        let urgent = cpi.iter().map(|source| source.workload.clone()).collect();
        survey.order(Orders { workloads, urgent });
    }
}

/// A workload with batch inside it is left out: its figures include batch's own, which any pause
/// cures.
fn victims(input: &Input) -> BTreeMap<String, Cgroup> {
    let batch = input.members.batch();
    let around_batch: BTreeSet<_> = batch.flat_map(|(it, _)| cgroup::ancestors(&it.path)).collect();
    let online = input
        .members
        .online()
        .filter(|member| input.protects(member) && !around_batch.contains(&*member.path));
    online.map(|member| (member.path.clone(), member.cgroup.clone())).collect()
}

#[cfg(test)]
mod tests {
    use colo_core::model::Member;

    use super::*;
    use crate::input::Input;

    #[test]
    fn the_agent_batch_and_what_holds_batch_are_no_victims() {
        let members = [("web", 0), ("agent", 0), ("user", 0), ("user/job", 3)];
        let members = members.into_iter().map(|(path, level)| Member::sample(path, level));
        let input =
            Input { members: members.collect(), own: Some("agent".into()), ..Input::default() };
        assert_eq!(victims(&input).into_keys().collect::<Vec<_>>(), ["web"]);
    }
}
