//! How much memory the node has left, and what each cgroup holds.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use colo_core::model::{Cgroup, CpuSet, Members};
pub(crate) use colo_core::snapshot::memory::{Node, Usage};

use super::pressure::{Pressure, Resource};
use crate::kernel::{
    cgroup::{ReadCgroup, above},
    file::{self, counter},
};

const CONTROLLER: &str = "memory";
const COMMITTED: [&str; 4] = ["AnonPages:", "Shmem:", "SUnreclaim:", "PageTables:"];
const ARC: &str = "/proc/spl/kstat/zfs/arcstats";
/// How many of a workload's processes are asked for their size.
const MAX_PROCESSES: usize = 512;

/// The agent's anonymous memory, in bytes.
pub(crate) fn agents_own() -> Option<u64> {
    let pages = file::read("/proc/self/statm")?;
    let mut pages = pages.split(' ').skip(1).map(|it| it.parse::<u64>().ok());
    Some(pages.next()??.saturating_sub(pages.next()??) * procfs::page_size())
}

/// Free pages that wait on each CPU's own lists, in bytes. `/proc/meminfo` leaves them out, and since
/// Linux 6.7 a reclaim can put an eighth of memory there. This is slow on a large machine.
pub(crate) fn uncounted() -> u64 {
    let zones = file::read("/proc/zoneinfo").unwrap_or_default();
    pages_on_cpus(&zones).saturating_mul(procfs::page_size())
}

/// How many pages of cache the whole node has needed again after they were taken.
pub(crate) fn refaults() -> u64 {
    let stats = file::read("/proc/vmstat").unwrap_or_default();
    counter(&stats, "workingset_refault_file").unwrap_or(0)
}

/// By number: the size and the free memory of each NUMA node. Empty on a machine that has one.
pub(crate) fn numa_nodes() -> BTreeMap<u32, Node> {
    const DIR: &str = "/sys/devices/system/node";
    let list = file::read(format!("{DIR}/has_memory")).unwrap_or_default();
    let numbers: CpuSet = list.trim().parse().unwrap_or_default();
    let node = |number: &u32| {
        let text = file::read(format!("{DIR}/node{number}/meminfo"))?;
        let of = |key| kilobytes(&text, &format!("Node {number} {key}:"));
        Some((*number, Node { total: of("MemTotal")?, free: of("MemFree")?, ..Node::default() }))
    };
    numbers.iter().filter(|_| numbers.len() > 1).filter_map(node).collect()
}

/// A cgroup's page cache on one NUMA node, in bytes.
pub(crate) fn cache_on(cgroup: &Cgroup, node: u32) -> u64 {
    let (stat, name) = (cgroup.read("memory.numa_stat").unwrap_or_default(), format!("N{node}="));
    let lists = ["active_file ", "inactive_file "].map(|key| {
        let mut nodes = file::lines_after(&stat, key).next()?.split(' ');
        nodes.find_map(|it| it.strip_prefix(&name)?.parse::<u64>().ok())
    });
    lists.into_iter().flatten().sum()
}

fn pages_on_cpus(zones: &str) -> u64 {
    let counts = zones.lines().filter_map(|line| line.trim_start().strip_prefix("count:"));
    counts.filter_map(|count| count.trim().parse().ok()).fold(0, u64::saturating_add)
}

/// One line of a file such as `/proc/meminfo`, in bytes.
fn kilobytes(text: &str, key: &str) -> Option<u64> {
    let value = file::lines_after(text, key).next()?;
    value.trim().strip_suffix(" kB")?.parse::<u64>().ok()?.checked_mul(1024)
}

pub(crate) fn charged(cgroup: &impl ReadCgroup) -> Option<u64> {
    cgroup.read("memory.current")?.parse().ok()
}

pub(crate) fn stalled(cgroup: &impl ReadCgroup) -> Option<Duration> {
    Some(Pressure::read(cgroup, Resource::Memory)?.some)
}

/// How often a cgroup, or one below it, has run into a limit of its own.
pub(crate) fn limits_met(cgroup: &impl ReadCgroup) -> u64 {
    let events = cgroup.read("memory.events").unwrap_or_default();
    ["high", "max"].into_iter().filter_map(|key| counter(&events, key)).fold(0, u64::saturating_add)
}

/// The anonymous and shared memory of a cgroup's processes. What a process took before it came into
/// the cgroup, or before the controller did, is charged elsewhere and shows only here.
pub(crate) fn resident(cgroup: &Cgroup) -> u64 {
    cgroup.processes().into_iter().take(MAX_PROCESSES).filter_map(of_process).sum()
}

/// One process's part in [`resident`].
pub(super) fn of_process(pid: i32) -> Option<u64> {
    let status = file::read(format!("/proc/{pid}/status"))?;
    Some(kilobytes(&status, "RssAnon:")? + kilobytes(&status, "RssShmem:")?)
}

/// `root` is that of cgroup v2.
pub(crate) fn has_controller(root: &Cgroup) -> bool {
    root.lists("cgroup.controllers", CONTROLLER)
}

/// The hierarchy, cut where online work parts from batch.
#[derive(Debug, Default)]
pub(crate) struct Layout {
    /// The root, and every cgroup above batch that is not itself batch.
    pub mixed: BTreeSet<Cgroup>,
    /// By path: the largest cgroups that have nothing to do with batch.
    pub protected: BTreeMap<String, Cgroup>,
}

