use std::time::Instant;

use colo_common::cluster::{Pod, names};
use proptest::prelude::*;
use serde_json::json;

use super::{filter, preempt, score};
use crate::cache::{
    Cluster,
    testing::{bound, from, pod, seeded},
};

const NODES: [&str; 3] = ["a", "b", "c"];

fn online(name: &str, app: &str) -> Pod {
    let mut pod = pod(name, app, 0);
    pod.metadata.labels.get_or_insert_default().remove(names::CLASS);
    pod
}

/// Where the scheduler would put it.
fn choose(cluster: &mut Cluster, pod: &Pod) -> &'static str {
    let scores = score::run(cluster, pod, &NODES, Instant::now());
    scores.iter().max_by_key(|it| it.score).unwrap().host
}

#[test]
fn the_filter_holds_back_only_batch_pods() {
    let now = Instant::now();
    let mut cluster = Cluster::default();
    assert_eq!(filter::run(&mut cluster, &online("p", "x"), vec!["a"], now).node_names, ["a"]);
    assert_ne!(filter::run(&mut cluster, &pod("p", "x", 1), vec!["a"], now).error, "");

    let mut cluster = Cluster::lending(&NODES, now);
    cluster.set_report("b", json!({"cpu": {"owed": -1}}), now);
    cluster.set_node("c", json!({}), now);
    let all = vec!["a", "b", "c", "d"];
    assert_eq!(filter::run(&mut cluster, &online("p", "x"), all.clone(), now).node_names, all);
    let answer = filter::run(&mut cluster, &pod("p", "x", 1), all, now);
    let failed = json!({
        "b": "the node's NodeReport cannot be read",
        "c": "the node is not labelled colo.dev/colocation=true",
        "d": "colo-extender has not seen the node yet",
    });
    let expected = json!({"NodeNames": ["a"], "FailedAndUnresolvableNodes": failed, "Error": ""});
    assert_eq!(json!(answer), expected);
    assert_eq!(cluster.nodes["a"].residents.len(), 1, "the only node left is where it goes");
}

#[test]
fn only_a_pod_that_saw_a_sample_is_tried_on_another() {
    let now = Instant::now();
    let names: Vec<_> = (0..filter::SMALLEST_SAMPLE).map(|it| it.to_string()).collect();
    let retries = |open: &[&str], candidates: usize| {
        let mut cluster = Cluster::lending(open, now);
        let sample = names.iter().take(candidates).map(String::as_str).collect();
        filter::run(&mut cluster, &pod("p", "x", 1), sample, now);
        cluster.woken(now).len()
    };
    assert_eq!([retries(&["a"], 100), retries(&["a"], 99), retries(&[], 100)], [1, 0, 0]);
}

#[test]
fn in_a_large_cluster_the_filter_chooses_for_a_pod_that_prefers_nothing() {
    let now = Instant::now();
    let names: Vec<_> = (0..100).map(|at| format!("n{at}")).collect();
    let names: Vec<_> = names.iter().map(String::as_str).collect();
    let mut cluster = Cluster::lending(&names, now);
    let mut passed = |pod: &Pod| filter::run(&mut cluster, pod, names.clone(), now).node_names;
    assert_eq!([passed(&pod("a", "x", 1)), passed(&pod("b", "x", 1))], [["n0"], ["n1"]]);
    let mut choosy = pod("c", "x", 1);
    let spread = json!([{"maxSkew": 1, "topologyKey": "z", "whenUnsatisfiable": "ScheduleAnyway"}]);
    choosy.spec.topology_spread_constraints = from(spread);
    assert_eq!(passed(&choosy), names);
}

