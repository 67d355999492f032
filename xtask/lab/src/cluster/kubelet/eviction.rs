//! The CPU watermarks, at their defaults.

use std::{thread, time::Duration};

use anyhow::{Result, ensure};
use serde_json::json;

use super::{
    HIGH, LOW,
    pods::{Batch, Pod, WEB},
    site::{PATIENCE, Site},
};
use crate::{
    cluster::{node::Playing, wait_for},
    cpu::work::hog,
};

/// The first to go, but for its disruption budget: it is at level 1, and owes the most.
pub const GUARDED: Batch = Batch { request_millicores: 300, ..Batch::new("guarded", 1) };
pub const HOLD: Duration = Duration::from_secs(3);
pub const MARKS: [(&str, &str); 3] = [
    ("kubernetes.cpu_scheduling_mark", ""),
    ("kubernetes.cpu_eviction_mark", ""),
    ("kubernetes.hold", "'3s'"),
];

/// Has the pod use both CPUs.
pub fn fill(pod: &Pod) -> Result<[Playing<()>; 2]> {
    let [first, second] = [0, 1].map(|cpu| pod.remote.start(hog, &Some(cpu)));
    Ok([first?.ready()?, second?.ready()?])
}

pub fn spare_cycles(site: &Site) -> Result<()> {
    let pods = [site.pod(HIGH.name)?, site.pod(LOW.name)?, site.pod(GUARDED.name)?];
    let _load = fill(&pods[0])?;
    site.with_config(&MARKS, || {
        thread::sleep(HOLD + Duration::from_secs(1));
        let [used] = site.cpu_use([&pods[0]])?;
        ensure!(used > 1.2, "batch does not fill the node: it uses {used:.2} CPUs");
        for pod in &pods {
            ensure!(!pod.has_left(&site.plane)?, "{} was evicted", pod.name);
        }
        Ok(())
    })
}

pub fn by_level_and_budget(site: &Site) -> Result<()> {
    const BUDGETS: &str = "/apis/policy/v1/namespaces/default/poddisruptionbudgets";
    let spec = json!({"minAvailable": 1, "selector": {"matchLabels": {"app": GUARDED.name}}});
    site.plane.create(BUDGETS, &json!({"metadata": {"name": "guard"}, "spec": spec}))?;
    wait_for("the budget is worked out", PATIENCE, || {
        Ok(site.plane.get(&format!("{BUDGETS}/guard"))?["status"]["currentHealthy"] == 1)
    })?;
    let guarded = site.pod(GUARDED.name)?;
    let _work = guarded.remote.start(hog, &None)?.ready()?;
    by_level(site)?;
    let refusal = guarded.await_event(&site.plane, "ColoEvictionRefused")?;
    ensure!(refusal.contains("disruption budget"), "the Event says: {refusal}");
    ensure!(!guarded.has_left(&site.plane)?, "the budget was not respected");
    Ok(())
}

/// Online fills the node, until both Jobs are gone. Gives their Events' messages.
pub fn by_level(site: &Site) -> Result<[String; 2]> {
    let (low, high, web) = (site.pod(LOW.name)?, site.pod(HIGH.name)?, site.pod(WEB)?);
    // Within a level the heaviest goes first, so only its level can spare this one.
    let _work = high.remote.start(hog, &None)?.ready()?;
    site.with_config(&MARKS, || {
        let _load = fill(&web)?;
        wait_for("level 1 is evicted", PATIENCE, || {
            let left = [high.has_left(&site.plane)?, low.has_left(&site.plane)?];
            ensure!(!left[0], "level 5 did not outlast level 1");
            Ok(left[1])
        })?;
        site.await_report("over the mark", |report| report["cpu"]["watermark"] == "Eviction")?;
        wait_for("level 5 is evicted", PATIENCE, || high.has_left(&site.plane))
    })?;
    let evidence = |pod: &Pod| {
        let message = pod.await_event(&site.plane, "ColoEvicted")?;
        ensure!(message.contains("CPU eviction mark"), "the Event says: {message}");
        Ok(message)
    };
    Ok([evidence(&low)?, evidence(&high)?])
}
