//! The state machine, fed as the watches and the scheduler would feed it.

mod holds;
mod life;
mod placement;
mod rivals;
mod turns;

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use colo_common::cluster::{Pod, names};
use kube::{ResourceExt, runtime::watcher::Event};
use serde_json::{Value, json};
use tokio::sync::oneshot::Receiver;

use super::{
    Answer, Binding, Decision, Groups, Moment, Order, PreemptionScope, group::Key, object::Reason,
    standing::Standing,
};
use crate::cache::{PodName, testing::from};

struct World {
    groups: Groups,
    now: Instant,
    /// When the scheduler asked for the bind that is being tested.
    asked: Instant,
    /// By name, as last set.
    pods: HashMap<String, Pod>,
}

fn at(now: Instant) -> Moment<'static> {
    Moment { now, objection: &|node| node.starts_with("busy").then_some("the node is busy") }
}

fn key(group: &str) -> Key {
    Key { namespace: "ns".into(), name: group.into(), run: None }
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

fn own(name: &str) -> Value {
    with(outsider(name), "schedulerName", names::SCHEDULER)
}

fn on(node: &str, mut pod: Value) -> Value {
    pod["spec"]["nodeName"] = node.into();
    pod
}

impl World {
    fn new() -> Self {
        let now = Instant::now();
        Self { groups: Groups::default(), now, asked: now, pods: HashMap::new() }
    }

    fn node(&mut self, name: &str, labels: Value, cpus: usize) {
        let offered = json!({"cpu": cpus.to_string(), "pods": "110", names::BATCH_CPU: "10k"});
        let node = json!({
            "metadata": {"name": name, "labels": labels},
            "status": {"allocatable": offered},
        });
        self.groups.on_node(&Event::Apply(from(node)), 0, self.now);
    }

    fn group(&mut self, name: &str, min_member: usize, annotations: Value) {
        let group = json!({
            "metadata": {"namespace": "ns", "name": name, "uid": name, "annotations": annotations},
            "spec": {"minMember": min_member},
        });
        self.groups.on_group(&Event::Apply(from(group)), 0);
    }

    fn set(&mut self, pod: Value) {
        let pod: Pod = from(pod);
        self.pods.insert(pod.name_any(), pod.clone());
        self.groups.on_pod(&Event::Apply(pod), 0, self.now);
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

type Reply = Receiver<Result<(), String>>;

/// One node `n`, and groups that need all of their members `GROUP-0`, `GROUP-1` and so on.
fn world(cpus: usize, groups: &[(&str, usize)]) -> World {
    let mut world = World::new();
    world.node("n", json!({}), cpus);
    for &(name, size) in groups {
        world.group(name, size, json!({}));
        (0..size).for_each(|at| world.set(member(&format!("{name}-{at}"))));
    }
    world.after(1);
    world
}

fn with(mut pod: Value, field: &str, value: impl Into<Value>) -> Value {
    pod["spec"][field] = value.into();
    pod
}

impl World {
    fn filter(&mut self, name: &str) -> Answer {
        self.groups.filter(&self.pods[name], self.now, at(self.now))
    }

    fn bind(&mut self, name: &str) -> Decision {
        let pod = PodName { uid: name.into(), namespace: "ns".into(), name: name.into() };
        self.groups.bind(&Binding { pod, node: "n".into() }, self.asked, at(self.now))
    }

    fn park(&mut self, name: &str) -> Reply {
        assert_eq!(self.filter(name), Answer::Pass);
        let Decision::Parked(reply) = self.bind(name) else { panic!("{name} is not parked") };
        reply
    }

    fn preempt(&mut self, name: &str) -> PreemptionScope {
        self.groups.preempt(&self.pods[name], at(self.now))
    }

    fn fault(&mut self, group: &str) -> Option<Reason> {
        if let Standing::Barred(why) = self.standing(group) { Some(why.reason) } else { None }
    }
}

fn commits(orders: &[Order]) -> bool {
    orders.iter().any(|it| matches!(it, Order::Commit { .. }))
}

fn refusal(reply: &mut Reply) -> String {
    reply.try_recv().expect("an answer").expect_err("a refusal")
}

/// Gives it a controller of the kind Job.
fn of_job(name: &str, uid: &str, mut pod: Value) -> Value {
    let owner =
        json!({"apiVersion": "v1", "kind": "Job", "name": name, "uid": uid, "controller": true});
    pod["metadata"]["ownerReferences"] = json!([owner]);
    pod
}

fn turned_down(message: &str, mut pod: Value) -> Value {
    pod["status"]["conditions"] = json!([{"reason": "Unschedulable", "message": message}]);
    pod
}
