//! What every controller is told: who is on the node, and what the operator wants.

use std::collections::BTreeMap;

use colo_core::{
    config::Config,
    model::{Cgroup, FeatureName, Health, Member, Members},
};

use crate::kernel::{cgroup::Hierarchies, disks::Disk, sched_ext::Scheduler};

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Input {
    pub config: Config,
    pub members: Members,
    pub hierarchies: Hierarchies,
    /// The root of cgroup v2.
    pub root: Option<Cgroup>,
    /// The features that the operator has turned off, each with the reason.
    pub switched_off: BTreeMap<FeatureName, Health>,
    /// `Some` while there is no batch to protect online work from.
    pub no_batch: Option<Health>,
    /// Whether `colo off` is in force for any feature.
    pub is_any_off: bool,
    /// The workload that holds the agent. Harm to it is nobody's concern.
    pub own: Option<String>,
    /// Colo's scheduler, if it has been loaded. The kernel may have unloaded it since.
    pub scheduler: Option<Scheduler>,
    /// Whether the config asks for Colo's scheduler, and the first try to load it is not over.
    pub awaits_scheduler: bool,
    pub io: Watched,
    /// `Some` on a Kubernetes node.
    pub kubernetes: Option<KubernetesInput>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct KubernetesInput {
    /// The cgroup that holds all pods.
    pub kubepods: Option<Cgroup>,
    /// The memory that pods may use before the kubelet evicts one.
    pub pod_memory: Option<u64>,
    /// Whether batch pods are Colo's. On a node that never lent, they are another system's.
    pub has_batch_pods: bool,
    pub has_lent: bool,
}

/// The disks and cgroups whose IO the fast loop samples.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Watched {
    pub disks: Vec<Disk>,
    /// The batch workloads that are inside no other.
    pub batch: Vec<Member>,
    /// The fewest cgroups that hold everything else.
    pub online: Vec<Cgroup>,
}

impl Input {
    /// Why a feature that needs batch is to change nothing, if it is.
    pub(crate) fn why_off(&self, feature: FeatureName) -> Option<&Health> {
        self.switched_off.get(&feature).or(self.no_batch.as_ref())
    }

    pub(crate) fn is_off(&self, feature: FeatureName) -> bool {
        self.why_off(feature).is_some()
    }

    /// Whether batch answers for harm to this online workload.
    pub(crate) fn protects(&self, member: &Member) -> bool {
        self.own.as_ref() != Some(&member.path) && member.options.is_protected()
    }

    pub(crate) fn kubepods(&self) -> Option<&Cgroup> {
        self.kubernetes.as_ref()?.kubepods.as_ref()
    }
}
