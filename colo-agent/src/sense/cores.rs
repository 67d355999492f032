//! The machine's physical cores, and which CPUs a cgroup may use.

use std::collections::BTreeSet;

use crate::{cgroup::Cgroup, cpuset::CpuSet};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Core {
    /// Its SMT siblings.
    pub cpus: CpuSet,
    /// Its NUMA node.
    pub node: u32,
}

pub(crate) fn read() -> Vec<Core> {
    let list = |path: String| std::fs::read_to_string(path).ok()?.parse::<CpuSet>().ok();
    let nodes = list("/sys/devices/system/node/online".into()).unwrap_or_default();
    let nodes = nodes.iter().filter_map(|&node| {
        Some((node, list(format!("/sys/devices/system/node/node{node}/cpulist"))?))
    });
    let nodes: Vec<_> = nodes.collect();
    let core = |cpu: &u32| {
        let siblings = CpuSet::of_machine(&format!("cpu{cpu}/topology/thread_siblings_list"));
        Core {
            cpus: siblings.iter().chain([cpu]).copied().collect(),
            node: nodes.iter().find(|(_, cpus)| cpus.contains(cpu)).map_or(0, |(node, _)| *node),
        }
    };
    CpuSet::of_machine("online").iter().map(core).collect::<BTreeSet<_>>().into_iter().collect()
}

/// The CPUs that a cgroup gets from those above it, narrowed to `own`, its own `cpuset.cpus`.
pub(crate) fn allowed(cgroup: &Cgroup, own: Option<&str>) -> CpuSet {
    let mut above = cgroup.ancestors().into_iter().rev();
    let granted = above.find_map(|it| it.read("cpuset.cpus.effective")?.parse().ok());
    let granted = granted.unwrap_or_else(|| CpuSet::of_machine("online"));
    let own: CpuSet = own.and_then(|own| own.parse().ok()).unwrap_or_default();
    // A list that names none of those, or nothing, gets them all.
    if granted.is_disjoint(&own) { granted } else { granted.intersection(&own).copied().collect() }
}
