//! The cgroups and network namespaces that keep the native suites away from the machine's own.

use std::{
    fs::{self, File},
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
    process, thread,
};

use anyhow::{Context, Result, anyhow, ensure};
use colo_lab::fixture::sh;
use nix::{
    sched::{CloneFlags, CpuSet, sched_getcpu, sched_setaffinity, setns, unshare},
    unistd::Pid,
};

/// Runs a suite on a thread of its own, so that its namespace and affinity end with it.
pub fn on_one_cpu<T: Send + 'static>(suite: &str, measure: fn() -> Result<T>) -> Result<T> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "the {suite} suite loads BPF programs on this machine: run it as root, or name other suites"
    );
    let pinned = move || {
        let mut cpus = CpuSet::new();
        cpus.set(sched_getcpu()?)?;
        sched_setaffinity(Pid::from_raw(0), &cpus)?;
        measure()
    };
    thread::spawn(pinned).join().map_err(|_| anyhow!("the {suite} suite panicked"))?
}

pub fn machine() -> Result<String> {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo")?;
    let model = cpuinfo.lines().find_map(|line| line.strip_prefix("model name\t: "));
    let release = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    Ok(format!("{}, Linux {}", model.unwrap_or("unknown CPU"), release.trim()))
}

/// A cgroup for each class. They are below xtask's own, so its limits still hold in them.
pub struct Cgroups {
    home: PathBuf,
    /// Whether xtask's own cgroup is the root, whose sockets the programs treat as none.
    pub at_root: bool,
}

impl Cgroups {
    pub fn new() -> Result<Self> {
        let mounts = fs::read_to_string("/proc/mounts")?;
        let mut mounts = mounts.lines().map(|line| line.split(' ').collect::<Vec<_>>());
        let mount = mounts.find(|fields| fields.get(2) == Some(&"cgroup2"));
        let mount = mount.context("cgroup2 is not mounted")?[1];
        let own = fs::read_to_string("/proc/self/cgroup")?;
        let own = own.lines().find_map(|line| line.strip_prefix("0::/"));
        let home = Path::new(mount).join(own.context("this process has no cgroup2 cgroup")?);

        let cgroups = Self { at_root: home.metadata()?.ino() == 1, home };
        for path in [false, true].map(|batch| cgroups.path(batch)) {
            fs::create_dir(&path).with_context(|| format!("cannot make {}", path.display()))?;
        }
        Ok(cgroups)
    }

    fn path(&self, batch: bool) -> PathBuf {
        let class = if batch { "batch" } else { "online" };
        self.home.join(format!("colo-bench-{}-{class}", process::id()))
    }

    pub fn id(&self, batch: bool) -> Result<u64> {
        Ok(self.path(batch).metadata()?.ino())
    }

    /// Calls `work` in one class's cgroup. Sockets that it makes stay there.
    pub fn within<T>(&self, batch: bool, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let enter = |path: &Path| {
            fs::write(path.join("cgroup.procs"), "0")
                .with_context(|| format!("cannot enter {}", path.display()))
        };
        enter(&self.path(batch))?;
        let outcome = work();
        enter(&self.home)?;
        outcome
    }
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        for batch in [false, true] {
            let _ = fs::remove_dir(self.path(batch));
        }
    }
}

/// A network namespace with no name, so it cannot outlive xtask.
pub struct Netns(File);

impl Netns {
    /// Makes one, and moves this thread into it.
    pub fn new() -> Result<Self> {
        unshare(CloneFlags::CLONE_NEWNET).context("cannot make a network namespace")?;
        Ok(Self(File::open("/proc/thread-self/ns/net")?))
    }

    pub fn enter(&self) -> Result<()> {
        Ok(setns(&self.0, CloneFlags::CLONE_NEWNET)?)
    }

    /// Moves this thread in, and runs a script there.
    pub fn sh(&self, script: &str) -> Result<()> {
        self.enter()?;
        sh(script).map(drop)
    }

    /// How `ip` can name it.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", process::id(), self.0.as_raw_fd())
    }
}
