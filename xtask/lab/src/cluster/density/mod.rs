//! Nodes with a replayed online load, of which half lend, under the chart's webhook and scheduler.
//!
//! The nodes have no kubelet. The program `colo-density` plays them, with the agent's policies.

use std::{
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Result, ensure};
use colo_common::cluster::Amounts;
use colo_sim::density::{Outcome, Plan, Site};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    ControlPlane, chart,
    extender::{Caller, Pod},
    wait_for,
};
use crate::fixture::Output;

/// The share of each node that online pods request.
pub const BOOKED: f64 = ONLINE_PODS as f64 / POD_SIZES as f64;

const CORES: u64 = 64;
const GIB: u64 = 256;
/// Each online pod requests a tenth of its node.
const POD_SIZES: u64 = 10;
const ONLINE_PODS: u64 = 8;
const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/colo-system/leases/colo-scheduler";

#[derive(Clone, Serialize, Deserialize)]
pub struct Replay {
    /// The path of `colo-density`.
    pub program: PathBuf,
    pub trace: PathBuf,
    /// How many nodes lend. The trace's workloads are dealt among them.
    pub lending: usize,
    /// In steps of five minutes: how many only teach the forecaster.
    pub warm_up: usize,
    /// How many follow; by default all the rest.
    pub steps: Option<usize>,
    pub seed: u64,
}

impl Replay {
    /// With a `kubeconfig`, each node has a twin that does not lend. Without, there is no control
    /// plane, and a pod goes to the first open node that has room. Nodes that lend come first.
    pub fn run(&self, kubeconfig: Option<&Path>) -> Result<Vec<Outcome>> {
        let lending = self.lending;
        let site = |at| Site { name: name(at), lends: at < lending, part: at % lending };
        let count = if kubeconfig.is_some() { 2 * lending } else { lending };
        let plan = Plan {
            trace: self.trace.clone(),
            kubeconfig: kubeconfig.map(Into::into),
            sites: (0..count).map(site).collect(),
            capacity: Amounts { cpu: CORES * 1000, memory: GIB << 30 },
            warm_up: self.warm_up,
            steps: self.steps,
            seed: self.seed,
        };
        let mut replay = Command::new(&self.program);
        replay.arg(serde_json::to_string(&plan)?).stderr(Stdio::inherit());
        Ok(serde_json::from_str(&Output::of(&mut replay)?.success()?)?)
    }
}

pub fn measure(replay: Replay) -> Result<Vec<Outcome>> {
    let plane = &ControlPlane::start()?;
    plane.namespace("colo-system")?;
    let options = ["--namespace=colo-system", "--set=webhook.host=127.0.0.1"];
    plane
        .helm(&[["install", "colo", "deploy/helm/colo"].as_slice(), &options].concat())?
        .success()?;
    (0..2 * replay.lending).try_for_each(|at| add_node(plane, &name(at), at < replay.lending))?;
    let _extender = chart::start_extender(plane)?;
    let _scheduler = chart::start_scheduler(plane)?;
    wait_for("the extender and the scheduler are ready", 60, || {
        let (code, _) = Caller::connect()?.exchange(&Caller::request("GET", "/readyz", b""))?;
        Ok(code == 200 && plane.find(LEASE)?.is_some())
    })?;

    let nodes = replay.run(Some(&plane.kubeconfig()))?;
    let metrics = plane.text("/metrics")?;
    let evicted: usize = nodes.iter().map(|node| node.evicted).sum();
    let made = created(&metrics, "eviction")?;
    ensure!(made == evicted, "the API server made {made} evictions, and the nodes count {evicted}");
    let placed: usize = nodes.iter().map(|node| node.placed).sum();
    let made = created(&metrics, "binding")?;
    ensure!(made == placed, "the API server bound {made} pods, and the nodes count {placed}");
    Ok(nodes)
}
crate::scenario!(measure);

fn name(at: usize) -> String {
    format!("node-{}", at + 1)
}

/// With its online pods.
fn add_node(plane: &ControlPlane, name: &str, lends: bool) -> Result<()> {
    let switch = lends.then_some(("colo.dev/colocation", "true"));
    plane.fake_node(name, &CORES.to_string(), &format!("{GIB}Gi"), switch.as_slice())?;
    let pod = |number: u64| -> Value {
        let mut pod = Pod::online(&format!("{name}-online-{number}"), 0).on(name);
        pod.container()["resources"]["requests"] = json!({
            "cpu": format!("{}m", CORES * 1000 / POD_SIZES),
            "memory": ((GIB << 30) / POD_SIZES).to_string(),
        });
        pod.0
    };
    plane.create_all("/api/v1/namespaces/default/pods", (0..ONLINE_PODS).map(pod))
}

/// How many calls to a subresource of pods have succeeded, by the API server's own count.
fn created(metrics: &str, subresource: &str) -> Result<usize> {
    let label = format!("subresource=\"{subresource}\"");
    let lines = metrics.lines().filter(|line| {
        line.starts_with("apiserver_request_total{code=\"201\"") && line.contains(&label)
    });
    lines.map(|line| Ok(line.rsplit(' ').next().unwrap_or_default().parse::<usize>()?)).sum()
}
