//! The machine's physical cores, and which CPUs a cgroup may use.

use std::collections::BTreeSet;

use colo_core::model::{Cgroup, CpuSet, pod::uid_at};
pub(crate) use colo_core::snapshot::cores::Core;

use crate::kernel::cgroup::ReadCgroup;

/// The cores that hold `cpus`, without any other siblings.
pub(crate) fn read(cpus: &CpuSet) -> Vec<Core> {
    let list = |path: String| std::fs::read_to_string(path).ok()?.parse::<CpuSet>().ok();
    let nodes = list("/sys/devices/system/node/online".into()).unwrap_or_default();
    let nodes = nodes.iter().filter_map(|&node| {
        Some((node, list(format!("/sys/devices/system/node/node{node}/cpulist"))?))
    });
    let nodes: Vec<_> = nodes.collect();
    let core = |cpu: &u32| {
        let siblings = cpu_list(&format!("cpu{cpu}/topology/thread_siblings_list"));
        let sharers = ["cache/index3/shared_cpu_list", "topology/package_cpus_list"].into_iter();
        let mut sharers = sharers.map(|file| cpu_list(&format!("cpu{cpu}/{file}")));
        Core {
            cpus: siblings.intersection(cpus).chain([cpu]).copied().collect(),
            cache: sharers.find_map(|cpus| cpus.first().copied()).unwrap_or(0),
            node: nodes.iter().find(|(_, cpus)| cpus.contains(cpu)).map_or(0, |(node, _)| *node),
        }
    };
    cpus.iter().map(core).collect::<BTreeSet<_>>().into_iter().collect()
}

/// Gives a cgroup's `cpuset.cpus` as its owner set it.
type Owners<'a> = &'a dyn Fn(&Cgroup) -> Option<String>;

/// The CPUs on which something in `cgroup` or below it could run, were it not for Colo.
///
/// What is below counts. A cgroup whose list misses its parent's gets all of the parent's, so a
/// container could otherwise be pushed onto CPUs that were never its own.
pub(crate) fn usable(cgroup: &Cgroup, owners: Owners) -> CpuSet {
    let mut above = cgroup.ancestors().into_iter().rev();
    let granted = above.find_map(|it| effective(&it));
    usable_within(cgroup, granted.unwrap_or_else(|| cpu_list("online")), owners)
}

fn usable_within(cgroup: &Cgroup, granted: CpuSet, owners: Owners) -> CpuSet {
    let own: CpuSet = owners(cgroup).and_then(|own| own.parse().ok()).unwrap_or_default();
    let own = if granted.is_disjoint(&own) {
        granted
    } else {
        granted.intersection(&own).copied().collect()
    };
    if !cgroup.lists("cgroup.subtree_control", "cpuset") || cgroup.has_processes() {
        return own;
    }
    let mut busy: Vec<_> = cgroup.children().into_iter().filter(Cgroup::is_populated).collect();
    // The kubelet's CPU manager gives every container a list, but for the sandbox, which only sleeps.
    let has_list = |child: &Cgroup| owners(child).is_some_and(|list| !list.is_empty());
    if uid_at(&cgroup.dir.to_string_lossy()).is_some() && busy.iter().any(has_list) {
        busy.retain(has_list);
    }
    let below: Vec<_> = busy.iter().map(|it| usable_within(it, own.clone(), owners)).collect();
    if below.is_empty() { own } else { below.iter().collect() }
}

/// `None` without the cpuset controller.
pub(crate) fn effective(cgroup: &Cgroup) -> Option<CpuSet> {
    cgroup.read("cpuset.cpus.effective")?.parse().ok()
}

/// One of the machine's own lists, such as `online`. Empty if it cannot be read.
pub(crate) fn cpu_list(file: &str) -> CpuSet {
    let text = std::fs::read_to_string(format!("/sys/devices/system/cpu/{file}"));
    text.ok().and_then(|text| text.parse().ok()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::kernel::cgroup::ReadCgroup;

    #[test]
    fn a_pod_may_use_only_what_its_running_containers_may() {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("cgroup.controllers", "cpuset"),
            ("cpuset.cpus.effective", "0-15"),
            ("kubepods/pod1/cgroup.subtree_control", "cpuset"),
            ("kubepods/pod1/app/cpuset.cpus", "0-3,20"),
            ("kubepods/pod1/app/cgroup.events", "populated 1"),
            ("kubepods/pod1/ended/cgroup.events", "populated 0"),
            ("kubepods/pod1/sandbox/cgroup.events", "populated 1"),
            ("kubepods/cgroup.controllers", "cpuset"),
        ] {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let pod = Cgroup::at(root.path().join("kubepods/pod1")).unwrap();
        assert_eq!(usable(&pod, &|it| it.read("cpuset.cpus")).to_string(), "0-3");
    }
}
