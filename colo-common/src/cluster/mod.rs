//! The Kubernetes objects that the agent and the extender share.
//!
//! Built-in kinds have only the fields that Colo reads, so that a large cluster costs little to
//! decode and to hold. They are for reading: a write is a patch.

pub mod access;
mod amounts;
mod metadata;
pub mod names;
mod node;
mod pod;
mod report;

pub use amounts::{Amounts, Quantities, parse_quantity};
pub use metadata::lean_metadata;
pub use node::{Mode, Node};
pub use pod::{Container, Pod, PodSpec, Resources};
pub use report::{
    AppProfile, HEARTBEAT, Intensity, Kind, Lending, Load, NamespaceUse, NodeReport,
    NodeReportSpec, Report, STALE_AFTER, Watermark,
};
