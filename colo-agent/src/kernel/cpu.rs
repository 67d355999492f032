//! Where each batch workload stands in the cpu hierarchy.

use std::collections::{BTreeMap, BTreeSet};

use colo_core::model::{Cgroup, Inventory, cgroup};
pub(crate) use colo_core::snapshot::cpu::{Controller, Node, Snapshot};

use crate::kernel::{
    cgroup::{Hierarchies, ReadCgroup},
    file,
};

pub(crate) fn read(
    hierarchies: &Hierarchies,
    inventory: &Inventory,
    systemd: Option<u32>,
) -> Snapshot {
    let mut nodes = BTreeMap::new();
    let node = |path: &str| {
        let cgroup = Cgroup::at(hierarchies.cpu()?.join(path))?;
        Some(Node { rank: cgroup.rank(), cgroup, has_processes: false, busy_siblings: Vec::new() })
    };
    let mut above = BTreeSet::from([""]);
    for (workload, _) in inventory.batch() {
        nodes.extend(node(&workload.path).map(|node| (workload.path.clone(), node)));
        above.extend(cgroup::ancestors(&workload.path));
    }
    let controller = find_controller(hierarchies);
    let flat = hierarchies.root().filter(|_| controller == Controller::V2);
    let flat = flat.map(|root| flat_among(&above, &root, inventory)).unwrap_or_default();
    let mut busy_children = BTreeMap::new();
    for path in above {
        let Some(mut node) = node(path) else { continue };
        if !path.is_empty() {
            node.has_processes = node.cgroup.has_processes();
            let parent = cgroup::parent(path);
            let busy = busy_children.entry(parent).or_insert_with(|| {
                nodes.get(parent).map(|parent| busy_children_of(&parent.cgroup)).unwrap_or_default()
            });
            node.busy_siblings =
                busy.iter().filter(|name| *name != cgroup::name(path)).cloned().collect();
        }
        nodes.insert(path.to_owned(), node);
    }
    // systemd leaves only kernel threads in the root, and there can be thousands to look at.
    let work_in_root =
        busy_children.get("").is_some_and(|top| !top.iter().any(|name| name == "init.scope"))
            && nodes.get("").is_some_and(|root| has_user_processes(&root.cgroup));
    // A pod's slice is ranked through its files: the agent's container may have no way to systemd.
    let units = inventory.batch().filter(|(it, _)| it.pod.is_none()).filter_map(|(workload, _)| {
        let root = hierarchies.unified.as_ref()?;
        let unit = crate::kernel::systemd::unit_of(root, &workload.path)?.to_owned();
        Some((
            workload.path.clone(),
            (unit, Cgroup { dir: root.join(&workload.path), id: workload.id? }),
        ))
    });
    Snapshot {
        controller,
        flat,
        nodes,
        work_in_root,
        systemd,
        units: units.collect(),
        kicks: false,
    }
}

fn flat_among(paths: &BTreeSet<&str>, root: &Cgroup, inventory: &Inventory) -> BTreeSet<String> {
    let is_off = |cgroup: &Cgroup| !cgroup.lists("cgroup.subtree_control", "cpu");
    // With no controller at all, autogroups make each session share as a cgroup would.
    let autogroups = || file::read("/proc/sys/kernel/sched_autogroup_enabled");
    if is_off(root) && autogroups().is_some_and(|it| it.trim() == "1") {
        return BTreeSet::new();
    }
    let is_online = |child: &Cgroup| {
        let path = child.path_from(root);
        path != "init.scope"
            && !inventory.batch().any(|(it, _)| cgroup::is_within(&path, &it.path))
            && child.is_populated()
    };
    let is_flat = |cgroup: Cgroup| {
        is_off(&cgroup) && cgroup.children().into_iter().filter(is_online).nth(1).is_some()
    };
    let flat = paths.iter().filter(|path| Cgroup::at(root.dir.join(path)).is_some_and(is_flat));
    flat.map(|path| (*path).into()).collect()
}

fn has_user_processes(root: &Cgroup) -> bool {
    let pids = root.read("cgroup.procs").unwrap_or_default();
    let mut others =
        pids.lines().rev().filter(|pid| *pid != "1" && pid.parse() != Ok(std::process::id()));
    others.any(|pid| std::fs::read_link(format!("/proc/{pid}/exe")).is_ok())
}

fn busy_children_of(parent: &Cgroup) -> Vec<String> {
    let busy = parent.children().into_iter().filter(Cgroup::is_populated);
    let mut names: Vec<String> =
        busy.filter_map(|child| Some(child.dir.file_name()?.to_string_lossy().into())).collect();
    names.sort();
    names
}

pub(crate) fn find_controller(hierarchies: &Hierarchies) -> Controller {
    let root = hierarchies.root();
    if hierarchies.cpu_v1.is_some() {
        Controller::V1
    } else if root.is_some_and(|root| root.lists("cgroup.controllers", "cpu")) {
        Controller::V2
    } else {
        Controller::Missing
    }
}
