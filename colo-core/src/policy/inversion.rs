//! Priority inversion: batch that is starved while it holds something that online work needs.
//!
//! The kernel shows who waits for a file lock, and its holder is helped at once. It knows nothing
//! of a row lock or a queue, so every starved job gets a floor of CPU time.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

/// What each boosted thread of a lock's holder gets, in millicores. It is over half of a CPU, so
/// the holder takes under twice as long as it would with no rival at all.
pub const HOLDER_MILLICORES: u64 = 750;
/// Batch may be let off for this long in any [`WINDOW`].
const MOST: Duration = Duration::from_secs(10);
const WINDOW: Duration = Duration::from_secs(60);

/// The time for which batch has lately been let off.
#[derive(Debug, Default)]
pub struct TimeBudget {
    /// The end and the length of each span.
    spent: VecDeque<(Duration, Duration)>,
    /// When the span that is under way began.
    since: Option<Duration>,
}

impl TimeBudget {
    /// Returns whether batch is let off until the next call.
    pub fn ask(&mut self, now: Duration, is_wanted: bool) -> bool {
        self.spent.extend(self.since.take().map(|since| (now, now - since)));
        self.spent.retain(|(end, _)| now < *end + WINDOW);
        let spent: Duration = self.spent.iter().map(|(_, length)| *length).sum();
        self.since = (is_wanted && spent < MOST).then_some(now);
        self.since.is_some()
    }

    pub fn is_whole(&self) -> bool {
        self.spent.is_empty() && self.since.is_none()
    }
}

/// What a job lacks of its floor, given what the scheduler gave it. Both are in millicores. A job
/// that is throttled to its floor gets a little less, and is not starved.
pub fn shortfall(floor: u64, got: u64) -> Option<u64> {
    (got * 5 < floor * 4).then(|| floor - got)
}

/// The starved jobs, which take turns.
#[derive(Debug, Default)]
pub struct Turns {
    /// By path: the millicores that each lacks.
    pub starved: BTreeMap<String, u64>,
    last: String,
}

impl Turns {
    /// Those whose turn it is, each with its millicores. Together they get at most a tenth of one
    /// CPU, or a hundredth of the machine.
    pub fn next(&mut self, cpus: usize) -> Vec<(String, u64)> {
        let mut left = (10 * cpus as u64).max(100);
        let (done, waiting): (Vec<_>, Vec<_>) =
            self.starved.iter().partition(|(path, _)| **path <= self.last);
        let mut turn = Vec::new();
        for (path, &lacks) in waiting.into_iter().chain(done) {
            if lacks > left && !turn.is_empty() {
                break;
            }
            turn.push((path.clone(), lacks.min(left)));
            left = left.saturating_sub(lacks);
            self.last.clone_from(path);
        }
        turn
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn batch_is_let_off_for_ten_seconds_of_any_minute() {
        let mut budget = TimeBudget::default();
        let ticks: Vec<_> =
            (0..3000).map(|tick| budget.ask(Duration::from_millis(100 * tick), true)).collect();
        let counts = ticks.windows(600).map(|minute| minute.iter().filter(|it| **it).count());
        assert!(ticks[..100].iter().all(|it| *it));
        assert!(counts.into_iter().all(|count| (98..=100).contains(&count)));
    }

    #[test]
    fn only_a_job_well_under_its_floor_is_starved() {
        assert_eq!([3, 50, 95].map(|got| shortfall(100, got)), [Some(97), Some(50), None]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn floors_keep_to_their_total_and_everyone_has_a_turn(
            lacks in prop::collection::vec(1..=1000_u64, 1..30),
            cpus in 1..400_usize,
        ) {
            let starved = lacks.iter().enumerate().map(|(index, it)| (index.to_string(), *it));
            let mut turns = Turns { starved: starved.collect(), ..Turns::default() };
            let mut served = BTreeMap::new();
            for _ in &lacks {
                let turn = turns.next(cpus);
                prop_assert!(turn.iter().map(|it| it.1).sum::<u64>() <= (10 * cpus as u64).max(100));
                served.extend(turn);
            }
            prop_assert_eq!(served.len(), lacks.len());
        }
    }
}
