//! What a quota costs its cgroup, and how busy the node is.

use std::time::Duration;

/// Counters of a cgroup's own quota. A limit further up counts there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Throttling {
    /// Periods in which it was throttled.
    pub periods: u64,
    pub micros: u64,
    /// Periods in which it drew on its burst.
    pub bursts: u64,
}

/// CPU time used between two readings.
#[derive(Clone, Copy, Debug)]
pub struct Use {
    pub span: Duration,
    pub all: Duration,
    pub batch: Duration,
    pub cpus: usize,
}
