//! Tells the packet path of new workloads, without looking at the devices.

use colo_core::model::{Feature, FeatureName};

use crate::{
    actuator::{Lasting, LastingPlan, SlowOutcome},
    controllers::{Controller, Slow, SlowReport, Status, Survey, Tick},
};

#[derive(Default)]
pub(in crate::controllers) struct Tenants;

impl Controller<Slow> for Tenants {
    const FEATURES: &[&str] = &[];
    const SWITCH: Option<FeatureName> = Some(FeatureName::Network);
    const NEEDS_BATCH: bool = false;

    fn probe(_: &Survey) -> Vec<Feature> {
        Vec::new()
    }

    fn is_due(&self, tick: &Tick<Slow>) -> bool {
        tick.news.are_tenants_new
    }

    fn plan(&mut self, tick: &mut Tick<Slow>, plan: &mut LastingPlan) {
        plan.push(Lasting::Tenants(tick.news.tenants.to_vec()));
    }

    /// If that fails, `Network` plans afresh, and reports what it finds.
    fn report(&mut self, _: &SlowOutcome, _: &mut SlowReport) -> Status {
        Status::default()
    }
}
