//! Whether online work waits for IO that `io.max` holds back: batch's dirty pages, or a lock of the
//! file system whose holder waits for them.
//!
//! The kernel does not say what a thread waits for. But one that stays in an uninterruptible sleep,
//! and has no IO of its own meanwhile, waits for somebody else's.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use colo_core::{model::Event, policy::inversion::TimeBudget};

use crate::{
    controllers::Tick,
    kernel::{
        cgroup::ReadCgroup,
        threads::{Progress, blocked_after},
    },
};

const PAUSE: Duration = Duration::from_millis(500);
const THREADS_A_LOOK: usize = 256;
/// A thread that runs more often between two looks is being served, as one that flushes a log is.
const MAX_RUNS: u64 = 25;
/// One that has not run for this long, though the limits gave way, waits for something else.
const IN_VAIN: Duration = Duration::from_secs(4);

#[derive(Default)]
pub(super) struct Blocked {
    looked: Duration,
    /// Online's threads that are yet to be looked at.
    unread: VecDeque<i32>,
    /// Those that were blocked at the last look, each with when it was last seen to have run.
    suspects: BTreeMap<i32, (Progress, Duration)>,
    stuck: Option<i32>,
    /// The bytes that online and batch have written since the last look.
    pub written: (u64, u64),
    budget: TimeBudget,
}

impl Blocked {
    /// Returns whether the limits are to give way.
    pub(super) fn tick(&mut self, tick: &Tick, is_limited: bool, actions: &mut Vec<Event>) -> bool {
        if !is_limited {
            (self.unread, self.suspects, self.stuck, self.written) = <_>::default();
        } else if tick.now >= self.looked + PAUSE {
            self.look(tick);
        }
        if let Some(thread) = self.stuck.filter(|_| self.budget.is_whole()) {
            let message = "lifted batch's IO limits, for up to 10 s a minute";
            let why = format!("online's thread {thread} stays blocked, with no IO of its own");
            actions.push(Event::action(message).because(why));
        }
        self.budget.ask(tick.now, self.stuck.is_some())
    }

    fn look(&mut self, tick: &Tick) {
        if self.unread.is_empty() {
            self.unread = tick.input.io.online.iter().flat_map(|it| it.threads()).collect();
        }
        let (earlier, (online, batch)) =
            (std::mem::take(&mut self.suspects), std::mem::take(&mut self.written));
        let next = self.unread.drain(..self.unread.len().min(THREADS_A_LOOK));
        let threads = earlier.keys().copied().take(THREADS_A_LOOK).chain(next);
        let read = |thread| {
            let now = blocked_after(thread)?;
            let same = earlier.get(&thread).filter(|(then, _)| then.runs == now.runs);
            Some((thread, (now, same.map_or(tick.now, |(_, at)| *at))))
        };
        self.suspects = threads.filter_map(read).collect();
        let stuck = self.suspects.iter().find(|(thread, (now, ran_at))| {
            let is_idle =
                |then: &Progress| now.bytes == then.bytes && now.runs <= then.runs + MAX_RUNS;
            tick.now < *ran_at + IN_VAIN && earlier.get(thread).is_some_and(|it| is_idle(&it.0))
        });
        // Where online writes the more, its thread may be waiting for what it dirtied earlier.
        self.stuck = stuck.map(|(thread, _)| *thread).filter(|_| batch > online);
        self.looked = tick.now;
    }
}
