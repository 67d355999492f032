//! Samples workloads' CPI every second, on a thread of its own.
//!
//! A workload takes two descriptors for each CPU. Where the budget does not cover them all, they take
//! turns: each second the one that has been counted longest makes way for the next.
//!
//! Counters run only for a short window before each sample, unless their workload is urgent.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    thread,
    time::{Duration, Instant},
};

use colo_core::{
    model::{Cgroup, CpuSet, Health, State},
    profile::signal::Sample,
};
use procfs::process::{LimitValue, Process};

use super::{Counters, Events, Gap, INSTEAD, Totals, counted_cpus};
use crate::kernel::cgroup::ReadCgroup;

/// The budget is this, or a quarter of the agent's limit if that is less.
const MAX_DESCRIPTORS: usize = 2048;
/// With more workloads than this for each place, a line takes hours to learn.
const MAX_SHARERS: usize = 10;
const PERIOD: Duration = Duration::from_secs(1);
const WINDOW: Duration = Duration::from_millis(200);
/// Seconds in a row of nothing but multiplexed samples, before that is reported.
const MAX_CROWDED: u32 = 10;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Orders {
    /// By path.
    pub workloads: BTreeMap<String, Cgroup>,
    /// Those that keep their turn and are counted all the time, the most pressing first.
    pub urgent: Vec<String>,
}

impl Orders {
    /// Who is counted in this turn. The urgent may have half of the places.
    fn choose(&self, places: usize, turn: usize) -> BTreeSet<&str> {
        let mut chosen = BTreeSet::new();
        let urgent = self.urgent.iter().filter(|path| self.workloads.contains_key(*path));
        let count = self.workloads.len();
        let in_turn = self.workloads.keys().cycle().skip(turn % count.max(1)).take(count);
        let urgent = urgent.map(|path| (path, places.div_ceil(2)));
        for (path, limit) in urgent.chain(in_turn.map(|path| (path, places))) {
            if chosen.len() < limit {
                chosen.insert(path.as_str());
            }
        }
        chosen
    }
}

/// Never locked across a system call.
#[derive(Default)]
struct Shared {
    counters: BTreeMap<String, Arc<Mutex<Counters>>>,
    samples: Vec<(String, Sample)>,
    trouble: Option<Health>,
}

/// Dropping it ends the thread, which closes the counters.
pub(crate) struct Survey {
    outbox: Sender<Orders>,
    orders: Orders,
    shared: Arc<Mutex<Shared>>,
    health: Health,
}

impl Survey {
    /// `root` is that of cgroup v2. The error says why there can be no CPI.
    pub(crate) fn start(root: &Cgroup) -> Result<Self, Health> {
        let health = super::support(root);
        if health.state == State::Unsupported {
            return Err(health);
        }
        let (budget, each) = (budget(), descriptors(&counted_cpus()));
        if budget < each {
            return Err(Health::unsupported(
                format!("a workload takes {each} descriptors, of {budget} allowed, so {INSTEAD}"),
                format!("raise the agent's limit on open files to {}", 4 * MAX_DESCRIPTORS),
            ));
        }
        let ((outbox, inbox), shared) = (mpsc::channel(), Arc::default());
        let worker = Worker { shared: Arc::clone(&shared), budget, ..Worker::default() };
        let thread = thread::Builder::new().name("perf".into()).spawn(move || worker.run(&inbox));
        thread.map_err(|error| {
            Health::unsupported(format!("cannot start a thread: {error}"), "restart the agent")
        })?;
        Ok(Self { outbox, orders: Orders::default(), shared, health })
    }

    pub(crate) fn order(&mut self, orders: Orders) {
        if orders != self.orders {
            let _ = self.outbox.send(orders.clone());
            self.orders = orders;
        }
    }

    /// Those taken since the last call, by path.
    pub(crate) fn samples(&self) -> Vec<(String, Sample)> {
        std::mem::take(&mut lock(&self.shared).samples)
    }

    /// Reads a workload's counters now, on the calling thread, if they are open.
    pub(crate) fn read(&self, path: &str) -> Option<Totals> {
        let counters = Arc::clone(lock(&self.shared).counters.get(path)?);
        lock(&counters).read()
    }

    pub(crate) fn health(&self) -> Health {
        lock(&self.shared).trouble.clone().unwrap_or_else(|| self.health.clone())
    }
}

struct Counted {
    cgroup: Cgroup,
    counters: Arc<Mutex<Counters>>,
    last: (Instant, Totals),
}

#[derive(Default)]
struct Worker {
    shared: Arc<Mutex<Shared>>,
    budget: usize,
    orders: Orders,
    cpus: CpuSet,
    counted: BTreeMap<String, Counted>,
    turn: usize,
    crowded: u32,
}

