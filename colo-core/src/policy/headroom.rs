//! How many cores batch leaves free for online work, and which.
//!
//! A CPU that finishes online work picks batch, where an idle one would have pulled a task that is
//! queued elsewhere. So some cores are kept idle before there is any harm. The kernel looks for a
//! free CPU only among those that share a cache, so each cache is sized by itself.
//!
//! With `burst` CPUs in use on average, the number in use at one instant scatters by about its
//! square root. The headroom is `burst + √burst / 2` CPUs, in whole cores.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use colo_common::units::Share;

use super::whole;
use crate::{model::CpuSet, snapshot::cores::Core};

/// On a smaller machine, confining batch leaves online no second CPU to wake on.
const MIN_CPUS: usize = 3;
/// A burst is the third highest use of the last hundred ticks, so that two odd ones do not count.
const TICKS: usize = 100;
const RANK: usize = 3;
/// Headroom grows at once, and shrinks only after it has been too large for this long.
const SHRINK_AFTER: Duration = Duration::from_secs(20);
/// The weight of the last tick in a CPU's recent use.
const SMOOTHING: f64 = 0.1;
/// In twentieths of a CPU: online's use of a shared core at which it replaces an unused free one.
const WORTH_A_SWAP: u64 = 5;

#[derive(Debug, Default)]
pub struct Headroom {
    /// By [`Core::cache`].
    caches: BTreeMap<u32, Cache>,
    /// By CPU: the share of it that online has lately used.
    recent: BTreeMap<u32, f64>,
}

#[derive(Debug, Default)]
struct Cache {
    /// Online's use in each of the last ticks, in CPUs.
    used: VecDeque<f64>,
    /// The cores that are kept free, in the order in which they were taken.
    free: Vec<CpuSet>,
    /// When online last needed all of them.
    needed_at: Duration,
    /// The burst that they were sized for.
    burst: f64,
}

impl Cache {
    fn burst(&self) -> f64 {
        let mut used: Vec<_> = self.used.iter().copied().collect();
        used.sort_by(|a, b| b.total_cmp(a));
        used.get(RANK - 1).copied().unwrap_or(0.0)
    }
}

impl Headroom {
    /// `online` has the share of each CPU that online used in the last tick. `scale` is the
    /// config's `headroom`.
    pub fn observe(&mut self, online: &[f64], cores: &[Core], scale: Share, now: Duration) {
        if cores.iter().map(|core| core.cpus.len()).sum::<usize>() < MIN_CPUS {
            return *self = Self::default();
        }
        let mut by_cache = BTreeMap::<u32, Vec<&Core>>::new();
        cores.iter().for_each(|core| by_cache.entry(core.cache).or_default().push(core));
        self.caches.retain(|id, _| by_cache.contains_key(id));
        // Batch keeps a core on each NUMA node, since its memory may be there.
        let mut spare = BTreeMap::<u32, usize>::new();
        for core in cores {
            spare.entry(core.node).and_modify(|count| *count += 1).or_insert(0);
        }

        for (id, mut cores) in by_cache {
            let cache = self.caches.entry(id).or_default();
            let mut used = 0.0;
            for &cpu in cores.iter().flat_map(|core| core.cpus.iter()) {
                let share = online.get(cpu as usize).copied().unwrap_or(0.0);
                let recent = self.recent.entry(cpu).or_default();
                *recent += (share - *recent) * SMOOTHING;
                used += share;
            }
            cache.used.push_front(used);
            cache.used.truncate(TICKS);
            cache.free.retain(|free| cores.iter().any(|core| core.cpus == *free));

            let burst = cache.burst();
            let cpus = whole(((burst + burst.sqrt() / 2.0) * scale.fraction()).round());
            let wanted = usize::try_from(cpus).unwrap_or(usize::MAX).div_ceil(cores[0].cpus.len());
            if wanted >= cache.free.len() || now >= cache.needed_at + SHRINK_AFTER {
                (cache.needed_at, cache.burst) = (now, burst);
                cache.free.truncate(wanted);
            }

            // Those that are free stay so, unless online has moved away. Then come those on which online runs most.
            let use_of =
                |core: &Core| whole(core.cpus.iter().map(|it| self.recent[it]).sum::<f64>() * 20.0);
            let size = wanted.max(cache.free.len());
            let place_of = |core: &Core| cache.free.iter().position(|free| *free == core.cpus);
            let has_moved =
                cores.iter().any(|it| use_of(it) >= WORTH_A_SWAP && place_of(it).is_none());
            cores.sort_by_cached_key(|core| {
                let place = place_of(core).filter(|_| !has_moved || use_of(core) > 0);
                (place.unwrap_or(usize::MAX), Reverse(use_of(core)))
            });
            let is_spare = |core: &&Core| {
                let count = spare.entry(core.node).or_default();
                count.checked_sub(1).map(|fewer| *count = fewer).is_some()
            };
            let free = cores.into_iter().filter(is_spare).take(size);
            cache.free = free.map(|core| core.cpus.clone()).collect();
        }
    }

