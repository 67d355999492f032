//! A control plane, the extender and the scheduler `colo`, set up as by hand: with no chart.

use std::{ops::Deref, process::Command};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::{Caller, Lender, Pod, caller::LISTEN};
use crate::{
    cluster::{ControlPlane, Daemon, wait_for},
    fixture::Output,
};

pub const NODES: &str = "/api/v1/nodes";
pub const PODS: &str = "/api/v1/namespaces/default/pods";
pub const REPORTS: &str = "/apis/colo.dev/v1alpha1/nodereports";
const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/colo-scheduler";
const PATIENCE: u64 = 30;

/// Its pods are in the namespace `default`.
pub struct Rig {
    scheduler: Option<Daemon>,
    extender: Option<Daemon>,
    scheduler_config: String,
    plane: ControlPlane,
}

impl Deref for Rig {
    type Target = ControlPlane;

    fn deref(&self) -> &ControlPlane {
        &self.plane
    }
}

impl Rig {
    pub fn start() -> Result<Self> {
        let mut rig = Self::idle()?;
        rig.start_scheduler()?;
        rig.start_extender()?;
        Ok(rig)
    }

    /// With neither the extender nor a scheduler running.
    pub fn idle() -> Result<Self> {
        let plane = ControlPlane::start()?;
        plane.apply(&Output::of(Command::new("colo-extender").arg("crds"))?.success()?)?;
        let mut print = Command::new("colo-extender");
        print.args(["scheduler-config", "--url", &format!("http://{LISTEN}"), "--kubeconfig"]);
        let scheduler_config = Output::of(print.arg(plane.kubeconfig()))?.success()?;
        Ok(Self { scheduler: None, extender: None, scheduler_config, plane })
    }

    /// Returns once its caches are full.
    pub fn start_extender(&mut self) -> Result<()> {
        self.start_extender_with(&[])
    }

    pub fn start_extender_with(&mut self, flags: &[&str]) -> Result<()> {
        self.stop_extender();
        let mut serve = Command::new("colo-extender");
        serve.args(["serve", "--listen", LISTEN, "--kubeconfig"]).arg(self.kubeconfig());
        let extender = Daemon::start("extender", serve.args(flags))?;
        let ask = || Caller::connect()?.exchange(&Caller::request("GET", "/readyz", b""));
        wait_for("the extender is ready", 120, || {
            extender.check().map(|()| matches!(ask(), Ok((200, _))))
        })?;
        self.extender = Some(extender);
        Ok(())
    }

    /// Kills it.
    pub fn stop_extender(&mut self) {
        self.extender = None;
    }

    pub fn extender(&self) -> Result<&Daemon> {
        self.extender.as_ref().context("the extender is stopped")
    }

    pub fn start_scheduler(&mut self) -> Result<()> {
        self.stop_scheduler()?;
        self.scheduler = Some(self.plane.start_scheduler(Some(&self.scheduler_config))?);
        Ok(())
    }

    /// Kills it, and spares the next one the wait for its lease.
    pub fn stop_scheduler(&mut self) -> Result<()> {
        if self.scheduler.take().is_some() && self.find(LEASE)?.is_some() {
            self.delete(LEASE)?;
        }
        Ok(())
    }

    /// `default-scheduler`, which may call the API server as often as `colo` may.
    pub fn start_stock_scheduler(&self) -> Result<Daemon> {
        let number = |key: &str| {
            let mut lines = self.scheduler_config.lines();
            let text = lines.find_map(|line| line.trim().strip_prefix(key));
            anyhow::Ok(text.with_context(|| format!("no `{key}`"))?.trim().parse::<u32>()?)
        };
        let (qps, burst) = (number("qps:")?, number("burst:")?);
        let config = json!({
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": self.kubeconfig(), "qps": qps, "burst": burst},
            "leaderElection": {"leaderElect": false},
        });
        self.plane.start_scheduler(Some(&config.to_string()))
    }

    /// Registers the nodes and their reports. A running extender has seen both when this returns.
    pub fn lend(&self, lenders: &[Lender]) -> Result<()> {
        self.create_all(NODES, lenders.iter().map(|it| it.node.clone()))?;
        let empty = |it: &Lender| {
            let metadata = json!({"name": it.name});
            json!({"apiVersion": "colo.dev/v1alpha1", "kind": "NodeReport", "metadata": metadata, "spec": {}})
        };
        self.create_all(REPORTS, lenders.iter().map(empty))?;
        self.send_all("PATCH", lenders.iter().map(|it| status_patch(&it.name, it.status.clone())))?;
        for lender in lenders.iter().filter(|_| self.extender.is_some()) {
            wait_for(&format!("the extender knows {}", lender.name), PATIENCE, || {
                let unknown = |it: String| it.contains("not seen") || it.contains("no NodeReport");
                Ok(!self.objection(&lender.name)?.is_some_and(unknown))
            })?;
        }
        Ok(())
    }

