//! A cluster of one real node, with two online pods and the chart.

use std::{cell::RefCell, collections::BTreeMap, fmt::Write};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{
    pods::{self, PEER, Pod, WEB},
    work,
};
use crate::{
    cluster::{
        ControlPlane, Daemon, chart, holds,
        node::{self, Node, Setup, disk},
        wait_for, write,
    },
    fixture::{Machine, Output},
};

pub const NAMESPACE: &str = "colo-system";
pub const CHART: &str = "deploy/helm/colo";
pub const REPORT: &str = "/apis/colo.dev/v1alpha1/nodereports/node";
pub const CONFIG_MAP: &str = "/api/v1/namespaces/colo-system/configmaps/colo";
pub const LINK_MBIT: u32 = 8;
/// In seconds, for what takes the kubelet a few under emulation.
pub const PATIENCE: u64 = 60;

/// Where the chart's scheduler and extender run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scheduler {
    Pod,
    /// With the pod's command lines and service account, which saves emulating them.
    Native,
}

/// The agent's config, with these keys changed. An empty value leaves a key at its default.
///
/// Under emulation, starting a pod fills both CPUs and even a prompt preemption is slow. So only
/// the steps that test them have watermarks, a forecast or suppression.
pub fn config(changes: &[(&str, &str)]) -> String {
    let capacity = format!("'{LINK_MBIT}Mbit'");
    let usual = [
        ("kubernetes.batch_cpu", "'100%'"),
        ("kubernetes.batch_memory", "'1Gi'"),
        ("kubernetes.cpu_scheduling_mark", "'100%'"),
        ("kubernetes.cpu_eviction_mark", "'100%'"),
        ("interference.tolerance", "'100%'"),
        ("network.capacity", &capacity),
        // The sandbox's calls are not part of what is measured.
        ("ingress.enabled", "false"),
    ];
    let keys: BTreeMap<_, _> = usual.iter().chain(changes).copied().collect();
    let mut text = String::new();
    for (key, value) in keys.into_iter().filter(|(_, value)| !value.is_empty()) {
        let _ = writeln!(text, "{key} = {value}");
    }
    text
}

/// Emulated code takes about ten times as long, and the timed steps need a prompt agent.
pub fn prompt_agent() -> Value {
    json!({"resources": {"requests": {"cpu": "500m"}}})
}

pub struct Site {
    pub plane: ControlPlane,
    pub node: Node,
    pub setup: Setup,
    /// The node before the install.
    pub before: Machine,
    pub extender: RefCell<Option<Daemon>>,
    scheduler: Scheduler,
    servers: RefCell<Vec<Daemon>>,
}

impl Site {
    pub fn start(setup: Setup, scheduler: Scheduler) -> Result<Self> {
        let plane = ControlPlane::start()?;
        let node = Node::power_on(setup)?;
        let servers = vec![plane.start_controllers()?, plane.start_scheduler(None)?];
        plane.namespace(NAMESPACE)?;
        node.join(&plane)?;
        // A privileged pod gets only the devices that exist when it starts.
        node.sh(work::SLOW_DISK)?;
        for pod in [pods::web(), pods::peer()] {
            plane.create(pods::PODS, &pod)?;
        }
        for name in [WEB, PEER] {
            Pod::running(&plane, name)?;
        }
        let before = node.call(work::snapshot, &())?;
        let (extender, servers) = (RefCell::default(), servers.into());
        Ok(Self { plane, node, setup, before, extender, scheduler, servers })
    }

    pub fn install(&self, config: &str) -> Result<()> {
        self.install_with(config, prompt_agent())
    }

    /// `agent` has the chart's values under that key.
    pub fn install_with(&self, config: &str, agent: Value) -> Result<()> {
        self.helm(&["install", "colo", CHART, &self.values(config, agent)?])?.success()?;
        self.await_install()
    }

    /// Helm's flag for the lab's values.
    pub fn values(&self, config: &str, agent: Value) -> Result<String> {
        let image = |name: &str| {
            let (repository, tag) = name.split_once(':').unwrap_or_default();
            json!({"repository": repository, "tag": tag, "pullPolicy": "Never"})
        };
        let mut values = json!({
            "config": config,
            "image": image(disk::COLO_IMAGE),
            "agent": agent,
            "scheduler": {"image": image(disk::SCHEDULER_IMAGE), "replicas": 1},
        });
        if self.scheduler == Scheduler::Native {
            values["scheduler"]["nodeSelector"] = json!({"lab": "nowhere"});
            values["webhook"] = json!({"host": "127.0.0.1"});
        }
        Ok(format!("--values={}", write("values.json", &values.to_string())?.display()))
    }

