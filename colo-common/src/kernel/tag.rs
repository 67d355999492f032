//! How a packet's workload is named, and how that name gets from a veth to the NIC.
//!
//! A routed packet loses its socket before it reaches the NIC, and every writable field of the skb
//! is either cleared on the way or claimed by some CNI. Its flow hash, though, survives routing,
//! bridging, NAT, VXLAN and WireGuard. So the veth notes "this hash belongs to that workload" in a
//! direct-mapped table, and the NIC looks it up microseconds later. The packet is not changed.

use super::{Direction, MAX_WORKLOADS};

/// A workload as the packet path knows it: its slot, which ways it is limited, and for batch its
/// stride. It has 22 bits.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag(pub(super) u32);

impl Tag {
    /// Traffic of no known workload, which is online.
    pub const NONE: Self = Self(0);

    /// A flow that several workloads receive, which is online too.
    pub(super) const SHARED: Self = Self(1 << 14);

    pub const fn online(slot: u16) -> Self {
        Self(slot as u32)
    }

    /// `level` is 1 to 5. Shares are in proportion to it.
    pub const fn batch(slot: u16, level: u8) -> Self {
        Self(((60 / level as u32) << 16) | slot as u32)
    }

    /// The same workload, with a limit of its own in `direction`.
    pub const fn limited(self, direction: Direction) -> Self {
        Self(self.0 | MAX_WORKLOADS << direction as u32)
    }

    #[inline(always)]
    pub const fn is_limited(self, direction: Direction) -> bool {
        self.0 & MAX_WORKLOADS << direction as u32 != 0
    }

    /// Whether anything may hold its packets back in `direction`.
    #[inline(always)]
    pub const fn is_held(self, direction: Direction) -> bool {
        self.0 & (MAX_WORKLOADS << direction as u32 | 0xffff << 16) != 0
    }

    #[inline(always)]
    pub const fn slot(self) -> u32 {
        self.0 % MAX_WORKLOADS
    }

    #[inline(always)]
    pub const fn is_batch(self) -> bool {
        self.stride() != 0
    }

    /// How fast sending uses up this workload's share: the inverse of its weight.
    #[inline(always)]
    pub const fn stride(self) -> u64 {
        (self.0 >> 16) as u64
    }
}

/// The size of the flow table. A power of two.
pub const FLOW_ENTRIES: u32 = 1 << 14;
const INDEX_MASK: u32 = FLOW_ENTRIES - 1;
/// An epoch is 512 jiffies: 0.5 to 5 s, by the kernel's tick. Jiffies are the one clock that the
/// verifier reads inline, and under return-address mitigations a call costs more than the lookup.
pub(super) const EPOCH_BITS: u32 = 9;

/// One word of the flow table, so that it is read and written whole.
///
/// The low bits of the hash are the entry's index, so their place holds the epoch in which it was
/// written. An entry lasts until the end of the next epoch, and a busy flow rewrites it only once
/// in each. Two flows that share an index overwrite each other; a packet that loses its entry on
/// the way is taken for online.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlowEntry(u64);

impl FlowEntry {
    #[inline(always)]
    pub const fn index(hash: u32) -> u32 {
        hash & INDEX_MASK
    }

    #[inline(always)]
    pub const fn new(hash: u32, jiffies: u64, tag: Tag) -> Self {
        let key = (hash & !INDEX_MASK) as u64 | ((jiffies >> EPOCH_BITS) & INDEX_MASK as u64);
        Self((key << 32) | tag.0 as u64)
    }

    /// The workload of the flow `hash`, if this entry is that flow's and is fresh.
    #[inline(always)]
    #[expect(clippy::cast_possible_truncation, reason = "the tag is the low half")]
    pub const fn tag_of(self, hash: u32, jiffies: u64) -> Tag {
        let key = self.0 >> 32;
        let same_flow = (key ^ hash as u64) <= INDEX_MASK as u64;
        let age = (jiffies >> EPOCH_BITS).wrapping_sub(key) & INDEX_MASK as u64;
        if same_flow && age <= 1 { Tag(self.0 as u32) } else { Tag::NONE }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(super::super::clock::tests::seeded())]

        #[test]
        fn an_entry_answers_only_for_its_flow_and_only_while_fresh(
            hash: u32, flip in 14..32u32, now in 0..u64::MAX / 2, slot in 1..4096u16, level in 1..=5u8,
        ) {
            let tag = Tag::batch(slot, level);
            let entry = FlowEntry::new(hash, now, tag);
            prop_assert_eq!(entry.tag_of(hash, now + 512), tag);
            prop_assert_eq!(entry.tag_of(hash, now + 1024), Tag::NONE);
            prop_assert_eq!(entry.tag_of(hash ^ (1 << flip), now), Tag::NONE);
        }

        #[test]
        fn a_tag_keeps_its_slot_and_class(slot in 0..4096u16, level in 1..=5u8) {
            let (online, batch) = (Tag::online(slot), Tag::batch(slot, level));
            prop_assert_eq!((online.slot(), online.is_batch()), (u32::from(slot), false));
            prop_assert_eq!((batch.slot(), batch.is_batch()), (u32::from(slot), true));
            prop_assert_eq!(batch.stride() * u64::from(level), 60);
            for [this, other] in [Direction::BOTH, [Direction::Ingress, Direction::Egress]] {
                let limited = online.limited(this);
                prop_assert_eq!((limited.slot(), limited.is_batch()), (u32::from(slot), false));
                prop_assert!(limited.is_limited(this) && limited.is_held(this));
                prop_assert!(!limited.is_held(other) && batch.is_held(this));
                prop_assert!(!batch.is_limited(this));
            }
        }
    }
}
