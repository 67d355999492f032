use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use colo_common::cluster::{Kind, STALE_AFTER, names};
use kube::runtime::watcher::Event;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::{
    Character, Cluster,
    pods::GUESS_LASTS,
    testing::{WALL, bound, pod, report, seeded},
    waiting::MAX_RESAMPLES,
};
use crate::schedule::objection;

const SECOND: Duration = Duration::from_secs(1);

fn is_open(cluster: &Cluster, node: &str, now: Instant) -> bool {
    objection(cluster.nodes.get(node), now).is_none()
}

fn profile(app: &str, kind: &str, coefficient: f64, seconds: u64) -> Value {
    let name = format!("ns/{app}");
    json!({"profiles": [{"name": name, "intensity": {kind: coefficient}, "seconds": seconds}]})
}

#[test]
fn a_report_ages_by_this_clock_whatever_the_nodes_says() {
    for skew in [-3600, 3600] {
        let start = Instant::now();
        let mut cluster = Cluster::lending(&["a"], start);
        let beat = json!({"heartbeat": WALL + jiff::SignedDuration::from_secs(skew)});
        cluster.set_report("a", beat.clone(), start);
        // A fresh list shows the same report again, which is no sign of life.
        cluster.on_report(Event::Init, start, WALL);
        cluster.on_report(Event::InitApply(report("a", beat)), start + 100 * SECOND, WALL);
        cluster.on_report(Event::InitDone, start, WALL);
        assert!(is_open(&cluster, "a", start + STALE_AFTER - SECOND));
        assert!(!is_open(&cluster, "a", start + STALE_AFTER));
    }
}

#[test]
fn at_start_a_report_is_as_old_as_its_heartbeat() {
    let (mut cluster, now) = (Cluster::default(), Instant::now());
    for (name, heartbeat) in [("old", WALL - 170 * SECOND), ("ahead", WALL + 9999 * SECOND)] {
        cluster.set_node(name, json!({names::COLOCATION: "true"}), now);
        cluster.set_report(name, json!({"heartbeat": heartbeat}), now);
    }
    assert!(is_open(&cluster, "old", now + 9 * SECOND));
    assert!(!is_open(&cluster, "old", now + 10 * SECOND));
    assert!(is_open(&cluster, "ahead", now) && !is_open(&cluster, "ahead", now + STALE_AFTER));
}

#[test]
fn profiles_merge_by_how_long_each_node_watched() {
    let now = Instant::now();
    let mut cluster = Cluster::lending(&["a", "b"], now);
    let character = |kind, strength| Some(Character { kind, strength });
    cluster.set_report("a", profile("etl", "disk", 1.0, 900), now);
    cluster.set_report("b", profile("etl", "cpu", 4.0, 100), now);
    assert_eq!(cluster.apps.character_of("ns/etl"), character(Kind::Disk, 0.9));
    cluster.set_report("a", json!({}), now);
    assert_eq!(cluster.apps.character_of("ns/etl"), character(Kind::Cpu, 4.0));
    cluster.set_report("b", profile("etl", "cpu", 1e300, u64::MAX), now);
    assert_eq!(cluster.apps.character_of("ns/etl"), character(Kind::Cpu, 1000.0));
    cluster.set_report("b", profile("etl", "cpu", -1.0, 0), now);
    assert_eq!(cluster.apps.character_of("ns/etl"), None);
}

#[test]
fn a_guess_stands_until_the_watch_corrects_it_or_it_expires() {
    let now = Instant::now();
    let mut cluster = Cluster::lending(&["a", "b"], now);
    let counts = |cluster: &Cluster| ["a", "b"].map(|it| cluster.nodes[it].residents.len());
    let (moved, lost) = (pod("moved", "x", 1), pod("lost", "x", 1));
    cluster.guess(&moved, "a", now);
    cluster.guess(&lost, "a", now);
    // The watch is only now showing the pod's creation.
    cluster.set_pod(moved.clone(), now);
    assert_eq!(counts(&cluster), [2, 0]);
    cluster.set_pod(bound(moved.clone(), "b"), now);
    cluster.guess(&moved, "a", now);
    assert_eq!(counts(&cluster), [1, 1]);
    cluster.tick(now + GUESS_LASTS);
    assert_eq!(counts(&cluster), [0, 1]);
}

#[test]
fn a_pod_is_woken_once_for_each_rejection_and_only_when_a_node_opens() {
    let start = Instant::now();
    let at = |seconds: u32| start + seconds * SECOND;
    let mut cluster = Cluster::lending(&["a"], start);
    let harmed = || json!({"interference": "web waits"});
    for (name, second) in [("second", 1), ("first", 0), ("bound", 0)] {
        cluster.waiting.rejected(&pod(name, "x", 1), at(second));
    }
    cluster.set_pod(bound(pod("bound", "x", 1), "a"), at(1));
    cluster.set_report("a", harmed(), at(1));
    assert!(cluster.woken(at(2)).is_empty());
    cluster.set_report("a", json!({}), at(3));
    assert_eq!(cluster.woken(at(3)), ["first", "second"]);

    cluster.waiting.rejected(&pod("first", "x", 1), at(3));
    cluster.set_report("a", harmed(), at(3));
    cluster.set_report("a", json!({}), at(3));
    assert!(cluster.woken(at(3)).is_empty(), "twice in one second");
    assert_eq!(cluster.woken(at(4)), ["first"]);

    // A stale report's return opens the node too.
    cluster.waiting.rejected(&pod("late", "x", 1), at(200));
    cluster.set_report("a", json!({"heartbeat": WALL + SECOND}), at(201));
    assert_eq!(cluster.woken(at(201)), ["late"]);
}

