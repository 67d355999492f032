//! Whether batch is harming an online workload, and who.
//!
//! A workload is harmed if, in its last second, it waited behind batch in three ticks or more, and
//! for longer than the tolerated share of the time that it runs in a second. One stolen tick is not harm, and
//! nor is any wait that batch did not cause: the probe never reports one.

use std::collections::{BTreeMap, VecDeque};

use colo_common::units::Share;

const WINDOW_TICKS: usize = 10;
const MIN_TICKS: usize = 3;
/// A workload that hardly runs would otherwise be harmed by next to nothing.
const MIN_WAIT_NS: u64 = 2_000_000;

/// Nanoseconds waited, by the culprit's path and then by CPU.
pub(crate) type Waits = BTreeMap<String, BTreeMap<u32, u64>>;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Harm {
    pub victim: String,
    pub ran_ns: u64,
    pub waits: Waits,
}

impl Harm {
    pub(crate) fn waited(&self) -> u64 {
        self.waits.values().flat_map(BTreeMap::values).sum()
    }

    /// Those that did at least a quarter as much of it as the worst, each with its nanoseconds.
    pub(crate) fn culprits(&self) -> Vec<(String, u64)> {
        let all = self.waits.iter().map(|(path, cpus)| (path.clone(), cpus.values().sum::<u64>()));
        let worst = all.clone().map(|(_, waited)| waited).max().unwrap_or(0);
        all.filter(|(_, waited)| *waited * 4 >= worst).collect()
    }

    pub(crate) fn evidence(&self, culprit_ns: u64) -> String {
        let [waited, ran, part] =
            [self.waited(), self.ran_ns, culprit_ns].map(|ns| ns as f64 / 1e6);
        format!(
            "{} waited {waited:.1} ms behind batch while it ran for {ran:.1} ms, {part:.1} ms of \
             that behind this",
            self.victim
        )
    }
}

/// One victim's recent ticks.
#[derive(Debug)]
pub(crate) struct Window {
    /// Its CPU time at the end of the last.
    used_ns: u64,
    ticks: VecDeque<(u64, Waits)>,
}

impl Window {
    /// `used_ns` is all the CPU time that the victim has had.
    pub(crate) fn new(used_ns: u64) -> Self {
        Self { used_ns, ticks: VecDeque::new() }
    }

    pub(crate) fn add(&mut self, used_ns: u64, waits: Waits) {
        self.ticks.push_back((used_ns.saturating_sub(self.used_ns), waits));
        self.used_ns = used_ns;
        if self.ticks.len() > WINDOW_TICKS {
            self.ticks.pop_front();
        }
    }

    /// Whether there is no need to go on watching.
    pub(crate) fn is_calm(&self) -> bool {
        self.ticks.len() == WINDOW_TICKS && self.ticks.iter().all(|(_, waits)| waits.is_empty())
    }

    /// After a measure, the next must rest on new evidence.
    pub(crate) fn restart(&mut self) {
        self.ticks.clear();
    }

    pub(crate) fn harm(&self, victim: &str, tolerance: Share) -> Option<Harm> {
        if self.ticks.iter().filter(|(_, waits)| !waits.is_empty()).count() < MIN_TICKS {
            return None;
        }
        let mut harm = Harm { victim: victim.into(), ran_ns: 0, waits: Waits::new() };
        for (ran, waits) in &self.ticks {
            harm.ran_ns += ran;
            for (culprit, cpus) in waits {
                let sums = harm.waits.entry(culprit.clone()).or_default();
                cpus.iter().for_each(|(cpu, waited)| *sums.entry(*cpu).or_default() += waited);
            }
        }
        // Only heavy harm is clear before the second is out.
        let runs_ns = harm.ran_ns * WINDOW_TICKS as u64 / self.ticks.len() as u64;
        (harm.waited() > tolerance.of(runs_ns).max(MIN_WAIT_NS)).then_some(harm)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The harm after ticks in each of which it ran for 30 ms, and waited this many microseconds.
    fn after(micros: &[u64]) -> Option<Harm> {
        let mut window = Window::new(0);
        for (tick, &waited) in (1..).zip(micros) {
            let waits = (waited > 0).then(|| ("job".into(), [(0, waited * 1000)].into()));
            window.add(tick * 30_000_000, waits.into_iter().collect());
        }
        window.harm("web", Share::percent(2))
    }

    #[test]
    fn harm_is_sustained_and_above_the_tolerance() {
        assert_eq!(after(&[3000, 0, 3000, 3000]).unwrap().waited(), 9_000_000);
        assert_eq!(after(&[1000; 6]), None);
        assert_eq!(after(&[1000; 7]).unwrap().ran_ns, 210_000_000);
        assert_eq!(after(&[50_000, 50_000, 0, 0]), None);
        assert_eq!(after(&[500; 10]), None);
        assert_eq!(after(&[9000, 9000, 9000, 0, 0, 0, 0, 0, 0, 0, 0]), None);
    }
}
