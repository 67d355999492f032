//! The chart, on a control plane with no kubelet. The test runs what the chart's pods would: their
//! own command lines, with their own service accounts.

mod admission;
mod gangs;
pub mod generated;
mod groups;
mod neighbours;
mod removal;
mod replicas;
mod rights;

use std::{path::PathBuf, process::Command};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

pub(super) use self::admission::start_scheduler;
use super::{ControlPlane, Daemon, Steps, root, wait_for};
use crate::fixture::Output;

const CHART: &str = "deploy/helm/colo";
const NAMESPACE: &str = "colo-system";
const WEBHOOK: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations/colo";
const CONFIG_MAP: &str = "/api/v1/namespaces/colo-system/configmaps/colo";
const REPORTS: &str = "/apis/colo.dev/v1alpha1/nodereports";
const POD_GROUPS: &str = "podgroups.scheduling.x-k8s.io";
const CPU: &str = "kubernetes.io/batch-cpu";
const MEMORY: &str = "kubernetes.io/batch-memory";

fn the_chart_installs_confines_and_uninstalls() -> Result<()> {
    let plane = &ControlPlane::start()?;
    let _controllers = plane.start_controllers()?;
    let mut steps = Steps::default();
    steps.run("the generated files are current", || {
        generated::check(root(), |program| plane.command(program))
    });
    steps.run("the schema refuses bad values", || bad_values_are_refused(plane));
    steps.run("`helm template` names a real scheduler, and nothing unsafe", || templates(plane));
    let theirs = groups::define_as_another(plane)?;
    if !steps.run("the chart installs", || install(plane)) {
        return steps.finish();
    }
    steps.run("an agent is confined to its node", || rights::agents_are_confined(plane));
    steps.run("it marks only its own pods", || rights::marks_are_confined(plane));
    steps.run("with the webhook down, batch is refused", || admission::while_down(plane));
    steps.run("so is a member, but not a trigger pod", || groups::while_down(plane));
    steps.run("the extender can create only trigger pods", || groups::only_triggers(plane));
    steps.run("it can patch only its own fields", || rights::the_scheduler_is_confined(plane));
    steps.run("a namespace's roles cover PodGroups", || groups::follow_the_usual_roles(plane));

    let extender = start_extender(plane)?;
    steps.run("the API server calls the webhook", || admission::converts(plane));
    steps.run("sidecars and a pod's own resources convert", || admission::converts_all(plane));
    steps.run("batch gets a low priority class", || neighbours::priority_class(plane));
    steps.run("a virtual machine is refused, and overhead told", || neighbours::runtimes(plane));
    steps.run("an autoscaler that cannot work is told", || neighbours::autoscalers(plane));
    let scheduler = start_scheduler(plane)?;
    steps.run("the scheduler places a Job", || admission::schedules(plane));
    steps.run("nodeName does not skip it", || admission::checks_a_named_node(plane));
    steps.run("a group binds whole", || groups::binds_whole(plane));
    steps.run("a Job's annotation makes a gang", || gangs::of_a_job(plane));
    steps.run("others' marks do, or are refused", || gangs::of_other_schedulers(plane));
    steps.run("a batch quota cannot be skipped", || gangs::under_a_quota(plane));
    drop(scheduler);
    steps.run("the quota recipe works", || admission::quotas(plane));
    steps.run("every example is accepted", || admission::examples(plane));
    let labelled = steps.run("a bad level cannot be added later", || admission::relabels(plane));
    // Also so that it cannot mend what an upgrade breaks.
    drop(extender);
    if labelled {
        steps.run("a batch pod can be updated without it", || admission::updates_alone(plane));
    }
    steps.run("an upgrade keeps the certificate and the agents", || upgrade(plane));

    let _extender = start_extender(plane)?;
    removal::story(plane, &mut steps);
    // A policy that is made a second time has been known to see none of its parameters.
    let _ = steps.run("the plain manifests install, and confine", || {
        plane.kubectl(&["apply", "--filename=deploy/manifests/"])?.success()?;
        rights::evictions_are_confined(plane)
    }) && steps.run("they uninstall", || removal::without_helm(plane));
    steps.run("another's PodGroup CRD is as it was", || groups::is_untouched(plane, &theirs));
    steps.run("the chart's own outlives it", || groups::own_definition_is_kept(plane));
    steps.finish()
}
crate::cluster_test!(the_chart_installs_confines_and_uninstalls, timeout(300));

