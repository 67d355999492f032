//! The extender's speed and memory beside an API server that holds a large cluster.

use std::{
    fs,
    path::Path,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Caller, Lender, Pod, Rig, profile, rig::status_patch};
use crate::cluster::Api;

const APPS: usize = 1000;
const PROFILES_A_NODE: usize = 10;
const RESOURCES: [&str; 4] = ["cpu", "memory", "disk", "network"];
/// One node in this many is above a watermark.
const CLOSED: usize = 50;
const HEARTBEAT: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
pub struct Size {
    pub nodes: usize,
    pub pods: usize,
    pub candidates: usize,
    pub rounds: usize,
}

#[derive(Serialize, Deserialize)]
pub struct Figures {
    /// From the extender's start until it is ready.
    pub start: Duration,
    /// Of each filter and score together, with nothing else going on.
    pub quiet: Vec<Duration>,
    /// The same, while each node writes its report once a minute.
    pub live: Vec<Duration>,
    pub peak_kib: u64,
}

pub fn measure(size: Size) -> Result<Figures> {
    let mut rig = Rig::idle()?;
    rig.submit((0..size.pods).map(|at| resident(at).on(&node_name(at % size.nodes))))?;
    // Last, so that the reports are still fresh.
    rig.lend(&(0..size.nodes).map(lender).collect::<Vec<_>>())?;
    let started = Instant::now();
    rig.start_extender()?;
    let start = started.elapsed();

    let quiet = rounds(&size, "quiet")?;
    let (done, kubeconfig) = (AtomicBool::new(false), rig.kubeconfig());
    let live = thread::scope(|scope| {
        let agents = scope.spawn(|| heartbeats(&kubeconfig, size.nodes, &done));
        let live = rounds(&size, "live");
        done.store(true, Relaxed);
        agents.join().map_err(|_| anyhow!("the heartbeats panicked"))??;
        live
    })?;
    let status = fs::read_to_string(format!("/proc/{}/status", rig.extender()?.pid()))?;
    let peak = crate::fixture::field(&status, "VmHWM");
    Ok(Figures { start, quiet, live, peak_kib: peak.context("no VmHWM")? })
}
crate::scenario!(measure);

fn node_name(at: usize) -> String {
    format!("ip-10-0-{}-{}.eu-west-1.compute.internal", at / 250, at % 250)
}

fn lender(at: usize) -> Lender {
    let apps = (0..PROFILES_A_NODE).map(|nth| (at * PROFILES_A_NODE + nth) % APPS);
    let profiles = apps.map(|app| profile(&format!("app-{app}"), RESOURCES[app % 4], 600));
    let mark = if at.is_multiple_of(CLOSED) { "Scheduling" } else { "Below" };
    Lender::new(&node_name(at), "all", 32)
        .reporting("profiles", profiles.collect())
        .reporting("cpu", json!({"watermark": mark}))
}

/// A third are batch.
fn resident(at: usize) -> Pod {
    let name = format!("resident-{at}");
    let pod = if at.is_multiple_of(3) { Pod::batch(&name, 500) } else { Pod::online(&name, 500) };
    dressed(pod, at / 7)
}

fn dressed(mut pod: Pod, app: usize) -> Pod {
    let variable = |at| json!({"name": format!("SETTING_{at}"), "value": "a value of some length"});
    pod.container()["env"] = (0..5).map(variable).collect();
    pod.app(&format!("app-{}", app % APPS))
}

fn heartbeats(kubeconfig: &Path, nodes: usize, done: &AtomicBool) -> Result<()> {
    let api = Api::new(kubeconfig)?;
    let (spacing, mut due) = (HEARTBEAT / u32::try_from(nodes)?, Instant::now());
    for node in (0..nodes).cycle().take_while(|_| !done.load(Relaxed)) {
        api.send_all("PATCH", [status_patch(&node_name(node), json!({}))])?;
        due += spacing;
        thread::sleep(due.saturating_duration_since(Instant::now()));
    }
    Ok(())
}

/// Each is for a new pod, and for the nodes after the last round's, as the scheduler's samples are.
fn rounds(size: &Size, prefix: &str) -> Result<Vec<Duration>> {
    let mut caller = Caller::connect()?;
    let round = |round: usize| {
        let name = format!("{prefix}-{round}");
        // Without a preference, the filter would choose, and no score would be asked for.
        let spread =
            json!([{"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "ScheduleAnyway"}]);
        let pod = dressed(Pod::batch(&name, 500), round);
        let mut pod = pod.with("topologySpreadConstraints", spread).0;
        pod["metadata"]["namespace"] = "default".into();
        pod["metadata"]["uid"] = name.into();
        let nodes = (0..size.candidates).map(|at| (round * size.candidates + at) % size.nodes);
        let open = nodes.clone().filter(|at| !at.is_multiple_of(CLOSED)).count();
        let names: Vec<_> = nodes.map(node_name).collect();
        let body = serde_json::to_vec(&json!({"Pod": pod, "NodeNames": names}))?;
        let [filter, score] =
            ["/filter", "/prioritize"].map(|it| Caller::request("POST", it, &body));

        let started = Instant::now();
        let (filtered, scored) = (caller.exchange(&filter)?, caller.exchange(&score)?);
        let took = started.elapsed();

        let passed = serde_json::from_str::<Value>(&filtered.1)?["NodeNames"].take();
        ensure!(passed.as_array().map(Vec::len) == Some(open), "filter: {:.300}", filtered.1);
        let scores: Vec<Value> = serde_json::from_str(&scored.1)?;
        ensure!(scores.iter().any(|it| it["Score"] == 10), "score: {:.300}", scored.1);
        Ok(took)
    };
    (0..size.rounds).map(round).collect()
}
