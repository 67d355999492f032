//! Evictions.

use super::Tick;
use crate::{policy::measures::Measures, report::api::Health};

#[derive(Default)]
pub(super) struct Evictions {}

impl Evictions {
    pub(super) fn tick(&mut self, _tick: &mut Tick, _measures: &mut Measures) {}

    pub(super) fn health(&self) -> Health {
        Health::off("unwritten", "write it")
    }
}
