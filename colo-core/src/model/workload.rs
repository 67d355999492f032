//! Workloads, and the class of each.

mod changes;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use colo_common::units::{Class, Level};

use super::Pod;
use crate::config::{Rule, WorkloadOptions};

/// A cgroup and everything below it, but for any other workload inside it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Workload {
    /// From the cgroup root, with no leading slash.
    pub path: String,
    /// Its id on cgroup v2. `None` if it exists only on v1.
    pub id: Option<u64>,
    /// A pod's name, or a container's once its runtime has given it.
    pub name: Option<String>,
    pub pod: Option<Arc<Pod>>,
    /// `Some` for batch.
    pub level: Option<Level>,
    pub source: Source,
    pub options: WorkloadOptions,
}

impl Workload {
    pub fn class(&self) -> Class {
        if self.level.is_some() { Class::Batch } else { Class::Online }
    }
}

/// What gave a workload its class. An earlier variant outranks a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Override,
    Rule {
        index: usize,
    },
    Pod,
    BatchSlice,
    /// A user's job.
    Job,
    /// A login session that batch work has opened.
    Session,
    Default,
}

impl Source {
    pub fn describe(self, rules: &[Rule]) -> Option<String> {
        match self {
            Self::Override => Some("colo class set".into()),
            Self::Rule { index } => rules.get(index).map(Rule::describe),
            Self::Job => Some("its user".into()),
            Self::Session => Some("the batch work that opened it".into()),
            Self::Pod => Some("the pod's labels or requests".into()),
            Self::BatchSlice => Some("the batch slice".into()),
            Self::Default => None,
        }
    }
}

/// The outcome of one walk over the cgroup tree.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Inventory {
    /// Parents before their children.
    pub workloads: Vec<Workload>,
    /// Cgroups that did not get the class that was asked for, each with the reason and the fix.
    pub refused: Vec<(String, String)>,
    /// Cgroups that hold online work, so that only their other children are batch, each with a note.
    pub split: Vec<(String, String)>,
    pub warnings: Vec<String>,
    /// Empty unless some rule selects containers.
    pub containers: Running,
}

impl Inventory {
    pub fn batch(&self) -> impl Iterator<Item = (&Workload, Level)> {
        self.workloads.iter().filter_map(|workload| Some((workload, workload.level?)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Runtime {
    Docker,
    Podman,
}

impl Runtime {
    /// The runtime and the id of the container that a cgroup of this name holds.
    pub fn of_cgroup(name: &str) -> Option<(Self, &str)> {
        let stem = name.strip_suffix(".scope").unwrap_or(name);
        let (runtime, id) = match stem.split_once('-') {
            None => (Self::Docker, stem),
            Some(("docker", id)) => (Self::Docker, id),
            // Under `--cgroups=split`, as Quadlet runs it, the name is libpod-payload-ID.
            Some(("libpod", id)) => (Self::Podman, id.strip_prefix("payload-").unwrap_or(id)),
            Some(_) => return None,
        };
        (id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit())).then_some((runtime, id))
    }
}

/// The ids of the containers that have a cgroup.
pub type Running = BTreeMap<Runtime, BTreeSet<String>>;
