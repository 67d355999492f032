//! What the controllers tell the runtime, and those of the other loop.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use colo_common::cluster::Load;
use colo_core::model::{
    Feature, Health,
    latency::{Objective, Standing},
};

use super::{Cadence, Registered, Status};
use crate::{
    api::protocol::LinkReport,
    input::Watched,
    kernel::{
        delay::{Delays, Escaped},
        sched_ext::Scheduler,
    },
};

#[derive(Clone, Default)]
pub(crate) struct FastReport {
    pub summary: Summary,
    pub delays: Option<Delays>,
    pub escaped: Option<Escaped>,
    /// The batch workloads that each online one has lately waited behind.
    pub behind: BTreeMap<String, Vec<String>>,
    /// Batch workloads that are proven to raise some workload's CPI.
    pub culprits: BTreeSet<String>,
    /// By path.
    pub objectives: BTreeMap<String, (Objective, Standing)>,
    /// Whether a CPU peak is forecast.
    pub expects_peak: bool,
    /// What is being done to each workload, in words.
    pub measures: BTreeMap<String, Vec<String>>,
    /// Whether batch is made to give way at once where it runs ahead of online work.
    pub kicks: bool,
    /// On a Kubernetes node: of CPU and of memory, and the harm that is being answered.
    pub loads: Option<[Load; 2]>,
    pub interference: Option<String>,
    /// The share of online's CPU use that is on CPUs which batch may not use.
    pub pinned: f64,
    /// When the loop last ran.
    pub at: Option<Instant>,
}

/// Each field keeps its value until its controller next runs.
#[derive(Default)]
pub(crate) struct SlowReport {
    /// By path: how well each batch workload yields the CPU.
    pub ranks: BTreeMap<String, Health>,
    /// Colo's scheduler, while it is loaded.
    pub scheduler: Option<Scheduler>,
    pub io: Watched,
    pub network: NetworkReport,
    /// Whether every controller has had its first turn.
    pub has_run: bool,
}

#[derive(Default)]
pub(crate) struct NetworkReport {
    /// With its interface index, where there is a device. Traffic is filled in when asked for.
    pub links: Vec<(Option<u32>, LinkReport)>,
    /// Whether some link's capacity is being learnt.
    pub is_learning: bool,
}

/// The statuses of several controllers, merged.
#[derive(Clone, Default)]
pub(crate) struct Summary {
    pub features: Vec<Feature>,
    pub warnings: Vec<String>,
    pub not_undone: Vec<String>,
}

impl Summary {
    pub(crate) fn of<C: Cadence>(controllers: &[Box<dyn Registered<C>>]) -> Self {
        let mut summary = Self::default();
        for controller in controllers {
            let (names, Status { health, warnings, not_undone }) = controller.status();
            names.iter().zip(health).for_each(|(name, health)| summary.add(name, health.clone()));
            summary.warnings.extend_from_slice(warnings);
            summary.not_undone.extend_from_slice(not_undone);
        }
        summary
    }

    /// A feature is as good as its worst part.
    pub(crate) fn add(&mut self, name: &str, health: Health) {
        match self.features.iter_mut().find(|feature| feature.name == name) {
            Some(feature) => feature.health = feature.health.clone().or_worse(health),
            None => self.features.push(Feature::new(name, health)),
        }
    }
}
