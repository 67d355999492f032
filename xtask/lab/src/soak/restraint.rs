//! What holds a cgroup back, as the kernel tells it.

use std::{fs, path::Path};

use anyhow::Result;

/// Files, each with how it starts when it holds nothing back. One that is absent holds nothing back.
const FREE: [(&str, &str); 6] = [
    ("cgroup.freeze", "0"),
    ("cpu.idle", "0"),
    ("cpu.max", "max"),
    ("memory.high", "max"),
    ("memory.max", "max"),
    ("io.weight", "default 100"),
];
/// Files that are empty when they hold nothing back.
const LISTS: [&str; 2] = ["io.max", "cpuset.cpus"];
/// The kernel refuses to empty `cpuset.cpus` while a cgroup has tasks, so it may be left as this.
const EVERY_CPU: &str = "0-1\n";
/// Those that must end with the agent.
pub(super) const TRANSIENT: [&str; 4] = ["cgroup.freeze", "cpu.max", "memory.high", "io.max"];
pub(super) const SCHED_IDLE: &str = "SCHED_IDLE";
pub(super) const OOM_SCORE: &str = "oom_score_adj";

/// The files of a cgroup that hold it back.
pub(super) fn of_cgroup(cgroup: &Path) -> Vec<&'static str> {
    let read = |file: &str| fs::read_to_string(cgroup.join(file));
    let set =
        FREE.into_iter().filter(|(file, free)| read(file).is_ok_and(|it| !it.starts_with(free)));
    let is_listed = |it: String| !it.trim().is_empty() && it != EVERY_CPU;
    let listed = LISTS.into_iter().filter(|file| read(file).is_ok_and(is_listed));
    set.map(|(file, _)| file).chain(listed).collect()
}

/// The same, with what holds its threads back.
pub(super) fn of_workload(cgroup: &Path) -> Result<Vec<&'static str>> {
    let mut found = of_cgroup(cgroup);
    for thread in fs::read_to_string(cgroup.join("cgroup.threads"))?.lines() {
        // SAFETY: the call takes no pointer.
        if unsafe { libc::sched_getscheduler(thread.parse()?) } == libc::SCHED_IDLE {
            found.push(SCHED_IDLE);
        }
        if fs::read_to_string(format!("/proc/{thread}/{OOM_SCORE}")).is_ok_and(|it| it != "0\n") {
            found.push(OOM_SCORE);
        }
    }
    Ok(found)
}

/// Whether a write to this file can slow or end a cgroup's work.
pub(super) fn is_a_lever(file: &str) -> bool {
    FREE.iter().any(|(name, _)| *name == file)
        || LISTS.contains(&file)
        || ["cgroup.kill", "cpu.weight", "memory.reclaim"].contains(&file)
}
