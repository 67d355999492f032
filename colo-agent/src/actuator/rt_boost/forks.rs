//! The kernel starts a boosted thread's children at `SCHED_OTHER` and nice 0. This gives them the
//! policy and the nice value that they would have inherited.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

use procfs::process::Process;

use crate::{actuator::threads::Policy, kernel::file};

/// How many new tasks are looked at after one boost.
const MAX_NEW: usize = 256;
/// How long a fork may take. It can begin in one boost, and end many boosts later.
const FORK_TIMEOUT: Duration = Duration::from_secs(10);

/// The id that the kernel last gave to a task.
fn newest_task() -> Option<i32> {
    file::read("/proc/loadavg")?.split_whitespace().last()?.parse().ok()
}

/// Its process, that process's parent, and its nice value.
fn family(thread: i32) -> Option<(i32, i32, i64)> {
    let task = Process::new(thread).ok()?.task_from_tid(thread).ok()?;
    let (status, stat) = (task.status().ok()?, task.stat().ok()?);
    Some((status.tgid, status.ppid, stat.nice))
}

/// What the children of a boosted thread should have inherited.
#[derive(Clone, Copy)]
struct Parent {
    process: i32,
    policy: Policy,
    nice: i64,
    boosted: Instant,
}

pub(super) struct Forks {
    newest: Option<i32>,
    /// By thread: those that were boosted lately, unless they have nothing to pass on.
    parents: BTreeMap<i32, Parent>,
    /// Ids that the kernel has given out and that have shown no task yet, oldest first.
    unborn: VecDeque<(i32, Instant)>,
}

impl Forks {
    pub(super) fn new() -> Self {
        Self { newest: newest_task(), parents: BTreeMap::new(), unborn: VecDeque::new() }
    }

    /// Runs after each boost. `boosted` has each thread's own policy.
    pub(super) fn restore_inheritance(&mut self, boosted: &BTreeMap<i32, Policy>) {
        let now = Instant::now();
        self.parents.retain(|_, parent| now < parent.boosted + FORK_TIMEOUT);
        for (&thread, &policy) in boosted {
            let Some((process, _, nice)) = family(thread) else { continue };
            if policy == Policy::NORMAL && nice == 0 {
                self.parents.remove(&thread);
            } else {
                self.parents.insert(thread, Parent { process, policy, nice, boosted: now });
            }
        }
        let before = std::mem::replace(&mut self.newest, newest_task());
        let mut tasks = std::mem::take(&mut self.unborn);
        if self.parents.is_empty() {
            return;
        }
        if let Some((before, after)) = before.zip(self.newest) {
            tasks.extend((before + 1..=after).take(MAX_NEW).map(|thread| (thread, now)));
        }
        for (thread, since) in tasks {
            match Policy::of(thread) {
                Some(Policy::NORMAL) => self.restore(thread),
                None if now < since + FORK_TIMEOUT => self.unborn.push_back((thread, since)),
                _ => {}
            }
        }
        self.unborn.drain(..self.unborn.len().saturating_sub(MAX_NEW));
    }

    fn restore(&mut self, thread: i32) {
        let Some((process, forker, 0)) = family(thread) else { return };
        let from = if process == thread { forker } else { process };
        let Some(&parent) = self.parents.values().find(|it| it.process == from) else { return };
        // These fail only if it has ended.
        let _ = parent.policy.give(thread);
        // SAFETY: the call takes no pointer.
        unsafe { libc::syscall(libc::SYS_setpriority, libc::PRIO_PROCESS, thread, parent.nice) };
        // It may have forked already.
        self.parents.insert(thread, Parent { process, ..parent });
    }
}
