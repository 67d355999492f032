//! Prometheus scrapes the chart's pods where their annotations say.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{
    HIGH,
    pods::{Batch, PEER, PODS},
    site::Site,
};
use crate::{
    cluster::{
        ADDRESS,
        monitoring::{self, Prometheus},
        wait_for,
    },
    cpu::work::hog,
    fixture::http,
};

const READER: &str = "prometheus";
const AUDIENCE: &str = "colo-metrics";
const FOR_LOAD: &str = r#"colo_evictions_total{cause="load"}"#;

fn target(pod: &Value, host: &str) -> Result<String> {
    let annotations = &pod["metadata"]["annotations"];
    ensure!(annotations["prometheus.io/scrape"] == "true", "the annotations are {annotations}");
    Ok(format!("{host}:{}", annotations["prometheus.io/port"].as_str().context("no port")?))
}

fn agent(site: &Site) -> Result<String> {
    let pod = site.await_agent("runs", |_| true)?;
    target(&pod, pod["status"]["podIP"].as_str().context("the agent has no address")?)
}

/// Of a service account, which may read workloads' names only if it is [`READER`].
fn token(site: &Site, account: &str, audience: &str) -> Result<String> {
    let kubectl = |line: String| site.plane.kubectl(&Vec::from_iter(line.split(' ')));
    // These fail if they have been made already.
    kubectl(format!("create serviceaccount {account}"))?;
    kubectl(format!(
        "create clusterrolebinding reader --clusterrole=colo-metrics-reader --serviceaccount=default:{READER}"
    ))?;
    Ok(kubectl(format!("create token {account} --audience={audience}"))?.success()?.trim().into())
}

pub fn are_scraped(site: &Site) -> Result<()> {
    // The extender runs in the sandbox, in its pod's place.
    let scheduler = site.own_pods("scheduler")?.pop().context("there is no scheduler")?;
    let (agent, extender) = (agent(site)?, target(&scheduler, ADDRESS)?);
    for path in ["/filter", "/prioritize", "/preempt", "/bind", "/admit"] {
        let (status, _) = http::request(&extender, "POST", path)?;
        ensure!(status == 404, "the metrics' port answers {path} with {status}");
    }
    monitoring::page_is_well_formed(&agent)?;
    monitoring::page_is_well_formed(&extender)?;

    let prometheus = Prometheus::start(&[&agent, &extender], &token(site, READER, AUDIENCE)?)?;
    let _load = site.pod(HIGH.name)?.remote.start(hog, &None)?.ready()?;
    let probe = Batch::new("probe", 3).pod();
    let peer = site.pod(PEER)?;
    let stir = || {
        // Online work that only sleeps never waits for a CPU.
        peer.remote.start(hog, &None)?.ready()?.stop()?;
        site.plane.create(&format!("{PODS}?dryRun=All"), &probe).map(drop)
    };
    monitoring::dashboard_has_data(&prometheus, &agent, stir)?;
    monitoring::alerts_have_data(&prometheus)?;
    for token in [String::new(), token(site, "stranger", AUDIENCE)?, token(site, READER, "other")?]
    {
        let page = http::get_with_token(&agent, "/metrics", &token)?;
        ensure!(!page.contains("workload="), "a caller with no right saw a workload's name");
    }
    for truth in [
        r#"irate(colo_cpu_seconds_total{class="batch"}[1m]) > 0.3 < 1.5"#,
        r#"colo_network_bytes_total{class="batch", direction="egress"} > 0"#,
        r#"colo_workloads{class="batch"} >= 3"#,
        r#"colo_extender_nodes{state="open"} == 1"#,
        r#"colo_extender_binds_total{result="bound"} >= 3"#,
        r#"colo_extender_admissions_total{result="changed"} >= 3"#,
        r#"colo_extender_request_duration_seconds_count{verb="filter"} >= 3"#,
        &format!("{FOR_LOAD} == 0"),
    ] {
        wait_for(truth, 20, || Ok(!prometheus.query(truth)?.is_empty()))?;
    }
    Ok(())
}

pub fn count_evictions(site: &Site) -> Result<()> {
    let count = http::sample(&http::get(&agent(site)?, "/metrics")?, FOR_LOAD)?;
    ensure!(count >= 2.0, "two pods were evicted, and the count is {count}");
    Ok(())
}
