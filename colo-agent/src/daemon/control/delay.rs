//! Delays.

use super::Tick;
use crate::{policy::measures::Measures, report::api::Health};

#[derive(Default)]
pub(super) struct Delays {}

impl Delays {
    pub(super) fn tick(&mut self, _tick: &mut Tick, _measures: &mut Measures) {}

    pub(super) fn health(&self) -> Health {
        Health::off("unwritten", "write it")
    }
}
impl Delays {
    pub(super) fn has_probe(&self) -> bool {
        false
    }
    pub(super) fn histograms(
        &self,
    ) -> std::collections::BTreeMap<String, crate::report::api::Delay> {
        <_>::default()
    }
}
