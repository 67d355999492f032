//! Saved room, shares and eviction for a share. The node lends 10 cores.

use super::*;

fn batch(namespace: &str, cores: u64, mut pod: Value) -> Value {
    pod["metadata"]["namespace"] = namespace.into();
    let requests = json!({names::BATCH_CPU: format!("{cores}k")});
    with(pod, "containers", json!([{"resources": {"requests": requests}}]))
}

impl World {
    fn settle(&mut self, seconds: u64) -> Vec<Order> {
        (0..seconds).flat_map(|_| self.after(1)).collect()
    }

    /// Why a pod may not have the node.
    fn refusal_of(&mut self, pod: Value) -> Option<String> {
        self.set(pod.clone());
        self.groups.restrict(&from(pod), &["n"]).pop().map(|(_, why)| why.into())
    }

    fn members(&mut self, group: &str, count: usize, node: Option<&str>) {
        self.group(group, count, json!({}));
        for at in 0..count {
            let pod = batch("ns", 1, member(&format!("{group}-{at}")));
            self.set(node.into_iter().fold(pod, |pod, node| on(node, pod)));
        }
    }
}

#[test]
fn a_waiting_group_gives_way_to_one_that_has_lost_a_member() {
    let mut world = world(1, &[]);
    world.members("a", 4, Some("n"));
    world.members("b", 8, None);
    world.settle(5);
    assert!(world.refusal_of(batch("ns", 1, own("small"))).is_some());
    world.delete("a-0");
    world.settle(1);
    assert_eq!(world.refusal_of(batch("ns", 1, member("a-4"))), None);
}

#[test]
fn a_group_over_its_quota_saves_quota_and_no_room() {
    let mut world = world(1, &[]);
    let quota = json!({
        "metadata": {"namespace": "ns", "name": "q", "uid": "q"},
        "spec": {"hard": {"requests.kubernetes.io/batch-cpu": "6k"}},
    });
    world.groups.on_quota(&Event::Apply(from(quota)), 0);
    world.members("a", 5, Some("n"));
    world.members("b", 5, None);
    world.settle(5);
    assert!(
        world.refusal_of(batch("ns", 1, own("small"))).is_some_and(|why| why.contains("Quota"))
    );
    assert_eq!(world.refusal_of(batch("other", 5, own("large"))), None);
}

#[test]
fn all_of_min_resources_is_saved_and_only_if_it_could_fit() {
    for (cores, is_saved) in [("8", true), ("11", false)] {
        let mut world = world(1, &[]);
        let group = json!({
            "metadata": {"namespace": "ns", "name": "a", "uid": "a"},
            "spec": {"minMember": 1, "minResources": {names::BATCH_CPU: format!("{cores}k")}},
        });
        world.groups.on_group(&Event::Apply(from(group)), 0);
        world.set(on("n", batch("ns", 5, own("old"))));
        world.set(batch("ns", 1, member("a-driver")));
        world.settle(5);
        assert_eq!(world.refusal_of(batch("ns", 1, own("small"))).is_some(), is_saved, "{cores}");
    }
}

#[test]
fn a_surplus_member_that_leaves_room_unused_stops_counting_as_need() {
    let mut world = world(1, &[]);
    world.members("a", 2, Some("n"));
    world.set(batch("ns", 1, member("a-stuck")));
    world.set(on("n", batch("other", 7, own("old"))));
    world.settle(2);
    assert!(world.refusal_of(batch("other", 1, own("new"))).is_some());
    world.settle(10);
    assert_eq!(world.refusal_of(batch("other", 1, own("new"))), None);
}

#[test]
fn no_pod_is_evicted_for_a_share_that_need_not_be() {
    let mut world = world(1, &[]);
    world.groups.reclaim_after = Some(Duration::from_secs(1));
    for (name, cores) in [("small", 1), ("middle", 4), ("large", 5)] {
        world.set(on("n", batch("other", cores, own(name))));
    }
    world.set(batch("ns", 4, own("waits")));
    let victims = world.settle(3).into_iter().filter_map(|order| match order {
        Order::Reclaim(pod, _) => Some(pod.name),
        _ => None,
    });
    assert_eq!(Vec::from_iter(victims), ["middle"]);
}

#[test]
fn the_master_of_an_earlier_run_does_not_count() {
    let mut world = world(4, &[]);
    world.group("a", 2, json!({names::MIN_ROLES: "master=1"}));
    let mut master = on("n", of_job("old", "old", member("a-master")));
    master["metadata"]["labels"][names::ROLES[0]] = "master".into();
    master["status"] = json!({"phase": "Succeeded"});
    world.set(master);
    ["a-0", "a-1"].iter().for_each(|name| world.set(of_job("new", "new", member(name))));
    assert_eq!(world.fault("a"), Some(Reason::TooFewMembers));
}

#[test]
fn a_driver_is_never_the_spare_one() {
    let mut world = world(1, &[]);
    world.group("a", 1, json!({}));
    for name in ["a-driver", "a-executor", "a-another"] {
        let mut pod = on("n", batch("ns", 1, member(name)));
        pod["metadata"]["labels"][names::CLASS] = "batch".into();
        world.set(pod);
    }
    let spares = world.settle(1).into_iter().filter_map(|order| match order {
        Order::MarkSpare(pod, true) => Some(pod.name),
        _ => None,
    });
    assert_eq!(Vec::from_iter(spares), ["a-another", "a-executor"]);
}
