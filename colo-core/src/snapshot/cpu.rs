//! Where each batch workload stands in the cpu hierarchy.

use std::collections::{BTreeMap, BTreeSet};

use crate::model::{Cgroup, Rank};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Controller {
    Missing,
    V1,
    V2,
}

/// A batch workload's cgroup, or one above it.
#[derive(Clone, Debug)]
pub struct Node {
    pub cgroup: Cgroup,
    pub rank: Option<Rank>,
    /// For one above a batch workload: whether processes are in it, as against below it.
    pub has_processes: bool,
    /// For one above a batch workload: its siblings that hold processes, by name.
    pub busy_siblings: Vec<String>,
}

#[derive(Clone, Debug)]
pub struct Snapshot {
    pub controller: Controller,
    /// By path. The root is "". A workload with no cgroup in this hierarchy is absent.
    pub nodes: BTreeMap<String, Node>,
    /// Whether user processes, other than PID 1 and the agent, are in the root cgroup itself.
    pub work_in_root: bool,
    /// The cgroups above batch whose online children share the CPU by thread. Enabling the
    /// controller there would change their shares.
    pub flat: BTreeSet<String>,
    /// systemd's version, if it runs this host and can be reached.
    pub systemd: Option<u32>,
    /// By path: the batch workloads that are its units, each with its name and its v2 cgroup.
    pub units: BTreeMap<String, (String, Cgroup)>,
    /// Whether the fast loop kicks batch off a CPU that online work waits for.
    pub kicks: bool,
}
