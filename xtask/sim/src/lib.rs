//! Seeded models that run under the real policies of `colo-core`.
//!
//! `cargo xtask bench` calls each with many seeds. The tests here check a few.

pub mod density;
pub mod incident;
pub mod latency;
pub mod peak;
