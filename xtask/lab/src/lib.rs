//! Colo's kernel tests and benchmark scenarios. `cargo xtask` reads the registry from this
//! library, and carries the `colo-lab` binary into guests to run what it finds there.

pub mod agent;
pub mod boost;
pub mod cluster;
pub mod cost;
pub mod cpu;
mod eviction;
pub mod fixture;
pub mod harness;
pub mod host;
pub mod incident;
pub mod io;
pub mod latency;
pub mod memory;
pub mod net;
pub mod package;
pub mod services;
pub mod soak;