fn bad_values_are_refused(plane: &ControlPlane) -> Result<()> {
    // One call, whose error lists every fault.
    let faults = [
        ("agnet.maxUnavailable=1", "agnet"),
        ("agent.maxUnavailable=0", "maxUnavailable"),
        ("image.pullPolicy=Sometimes", "pullPolicy"),
        ("image.repository=colo:1.0", "repository"),
        ("config.cpu.enabled=true", "config"),
        ("webhook.port=443", "webhook/port"),
        ("extender.resources.requests.memory=1GB", "requests/memory"),
        ("scheduler.resources.limit.cpu=1", "'limit'"),
        ("agent.tolerations[0].operator=exists", "'Exists'"),
        ("webhook.host=https://here", "webhook/host"),
        ("webhook.groups=no", "webhook/groups"),
        ("metrics.agentPort=80", "metrics/agentPort"),
        ("uninstall.evict=yes", "evict"),
    ];
    let values = faults.map(|(value, _)| value).join(",");
    let names = faults.map(|(_, name)| name);
    plane.helm(&["template", CHART, "--set", &values])?.exits(1, &names)?;
    plane
        .helm(&["template", CHART, "--set=metrics.extenderPort=8888"])?
        .exits(1, &["must differ"])?;
    plane.helm(&["template", CHART, "--set=scheduler.healthPort=9443"])?.exits(1, &["must differ"])
}

fn templates(plane: &ControlPlane) -> Result<()> {
    for (version, tag) in
        [("1.33", "v1.33.0"), ("1.30.101", "v1.30.0"), ("v1.31.4-eks-2d5f260", "v1.31.4")]
    {
        let text = plane.helm(&["template", CHART, "--kube-version", version])?.success()?;
        ensure!(text.contains(&format!("kube-scheduler:{tag}\"")), "{version} lacks {tag}");
        ensure!(!text.contains(&format!("name: {POD_GROUPS}")), "it would overwrite another's CRD");
        ensure!(!text.contains("colo-uninstall"), "applying it would start an uninstall");
    }
    for (version, is_confined) in [("1.35.2", false), ("v1.36.1-gke.100", true)] {
        let text = plane.helm(&["template", CHART, "--kube-version", version])?.success()?;
        let signs = ["--read-pods-as-node", "impersonate-on:associated-node:watch"];
        ensure!(signs.map(|it| text.contains(it)) == [is_confined; 2], "{version}");
    }
    Ok(())
}

fn helm(plane: &ControlPlane, args: &[&str]) -> Result<Output> {
    plane.helm(&[args, &["--namespace", NAMESPACE]].concat())
}

fn install(plane: &ControlPlane) -> Result<()> {
    plane.namespace(NAMESPACE)?;
    let values = "--set=webhook.host=127.0.0.1,uninstall.agentSeconds=1,uninstall.evictSeconds=2";
    helm(plane, &["install", "colo", CHART, values])?.exits(0, &["colo.dev/colocation=true"])?;
    for node in ["a", "b"] {
        let labels = [("colo.dev/colocation", "true"), ("kubernetes.io/os", "linux")];
        plane.fake_node(node, "4", "8Gi", &labels)?;
    }
    let version = plane.get("/version")?["gitVersion"].take();
    let image = container(plane, "deployments/colo-scheduler", "scheduler")?["image"].take();
    let tag = image.as_str().and_then(|it| it.rsplit(':').next()).context("no image")?;
    ensure!(version.as_str().is_some_and(|it| it.starts_with(tag)), "{image} on {version}");
    wait_for("reports are served", 30, || Ok(plane.list(REPORTS).is_ok()))
}

