//! Whom to evict.

/// Why something must go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    Interference,
    Memory,
}

/// A policy's request for an eviction. It repeats the request in every tick in which it holds.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Need {
    pub cause: Cause,
    /// How much must be freed, in the unit of `candidates`.
    pub amount: u64,
    /// Batch workloads by path, each with how much its eviction would free.
    pub candidates: Vec<(String, u64)>,
    /// How soon it must be freed, where waiting does harm that cannot be undone.
    pub within: Option<std::time::Duration>,
    pub evidence: String,
}
