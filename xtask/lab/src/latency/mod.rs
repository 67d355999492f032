//! Request latency: its measurement, `colo verify`, and objectives.

pub mod cost;
pub mod objective;
mod tests;
pub mod verify;
mod work;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::fixture::{Agent, Cgroup};

const ALWAYS: &str = "[latency]\nalways = true\n";

/// An agent that times requests, once it does.
pub(crate) fn start_timing() -> Result<Agent> {
    Agent::start_settled(ALWAYS)
}

/// What `colo status --json` says of a workload.
pub(crate) fn status_of(agent: &Agent, cgroup: &Cgroup) -> Result<Value> {
    let status = agent.json("status")?;
    let mut workloads = status["workloads"].as_array().into_iter().flatten();
    let found = workloads.find(|workload| workload["cgroup"] == cgroup.name());
    found.cloned().with_context(|| format!("{} is not in {status}", cgroup.name()))
}

/// `sorted` must not be empty.
pub(crate) fn percentile<T: Copy>(sorted: &[T], percent: usize) -> T {
    sorted[(sorted.len() * percent).div_ceil(100) - 1]
}
