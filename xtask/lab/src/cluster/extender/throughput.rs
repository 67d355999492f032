//! How fast the scheduler `colo` works off a backlog, and how fast the stock one does.

use std::{thread, time::Duration};

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Lender, Pod, Rig, rig::status_patch};
use crate::cluster::wait_for;

#[derive(Serialize, Deserialize)]
pub struct Size {
    pub nodes: usize,
    /// In each backlog.
    pub pods: usize,
    /// For each scheduler.
    pub runs: usize,
}

/// Pods a second, in each run.
#[derive(Default, Serialize, Deserialize)]
pub struct Figures {
    pub stock: Vec<f64>,
    pub colo: Vec<f64>,
}

pub fn measure(size: Size) -> Result<Figures> {
    let mut rig = Rig::idle()?;
    let nodes: Vec<_> =
        (0..size.nodes).map(|at| Lender::new(&format!("node-{at}"), "all", 32)).collect();
    rig.lend(&nodes)?;
    let mut figures = Figures::default();
    for run in 0..2 * size.runs {
        let namespace = format!("run-{run}");
        rig.namespace(&namespace)?;
        let path = format!("/api/v1/namespaces/{namespace}/pods");
        let hard = json!({"requests.kubernetes.io/batch-cpu": (size.pods * 500).to_string()});
        let quota = json!({"metadata": {"name": "batch"}, "spec": {"hard": hard}});
        rig.create(&format!("/api/v1/namespaces/{namespace}/resourcequotas"), &quota)?;
        let pods = (0..size.pods).map(|at| Pod::batch(&pod_name(at), 500).app("backlog"));
        // They take turns at going first, since the cluster fills as they go.
        if matches!(run % 4, 0 | 3) {
            rig.create_all(&path, pods.map(|pod| pod.for_stock_scheduler().0))?;
            let _stock = rig.start_stock_scheduler()?;
            figures.stock.push(rate(&rig, &namespace, size.pods)?);
        } else {
            rig.create_all(&path, pods.map(|pod| pod.0))?;
            let beats = nodes.iter().map(|node| status_patch(&node.name, node.status.clone()));
            rig.send_all("PATCH", beats)?;
            rig.start_extender()?;
            rig.start_scheduler()?;
            figures.colo.push(rate(&rig, &namespace, size.pods)?);
            rig.stop_scheduler()?;
            rig.stop_extender();
        }
    }
    Ok(figures)
}
crate::scenario!(measure);

fn pod_name(at: usize) -> String {
    format!("pod-{at:06}")
}

/// By the times in the scheduler's own Events, since watching the pods would take CPU from it.
fn rate(rig: &Rig, namespace: &str, pods: usize) -> Result<f64> {
    let path = format!("/api/v1/namespaces/{namespace}");
    wait_for("every pod is bound", 120, || {
        thread::sleep(Duration::from_millis(500));
        let last = rig.get(&format!("{path}/pods/{}", pod_name(pods - 1)))?;
        let unbound = format!("{path}/pods?fieldSelector=spec.nodeName=&limit=1");
        Ok(last["spec"]["nodeName"].is_string() && rig.list(&unbound)?.is_empty())
    })?;
    let mut events = Vec::new();
    wait_for("every pod has its Event", 60, || {
        events = rig.list(&format!("{path}/events?fieldSelector=reason=Scheduled"))?;
        Ok(events.len() >= pods)
    })?;
    let times = events.iter_mut().map(|it| serde_json::from_value(it["eventTime"].take()));
    let times: Vec<Timestamp> = times.collect::<Result<_, _>>()?;
    let (first, last) = times.iter().min().zip(times.iter().max()).context("no pods")?;
    Ok((pods - 1) as f64 / last.duration_since(*first).as_secs_f64())
}
