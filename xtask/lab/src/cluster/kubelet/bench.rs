//! The scenario of the suite `lending`. The API server's audit log counts and times the calls.

use std::{
    fs, thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    CGROUPFS, eviction, lending,
    pods::{Batch, WEB},
    site::{self, PATIENCE, Scheduler, Site},
};
use crate::{
    cluster::{
        control_plane::audit_log,
        node::worker::{self, Classed},
        wait_for,
    },
    cpu::work::{hog, pulse},
};

const JOBS: [Batch; 3] = [Batch::new("first", 1), Batch::new("second", 2), Batch::new("third", 3)];
/// For the agent to publish what the changed config gives.
const SETTLING: Duration = Duration::from_secs(15);

#[derive(Serialize, Deserialize)]
pub struct Figures {
    /// What the agent wrote while the node was steady, as `VERB RESOURCE`.
    pub steady_writes: Vec<String>,
    /// For each pod: from online's step to the eviction call, less the hold time.
    pub eviction_delays: Vec<Duration>,
    /// For each pod: from its first instruction until it had its class, without NRI.
    pub class_delays: Vec<Option<Duration>>,
}

pub fn measure(steady: Duration) -> Result<Figures> {
    let site = &Site::start(CGROUPFS, Scheduler::Native)?;
    site.install(&site::config(&[]))?;
    JOBS.iter().try_for_each(|job| job.submit(&site.plane))?;
    lending::lends(site, &JOBS)?;
    let class_delay = |job: &Batch| {
        Ok(match site.pod(job.name)?.remote.call(worker::classed, &())? {
            Classed::AtOnce => Some(Duration::ZERO),
            Classed::After(delay) => Some(delay),
            Classed::Never => None,
        })
    };
    let class_delays = JOBS.iter().map(class_delay).collect::<Result<_>>()?;
    let steady_writes = steady_writes(site, steady)?;
    let eviction_delays =
        JOBS.iter().map(|&job| eviction_delay(site, job)).collect::<Result<_>>()?;
    Ok(Figures { steady_writes, eviction_delays, class_delays })
}
crate::scenario!(measure);

/// With the default marks and the forecast's amounts, light online load, and one busy batch pod.
fn steady_writes(site: &Site, length: Duration) -> Result<Vec<String>> {
    let keys = ["batch_cpu", "batch_memory", "cpu_scheduling_mark", "cpu_eviction_mark"];
    let keys = keys.map(|key| format!("kubernetes.{key}"));
    let _online = site.pod(WEB)?.remote.start(pulse, &(Some(0), 2))?.ready()?;
    let _batch = site.pod(JOBS[0].name)?.remote.start(hog, &Some(1))?.ready()?;
    site.with_config(&keys.each_ref().map(|key| (key.as_str(), "")), || {
        thread::sleep(SETTLING);
        let earlier = writes()?.len();
        thread::sleep(length);
        let during = writes()?.split_off(earlier);
        site.await_report("Lending", |report| report["state"] == "Lending")?;
        Ok(during)
    })
}

fn eviction_delay(site: &Site, job: Batch) -> Result<Duration> {
    let (web, pod) = (site.pod(WEB)?, site.pod(job.name)?);
    let calls = || anyhow::Ok(writes()?.iter().filter(|it| it.ends_with("/eviction")).count());
    let earlier = calls()?;
    let delay = site.with_config(&eviction::MARKS, || {
        // The steps fall at different moments of the agent's second.
        thread::sleep(Duration::from_millis(3000 + 333 * u64::from(job.level)));
        ensure!(calls()? == earlier, "a pod was evicted before the load rose");
        let _load = eviction::fill(&web)?;
        let crossed = Instant::now();
        wait_for("the agent calls for an eviction", PATIENCE, || Ok(calls()? > earlier))?;
        Ok(crossed.elapsed().saturating_sub(eviction::HOLD))
    })?;
    let path = format!("{}/{}", super::pods::PODS, pod.name);
    wait_for("the pod is gone", PATIENCE, || Ok(site.plane.find(&path)?.is_none()))?;
    Ok(delay)
}

fn writes() -> Result<Vec<String>> {
    let describe = |call: Value| {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let [resource, part] = ["resource", "subresource"].map(|key| text(&call["objectRef"][key]));
        format!("{} {resource}/{part}", text(&call["verb"])).trim_end_matches('/').to_owned()
    };
    // The last line may be half written.
    let log = fs::read_to_string(audit_log())?;
    Ok(log.lines().flat_map(serde_json::from_str).map(describe).collect())
}
