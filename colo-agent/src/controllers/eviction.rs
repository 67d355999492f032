//! Lets the actuator evict for the needs that other controllers state.

use colo_core::model::{Feature, FeatureName, Health};

use crate::{
    actuator::{FastOutcome, TransientPlan, probe_eviction},
    controllers::{Controller, Fast, FastReport, Status, Survey, Tick},
};

#[derive(Default)]
pub(super) struct Eviction {
    support: Option<Health>,
}

impl Controller<Fast> for Eviction {
    const FEATURES: &[&str] = &["eviction"];
    const SWITCH: Option<FeatureName> = Some(FeatureName::Eviction);

    fn probe(survey: &Survey) -> Vec<Feature> {
        vec![Feature::new("eviction", probe_eviction(survey.hierarchies.root().as_ref()))]
    }

    fn plan(&mut self, tick: &mut Tick, plan: &mut TransientPlan) {
        if tick.news.is_new_input {
            self.support = Some(probe_eviction(tick.input.root.as_ref()));
        }
        plan.may_evict = true;
    }

    fn report(&mut self, outcome: &FastOutcome, _: &mut FastReport) -> Status {
        self.support.iter().chain(&outcome.eviction).cloned().reduce(Health::or_worse).into()
    }
}
