//! The cgroups of `colo run`.

use std::{
    fs,
    io::ErrorKind,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use colo_common::units::Level;
use colo_core::model::{BATCH_SLICE, Cgroup, cgroup, jobs::job_name};
use procfs::process::Process;

use super::Enforcer;
use crate::{
    actuator::cgroup::WriteCgroup,
    kernel::{
        cgroup::{Hierarchies, ReadCgroup},
        file::ignore_gone,
        systemd::Manager,
    },
};

impl Enforcer {
    /// Moves a process into a new cgroup in the batch slice, and returns that cgroup's path.
    pub(super) fn start_job(
        &mut self,
        hierarchies: &Hierarchies,
        pid: i32,
        level: Level,
        program: Option<&str>,
    ) -> Result<String> {
        // The pid alone could name a job whose children outlived it.
        let process = Process::new(pid).context("cannot find the calling process")?;
        let started = process.stat().context("cannot find the calling process")?.starttime;
        let path =
            format!("{BATCH_SLICE}/{}", job_name(level, &format!("{pid}-{started}"), program));

        if let Some(manager) = Manager::connect() {
            manager.start_scope(cgroup::name(&path), BATCH_SLICE, pid.cast_unsigned())?;
            return wait_for_move(&process, &path).map(|()| path);
        }
        let roots: Vec<&Path> =
            hierarchies.roots().chain(hierarchies.cpuset_v1.as_deref()).collect();
        ensure!(!roots.is_empty(), "no cgroup hierarchy is mounted: see `colo doctor`");
        let dirs = roots.iter().flat_map(|root| [root.join(BATCH_SLICE), root.join(&path)]);
        let new: Vec<_> = dirs.filter(|dir| !dir.exists()).collect();
        self.journal.record(|originals| originals.made.extend(new.iter().cloned()))?;
        for dir in &new {
            // Two controllers may share a hierarchy.
            fs::create_dir_all(dir).with_context(|| format!("cannot make {}", dir.display()))?;
        }
        if let Some(root) = &hierarchies.cpuset_v1 {
            [BATCH_SLICE, &path].into_iter().try_for_each(|it| inherit_cpuset(&root.join(it)))?;
        }
        for root in roots {
            let cgroup = Cgroup::at(root.join(&path)).context("the job's cgroup has vanished")?;
            cgroup.write("cgroup.procs", &pid.to_string())?;
        }
        Ok(path)
    }

    /// Removes the cgroups of jobs that have ended. One that still runs is left in the journal.
    pub(super) fn reap_jobs(&mut self, keep_slice: bool) {
        let made = self.journal.originals().made.iter().rev();
        let made = made.filter(|dir| !(keep_slice && dir.ends_with(BATCH_SLICE)));
        for dir in made.cloned().collect::<Vec<_>>() {
            let removed = match Cgroup::at(dir.clone()) {
                None => Ok(()),
                Some(cgroup) if cgroup.is_populated() => continue,
                // What else is in the slice is not ours to remove.
                Some(_) if dir.ends_with(BATCH_SLICE) => fs::remove_dir(&dir),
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

fn wait_for_move(process: &Process, path: &str) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(5);
    while !process.cgroups()?.into_iter().any(|group| group.pathname.ends_with(path)) {
        ensure!(Instant::now() < deadline, "systemd did not start {path} in time: see its journal");
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(())
}

fn remove_tree(cgroup: &Cgroup) -> std::io::Result<()> {
    cgroup.children().iter().try_for_each(remove_tree)?;
    ignore_gone(fs::remove_dir(&cgroup.dir))
}
