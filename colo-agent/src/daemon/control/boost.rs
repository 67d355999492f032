//! Boosts.

use super::Tick;
use crate::report::api::Health;

#[derive(Default)]
pub(super) struct Boosts {}

impl Boosts {
    pub(super) fn tick(&mut self, _tick: &mut Tick) -> crate::knob::Knobs {
        <_>::default()
    }

    pub(super) fn health(&self) -> Health {
        Health::off("unwritten", "write it")
    }
}
