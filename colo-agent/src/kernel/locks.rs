//! Who holds a file lock.
//!
//! Reading `/proc/locks` stalls all locking on the machine. Each descriptor's `fdinfo` lists its own
//! locks instead, and also shows one that was inherited from a process that has since ended.

use std::{fs, path::PathBuf};

use colo_common::kernel::delay::LockWait;
use colo_core::model::Cgroup;

use crate::kernel::{cgroup::ReadCgroup, file};

/// How many descriptors of one workload are searched.
const MAX_DESCRIPTORS: usize = 16_384;

/// A lock that is held, or asked for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Lock {
    /// Its device and inode, as a list of locks shows them.
    file: String,
    start: u64,
    end: u64,
    is_write: bool,
}

impl From<LockWait> for Lock {
    fn from(LockWait { inode, device, start, end, kind, .. }: LockWait) -> Self {
        let file = format!("{:02x}:{:02x}:{inode}", device >> 20, device & 0xf_ffff);
        Self { file, start, end, is_write: i32::from(kind) != libc::F_RDLCK }
    }
}

impl Lock {
    /// From a line such as `1: POSIX ADVISORY WRITE 907 fe:01:52 0 EOF`.
    fn parse(line: &str) -> Option<Self> {
        let [_, _, _, kind, _, file, start, end] = Vec::from_iter(line.split_whitespace())[..]
        else {
            return None;
        };
        let (start, end) = (start.parse().ok()?, end.parse().unwrap_or(u64::MAX));
        Some(Self { file: file.into(), start, end, is_write: kind == "WRITE" })
    }

    pub(crate) fn conflicts_with(&self, other: &Self) -> bool {
        let overlaps = self.start <= other.end && other.start <= self.end;
        self.file == other.file && overlaps && (self.is_write || other.is_write)
    }
}

/// A descriptor through which a lock is held.
#[derive(Clone, Debug)]
pub(crate) struct Holder {
    pid: i32,
    descriptor: String,
}

impl Holder {
    fn path(&self, dir: &str) -> PathBuf {
        format!("/proc/{}/{dir}/{}", self.pid, self.descriptor).into()
    }

    pub(crate) fn locks(&self) -> Vec<Lock> {
        let info = file::read(self.path("fdinfo")).unwrap_or_default();
        file::lines_after(&info, "lock:").filter_map(Lock::parse).collect()
    }

    pub(crate) fn file_name(&self) -> String {
        fs::read_link(self.path("fd")).map_or("a file".into(), |it| it.display().to_string())
    }
}

/// Every lock that a cgroup's processes hold. A driver can make this wait.
pub(crate) fn held_by(cgroup: &Cgroup) -> Vec<(Lock, Holder)> {
    let descriptors = cgroup.processes().into_iter().flat_map(|pid| {
        let entries = fs::read_dir(format!("/proc/{pid}/fdinfo")).into_iter().flatten().flatten();
        entries.filter_map(move |it| {
            Some(Holder { pid, descriptor: it.file_name().into_string().ok()? })
        })
    });
    let locks = |holder: Holder| holder.locks().into_iter().map(move |it| (it, holder.clone()));
    descriptors.take(MAX_DESCRIPTORS).flat_map(locks).collect()
}

#[test]
fn a_descriptor_shows_its_lock_until_it_is_unlocked() {
    use std::os::{fd::AsRawFd, unix::fs::MetadataExt};

    let file = tempfile::tempfile().unwrap();
    let descriptor = file.as_raw_fd().to_string();
    let holder = Holder { pid: std::process::id().cast_signed(), descriptor };
    file.lock().unwrap();
    let inode = file.metadata().unwrap().ino();
    assert!(
        matches!(&holder.locks()[..], [it] if it.is_write && it.file.ends_with(&format!(":{inode}")))
    );
    file.unlock().unwrap();
    assert_eq!(holder.locks(), []);
}

#[test]
fn only_an_overlap_with_a_writer_is_a_conflict() {
    let held = Lock::parse("1: POSIX  ADVISORY  READ 907 103:01:9 128 128").unwrap();
    let conflicts = |start, end, kind| {
        let wait = LockWait { inode: 9, device: 259 << 20 | 1, start, end, is_blocked: 1, kind };
        held.conflicts_with(&wait.into())
    };
    assert_eq!(
        [conflicts(0, 128, 1), conflicts(120, 120, 1), conflicts(0, 128, 0)],
        [true, false, false]
    );
}
