//! Answers harm to online work on the CPU: run-queue delay, incidents, and priority inversion.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use colo_core::{model::Health, policy::measures::ControlPlan, profile::baseline::Exchange};

use super::{Controller, Report, Tick, delay::Delays, incidents::Incidents, inversion::Inversions};
use crate::actuator::Transient;

pub(super) struct Interference {
    delays: Delays,
    incidents: Incidents,
    inversions: Inversions,
}

impl Interference {
    pub(super) fn new(baselines: Arc<Mutex<Exchange>>) -> Self {
        let incidents = Incidents::new(baselines);
        Self { delays: <_>::default(), incidents, inversions: <_>::default() }
    }
}

impl Controller for Interference {
    fn plan(&mut self, tick: &mut Tick, plan: &mut ControlPlan) {
        self.delays.tick(tick, &self.inversions.boosted, plan);
        self.incidents.tick(tick, self.delays.watch.has_probe(), plan);
        plan.excuse(|path| tick.unthrottled.contains(path));
        plan.interference_quotas = plan.quotas.clone();
    }

    fn revise(&mut self, tick: &mut Tick, plan: &mut ControlPlan) {
        self.inversions.tick(tick, &mut self.delays, plan);
        plan.unconfined = self.delays.confine_throttled(tick, plan);
    }

    fn apply(&mut self, now: Duration, transient: &mut Transient) {
        self.inversions.apply(now, transient);
    }

    fn report(&self, report: &mut Report) {
        let Delays { watch, lately, .. } = &self.delays;
        let health =
            self.inversions.health().into_iter().fold(self.delays.health(), Health::or_worse);
        report.add_feature("interference", health);
        report.add_feature("cpi", self.incidents.health());
        report.delays = watch.delays();
        report.escaped = watch.escaped();
        report.kicks = watch.kicks();
        report.behind = lately.behind();
    }
}
