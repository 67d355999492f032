//! The commands of the guide to Kubernetes, typed one by one.

use std::fs;

use anyhow::{Context, Result, ensure};

use super::{
    pods::{PODS, WEB},
    site::{self, PATIENCE, Site},
};
use crate::{
    agent::find,
    cluster::{node::disk::COLO_IMAGE, root, wait_for},
    fixture::Output,
};

/// The node has its images already, and no registry.
const NOT_TYPED: [&str; 2] = ["cargo ", "docker "];

pub fn is_followed(site: &Site) -> Result<()> {
    let page = fs::read_to_string(root().join("docs/guide/kubernetes.md"))?;
    let blocks = page.split("```").filter_map(|block| block.strip_prefix("sh\n"));
    let lines =
        blocks.flat_map(str::lines).filter(|line| !NOT_TYPED.iter().any(|it| line.starts_with(it)));
    let values = site.values(&site::config(&[]), site::prompt_agent())?;
    let repository = COLO_IMAGE.split(':').next().unwrap_or_default();
    for line in lines {
        let mut line = line
            .replace("REGISTRY/colo", &format!("{repository} {values}"))
            .replace("NODE", "node")
            .replace("POD", WEB);
        if line.contains("colo-agent-XXXXX") {
            let agent = site.await_agent("runs", |_| true)?;
            line = line.replace(
                "colo-agent-XXXXX",
                agent["metadata"]["name"].as_str().context("no name")?,
            );
        }
        let output = Output::of(site.plane.command("sh").args(["-ec", &line]))?;
        println!("$ {line}\n{}{}", output.stdout, output.stderr);
        output.success()?;
        if line.starts_with("helm install") {
            site.await_install()?;
        }
    }
    // The example's image cannot be pulled here, so its pods get no further.
    wait_for("the Job's pods are bound, with batch resources", PATIENCE, || {
        let pods = site.plane.list(&format!("{PODS}?labelSelector=job-name%3Dchecksums"))?;
        let is_lent = |pod: &&serde_json::Value| {
            let requests = &pod["spec"]["containers"][0]["resources"]["requests"];
            pod["spec"]["nodeName"] == "node" && requests["kubernetes.io/batch-cpu"] == "500"
        };
        Ok(pods.iter().filter(is_lent).count() == 2)
    })
}

/// The guide has annotated the pod, in a namespace that the config does not list.
pub fn objective_counts_only_where_listed(site: &Site) -> Result<()> {
    let objective = || {
        let status = site.node.colo("status")?;
        let web = find(&status["workloads"], "name", &format!("default/{WEB}"))?;
        anyhow::Ok((web["objective"]["slowdown"].clone(), status["warnings"].to_string()))
    };
    wait_for("the agent warns", PATIENCE, || Ok(objective()?.1.contains("has no objective")))?;
    ensure!(objective()?.0.is_null(), "it counts in any namespace");
    let (slowdown, _) = site.with_config(&[("latency.namespaces", "['default']")], objective)?;
    ensure!(slowdown == "5%", "the objective is {slowdown}");
    Ok(())
}