    pub fn await_install(&self) -> Result<()> {
        if self.scheduler == Scheduler::Native {
            self.extender.replace(Some(chart::start_extender(&self.plane)?));
            self.servers.borrow_mut().push(chart::start_scheduler(&self.plane)?);
        }
        self.await_agent("runs", |_| true)?;
        let probe = pods::Batch::new("probe", 3).pod();
        wait_for("the webhook answers", PATIENCE, || {
            Ok(self.plane.create(&format!("{}?dryRun=All", pods::PODS), &probe).is_ok())
        })
    }

    pub fn helm(&self, args: &[&str]) -> Result<Output> {
        self.plane.helm(&[args, &["--namespace", NAMESPACE]].concat())
    }

    /// The agent's pod, once it is ready and as `is_wanted`.
    pub fn await_agent(&self, what: &str, is_wanted: impl Fn(&Value) -> bool) -> Result<Value> {
        let mut found = None;
        wait_for(&format!("the agent's pod {what}"), PATIENCE, || {
            let is_ready = |it: &Value| holds(it, "Ready") && !pods::is_leaving(it);
            found = self.own_pods("agent")?.into_iter().find(|it| is_ready(it) && is_wanted(it));
            Ok(found.is_some())
        })?;
        found.context("there is no agent")
    }

    /// Spares its guard, which is the younger process.
    pub fn signal_agent(&self, signal: &str) -> Result<()> {
        let oldest = "$(pidof colo-agent | tr ' ' '\\n' | sort -n | head -n 1)";
        self.node.sh(format!("kill -{signal} {oldest}")).map(drop)
    }

    pub fn own_pods(&self, component: &str) -> Result<Vec<Value>> {
        let selector = format!("labelSelector=app.kubernetes.io/component%3D{component}");
        self.plane.list(&format!("/api/v1/namespaces/{NAMESPACE}/pods?{selector}"))
    }

    /// The report's status, once it is as `is_wanted`.
    pub fn await_report(&self, what: &str, is_wanted: impl Fn(&Value) -> bool) -> Result<Value> {
        let mut status = Value::Null;
        let waited = wait_for(&format!("the report says {what}"), PATIENCE, || {
            status = self.plane.find(REPORT)?.unwrap_or_default()["status"].take();
            Ok(is_wanted(&status))
        });
        waited.with_context(|| format!("the report is {status}"))?;
        Ok(status)
    }

    /// Runs `meanwhile` with these keys changed in the ConfigMap.
    pub fn with_config<T>(
        &self,
        changes: &[(&str, &str)],
        meanwhile: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.configure(&config(changes))?;
        let result = meanwhile();
        let restored = self.configure(&config(&[]));
        result.and_then(|value| restored.map(|()| value))
    }

    /// Returns once the agent has taken it.
    fn configure(&self, config: &str) -> Result<()> {
        let agent = self.await_agent("runs", |_| true)?;
        // `colo events` folds repeats, and tells of them a minute late.
        let taken = || anyhow::Ok(node::log_of(&agent)?.matches("took a new config").count());
        let before = taken()?;
        self.plane.patch(CONFIG_MAP, &json!({"data": {"colo.toml": config}}))?;
        wait_for("the agent takes the config", PATIENCE, || Ok(taken()? > before))?;
        // The loop that applies it also answers this.
        self.node.colo("status").map(drop)
    }

    pub fn pod(&self, name: &str) -> Result<Pod> {
        Pod::running(&self.plane, name)
    }

    /// The share of a CPU that each of these pods uses in the next second.
    pub fn cpu_use<const N: usize>(&self, pods: [&Pod; N]) -> Result<[f64; N]> {
        let uids = pods.iter().map(|pod| pod.uid.clone()).collect();
        let used: Vec<f64> = self.node.call(work::cpu_use, &uids)?;
        used.try_into().ok().context("a pod's use is missing")
    }
}
