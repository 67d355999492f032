//! Answers harm to online work on the CPU: run-queue delay, incidents, and priority inversion.

mod affinity;
mod delay;
mod floors;
mod host;
mod incidents;
mod inversion;
mod locks;
mod probe;

use colo_core::model::{Feature, FeatureName, Health, HostKnob};

use self::{delay::Delays, incidents::Incidents, inversion::Inversions};
use crate::{
    actuator::{FastOutcome, TransientPlan},
    controllers::{Controller, Fast, FastReport, Status, Survey, Tick},
    kernel::{self, cores::cpu_list, delay::Probe, perf, pressure},
};

#[derive(Default)]
pub(super) struct Interference {
    delays: Delays,
    incidents: Incidents,
    inversions: Inversions,
}

impl Controller<Fast> for Interference {
    const FEATURES: &[&str] = &["interference", "cpi"];
    const SWITCH: Option<FeatureName> = Some(FeatureName::Interference);

    fn probe(survey: &Survey) -> Vec<Feature> {
        let health = Survey::as_root(|| {
            let probe = Probe::load(true).map_or_else(|health| health, |_| Health::ENFORCED);
            let search = kernel::host::read(HostKnob::SisUtil)
                .err()
                .filter(|_| cpu_list("online").len() > 1);
            let search =
                search.map(|error| kernel::host::without_idle_search(&format!("{error:#}")));
            search.into_iter().fold(probe, Health::or_worse)
        });
        let mut checks = vec![Feature::new("interference", health)];
        if let Some(root) = survey.hierarchies.root() {
            checks.push(Feature::new("cpi", Survey::as_root(|| perf::support(&root))));
            checks.push(Feature::new("pressure", pressure::support(&root)));
        }
        checks
    }

    fn plan(&mut self, tick: &mut Tick, plan: &mut TransientPlan) {
        // A limit that keeps an objective is no sign that the node suffers.
        let others = std::mem::take(&mut plan.quotas);
        self.delays.tick(tick, &self.inversions.boosted, plan);
        self.incidents.tick(tick, self.delays.watch.has_probe(), plan);
        plan.excuse(|path| tick.actuator.outcome().unthrottled.contains(path));
        plan.interference_quotas = plan.quotas.clone();
        others.iter().for_each(|(path, (most, evidence))| plan.throttle(path, *most, evidence));
        plan.lock_holders = self.inversions.lock_holders();
    }

    /// What has been learnt of each workload is kept.
    fn stand_down(&mut self, tick: &mut Tick, _: &mut TransientPlan) {
        (self.delays, self.inversions) = <_>::default();
        self.incidents.stand_down(&tick.input.members);
    }

    fn revise(&mut self, tick: &mut Tick, plan: &mut TransientPlan) {
        if !tick.input.is_off(FeatureName::Interference) {
            self.inversions.tick(tick, &mut self.delays, plan);
        }
        plan.unconfined = self.delays.confine_throttled(tick, plan);
    }

    fn report(&mut self, outcome: &FastOutcome, report: &mut FastReport) -> Status {
        self.delays.set_aside_waits_before_step();
        let Delays { watch, lately, .. } = &self.delays;
        report.delays = watch.delays().filter(|_| !self.delays.has_scheduler);
        report.escaped = watch.escaped();
        report.kicks = watch.kicks() && outcome.kick.is_none();
        report.behind = lately.behind();
        let failures = outcome.kick.iter().chain(&outcome.rt_boost).cloned();
        let health =
            vec![failures.fold(self.delays.health(), Health::or_worse), self.incidents.health()];
        Status { health, ..Status::default() }
    }
}
