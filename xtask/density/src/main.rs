//! Takes a density plan as its argument, replays it, and prints each node's outcome. Both are JSON.
//!
//! It reads the trace and talks to the control plane with the agent's own code. It is a program of
//! its own so that xtask and the lab build without the agent.

mod live;
mod online;

use std::env;

use anyhow::{Context, Result};
use colo_sim::density::{FirstFit, Plan, run};

use self::live::Live;

fn main() -> Result<()> {
    let plan = env::args().nth(1).context("no plan was given; run `cargo xtask bench density`")?;
    let plan: Plan = serde_json::from_str(&plan).context("cannot read the plan")?;
    let parts = online::read(&plan)?;
    let outcomes = match &plan.kubeconfig {
        Some(kubeconfig) => run(&plan, &parts, &mut Live::connect(kubeconfig, &plan.sites)?),
        None => run(&plan, &parts, &mut FirstFit),
    };
    println!("{}", serde_json::to_string(&outcomes?)?);
    Ok(())
}
