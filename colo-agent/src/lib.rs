//! Colo's node agent and CLI. This library is internal to Colo and has no stable API.
//!
//! `discovery` and `kernel` read the machine, `controllers` make a plan with the policies of
//! `colo-core`, `actuator` carries it out, and `api` tells of it. `runtime` runs those loops.

pub mod cli;
pub mod runtime;

mod actuator;
mod api;
mod config_file;
mod controllers;
mod discovery;
mod doctor;
#[cfg(test)]
mod fuzz;
mod history;
mod input;
mod kernel;
mod lock;
mod overrides_file;
mod paths;
mod replay;
mod store;

/// What the density benchmark borrows, so that its nodes behave as real agents do.
pub mod internals {
    pub use crate::{
        actuator::api::{ApiServer, in_time},
        discovery::cluster::Cluster,
        replay::{Input, Resource, Trace},
        runtime::kubernetes::{
            link::{configure, connect},
            report::write as write_report,
        },
    };
}

/// Makes a property test repeatable.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..<_>::default() }
}