    /// Each core that is kept free.
    pub fn cores(&self) -> Vec<CpuSet> {
        self.caches.values().flat_map(|cache| cache.free.iter().cloned()).collect()
    }

    pub fn evidence(&self) -> String {
        let burst: f64 = self.caches.values().map(|cache| cache.burst).sum();
        let free: CpuSet = self.cores().iter().collect();
        format!(
            "CPUs {free} are kept free for online work, which has used {burst:.1} CPUs in bursts"
        )
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const TICK: Duration = Duration::from_millis(100);

    struct Host {
        cores: Vec<Core>,
        headroom: Headroom,
        scale: Share,
        now: Duration,
    }

    impl Host {
        /// With SMT, CPU `n` and CPU `n + count` are siblings.
        fn new(count: u32, threads: u32, per_cache: u32, per_node: u32) -> Self {
            let core = |n| Core {
                cpus: (0..threads).map(|thread| n + thread * count).collect(),
                node: n / per_node,
                cache: n / per_cache,
            };
            let cores = (0..count).map(core).collect();
            Self { cores, headroom: Headroom::default(), scale: Share::WHOLE, now: Duration::ZERO }
        }

        fn free_after(&mut self, ticks: u32, online: &[f64]) -> CpuSet {
            for _ in 0..ticks {
                self.now += TICK;
                self.headroom.observe(online, &self.cores, self.scale, self.now);
            }
            self.headroom.cores().iter().collect()
        }
    }

    #[test]
    fn it_follows_the_load_and_is_none_for_an_idle_service_or_a_tiny_machine() {
        let count = |cpus: u32, share| {
            Host::new(cpus, 1, cpus, cpus).free_after(10, &vec![share; cpus as usize]).len()
        };
        assert_eq!([count(4, 0.38), count(8, 0.36), count(64, 0.32)], [2, 4, 23]);
        assert_eq!([count(4, 0.02), count(2, 0.4), count(16, 1.0)], [0, 0, 15]);
    }

    #[test]
    fn it_grows_for_a_burst_but_not_for_a_blip_and_shrinks_late() {
        let mut host = Host::new(8, 1, 8, 8);
        assert_eq!(host.free_after(2, &[0.4; 8]).len(), 0);
        assert_eq!(host.free_after(1, &[0.4; 8]).len(), 4);
        assert_eq!(host.free_after(250, &[0.0; 8]).len(), 4);
        assert_eq!(host.free_after(50, &[0.0; 8]).len(), 0);
    }

    #[test]
    fn it_takes_the_whole_cores_that_online_uses_within_its_cache() {
        let mut online = [0.0; 16];
        (online[6], online[15]) = (1.0, 1.0);
        assert_eq!(Host::new(8, 2, 4, 8).free_after(10, &online).to_string(), "6-7,14-15");
    }

    #[test]
    fn it_follows_a_service_that_is_pinned_elsewhere() {
        let mut host = Host::new(8, 1, 8, 8);
        let on = |cpu| std::array::from_fn::<_, 8, _>(|it| if it == cpu { 0.9 } else { 0.0 });
        assert_eq!(host.free_after(50, &on(2)).to_string(), "2");
        assert_eq!(host.free_after(50, &on(5)).to_string(), "5");
    }

    #[test]
    fn a_scale_of_zero_frees_nothing() {
        let mut host = Host { scale: Share::ZERO, ..Host::new(8, 1, 8, 8) };
        assert!(host.free_after(10, &[1.0; 8]).is_empty());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn cores_are_whole_and_batch_keeps_one_on_each_numa_node(
            loads in prop::collection::vec(prop::collection::vec(0.0..=1.0, 16), 1..8),
            per_cache in 1..9u32,
        ) {
            let mut host = Host::new(8, 2, per_cache, 4);
            for online in loads {
                let free = host.free_after(4, &online);
                let left: Vec<_> = host.cores.iter().filter(|it| !it.cpus.is_subset(&free)).collect();
                prop_assert!(left.iter().all(|core| core.cpus.is_disjoint(&free)));
                prop_assert!([0, 1].iter().all(|node| left.iter().any(|it| it.node == *node)));
            }
        }
    }
}
