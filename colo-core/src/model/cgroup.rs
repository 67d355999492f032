//! Cgroups, and their paths from the cgroup root.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The top-level cgroup whose children are all batch. `colo run` puts its jobs here.
pub const BATCH_SLICE: &str = "colo.slice";

/// One cgroup. A path can come back as another cgroup; the id never does within a boot.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Cgroup {
    pub dir: PathBuf,
    pub id: u64,
}

impl Cgroup {
    /// Its path as a rule would give it.
    pub fn path_from(&self, root: &Self) -> String {
        self.dir.strip_prefix(&root.dir).unwrap_or(&self.dir).to_string_lossy().into_owned()
    }
}

/// `cpu.idle` and the weight are one setting: an idle cgroup has no weight, and refuses one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Rank {
    Idle,
    /// `cpu.weight`, or on cgroup v1 `cpu.shares`.
    Weight(u64),
}

impl std::fmt::Display for Rank {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Idle => f.write_str("idle"),
            Self::Weight(weight) => write!(f, "weight {weight}"),
        }
    }
}

/// The parent of a path that is relative to the cgroup root. The root is "".
pub fn parent(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(parent, _)| parent)
}

/// The last component of a path.
pub fn name(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

/// The cgroups above `path`, nearest first, without the root.
pub fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    path.rmatch_indices('/').map(|(end, _)| &path[..end])
}

/// Whether `path` is `top` or below it.
pub fn is_within(path: &str, top: &str) -> bool {
    path.strip_prefix(top).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}
