//! Gives batch's threads `SCHED_IDLE`, and takes it back.
//!
//! New threads inherit it and so have no original of their own. The journal holds the cgroup, and
//! the threads that were anything but `SCHED_OTHER`.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
};

use anyhow::{Context, Result};
use colo_core::model::{Cgroup, Event, Health, cgroup};
use procfs::process::Process;
use serde::{Deserialize, Serialize};

use super::{Enforcer, journal::SavedThreads, rt_boost};
use crate::kernel::cgroup::ReadCgroup;

/// A thread can be forked from one that has not been reached yet, so a change takes a few sweeps.
const MAX_SWEEPS: usize = 8;

/// A scheduling policy with its flags, and its real-time priority. The nice value is left alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Policy {
    policy: i32,
    priority: i32,
}

impl Policy {
    pub(super) const LOWEST_REAL_TIME: Self = Self { policy: libc::SCHED_FIFO, priority: 1 };
    /// What such a thread forks is not boosted.
    pub(super) const BOOSTED: Self =
        Self { policy: libc::SCHED_FIFO | libc::SCHED_RESET_ON_FORK, priority: 1 };
    pub(super) const ABOVE_BOOSTED: Self = Self { policy: libc::SCHED_FIFO, priority: 2 };
    pub(super) const NORMAL: Self = Self { policy: libc::SCHED_OTHER, priority: 0 };
    pub(super) const IDLE: Self = Self { policy: libc::SCHED_IDLE, priority: 0 };

    /// `None` if the thread is gone. libc's wrappers are stubs under musl.
    pub(super) fn of(thread: i32) -> Option<Self> {
        let mut priority = 0;
        // SAFETY: the kernel's `sched_param` is one int.
        let policy = unsafe {
            libc::syscall(libc::SYS_sched_getparam, thread, &raw mut priority);
            libc::syscall(libc::SYS_sched_getscheduler, thread)
        };
        Some(Self { policy: policy.try_into().ok().filter(|policy| *policy >= 0)?, priority })
    }

    /// Succeeds if the thread is gone.
    pub(super) fn give(self, thread: i32) -> io::Result<()> {
        // SAFETY: the kernel's `sched_param` is one int.
        let outcome = unsafe {
            libc::syscall(
                libc::SYS_sched_setscheduler,
                thread,
                self.policy,
                &raw const self.priority,
            )
        };
        let error = io::Error::last_os_error();
        if outcome == 0 || error.raw_os_error() == Some(libc::ESRCH) { Ok(()) } else { Err(error) }
    }

    fn is(self, policy: i32) -> bool {
        self.policy & !libc::SCHED_RESET_ON_FORK == policy
    }

    fn is_real_time(self) -> bool {
        self.is(libc::SCHED_FIFO) || self.is(libc::SCHED_RR)
    }

    pub(super) fn is_fair(self) -> bool {
        !self.is_real_time() && !self.is(libc::SCHED_DEADLINE)
    }

    fn changed_to(self, policy: i32) -> Self {
        Self { policy: policy | (self.policy & libc::SCHED_RESET_ON_FORK), priority: 0 }
    }
}

impl Enforcer {
    /// Whether a workload has a real-time thread, or would have without Colo. No weight holds those.
    pub(super) fn has_real_time(&self, path: &str, cgroup: &Cgroup) -> bool {
        let _policies = rt_boost::suspend();
        let saved = self.journal.originals().threads.get(path).filter(|it| it.cgroup == *cgroup);
        saved.is_some_and(|it| it.unusual.values().any(|policy| policy.is_real_time()))
            || cgroup.threads().into_iter().filter_map(Policy::of).any(Policy::is_real_time)
    }

    /// `plan` has cgroups by workload path. Returns, by path, what failed.
    pub(super) fn idle_threads(
        &mut self,
        plan: &BTreeMap<String, Cgroup>,
    ) -> BTreeMap<String, Health> {
        let _policies = rt_boost::suspend();
        let saved = self.journal.originals().threads.iter();
        let unwanted = saved.filter(|(path, saved)| plan.get(*path) != Some(&saved.cgroup));
        for (path, saved) in unwanted.map(|(a, b)| (a.clone(), b.clone())).collect::<Vec<_>>() {
            let released = self.release_threads(&path, &saved);
            self.note(released.with_context(|| format!("cannot take SCHED_IDLE from {path}")));
        }
        // One that is still in the journal could not be released, and is tried again.
        let held = &self.journal.originals().threads;
        self.idled.retain(|path, _| plan.contains_key(path) || held.contains_key(path));
        let failures = plan.iter().filter_map(|(path, cgroup)| {
            let outcome = self.idle_cgroup(path, cgroup).and_then(|()| self.release_strays(path));
            Some((path.clone(), Health::failed(&outcome.err()?)))
        });
        failures.collect()
    }

