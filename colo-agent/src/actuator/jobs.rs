//! Makes and ends the cgroups of `colo run`. With no agent, `colo` does this itself.

mod service;

use std::{
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use colo_core::model::{
    BATCH_SLICE, Cgroup, cgroup,
    jobs::{Job, Place},
};
use zbus::zvariant::{Fd, Value};

pub(crate) use self::service::{forget_ended_services, start_service};
use super::{Enforcer, evict};
use crate::{
    actuator::cgroup::WriteCgroup,
    kernel::{
        cgroup::{Hierarchies, ReadCgroup},
        file::ignore_gone,
        process::{self, Task},
        systemd::{self, Manager},
        victim::Target,
    },
};

/// The first that takes a scope's processes as pidfds.
const SYSTEMD_WITH_PIDFDS: u32 = 255;
/// A process may fork before it has been moved, so moving a tree takes a few sweeps.
const MAX_SWEEPS: usize = 4;
const MAX_DESCENDANTS: usize = 1024;

/// A job to be started.
pub(crate) struct Launch<'a> {
    pub hierarchies: &'a Hierarchies,
    pub job: &'a Job,
    pub millicores: Option<u64>,
    /// The process that becomes the job, or whose resource limits a service takes.
    pub task: &'a Task,
}

impl Launch<'_> {
    fn properties(&self) -> Vec<(String, Value<'static>)> {
        let slice = cgroup::name(&self.job.place.path()).to_owned();
        let mut properties = vec![
            ("Description", Value::from("A batch job started by colo run")),
            ("Slice", slice.into()),
        ];
        properties.extend(self.job.memory_bytes().map(|bytes| ("MemoryMax", bytes.into())));
        properties
            .extend(self.millicores.map(|quota| ("CPUQuotaPerSecUSec", (quota * 1000).into())));
        properties.into_iter().map(|(name, value)| (name.into(), value)).collect()
    }

    fn start_scope(&self, manager: &Manager) -> Result<()> {
        let (mut properties, pid, path) = (self.properties(), self.task.stat.pid, self.job.path());
        properties.push(("CollectMode".into(), "inactive-or-failed".into()));
        properties.push(match self.job.place {
            Place::UserManager(_) => ("PIDs".into(), vec![pid.cast_unsigned()].into()),
            _ if manager.version() >= Some(SYSTEMD_WITH_PIDFDS) => {
                ("PIDFDs".into(), vec![Fd::from(self.task.pidfd())].into())
            }
            _ => ("PIDs".into(), vec![pid.cast_unsigned()].into()),
        });
        ensure!(self.task.lives(), "the process {pid} has ended");
        manager.start_transient(&self.job.unit(), properties)?;
        let deadline = Instant::now() + Duration::from_secs(5);
        let process = procfs::process::Process::new(pid)?;
        while !process.cgroups()?.into_iter().any(|group| group.pathname.ends_with(&path)) {
            ensure!(self.task.lives(), "the process {pid} has ended");
            ensure!(
                Instant::now() < deadline,
                "systemd did not start {path} in time: see its journal"
            );
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }

    fn roots(&self) -> impl Iterator<Item = &Path> {
        self.hierarchies.roots().chain(self.hierarchies.cpuset_v1.as_deref())
    }

    fn make_cgroup(&self) -> Result<()> {
        let path = self.job.path();
        ensure!(self.roots().next().is_some(), "no cgroup hierarchy is mounted: see `colo doctor`");
        for dir in self.roots().map(|root| root.join(&path)) {
            fs::create_dir_all(&dir).with_context(|| format!("cannot make {}", dir.display()))?;
        }
        if let Some(root) = &self.hierarchies.cpuset_v1 {
            let downwards =
                Vec::from_iter([path.as_str()].into_iter().chain(cgroup::ancestors(&path)));
            downwards.into_iter().rev().try_for_each(|path| inherit_cpuset(&root.join(path)))?;
        }
        self.take(self.task)
    }

    fn take(&self, task: &Task) -> Result<()> {
        ensure!(task.lives(), "the process {} has ended", task.stat.pid);
        let cgroups = self.roots().filter_map(|root| Cgroup::at(root.join(self.job.path())));
        let cgroups = Vec::from_iter(cgroups);
        ensure!(!cgroups.is_empty(), "the job's cgroup has vanished");
        cgroups
            .iter()
            .try_for_each(|cgroup| cgroup.write("cgroup.procs", &task.stat.pid.to_string()))
    }

    /// Moves those of the process's descendants that `may_move`.
    pub(super) fn take_descendants(&self, may_move: &dyn Fn(&Task) -> bool) {
        let path = self.job.path();
        for _ in 0..MAX_SWEEPS {
            let (mut pending, mut has_moved) = (process::children(self.task.stat.pid), false);
            for _ in 0..MAX_DESCENDANTS {
                let Some(pid) = pending.pop() else { break };
                let is_in = process::cgroup_of(pid).as_ref() == Some(&path);
                let is_moved = !is_in
                    && Task::open(pid)
                        .is_ok_and(|task| may_move(&task) && self.take(&task).is_ok());
                has_moved |= is_moved;
                if is_in || is_moved {
                    pending.extend(process::children(pid));
                }
            }
            if !has_moved {
                break;
            }
        }
    }

    /// Without systemd, the files are there once the agent has enabled their controllers.
    pub(super) fn write_limits(&self) -> Result<()> {
        let memory = self.job.memory_bytes().map(|bytes| ("memory.max", bytes.to_string()));
        let cpu = self.millicores.map(|quota| ("cpu.max", format!("{} 100000", quota * 100)));
        memory.into_iter().chain(cpu).try_for_each(|(file, value)| {
            let cgroup = self.hierarchies.unified.as_ref().and_then(|root| Cgroup::at(root.join(self.job.path())));
            let cgroup = cgroup.filter(|cgroup| cgroup.dir.join(file).exists());
            let lack = || format!("the job has no {file}: without systemd, a limit needs cgroup v2, and an agent that enforces");
            cgroup.with_context(lack)?.write(file, &value)
        })
    }

    /// For `colo run` while no agent runs. The next agent adopts the job.
    pub(crate) fn start_without_agent(&self) -> Result<()> {
        if let Place::UserManager(_) = self.job.place {
            let fix = "no agent is running, nor a systemd of your own: have root start colo-agent";
            return self.start_scope(&Manager::connect_as_user().context(fix)?);
        }
        match Manager::connect() {
            Some(manager) => self.start_scope(&manager),
            None => self.make_cgroup().and_then(|()| self.write_limits()),
        }
    }
}

