//! The `PodGroup` of `scheduling.x-k8s.io`, and the words in its status.

use std::fmt;

use kube::{CustomResource, Resource, api::ObjectMeta};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// On a `PodGroup` while a commit is open, and on each pod that the commit has bound.
pub const COMMIT: &str = "colo.dev/commit";
/// On a `PodGroup`: `false` keeps its members when an eviction has broken it.
pub const RELEASE: &str = "colo.dev/release";
/// On a `PodGroup` that the extender has made, and will remove.
pub const DECLARED: &str = "colo.dev/declared";
/// On a pod that exists only to make the scheduler retry.
pub const TRIGGER: &str = "colo.dev/bell";

/// How every sentence about a group begins.
pub const SUBJECT: &str = "the pod group ";

/// What a group needs.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "scheduling.x-k8s.io",
    version = "v1alpha1",
    kind = "PodGroup",
    namespaced,
    status = "Status",
    shortname = "pg",
    doc = "Pods that are scheduled all or nothing.",
    printcolumn = r#"{"name":"Phase","type":"string","jsonPath":".status.phase"}"#,
    printcolumn = r#"{"name":"Min-Member","type":"integer","jsonPath":".spec.minMember"}"#,
    printcolumn = r#"{"name":"Scheduled","type":"integer","jsonPath":".status.scheduled"}"#,
    printcolumn = r#"{"name":"Reason","type":"string","jsonPath":".status.reason"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name":"Message","type":"string","jsonPath":".status.message","priority":1}"#
)]
#[serde(rename_all = "camelCase")]
pub struct PodGroupSpec {
    /// How many members must have a node before any is bound: 1 to 4,096.
    min_member: Option<i32>,
    /// How long one attempt may hold room: 60 at most, and by default.
    schedule_timeout_seconds: Option<i32>,
    /// No member is bound until this much fits. The rest is then held for five minutes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "quantities")]
    min_resources: Option<Value>,
}

fn quantities(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "additionalProperties": {"x-kubernetes-int-or-string": true}})
}

/// How a group stands.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Status {
    /// Pending, Scheduling, Running, Finished or Failed.
    pub phase: String,
    /// Why it waits, or Scheduled.
    pub reason: String,
    /// The rule and the pods concerned.
    pub message: String,
    /// Members that have a node.
    pub scheduled: i32,
    /// Members that run.
    pub running: i32,
    /// Members that have succeeded.
    pub succeeded: i32,
    /// Members that have failed.
    pub failed: i32,
}

/// A `PodGroup` that always decodes, under whichever definition the cluster has.
#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = PodGroup)]
pub struct AnyGroup {
    #[serde(deserialize_with = "colo_common::cluster::lean_metadata")]
    pub metadata: ObjectMeta,
    #[serde(default)]
    pub spec: Value,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    GroupMissing,
    BadMinMember,
    MixedPriority,
    TooFewMembers,
    NoNodeSuits,
    AffinityUnmet,
    AntiAffinityUnmet,
    NoRoom,
    OverQuota,
    ClaimPending,
    Queued,
    Assembling,
    BackingOff,
    Scheduled,
    CommitUndone,
    UndoRefused,
    GroupReleased,
    Overbooked,
    Reclaimed,
}

impl Reason {
    /// Whether it deserves a Warning, since waiting alone may not cure it.
    pub fn is_fault(self) -> bool {
        !matches!(self, Self::Queued | Self::Assembling | Self::Scheduled)
    }

    /// `message` is to follow "the pod group NAME".
    pub fn because(self, message: impl Into<String>) -> Why {
        Why { reason: self, message: message.into() }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Why {
    pub reason: Reason,
    pub message: String,
}

impl Why {
    pub fn sentence(&self, group: &str) -> String {
        format!("{SUBJECT}{group} {}", self.message)
    }
}

/// The first three in order, and how many more there are.
pub fn some_of<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let mut names: Vec<_> = names.into_iter().collect();
    names.sort_unstable();
    match names.split_at_checked(3) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}
