//! What the agent and the CLI say to each other: one line of JSON each way.
//!
//! The reports are also what `--json` prints, so their field names are a promise to users.

use std::{collections::BTreeMap, ops::RangeInclusive};

use colo_common::units::{Class, Level, Span};
use colo_core::{
    config::{CostModel, Limits},
    model::{
        Delay, Feature, FeatureName, Health, Traffic,
        latency::{Latency, Objective, Standing},
        overrides::Caps,
    },
    policy::latency::{history::Minute, verify},
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "kebab-case")]
pub(crate) enum Request {
    Status,
    NetShow,
    Usage,
    /// With no application, of all of them.
    Profile {
        application: Option<String>,
    },
    /// What a workload has lately gone through.
    Recent {
        cgroup: String,
    },
    /// With no workloads, of all that have requests. It goes on while its progress is asked for.
    Verify {
        length: Span,
        workloads: Vec<String>,
    },
    VerifyProgress,
    Reload,
    Run(Box<super::jobs::Run>),
    /// From a detached job, before each try: whether it may start.
    StartJob,
    /// The caller's own, or for root all.
    Jobs,
    StopJob {
        cgroup: String,
        is_forced: bool,
    },
    Level {
        workload: String,
        level: Level,
    },
    ClassSet {
        cgroup: String,
        class: Class,
        level: Option<Level>,
    },
    ClassReset {
        cgroup: String,
    },
    /// With no interface, applies to all of them.
    NetSet {
        interface: Option<String>,
        limits: Limits,
    },
    NetReset {
        interface: Option<String>,
    },
    NetLimit {
        workload: String,
        caps: Caps,
    },
    NetLimitReset {
        workload: String,
    },
    IoModel {
        disk: String,
        model: CostModel,
    },
    IoReset,
    /// With no feature, applies to all of them.
    Off {
        feature: Option<FeatureName>,
    },
    /// `colo off --evict-batch`.
    OffAndEvict {
        feature: Option<FeatureName>,
    },
    On {
        feature: Option<FeatureName>,
    },
}

impl Request {
    /// Whether a user other than root may ask it. The engine checks what a user may do to a job.
    pub(crate) fn is_for_anyone(&self) -> bool {
        self.is_read_only()
            || matches!(
                self,
                Self::Run(_)
                    | Self::StartJob
                    | Self::Jobs
                    | Self::StopJob { .. }
                    | Self::Level { .. }
            )
    }

    pub(crate) fn is_read_only(&self) -> bool {
        matches!(
            self,
            Self::Status | Self::NetShow | Self::Usage | Self::Profile { .. } | Self::Recent { .. }
        )
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Response {
    Status(Status),
    Net(NetReport),
    Usage(Box<super::usage::Snapshot>),
    Profiles(Box<super::profile::Profiles>),
    Recent(Recent),
    Verify(Progress),
    Jobs(Vec<super::jobs::JobStatus>),
    /// The job does not fit yet. Asking again every second or two keeps its place.
    Waiting {
        reason: String,
    },
    Started {
        /// `None` if no new job was made.
        cgroup: Option<String>,
        notes: Vec<String>,
    },
    /// Users other than root have too many calls in progress.
    Busy,
    /// The change is in force, but for whatever `notes` say.
    Done {
        notes: Vec<String>,
    },
    /// The request was wrong, and nothing changed. The CLI exits 2.
    Invalid {
        message: String,
    },
    /// The request could not be carried out. The CLI exits 1.
    Failed {
        message: String,
    },
}

pub(crate) const VERIFY_LENGTHS: RangeInclusive<Span> = Span::seconds(10)..=Span::seconds(7200);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Progress {
    Running { seconds: f64 },
    Done(Box<verify::Report>),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Recent {
    pub minutes: Vec<Minute>,
    /// By online workload: the minutes in which it waited longest behind this one.
    pub victims: BTreeMap<String, Vec<Minute>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Mode {
    Enforcing,
    DryRun,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Status {
    pub version: String,
    pub pid: u32,
    pub mode: Mode,
    pub features: Vec<Feature>,
    pub workloads: Vec<WorkloadStatus>,
    /// The run-time changes that outrank the config, each as the command that made it.
    pub overrides: Vec<String>,
    pub warnings: Vec<String>,
    /// For how long `delay` has been counted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub delay_seconds: Option<u64>,
    /// Whether the caller may not see request latency.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub hides_latency: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct ObjectiveStatus {
    #[serde(flatten)]
    pub objective: Objective,
    pub state: Standing,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct WorkloadStatus {
    pub cgroup: String,
    /// A container's or a pod's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    pub class: Class,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub level: Option<Level>,
    /// What gave it its class.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    /// Whether a batch workload yields the CPU.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpu: Option<Health>,
    /// What the fast loop is doing to it now.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub measures: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub delay: Option<Delay>,
    /// Of an online workload, while requests are timed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub latency: Option<Latency>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub objective: Option<ObjectiveStatus>,
    /// Only under Colo's scheduler, where `cpu.stat` does not count it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub throttled: Option<colo_core::model::Throttled>,
    /// The batch workloads that kept it from a CPU in the last second, the worst first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub behind: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct NetReport {
    /// The feature as a whole, which says why when there are no links.
    #[serde(flatten)]
    pub health: Health,
    /// The same, for what arrives.
    pub ingress: Health,
    pub links: Vec<LinkReport>,
    /// Every workload that is batch or has a limit, and each other one that has had traffic.
    pub workloads: Vec<WorkloadTraffic>,
    /// How long the agent has run. A link's totals start again when its pacing does.
    #[serde(default)]
    pub seconds: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LinkReport {
    /// The device that is paced.
    pub name: String,
    /// The interface that it serves: itself, or the bond, bridge or VLAN above it.
    pub uplink: String,
    #[serde(flatten)]
    pub health: Health,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub attach: Option<Hook>,
    /// The kind of the default qdisc that Colo's fq has taken the place of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replaced_qdisc: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub capacity_bps: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub batch_min_bps: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub batch_max_bps: Option<u64>,
    pub online: Traffic,
    pub batch: Traffic,
    /// Left out while ingress is off.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ingress: Option<IngressReport>,
}

/// What arrives by a link.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct IngressReport {
    #[serde(flatten)]
    pub health: Health,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub capacity_bps: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub batch_min_bps: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub batch_max_bps: Option<u64>,
    pub online: Traffic,
    pub batch: Traffic,
}

/// How a program is attached to a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Hook {
    Tcx,
    Clsact,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct WorkloadTraffic {
    pub cgroup: String,
    pub class: Class,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub level: Option<Level>,
    pub egress: Traffic,
    pub ingress: Traffic,
    /// Its own limits, or those that it shares with a cgroup above it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub egress_limit_bps: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ingress_limit_bps: Option<u64>,
}

/// What `colo doctor` found. `Enforced` here means "would be".
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Diagnosis {
    pub checks: Vec<Feature>,
}

/// What `colo restore` did. It exits 1 unless `problems` is empty.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Restored {
    pub undone: Vec<String>,
    pub problems: Vec<String>,
}
