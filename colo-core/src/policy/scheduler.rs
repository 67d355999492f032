//! What the sched_ext scheduler is told: the machine's domains, and each workload's class.

use std::collections::BTreeMap;

use colo_common::kernel::sched_ext::{Class, MAX_DOMAINS, NICE_0, SLOTS};

use crate::{
    model::{CpuSet, Members},
    snapshot::cores::Core,
};

/// CPUs that share a cache and a set of queues.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Domain {
    /// The threads of each core. Core `n` has the slots `2n` and `2n + 1`.
    pub cores: Vec<Vec<u32>>,
    /// Every domain by its index: this one, then those on its cache, its NUMA node, and the rest.
    pub nearest: Vec<usize>,
}

/// A cache with more cores than a domain holds is split evenly. The kernel shows no topology for the
/// `offline` CPUs, so each is taken for a core in a cache of their own. `None` if there are too many.
pub fn domains(cores: &[Core], offline: &CpuSet) -> Option<Vec<Domain>> {
    let mut caches = BTreeMap::<_, Vec<Vec<u32>>>::new();
    for core in cores {
        let threads = Vec::from_iter(core.cpus.iter().copied());
        caches
            .entry((core.node, core.cache))
            .or_default()
            .extend(threads.chunks(2).map(Into::into));
    }
    caches.entry((u32::MAX, 0)).or_default().extend(offline.iter().map(|cpu| vec![*cpu]));
    let mut parts = Vec::<((u32, u32), _)>::new();
    for (place, cores) in caches.iter().filter(|(_, cores)| !cores.is_empty()) {
        let size = cores.len().div_ceil(cores.len().div_ceil(SLOTS / 2));
        parts.extend(cores.chunks(size).map(|cores| (*place, cores)));
    }
    let domain = |own: usize| {
        let (place, cores) = &parts[own];
        // Starting from its own index, so that domains do not all turn to the same one first.
        let mut nearest: Vec<_> = (own..parts.len()).chain(0..own).collect();
        nearest.sort_by_key(|other| (parts[*other].0.0 != place.0, parts[*other].0 != *place));
        Domain { cores: cores.to_vec(), nearest }
    };
    (parts.len() <= MAX_DOMAINS).then(|| (0..parts.len()).map(domain).collect())
}

/// By cgroup id. Batch workloads share what is left in proportion to their levels.
pub fn classes(members: &Members) -> BTreeMap<u64, Class> {
    let weight = |level: u8| u32::try_from(NICE_0 * u64::from(level)).unwrap_or(u32::MAX);
    let classes = members.iter().map(|member| {
        let batch_weight = member.level.map_or(0, |level| weight(level.get()));
        (
            member.cgroup.id,
            Class { batch_weight, wants_whole_cores: member.options.wants_whole_cores().into() },
        )
    });
    classes.collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn machine(nodes: u32, caches: u32, cores: u32, threads: u32) -> Vec<Core> {
        let all = nodes * caches * cores;
        let core = |core| Core {
            cpus: (0..threads).map(|thread| core + thread * all).collect(),
            cache: core / cores,
            node: core / cores / caches,
        };
        (0..all).map(core).collect()
    }

    #[test]
    fn a_machine_with_too_many_caches_is_refused() {
        let count =
            |caches| domains(&machine(1, caches, 1, 1), &CpuSet::default()).map(|all| all.len());
        assert_eq!([count(64), count(65)], [Some(64), None]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn every_cpu_has_one_slot_and_domains_are_in_order_of_distance(
            (nodes, caches, cores, threads) in (1..3u32, 1..4u32, 1..70u32, 1..4u32),
            offline in 0..40u32,
        ) {
            let (machine, online) = (machine(nodes, caches, cores, threads), nodes * caches * cores * threads);
            let domains = domains(&machine, &(online..online + offline).collect()).unwrap();
            let mut cpus: Vec<_> = domains.iter().flat_map(|domain| domain.cores.concat()).collect();
            cpus.sort();
            prop_assert_eq!(cpus, Vec::from_iter(0..online + offline));
            let place = |domain: &Domain| {
                let core = machine.iter().find(|core| core.cpus.contains(&domain.cores[0][0]));
                core.map(|core| (core.node, core.cache))
            };
            for (index, domain) in domains.iter().enumerate() {
                prop_assert!(domain.cores.len() <= SLOTS / 2 && domain.cores.iter().all(|core| core.len() <= 2));
                prop_assert_eq!((domain.nearest[0], domain.nearest.len()), (index, domains.len()));
                let (own, others) = (place(domain), domain.nearest.iter().map(|other| place(&domains[*other])));
                let distances = others.map(|other| (other.map(|(node, _)| node) != own.map(|(node, _)| node), other != own));
                prop_assert!(distances.is_sorted());
            }
        }
    }
}
