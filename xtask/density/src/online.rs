//! Online load, from a trace.

use anyhow::{Error, Result, ensure};
use colo_agent::internals::{Input, Resource, Trace};
use colo_common::cluster::Amounts;
use colo_core::policy::whole;
use colo_sim::density::Plan;

/// Online's mean use over the replay, as shares of the node.
const CPU: f64 = 0.15;
const ACTIVE_MEMORY: f64 = 0.05;
/// What it holds besides. A hypervisor's trace shows only the memory that was touched lately.
const RESIDENT_MEMORY: f64 = 0.4;

/// Deals the trace's workloads into parts, in name order, and gives each part's use at each step.
pub(super) fn read(plan: &Plan) -> Result<Vec<Vec<Amounts>>> {
    let input = Input { path: plan.trace.clone(), column: None };
    let mut trace = Trace::read(&[input], None, &|_| ()).map_err(Error::msg)?;
    let steps = plan.steps.map_or(trace.steps, |steps| plan.warm_up + steps);
    ensure!(
        plan.warm_up < steps && steps <= trace.steps,
        "the trace has {} steps of five minutes; give one of at least {}",
        trace.steps,
        steps.max(plan.warm_up + 1)
    );
    let count = plan.sites.iter().map(|site| site.part + 1).max().unwrap_or(1);
    let mut parts: Vec<Vec<_>> = (0..count).map(|_| Vec::new()).collect();
    for (at, workload) in std::mem::take(&mut trace.workloads).into_iter().enumerate() {
        parts[at % count].push(workload);
    }
    let load = |part: &Vec<_>| -> Result<Vec<Amounts>> {
        let scaled = |resource: Resource,
                      floor: f64,
                      mean: f64,
                      capacity: u64|
         -> Result<Vec<u64>> {
            let used = &trace.sum(part, resource).used[..steps];
            let given = used[plan.warm_up..].iter().sum::<f64>() / (steps - plan.warm_up) as f64;
            ensure!(given > 0.0, "the trace needs {count} workloads that use {}", resource.name());
            let shares = used.iter().map(|used| (floor + used / given * mean).min(1.0));
            Ok(shares.map(|share| whole(share * capacity as f64)).collect())
        };
        let cpu = scaled(Resource::Cpu, 0.0, CPU, plan.capacity.cpu)?;
        let memory =
            scaled(Resource::Memory, RESIDENT_MEMORY, ACTIVE_MEMORY, plan.capacity.memory)?;
        Ok(cpu.into_iter().zip(memory).map(|(cpu, memory)| Amounts { cpu, memory }).collect())
    };
    parts.iter().map(load).collect()
}
