//! A workload's own limit: a clock of its own, over all links together.
//!
//! Each packet is due when the one before it has had its time at the limit's rate. Past half the
//! horizon it is marked; past all of it, dropped and not charged.

use super::{
    Cost, MAX_WORKLOADS, Packet, Verdict,
    clock::{MS, SMALL},
};

/// How long a packet may wait at a high rate. At a low one TCP needs [`WINDOW`] bytes to wait.
const HORIZON: u64 = 10 * MS;
const WINDOW: u64 = 48 << 10;
/// How much of a pause is made up for, so that an uneven sender still gets the whole rate.
const CREDIT: u64 = 10 * MS;
const COST_BITS: u32 = 48;

/// A rate, and the slot of the workload whose [`Bucket`] is charged. One word, so it is read whole.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Limit(u64);

impl Limit {
    /// Holds nothing back.
    pub const NONE: Self = Self(0);

    pub fn new(bits_per_second: u64, owner: u16) -> Self {
        Self(u64::from(owner) << COST_BITS | Cost::at(bits_per_second).0)
    }

    #[inline(always)]
    pub const fn owner(self) -> u32 {
        (self.0 >> COST_BITS) as u32 % MAX_WORKLOADS
    }

    #[inline(always)]
    fn time(self, bytes: u64) -> u64 {
        Cost(self.0 & ((1 << COST_BITS) - 1)).of(bytes)
    }
}

/// What has been booked under a limit. All zeroes is a fresh one.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bucket {
    limit: Limit,
    free_at: u64,
}

impl Bucket {
    #[inline(always)]
    pub fn admit(&mut self, limit: Limit, now: u64, packet: Packet) -> Verdict {
        if self.limit != limit {
            // A new rate owes nothing for what was booked at the old one.
            *self = Self { limit, free_at: now };
        }
        let due = self.free_at.max(now.saturating_sub(CREDIT));
        let horizon = limit.time(WINDOW).clamp(HORIZON, 1000 * MS);
        let longest = if packet.bytes <= SMALL { 2 * horizon } else { horizon };
        if due > now + longest {
            return Verdict::Drop;
        }
        self.free_at = due + limit.time(packet.bytes);
        if due > now + horizon / 2 { Verdict::Mark(due) } else { Verdict::Send(due.max(now)) }
    }

    /// For a packet that this admitted, and the link's clock then dropped.
    #[inline(always)]
    pub fn refund(&mut self, packet: Packet) {
        self.free_at = self.free_at.saturating_sub(self.limit.time(packet.bytes));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const START: u64 = 1000 * MS;
    const FULL: Packet = Packet { bytes: 1500, frames: 1 };

    proptest! {
        #![proptest_config(crate::kernel::seeded())]

        #[test]
        fn a_flood_leaves_at_the_limit_and_in_order(
            digits in 8..1000u64, power in 3..9u32, bytes in 64..65_000u64, push in 110..400u64,
        ) {
            let bps = digits * 10u64.pow(power);
            let (limit, mut bucket) = (Limit::new(bps, 4095), Bucket::default());
            prop_assert_eq!(limit.owner(), 4095);
            let gap = Cost::at(bps * push / 100).of(bytes);
            let (mut admitted, mut last) = (0, START);
            for now in (0..5000).map(|index| START + index * gap) {
                if let Verdict::Send(at) | Verdict::Mark(at) =
                    bucket.admit(limit, now, Packet { bytes, frames: 1 })
                {
                    prop_assert!(at >= last.max(now) && at <= now + 2000 * MS);
                    (admitted, last) = (admitted + 1, at);
                }
            }
            // Each packet's time is rounded to a nanosecond.
            let each = u128::from(bytes) * 8_000_000_000 / u128::from(bps);
            let got = u128::from(last - START) / (admitted - 1);
            prop_assert!(got.abs_diff(each) <= 1 + each / 1000, "{got} ns a packet, not {each}");
        }
    }

    fn filled(limit: Limit) -> Bucket {
        let mut bucket = Bucket::default();
        while bucket.admit(limit, START, FULL) != Verdict::Drop {}
        bucket
    }

    #[test]
    fn a_full_bucket_takes_small_packets_and_charges_nothing_for_a_drop_or_a_refund() {
        let limit = Limit::new(1_000_000, 1);
        let (mut bucket, ack) = (filled(limit), Packet { bytes: 66, frames: 1 });
        let before = bucket;
        assert_eq!(bucket.admit(limit, START, FULL), Verdict::Drop);
        assert!(matches!(bucket.admit(limit, START, ack), Verdict::Mark(_)));
        bucket.refund(ack);
        assert_eq!(bucket, before);
    }

    #[test]
    fn a_new_rate_applies_to_the_next_packet() {
        let mut bucket = filled(Limit::new(8000, 1));
        assert_eq!(bucket.admit(Limit::new(1_000_000, 1), START, FULL), Verdict::Send(START));
    }

    #[test]
    fn a_long_pause_saves_up_only_the_credit() {
        let limit = Limit::new(12_000_000, 1);
        let (mut bucket, later) = (filled(limit), 10 * START);
        let at_once = (0..100).filter(|_| bucket.admit(limit, later, FULL) == Verdict::Send(later));
        assert_eq!(at_once.count() as u64, 1 + CREDIT / MS);
    }
}