    fn idle_cgroup(&mut self, path: &str, cgroup: &Cgroup) -> Result<()> {
        let earlier = self.journal.originals().threads.get(path).cloned();
        let mut is_first = earlier.is_none();
        let mut saved =
            earlier.unwrap_or(SavedThreads { cgroup: cgroup.clone(), unusual: BTreeMap::new() });
        for _ in 0..MAX_SWEEPS {
            let present = cgroup.try_threads()?;
            // One that was moved out would take `SCHED_IDLE` into an online workload.
            let seen = self.idled.insert(path.into(), present.clone()).unwrap_or_default();
            release(&seen - &present, &saved)?;
            saved.unusual.retain(|thread, _| present.contains(thread));

            let policies = present.iter().filter_map(|&it| Some((it, Policy::of(it)?)));
            // A deadline thread has passed the kernel's admission test, and could not be put back.
            let (idle, others): (Vec<_>, Vec<_>) = policies
                .filter(|(_, policy)| !policy.is(libc::SCHED_DEADLINE))
                .partition(|(_, policy)| policy.is(libc::SCHED_IDLE));
            saved.unusual.extend(idle.into_iter().filter(|_| is_first));
            saved.unusual.extend(others.iter().copied().filter(|it| !it.1.is(libc::SCHED_OTHER)));
            if self.journal.originals().threads.get(path) != Some(&saved) {
                self.journal.record(|all| _ = all.threads.insert(path.into(), saved.clone()))?;
            }
            for (thread, policy) in &others {
                let given = policy.changed_to(libc::SCHED_IDLE).give(*thread);
                given.with_context(|| format!("cannot give thread {thread} SCHED_IDLE"))?;
            }
            if std::mem::take(&mut is_first) {
                let event = Event::action("gave its threads SCHED_IDLE").about(path);
                self.log.record(event.because("its cgroup's rank does not hold them"));
            }
            if others.is_empty() {
                break;
            }
        }
        Ok(())
    }

    /// A child that moves out as soon as it is forked, as under `systemd-run --scope`, is never seen
    /// in the cgroup. It is found by its parent, and so is all that it has started.
    fn release_strays(&self, path: &str) -> Result<()> {
        let Some(saved) = self.journal.originals().threads.get(path) else { return Ok(()) };
        let parents = saved.cgroup.try_processes()?;
        let mut strays: Vec<_> = parents.iter().flat_map(|it| children(*it)).collect();
        // Read afterwards, so that a child that was forked meanwhile is no stray.
        let inside = saved.cgroup.try_processes()?;
        strays
            .retain(|pid| !inside.contains(pid) && !self.idled.values().any(|it| it.contains(pid)));
        while let Some(pid) = strays.pop() {
            if release(threads_of(pid), saved)? > 0 {
                strays.extend(children(pid));
            }
        }
        Ok(())
    }

    /// Takes from a process what it inherited from the workload at `origin`, which it has left.
    pub(super) fn release_escaped(&self, pid: i32, origin: &str) -> Result<()> {
        let _policies = rt_boost::suspend();
        let around = || [origin].into_iter().chain(cgroup::ancestors(origin));
        if let Some(saved) = around().find_map(|it| self.journal.originals().threads.get(it))
            && !self.idled.values().any(|it| it.contains(&pid))
        {
            release(threads_of(pid), saved)?;
        }
        around().try_for_each(|path| self.release_score(pid, path))
    }

    fn release_threads(&mut self, path: &str, saved: &SavedThreads) -> Result<()> {
        self.release_strays(path)?;
        release(self.idled.remove(path).unwrap_or_default(), saved)?;
        if saved.cgroup.exists() {
            for _ in 0..MAX_SWEEPS {
                if release(saved.cgroup.try_threads()?, saved)? == 0 {
                    break;
                }
            }
            self.log.record(Event::action("put its threads' policies back").about(path));
        }
        self.journal.forget(|originals| _ = originals.threads.remove(path));
        Ok(())
    }
}

fn threads_of(pid: i32) -> BTreeSet<i32> {
    let threads = Process::new(pid).and_then(|it| it.tasks()).into_iter().flatten().flatten();
    threads.map(|thread| thread.tid).collect()
}

/// Those that the process's main thread has forked.
pub(super) fn children(pid: i32) -> Vec<i32> {
    let listed = std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children"));
    listed.unwrap_or_default().split_whitespace().filter_map(|it| it.parse().ok()).collect()
}

/// Returns how many it changed.
fn release(threads: BTreeSet<i32>, saved: &SavedThreads) -> Result<usize> {
    let mut changed = 0;
    for thread in threads {
        let Some(now) = Policy::of(thread).filter(|now| now.is(libc::SCHED_IDLE)) else { continue };
        let original = saved.unusual.get(&thread).copied();
        let original = original.unwrap_or(now.changed_to(libc::SCHED_OTHER));
        if original != now {
            original.give(thread).with_context(|| format!("thread {thread} keeps SCHED_IDLE"))?;
            changed += 1;
        }
    }
    Ok(changed)
}
