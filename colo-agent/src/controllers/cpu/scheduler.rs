//! Replaces the kernel's scheduler with Colo's, where the config asks for that.

use colo_core::{
    config,
    model::{Feature, FeatureName, Health, State},
    policy::scheduler::classes,
};

use crate::{
    actuator::{Lasting, LastingPlan, SchedulerPlan, SlowOutcome, probe_scheduler},
    controllers::{Controller, Slow, SlowReport, Status, Survey, Tick},
    input::Input,
    kernel::sched_ext,
};

#[derive(Default)]
pub(in crate::controllers) struct SchedExt {
    /// What the machine lacks does not change while it runs.
    support: Option<Health>,
    /// Why it is not asked for, if it is not.
    obstacle: Option<Health>,
}

impl Controller<Slow> for SchedExt {
    const FEATURES: &[&str] = &["scheduler"];
    const SWITCH: Option<FeatureName> = Some(FeatureName::Cpu);

    fn probe(_: &Survey) -> Vec<Feature> {
        vec![Feature::new("scheduler", foreign().unwrap_or_else(probe_scheduler))]
    }

    fn plan(&mut self, tick: &mut Tick<Slow>, plan: &mut LastingPlan) {
        let Input { config, members, .. } = tick.input;
        self.obstacle = if config.cpu.scheduler == config::Scheduler::Stock {
            Some(Health::off(
                "the kernel's own is in use",
                "set `scheduler = \"colo\"` under [cpu]",
            ))
        } else {
            let support = self.support.get_or_insert_with(probe_scheduler);
            foreign().or((support.state != State::Enforced).then(|| support.clone()))
        };
        if self.obstacle.is_none() {
            let floor_millicores = config.interference.floor.of(1000);
            plan.push(Lasting::Scheduler(SchedulerPlan {
                classes: classes(members),
                floor_millicores,
            }));
        }
    }

    fn report(&mut self, outcome: &SlowOutcome, report: &mut SlowReport) -> Status {
        let outcome = outcome.scheduler.clone().transpose();
        report.scheduler = outcome.clone().ok().flatten();
        self.obstacle.clone().or(outcome.err()).unwrap_or(Health::ENFORCED).into()
    }
}

fn foreign() -> Option<Health> {
    let reason =
        format!("the sched_ext scheduler {:?} runs this machine", sched_ext::foreign_scheduler()?);
    Some(Health::unsupported(reason, "stop that scheduler, since Colo never displaces one"))
}
