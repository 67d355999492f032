//! Turns, commits and release, with time under the test's control.

use colo_common::cluster::names;
use serde_json::{Value, json};
use tokio::sync::oneshot::error::TryRecvError;

use super::{Order, Reply, World, commits, key, member, on, outsider, refusal, with, world};
use crate::gang::{
    Answer, Decision, PreemptionScope,
    object::{COMMIT, RELEASE, Reason},
};

#[test]
fn nothing_binds_until_all_are_parked_and_a_rival_holds_nothing() {
    let mut world = world(4, &[("a", 3), ("b", 3)]);
    let mut parked = vec![world.park("a-0"), world.park("a-1")];
    assert_eq!(world.filter("b-0"), Answer::Refuse("the pod group b waits for its turn".into()));
    assert!(!commits(&world.after(1)));
    assert_eq!(parked[0].try_recv(), Err(TryRecvError::Empty));

    parked.push(world.park("a-2"));
    assert!(commits(&world.after(0)));
    let names = ["a-0", "a-1", "a-2"].map(String::from);
    world.groups.committed(&names, None, world.now);
    assert!(parked.iter_mut().all(|it| it.try_recv() == Ok(Ok(()))));
    names.iter().for_each(|it| world.set(on("n", member(it))));
    world.after(1);
    assert!(world.groups.turn.is_none());
    assert_eq!(world.fault("b"), Some(Reason::NoRoom));

    names.iter().for_each(|it| world.delete(it));
    assert!(world.after(1).iter().any(|it| matches!(it, Order::Wake(pod) if pod.name == "b-0")));
}

#[test]
fn a_reservation_that_no_longer_holds_frees_the_rest() {
    type Fault = fn(&mut World, &mut Reply);
    let faults: [(&str, Fault); 4] = [
        ("of the 2 members", |world, _| world.delete("a-1")),
        ("room", |world, _| world.set(on("n", outsider("thief")))),
        ("has no node", |world, _| world.groups.sites.drop_nodes(|_, _| true)),
        ("gave up on binding a-1", |_, reply| reply.close()),
    ];
    for (cause, fault) in faults {
        let mut world = world(2, &[("a", 2)]);
        let (mut first, mut second) = (world.park("a-0"), world.park("a-1"));
        fault(&mut world, &mut second);
        assert!(!commits(&world.after(1)), "{cause}");
        let refusal = refusal(&mut first);
        assert!(refusal.contains(cause), "{refusal}");
    }
}

#[test]
fn a_stalled_group_backs_off_and_the_next_has_the_turn() {
    let mut world = world(4, &[("a", 2), ("b", 2)]);
    let mut parked = world.park("a-0");
    world.after(15);
    assert!(refusal(&mut parked).contains("placed none of a-1"));
    assert_eq!(world.filter("b-0"), Answer::Pass);
    assert!(matches!(world.filter("a-0"), Answer::Refuse(why) if why.contains("backs off")));
}

#[test]
fn a_turn_outlasts_a_long_queue_but_not_its_timeout() {
    let mut world = world(4, &[("a", 2), ("b", 2)]);
    let mut parked = world.park("a-0");
    for _ in 0..59 {
        world.filter("b-0");
        world.after(1);
    }
    assert_eq!(parked.try_recv(), Err(TryRecvError::Empty));
    world.after(1);
    assert!(refusal(&mut parked).contains("a-1 had no node after 60s"));
}

#[test]
fn a_replacement_binds_at_once() {
    let mut world = world(3, &[("a", 3)]);
    ["a-0", "a-1"].iter().for_each(|it| world.set(on("n", member(it))));
    assert_eq!(world.filter("a-2"), Answer::Pass);
    assert!(matches!(world.bind("a-2"), Decision::Bind(Some(_))));
}

#[test]
fn only_a_member_that_never_preempts_may_differ_in_priority() {
    let mut world = world(2, &[("a", 2)]);
    let high = with(member("a-1"), "priority", 9);
    world.set(high.clone());
    assert_eq!(world.fault("a"), Some(Reason::MixedPriority));
    world.set(with(high, "preemptionPolicy", "Never"));
    assert_eq!(world.fault("a"), None);
}

#[test]
fn a_group_preempts_only_if_all_would_then_fit() {
    for (rivals, scope) in
        [([-1, -1], PreemptionScope::Rather("n".into())), ([-1, 0], PreemptionScope::Nowhere)]
    {
        let mut world = world(2, &[]);
        for (name, priority) in ["x", "y"].into_iter().zip(rivals) {
            world.set(on("n", with(outsider(name), "priority", priority)));
        }
        world.group("a", 2, json!({}));
        ["a-0", "a-1"].iter().for_each(|it| world.set(member(it)));
        world.after(1);
        assert_eq!(world.preempt("a-0"), scope);
    }
}