#[test]
fn batch_preempts_only_batch_and_only_on_an_open_node() {
    let now = Instant::now();
    let mut cluster = Cluster::lending(&["open", "closed", "mixed", "unseen"], now);
    cluster.set_report("closed", json!({"interference": "web waits"}), now);
    for node in ["open", "closed", "mixed"] {
        cluster.set_pod(bound(pod(node, "x", 0), node), now);
    }
    cluster.set_pod(bound(online("web", "x"), "mixed"), now);
    let victims = |uids: &[&str]| {
        let pods: Vec<_> = uids.iter().map(|uid| json!({"UID": uid})).collect();
        json!({"Pods": pods, "NumPDBViolations": 1})
    };
    let plans = json!({
        "open": victims(&["open"]),
        "closed": victims(&["closed"]),
        "mixed": victims(&["mixed", "web"]),
        "unseen": victims(&["new"]),
    });
    let mut allowed = |pod| json!(preempt::run(&mut cluster, &pod, from(plans.clone()), now));
    assert_eq!(allowed(pod("p", "x", 1)), json!({"open": plans["open"]}));
    assert_eq!(allowed(online("p", "x")), plans);
}

#[test]
fn rivals_are_kept_apart_even_at_the_cost_of_balance() {
    let now = Instant::now();
    let profiles = json!({"profiles": [
        {"name": "ns/etl", "intensity": {"disk": 0.5, "cpu": 0.2}, "seconds": 60},
        {"name": "ns/db", "intensity": {"disk": 2.0}, "seconds": 60},
        {"name": "ns/sums", "intensity": {"cpu": 2.0}, "seconds": 60},
    ]});
    let run = |app: &str| {
        let mut cluster = Cluster::lending(&NODES, now);
        cluster.set_report("c", profiles.clone(), now);
        cluster.set_pod(bound(online("db", "db"), "a"), now);
        cluster.set_pod(bound(pod("sums", "sums", 5000), "c"), now);
        ["1", "2"].map(|name| choose(&mut cluster, &pod(name, app, 1000)))
    };
    assert_eq!(run("unknown"), ["a", "b"]);
    assert_eq!(run("etl"), ["b", "c"]);
}

#[test]
fn pods_that_request_nothing_are_spread_too() {
    let mut cluster = Cluster::lending(&NODES, Instant::now());
    assert_eq!(["1", "2", "3"].map(|name| choose(&mut cluster, &pod(name, "x", 0))), NODES);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn with_the_watch_silent_nodes_stay_within_one_pod_of_each_other(
        sizes in prop::collection::vec(1..500_u64, 1..40),
    ) {
        let mut cluster = Cluster::lending(&NODES, Instant::now());
        for (name, size) in sizes.iter().enumerate() {
            let pod = pod(&name.to_string(), "x", *size);
            // Asked twice, as after a failed bind, it counts once.
            prop_assert_eq!(choose(&mut cluster, &pod), choose(&mut cluster, &pod));
        }
        let mut booked = NODES.map(|it| cluster.nodes[it].residents.iter().map(|it| it.batch.cpu).sum::<u64>());
        booked.sort_unstable();
        prop_assert_eq!(booked.iter().sum::<u64>(), sizes.iter().sum::<u64>());
        prop_assert!(Some(&(booked[2] - booked[0])) <= sizes.iter().max());
    }

    #[test]
    fn one_node_scores_ten_and_a_fuller_never_beats_an_emptier(
        booked in prop::array::uniform3(prop_oneof![1..12_000_u64, any::<u64>()]),
    ) {
        let now = Instant::now();
        let mut cluster = Cluster::lending(&NODES, now);
        for (node, size) in NODES.into_iter().zip(booked) {
            cluster.set_pod(bound(pod(node, "x", size), node), now);
        }
        let scores = score::run(&mut cluster, &pod("p", "x", 1), &["a", "b", "c", "gone"], now);
        let scores: Vec<_> = scores.iter().map(|it| it.score).collect();
        prop_assert_eq!(scores.iter().filter(|&&it| it > 9).collect::<Vec<_>>(), [&10]);
        prop_assert_eq!(scores[3], 0);
        for (a, b) in (0..3).flat_map(|a| (0..3).map(move |b| (a, b))) {
            prop_assert!(booked[a].min(9999) >= booked[b].min(9999) || scores[a] >= scores[b]);
        }
    }
}
