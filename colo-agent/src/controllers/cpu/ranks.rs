//! Gives batch the lowest CPU priority that the kernel has.

use std::collections::BTreeMap;

use colo_core::{
    model::{BATCH_SLICE, Cgroup, Feature, FeatureName, Health, Rank, State, cgroup},
    policy::cpu::{self, Plan},
};

use crate::{
    actuator::{Lasting, LastingPlan, Originals, SlowOutcome},
    controllers::{Controller, Slow, SlowReport, Status, Survey, Tick},
    kernel::{self, cgroup::ReadCgroup, cpu::Snapshot, systemd::Manager},
};

#[derive(Default)]
pub(in crate::controllers) struct Ranks {
    /// `None` while it is off.
    support: Option<Health>,
    /// By path: how well each batch workload will yield, if the plan is carried out.
    expected: BTreeMap<String, Health>,
    warning: Option<String>,
    /// Its version, once it has answered.
    systemd: Option<u32>,
}

impl Controller<Slow> for Ranks {
    const FEATURES: &[&str] = &["cpu"];
    const SWITCH: Option<FeatureName> = Some(FeatureName::Cpu);

    fn probe(survey: &Survey) -> Vec<Feature> {
        let hierarchies = &survey.hierarchies;
        // The root has no `cpu.idle` on v2, so it takes a child that has the controller to tell.
        let root = hierarchies.cpu().and_then(|root| Cgroup::at(root.into()));
        let ranked = root.iter().flat_map(Cgroup::children).find(|child| child.rank().is_some());
        let health = if ranked.is_some_and(|child| child.read("cpu.idle").is_none()) {
            Health::unsupported("this kernel has no cpu.idle", "use Linux 6.1 or later")
        } else {
            let support = cpu::support(kernel::cpu::find_controller(hierarchies));
            foreign_scheduler().into_iter().fold(support, Health::or_worse)
        };
        vec![Feature::new("cpu", health)]
    }

    fn plan(&mut self, tick: &mut Tick<Slow>, plan: &mut LastingPlan) {
        let snapshot = Snapshot { kicks: tick.news.fast.kicks, ..self.read(tick) };
        let (support, mut ranks) =
            (cpu::support(snapshot.controller), cpu::plan(tick.news.inventory, &snapshot));
        let ranked = tick.input.members.batch().filter(|_| support.state == State::Enforced);
        for (job, _) in ranked.filter(|(job, _)| !job.holds_others) {
            let mut around = cgroup::ancestors(&job.path).chain([job.path.as_str()]);
            if !around.any(|path| ranks.threads.contains_key(path))
                && tick.actuator.has_real_time(job)
            {
                ranks.threads.insert(job.path.clone(), job.cgroup.clone());
            }
        }
        if tick.input.scheduler.is_some() {
            // It puts batch behind all online work, wherever in the tree each is.
            ranks.health.values_mut().for_each(|health| *health = Health::ENFORCED);
        }
        self.support = Some(support);
        self.ask_for(ranks, tick, plan);
    }

    /// `colo off` also lifts the rank that the batch slice's own unit file gives it.
    fn stand_down(&mut self, tick: &mut Tick<Slow>, plan: &mut LastingPlan) {
        let is_lifted = tick.news.overrides.is_off(FeatureName::Cpu);
        let ranks = if is_lifted { cpu::lifted(&self.read(tick)) } else { Plan::default() };
        self.support = None;
        self.ask_for(ranks, tick, plan);
    }

    fn report(&mut self, outcome: &SlowOutcome, report: &mut SlowReport) -> Status {
        let mut parts = std::mem::take(&mut self.expected);
        // A workload yields no better than the batch workload that it is in.
        for (path, health) in &mut parts {
            if let Some(outer) = cgroup::ancestors(path).find_map(|above| outcome.failed.get(above))
            {
                *health = health.clone().or_worse(outer.clone());
            }
        }
        parts.extend(outcome.failed.clone());
        let mut status =
            Status { warnings: Vec::from_iter(self.warning.take()), ..Status::default() };
        match self.support.clone() {
            Some(mut health) if health.state == State::Enforced => {
                if let Some(foreign) = foreign_scheduler() {
                    let parts = parts.values_mut().chain([&mut health]);
                    parts.for_each(|part| *part = foreign.clone().or_worse(part.clone()));
                }
                status.health.push(Health::of_paths(&parts).unwrap_or(health));
            }
            Some(health) => status.health.push(health),
            None => status.not_undone.extend(parts.iter().map(|(path, Health { reason, .. })| {
                format!("{path} still has batch's CPU rank: {}", reason.as_deref().unwrap_or(""))
            })),
        }
        report.ranks = parts;
        status
    }
}

impl Ranks {
    fn read(&mut self, tick: &Tick<Slow>) -> Snapshot {
        self.systemd = self.systemd.or_else(|| Manager::connect()?.version());
        kernel::cpu::read(&tick.input.hierarchies, tick.news.inventory, self.systemd)
    }

    fn ask_for(&mut self, mut ranks: Plan, tick: &Tick<Slow>, plan: &mut LastingPlan) {
        (self.expected, self.warning) = (std::mem::take(&mut ranks.health), slice_warning(tick));
        plan.push(Lasting::Ranks(ranks));
    }
}

/// The batch slice's own unit file ranks it, even while the agent ranks nothing.
fn slice_warning(tick: &Tick<Slow>) -> Option<String> {
    let fix = if tick.actuator.is_dry_run() {
        format!("`systemctl set-property --runtime {BATCH_SLICE} CPUWeight=100`")
    } else if !tick.input.config.cpu.enabled && !tick.news.overrides.is_off(FeatureName::Cpu) {
        "`colo off cpu`".into()
    } else {
        return None;
    };
    let slice = Cgroup::at(tick.input.hierarchies.cpu()?.join(BATCH_SLICE))?;
    // On cgroup v1, systemd makes 2 shares of `idle`.
    let is_idle = matches!(slice.rank()?, Rank::Idle | Rank::Weight(..=2));
    (is_idle && slice.is_populated()).then(|| {
        format!(
            "this agent ranks nothing, but the work in {BATCH_SLICE} still yields the CPU, since \
             the slice itself is idle; to lift that, run {fix}"
        )
    })
}

fn foreign_scheduler() -> Option<Health> {
    let name = kernel::sched_ext::foreign_scheduler()?;
    let reason = format!(
        "the sched_ext scheduler {name:?} runs this machine, and need not obey cpu.idle, cpu.weight or cpu.max"
    );
    Some(Health::degraded(reason, "stop that scheduler"))
}