impl Enforcer {
    /// Moves a process into a new job.
    pub(super) fn start_job(&mut self, launch: &Launch) -> Result<()> {
        if let Some(manager) = Manager::connect() {
            return launch.start_scope(&manager);
        }
        let path = launch.job.path();
        let around = || [path.as_str()].into_iter().chain(cgroup::ancestors(&path));
        let dirs = launch.roots().flat_map(|root| around().map(|path| root.join(path)));
        let new = Vec::from_iter(dirs.filter(|dir| !dir.exists()));
        self.journal.record(|originals| originals.made.extend(new.iter().cloned()))?;
        launch.make_cgroup()
    }

    /// Takes on the removal of the cgroups that `colo run` has made with neither agent nor systemd.
    pub(super) fn adopt_jobs<'a>(
        &mut self,
        hierarchies: &Hierarchies,
        jobs: impl Iterator<Item = &'a String>,
    ) {
        let roots = || hierarchies.roots().chain(hierarchies.cpuset_v1.as_deref());
        let made = &self.journal.originals().made;
        let jobs = jobs.filter(|path| cgroup::parent(path) == BATCH_SLICE);
        let dirs = jobs.flat_map(|path| roots().map(move |root| root.join(path)));
        let new: Vec<PathBuf> = dirs.filter(|dir| !made.contains(dir) && dir.exists()).collect();
        if !new.is_empty() && !systemd::is_booted() {
            let with_slices = || new.iter().flat_map(|dir| dir.ancestors().take(2).map(Into::into));
            let recorded = self.journal.record(|originals| originals.made.extend(with_slices()));
            self.note(recorded);
        }
    }

    /// Removes the cgroups of jobs that have ended. One that still runs is left in the journal.
    pub(super) fn reap_jobs(&mut self, keep_slice: bool) {
        let made = self.journal.originals().made.iter().rev();
        let made = made.filter(|dir| !(keep_slice && dir.ends_with(BATCH_SLICE)));
        for dir in made.cloned().collect::<Vec<_>>() {
            let removed = match Cgroup::at(dir.clone()) {
                None => Ok(()),
                Some(cgroup) if cgroup.is_populated() => continue,
                // What else is in a slice is not ours to remove.
                Some(_) if dir.extension().is_some_and(|kind| kind == "slice") => {
                    fs::remove_dir(&dir)
                }
                Some(cgroup) => remove_tree(&cgroup),
            };
            match removed {
                Ok(()) => self.journal.forget(|originals| _ = originals.made.remove(&dir)),
                Err(error) if error.kind() == ErrorKind::ResourceBusy => {}
                Err(error) => {
                    self.problems.push(format!("cannot remove {}: {error}", dir.display()))
                }
            }
        }
    }
}

/// `colo stop`. `cgroups` are the paths of the job and of its sessions.
pub(crate) fn stop_job<'a>(
    hierarchies: &Hierarchies,
    job: &Job,
    cgroups: impl Iterator<Item = &'a str>,
    is_forced: bool,
) -> Result<()> {
    let path = job.path();
    if job.is_service {
        service::stop(
            &Manager::connect().context("cannot reach systemd on the system bus")?,
            &job.unit(),
        );
    }
    let signalled = cgroups.filter(|own| is_forced || !job.is_service || *own != path);
    let mut cgroups =
        signalled.filter_map(|path| Cgroup::at(hierarchies.roots().next()?.join(path)));
    let (signal, wanted) = (if is_forced { libc::SIGKILL } else { libc::SIGTERM }, Arc::new(()));
    cgroups.try_for_each(|cgroup| {
        evict::signal(&Target::all(&cgroup), signal, &Arc::downgrade(&wanted))
    })
}

/// On cgroup v1 a new cpuset is empty, and can hold no process.
fn inherit_cpuset(dir: &Path) -> Result<()> {
    let [cgroup, parent] = [Some(dir), dir.parent()].map(|it| Cgroup::at(it?.into()));
    let (cgroup, parent) = cgroup.zip(parent).context("the job's cpuset has vanished")?;
    for file in ["cpuset.cpus", "cpuset.mems"] {
        if cgroup.read(file).is_some_and(|own| own.trim().is_empty()) {
            cgroup.write(file, &parent.read(file).unwrap_or_default())?;
        }
    }
    Ok(())
}

fn remove_tree(cgroup: &Cgroup) -> std::io::Result<()> {
    cgroup.children().iter().try_for_each(remove_tree)?;
    ignore_gone(fs::remove_dir(&cgroup.dir))
}