fn upgrade(plane: &ControlPlane) -> Result<()> {
    let kept = || {
        let agents = plane.get("/apis/apps/v1/namespaces/colo-system/daemonsets/colo-agent")?;
        anyhow::Ok([
            plane.get(WEBHOOK)?["webhooks"][0]["clientConfig"]["caBundle"].take(),
            plane.get("/api/v1/namespaces/colo-system/secrets/colo-webhook")?["data"].take(),
            agents["metadata"]["generation"].clone(),
        ])
    };
    let before = kept()?;
    ensure!(!before.contains(&Value::Null), "there is nothing to keep: {before:?}");
    // Helm 4's way of applying, and Helm 3's.
    for server_side in [true, false] {
        let config = format!("# {{{{ .Values }}}}: \"{server_side}\"\n[cpu]\nenabled = true\n");
        let file = super::write("colo.toml", &config)?;
        let value = format!("--set-file=config={}", file.display());
        let way = format!("--server-side={server_side}");
        helm(plane, &["upgrade", "colo", CHART, "--reuse-values", &value, &way])?.success()?;
        ensure!(plane.get(CONFIG_MAP)?["data"]["colo.toml"] == config, "the config was altered");
        ensure!(kept()? == before, "{way} changed the certificate, or restarted the agents");
    }
    Ok(())
}

/// `owner` is a Deployment or a Job, as `deployments/NAME`.
fn container(plane: &ControlPlane, owner: &str, name: &str) -> Result<Value> {
    let group = if owner.starts_with("jobs/") { "batch" } else { "apps" };
    let owner = plane.get(&format!("/apis/{group}/v1/namespaces/{NAMESPACE}/{owner}"))?;
    let pod = &owner["spec"]["template"]["spec"];
    let mut all = pod["containers"].as_array().into_iter().flatten();
    let mut found = all.find(|it| it["name"] == name).context("no such container")?.clone();
    found["serviceAccountName"] = pod["serviceAccountName"].clone();
    Ok(found)
}

/// A container's command line, and a kubeconfig in place of its pod's token.
fn command_of(plane: &ControlPlane, container: &Value) -> Result<(Command, PathBuf)> {
    let account = container["serviceAccountName"].as_str().context("no service account")?;
    let words: Vec<String> = serde_json::from_value(container["command"].clone())?;
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    Ok((command, plane.kubeconfig_for(NAMESPACE, account)?))
}

fn as_its_pod(plane: &ControlPlane, owner: &str, name: &str) -> Result<Command> {
    let (mut command, kubeconfig) = command_of(plane, &container(plane, owner, name)?)?;
    command.arg("--kubeconfig").arg(kubeconfig);
    Ok(command)
}

pub(super) fn start_extender(plane: &ControlPlane) -> Result<Daemon> {
    let mut command = as_its_pod(plane, "deployments/colo-scheduler", "extender")?;
    let extender = Daemon::start("extender", &mut command)?;
    wait_for("a batch pod is admitted", 30, || {
        extender.check().map(|()| admit(plane, "default", &pod("probe", Some("batch"))).is_ok())
    })?;
    Ok(extender)
}

/// With no kubelet to end it, it goes at once when deleted.
fn pod(name: &str, class: Option<&str>) -> Value {
    let resources = json!({"requests": {"cpu": "500m", "memory": "64Mi"}, "limits": {"cpu": "2"}});
    json!({
        "metadata": {"name": name, "labels": class.map(|it| json!({"colo.dev/class": it}))},
        "spec": {
            "terminationGracePeriodSeconds": 0,
            "containers": [{"name": "work", "image": "work", "resources": resources}],
        },
    })
}

fn pods(namespace: &str) -> String {
    format!("/api/v1/namespaces/{namespace}/pods")
}

/// The pod as it would be stored.
fn admit(plane: &ControlPlane, namespace: &str, pod: &Value) -> Result<Value> {
    plane.create(&format!("{}?dryRun=All", pods(namespace)), pod)
}

fn refused(answer: Result<Value>, phrase: &str) -> Result<()> {
    let error = answer.err().with_context(|| format!("allowed, where `{phrase}` was due"))?;
    ensure!(format!("{error:#}").contains(phrase), "expected `{phrase}`, got: {error:#}");
    Ok(())
}

/// A patch of a node's status.
fn lend(cpu: Option<&str>, memory: Option<&str>) -> Value {
    let amounts = json!({CPU: cpu, MEMORY: memory});
    json!({"status": {"capacity": amounts, "allocatable": amounts}})
}

fn empty_report(node: &str) -> Value {
    json!({"apiVersion": "colo.dev/v1alpha1", "kind": "NodeReport", "metadata": {"name": node}, "spec": {}})
}

/// A patch of a report's status.
fn state(state: &str) -> Value {
    json!({"status": {"state": state, "heartbeat": jiff::Timestamp::now()}})
}
