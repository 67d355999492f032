//! How much memory the node has left, and what a cgroup holds.

use std::time::Duration;

/// In bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Node {
    /// Without reserved huge pages, which nothing else can use.
    pub total: u64,
    /// What can be had with no reclaim.
    pub free: u64,
    /// What can be had with no swapping.
    pub available: u64,
    /// The page cache that is in use. It counts as available.
    pub active_cache: u64,
    /// What processes and the kernel hold that is not cache.
    pub committed: u64,
    /// The agent's part of that. It rises for a moment while the agent loads a probe.
    pub agent: u64,
    pub swap_free: u64,
}

/// What a cgroup and those below it hold, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub charged: u64,
    /// Page cache, without shared memory.
    pub cache: u64,
    /// The part of the cache that the kernel would take first.
    pub inactive: u64,
    /// Anonymous and shared memory, unless the cgroup may not swap.
    pub swappable: u64,
    pub swapped: u64,
    /// It may be files in tmpfs, which outlive their writer.
    pub shared: u64,
    /// Pages of cache that were needed again after they were taken, since the cgroup was made.
    pub refaults: u64,
    /// The same for anonymous memory.
    pub swap_ins: u64,
    /// Time in which some task waited for memory, since the cgroup was made.
    pub stalled: Duration,
}

impl Node {
    /// As it is met inside a cgroup that has `limit`, and this `usage`.
    pub fn within(self, limit: u64, usage: &Usage) -> Self {
        let free = limit.saturating_sub(usage.charged);
        let node = Self { free: self.free.min(free), ..self };
        match free + usage.cache {
            available if available < self.available => {
                Self { available, active_cache: usage.cache - usage.inactive, ..node }
            }
            _ => node,
        }
    }
}

impl Usage {
    /// What the kubelet counts as used.
    pub fn working_set(&self) -> u64 {
        self.charged.saturating_sub(self.inactive)
    }
}
