//! The `NodeReport`. The doc comments here become the CRD's descriptions.

use std::time::Duration;

use jiff::Timestamp;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How often an agent with nothing new to say writes its report.
pub const HEARTBEAT: Duration = Duration::from_secs(60);
/// A report that has not been written for this long is not trusted.
pub const STALE_AFTER: Duration = Duration::from_secs(180);

/// Empty: a report is all status. It has the name of its node, and is written by that node's agent.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "colo.dev",
    version = "v1alpha1",
    kind = "NodeReport",
    status = "Report",
    doc = "What Colo's agent reports of its node.",
    printcolumn = r#"{"name":"State","type":"string","jsonPath":".status.state"}"#,
    printcolumn = r#"{"name":"Lendable-mCPU","type":"integer","jsonPath":".status.cpu.lendable"}"#,
    printcolumn = r#"{"name":"Lendable-Bytes","type":"integer","jsonPath":".status.memory.lendable"}"#,
    printcolumn = r#"{"name":"Booked-mCPU","type":"integer","jsonPath":".status.cpu.booked"}"#,
    printcolumn = r#"{"name":"Booked-Bytes","type":"integer","jsonPath":".status.memory.booked"}"#,
    printcolumn = r#"{"name":"CPU-Mark","type":"string","jsonPath":".status.cpu.watermark"}"#,
    printcolumn = r#"{"name":"Memory-Mark","type":"string","jsonPath":".status.memory.watermark"}"#,
    printcolumn = r#"{"name":"Batch-Pods","type":"integer","jsonPath":".status.batchPods"}"#,
    printcolumn = r#"{"name":"Heartbeat","type":"date","jsonPath":".status.heartbeat"}"#,
    printcolumn = r#"{"name":"Interference","type":"string","jsonPath":".status.interference"}"#,
    printcolumn = r#"{"name":"Reason","type":"string","jsonPath":".status.reason","priority":1}"#
)]
pub struct NodeReportSpec {}

/// The node's load, what it lends, and what it has learnt of its applications.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Report {
    /// When the agent wrote this, by the node's clock.
    #[schemars(with = "String")]
    pub heartbeat: Timestamp,
    pub agent_version: String,
    pub state: Lending,
    /// Why the node does not lend.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// In millicores.
    pub cpu: Load,
    /// In bytes.
    pub memory: Load,
    /// The harm that batch is doing to an online workload now.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interference: Option<String>,
    /// How many batch pods are bound to the node and have not ended.
    pub batch_pods: u32,
    /// Of the most intense applications that run or have run here.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub profiles: Vec<AppProfile>,
    /// What batch pods use now, in the 32 namespaces that use the most CPU.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub namespaces: Vec<NamespaceUse>,
    /// The UIDs of the members of pod groups that Colo has evicted here in the last five minutes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub evicted: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Lending {
    /// It takes batch pods.
    Lending,
    /// It takes no more, and protects online work from those that remain.
    Draining,
    /// It changes nothing, and reports what it could lend.
    #[default]
    Observing,
    /// It has been put back as it was, for an uninstall.
    Restored,
}

/// Of one resource.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Load {
    /// What the machine has, without the CPUs that the kubelet has given to single pods.
    pub capacity: u64,
    /// The use of all that is not batch.
    pub online: u64,
    /// The use of batch.
    pub batch: u64,
    /// What the watermarks count: neither batch's CPU beyond its request, nor reclaimable cache.
    pub owed: u64,
    /// The bound on online's peak in the next hour.
    pub forecast: u64,
    /// What the node offers to batch, or could.
    pub lendable: u64,
    /// What the node's batch pods request.
    pub booked: u64,
    pub watermark: Watermark,
}

/// The highest mark that the load is above.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub enum Watermark {
    #[default]
    Below,
    /// No new batch pods.
    Scheduling,
    /// Batch pods are being evicted.
    Eviction,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct NamespaceUse {
    pub name: String,
    /// In millicores.
    pub cpu: u64,
    /// In bytes.
    pub memory: u64,
}

/// What a node has learnt of one application.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct AppProfile {
    /// The namespace, a slash, and the pods' `colo.dev/app` label or top owner.
    pub name: String,
    pub intensity: Intensity,
    /// How long it has been watched, which is its weight when nodes' profiles are merged.
    pub seconds: u64,
}

/// One pod's mean use, in units of what comes with one core of a common server. Unknown is 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Intensity {
    pub cpu: f64,
    pub memory: f64,
    pub disk: f64,
    pub network: f64,
}

/// What an application uses most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Cpu,
    Memory,
    Disk,
    Network,
    Idle,
}

impl Intensity {
    /// With no coefficient this large, an application is idle.
    const IDLE: f64 = 0.01;

    pub fn dominant(&self) -> Kind {
        let all = [
            (Kind::Cpu, self.cpu),
            (Kind::Memory, self.memory),
            (Kind::Disk, self.disk),
            (Kind::Network, self.network),
        ];
        let busy = all.into_iter().filter(|(_, coefficient)| *coefficient >= Self::IDLE);
        busy.max_by(|a, b| a.1.total_cmp(&b.1)).map_or(Kind::Idle, |(kind, _)| kind)
    }
}
