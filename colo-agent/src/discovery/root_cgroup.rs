//! A service in the root cgroup, which has no weight, protection or account of its own.

use colo_core::model::Cgroup;
use procfs::process::{Process, Stat};

use crate::kernel::cgroup::ReadCgroup;

const PF_KTHREAD: u32 = 0x0020_0000;
/// In seconds of CPU time. A login shell or a script uses less.
const BUSY: u64 = 10;

/// The name of a process there that is a daemon, or has done real work.
pub(crate) fn service_in_root(root: &Cgroup) -> Option<String> {
    let stat = |pid| Process::new(pid).ok()?.stat().ok();
    let own = std::process::id().cast_signed();
    let starters: Vec<_> = std::iter::successors(Some(own), |pid| Some(stat(*pid)?.ppid)).collect();
    let is_service = |it: &Stat| {
        let is_daemon = it.ppid == 1 && it.session == it.pid && it.tty_nr == 0;
        let is_busy = it.utime + it.stime >= BUSY * procfs::ticks_per_second();
        it.flags & PF_KTHREAD == 0 && it.ppid != own && (is_daemon || is_busy)
    };
    let pids = root.read("cgroup.procs")?;
    let pids = pids.lines().filter_map(|pid| pid.parse().ok()).filter(|it| !starters.contains(it));
    pids.filter_map(stat).find(is_service).map(|it| format!("{} (pid {})", it.comm, it.pid))
}
