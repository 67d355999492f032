//! Colo's node agent and CLI.
//!
//! Data flows one way: `workload` and `sense` read the machine, `policy` makes a plan, `enforce`
//! carries it out, and `report` tells of it. `daemon` runs that loop.
//!
//! This library is internal to Colo and has no stable API.

pub mod cli;
pub mod daemon;

mod cgroup;
mod config;
mod doctor;
mod enforce;
mod lock;
mod netlink;
mod overrides;
mod paths;
mod policy;
mod report;
mod sense;
mod store;
mod systemd;
mod text;
mod workload;
