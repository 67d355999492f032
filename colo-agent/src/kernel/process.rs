//! One process, held by a pidfd so that its pid cannot pass to another unnoticed.

use std::{
    ffi::OsString,
    fs, io,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use colo_core::policy::jobs::permission::Credentials;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use procfs::process::{Process, Stat, StatFlags};

use crate::kernel::file;

/// Those that must never be batch, by `comm`, which the kernel cuts to 15 bytes.
pub(crate) const DAEMONS: [&str; 9] = [
    "sshd",
    "sshd-session",
    "dropbear",
    "dockerd",
    "containerd",
    "crio",
    "kubelet",
    "k3s-server",
    "k3s-agent",
];

pub(crate) struct Task {
    /// As it was when the process was opened.
    pub stat: Stat,
    pidfd: OwnedFd,
}

pub(crate) fn pidfd_open(pid: i32) -> io::Result<OwnedFd> {
    // SAFETY: the call takes no pointer.
    match i32::try_from(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) }) {
        // SAFETY: the descriptor is new, and nothing else owns it.
        Ok(fd @ 0..) => Ok(unsafe { OwnedFd::from_raw_fd(fd) }),
        _ => Err(io::Error::last_os_error()),
    }
}

pub(crate) fn stat(pid: i32) -> Option<Stat> {
    Process::new(pid).ok()?.stat().ok()
}

/// Its path on cgroup v2.
pub(crate) fn cgroup_of(pid: i32) -> Option<String> {
    Some(file::lines_after(&file::read(format!("/proc/{pid}/cgroup"))?, "0::/").next()?.into())
}

/// Those that any of its threads has forked.
pub(crate) fn children(pid: i32) -> Vec<i32> {
    let threads =
        Process::new(pid).and_then(|process| process.tasks()).into_iter().flatten().flatten();
    threads.flat_map(|thread| thread.children().unwrap_or_default()).map(u32::cast_signed).collect()
}

pub(crate) fn command(pid: i32) -> Vec<OsString> {
    let words = Process::new(pid).and_then(|process| process.cmdline()).unwrap_or_default();
    words.into_iter().map(Into::into).collect()
}

pub(crate) fn has_idle_io(pid: i32) -> bool {
    const IOPRIO_WHO_PROCESS: i32 = 1;
    const IOPRIO_CLASS_IDLE: i64 = 3;
    // SAFETY: the call takes no pointer.
    (unsafe { libc::syscall(libc::SYS_ioprio_get, IOPRIO_WHO_PROCESS, pid) }) >> 13
        == IOPRIO_CLASS_IDLE
}

impl Task {
    pub(crate) fn open(pid: i32) -> Result<Self> {
        let task = pidfd_open(pid).ok().and_then(|pidfd| Some(Self { stat: stat(pid)?, pidfd }));
        task.filter(Self::lives).with_context(|| format!("there is no process {pid}"))
    }

    pub(crate) fn lives(&self) -> bool {
        !self.ends_within(Duration::ZERO)
    }

    pub(crate) fn ends_within(&self, time: Duration) -> bool {
        let mut polled = [PollFd::new(self.pidfd.as_fd(), PollFlags::POLLIN)];
        poll(&mut polled, PollTimeout::try_from(time).unwrap_or(PollTimeout::MAX)) == Ok(1)
    }

    pub(crate) fn pidfd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }

    pub(crate) fn credentials(&self) -> Result<Credentials> {
        let pid = self.stat.pid;
        let status = Process::new(pid)?.status()?;
        let namespace =
            |task: &str, kind| Some(fs::metadata(format!("/proc/{task}/ns/{kind}")).ok()?.ino());
        let is_kernels = self.stat.flags().is_ok_and(|flags| flags.contains(StatFlags::PF_KTHREAD));
        let credentials = Credentials {
            uids: [status.ruid, status.euid, status.suid, status.fuid],
            gids: [status.rgid, status.egid, status.sgid, status.fgid],
            // The kernel gives the files of any other to root.
            is_dumpable: fs::metadata(format!("/proc/{pid}/status"))?.uid() == status.euid,
            has_own_namespace: ["pid", "user"]
                .into_iter()
                .any(|kind| namespace(&pid.to_string(), kind) != namespace("self", kind)),
            is_vital: is_kernels
                || [1, std::process::id().cast_signed()].contains(&pid)
                || DAEMONS.contains(&&*status.name),
            cgroup: cgroup_of(pid).unwrap_or_default(),
        };
        // Only then was all of that read from this process.
        ensure!(self.lives(), "the process {pid} has ended");
        Ok(credentials)
    }

    /// Whether it has given up privileges that a new service of its user's would have.
    pub(crate) fn is_sandboxed(&self) -> Result<bool> {
        let status = Process::new(self.stat.pid)?.status()?;
        let root = |task: &str| fs::read_link(format!("/proc/{task}/root"));
        Ok(status.nonewprivs == Some(1)
            || status.seccomp.is_some_and(|mode| mode != 0)
            || root(&self.stat.pid.to_string())? != root("self")?)
    }

    /// The soft and the hard limit of the resource of this number.
    pub(crate) fn rlimit(&self, resource: usize) -> io::Result<[u64; 2]> {
        let mut limits = [0_u64; 2];
        // SAFETY: the kernel's `rlimit64` is two such numbers, and null sets no new limit.
        let failed = unsafe {
            libc::syscall(
                libc::SYS_prlimit64,
                self.stat.pid,
                resource,
                std::ptr::null::<u64>(),
                limits.as_mut_ptr(),
            )
        };
        if failed == 0 { Ok(limits) } else { Err(io::Error::last_os_error()) }
    }

    /// As a shell would give it. Known from Linux 6.15, once the parent has reaped the process.
    pub(crate) fn exit_code(&self) -> Option<i32> {
        const PIDFD_GET_INFO: u64 = 0xC040_FF0B;
        const PIDFD_INFO_EXIT: i32 = 1 << 3;
        // The kernel's first `pidfd_info` begins with a mask, and ends with a wait status.
        let mut info = [0_i32; 16];
        info[0] = PIDFD_INFO_EXIT;
        // SAFETY: the request's number says that the buffer has 64 bytes, and it has.
        let failed = unsafe {
            libc::syscall(
                libc::SYS_ioctl,
                self.pidfd.as_raw_fd(),
                PIDFD_GET_INFO,
                info.as_mut_ptr(),
            )
        };
        let status = (failed == 0 && info[0] & PIDFD_INFO_EXIT != 0).then_some(info[15])?;
        Some(if libc::WIFEXITED(status) {
            libc::WEXITSTATUS(status)
        } else {
            128 + libc::WTERMSIG(status)
        })
    }
}