impl Layout {
    pub(crate) fn read(root: &Cgroup, members: &Members) -> Self {
        let batch: BTreeSet<_> = members.outermost_batch().map(|it| &it.cgroup).collect();
        let mut mixed = above(batch.iter().copied());
        mixed.insert(root.clone());
        let children = mixed.iter().flat_map(Cgroup::children);
        let protected = children.filter(|it| !mixed.contains(it) && !batch.contains(it));
        // The journal could not name any other.
        let protected = protected.filter(|it| it.dir.to_str().is_some());
        Self { protected: protected.map(|it| (it.path_from(root), it)).collect(), mixed }
    }
}

pub(crate) fn node() -> Option<Node> {
    let mut node = parse_meminfo(&file::read("/proc/meminfo")?)?;
    node.agent = agents_own().unwrap_or(0);
    Some(file::read(ARC).map_or(node, |stats| with_arc(node, &stats)))
}

/// ZFS gives its cache up on demand, down to a minimum, but the kernel does not count it.
fn with_arc(node: Node, stats: &str) -> Node {
    let of = |key| {
        let value = file::lines_after(stats, key).next()?.split_whitespace().nth(1)?;
        value.parse::<u64>().ok()
    };
    let spare = of("size ").zip(of("c_min ")).map_or(0, |(size, min)| size.saturating_sub(min));
    Node { available: node.available.saturating_add(spare).min(node.total), ..node }
}

pub(crate) fn parse_meminfo(text: &str) -> Option<Node> {
    let huge = kilobytes(text, "Hugetlb:").unwrap_or(0);
    Some(Node {
        total: kilobytes(text, "MemTotal:")?.checked_sub(huge).filter(|total| *total > 0)?,
        active_cache: kilobytes(text, "Active(file):").unwrap_or(0),
        free: kilobytes(text, "MemFree:")?,
        available: kilobytes(text, "MemAvailable:")?,
        committed: COMMITTED
            .into_iter()
            .filter_map(|key| kilobytes(text, key))
            .fold(0, u64::saturating_add),
        agent: 0,
        swap_free: kilobytes(text, "SwapFree:").unwrap_or(0),
    })
}

/// `None` if the cgroup is gone, or lacks the controller.
pub(crate) fn usage(cgroup: &impl ReadCgroup) -> Option<Usage> {
    let (charged, stat) = (charged(cgroup)?, cgroup.read("memory.stat")?);
    let of = |key| counter(&stat, key).unwrap_or(0);
    let may_swap = cgroup.read("memory.swap.max").is_none_or(|most| most != "0");
    Some(Usage {
        charged,
        cache: of("active_file").saturating_add(of("inactive_file")),
        inactive: of("inactive_file"),
        swappable: if may_swap { of("active_anon").saturating_add(of("inactive_anon")) } else { 0 },
        swapped: cgroup.read("memory.swap.current").and_then(|it| it.parse().ok()).unwrap_or(0),
        shared: of("shmem"),
        refaults: of("workingset_refault_file"),
        swap_ins: of("workingset_refault_anon"),
        stalled: stalled(cgroup).unwrap_or_default(),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn what_is_beyond_the_pods_limit_cannot_be_had() {
        let node = Node { total: 160, free: 30, available: 50, ..Node::default() };
        let usage = Usage { charged: 123, cache: 10, inactive: 4, ..Usage::default() };
        assert_eq!(
            node.within(130, &usage),
            Node { free: 7, available: 17, active_cache: 6, ..node }
        );
        assert_eq!(node.within(200, &usage), node);
    }

    #[test]
    fn a_file_that_lacks_a_figure_is_no_reading() {
        let whole = "MemTotal: 9 kB\nMemFree: 1 kB\nMemAvailable: 2 kB";
        assert_eq!(parse_meminfo(whole).map(|node| node.swap_free), Some(0));
        assert_eq!(parse_meminfo(&format!("{whole}\nHugetlb: 4 kB")).unwrap().total, 5 * 1024);
        for (old, new) in [("MemAvailable", "Other"), ("9", "0"), ("1 kB", "1 MB"), ("2", "-2")] {
            assert_eq!(parse_meminfo(&whole.replace(old, new)), None, "{new}");
        }
    }

    #[test]
    fn the_arc_is_available_down_to_its_minimum() {
        let node = Node { total: 1000, available: 50, ..Node::default() };
        let stats = "name  type data\nc_min   4    30\nl2_size 4    99\nsize    4    630\n";
        assert_eq!(with_arc(node, stats), Node { available: 650, ..node });
        assert_eq!(with_arc(node, ""), node);
    }

    #[test]
    fn every_cpus_list_counts_in_every_zone() {
        let zone = "  pages free 99\n  pagesets\n    cpu: 0\n      count: 5\n      high:  70\n    cpu: 1\n      count:    20\n";
        assert_eq!(pages_on_cpus(&zone.repeat(2)), 50);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn figures_are_found_among_others(sizes in prop::array::uniform4(1..1_u64 << 40), other in "[A-L]{1,9}") {
            let [total, free, available, swap_free] = sizes;
            let text = format!(
                "MemTotal: {total:>9} kB\n{other}: 1 kB\nMemFree: {free:>9} kB\n\
                 MemAvailable: {available} kB\nHugePages_Total: 0\nSwapFree: {swap_free} kB\n"
            );
            let [total, free, available, swap_free] = sizes.map(|size| size * 1024);
            prop_assert_eq!(parse_meminfo(&text), Some(Node { total, free, available, swap_free, ..Node::default() }));
        }
    }
}
