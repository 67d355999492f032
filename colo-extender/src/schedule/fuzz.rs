use std::time::Instant;

use colo_common::cluster::names;
use colo_fuzz::check;
use serde_json::{Value, json};

use super::{Args, Preemption, filter, preempt, score};
use crate::cache::Cluster;

/// A node's report is mutated too, since the verbs' arithmetic rests on it.
#[test]
fn verbs() {
    let requests = json!({"cpu": "1", names::BATCH_CPU: "500", names::BATCH_MEMORY: "1Gi"});
    let labels = json!({names::CLASS: "batch", names::APP: "app"});
    let containers = json!([{"resources": {"requests": requests}}]);
    let load = json!({"capacity": 8000, "online": 1000, "batch": 500, "owed": 1, "lendable": 4000});
    let profile = json!({"name": "ns/app", "intensity": {"cpu": 0.5, "disk": 0.1}, "seconds": 900});
    let body = json!({
        "Pod": {
            "metadata": {"namespace": "ns", "name": "p", "uid": "u", "labels": labels},
            "spec": {"containers": containers, "initContainers": containers, "priority": 1},
        },
        "NodeNames": ["a", "b", "c"],
        "NodeNameToMetaVictims": {"a": {"Pods": [{"UID": "v"}], "NumPDBViolations": 0}},
        "Report": {"cpu": load, "memory": load, "batchPods": 2, "profiles": [profile]},
    });
    colo_fuzz::bytes(check!(), 500, &[body.to_string()], |input| {
        let now = Instant::now();
        let mut cluster = Cluster::lending(&["a", "b"], now);
        cluster.set_report("a", serde_json::from_slice::<Value>(input)?["Report"].clone(), now);
        let Args { pod, node_names } = serde_json::from_slice(input)?;
        let names = node_names.unwrap_or_default();
        assert!(score::run(&mut cluster, &pod, &names, now).iter().all(|it| it.score <= 10));
        let passed = filter::run(&mut cluster, &pod, names.clone(), now).node_names;
        assert!(passed.iter().all(|name| names.contains(name)));
        let Preemption { pod, node_name_to_meta_victims: plans } = serde_json::from_slice(input)?;
        preempt::run(&mut cluster, &pod, plans, now);
        Ok::<_, serde_json::Error>(())
    });
}
