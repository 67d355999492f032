//! A share, in millionths, as a value that the kernel takes and then shows unchanged.

use super::WHOLE;
use crate::snapshot::resctrl::{Bandwidth, Unit, Ways};

/// The nearest number of ways, all adjacent, out of those in `default`.
///
/// They are the lowest that keep clear of the devices' ways. So all levels crowd into one end, and
/// the rest is online's alone.
pub(super) fn mask(ways: Ways, default: u32, share: u64) -> u32 {
    if share >= WHOLE {
        return default;
    }
    let runs = (0..32).rev().map(|start| (start, (default >> start).trailing_ones()));
    let (start, length) = runs.max_by_key(|(_, length)| *length).unwrap_or_default();
    let nearest = (u64::from(ways.count) * share + WHOLE / 2) / WHOLE;
    let count = u32::try_from(nearest).unwrap_or(length).max(ways.fewest).max(1).min(length);
    let block = u32::MAX.checked_shr(32 - count).unwrap_or(0);
    let masks = (start..=start + length - count).map(|shift| block << shift);
    masks.min_by_key(|mask| (mask & ways.shareable).count_ones()).unwrap_or(default)
}

/// What the cores of one L3 are taken to draw, in bytes a second: on AMD a die, on Intel a socket.
pub(super) fn guessed_capacity(unit: Unit) -> u64 {
    if unit == Unit::Eighths { 40_000_000_000 } else { 100_000_000_000 }
}

/// Rounded up to a step, and no more than `default`. `capacity` is in bytes a second.
pub(super) fn limit(bandwidth: Bandwidth, capacity: Option<u64>, default: u32, share: u64) -> u32 {
    let capacity = capacity.unwrap_or(guessed_capacity(bandwidth.unit));
    let whole = match bandwidth.unit {
        Unit::Percent => 100,
        Unit::Eighths => capacity / 125_000_000,
        Unit::Mebibytes => capacity >> 20,
    };
    // Under `mba_MBps` no limit reads as 2^32 - 1, which older kernels would round up to almost 0.
    let most = default - default % bandwidth.step;
    // AMD takes 0, and then lets nothing through.
    let wanted = (whole * share).div_ceil(WHOLE).max(bandwidth.least.into()).max(1);
    match u32::try_from(wanted.next_multiple_of(bandwidth.step.into())) {
        Ok(wanted) if share < WHOLE => wanted.min(most),
        _ => most,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_devices_ways_are_taken_last() {
        let ways = Ways { count: 10, fewest: 1, shareable: 0b11 };
        let masks = [200_000, 800_000, 900_000].map(|share| mask(ways, 0x3ff, share));
        assert_eq!(masks, [0b1100, 0x3fc, 0x3fe]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_mask_is_one_run_of_the_defaults_and_grows_with_the_share(
            default in prop_oneof![Just(0), Just(u32::MAX), any::<u32>()],
            shareable: u32,
            share in 0..WHOLE,
        ) {
            let ways = Ways { count: 32, fewest: 0, shareable };
            let [less, more] = [share / 2, share].map(|share| mask(ways, default, share));
            prop_assert_eq!(more & !default, 0);
            prop_assert_eq!(less == 0, default == 0);
            prop_assert!(less.count_ones() <= more.count_ones());
            prop_assert!((more ^ (more << 1)).count_ones() <= 2);
        }
    }
}
