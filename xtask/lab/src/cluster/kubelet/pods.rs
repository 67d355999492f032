//! The pods of the stories. Each is found by its label `app`, and plays whatever role it is sent.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::site::PATIENCE;
use crate::cluster::{
    Api, holds,
    node::{Remote, disk::WORKER_IMAGE, worker},
    wait_for,
};

pub const PODS: &str = "/api/v1/namespaces/default/pods";
/// Online and Burstable. It books the node.
pub const WEB: &str = "web";
/// Online and BestEffort: as a batch pod would be without Colo.
pub const PEER: &str = "peer";
pub const WEB_MILLICORES: u32 = 200;
pub const MEMORY_LIMIT_MIB: usize = 64;

pub fn online(name: &str, resources: Value) -> Value {
    json!({
        "metadata": {"name": name, "labels": {"app": name}},
        "spec": {
            "automountServiceAccountToken": false,
            "containers": [{"name": "work", "image": WORKER_IMAGE, "resources": resources}],
        },
    })
}

pub fn web() -> Value {
    online(WEB, json!({"requests": {"cpu": format!("{WEB_MILLICORES}m")}}))
}

pub fn peer() -> Value {
    let mut pod = online(PEER, json!({}));
    pod["spec"]["containers"][0]["securityContext"] = json!({"privileged": true});
    pod
}

/// A Job of one pod, which is not replaced. It is written as a user would: with ordinary
/// resources, and a label.
#[derive(Clone, Copy)]
pub struct Batch {
    pub name: &'static str,
    pub level: u8,
    pub request_millicores: u32,
    pub limit_millicores: u32,
    pub has_devices: bool,
}

impl Batch {
    pub const fn new(name: &'static str, level: u8) -> Self {
        Self { name, level, request_millicores: 100, limit_millicores: 2000, has_devices: false }
    }

    pub fn pod(self) -> Value {
        let memory = format!("{MEMORY_LIMIT_MIB}Mi");
        let amounts = |cpu: u32| json!({"cpu": format!("{cpu}m"), "memory": memory});
        let (requests, limits) = (amounts(self.request_millicores), amounts(self.limit_millicores));
        let mut pod = online(self.name, json!({"requests": requests, "limits": limits}));
        pod["metadata"]["labels"]["colo.dev/class"] = "batch".into();
        pod["metadata"]["labels"]["colo.dev/level"] = self.level.to_string().into();
        let spec = &mut pod["spec"];
        spec["restartPolicy"] = "Never".into();
        spec["volumes"] = json!([{"name": "cgroups", "hostPath": {"path": "/sys/fs/cgroup"}}]);
        let container = &mut spec["containers"][0];
        container["securityContext"] = json!({"privileged": self.has_devices});
        container["volumeMounts"] =
            json!([{"name": "cgroups", "mountPath": worker::NODE_CGROUPS, "readOnly": true}]);
        let uid = json!({"fieldRef": {"fieldPath": "metadata.uid"}});
        container["env"] = json!([{"name": worker::UID_VARIABLE, "valueFrom": uid}]);
        pod
    }

    pub fn submit(self, api: &Api) -> Result<()> {
        let spec = json!({"backoffLimit": 0, "template": self.pod()});
        let job = json!({"metadata": {"name": self.name}, "spec": spec});
        api.create("/apis/batch/v1/namespaces/default/jobs", &job).map(drop)
    }
}

pub struct Pod {
    pub name: String,
    pub uid: String,
    pub remote: Remote,
}

impl Pod {
    /// Waits until it serves.
    pub fn running(api: &Api, app: &str) -> Result<Self> {
        let pod = await_pod(api, app, "runs", |pod| {
            ensure!(!is_leaving(pod) && pod["status"]["phase"] != "Failed", "it has ended");
            Ok(holds(pod, "Ready"))
        })?;
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let remote = Remote(text(&pod["status"]["podIP"]).parse()?);
        wait_for(&format!("{app} answers"), PATIENCE, || Ok(remote.answers()))?;
        Ok(Self {
            name: text(&pod["metadata"]["name"]),
            uid: text(&pod["metadata"]["uid"]),
            remote,
        })
    }

    /// Whether it is gone, or on its way.
    pub fn has_left(&self, api: &Api) -> Result<bool> {
        Ok(api.find(&format!("{PODS}/{}", self.name))?.is_none_or(|pod| is_leaving(&pod)))
    }

    /// The message of its Event with this reason, once there is one.
    pub fn await_event(&self, api: &Api, reason: &str) -> Result<String> {
        let selector = format!("involvedObject.uid%3D{},reason%3D{reason}", self.uid);
        let path = format!("/api/v1/namespaces/default/events?fieldSelector={selector}");
        let mut event = None;
        wait_for(&format!("{} has an Event {reason}", self.name), PATIENCE, || {
            event = api.list(&path)?.pop();
            Ok(event.is_some())
        })?;
        Ok(event.unwrap_or_default()["message"].as_str().unwrap_or_default().into())
    }
}

pub fn is_leaving(pod: &Value) -> bool {
    !pod["metadata"]["deletionTimestamp"].is_null()
}

pub fn await_pod(
    api: &Api,
    app: &str,
    what: &str,
    is_wanted: impl Fn(&Value) -> Result<bool>,
) -> Result<Value> {
    let mut pod = Value::Null;
    let waited = wait_for(&format!("the pod {app} {what}"), PATIENCE, || {
        pod = api.list(&format!("{PODS}?labelSelector=app%3D{app}"))?.pop().unwrap_or_default();
        is_wanted(&pod)
    });
    waited.with_context(|| format!("its status is {}", pod["status"]))?;
    Ok(pod)
}

/// Why the scheduler turns the pod down, once it has.
pub fn await_rejection(api: &Api, app: &str) -> Result<String> {
    let rejection = |pod: &Value| {
        let mut conditions = pod["status"]["conditions"].as_array()?.iter();
        Some(conditions.find(|it| it["reason"] == "Unschedulable")?["message"].to_string())
    };
    let pod = await_pod(api, app, "is turned down", |pod| {
        ensure!(pod["spec"]["nodeName"].is_null(), "it was placed");
        Ok(rejection(pod).is_some())
    })?;
    rejection(&pod).context("no reason is given")
}

pub fn remove(api: &Api, name: &str) -> Result<()> {
    let path = format!("{PODS}/{name}");
    api.delete(&path)?;
    wait_for(&format!("{name} is gone"), PATIENCE, || Ok(api.find(&path)?.is_none()))
}
