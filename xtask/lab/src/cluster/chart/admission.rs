//! Batch pods on their way through the chart's webhook and scheduler.

use std::{fs, process::Command};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{CPU, MEMORY, REPORTS, admit, command_of, container, lend, pod, pods, refused, state};
use crate::{
    cluster::{ControlPlane, Daemon, root, wait_for, write},
    fixture::Output,
};

fn resources(pod: &Value) -> &Value {
    &pod["spec"]["containers"][0]["resources"]
}

fn is_converted(pod: &Value) -> bool {
    pod["spec"]["schedulerName"] == "colo"
        && pod["status"]["qosClass"] == "BestEffort"
        && [CPU, MEMORY].iter().all(|name| resources(pod)["requests"][name].is_string())
}

pub fn while_down(plane: &ControlPlane) -> Result<()> {
    for class in ["batch", "BaTcH"] {
        refused(admit(plane, "default", &pod("job", Some(class))), "failed calling webhook")?;
    }
    for (namespace, class) in
        [("default", None), ("default", Some("online")), ("kube-system", Some("batch"))]
    {
        admit(plane, namespace, &pod("service", class))?;
    }
    let mut critical = pod("critical", Some("batch"));
    critical["spec"]["priorityClassName"] = "system-cluster-critical".into();
    admit(plane, "default", &critical)?;
    wait_for("Colo's own pods are admitted", 30, || {
        let own = format!("{}?labelSelector=app.kubernetes.io/name=colo", pods("colo-system"));
        // Two agents and two schedulers.
        Ok(plane.list(&own)?.len() == 4)
    })
}

pub fn converts(plane: &ControlPlane) -> Result<()> {
    for class in ["batch", "BaTcH"] {
        let pod = admit(plane, "default", &pod("job", Some(class)))?;
        ensure!(is_converted(&pod) && resources(&pod)["requests"][CPU] == "500", "{pod}");
    }
    let online = admit(plane, "default", &pod("service", Some("online")))?;
    ensure!(online["status"]["qosClass"] == "Burstable", "{online}");

    let mut bad = pod("job", Some("batch"));
    bad["metadata"]["labels"]["colo.dev/level"] = "9".into();
    refused(admit(plane, "default", &bad), "colo.dev/level=9: not a level")?;
    refused(admit(plane, "default", &pod("job", Some("bacth"))), "bacth: unknown class")
}

/// What the unit tests cannot show: that the API server takes the result as a valid pod.
pub fn converts_all(plane: &ControlPlane) -> Result<()> {
    let container = |name: &str, cpu: &str| {
        let amounts = json!({"cpu": cpu, "memory": "32Mi"});
        json!({"name": name, "image": "work", "resources": {"limits": amounts}})
    };
    let mut job = pod("job", Some("batch"));
    let spec = &mut job["spec"];
    spec["initContainers"] = json!([container("init", "1"), container("sidecar", "100m")]);
    spec["initContainers"][1]["restartPolicy"] = "Always".into();
    spec["resources"] = json!({"requests": {"cpu": "2"}, "limits": {"cpu": "3"}});
    let limit = json!({"containerName": "work", "resource": "limits.cpu"});
    spec["containers"][0]["env"] = json!([{"name": "N", "valueFrom": {"resourceFieldRef": limit}}]);
    let items = json!([{"path": "n", "resourceFieldRef": limit}]);
    spec["volumes"] = json!([{"name": "facts", "downwardAPI": {"items": items}}]);

    let job = admit(plane, "default", &job)?;
    let cpu = |at: usize| &job["spec"]["initContainers"][at]["resources"]["requests"][CPU];
    ensure!(is_converted(&job) && cpu(0) == "1k" && cpu(1) == "100", "{job}");
    ensure!(resources(&job)["requests"][CPU] == "1900", "the pod's request was not kept: {job}");
    ensure!(job["spec"]["containers"][0]["env"][0]["value"] == "2", "{job}");
    ensure!(job["metadata"]["annotations"]["colo.dev/amount-2"] == "2", "{job}");
    Ok(())
}

fn relabel(plane: &ControlPlane, labels: Value) -> Result<Value> {
    plane.patch(&format!("{}/kept", pods("default")), &json!({"metadata": {"labels": labels}}))
}

/// Leaves the pod `kept`, and `labelled`, which became batch after it was created.
pub fn relabels(plane: &ControlPlane) -> Result<()> {
    plane.create(&pods("default"), &pod("kept", Some("batch")))?;
    plane.create(&pods("default"), &pod("labelled", None))?;
    let label = json!({"metadata": {"labels": {"colo.dev/class": "batch"}}});
    plane.patch(&format!("{}/labelled", pods("default")), &label)?;
    refused(relabel(plane, json!({"colo.dev/level": "0"})), "colo.dev/level=0: not a level")?;
    relabel(plane, json!({"colo.dev/level": "5"})).map(drop)
}

