//! Physical cores.

use crate::model::CpuSet;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Core {
    /// Its SMT siblings.
    pub cpus: CpuSet,
    /// Its NUMA node.
    pub node: u32,
    /// The first CPU that shares its last-level cache.
    pub cache: u32,
}
