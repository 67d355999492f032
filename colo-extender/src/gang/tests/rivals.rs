//! Life beside another scheduler, and what a group says of the room that it lacks.

use colo_common::cluster::names;
use kube::runtime::watcher::Event;
use serde_json::json;

use super::{
    Decision, Order, PreemptionScope, Reason, Standing, World, commits, member, of_job, on,
    outsider, own, refusal, turned_down, with, world,
};
use crate::cache::testing::from;

#[test]
fn a_bind_waits_only_for_a_rival_that_could_be_about_to_take_its_room() {
    let decision = |cpus, seconds, rival| {
        let mut world = world(cpus, &[]);
        world.set(rival);
        world.after(seconds);
        world.set(own("own"));
        world.asked = world.now;
        let decision = world.bind("own");
        (world, decision)
    };
    assert!(matches!(decision(2, 0, outsider("rival")).1, Decision::Bind(None)), "both fit");
    assert!(matches!(decision(1, 20, outsider("rival")).1, Decision::Bind(None)), "it had its try");
    let elsewhere = with(outsider("rival"), "nodeSelector", json!({"pool": "other"}));
    assert!(matches!(decision(1, 0, elsewhere).1, Decision::Bind(None)));

    let (mut world, first) = decision(1, 0, outsider("rival"));
    assert!(matches!(first, Decision::Wait));
    world.set(on("n", outsider("rival")));
    world.after(1);
    assert!(matches!(world.bind("own"), Decision::Refuse(why) if why.contains("took the room")));

    let (mut world, _) = decision(2, 0, outsider("rival"));
    world.set(own("second"));
    assert!(matches!(world.bind("second"), Decision::Wait), "the first bind is not yet seen");
}

#[test]
fn a_commit_waits_for_a_rival_but_not_for_ever() {
    for is_taken in [true, false] {
        let mut world = world(2, &[("a", 2)]);
        world.set(outsider("rival"));
        let mut parked = [world.park("a-0"), world.park("a-1")];
        assert!(!commits(&world.after(1)));
        if is_taken {
            world.set(on("n", outsider("rival")));
        }
        assert_eq!(commits(&world.after(11)), !is_taken);
        assert!(!is_taken || refusal(&mut parked[0]).contains("room"));
    }
}

#[test]
fn a_rival_that_has_left_room_unused_is_not_waited_for_again() {
    let mut world = world(1, &[]);
    [outsider("rival"), own("first"), own("second")].into_iter().for_each(|pod| world.set(pod));
    assert!(matches!(world.bind("first"), Decision::Wait));
    world.after(11);
    assert!(matches!(world.bind("first"), Decision::Bind(_)));
    world.set(on("n", own("first")));
    world.delete("first");
    world.asked = world.now;
    assert!(matches!(world.bind("second"), Decision::Bind(_)));
}

#[test]
fn after_a_race_colos_pod_is_evicted_whichever_came_first() {
    for (first, seconds, second, evicted) in [
        (own("own"), 1, outsider("rival"), true),
        (outsider("rival"), 1, own("own"), true),
        (own("own"), 60, outsider("rival"), false),
        (outsider("rival"), 1, outsider("other"), false),
    ] {
        let mut world = world(1, &[]);
        world.set(on("n", first));
        assert!(world.after(seconds).is_empty());
        world.set(on("n", second));
        let orders = world.after(0);
        assert_eq!(matches!(&orders[..], [Order::Yield(pod)] if pod.name == "own"), evicted);
    }
}

#[test]
fn a_group_preempts_nobody_whose_room_it_would_not_get() {
    let low = |pod| on("n", with(pod, "priority", -1));
    let replaced = |name: &str| low(of_job("web", "web", outsider(name)));
    let start = |cpus, tenants: Vec<_>| {
        let mut world = world(cpus, &[]);
        tenants.into_iter().for_each(|pod| world.set(pod));
        world.group("a", 2, json!({}));
        ["a-0", "a-1"].iter().for_each(|it| world.set(member(it)));
        world.after(1);
        world
    };
    let mut world = start(2, vec![replaced("x"), replaced("y")]);
    assert_eq!(world.preempt("a-0"), PreemptionScope::Nowhere);
    assert!(
        matches!(world.standing("a"), Standing::Barred(why) if why.message.contains("put back"))
    );

    let waiting = turned_down("Insufficient cpu", outsider("waiting"));
    let mut world = start(2, vec![low(outsider("x")), low(outsider("y")), waiting]);
    assert_eq!(world.preempt("a-0"), PreemptionScope::Nowhere);
    world.delete("waiting");
    world.after(1);
    assert_eq!(world.preempt("a-0"), PreemptionScope::Rather("n".into()));

    // The scheduler knows no such rule, and may propose a pod that would come back.
    let ours = low(of_job("etl", "etl", own("y")));
    let mut world = start(3, vec![low(outsider("x")), ours, replaced("z")]);
    let victims = world.groups.victims(&world.pods["a-0"], "n", vec!["z".into()]);
    assert_eq!(victims, Some(vec!["x".into(), "y".into()]));
}

#[test]
fn a_group_names_the_resource_and_amount_the_taint_and_the_closed_node() {
    let mut world = World::new();
    for name in ["n", "busy", "tainted"] {
        let taints = json!([{"key": "gpu-only", "effect": "NoSchedule"}]);
        let node = json!({
            "metadata": {"name": name, "labels": {"name": name}},
            "spec": {"taints": if name == "tainted" { taints } else { json!([]) }},
            "status": {"allocatable": {"pods": "9", names::BATCH_CPU: "9k", "x/gpu": "3"}},
        });
        world.groups.on_node(&Event::Apply(from(node)), 0, world.now);
    }
    let mut says = |selector| {
        for name in ["a-0", "a-1", "a-2"] {
            let requests = json!({names::BATCH_CPU: "1k", "x/gpu": "2"});
            let pod =
                with(member(name), "containers", json!([{"resources": {"requests": requests}}]));
            world.set(with(pod, "nodeSelector", serde_json::Value::clone(selector)));
        }
        world.group("a", 3, json!({}));
        let Standing::Barred(why) = world.standing("a") else { panic!("it is not barred") };
        (why.reason, why.message.split_once(": ").expect("a cause").1.to_owned())
    };
    let selectors = [json!({}), json!({"name": "tainted"}), json!({"name": "none"})];
    let taint = "on 1 node, it does not tolerate the taint gpu-only";
    let all = format!("it lacks 4 of x/gpu; {taint}; on 1 node, the node is busy");
    assert_eq!(says(&selectors[0]), (Reason::NoRoom, all));
    assert_eq!(says(&selectors[1]), (Reason::NoNodeSuits, taint.into()));
    assert!(says(&selectors[2]).1.contains("node selector"));
}
