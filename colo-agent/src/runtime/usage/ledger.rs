//! Makes totals that never fall from the counters of cgroups that come, go and change class.

use std::collections::HashMap;

/// The last reading of `N` counters of each cgroup, by its id.
#[derive(Default)]
pub(super) struct Ledger<const N: usize>(HashMap<u64, [u64; N]>);

impl<const N: usize> Ledger<N> {
    /// How each cgroup's counters have grown, folded by `merge`.
    ///
    /// The kernel hands out ids in order. So one above `newest`, the highest of the last round, is of
    /// a cgroup made since, and all of its count is growth. Any other stranger has only joined the
    /// class, and counts from now.
    pub(super) fn advance(
        &mut self,
        readings: impl Iterator<Item = (u64, [u64; N])>,
        newest: u64,
        merge: fn(u64, u64) -> u64,
    ) -> [u64; N] {
        let earlier = std::mem::replace(&mut self.0, readings.collect());
        self.0.iter().fold([0; N], |sum, (id, now)| {
            let first = if *id > newest { &[0; N] } else { now };
            let before = earlier.get(id).unwrap_or(first);
            std::array::from_fn(|it| merge(sum[it], now[it].saturating_sub(before[it])))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_newborn_counts_whole_a_convert_from_now_and_the_departed_take_nothing() {
        let mut ledger = Ledger::<1>::default();
        let mut grown = |readings: &[(u64, u64)], newest| {
            let readings = readings.iter().map(|&(id, count)| (id, [count]));
            ledger.advance(readings, newest, u64::saturating_add)[0]
        };
        assert_eq!(grown(&[(5, 100)], u64::MAX), 0);
        assert_eq!(grown(&[(5, 110), (9, 7)], 8), 17);
        assert_eq!(grown(&[(3, 9000), (9, 8)], 9), 1);
        assert_eq!(grown(&[(3, 9002), (9, 0)], 9), 2, "a counter that was reset");
    }
}
