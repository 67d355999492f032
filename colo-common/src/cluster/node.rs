//! A node, and what its labels ask of Colo.

use k8s_openapi::api::core::v1;
use kube::{Resource, ResourceExt, core::ObjectMeta};
use serde::{Deserialize, Serialize};

use super::{Quantities, names};

#[derive(Clone, Debug, Default, Deserialize, Resource)]
#[resource(inherit = v1::Node)]
pub struct Node {
    #[serde(deserialize_with = "super::lean_metadata")]
    pub metadata: ObjectMeta,
    #[serde(default)]
    pub spec: NodeSpec,
    #[serde(default)]
    pub status: NodeStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeSpec {
    pub taints: Vec<v1::Taint>,
    pub unschedulable: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeStatus {
    pub capacity: Quantities,
    pub allocatable: Quantities,
}

/// What a node's labels ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    Lend,
    /// The switch is not on.
    Keep,
    /// A dry run.
    Observe,
    /// As `colo off`.
    Off,
    /// The mode label is mistyped. The node does not lend, but nothing is lifted for a typo.
    Unknown,
}

impl Node {
    pub fn mode(&self) -> Mode {
        let label = |name| self.labels().get(name).map(|value| value.to_ascii_lowercase());
        match (label(names::MODE).as_deref(), label(names::COLOCATION).as_deref()) {
            (Some("observe"), _) => Mode::Observe,
            (Some("off"), _) => Mode::Off,
            (None | Some(""), Some("true")) => Mode::Lend,
            (None | Some(""), _) => Mode::Keep,
            _ => Mode::Unknown,
        }
    }
}

impl Mode {
    /// Why the node does not lend, and the fix.
    pub fn objection(self) -> Option<&'static str> {
        match self {
            Self::Lend => None,
            Self::Keep => Some("the node is not labelled colo.dev/colocation=true"),
            Self::Observe => Some("the node is labelled colo.dev/mode=observe"),
            Self::Off => Some("the node is labelled colo.dev/mode=off"),
            Self::Unknown => Some("the node's label colo.dev/mode is neither observe nor off"),
        }
    }
}
