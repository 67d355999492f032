//! What controllers can ask for.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fs::File,
    ops::{Deref, DerefMut},
    sync::{Arc, Mutex},
};

use colo_common::units::Level;
use colo_core::{
    model::{Cgroup, CpuSet, Device, Event, Health, Knobs, Member},
    policy::{
        cache, cpu, limits::Tenant, measures::ControlPlan, memory::escalation::Reclaim, network,
    },
};

use super::Grant;
use crate::kernel::{
    delay::KickRings,
    links::Links,
    resctrl::{Job, Mount, Tid},
};

/// What the fast controllers want in one tick. All of it ends with the agent, but for pods' limits.
#[derive(Default)]
pub(crate) struct TransientPlan {
    /// The cgroup files and host-wide settings, which policies add to directly.
    measures: ControlPlan,
    pub may_evict: bool,
    pub reclaims: Vec<Reclaim>,
    /// Whether memory is about to run out, so that a slow reclaim counts as fruitless.
    pub is_memory_urgent: bool,
    /// Real-time CPU for starved jobs, and for the holders of locks.
    pub grants: Vec<Grant>,
    /// The probe's ring buffers, and the CPUs on which batch has just run ahead of online work.
    pub kicks: Option<(Arc<Mutex<KickRings>>, BTreeSet<u32>)>,
    /// The CPUs that the agent's own threads are to stay off.
    pub agent_avoids: CpuSet,
    pub pod_limits: Option<PodLimits>,
    /// Actions that no single setting shows, in the past tense.
    pub actions: Vec<Event>,
}

impl Deref for TransientPlan {
    type Target = ControlPlan;

    fn deref(&self) -> &ControlPlan {
        &self.measures
    }
}

impl DerefMut for TransientPlan {
    fn deref_mut(&mut self) -> &mut ControlPlan {
        &mut self.measures
    }
}

/// What one slow controller wants. It replaces that controller's last plan.
pub(crate) type LastingPlan = Vec<Lasting>;

/// One kind of setting that outlasts the agent. A kind that no controller asks for is undone.
pub(crate) enum Lasting {
    Ranks(cpu::Plan),
    Scheduler(SchedulerPlan),
    /// The cgroups to make the OOM killer's first choice, by workload path.
    OomVictims {
        cgroups: BTreeMap<String, Cgroup>,
        recheck: bool,
    },
    Files(Files),
    /// With resctrl's lock, if that was free.
    Cache {
        mount: Mount,
        groups: CacheGroups,
        _lock: Option<File>,
    },
    Pacing(Pacing),
    /// The workloads, for whatever pacing is in place.
    Tenants(Vec<Tenant>),
    PodLimits(PodLimits),
    /// What is in place of this kind stays in place.
    Unchanged(Kind),
}

/// The files of one cgroup controller.
pub(crate) struct Files {
    pub controller: &'static str,
    /// The cgroups whose children need that controller.
    pub delegate: BTreeSet<Cgroup>,
    pub knobs: Knobs,
    /// These workloads must then have this file. For one that lacks it, this is the failure.
    pub required: (Vec<Member>, &'static str, Health),
    /// The devices to ready for `io.max`.
    pub throttled_devices: Vec<Device>,
}

pub(crate) struct SchedulerPlan {
    /// By cgroup id.
    pub classes: BTreeMap<u64, colo_common::kernel::sched_ext::Class>,
    pub floor_millicores: u64,
}

pub(crate) struct CacheGroups {
    pub plan: cache::Plan,
    pub jobs: Vec<Job>,
    /// Every thread in Colo's groups, if that was read afresh before `jobs`.
    pub audit: Option<HashMap<Tid, Level>>,
}

pub(crate) struct Pacing {
    pub plan: network::Plan,
    pub links: Links,
    pub tenants: Vec<Tenant>,
    /// What a dry run says of the workloads' own limits.
    pub limits: Vec<Event>,
}

pub(crate) struct PodLimits {
    pub knobs: Knobs,
    /// Once the node has lent they are the pods' due, even in a dry run.
    pub are_binding: bool,
}

/// What is undone together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Scheduler,
    Pacing,
    Cache,
    Ranks,
    OomVictims,
    Files(&'static str),
}

impl Kind {
    pub(super) const ALL: [Self; 7] = [
        Self::Scheduler,
        Self::Pacing,
        Self::Cache,
        Self::Ranks,
        Self::OomVictims,
        Self::Files("io"),
        Self::Files("memory"),
    ];

    /// `None` for what is never undone.
    pub(super) fn of(setting: &Lasting) -> Option<Self> {
        Some(match setting {
            Lasting::Ranks(_) => Self::Ranks,
            Lasting::Scheduler(_) => Self::Scheduler,
            Lasting::OomVictims { .. } => Self::OomVictims,
            Lasting::Files(files) => Self::Files(files.controller),
            Lasting::Cache { .. } => Self::Cache,
            Lasting::Pacing(_) => Self::Pacing,
            Lasting::Unchanged(kind) => *kind,
            Lasting::PodLimits(_) | Lasting::Tenants(_) => return None,
        })
    }
}
