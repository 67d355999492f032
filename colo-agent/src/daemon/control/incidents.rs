//! Incidents.

use super::Tick;
use crate::{policy::measures::Measures, report::api::Health};

#[derive(Default)]
pub(super) struct Incidents {}

impl Incidents {
    pub(super) fn tick(&mut self, _tick: &mut Tick, _has_probe: bool, _measures: &mut Measures) {}

    pub(super) fn health(&self) -> Health {
        Health::off("unwritten", "write it")
    }
}
