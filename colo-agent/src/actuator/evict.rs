//! Ends the processes of a victim. There may be thousands, so each task has a thread.

use std::{
    fs::File,
    io::{self, Write},
    os::fd::{AsRawFd, OwnedFd},
    sync::Weak,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use colo_core::model::{Cgroup, Health};
use nix::sys::statvfs::{FsFlags, statvfs};

use super::{
    BlockingTask, Enforcer,
    stop::{self, Signal},
};
use crate::kernel::{cgroup::ReadCgroup, process::pidfd_open, victim::Target};

/// How many pidfds are open at once.
const CHUNK: usize = 128;
const POLL: Duration = Duration::from_millis(50);

impl Enforcer {
    /// Asks it to stop. What it starts after that, perhaps to clean up, is left to run.
    pub(super) fn terminate(&self, target: &Target) -> BlockingTask {
        let own = target.clone();
        BlockingTask::start("evict", &target.cgroup, move |cgroup, wanted| {
            match stop::begin(&own) {
                Signal::None => {}
                Signal::ToAll(number) => signal(&own, number, wanted)?,
                Signal::ToMain(number) => signal(&own.main_process(), number, wanted)?,
            }
            while wanted.strong_count() > 0 && own.is_populated() {
                thread::sleep(POLL);
            }
            // It has been spared, or is being killed, which is a failure by itself.
            if own.is_populated() {
                stop::unmark(cgroup);
            }
            Ok(())
        })
    }

    /// Kills them all. The task is done when they are gone.
    pub(super) fn kill(&self, target: &Target) -> BlockingTask {
        let own = target.clone();
        BlockingTask::start("evict", &target.cgroup, move |cgroup, wanted| {
            if own.is_whole_cgroup() {
                return kill(cgroup, wanted);
            }
            while wanted.strong_count() > 0 && own.is_populated() {
                signal(&own, libc::SIGKILL, wanted)?;
                thread::sleep(POLL);
            }
            Ok(())
        })
    }
}

/// `root` is that of cgroup v2.
pub(crate) fn probe_eviction(root: Option<&Cgroup>) -> Health {
    let Some(root) = root else {
        return Health::unsupported(
            "cgroup v2 is not mounted, and workloads are killed through it",
            "boot with systemd.unified_cgroup_hierarchy=1",
        );
    };
    let lacks_kill = |child: &Cgroup| !child.dir.join("cgroup.kill").exists() && child.exists();
    if statvfs(&root.dir).is_ok_and(|mount| mount.flags().contains(FsFlags::ST_RDONLY)) {
        Health::unsupported(
            "cgroup v2 is mounted read-only, and workloads are killed through it",
            "give the agent a writable mount",
        )
    } else if root.children().first().is_some_and(lacks_kill) {
        Health::unsupported("this kernel has no cgroup.kill", "use Linux 6.1 or later")
    } else if let Err(error) = pidfd_open(std::process::id().cast_signed()) {
        Health::degraded(
            format!("pidfd_open fails ({error}), so victims get no SIGTERM before the kill"),
            "allow pidfd_open and pidfd_send_signal in the agent's seccomp filter",
        )
    } else {
        Health::ENFORCED
    }
}

pub(super) fn signal(target: &Target, signal: i32, wanted: &Weak<()>) -> Result<()> {
    let mut pids = target.processes();
    // That is how the kernel lists a process that our pid namespace cannot see.
    let hidden = pids.remove(&0);
    let mut outcome = Ok(());
    for chunk in Vec::from_iter(pids).chunks(CHUNK).take_while(|_| wanted.strong_count() > 0) {
        // A pidfd names one process for good. If its pid is listed after it was opened, then that
        // process is the one listed, or is dead and takes no signal.
        let opened: Vec<_> = chunk.iter().map(|pid| (pid, pidfd_open(*pid))).collect();
        let listed = target.processes();
        for (pid, pidfd) in opened.into_iter().filter(|(pid, _)| listed.contains(pid)) {
            let sent = pidfd.and_then(|pidfd| send(&pidfd, signal).map(|()| reap(&pidfd)));
            if sent.as_ref().is_err_and(|error| error.raw_os_error() != Some(libc::ESRCH)) {
                outcome = outcome.and(sent.with_context(|| format!("cannot signal pid {pid}")));
            }
        }
    }
    ensure!(!hidden, "its processes are out of sight: run the agent in the host's pid namespace");
    outcome
}

fn kill(cgroup: &Cgroup, wanted: &Weak<()>) -> Result<()> {
    let doomed = cgroup.processes();
    let path = cgroup.dir.join("cgroup.kill");
    // Checked after opening, since the path may have passed to a new cgroup.
    let file = File::options().write(true).open(&path);
    if Cgroup::at(cgroup.dir.clone()).as_ref() == Some(cgroup)
        && let Err(error) = file.and_then(|mut file| file.write_all(b"1"))
        && cgroup.exists()
    {
        return Err(error).with_context(|| format!("cannot write to {}", path.display()));
    }
    doomed.iter().filter_map(|pid| pidfd_open(*pid).ok()).for_each(|pidfd| reap(&pidfd));
    while wanted.strong_count() > 0 && cgroup.exists() && cgroup.is_populated() {
        // A supervisor may refill the cgroup before it is ever seen empty.
        let present = cgroup.processes();
        if !present.is_empty() && present.is_disjoint(&doomed) {
            break;
        }
        thread::sleep(POLL);
    }
    Ok(())
}

/// Frees a dying process's memory now. Being batch, it might wait long for the CPU to do that itself.
fn reap(pidfd: &OwnedFd) {
    // SAFETY: the call takes no pointer. It fails, harmlessly, unless the process is being killed.
    unsafe { libc::syscall(libc::SYS_process_mrelease, pidfd.as_raw_fd(), 0) };
}

fn send(pidfd: &OwnedFd, signal: i32) -> io::Result<()> {
    let (fd, info) = (pidfd.as_raw_fd(), std::ptr::null::<libc::siginfo_t>());
    // SAFETY: the descriptor is open, and the kernel takes null for the info of a plain `kill`.
    let result = unsafe { libc::syscall(libc::SYS_pidfd_send_signal, fd, signal, info, 0) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
