//! `helm uninstall` and its hook. Node `a` has a stand-in for its agent, `b` lent and then fell
//! silent, and `c` only observed, beside another system's batch resources.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Value, json};

use super::{
    CONFIG_MAP, CPU, NAMESPACE, REPORTS, WEBHOOK, as_its_pod, empty_report, helm, lend, pod, pods,
    state,
};
use crate::{
    cluster::{ControlPlane, Steps, wait_for},
    fixture::Output,
};

const BUDGETS: &str = "/apis/policy/v1/namespaces/default/poddisruptionbudgets";
const HOOK: &str = "/apis/batch/v1/namespaces/colo-system/jobs/colo-uninstall";

pub fn story(plane: &ControlPlane, steps: &mut Steps) {
    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut last = "";
            // Errors are to be expected once the chart's objects go.
            let _ = wait_for("the story ends", 200, || {
                last = answer_as_agent(plane, last).unwrap_or(last);
                Ok(done.load(Relaxed))
            });
        });
        let _ = steps.run("uninstall refuses while batch pods remain", || refuses(plane))
            && steps.run("a refused uninstall can be taken back", || resumes(plane))
            && steps.run("its evictions respect a budget", || respects_a_budget(plane))
            && steps.run("it evicts, restores, and lists the unreached", || succeeds(plane));
        done.store(true, Relaxed);
    });
}

fn answer_as_agent(plane: &ControlPlane, last: &str) -> Result<&'static str> {
    let now = match step(plane)?.as_str() {
        Some("drain") => "Draining",
        Some("restore") => "Restored",
        _ => "Lending",
    };
    if now != last {
        plane.patch(&format!("{REPORTS}/a/status"), &state(now))?;
    }
    Ok(now)
}

fn step(plane: &ControlPlane) -> Result<Value> {
    Ok(plane.get(CONFIG_MAP)?["metadata"]["annotations"]["colo.dev/uninstall"].take())
}

fn annotate(plane: &ControlPlane, changes: &[&str]) -> Result<()> {
    let command = ["-n", NAMESPACE, "annotate", "configmap", "colo"];
    plane.kubectl(&[&command, changes].concat())?.success().map(drop)
}

/// What Helm said, and what the hook did. Between them, this does the kubelet's part.
fn uninstall(plane: &ControlPlane) -> Result<(Output, Output)> {
    thread::scope(|scope| {
        let helm = scope.spawn(|| helm(plane, &["uninstall", "colo", "--timeout=40s"]));
        let waiting = "labelSelector=job-name=colo-uninstall&fieldSelector=status.phase=Pending";
        let mut found = Vec::new();
        wait_for("the hook has a pod", 30, || {
            found = plane.list(&format!("{}?{waiting}", pods(NAMESPACE)))?;
            Ok(!found.is_empty())
        })?;
        let hook = Output::of(&mut as_its_pod(plane, "jobs/colo-uninstall", "uninstall")?)?;
        let phase = if hook.status.success() { "Succeeded" } else { "Failed" };
        let name = found[0]["metadata"]["name"].as_str().context("a pod has no name")?;
        let status = json!({"status": {"phase": phase}});
        plane.patch(&format!("{}/{name}/status", pods(NAMESPACE)), &status)?;
        Ok((helm.join().map_err(|_| anyhow!("Helm's thread panicked"))??, hook))
    })
}

fn placed(plane: &ControlPlane) -> Result<Vec<String>> {
    let all = plane.list(&format!("{}?fieldSelector=spec.nodeName!=", pods("default")))?;
    Ok(all.iter().filter_map(|pod| Some(pod["metadata"]["name"].as_str()?.into())).collect())
}

fn refuses(plane: &ControlPlane) -> Result<()> {
    plane.patch(&format!("{REPORTS}/b/status"), &state("Lending"))?;
    plane.fake_node("c", "4", "8Gi", &[])?;
    plane.patch("/api/v1/nodes/c/status", &lend(Some("900k"), Some("1Gi")))?;
    plane.create(REPORTS, &empty_report("c"))?;
    plane.patch(&format!("{REPORTS}/c/status"), &state("Observing"))?;

    let (mut guarded, mut foreign) = (pod("guarded", Some("batch")), pod("foreign", None));
    let online = pod("online", None);
    guarded["metadata"]["labels"]["app"] = "guarded".into();
    foreign["spec"]["containers"][0]["resources"] = json!({"limits": {CPU: "500"}});
    wait_for("the system that lends most keeps its pods", 10, || {
        Ok(super::admit(plane, "default", &foreign)?["spec"]["schedulerName"] != "colo")
    })?;
    for (pod, node) in [(&guarded, "b"), (&foreign, "c"), (&online, "a")] {
        let metadata = plane.create(&pods("default"), pod)?["metadata"].take();
        let binding = json!({"metadata": {"name": metadata["name"]}, "target": {"name": node}});
        plane.create("/api/v1/namespaces/default/bindings", &binding)?;
    }

    let (helm, hook) = uninstall(plane)?;
    hook.exits(1, &["default/guarded on b", "default/work-", "colo.dev/uninstall-evict=true"])?;
    ensure!(!["foreign", "default/online"].iter().any(|it| hook.stderr.contains(it)), "{hook:?}");
    helm.exits(1, &["colo-uninstall"])?;
    ensure!(placed(plane)?.len() == 4 && step(plane)? == "drain");
    plane.get(WEBHOOK).map(drop)
}

