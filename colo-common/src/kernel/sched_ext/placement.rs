//! Which CPU of a domain a waking task takes.

const EVEN: u64 = 0x5555_5555_5555_5555;

/// The other thread of each of these slots' cores.
#[inline(always)]
pub const fn siblings(slots: u64) -> u64 {
    (slots & EVEN) << 1 | (slots >> 1) & EVEN
}

/// A domain's masks of slots, as read at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Free {
    pub online: u64,
    pub idle: u64,
    /// Those that run batch.
    pub batch: u64,
    /// Those that run a workload with whole cores.
    pub whole: u64,
}

impl Free {
    /// The one slot to try next among `untried`, or 0.
    ///
    /// An idle core is best, then an idle CPU, and then, for online work, a CPU that runs batch.
    /// Among equals the task's `last` slot is best, and then the next one after it, so that tasks
    /// which wake at once do not all go for the same.
    #[inline(always)]
    pub const fn best(self, untried: u64, last: u64, is_batch: bool) -> u64 {
        let usable = untried & self.online & if is_batch { !siblings(self.whole) } else { !0 };
        let idle = self.idle & usable;
        let idle_cores = idle & siblings(self.idle | !self.online);
        let tier = match (idle_cores, idle) {
            (0, 0) if is_batch => 0,
            (0, 0) => self.batch & usable,
            (0, _) => idle,
            _ => idle_cores,
        };
        let from_last = tier & !last.wrapping_sub(1);
        let tier = if from_last == 0 { tier } else { from_last };
        tier & tier.wrapping_neg()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// How good a slot is, said the long way. 0 is not to be taken.
    fn rank(free: Free, slot: u32, is_batch: bool) -> u8 {
        let has = |mask: u64, slot: u32| mask >> slot & 1 == 1;
        let sibling = slot ^ 1;
        if !has(free.online, slot) || (is_batch && has(free.whole, sibling)) {
            0
        } else if has(free.idle, slot) {
            if has(free.idle, sibling) || !has(free.online, sibling) { 3 } else { 2 }
        } else {
            u8::from(!is_batch && has(free.batch, slot))
        }
    }

    /// About one bit in eight.
    fn sparse() -> impl Strategy<Value = u64> {
        prop_oneof![Just(0), any::<[u64; 3]>().prop_map(|[a, b, c]| a & b & c)]
    }

    proptest! {
        #![proptest_config(crate::kernel::seeded())]

        #[test]
        fn the_best_slot_is_taken_and_the_last_one_among_equals(
            [offline, idle, batch, whole, tried] in [sparse(), sparse(), sparse(), sparse(), sparse()],
            last in 0..64u32,
            is_batch in any::<bool>(),
        ) {
            let free = Free { online: !offline, idle, batch, whole };
            let rank = |slot: u32| if tried >> slot & 1 == 1 { 0 } else { rank(free, slot, is_batch) };
            let best = (0..64).map(rank).max().unwrap();
            let expected = (last..64).chain(0..last).find(|slot| rank(*slot) == best && best > 0);
            prop_assert_eq!(free.best(!tried, 1 << last, is_batch), expected.map_or(0, |slot| 1 << slot));
        }
    }
}