impl Worker {
    fn run(mut self, inbox: &Receiver<Orders>) {
        let (mut next, mut in_window) = (Instant::now() + PERIOD - WINDOW, false);
        loop {
            match inbox.recv_timeout(next.saturating_duration_since(Instant::now())) {
                Ok(orders) => self.orders = orders,
                Err(RecvTimeoutError::Timeout) if !in_window => {
                    (next, in_window) = (Instant::now() + WINDOW, true);
                }
                Err(RecvTimeoutError::Timeout) => {
                    (next, in_window) = (Instant::now() + PERIOD - WINDOW, false);
                    self.set_counting(in_window);
                    self.sample();
                    self.turn = self.turn.wrapping_add(1);
                }
                Err(RecvTimeoutError::Disconnected) => return,
            }
            let refusal = self.rotate();
            self.set_counting(in_window);
            lock(&self.shared).trouble = refusal.or_else(|| self.shortfall());
        }
    }

    fn shortfall(&self) -> Option<Health> {
        let (all, places) = (self.orders.workloads.len(), self.budget / descriptors(&self.cpus));
        if self.crowded >= MAX_CROWDED {
            return Some(Health::degraded(
                "others hold the PMU most of the time, so samples are discarded",
                "stop the other profiler, or set kernel.nmi_watchdog=0",
            ));
        }
        (all > places * MAX_SHARERS).then(|| {
            Health::degraded(
                format!("only {places} of {all} workloads can be counted at a time"),
                "use rules that name fewer, larger workloads",
            )
        })
    }

    fn set_counting(&mut self, in_window: bool) {
        for (path, counted) in &self.counted {
            let is_wanted = in_window || self.orders.urgent.contains(path);
            if lock(&counted.counters).set_counting(is_wanted).is_err() {
                // This has every counter opened afresh.
                self.cpus = CpuSet::default();
            }
        }
    }

    fn sample(&mut self) {
        let (mut samples, mut is_crowded) = (Vec::new(), false);
        for (path, counted) in &mut self.counted {
            let span = counted.last.0.elapsed();
            if span < PERIOD / 2 {
                continue;
            }
            let Some(totals) = lock(&counted.counters).read() else {
                // A CPU has been offline. This has every counter opened afresh.
                self.cpus = CpuSet::default();
                continue;
            };
            match totals.cpi_since(counted.last.1) {
                Ok(value) => samples.push((path.clone(), Sample { value, span })),
                Err(gap) => is_crowded |= gap == Gap::Multiplexed,
            }
            counted.last = (Instant::now(), totals);
        }
        self.crowded = if is_crowded && samples.is_empty() { self.crowded + 1 } else { 0 };
        lock(&self.shared).samples = samples;
    }

    /// Closes before it opens, so the budget always holds. Returns what the kernel refused.
    fn rotate(&mut self) -> Option<Health> {
        let cpus = counted_cpus();
        let chosen = self.orders.choose(self.budget / descriptors(&cpus), self.turn);
        self.counted.retain(|path, counted| {
            let stays = cpus == self.cpus
                && chosen.contains(path.as_str())
                && self.orders.workloads.get(path) == Some(&counted.cgroup);
            if !stays {
                lock(&self.shared).counters.remove(path);
            }
            stays
        });
        self.cpus = cpus;
        for (path, cgroup) in &self.orders.workloads {
            if !chosen.contains(path.as_str()) || self.counted.contains_key(path) {
                continue;
            }
            match Counters::open(Events::chosen(), cgroup, &self.cpus) {
                Ok(counters) => {
                    let counters = Arc::new(Mutex::new(counters));
                    lock(&self.shared).counters.insert(path.clone(), Arc::clone(&counters));
                    let last = (Instant::now(), Totals::default());
                    let counted = Counted { cgroup: cgroup.clone(), counters, last };
                    self.counted.insert(path.clone(), counted);
                }
                Err(error) if cgroup.exists() => {
                    return Some(Health::degraded(
                        format!("cannot count the cycles of {path}: {error}"),
                        "remove that cause; it is tried again every second",
                    ));
                }
                Err(_) => {}
            }
        }
        None
    }
}

fn descriptors(cpus: &CpuSet) -> usize {
    2 * cpus.len().max(1)
}

fn budget() -> usize {
    match Process::myself().and_then(|me| me.limits()).map(|it| it.max_open_files.soft_limit) {
        Ok(LimitValue::Value(limit)) => MAX_DESCRIPTORS.min((limit / 4).try_into().unwrap_or(!0)),
        Ok(LimitValue::Unlimited) | Err(_) => MAX_DESCRIPTORS,
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn all_get_a_turn_within_the_budget_and_the_most_urgent_keeps_its_own(
            count in 1..30usize,
            places in 2..40usize,
            urgent in prop::collection::vec(0..30usize, 0..30),
        ) {
            let workload = |at: usize| (at.to_string(), Cgroup { dir: "".into(), id: 0 });
            let orders = Orders {
                workloads: (0..count).map(workload).collect(),
                urgent: urgent.iter().map(|at| (at % count).to_string()).collect(),
            };
            let mut seen = BTreeSet::new();
            for turn in 0..count {
                let chosen = orders.choose(places, turn);
                prop_assert_eq!(chosen.len(), places.min(count));
                prop_assert!(orders.urgent.first().is_none_or(|first| chosen.contains(&**first)));
                prop_assert!(orders.choose(places, turn + 1).difference(&chosen).count() <= 1);
                seen.extend(chosen);
            }
            prop_assert_eq!(seen.len(), count);
        }
    }
}
