//! Makes batch the OOM killer's first choice.

use std::{collections::BTreeMap, time::Duration};

use colo_core::{
    model::{Feature, FeatureName, Health},
    policy::memory::oom_victims,
};

use crate::{
    actuator::{Lasting, LastingPlan, SlowOutcome},
    controllers::{Controller, Slow, SlowReport, Status, Survey, Tick},
    kernel::cgroup::ReadCgroup,
};

/// How often the processes that already have the score are looked at again.
const RECHECK: Duration = Duration::from_secs(4);

#[derive(Default)]
pub(in crate::controllers) struct OomScores {
    next_recheck: Duration,
    /// By workload. What failed is tried again only at a recheck, so it is kept until then.
    failed: BTreeMap<String, Health>,
}

impl Controller<Slow> for OomScores {
    const FEATURES: &[&str] = &["memory"];
    const SWITCH: Option<FeatureName> = Some(FeatureName::Memory);

    fn probe(_: &Survey) -> Vec<Feature> {
        Vec::new()
    }

    fn plan(&mut self, tick: &mut Tick<Slow>, plan: &mut LastingPlan) {
        let members = &tick.input.members;
        let victims = oom_victims(members, |job| tick.node.cgroup(&job.cgroup).is_populated());
        let cgroups =
            victims.into_iter().map(|job| (job.path.clone(), job.cgroup.clone())).collect();
        let recheck = tick.now >= self.next_recheck;
        if recheck {
            self.next_recheck = tick.now + members.stretch(RECHECK);
            self.failed.clear();
        }
        plan.push(Lasting::OomVictims { cgroups, recheck });
    }

    fn report(&mut self, outcome: &SlowOutcome, _: &mut SlowReport) -> Status {
        self.failed.extend(outcome.failed.clone());
        Health::of_paths(&self.failed).map(Health::into_degraded).into()
    }
}
