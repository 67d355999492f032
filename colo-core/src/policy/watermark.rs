//! The two marks of a Kubernetes node, for one resource.
//!
//! They count what is owed, so spare cycles and cache that batch fills are no pressure. Over the
//! scheduling mark the node takes no batch pod. Once it has been over the eviction mark for the hold
//! time, pods go until it is under that mark by the hysteresis. The scheduling mark clears only after
//! the hold time under it by as much, so a restless node is not opened and shut at each sample.

mod kubelet;
mod loads;

use std::{ops::Range, time::Duration};

use colo_common::{cluster::Watermark, units::Share};

pub use self::{
    kubelet::{KubeletThreshold, WorkingSets},
    loads::{Loads, Sample},
};
use crate::config::Kubernetes;

/// One high sample does not shut the node.
const SHUT_AFTER: Duration = Duration::from_secs(2);

/// In the resource's own unit.
#[derive(Clone, Copy, Debug)]
pub struct Marks {
    pub scheduling: u64,
    pub eviction: u64,
    pub hysteresis: u64,
    pub hold: Duration,
}

impl Marks {
    pub fn of_cpu(config: &Kubernetes, capacity: u64) -> Self {
        Self::new(config, [config.cpu_scheduling_mark, config.cpu_eviction_mark], capacity)
    }

    pub fn of_memory(config: &Kubernetes, capacity: u64) -> Self {
        Self::new(config, [config.memory_scheduling_mark, config.memory_eviction_mark], capacity)
    }

    fn new(config: &Kubernetes, marks: [Share; 2], capacity: u64) -> Self {
        let [scheduling, eviction] = marks.map(|mark| mark.of(capacity));
        Self {
            scheduling,
            eviction,
            hysteresis: config.hysteresis.of(capacity),
            hold: config.hold.get(),
        }
    }

    /// The load that evictions bring the node down to.
    pub fn relief(&self) -> u64 {
        self.eviction.saturating_sub(self.hysteresis)
    }
}

/// Since when something has been true without a break.
#[derive(Default)]
struct Spell(Option<Duration>);

impl Spell {
    fn has_lasted(&mut self, is_true: bool, during: &Range<Duration>, span: Duration) -> bool {
        self.0 = is_true.then(|| self.0.unwrap_or(during.start));
        self.0.is_some_and(|since| during.end >= since + span)
    }
}

#[derive(Default)]
struct Gauge {
    state: Watermark,
    has_begun: bool,
    high: Spell,
    full: Spell,
    calm: Spell,
}

impl Gauge {
    /// `during` runs from the start of the sample until now. A mean counts for the time that it covers.
    fn update(&mut self, during: &Range<Duration>, owed: u64, marks: &Marks) -> Watermark {
        // The last agent may have had the node shut, and a restart must not open it.
        if !self.has_begun && marks.scheduling > 0 {
            self.has_begun = true;
            if owed > marks.scheduling {
                self.state = Watermark::Scheduling;
            }
        }
        let is_high =
            self.high.has_lasted(owed > marks.scheduling, during, SHUT_AFTER.min(marks.hold));
        let is_full = self.full.has_lasted(owed > marks.eviction, during, marks.hold);
        let is_low = owed <= marks.scheduling.saturating_sub(marks.hysteresis);
        let is_calm = self.calm.has_lasted(is_low, during, marks.hold);
        self.state = match self.state {
            _ if is_full => Watermark::Eviction,
            Watermark::Eviction if owed > marks.relief() => Watermark::Eviction,
            Watermark::Below if !is_high => Watermark::Below,
            _ if is_calm => Watermark::Below,
            _ => Watermark::Scheduling,
        };
        self.state
    }
}

/// What the node owes, in millicores. Each of `batch` is a workload's use and its request.
fn cpu_owed(used: u64, batch: impl Iterator<Item = (u64, u64)>) -> u64 {
    batch.fold(used, |owed, (used, request)| owed.saturating_sub(used.saturating_sub(request)))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The state's initial after each spell of so many seconds at such a percentage.
    fn states(spells: &[(u64, u64)]) -> String {
        let (mut gauge, mut now) = (Gauge::default(), Duration::ZERO);
        let marks = Marks::of_cpu(&<_>::default(), 100);
        let mut initials = String::new();
        for (seconds, owed) in spells {
            for _ in 0..*seconds {
                now += Duration::from_secs(1);
                gauge.update(&(now..now), *owed, &marks);
            }
            initials += &format!("{:?}", gauge.state)[..1];
        }
        initials
    }

    #[test]
    fn each_mark_rises_after_its_hold_and_clears_under_the_hysteresis() {
        assert_eq!(states(&[(60, 65), (2, 99), (1, 10), (3, 66)]), "BBBS");
        assert_eq!(states(&[(1, 66)]), "S");
        assert_eq!(states(&[(3, 66), (60, 61), (10, 60), (1, 60)]), "SSSB");
        assert_eq!(states(&[(10, 81), (1, 80), (10, 81), (1, 81), (60, 76), (1, 75)]), "SSSEES");
    }

    #[test]
    fn the_hold_counts_from_the_start_of_the_first_high_sample() {
        let (mut gauge, marks) = (Gauge::default(), Marks::of_cpu(&<_>::default(), 100));
        let second = |end: u64| Duration::from_secs(end - 1)..Duration::from_secs(end);
        let first =
            (1..20).find(|end| gauge.update(&second(*end), 90, &marks) == Watermark::Eviction);
        assert_eq!(first, Some(marks.hold.as_secs()));
    }

    #[test]
    fn spare_cycles_are_not_owed() {
        assert_eq!(cpu_owed(8000, [(6000, 1000), (500, 2000)].into_iter()), 3000);
        assert_eq!(cpu_owed(8000, [(8100, 0)].into_iter()), 0);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn noise_within_the_hysteresis_changes_the_state_once_at_most(
            middle in 0..100_u64,
            noise in prop::collection::vec((1..15_u64, 0..5_u64), 1..40),
        ) {
            let spells: Vec<_> = noise.into_iter().map(|(time, by)| (time, middle + by)).collect();
            prop_assert!(states(&spells).bytes().map(|it| b"BSE".iter().position(|s| *s == it)).is_sorted());
        }
    }
}