#[test]
fn a_higher_priority_is_woken_first() {
    let now = Instant::now();
    let mut cluster = Cluster::lending(&[], now);
    let mut filler = pod("filler", "x", 1);
    filler.spec.priority = Some(-10);
    cluster.waiting.rejected(&filler, now);
    cluster.waiting.rejected(&pod("job", "x", 1), now + SECOND);
    cluster.waiting.node_opened();
    assert_eq!(cluster.woken(now + SECOND), ["job", "filler"]);
}

#[test]
fn a_preemptor_is_woken_once_unless_it_has_been_bound() {
    let now = Instant::now();
    let mut cluster = Cluster::lending(&["a"], now);
    ["missed", "bound"].iter().for_each(|it| cluster.waiting.preempted(&pod(it, "x", 1), now));
    cluster.set_pod(bound(pod("bound", "x", 1), "a"), now);
    assert!(cluster.woken(now + SECOND).is_empty());
    assert_eq!(cluster.woken(now + 2 * SECOND), ["missed"]);
    assert!(cluster.woken(now + 9 * SECOND).is_empty());
}

#[test]
fn pods_found_pending_at_start_are_woken() {
    let (mut cluster, now) = (Cluster::default(), Instant::now());
    let mut elsewhere = pod("elsewhere", "x", 1);
    elsewhere.spec.scheduler_name = Some("default-scheduler".into());
    cluster.set_pod(elsewhere, now);
    cluster.set_pod(pod("pending", "x", 1), now);
    cluster.set_node("a", json!({names::COLOCATION: "true"}), now);
    cluster.set_report("a", json!({}), now);
    assert!(cluster.woken(now).is_empty(), "before the filter could answer");
    cluster.finish_lists(now);
    assert_eq!(cluster.woken(now), ["pending"]);
}

#[test]
fn resampling_ends() {
    let now = Instant::now();
    let mut cluster = Cluster::lending(&[], now);
    let tries = (0..100).map(|_| {
        cluster.waiting.rejected(&pod("p", "x", 1), now);
        cluster.waiting.resample("p");
        cluster.woken(now).len()
    });
    assert_eq!(tries.sum::<usize>(), usize::from(MAX_RESAMPLES));
}

proptest! {
    #![proptest_config(seeded())]

    /// Each change is to a pod, or to a node and its report. The watch may miss it.
    #[test]
    fn after_a_fresh_list_the_cache_holds_exactly_what_exists(
        changes in prop::collection::vec((0..12_u8, prop::option::of((0..4_u8, 0..5_u8)), any::<bool>()), 0..60),
    ) {
        let now = Instant::now();
        let mut cluster = Cluster::lending(&[], now);
        let mut truth = BTreeMap::new();
        let show = |cluster: &mut Cluster, id: u8, state: Option<(u8, u8)>| {
            let (node, app) = state.unwrap_or_default();
            let (name, app) = (id.to_string(), app.to_string());
            let pod = bound(pod(&name, &app, id.into()), &node.to_string());
            match (id < 4, state.is_some()) {
                (true, true) => {
                    cluster.set_node(&name, json!({}), now);
                    cluster.set_report(&name, profile(&app, "cpu", f64::from(id + 1), 7), now);
                }
                (true, false) => cluster.on_report(Event::Delete(report(&name, json!({}))), now, WALL),
                (false, true) => cluster.set_pod(pod, now),
                (false, false) => cluster.on_pod(Event::Delete(pod), now),
            }
        };
        for (id, state, seen) in changes {
            truth.insert(id, state);
            if seen {
                show(&mut cluster, id, state);
            }
        }
        cluster.on_node(Event::Init, now);
        cluster.on_report(Event::Init, now, WALL);
        cluster.on_pod(Event::Init, now);
        let mut fresh = Cluster::default();
        for (&id, &state) in truth.iter().filter(|it| it.1.is_some()) {
            show(&mut cluster, id, state);
            show(&mut fresh, id, state);
        }
        cluster.finish_lists(now);

        let summary = |cluster: &Cluster| {
            let nodes = cluster.nodes.iter().map(|(name, node)| {
                let pods: BTreeSet<_> = node.residents.iter().map(|it| it.batch.cpu).collect();
                (name.clone(), (node.object.is_some(), node.report.is_some(), node.residents.len(), pods))
            });
            let apps = [0, 1, 2, 3, 4].map(|app| cluster.apps.character_of(&format!("ns/{app}")));
            (nodes.collect::<BTreeMap<_, _>>(), cluster.pods.len(), cluster.apps.count(), apps)
        };
        prop_assert_eq!(summary(&cluster), summary(&fresh));
    }
}
