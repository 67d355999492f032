//! The state machine, fed as the watches and the scheduler would feed it.

mod placement;
mod turns;

use std::time::{Duration, Instant};

use colo_common::cluster::{Pod, names};
use kube::runtime::watcher::Event;
use serde_json::{Value, json};

use super::{Groups, Moment, Order, group::Key, standing::Standing};
use crate::cache::testing::from;

struct World {
    groups: Groups,
    now: Instant,
}

fn at(now: Instant) -> Moment<'static> {
    Moment { now, is_open: &|_| true }
}

fn key(group: &str) -> Key {
    Key { namespace: "ns".into(), name: group.into() }
}

/// Asks for one CPU. Its name is its UID too.
fn outsider(name: &str) -> Value {
    json!({
        "metadata": {"namespace": "ns", "name": name, "uid": name},
        "spec": {"containers": [{"resources": {"requests": {"cpu": "1"}}}]},
    })
}

/// `name` is its group's, a dash, and anything.
fn member(name: &str) -> Value {
    let mut pod = outsider(name);
    pod["metadata"]["labels"] = json!({names::GROUP: name.split('-').next()});
    pod["spec"]["schedulerName"] = names::SCHEDULER.into();
    pod
}

fn on(node: &str, mut pod: Value) -> Value {
    pod["spec"]["nodeName"] = node.into();
    pod
}

impl World {
    fn new() -> Self {
        Self { groups: Groups::default(), now: Instant::now() }
    }

    fn node(&mut self, name: &str, labels: Value, cpus: usize) {
        let offered = json!({"cpu": cpus.to_string(), "pods": "110", names::BATCH_CPU: "10k"});
        let node = json!({
            "metadata": {"name": name, "labels": labels},
            "status": {"allocatable": offered},
        });
        self.groups.on_node(&Event::Apply(from(node)), 0);
    }

    fn group(&mut self, name: &str, min_member: usize, annotations: Value) {
        let group = json!({
            "metadata": {"namespace": "ns", "name": name, "uid": name, "annotations": annotations},
            "spec": {"minMember": min_member},
        });
        self.groups.on_group(&Event::Apply(from(group)), 0);
    }

    fn set(&mut self, pod: Value) {
        self.groups.on_pod(&Event::Apply(from::<Pod>(pod)), 0, self.now);
    }

    fn delete(&mut self, name: &str) {
        self.groups.on_pod(&Event::Delete(from(outsider(name))), 0, self.now);
    }

    fn after(&mut self, seconds: u64) -> Vec<Order> {
        self.now += Duration::from_secs(seconds);
        self.groups.step(at(self.now))
    }

    fn standing(&mut self, group: &str) -> Standing {
        self.groups.all.values_mut().for_each(|it| it.doubt());
        self.groups.standing(&key(group), at(self.now)).expect("a group").clone()
    }
}
