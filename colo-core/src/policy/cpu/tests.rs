use super::*;
use crate::{
    model::{Source, State, Workload},
    snapshot::cpu::Node,
};

/// A host with these batch workloads, on which every cgroup exists.
fn host(batch: &[(&str, u8)]) -> (Inventory, Snapshot) {
    let workloads = batch.iter().map(|(path, level)| Workload {
        options: <_>::default(),
        name: None,
        pod: None,
        path: (*path).into(),
        id: Some(1),
        level: Level::new(*level),
        source: Source::Override,
    });
    let paths = batch.iter().flat_map(|(path, _)| cgroup::ancestors(path).chain([*path, ""]));
    let nodes = paths.map(|path| {
        let cgroup = Cgroup { dir: format!("/cg/{path}").into(), id: 1 };
        (path.into(), Node { cgroup, rank: None, has_processes: false, busy_siblings: vec![] })
    });
    (
        Inventory { workloads: workloads.collect(), ..Inventory::default() },
        Snapshot {
            controller: Controller::V2,
            nodes: nodes.collect(),
            work_in_root: false,
            flat: BTreeSet::new(),
            systemd: None,
            units: BTreeMap::new(),
            kicks: true,
        },
    )
}

fn node<'a>(snapshot: &'a mut Snapshot, path: &str) -> &'a mut Node {
    snapshot.nodes.get_mut(path).unwrap()
}

#[test]
fn the_outermost_is_idle_and_those_inside_share_by_level() {
    let (inventory, mut snapshot) = host(&[("b", 3), ("b/high", 5), ("b/low", 1)]);
    let ranks =
        |plan: Plan| plan.ranks.into_values().map(|ranking| ranking.rank).collect::<Vec<_>>();
    let v2 = plan(&inventory, &snapshot);
    assert_eq!(v2.delegate.len(), 2);
    assert_eq!(ranks(v2), [Rank::Idle, Rank::Weight(166), Rank::Weight(33)]);

    snapshot.controller = Controller::V1;
    let v1 = plan(&inventory, &snapshot);
    assert!(v1.delegate.is_empty());
    assert_eq!(ranks(v1), [Rank::Idle, Rank::Weight(1706), Rank::Weight(341)]);
}

#[test]
fn a_parent_that_competes_with_online_work_degrades_it() {
    let (inventory, mut snapshot) = host(&[("other", 3), ("p/job", 3), ("p/job/part", 1)]);
    node(&mut snapshot, "p").busy_siblings = vec!["init.scope".into(), "other".into()];
    assert_eq!(plan(&inventory, &snapshot).health["p/job"], Health::ENFORCED);

    node(&mut snapshot, "p").busy_siblings.push("web".into());
    let health = plan(&inventory, &snapshot).health;
    assert_eq!(health["p/job"].state, State::Degraded);
    assert!(health["p/job"].reason.as_ref().unwrap().contains("web"));
    assert_eq!(health["p/job/part"], health["p/job"]);

    node(&mut snapshot, "p").rank = Some(Rank::Idle);
    assert_eq!(plan(&inventory, &snapshot).health["p/job"], Health::ENFORCED);
}

#[test]
fn the_controller_is_never_enabled_under_a_cgroup_with_processes() {
    let (inventory, mut snapshot) = host(&[("p/job", 3)]);
    node(&mut snapshot, "p").has_processes = true;
    let plan = plan(&inventory, &snapshot);
    assert!(plan.delegate.is_empty() && plan.ranks.is_empty());
    assert_eq!(plan.health["p/job"].state, State::Unsupported);
}

#[test]
fn work_in_the_root_cgroup_is_a_rival_of_every_parent() {
    let (inventory, snapshot) = host(&[("p/job", 3), ("top", 3)]);
    let health = plan(&inventory, &Snapshot { work_in_root: true, ..snapshot }).health;
    assert_eq!((health["p/job"].state, health["top"].state), (State::Degraded, State::Enforced));
}

