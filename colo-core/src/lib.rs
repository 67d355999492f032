//! Colo's decisions: what the machine should look like, given what it shows.
//!
//! Nothing here does I/O or reads a clock, and `clippy.toml` forbids both. So each policy runs the
//! same in the agent, in a test and in a simulation. This library has no stable API.

pub mod config;
pub mod model;
pub mod policy;
pub mod profile;
pub mod snapshot;
pub mod text;

#[cfg(test)]
mod fuzz;

/// Makes a property test repeatable.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..<_>::default() }
}
