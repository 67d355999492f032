//! What resctrl can do on a machine, and who uses it already.

mod schemata;

use std::collections::{BTreeMap, BTreeSet};

use colo_common::units::Level;

pub use self::schemata::{Resource, Schemata};

#[derive(Clone, Debug)]
pub struct Snapshot {
    /// Those of the default group, where online work is.
    pub default: Schemata,
    pub default_is_exclusive: bool,
    pub ways: BTreeMap<Resource, Ways>,
    pub bandwidth: Option<Bandwidth>,
    /// How many groups Colo can have, counting those that it has.
    pub room: usize,
    /// Colo's groups, each known by the lowest level that it is for.
    pub own: BTreeSet<Level>,
}

/// The ways of a cache: one bit of a mask each.
#[derive(Clone, Copy, Debug)]
pub struct Ways {
    pub count: u32,
    pub fewest: u32,
    /// Those that devices write into.
    pub shareable: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Bandwidth {
    pub unit: Unit,
    pub least: u32,
    /// The kernel rounds a value up to a multiple of this.
    pub step: u32,
    /// Whether a limit on one thread also slows the other thread of its core.
    pub slows_sibling: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Percent,
    /// AMD: eighths of a GB/s.
    Eighths,
    /// The `mba_MBps` mount option.
    Mebibytes,
}