#[test]
fn the_kubelets_own_groups_are_never_made_idle() {
    for path in ["kubepods", "kubepods/besteffort", "kubepods.slice/kubepods-burstable.slice"] {
        let (inventory, snapshot) = host(&[(path, 3)]);
        assert!(plan(&inventory, &snapshot).ranks.is_empty(), "{path}");
    }
    let (inventory, snapshot) = host(&[("kubepods/besteffort/pod1", 3)]);
    assert_eq!(plan(&inventory, &snapshot).ranks.len(), 1);
}

#[test]
fn a_unit_is_ranked_through_systemd_and_is_idle_only_if_systemd_knows_how() {
    let (inventory, mut snapshot) = host(&[(BATCH_SLICE, 3)]);
    let unified = snapshot.nodes[BATCH_SLICE].cgroup.clone();
    snapshot.units.insert(BATCH_SLICE.into(), (BATCH_SLICE.into(), unified));
    for (version, controller, weight, rank, state) in [
        (251, Controller::V1, Rank::Weight(1), Rank::Weight(10), State::Degraded),
        (251, Controller::V2, Rank::Weight(1), Rank::Weight(1), State::Degraded),
        (252, Controller::V1, Rank::Idle, Rank::Weight(2), State::Degraded),
        (252, Controller::V2, Rank::Idle, Rank::Idle, State::Enforced),
    ] {
        (snapshot.systemd, snapshot.controller) = (Some(version), controller);
        let plan = plan(&inventory, &snapshot);
        assert!(plan.ranks.is_empty() && plan.delegate.is_empty());
        let unit = &plan.units[BATCH_SLICE];
        assert_eq!((unit.weight, unit.rank, plan.health[BATCH_SLICE].state), (weight, rank, state));
        assert_eq!(lifted(&snapshot).units[BATCH_SLICE].weight, Rank::Weight(100));
    }

    snapshot.systemd = None;
    let unreachable = plan(&inventory, &snapshot);
    assert_eq!(unreachable.ranks[BATCH_SLICE].rank, Rank::Weight(1));
    assert!(unreachable.health[BATCH_SLICE].fix.as_ref().unwrap().contains("dbus"));
}

#[test]
fn a_container_whose_runtime_sets_a_weight_is_not_made_idle() {
    let path = format!("docker/{}", "a".repeat(64));
    let (inventory, mut snapshot) = host(&[(&path, 3)]);
    for (current, want) in [(100, Rank::Idle), (20, Rank::Weight(1)), (1, Rank::Weight(1))] {
        node(&mut snapshot, &path).rank = Some(Rank::Weight(current));
        assert_eq!(plan(&inventory, &snapshot).ranks[&path].rank, want);
    }
}

#[test]
fn threads_are_idled_only_where_the_cgroups_rank_does_not_hold() {
    let (inventory, mut snapshot) = host(&[("top", 3), ("p/job", 3), ("p/job/part", 1)]);
    assert!(plan(&inventory, &snapshot).threads.is_empty());

    node(&mut snapshot, "p").busy_siblings = vec!["web".into()];
    node(&mut snapshot, "p").rank = Some(Rank::Weight(1));
    let pod = plan(&inventory, &snapshot);
    assert_eq!(pod.threads.keys().collect::<Vec<_>>(), ["p/job"]);
    assert_eq!(pod.health["p/job"].state, State::Enforced);

    snapshot.kicks = false;
    let unkicked = &plan(&inventory, &snapshot).health["p/job"];
    assert_eq!(unkicked.state, State::Degraded);
    assert!(unkicked.to_string().contains("no preemption kicks"), "{unkicked}");
}

#[test]
fn a_containers_files_are_written_without_systemd() {
    let path = format!("system.slice/docker-{}.scope", "a".repeat(64));
    let (inventory, mut snapshot) = host(&[(&path, 3)]);
    let cgroup = node(&mut snapshot, &path).cgroup.clone();
    (snapshot.systemd, snapshot.units) =
        (Some(257), [(path.clone(), (String::new(), cgroup))].into());
    let plan = plan(&inventory, &snapshot);
    assert!(plan.units.is_empty() && plan.ranks[&path].rank == Rank::Idle);
}
