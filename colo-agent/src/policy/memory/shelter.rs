//! How much of online's memory the kernel is told to spare, by `memory.low`.
//!
//! All of it, as a rule. But a server's memory fills with cache that is never read again, and
//! sparing that would leave batch none. So while batch starves, a shelter gives up its inactive
//! cache a step at a time, and takes it all back as soon as it misses a page.

use std::{collections::BTreeMap, time::Duration};

use super::{MIB, cache_floor};
use crate::sense::memory::{Node, Usage};

/// How long a shelter that has missed its cache is not asked again, and how long batch must be fed
/// before all is spared again.
const REST: Duration = Duration::from_secs(600);
/// Fewer refaults between two passes than this are noise.
const REFAULTS: u64 = 64;

/// What a shelter has given up.
#[derive(Clone, Copy)]
struct Yield {
    /// `None` while it rests.
    low: Option<u64>,
    refaults: u64,
    until: Duration,
}

#[derive(Default)]
pub(crate) struct Shelters {
    yields: BTreeMap<String, Yield>,
    batch_refaults: Option<u64>,
}

impl Shelters {
    /// `batch` is the sum of all batch. `usage` reads a shelter.
    pub(crate) fn review<'a>(
        &mut self,
        now: Duration,
        (node, batch): (Node, Usage),
        paths: impl Iterator<Item = &'a String>,
        usage: impl Fn(&str) -> Option<Usage>,
    ) {
        let earlier = self.batch_refaults.replace(batch.refaults);
        let is_starved = batch.cache < cache_floor(node.total)
            && node.free < 2 * cache_floor(node.total)
            && earlier.is_some_and(|earlier| batch.refaults > earlier + REFAULTS);
        let step = node.total / 100;
        self.yields.retain(|path, given| {
            let (Some(low), Some(usage)) = (given.low, given.low.and_then(|_| usage(path))) else {
                return given.low.is_none() && now < given.until;
            };
            let working_set = usage.charged.saturating_sub(usage.inactive);
            if usage.refaults > given.refaults + REFAULTS {
                (given.low, given.until) = (None, now + REST);
            } else if working_set > low {
                given.low = Some((working_set + step).next_multiple_of(MIB));
            }
            given.refaults = usage.refaults;
            now < given.until
        });
        if !is_starved {
            return;
        }
        let willing = paths.filter(|path| self.yields.get(*path).is_none_or(|it| it.low.is_some()));
        let willing = willing.filter_map(|path| Some((path, usage(path)?)));
        let coldest = willing.max_by_key(|(_, usage)| usage.inactive);
        if let Some((path, usage)) = coldest.filter(|(_, usage)| usage.inactive >= 2 * step) {
            let low = Some(usage.charged.saturating_sub(step).next_multiple_of(MIB));
            self.yields
                .insert(path.clone(), Yield { low, refaults: usage.refaults, until: now + REST });
        }
    }

    /// `None` is everything.
    pub(crate) fn low(&self, path: &str) -> Option<u64> {
        self.yields.get(path)?.low
    }
}

/// The protection of a cgroup that holds both classes, where the kernel hands whatever online does
/// not claim to batch. It stays a little above `claimed`, and moves only when that has.
pub(crate) fn of_mixed(claimed: u64, current: Option<u64>, total: u64) -> u64 {
    let band = (claimed / 16).max(total / 100);
    let fits = |low: &u64| (claimed..=claimed + 2 * band + MIB).contains(low);
    current.filter(fits).unwrap_or((claimed + band).next_multiple_of(MIB))
}
