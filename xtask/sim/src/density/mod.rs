//! A cluster on simulated time, for `cargo xtask bench density`.
//!
//! The machines and their jobs are a model. What each node offers, when it shuts and whom it evicts
//! is decided by the agent's own policies, on their defaults. Time stands still while the control
//! plane works, so the figures do not depend on how fast that is.

mod agent;
mod machine;
mod plane;

use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use colo_common::cluster::Amounts;
use colo_core::profile::forecast::STEP;
use serde::{Deserialize, Serialize};

use self::{
    agent::Agent,
    machine::{Jobs, Machine},
};
pub use self::{
    machine::Job,
    plane::{FirstFit, Plane},
};

const TICK: Duration = Duration::from_secs(1);
/// How many pods wait at any time. There is always more batch to run than room for it.
const BACKLOG: usize = 8;

/// What to replay. The lab writes it, and `colo-density` reads the trace and connects.
#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub trace: PathBuf,
    /// Without one, [`FirstFit`] stands in for the control plane.
    pub kubeconfig: Option<PathBuf>,
    pub sites: Vec<Site>,
    /// Of each node.
    pub capacity: Amounts,
    /// How many of the trace's steps only teach the forecaster.
    pub warm_up: usize,
    /// How many are then replayed; by default all the rest.
    pub steps: Option<usize>,
    pub seed: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Site {
    pub name: String,
    pub lends: bool,
    /// Which part of the trace is its online load.
    pub part: usize,
}

/// The means of one step, as shares of the node.
#[derive(Default, Serialize, Deserialize)]
pub struct Step {
    /// The use of CPU by each class.
    pub online: f64,
    pub batch: f64,
    /// The CPU requests of the batch pods that run.
    pub requested: f64,
    pub lendable: f64,
    /// The share of the time in which the node took no batch pod.
    pub shut: f64,
    pub memory: f64,
}

/// Of one node.
#[derive(Default, Serialize, Deserialize)]
pub struct Outcome {
    pub steps: Vec<Step>,
    pub placed: usize,
    pub evicted: usize,
}

struct Node {
    /// For each step.
    online: Vec<Amounts>,
    machine: Machine,
    agent: Agent,
    outcome: Outcome,
}

impl Node {
    /// Adds a tick to the step in progress.
    fn record(&mut self) {
        let Some(step) = self.outcome.steps.last_mut() else { return };
        let Machine { capacity, online, .. } = self.machine;
        let (used, ticks) = (self.machine.batch(), STEP as f64);
        let of_cpu = |amount: u64| amount as f64 / capacity.cpu as f64 / ticks;
        step.online += of_cpu(online.cpu);
        step.batch += of_cpu(used.cpu);
        step.requested += of_cpu(self.machine.requested());
        step.lendable += of_cpu(self.agent.lendable());
        step.shut += f64::from(self.agent.is_shut()) / ticks;
        step.memory += (online + used).memory as f64 / capacity.memory as f64 / ticks;
    }
}

struct World<'a> {
    nodes: Vec<Node>,
    plane: &'a mut dyn Plane,
    jobs: Jobs,
    waiting: Vec<Job>,
    now: Duration,
}

impl World<'_> {
    fn tick(&mut self) -> Result<()> {
        self.now += TICK;
        for at in 0..self.nodes.len() {
            let Node { machine, agent, .. } = &mut self.nodes[at];
            // The scheduler hears of an end when the agent does, and so acts before any answer.
            for pod in machine.run(self.now, agent.quotas()) {
                self.plane.remove(&pod)?;
                self.schedule()?;
            }
            let node = &mut self.nodes[at];
            let has_written = node.agent.tick(self.now, &mut node.machine, self.plane)?;
            node.record();
            if has_written {
                self.schedule()?;
            }
        }
        Ok(())
    }

    /// Returns once no waiting pod fits on a node that is open.
    fn schedule(&mut self) -> Result<()> {
        loop {
            while self.waiting.len() < BACKLOG {
                let job = self.jobs.draw();
                self.plane.submit(&job)?;
                self.waiting.push(job);
            }
            let fit = self.waiting.iter().find_map(|job| {
                let fits = |node: &Node| node.agent.takes(node.machine.booked() + job.request);
                Some((self.nodes.iter().position(fits)?, job))
            });
            let Some((at, pod)) = self.plane.next_placed(&self.waiting, fit)? else {
                return Ok(());
            };
            let job = self.waiting.extract_if(.., |job| job.name == pod.name).next();
            self.nodes[at].machine.start(self.now, job.expect("it was waiting"), pod);
            self.nodes[at].outcome.placed += 1;
        }
    }
}

/// `parts` are the online loads, each as long as the warm-up and the replay together.
pub fn run(plan: &Plan, parts: &[Vec<Amounts>], plane: &mut dyn Plane) -> Result<Vec<Outcome>> {
    let nodes = plan.sites.iter().enumerate().map(|(at, site)| {
        let (past, online) = parts[site.part].split_at(plan.warm_up);
        let mut agent = Agent::new(at, site.lends, plan.capacity);
        past.iter().for_each(|used| agent.learn(*used));
        let machine = Machine::new(plan.capacity);
        Node { online: online.into(), machine, agent, outcome: Outcome::default() }
    });
    let (nodes, jobs) = (nodes.collect(), Jobs::new(plan.seed));
    let mut world = World { nodes, plane, jobs, waiting: Vec::new(), now: Duration::ZERO };
    for step in 0..parts[0].len() - plan.warm_up {
        for node in &mut world.nodes {
            node.machine.set_online(node.online[step]);
            node.outcome.steps.push(Step::default());
        }
        (0..STEP).try_for_each(|_| world.tick())?;
        world.nodes.iter_mut().for_each(|node| node.agent.learn(node.online[step]));
        if plan.kubeconfig.is_some() && (step + 1).is_multiple_of(144) {
            eprintln!("Replayed {} hours", world.now.as_secs() / 3600);
        }
    }
    let outcome = |node: Node| Outcome { evicted: node.agent.evicted, ..node.outcome };
    Ok(world.nodes.into_iter().map(outcome).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One node that lends. Online has used 15% of its CPU for a day, and now uses `percent` for three hours.
    fn after_a_shift_to(percent: u64) -> Outcome {
        let capacity = Amounts { cpu: 64_000, memory: 256 << 30 };
        let sites = vec![Site { name: "a".into(), lends: true, part: 0 }];
        let (trace, kubeconfig, steps) = <_>::default();
        let plan = Plan { trace, kubeconfig, sites, capacity, warm_up: 300, steps, seed: 1 };
        let at = |step| {
            let percent = if step < plan.warm_up + 12 { 15 } else { percent };
            Amounts { cpu: capacity.cpu * percent / 100, memory: capacity.memory / 4 }
        };
        run(&plan, &[(0..plan.warm_up + 48).map(at).collect()], &mut FirstFit).unwrap().remove(0)
    }

    #[test]
    fn only_a_surge_evicts() {
        let [steady, surge] = [15, 70].map(after_a_shift_to);
        assert!(steady.placed > 20 && steady.evicted == 0);
        let last = surge.steps.last().unwrap();
        assert!(surge.evicted > 0 && last.online + last.requested < 0.8);
    }
}