#[test]
fn an_earlier_process_s_short_commit_is_undone_and_a_whole_one_closed() {
    for (bound, undone) in [(1, vec!["a-0"]), (2, vec![])] {
        let mut world = world(bound, &[("a", 2)]);
        world.group("a", 2, json!({COMMIT: "1"}));
        for at in 0..bound {
            let mut pod = on("n", member(&format!("a-{at}")));
            pod["metadata"]["annotations"] = json!({COMMIT: "1"});
            world.set(pod);
        }
        let orders: Vec<_> = [1, 10].into_iter().flat_map(|it| world.after(it)).collect();
        let deleted = orders.iter().flat_map(|it| match it {
            Order::Undo(_, pods, _) => &pods[..],
            _ => &[],
        });
        assert_eq!(deleted.map(|it| &*it.name).collect::<Vec<_>>(), undone);
        let is_closed =
            orders.iter().any(|it| matches!(it, Order::Close(it, _) if *it == key("a")));
        assert_eq!(is_closed, undone.is_empty());
    }
}

#[test]
fn only_our_eviction_of_a_needed_member_releases_the_rest() {
    for (min_member, by_us, release, evicted) in
        [(3, true, "", 2), (2, true, "", 0), (3, false, "", 0), (3, true, "False", 0)]
    {
        let mut world = world(3, &[]);
        world.group("a", min_member, json!({RELEASE: release}));
        for name in ["a-0", "a-1", "a-2"] {
            let mut pod = on("n", member(name));
            pod["metadata"]["labels"][names::CLASS] = "batch".into();
            pod["spec"]["containers"][0]["resources"]["requests"] = json!({names::BATCH_CPU: "1k"});
            world.set(pod);
        }
        let marks = world.after(1).into_iter().filter(|it| matches!(it, Order::MarkSpare(_, true)));
        assert_eq!(marks.count(), 3 - min_member);

        world.delete("a-0");
        world.groups.set_evicted("n", &[if by_us { "a-0" } else { "other" }.into()]);
        let evictions = world.after(1).into_iter().filter(|it| matches!(it, Order::Evict(_)));
        assert_eq!(evictions.count(), evicted, "{min_member} {by_us} {release}");
    }
}

#[test]
fn a_success_counts_only_in_its_own_run_and_if_it_was_not_cut_short() {
    let owner = |uid| json!([{"apiVersion": "v1", "kind": "Job", "name": "j", "uid": uid, "controller": true}]);
    let deleted = json!("2027-01-01T00:00:00Z");
    for (old, new, deleted, need) in [
        (owner("1"), owner("1"), Value::Null, 1),
        (owner("1"), owner("1"), deleted, 2),
        (owner("1"), owner("2"), Value::Null, 2),
        (json!([]), json!([]), Value::Null, 2),
    ] {
        let mut world = world(2, &[("a", 2)]);
        let (mut done, mut waiting) = (on("n", member("a-0")), member("a-1"));
        done["status"] = json!({"phase": "Succeeded"});
        done["metadata"]["deletionTimestamp"] = deleted;
        done["metadata"]["ownerReferences"] = old;
        waiting["metadata"]["ownerReferences"] = new;
        world.set(done);
        world.set(waiting);
        assert_eq!(world.groups.all[&key("a")].need(&world.groups.sites), Some(need));
    }
}

#[test]
fn groups_that_always_fail_do_not_starve_one_of_lower_priority() {
    let mut world = world(2, &[("a", 2), ("b", 2), ("c", 2)]);
    ["c-0", "c-1"].iter().for_each(|it| world.set(with(member(it), "priority", -1)));
    let mut holders = Vec::new();
    for _ in 0..70 {
        world.after(1);
        holders.push(world.groups.turn.as_ref().map(|turn| turn.key.name.to_string()));
    }
    holders.dedup();
    assert_eq!(
        Vec::from_iter(holders.into_iter().flatten().take(6)),
        ["a", "a", "b", "a", "b", "c"]
    );
}

#[test]
fn a_short_commit_keeps_the_turn_for_a_retry() {
    let mut world = world(4, &[("a", 2), ("b", 2)]);
    let _parked = [world.park("a-0"), world.park("a-1")];
    assert!(commits(&world.after(0)));
    world.groups.open_commit(&key("a"), "1".into()).expect("it opens");
    world.groups.committed(&["a-0".into()], Some("a refusal".into()), world.now);
    world.set(on("n", member("a-0")));
    assert!(matches!(world.filter("b-0"), Answer::Refuse(_)));
    world.after(1);
    assert_eq!(world.filter("a-1"), Answer::Steer { node: "n".into(), insists: false });
}

#[test]
fn a_failed_attempt_gives_up_its_nominations() {
    let mut world = world(2, &[("a", 2)]);
    let mut nominated = member("a-0");
    nominated["status"] = json!({"nominatedNodeName": "n"});
    world.set(nominated);
    world.delete("a-1");
    assert!(
        world.after(1).iter().any(|it| matches!(it, Order::Denominate(it) if it.name == "a-0"))
    );
}

#[test]
fn a_vetoed_member_is_retried_once_it_may_preempt() {
    let mut world = world(1, &[]);
    world.set(member("a-0"));
    assert_eq!(world.preempt("a-0"), PreemptionScope::Nowhere);
    world.group("a", 1, json!({}));
    let triggers =
        [1, 1].map(|it| world.after(it).iter().any(|it| matches!(it, Order::Trigger { .. })));
    assert_eq!(triggers, [true, false]);
}