pub fn updates_alone(plane: &ControlPlane) -> Result<()> {
    refused(relabel(plane, json!({"colo.dev/level": "1"})), "failed calling webhook")?;
    relabel(plane, json!({"team": "data"}))?;
    let unlabel = json!({"metadata": {"labels": {"colo.dev/class": null}}});
    refused(relabel(plane, json!({"colo.dev/class": "online"})), "stays batch")?;
    for path in ["kept", "kept/status"] {
        refused(plane.patch(&format!("{}/{path}", pods("default")), &unlabel), "stays batch")?;
    }
    let labelled = format!("{}/labelled", pods("default"));
    plane.patch(&labelled, &unlabel)?;
    plane.delete(&labelled)?;
    plane.delete(&format!("{}/kept", pods("default"))).map(drop)
}

/// Leaves the Job `work` with a pod on node `a`, which lends.
pub fn schedules(plane: &ControlPlane) -> Result<()> {
    // Node `b` has more room, but only observes.
    plane.patch("/api/v1/nodes/a/status", &lend(Some("2k"), Some("1Gi")))?;
    plane.patch("/api/v1/nodes/b/status", &lend(Some("64k"), Some("64Gi")))?;
    plane.patch(&format!("{REPORTS}/a/status"), &state("Lending"))?;

    let mut template = pod("", Some("batch"));
    template["spec"]["restartPolicy"] = "Never".into();
    let ignore = json!({"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]});
    let spec = json!({"template": template, "podFailurePolicy": {"rules": [ignore]}});
    let job = json!({"metadata": {"name": "work"}, "spec": spec});
    plane.create("/apis/batch/v1/namespaces/default/jobs", &job)?;
    wait_for("the Job's pod is on the node that lends", 30, || {
        Ok(plane.list(&pods("default"))?.iter().any(|pod| pod["spec"]["nodeName"] == "a"))
    })?;
    let lease = "/apis/coordination.k8s.io/v1/namespaces/colo-system/leases/colo-scheduler";
    plane.get(lease).map(drop)
}

/// Node `a` lends, and `b` does not.
pub fn checks_a_named_node(plane: &ControlPlane) -> Result<()> {
    let path = |node: &str| format!("{}/for-{node}", pods("default"));
    for node in ["a", "b"] {
        let mut pod = pod(&format!("for-{node}"), Some("batch"));
        pod["spec"]["nodeName"] = node.into();
        plane.create(&pods("default"), &pod)?;
    }
    wait_for("only the pod for the node that lends is placed", 30, || {
        let other = plane.get(&path("b"))?;
        ensure!(other["spec"]["nodeName"].is_null(), "{other}");
        let is_rejected = other["status"]["conditions"][0]["reason"] == "Unschedulable";
        Ok(is_rejected && plane.get(&path("a"))?["spec"]["nodeName"] == "a")
    })?;
    ["a", "b"].into_iter().try_for_each(|node| plane.delete(&path(node)).map(drop))
}

pub fn start_scheduler(plane: &ControlPlane) -> Result<Daemon> {
    Daemon::start("kube-scheduler", &mut scheduler_command(plane, 8888)?)
}

/// For an extender on this port.
pub fn scheduler_command(plane: &ControlPlane, port: u16) -> Result<Command> {
    let map = plane.get("/api/v1/namespaces/colo-system/configmaps/colo-scheduler")?;
    let config = map["data"]["scheduler.yaml"].as_str().context("the scheduler has no config")?;
    let args = ["scheduler-config", "--url=http://127.0.0.1:8888"];
    let printed = Output::of(Command::new("colo-extender").args(args))?.success()?;
    ensure!(config.lines().filter(|it| !it.starts_with('#')).eq(printed.lines()), "{config}");

    let container = container(plane, "deployments/colo-scheduler", "scheduler")?;
    let (mut command, kubeconfig) = command_of(plane, &container)?;
    let connection = format!("clientConnection:\n  kubeconfig: {}\n", kubeconfig.display());
    let config =
        config.replace("clientConnection:\n", &connection).replace(":8888", &format!(":{port}"));
    command.arg("--config").arg(write(&format!("scheduler-{port}.yaml"), &config)?);
    Ok(command)
}

fn apply_example(plane: &ControlPlane, namespace: &str, file: &str) -> Result<()> {
    let file = format!("--filename=deploy/examples/{file}");
    plane.kubectl(&["apply", "--namespace", namespace, &file])?.success().map(drop)
}

pub fn quotas(plane: &ControlPlane) -> Result<()> {
    plane.namespace("team")?;
    apply_example(plane, "team", "quota.yaml")?;
    let quotas = "/api/v1/namespaces/team/resourcequotas";
    let mut bare = pod("bare", Some("batch"));
    bare["spec"]["containers"][0]["resources"] = json!({});
    wait_for("the quotas and the LimitRange are in force", 30, || {
        let counted = plane.list(quotas)?.iter().all(|it| it["status"]["used"].is_object());
        Ok(counted && admit(plane, "team", &bare).is_ok_and(|pod| is_converted(&pod)))
    })?;

    // More than the namespace's quota of four cores: refused as online, and let in as batch.
    let big = |class| {
        let mut pod = pod("big", class);
        pod["spec"]["containers"][0]["resources"] =
            json!({"requests": {"cpu": "3"}, "limits": {"cpu": "3"}});
        let mut second = pod["spec"]["containers"][0].clone();
        second["name"] = "second".into();
        pod["spec"]["containers"] = json!([pod["spec"]["containers"][0], second]);
        pod
    };
    refused(admit(plane, "team", &big(None)), "exceeded quota: online")?;
    let batch = plane.create(&pods("team"), &big(Some("batch")))?;
    ensure!(is_converted(&batch), "{batch}");
    let (requests, limits) = (&resources(&batch)["requests"], &resources(&batch)["limits"]);
    ensure!(requests[CPU] == "3k" && limits[CPU] == "3k", "a default overrode the pod: {batch}");
    ensure!(plane.get(&format!("{quotas}/batch"))?["status"]["used"]["pods"] == "1");
    ensure!(plane.get(&format!("{quotas}/online"))?["status"]["used"]["requests.cpu"] == "0");

    // A quota with no scope, which most namespaces have, lets batch in too. It cannot bound it.
    let hard = json!({"cpu": "1", "limits.memory": "1Gi", format!("requests.{CPU}"): "1"});
    let plain = json!({"metadata": {"name": "plain"}, "spec": {"hard": hard}});
    plane.create(quotas, &plain)?;
    wait_for("the plain quota is in force", 30, || {
        let mut online = pod("service", None);
        online["spec"]["containers"][0]["resources"]["requests"]["cpu"] = "2".into();
        Ok(refused(admit(plane, "team", &online), "exceeded quota: plain").is_ok())
    })?;
    admit(plane, "team", &pod("job", Some("batch")))?;

    // What the recipe says to leave out.
    let range = "/api/v1/namespaces/team/limitranges/defaults";
    let recipe = plane.get(range)?["spec"]["limits"][0].take();
    for (key, phrase) in [("min", "minimum cpu"), ("maxLimitRequestRatio", "ratio")] {
        let mut limit = recipe.clone();
        limit[key] = json!({"cpu": if key == "min" { "10m" } else { "10" }});
        plane.patch(range, &json!({"spec": {"limits": [limit]}}))?;
        wait_for(&format!("`{key}` refuses a batch pod"), 10, || {
            Ok(refused(admit(plane, "team", &pod("job", Some("batch"))), phrase).is_ok())
        })?;
    }
    plane.delete(&format!("{}/big", pods("team"))).map(drop)
}

pub fn examples(plane: &ControlPlane) -> Result<()> {
    // All in one namespace, so under the quota recipe too.
    plane.namespace("examples")?;
    apply_example(plane, "examples", "")?;
    ensure!(fs::read_dir(root().join("deploy/examples"))?.count() == 6, "check the new example");
    let mut all = Vec::new();
    wait_for("each example has its pods", 30, || {
        all = plane.list(&pods("examples"))?;
        Ok(all.len() == 2 + 4 + 4 + 1 + 4)
    })?;
    for pod in all {
        let name = pod["metadata"]["name"].as_str().context("a pod has no name")?;
        ensure!(is_converted(&pod) != name.starts_with("spark-pi"), "{pod}");
    }

    // An executor, with the labels that the driver is told to give it.
    let driver = plane.get("/apis/batch/v1/namespaces/examples/jobs/spark-pi")?;
    let args = driver["spec"]["template"]["spec"]["containers"][0]["args"].as_array();
    let mut executor = pod("executor", None);
    for arg in args.into_iter().flatten().filter_map(Value::as_str) {
        let label = arg.strip_prefix("--conf=spark.kubernetes.executor.label.");
        if let Some((key, value)) = label.and_then(|it| it.split_once('=')) {
            executor["metadata"]["labels"][key] = value.into();
        }
    }
    let executor = admit(plane, "examples", &executor)?;
    ensure!(is_converted(&executor), "{executor}");
    Ok(())
}
