//! How the NIC knows whose packet has arrived.
//!
//! Only the socket at the end of the way can tell, after routing, NAT and tunnels. So it notes "this
//! flow hash is that workload's", and the NIC looks the flow's later packets up. A flow that two
//! workloads receive, as some tunnels' are, is nobody's: online must not be held for batch.

use super::{Direction, Tag, tag::EPOCH_BITS};

/// The size of the table, in sets of four flows. A power of two.
pub const ARRIVAL_SETS: u32 = 1 << 13;
const WAYS: usize = 4;
const TAG_BITS: u32 = 22;
const EPOCH_MASK: u64 = (1 << (32 - TAG_BITS)) - 1;

/// A flow, an epoch and a tag in one word, so that it is read and written whole. It lasts until the
/// end of the next epoch.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Arrival(u64);

impl Arrival {
    #[inline(always)]
    fn new(flow: u32, jiffies: u64, tag: Tag) -> Self {
        let epoch = (jiffies >> EPOCH_BITS) & EPOCH_MASK;
        Self(u64::from(flow) << 32 | epoch << TAG_BITS | u64::from(tag.0))
    }

    #[inline(always)]
    fn is_of(self, flow: u32) -> bool {
        self.0 >> 32 == u64::from(flow)
    }

    #[inline(always)]
    fn is_fresh(self, jiffies: u64) -> bool {
        (jiffies >> EPOCH_BITS).wrapping_sub(self.0 >> TAG_BITS) & EPOCH_MASK <= 1
    }

    #[inline(always)]
    fn tag(self) -> Tag {
        Tag((self.0 & ((1 << TAG_BITS) - 1)) as u32)
    }
}

/// The flows whose hashes end alike. With one place each, two that collide would both go unpaced.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ArrivalSet(pub [Arrival; WAYS]);

impl ArrivalSet {
    /// A flow's name, and the index of its set. A new `generation` of workloads renames every flow,
    /// so one that has changed hands is learned afresh, and not taken for shared.
    #[inline(always)]
    pub const fn locate(hash: u32, generation: u32) -> (u32, u32) {
        (hash ^ generation.wrapping_mul(ARRIVAL_SETS), hash % ARRIVAL_SETS)
    }

    #[inline(always)]
    pub fn tag_of(&self, flow: u32, jiffies: u64) -> Tag {
        let mut entries = self.0.iter();
        entries.find(|it| it.is_of(flow) && it.is_fresh(jiffies)).map_or(Tag::NONE, |it| it.tag())
    }

    /// What to write, and where, now that `tag` has received a packet of `flow`. Mostly nothing.
    #[inline(always)]
    pub fn note(&self, flow: u32, jiffies: u64, tag: Tag) -> Option<(usize, Arrival)> {
        let held = tag.is_held(Direction::Ingress);
        // A flow that is held always finds a place. One that is only counted takes a free one.
        let mut place = held.then_some((flow >> 30) as usize);
        let mut is_free = false;
        for (way, entry) in self.0.into_iter().enumerate() {
            if !entry.is_fresh(jiffies) {
                (place, is_free) = (Some(way), true);
            } else if entry.is_of(flow) {
                let tag = match entry.tag() {
                    // It stays shared for as long as there is someone to protect.
                    Tag::SHARED if held => return None,
                    known if known == tag => tag,
                    _ => Tag::SHARED,
                };
                let fresh = Arrival::new(flow, jiffies, tag);
                return (fresh != entry).then_some((way, fresh));
            } else if held && !is_free && !entry.tag().is_held(Direction::Ingress) {
                place = Some(way);
            }
        }
        place.map(|way| (way, Arrival::new(flow, jiffies, tag)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const EPOCH: u64 = 1 << EPOCH_BITS;
    const NOW: u64 = 77 * EPOCH;
    const BATCH: Tag = Tag::batch(7, 1);
    const ONLINE: Tag = Tag::online(8);

    fn receive(set: &mut ArrivalSet, flow: u32, jiffies: u64, tag: Tag) {
        if let Some((way, entry)) = set.note(flow, jiffies, tag) {
            set.0[way] = entry;
        }
    }

    proptest! {
        #![proptest_config(crate::kernel::seeded())]

        #[test]
        fn a_flow_is_known_while_fresh_and_in_its_generation(
            hash: u32, generation: u32, now in 0..u64::MAX / 2, slot in 1..4096u16, level in 1..=5u8,
        ) {
            let tag = Tag::batch(slot, level).limited(Direction::Ingress);
            let (mut set, flow) = (ArrivalSet::default(), ArrivalSet::locate(hash, generation).0);
            receive(&mut set, flow, now, tag);
            prop_assert_eq!(set.note(flow, now, tag), None);
            prop_assert_eq!(set.tag_of(flow, now + EPOCH), tag);
            prop_assert_eq!(set.tag_of(flow, now + 2 * EPOCH), Tag::NONE);
            let renamed = ArrivalSet::locate(hash, generation.wrapping_add(1)).0;
            prop_assert_eq!(set.tag_of(renamed, now), Tag::NONE);
        }

        #[test]
        fn online_flows_never_push_out_four_that_are_held(
            flows in prop::collection::hash_set(1..u32::MAX, 20),
        ) {
            let (mut set, flows) = (ArrivalSet::default(), Vec::from_iter(flows));
            for (index, flow) in flows.iter().enumerate() {
                receive(&mut set, *flow, NOW, if index % 5 == 4 { BATCH } else { ONLINE });
            }
            for flow in flows.iter().skip(4).step_by(5) {
                prop_assert_eq!(set.tag_of(*flow, NOW), BATCH);
            }
        }
    }

    #[test]
    fn a_flow_is_not_held_for_as_long_as_online_receives_it_too() {
        let mut set = ArrivalSet::default();
        for epoch in 0..9 {
            let now = NOW + epoch * EPOCH;
            receive(&mut set, 1, now, BATCH);
            let held = set.tag_of(1, now).is_held(Direction::Ingress);
            assert_eq!(held, epoch == 0 || epoch >= 6, "epoch {epoch}");
            if epoch < 5 {
                receive(&mut set, 1, now, ONLINE);
            }
        }
    }
}
