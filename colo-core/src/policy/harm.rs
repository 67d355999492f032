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
/// The same for waits behind other online work, of which every small daemon has a few.
const MIN_INDIRECT_WAIT_NS: u64 = 10_000_000;
/// Some of that waiting would remain without batch, so this many times as much is tolerated.
const INDIRECT_FACTOR: u64 = 2;

/// By the culprit's path.
pub type Waits = BTreeMap<String, Blamed>;

/// The nanoseconds that one victim waited because of one culprit.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Blamed {
    /// By the CPU that the culprit held.
    pub by_cpu: BTreeMap<u32, u64>,
    /// The part in which the victim was queued on that same CPU. Only this can lead to eviction.
    pub direct: u64,
}

impl Blamed {
    pub fn add(&mut self, cpu: u32, waited: u64, is_direct: bool) {
        *self.by_cpu.entry(cpu).or_default() += waited;
        self.direct += if is_direct { waited } else { 0 };
    }

    pub fn total(&self) -> u64 {
        self.by_cpu.values().sum()
    }
}

/// Shares out a wait whose culprits found no room in the probe's map, in proportion to `sample`.
/// The shares are a guess, so none is direct.
pub fn share_out(waits: &mut Waits, spilled: u64, sample: &Waits) {
    let all: u64 = sample.values().map(Blamed::total).sum();
    for (culprit, blamed) in sample {
        for (cpu, waited) in &blamed.by_cpu {
            let share = super::whole(spilled as f64 * *waited as f64 / all as f64);
            waits.entry(culprit.clone()).or_default().add(*cpu, share, false);
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Harm {
    pub victim: String,
    pub ran_ns: u64,
    /// The wait that it would have been asked to bear.
    pub tolerated_ns: u64,
    pub waits: Waits,
}

impl Harm {
    pub fn waited(&self) -> u64 {
        self.waits.values().map(Blamed::total).sum()
    }

    /// Whether it would be harm without the waits behind other online work.
    pub fn is_direct(&self) -> bool {
        self.waits.values().map(|it| it.direct).sum::<u64>() > self.tolerated_ns
    }

    /// The wait as a fraction of the victim's running time.
    pub fn ratio(&self) -> f64 {
        self.waited() as f64 / self.ran_ns.max(1) as f64
    }

    /// The worst, any that did half as much, and any that did a quarter as much and would be harm
    /// on their own. Each comes with its nanoseconds.
    pub fn culprits(&self) -> Vec<(String, u64)> {
        let all = self.waits.iter().map(|(path, blamed)| (path.clone(), blamed.total()));
        let worst = all.clone().map(|(_, waited)| waited).max().unwrap_or(0);
        let least = self.tolerated_ns.clamp(worst / 4, worst / 2);
        all.filter(|(_, waited)| *waited >= least).collect()
    }

    pub fn evidence(&self, culprit_ns: u64) -> String {
        let [waited, ran, part] =
            [self.waited(), self.ran_ns, culprit_ns].map(|ns| ns as f64 / 1e6);
        format!(
            "{} waited {waited:.1} ms behind batch while it ran for {ran:.1} ms, {part:.1} ms of \
             that behind this",
            self.victim
        )
    }
}

/// The last second's waits by victim, for people to see. Unlike a [`Window`], it outlasts a measure.
#[derive(Default)]
pub struct Lately(VecDeque<BTreeMap<String, Waits>>);

impl Lately {
    pub fn add(&mut self, tick: BTreeMap<String, Waits>) {
        self.0.push_front(tick);
        self.0.truncate(WINDOW_TICKS);
    }

    /// Whom each victim waited behind, harmed or not, the worst first.
    pub fn behind(&self) -> BTreeMap<String, Vec<String>> {
        let mut totals = BTreeMap::<(&String, &String), u64>::new();
        for (victim, waits) in self.0.iter().flatten() {
            for (culprit, blamed) in waits {
                *totals.entry((victim, culprit)).or_default() += blamed.total();
            }
        }
        let mut totals: Vec<_> = totals.into_iter().collect();
        totals.sort_by_key(|(_, waited)| std::cmp::Reverse(*waited));
        let mut behind = BTreeMap::<String, Vec<String>>::new();
        for ((victim, culprit), _) in totals {
            behind.entry(victim.clone()).or_default().push(culprit.clone());
        }
        behind
    }
}

/// One victim's recent ticks.
#[derive(Debug)]
pub struct Window {
    /// Its CPU time at the end of the last, unless it has been restarted since.
    used_ns: Option<u64>,
    /// How long it ran in each, which for the very first is not known, and what it waited.
    ticks: VecDeque<(Option<u64>, Waits)>,
}

impl Window {
    /// `used_ns` is all the CPU time that the victim has had.
    pub fn new(used_ns: u64, waits: Waits) -> Self {
        Self { used_ns: Some(used_ns), ticks: [(None, waits)].into() }
    }

    pub fn add(&mut self, used_ns: u64, waits: Waits) {
        let before = self.used_ns.replace(used_ns);
        self.ticks.push_back((before.map(|before| used_ns.saturating_sub(before)), waits));
        if self.ticks.len() > WINDOW_TICKS {
            self.ticks.pop_front();
        }
    }

    /// Whether there is no need to go on watching.
    pub fn is_calm(&self) -> bool {
        self.ticks.len() == WINDOW_TICKS && self.ticks.iter().all(|(_, waits)| waits.is_empty())
    }

    /// After a measure, the next must rest on new evidence. What it runs while the measure is being
    /// written is no part of that.
    pub fn restart(&mut self) {
        self.ticks.clear();
        self.used_ns = None;
    }

    pub fn harm(&self, victim: &str, tolerance: Share) -> Option<Harm> {
        if self.ticks.iter().filter(|(_, waits)| !waits.is_empty()).count() < MIN_TICKS {
            return None;
        }
        let known = self.ticks.iter().filter_map(|(ran, _)| *ran);
        let ran_a_tick = known.clone().sum::<u64>().checked_div(known.count() as u64)?;
        let ran_ns = ran_a_tick * self.ticks.len() as u64;
        // Only heavy harm is clear before the second is out.
        let tolerated_ns = tolerance.of(ran_a_tick * WINDOW_TICKS as u64).max(MIN_WAIT_NS);
        let mut harm = Harm { victim: victim.into(), ran_ns, tolerated_ns, waits: Waits::new() };
        for (_, waits) in &self.ticks {
            for (culprit, blamed) in waits {
                let sums = harm.waits.entry(culprit.clone()).or_default();
                blamed.by_cpu.iter().for_each(|(cpu, waited)| sums.add(*cpu, *waited, false));
                sums.direct += blamed.direct;
            }
        }
        let in_all = (tolerated_ns * INDIRECT_FACTOR).max(MIN_INDIRECT_WAIT_NS);
        (harm.is_direct() || harm.waited() > in_all).then_some(harm)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on(cpus: &[(u32, u64)]) -> Blamed {
        Blamed { by_cpu: cpus.iter().copied().collect(), direct: 0 }
    }

    #[test]
    fn a_small_daemon_is_not_harmed_by_a_few_waits_behind_other_online_work() {
        let is_harmed = |waited, is_direct| {
            let mut blamed = Blamed::default();
            blamed.add(0, waited, is_direct);
            let waits = Waits::from([("job".into(), blamed)]);
            let mut window = Window::new(0, waits.clone());
            (1..4).for_each(|tick| window.add(tick * 100_000, waits.clone()));
            window.harm("daemon", Share::percent(2)).is_some()
        };
        let cases = [(1_000_000, true), (1_000_000, false), (3_000_000, false)];
        assert_eq!(
            cases.map(|(waited, is_direct)| is_harmed(waited, is_direct)),
            [true, false, true]
        );
    }

    #[test]
    fn a_slow_measure_does_not_make_the_next_harm_look_smaller() {
        let waits = Waits::from([("job".into(), Blamed { direct: 50, ..on(&[(0, 5_000_000)]) })]);
        let mut window = Window::new(0, waits.clone());
        window.restart();
        [50, 60, 70].into_iter().for_each(|ms| window.add(ms * 1_000_000, waits.clone()));
        assert_eq!(window.harm("web", Share::percent(2)).unwrap().ran_ns, 30_000_000);
    }

    #[test]
    fn a_spilled_wait_is_shared_out_whole_and_never_as_direct() {
        let sample =
            Waits::from([("a".into(), on(&[(0, 10), (1, 20)])), ("b".into(), on(&[(1, 70)]))]);
        let mut waits = Waits::new();
        share_out(&mut waits, 1000, &sample);
        assert_eq!([&waits["a"], &waits["b"]], [&on(&[(0, 100), (1, 200)]), &on(&[(1, 700)])]);
    }

    #[test]
    fn culprits_are_listed_by_their_total_over_the_last_second() {
        let waits = |a, b| [("a".into(), on(&[(0, a)])), ("b".into(), on(&[(0, b), (1, b)]))];
        let mut lately = Lately::default();
        for (a, b) in [(5, 1), (1, 3)] {
            lately.add([("web".into(), waits(a, b).into())].into());
        }
        assert_eq!(lately.behind()["web"], ["b", "a"]);
        (0..WINDOW_TICKS).for_each(|_| lately.add(BTreeMap::new()));
        assert!(lately.behind().is_empty());
    }

    /// The harm after ticks in each of which it ran for 30 ms, and waited this many microseconds.
    fn after(micros: &[u64]) -> Option<Harm> {
        let mut ticks = micros.iter().map(|&waited| {
            let blamed = Blamed { direct: waited * 1000, ..on(&[(0, waited * 1000)]) };
            Waits::from_iter((waited > 0).then(|| ("job".into(), blamed)))
        });
        let mut window = Window::new(0, ticks.next().unwrap());
        (1..).zip(ticks).for_each(|(tick, waits)| window.add(tick * 30_000_000, waits));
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
