//! Which of a batch workload's processes an eviction ends.
//!
//! A slice holds units that have nothing to do with each other, so one goes at a time. A daemon
//! such as cron runs each job in a session of its own, and must outlive them all.

use std::collections::{BTreeMap, BTreeSet};

use colo_core::{
    config::is_user_manager,
    model::{
        Cgroup,
        jobs::{JOB_DAEMON_PROGRAMS, JOB_DAEMONS},
    },
};
use procfs::process::{Process, Stat};

use crate::kernel::cgroup::ReadCgroup;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Target {
    pub cgroup: Cgroup,
    sessions: Sessions,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Sessions {
    All,
    AllBut(i32),
    Only(i32),
    /// One process, by its pid.
    Main(i32),
}

impl Target {
    /// All that may be ended.
    pub(crate) fn all(cgroup: &Cgroup) -> Self {
        let sessions = if JOB_DAEMONS.contains(&name(cgroup)) {
            // Jobs outlive a restart of the daemon, and so do the forks of it that run them.
            let named =
                stats(cgroup).filter(|it| it.ppid == 1 && JOB_DAEMON_PROGRAMS.contains(&&*it.comm));
            let daemon = named.max_by_key(|it| it.starttime);
            let daemon = daemon.or_else(|| stats(cgroup).min_by_key(|it| (it.starttime, it.pid)));
            // A daemon that cannot be found is not to be taken for one of its jobs.
            daemon.map_or(Sessions::Only(-1), |daemon| Sessions::AllBut(daemon.session))
        } else {
            Sessions::All
        };
        Self { cgroup: cgroup.clone(), sessions }
    }

    /// The largest unit or job in it, by the sum of its processes' `size`.
    pub(crate) fn largest(cgroup: &Cgroup, size: &impl Fn(&Stat) -> u64) -> Self {
        if name(cgroup).ends_with(".slice") || is_user_manager(name(cgroup)) {
            // The end of a user's manager would end all its units.
            let units = cgroup.children().into_iter().filter(|it| name(it) != "init.scope");
            let units = units.filter(Cgroup::is_populated).map(|it| Self::largest(&it, size));
            let size_of = |unit: &Self| unit.stats().map(|it| size(&it)).sum::<u64>();
            if let Some(unit) = units.max_by_key(size_of) {
                return unit;
            }
        }
        let all = Self::all(cgroup);
        if all.is_whole_cgroup() {
            return all;
        }
        let mut jobs = BTreeMap::<i32, u64>::new();
        all.stats().for_each(|it| *jobs.entry(it.session).or_default() += size(&it));
        let largest = jobs.into_iter().max_by_key(|(_, size)| *size);
        Self { sessions: largest.map_or(all.sessions, |(id, _)| Sessions::Only(id)), ..all }
    }

    /// The oldest process, which started the rest.
    pub(crate) fn main_process(&self) -> Self {
        let main = self.stats().min_by_key(|it| (it.starttime, it.pid));
        Self { sessions: main.map_or(self.sessions, |it| Sessions::Main(it.pid)), ..self.clone() }
    }

    pub(crate) fn is_whole_cgroup(&self) -> bool {
        self.sessions == Sessions::All
    }

    pub(crate) fn is_populated(&self) -> bool {
        match self.sessions {
            Sessions::All => self.cgroup.is_populated() && self.cgroup.exists(),
            _ => self.stats().next().is_some(),
        }
    }

    /// As [`Cgroup::processes`].
    pub(crate) fn processes(&self) -> BTreeSet<i32> {
        match self.sessions {
            Sessions::All => self.cgroup.processes(),
            _ => self.stats().map(|it| it.pid).collect(),
        }
    }

    fn stats(&self) -> impl Iterator<Item = Stat> {
        stats(&self.cgroup).filter(|it| match self.sessions {
            Sessions::All => true,
            Sessions::AllBut(session) => it.session != session,
            Sessions::Only(session) => it.session == session,
            Sessions::Main(pid) => it.pid == pid,
        })
    }
}

fn name(cgroup: &Cgroup) -> &str {
    cgroup.dir.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

fn stats(cgroup: &Cgroup) -> impl Iterator<Item = Stat> + use<> {
    cgroup.processes().into_iter().filter_map(|pid| Process::new(pid).ok()?.stat().ok())
}
