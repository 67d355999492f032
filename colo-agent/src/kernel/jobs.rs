//! Finds the jobs of `colo run`, what each has used, and the login sessions that batch has opened.

use std::{collections::BTreeMap, iter, path::Path};

use colo_core::{
    model::{
        BATCH_SLICE, Cgroup, cgroup,
        jobs::{Job, Place, USERS, Usage, user_of},
    },
    policy::{jobs::ledger::Ledger, whole},
};
use procfs::process::Stat;

use crate::kernel::{
    cgroup::{Hierarchies, ReadCgroup},
    pressure::{Pressure, Resource},
    process, usage,
};

/// How many parents of a session's leader are looked at.
const MAX_ANCESTORS: usize = 64;

fn children(root: &Path, path: &str) -> Vec<(String, Cgroup)> {
    let children = Cgroup::at(root.join(path)).into_iter().flat_map(|parent| parent.children());
    children
        .filter_map(|child| Some((format!("{path}/{}", child.dir.file_name()?.to_str()?), child)))
        .collect()
}

/// The cgroups of jobs, and those of login sessions, by path.
#[derive(Default)]
pub(crate) struct Found {
    pub jobs: BTreeMap<String, Cgroup>,
    pub sessions: BTreeMap<String, Cgroup>,
}

/// Takes `per_user` jobs at most from each user's own systemd.
pub(crate) fn find(hierarchies: &Hierarchies, per_user: usize) -> Found {
    let mut found = Found::default();
    let Some(root) = hierarchies.roots().next() else { return found };
    let is_job = |(path, _): &(String, Cgroup)| Job::at(path).is_some();
    found.jobs.extend(children(root, BATCH_SLICE).into_iter().filter(is_job));
    for (slice, _) in children(root, USERS) {
        let Some(uid) = user_of(&slice) else { continue };
        let (jobs, others): (Vec<_>, Vec<_>) = children(root, &slice).into_iter().partition(is_job);
        let own = BTreeMap::from_iter(
            children(root, &Place::UserManager(uid).path()).into_iter().filter(is_job),
        );
        found.jobs.extend(jobs.into_iter().chain(own.into_iter().take(per_user)));
        found.sessions.extend(
            others.into_iter().filter(|(path, _)| cgroup::name(path).starts_with("session-")),
        );
    }
    found
}

/// The use of the cgroup at `path`, with its id. It may be empty.
pub(crate) fn usage(hierarchies: &Hierarchies, path: &str) -> Option<(u64, Usage)> {
    let cgroup = Cgroup::at(hierarchies.roots().next()?.join(path))?;
    let place = usage::Place::find(hierarchies, path)?;
    let memory_bytes = place.memory().map_or(0, |bytes| whole(bytes.value));
    let usage = Usage {
        cpu_seconds: place.cpu()?.total.value,
        memory_bytes,
        peak_memory_bytes: memory_bytes,
        waited_seconds: Pressure::read(&cgroup, Resource::Cpu)
            .map_or(0.0, |stall| stall.full.as_secs_f64()),
    };
    Some((cgroup.id, usage))
}

/// Brings the ledger up to date with the jobs that were found.
pub(crate) fn observe(hierarchies: &Hierarchies, found: &Found, ledger: &mut Ledger) {
    let now = jiff::Timestamp::now().as_second();
    let running =
        BTreeMap::from_iter(found.jobs.iter().filter(|(_, cgroup)| cgroup.is_populated()));
    running.iter().for_each(|(path, cgroup)| _ = ledger.open(now, path, cgroup.id));
    let is_running =
        |path: &&str| running.contains_key(&path.to_string()) || found.sessions.contains_key(*path);
    for job in Vec::from_iter(ledger.jobs.keys().cloned()) {
        let present = ledger
            .cgroups_of(&job)
            .filter(is_running)
            .filter_map(|path| usage(hierarchies, path))
            .collect();
        ledger.jobs.entry(job).or_default().observe(now, present);
    }
    ledger.forget_old();
}

/// The process that opened a session, which logind has moved into it, and then its parents.
/// Empty until it has been moved.
pub(crate) fn lineage(session: &Cgroup) -> Vec<Stat> {
    let leader = session
        .processes()
        .into_iter()
        .filter_map(process::stat)
        .min_by_key(|stat| (stat.starttime, stat.pid));
    iter::successors(leader, |child| process::stat(child.ppid)).take(MAX_ANCESTORS).collect()
}
