//! Decides what the machine should look like. Pure: no I/O and no clock.

pub mod ahead;
pub mod boost;
pub mod cache;
pub mod capacity;
pub mod cpu;
pub mod evicted;
pub mod eviction;
pub mod harm;
pub mod headroom;
pub mod idle_search;
pub mod incident;
pub mod inversion;
pub mod io;
pub mod jobs;
pub mod latency;
pub mod lend;
pub mod limits;
pub mod measures;
pub mod memory;
pub mod network;
pub mod publish;
pub mod scheduler;
pub mod suggest;
pub mod suppression;
pub mod watermark;

/// Rounds down, and makes 0 of a negative amount.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it saturates")]
pub fn whole(amount: f64) -> u64 {
    amount as u64
}
