//! One pass over cache and memory bandwidth.

use std::collections::BTreeSet;

use super::engine::Engine;
use crate::report::{api::Health, events::Event};

#[derive(Default)]
pub(super) struct Cache {}

impl Cache {
    pub(super) fn health(&self) -> Health {
        Health::off("unwritten", "write it")
    }

    /// What a dry run says that it would do.
    pub(super) fn intentions(&self) -> Vec<Event> {
        Vec::new()
    }
}

impl Engine {
    /// `culprits` are the batch workloads that are reined in for harm that they did.
    pub(super) fn reconcile_cache(&mut self, _culprits: &BTreeSet<String>) {}
}