/// As the refusal and the manual say.
fn resumes(plane: &ControlPlane) -> Result<()> {
    annotate(plane, &["colo.dev/uninstall-", "colo.dev/uninstall-evict-"])?;
    helm(plane, &["rollback", "colo", "3"])?.success()?;
    helm(plane, &["status", "colo"])?.exits(0, &["STATUS: deployed"])?;
    ensure!(step(plane)?.is_null());
    Ok(())
}

/// By hand, as for the plain manifests.
fn respects_a_budget(plane: &ControlPlane) -> Result<()> {
    let ready = json!({"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]});
    plane.patch(&format!("{}/guarded/status", pods("default")), &json!({"status": ready}))?;
    let spec = json!({"minAvailable": 1, "selector": {"matchLabels": {"app": "guarded"}}});
    plane.create(BUDGETS, &json!({"metadata": {"name": "guard"}, "spec": spec}))?;

    let args = ["uninstall", "--evict", "--agent-seconds=1", "--evict-seconds=1"];
    let said = ["Evicted default/work-", "default/guarded on b: Cannot evict", "disruption budget"];
    Output::of(plane.command("colo-extender").args(args))?.exits(1, &said)?;
    ensure!(placed(plane)?.contains(&"guarded".into()) && step(plane)? == "drain");
    plane.delete(&format!("{BUDGETS}/guard"))?;

    // A Job holds on to its evicted pod until the kubelet says that it has ended.
    let evicted = placed(plane)?.into_iter().find(|name| name.starts_with("work-"));
    let evicted = format!("{}/{}", pods("default"), evicted.context("the Job's pod is gone")?);
    plane.patch(&format!("{evicted}/status"), &json!({"status": {"phase": "Failed"}}))?;
    wait_for("the evicted pod is gone", 20, || Ok(plane.find(&evicted)?.is_none()))
}

fn succeeds(plane: &ControlPlane) -> Result<()> {
    annotate(plane, &["colo.dev/uninstall-evict=true"])?;
    let (helm, hook) = uninstall(plane)?;
    let unreached = "`colo restore` or reboot:\n  b\n  c\n";
    let stranded = "wait for the scheduler";
    hook.exits(0, &["Evicted default/guarded", stranded, "Restored 1 of 3", unreached])?;
    helm.success()?;

    ensure!(placed(plane)? == ["foreign", "online"], "left: {:?}", placed(plane)?);
    let lends = |node| {
        let status = plane.get(&format!("/api/v1/nodes/{node}"))?["status"].take();
        anyhow::Ok(status.to_string().contains("kubernetes.io/batch-"))
    };
    ensure!(!lends("b")?, "the silent node still offers batch resources");
    ensure!(lends("c")?, "another system's resources were removed");

    plane.get(HOOK).context("the hook's log cannot be read")?;
    nothing_is_left(plane)?;
    plane.delete(&format!("{HOOK}?propagationPolicy=Background")).map(drop)
}

/// As the manual says.
pub fn without_helm(plane: &ControlPlane) -> Result<()> {
    plane.kubectl(&["apply", "--filename=deploy/manifests/uninstall/"])?.success()?;
    let job = Output::of(&mut as_its_pod(plane, "jobs/colo-uninstall", "uninstall")?)?;
    job.exits(0, &["can now be deleted"])?;
    let delete = ["delete", "--recursive", "--filename=deploy/manifests/", "--ignore-not-found"];
    // The namespace waits for pods that no kubelet will end.
    plane.kubectl(&[&delete[..], &["--wait=false"]].concat())?.success()?;
    nothing_is_left(plane)
}

fn nothing_is_left(plane: &ControlPlane) -> Result<()> {
    let kinds = "clusterroles,clusterrolebindings,roles,rolebindings,serviceaccounts,configmaps,\
                 secrets,services,daemonsets,deployments,quota,crds,mutatingwebhookconfigurations,\
                 validatingadmissionpolicies,validatingadmissionpolicybindings,\
                 priorityclasses,poddisruptionbudgets";
    wait_for("Colo's objects are gone", 20, || {
        let names = plane.kubectl(&["get", kinds, "--namespace", NAMESPACE, "--output=name"])?;
        Ok(!names.success()?.contains("colo"))
    })
}
