//! Finds the batch workloads that hold a file lock which online work wants.

use std::{
    collections::BTreeMap,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use colo_common::kernel::delay::LockWait;
use colo_core::{model::Event, policy::inversion::TimeBudget};

use crate::{
    controllers::{TICK, Tick},
    kernel::{
        locks::{self, Holder, Lock},
        threads::{waits_for_lock, workload_of},
    },
};

/// A lock that is tried again within this time is being polled for.
const POLLING: Duration = Duration::from_millis(1500);
/// Online work also waits for online work, so searches in vain slow down to this.
const MAX_PAUSE: Duration = Duration::from_secs(5);
/// They take at most one part in this many of a CPU.
const SEARCH_DUTY: u32 = 50;
const MAX_WANTS: usize = 256;

/// Each lock and its holder, with its workload's path.
type Found = Vec<(Lock, String, Holder)>;

struct Want {
    /// A thread that sleeps until it has the lock.
    waiter: Option<i32>,
    first_tried: Duration,
    last_tried: Duration,
    last_tried_by: i32,
    holders: BTreeMap<String, Holder>,
    /// When its holder is next looked for, and the pause after that.
    search: (Duration, Duration),
}

impl Want {
    fn is_waited_for(&self) -> bool {
        self.waiter.is_some() || self.last_tried > self.first_tried
    }
}

#[derive(Default)]
pub(super) struct Locks {
    wants: BTreeMap<Lock, Want>,
    search: Option<JoinHandle<(Found, Duration)>>,
    rest_until: Duration,
    /// By path.
    budgets: BTreeMap<String, TimeBudget>,
}

impl Locks {
    /// Returns the paths of the holders that are to be helped.
    pub(super) fn tick(
        &mut self,
        tick: &Tick,
        waits: Vec<(u32, LockWait)>,
        actions: &mut Vec<Event>,
    ) -> Vec<String> {
        self.follow(tick, waits);
        self.search(tick);
        let holders = self.holders().map(|(path, holder, by)| (path.clone(), (holder.clone(), by)));
        let holders: BTreeMap<_, _> = holders.collect();
        for (path, (holder, wanted_by)) in &holders {
            if self.budgets.entry(path.clone()).or_default().is_whole() {
                let event = Event::action(
                    "released and boosted it until it unlocks, for up to 10 s a minute",
                );
                let why = format!("online work waits for its lock on {}", holder.file_name());
                let victims = Vec::from_iter(workload_of(*wanted_by, &tick.input.members));
                actions.push(Event { victims, ..event.about(path).because(why) });
            }
        }
        let mut helped = Vec::new();
        self.budgets.retain(|path, budget| {
            if budget.ask(tick.now, holders.contains_key(path)) {
                helped.push(path.clone());
            }
            !budget.is_whole()
        });
        helped
    }

    /// The path of each batch workload that holds a wanted lock, and the last thread to want it.
    pub(super) fn holders(&self) -> impl Iterator<Item = (&String, &Holder, i32)> {
        let wants = self.wants.values();
        wants.flat_map(|want| {
            want.holders.iter().map(|(path, holder)| (path, holder, want.last_tried_by))
        })
    }

    fn follow(&mut self, tick: &Tick, waits: Vec<(u32, LockWait)>) {
        let now = tick.now;
        for (thread, wait) in waits.into_iter().take(MAX_WANTS.saturating_sub(self.wants.len())) {
            let (last_tried_by, thread) = (thread.cast_signed(), Some(thread.cast_signed()));
            self.wants
                .values_mut()
                .filter(|it| it.waiter == thread)
                .for_each(|it| it.waiter = None);
            let want = self.wants.entry(wait.into()).or_insert(Want {
                waiter: None,
                first_tried: now,
                last_tried: now,
                last_tried_by,
                holders: BTreeMap::new(),
                search: (now, TICK),
            });
            (want.last_tried, want.last_tried_by) = (now, last_tried_by);
            if wait.is_blocked != 0 && !want.waiter.is_some_and(waits_for_lock) {
                want.waiter = thread;
            }
        }
        let is_batch = |path: &str| tick.input.members.is_batch(path);
        self.wants.retain(|wanted, want| {
            want.waiter.take_if(|thread| !waits_for_lock(*thread));
            let held = want.holders.len();
            want.holders.retain(|path, holder| {
                is_batch(path) && holder.locks().iter().any(|it| it.conflicts_with(wanted))
            });
            if want.holders.len() < held {
                want.search = (now, TICK);
            }
            want.waiter.is_some() || now < want.last_tried + POLLING
        });
    }

    /// On a thread of its own, since a descriptor's driver can keep a reader waiting.
    fn search(&mut self, tick: &Tick) {
        let now = tick.now;
        if let Some(search) = self.search.take_if(|it| it.is_finished()) {
            let (found, took) = search.join().unwrap_or_default();
            self.rest_until = now + (took * SEARCH_DUTY).min(MAX_PAUSE);
            for (wanted, want) in &mut self.wants {
                let holders = found.iter().filter(|(lock, ..)| lock.conflicts_with(wanted));
                want.holders.extend(holders.map(|(_, path, it)| (path.clone(), it.clone())));
            }
        }
        let is_due =
            |want: &Want| want.is_waited_for() && want.holders.is_empty() && now >= want.search.0;
        if self.search.is_some() || now < self.rest_until || !self.wants.values().any(is_due) {
            return;
        }
        for want in self.wants.values_mut().filter(|it| is_due(it)) {
            want.search = (now + want.search.1, MAX_PAUSE.min(want.search.1 * 2));
        }
        let members = tick.input.members.clone();
        let search = move || {
            let (start, mut found) = (Instant::now(), Found::new());
            for (job, _) in members.batch().filter(|(it, _)| !it.holds_others) {
                let held = locks::held_by(&job.cgroup).into_iter();
                found.extend(held.map(|(lock, holder)| (lock, job.path.clone(), holder)));
            }
            (found, start.elapsed())
        };
        self.search = thread::Builder::new().name("locks".into()).spawn(search).ok();
    }

    /// Whether an answer is on its way.
    pub(super) fn is_searching(&self) -> bool {
        self.search.is_some()
    }
}