    /// Merges `status` into the node's report, with a new heartbeat unless it has one.
    pub fn report(&self, node: &str, status: Value) -> Result<()> {
        self.send_all("PATCH", [status_patch(node, status)])
    }

    /// Why the extender would now keep a batch pod off the node.
    pub fn objection(&self, node: &str) -> Result<Option<String>> {
        let mut probe = Pod::batch("probe", 1).0;
        probe["metadata"]["namespace"] = "default".into();
        // Named once, the node would be the only choice, and the probe would count as placed there.
        let args = json!({"Pod": probe, "NodeNames": [node, node]});
        let answer = Caller::connect()?.call("/filter", &args)?;
        Ok(answer["FailedAndUnresolvableNodes"][node].as_str().map(Into::into))
    }

    /// Waits until the extender objects to the node, in words that include `reason`.
    pub fn closed(&self, node: &str, reason: &str) -> Result<()> {
        wait_for(&format!("the extender says `{reason}` of {node}"), PATIENCE, || {
            Ok(self.objection(node)?.is_some_and(|it| it.contains(reason)))
        })
    }

    pub fn submit(&self, pods: impl IntoIterator<Item = Pod>) -> Result<()> {
        self.create_all(PODS, pods.into_iter().map(|pod| pod.0))
    }

    /// Has the scheduler find them all waiting, so that it places each before the last is bound.
    pub fn submit_at_once(&mut self, pods: impl IntoIterator<Item = Pod>) -> Result<()> {
        self.stop_scheduler()?;
        self.submit(pods)?;
        self.start_scheduler()
    }

    pub fn pod(&self, name: &str) -> Result<Value> {
        self.get(&format!("{PODS}/{name}"))
    }

    /// Waits for the pod to be bound, and gives its node.
    pub fn bound(&self, name: &str, seconds: u64) -> Result<String> {
        let pod =
            self.wait_for_pod(name, "is bound", seconds, |it| it["spec"]["nodeName"].is_string())?;
        Ok(pod["spec"]["nodeName"].as_str().unwrap_or_default().into())
    }

    /// Waits for the pod's condition to give `reason`, and gives the pod.
    pub fn rejected(&self, name: &str, reason: &str) -> Result<Value> {
        let what = format!("is rejected with `{reason}`");
        let pod = self.wait_for_pod(name, &what, PATIENCE, |pod| {
            let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
            pod["spec"]["nodeName"].is_string()
                || conditions.any(|it| it["message"].as_str().is_some_and(|it| it.contains(reason)))
        })?;
        ensure!(pod["spec"]["nodeName"].is_null(), "{name} went to {}", pod["spec"]["nodeName"]);
        Ok(pod)
    }

    /// Waits for an Event of the pod that gives `reason`.
    pub fn event(&self, name: &str, reason: &str) -> Result<()> {
        let path =
            format!("/api/v1/namespaces/default/events?fieldSelector=involvedObject.name={name}");
        wait_for(&format!("{name} has an Event with `{reason}`"), PATIENCE, || {
            let says = |it: &Value| it["message"].as_str().is_some_and(|it| it.contains(reason));
            Ok(self.list(&path)?.iter().any(says))
        })
    }

    fn wait_for_pod(
        &self,
        name: &str,
        what: &str,
        seconds: u64,
        condition: impl Fn(&Value) -> bool,
    ) -> Result<Value> {
        let mut pod = Value::Null;
        let waited = wait_for(&format!("{name} {what}"), seconds, || {
            self.scheduler.iter().chain(&self.extender).try_for_each(Daemon::check)?;
            pod = self.pod(name)?;
            Ok(condition(&pod))
        });
        waited.with_context(|| format!("{name} has the status {}", pod["status"]))?;
        Ok(pod)
    }
}

pub(super) fn status_patch(node: &str, mut status: Value) -> (String, Value) {
    if status["heartbeat"].is_null() {
        status["heartbeat"] = json!(Timestamp::now());
    }
    (format!("{REPORTS}/{node}/status"), json!({"status": status}))
}
