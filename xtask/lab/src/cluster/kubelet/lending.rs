//! What the switch does: nothing while it is off, and room for batch while it is on.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{
    HIGH, isolation, lifecycle,
    pods::{self, Batch, PODS, WEB},
    site::{NAMESPACE, PATIENCE, Site},
};
use crate::{
    agent::find,
    cluster::{node::NODE_PATH, wait_for},
};

pub fn batch_resources(site: &Site) -> Result<Vec<String>> {
    let node = site.plane.get(NODE_PATH)?;
    let lists = ["capacity", "allocatable"].map(|list| node["status"][list].as_object());
    let names = lists.into_iter().flatten().flat_map(|list| list.keys());
    Ok(names.filter(|name| name.contains("batch")).cloned().collect())
}

pub fn switch(site: &Site, is_on: bool) -> Result<()> {
    let labels = json!({"colo.dev/colocation": is_on.then_some("true")});
    site.plane.patch(NODE_PATH, &json!({"metadata": {"labels": labels}})).map(drop)
}

/// Leaves the Jobs waiting.
pub fn only_observes(site: &Site, jobs: &[Batch]) -> Result<()> {
    jobs.iter().try_for_each(|job| job.submit(&site.plane))?;
    site.await_report("what the node could lend", |report| {
        report["state"] == "Observing" && report["memory"]["lendable"].as_u64() > Some(0)
    })?;
    for job in jobs {
        pods::await_rejection(&site.plane, job.name)?;
    }
    let published = batch_resources(site)?;
    ensure!(published.is_empty(), "the node has {published:?}");
    // What is new in the kubelet's cgroups and on the veths is the chart's own pods.
    let is_a_pod = |fact: &str| fact.contains("kubepods") || fact.contains(" dev veth");
    let mut changes = lifecycle::changes(site)?;
    changes.retain(|change| !(change.starts_with('+') && is_a_pod(change)));
    ensure!(changes.is_empty(), "the node has changed:\n{}", changes.join("\n"));
    Ok(())
}

/// Books all the ordinary CPU that is left, and turns the switch on for the Jobs that wait.
pub fn lends(site: &Site, jobs: &[Batch]) -> Result<()> {
    let allocatable = millicores(&site.plane.get(NODE_PATH)?["status"]["allocatable"]["cpu"])?;
    let mut booked = 0;
    for pod in site.plane.list("/api/v1/pods?fieldSelector=spec.nodeName%3Dnode")? {
        for container in pod["spec"]["containers"].as_array().into_iter().flatten() {
            booked += millicores(&container["resources"]["requests"]["cpu"])?;
        }
    }
    resize_web(site, pods::WEB_MILLICORES + allocatable - booked)?;

    site.plane.create(PODS, &pods::online("ordinary", json!({"requests": {"cpu": "10m"}})))?;
    let why = pods::await_rejection(&site.plane, "ordinary")?;
    ensure!(why.contains("Insufficient cpu"), "the control is turned down for {why}");
    pods::remove(&site.plane, "ordinary")?;

    switch(site, true)?;
    site.await_report("Lending", |report| report["state"] == "Lending")?;
    jobs.iter().try_for_each(|job| site.pod(job.name).map(drop))
}

/// In place. Returns once the kubelet has done it.
pub fn resize_web(site: &Site, millicores: u32) -> Result<()> {
    let requests = json!({"cpu": format!("{millicores}m")});
    let container = json!({"name": "work", "resources": {"requests": requests}});
    let patch = json!({"spec": {"containers": [container]}}).to_string();
    site.plane.kubectl(&["patch", "pod", WEB, "--subresource=resize", "-p", &patch])?.success()?;
    let pod = pods::await_pod(&site.plane, WEB, "is resized", |pod| {
        let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
        let is_busy = conditions.any(|it| it["type"].to_string().contains("PodResize"));
        let actual = &pod["status"]["containerStatuses"][0]["resources"]["requests"];
        Ok(!is_busy && *actual == requests)
    })?;
    ensure!(pod["status"]["containerStatuses"][0]["restartCount"] == 0, "it was restarted");
    Ok(())
}

fn millicores(quantity: &Value) -> Result<u32> {
    let text = quantity.as_str().unwrap_or("0");
    Ok(match text.strip_suffix('m') {
        Some(millicores) => millicores.parse()?,
        None => text.parse::<u32>()? * 1000,
    })
}

pub fn names_pods(site: &Site) -> Result<()> {
    let exec = ["exec", "--namespace", NAMESPACE, "daemonset/colo-agent", "--"];
    let status = site.plane.kubectl(&[&exec[..], &["colo", "status"]].concat())?;
    let title = format!("default/{}", site.pod(HIGH.name)?.name);
    status.exits(0, &[&title])?;
    let workload = find(&site.node.colo("status")?["workloads"], "name", &title)?;
    ensure!(workload["class"] == "batch" && workload["level"] == HIGH.level, "{workload}");
    Ok(())
}

pub fn drains(site: &Site) -> Result<()> {
    switch(site, false)?;
    site.await_report("Draining", |report| report["state"] == "Draining")?;
    wait_for("only what is bound is offered", PATIENCE, || {
        let node = site.plane.get(NODE_PATH)?;
        let offered = node["status"]["allocatable"]["kubernetes.io/batch-cpu"].as_str();
        Ok(offered.context("batch-cpu is gone")? == HIGH.request_millicores.to_string())
    })?;
    site.plane.create(PODS, &Batch::new("late", 3).pod())?;
    pods::await_rejection(&site.plane, "late")?;
    pods::remove(&site.plane, "late")?;
    isolation::holds(site)
}
