//! A batch pod of high priority displaces only batch, and only where it can then run.

use anyhow::{Result, ensure};
use serde_json::json;

use super::{Lender, PROMPTLY, Pod, Rig, rig::PODS};
use crate::cluster::Steps;

const REASON: &str = "above its CPU scheduling watermark";

pub fn story(rig: &Rig, steps: &mut Steps) {
    steps.run("a rejection preempts nobody, until the full node opens", || {
        let class = json!({"metadata": {"name": "urgent"}, "value": 1000});
        rig.create("/apis/scheduling.k8s.io/v1/priorityclasses", &class)?;
        after_a_rejection(rig)
    });
    steps.run("nobody is preempted on a closed node when all are full", || when_all_are_full(rig));
    steps.run("batch does not preempt online", || for_a_port(rig));
}

fn closed(name: &str, pool: &str) -> Lender {
    Lender::new(name, pool, 1).reporting("cpu", json!({"watermark": "Scheduling"}))
}

fn urgent(pool: &str) -> Pod {
    Pod::batch(&format!("{pool}-urgent"), 1000).in_pool(pool).with("priorityClassName", "urgent")
}

/// The scheduler names the node that it preempts on in the same write as the reason.
fn spares(rig: &Rig, pod: Pod, reason: &str, victim: &str) -> Result<()> {
    let name = pod.name().to_owned();
    rig.submit([pod])?;
    let node = rig.rejected(&name, reason)?["status"]["nominatedNodeName"].take();
    ensure!(node.is_null() && exists(rig, victim)?, "{victim} was preempted");
    Ok(())
}

fn exists(rig: &Rig, pod: &str) -> Result<bool> {
    Ok(rig.find(&format!("{PODS}/{pod}"))?.is_some())
}

fn after_a_rejection(rig: &Rig) -> Result<()> {
    rig.submit([Pod::batch("mixed-victim", 1000).on("mixed-full")])?;
    rig.lend(&[closed("mixed-full", "mixed"), closed("mixed-empty", "mixed")])?;
    spares(rig, urgent("mixed"), REASON, "mixed-victim")?;

    rig.report("mixed-full", json!({"cpu": {"watermark": "Below"}}))?;
    rig.bound("mixed-urgent", PROMPTLY)?;
    ensure!(!exists(rig, "mixed-victim")?, "the control preempted nobody");
    Ok(())
}

/// No node passes the scheduler's own filters, so it never calls the extender's.
fn when_all_are_full(rig: &Rig) -> Result<()> {
    rig.submit([Pod::batch("full-victim", 1000).on("full")])?;
    rig.lend(&[closed("full", "full")])?;
    spares(rig, urgent("full"), "Insufficient kubernetes.io/batch-cpu", "full-victim")?;
    rig.delete(&format!("{PODS}/full-urgent")).map(drop)
}

fn for_a_port(rig: &Rig) -> Result<()> {
    let listening = |mut pod: Pod| {
        pod.container()["ports"] = json!([{"containerPort": 80, "hostPort": 80}]);
        pod
    };
    rig.submit([listening(Pod::online("port-victim", 100).on("port"))])?;
    rig.lend(&[Lender::new("port", "port", 1)])?;
    spares(rig, listening(urgent("port")), "free ports", "port-victim")?;
    rig.delete(&format!("{PODS}/port-urgent"))?;

    let online = Pod::online("port-online", 100).in_pool("port").with("schedulerName", "colo");
    rig.submit([listening(online.with("priorityClassName", "urgent"))])?;
    rig.bound("port-online", PROMPTLY)?;
    ensure!(!exists(rig, "port-victim")?, "the control preempted nobody");
    Ok(())
}
