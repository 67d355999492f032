//! Map layouts and arithmetic that the kernel programs share with the agent.
//!
//! A change under this folder changes the BPF object: run `cargo xtask bpf`. Every function here
//! is inlined, because the verifier allows no call while a spin lock is held.

mod arrivals;
mod clock;
pub mod delay;
pub mod latency;
mod lease;
mod limit;
mod maps;
pub mod sched_ext;
mod tag;

pub use arrivals::{ARRIVAL_SETS, Arrival, ArrivalSet};
pub use clock::{Clock, Cost, Pacing, Packet, Verdict};
pub use lease::Lease;
pub use limit::{Bucket, Limit};
pub use maps::*;
pub use tag::{FLOW_ENTRIES, FlowEntry, Tag};

#[cfg(test)]
pub(crate) use clock::tests::seeded;
