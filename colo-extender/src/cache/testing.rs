//! Builds a cache from watch events, for unit tests.

use std::time::Instant;

use colo_common::cluster::{Pod, names};
use jiff::Timestamp;
use kube::runtime::watcher::Event;
use proptest::test_runner::{Config, RngSeed};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{Cluster, nodes::AnyReport};

pub const WALL: Timestamp = Timestamp::constant(1_800_000_000, 0);

pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

pub fn from<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).expect("a well-formed object")
}

/// A batch pod of the application `ns/APP`.
pub fn pod(name: &str, app: &str, millicores: u64) -> Pod {
    let labels = json!({names::CLASS: "batch", names::APP: app});
    let container = json!({"resources": {"requests": {names::BATCH_CPU: millicores.to_string()}}});
    from(json!({
        "metadata": {"namespace": "ns", "name": name, "uid": name, "labels": labels},
        "spec": {"schedulerName": names::SCHEDULER, "containers": [container]},
    }))
}

pub fn bound(mut pod: Pod, node: &str) -> Pod {
    pod.spec.node_name = Some(node.into());
    pod
}

/// A healthy report, but for `changes`.
pub fn report(name: &str, changes: Value) -> AnyReport {
    let mut status = json!({"state": "Lending", "heartbeat": WALL});
    for (key, value) in changes.as_object().into_iter().flatten() {
        status[key] = value.clone();
    }
    from(json!({"metadata": {"name": name}, "status": status}))
}

impl Cluster {
    /// Listed in full, with healthy nodes that each lend 10 cores.
    pub fn lending(nodes: &[&str], now: Instant) -> Self {
        let mut cluster = Self::default();
        for name in nodes {
            cluster.set_node(name, json!({names::COLOCATION: "true"}), now);
            cluster.set_report(name, json!({}), now);
        }
        cluster.finish_lists(now);
        cluster.tick(now);
        cluster
    }

    pub fn finish_lists(&mut self, now: Instant) {
        self.on_node(Event::InitDone, now);
        self.on_report(Event::InitDone, now, WALL);
        self.on_pod(Event::InitDone, now);
        self.on_group(&Event::InitDone);
        self.on_namespace(&Event::InitDone);
        self.on_quota(&Event::InitDone);
    }

    pub fn set_node(&mut self, name: &str, labels: Value, now: Instant) {
        let status = json!({"allocatable": {names::BATCH_CPU: "10k", names::BATCH_MEMORY: "10Gi"}});
        let node = json!({"metadata": {"name": name, "labels": labels}, "status": status});
        self.on_node(Event::Apply(from(node)), now);
    }

    pub fn set_report(&mut self, name: &str, changes: Value, now: Instant) {
        self.on_report(Event::Apply(report(name, changes)), now, WALL);
    }

    pub fn set_pod(&mut self, pod: Pod, now: Instant) {
        self.on_pod(Event::Apply(pod), now);
    }

    /// The names of all the pods that are due.
    pub fn woken(&mut self, now: Instant) -> Vec<String> {
        std::iter::from_fn(|| self.tick(now)).map(|pod| pod.name).collect()
    }
}

/// A cluster in which the namespace `team` has booked 1.5 cores.
pub fn with_a_borrower() -> Cluster {
    let container = json!({"resources": {"requests": {names::BATCH_CPU: "1500"}}});
    let pod = json!({"metadata": {"namespace": "team", "uid": "a"}, "spec": {"nodeName": "n", "containers": [container]}});
    let mut cluster = Cluster::default();
    cluster.on_pod(Event::Apply(from(pod)), Instant::now());
    cluster
}
