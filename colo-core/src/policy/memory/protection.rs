//! How much of online's memory the kernel is told to spare, by `memory.low`.
//!
//! All of it, as a rule. But a server's memory fills with cache that is never read again. Sparing
//! that would leave batch none, and would leave kswapd nothing to take, so that online would have to
//! reclaim for itself. So once batch has no more to give, a protected cgroup with inactive cache
//! leaves a slice unprotected. Each slice that is taken is followed by another, until it misses a
//! page.

use std::{collections::BTreeMap, time::Duration};

use super::{MIB, REFAULTS, cache_floor};
use crate::snapshot::memory::{Node, Usage};

/// How long a protected cgroup that has missed its cache gives no more, and how long the node must
/// have room before all is spared again.
const REST: Duration = Duration::from_secs(600);

/// Whether a machine, or a NUMA node, has little free, and batch has no more cache to give there.
pub fn is_full(node: Node, batch_cache: impl FnOnce() -> u64) -> bool {
    let floor = cache_floor(node.total);
    node.free < 2 * floor && batch_cache() < floor
}

struct Slice {
    low: u64,
    refaults: u64,
    rests_until: Duration,
}

#[derive(Default)]
pub struct MemoryProtection {
    slices: BTreeMap<String, Slice>,
    full_until: Duration,
}

impl MemoryProtection {
    /// Whether any has left a slice unprotected, which must then be followed closely.
    pub fn are_giving(&self) -> bool {
        !self.slices.is_empty()
    }

    /// `is_full` is of the machine, or of any NUMA node of it. `usage` reads a protected cgroup.
    pub fn review<'a>(
        &mut self,
        now: Duration,
        (total, is_full): (u64, bool),
        paths: impl Iterator<Item = &'a String>,
        usage: impl Fn(&str) -> Option<Usage>,
    ) {
        let step = total / 100;
        if is_full {
            self.full_until = now + REST;
        }
        let mut earlier = std::mem::take(&mut self.slices);
        for path in paths.filter(|_| now < self.full_until) {
            let slice = earlier.remove(path);
            let Some(usage) = (is_full || slice.is_some()).then(|| usage(path)).flatten() else {
                continue;
            };
            let (low, refaults) = (usage.charged.saturating_sub(step) / MIB * MIB, usage.refaults);
            let may_give = is_full && usage.inactive >= 2 * step;
            let new = may_give.then_some(Slice { low, refaults, rests_until: Duration::ZERO });
            let Some(mut slice) = slice.or(new) else { continue };
            if refaults > std::mem::replace(&mut slice.refaults, refaults) + REFAULTS {
                slice.rests_until = now + REST;
            }
            let is_taken = usage.charged < slice.low + step / 2;
            if low > slice.low + step || (is_taken && may_give && now >= slice.rests_until) {
                slice.low = low;
            }
            self.slices.insert(path.clone(), slice);
        }
    }

    /// `None` is everything.
    pub fn low(&self, path: &str) -> Option<u64> {
        Some(self.slices.get(path)?.low)
    }
}

/// The protection of a cgroup that holds both classes, where the kernel hands whatever online does
/// not claim to batch. It stays a little above `claimed`, and moves only when that has.
pub fn of_mixed(claimed: u64, current: Option<u64>, total: u64) -> u64 {
    let band = (claimed / 16).max(total / 100);
    let fits = |low: &u64| (claimed..=claimed + 2 * band + MIB).contains(low);
    current.filter(fits).unwrap_or((claimed + band).next_multiple_of(MIB))
}
