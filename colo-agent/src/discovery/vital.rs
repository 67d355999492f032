//! The processes that must never be batch, and the cgroups that they are in.

use std::{fs, os::unix::fs::MetadataExt};

use colo_core::{
    config::SYSTEM_SERVICES,
    model::{cgroup, jobs::is_job_name},
};
use procfs::process::Process;

use crate::kernel::process::DAEMONS;

/// Each vital process, as its cgroup's path and what to call it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Vitals(pub(super) Vec<(String, String)>);

impl Vitals {
    /// Reads every process's name, so it is for when rules or workloads change, not for each tick.
    pub(crate) fn scan() -> Self {
        let pid_namespace =
            |pid: &str| Some(fs::metadata(format!("/proc/{pid}/ns/pid")).ok()?.ino());
        let ours = pid_namespace("self");
        let mut found = vec![("1".to_owned(), "PID 1".to_owned())];
        found.push((std::process::id().to_string(), "the Colo agent".into()));
        for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
            let Ok(pid) = entry.file_name().into_string() else { continue };
            if pid.bytes().all(|byte| byte.is_ascii_digit())
                && let Ok(comm) = fs::read_to_string(entry.path().join("comm"))
                && DAEMONS.contains(&comm.trim_end())
                // Any user can name a process sshd, and a container may run its own.
                && entry.metadata().is_ok_and(|metadata| metadata.uid() == 0)
                && pid_namespace(&pid).is_none_or(|theirs| Some(theirs) == ours)
            {
                let name = format!("{} (pid {pid})", comm.trim_end());
                found.push((pid, name));
            }
        }
        let cgroups = found.into_iter().flat_map(|(pid, name)| {
            let groups = pid.parse().ok().and_then(|pid| Process::new(pid).ok()?.cgroups().ok());
            let groups = groups.into_iter().flatten();
            groups
                .filter(|group| {
                    group.hierarchy == 0 || group.controllers.iter().any(|c| c == "cpu")
                })
                .map(move |group| (group.pathname.trim_start_matches('/').to_owned(), name.clone()))
                // A job may bring an sshd of its own, as MPI does.
                .filter(|(path, _)| !path.split('/').any(is_job_name))
        });
        Self(
            cgroups.chain(SYSTEM_SERVICES.map(|(path, name)| (path.into(), name.into()))).collect(),
        )
    }

    /// A vital process in `path` or below it.
    pub(crate) fn within(&self, path: &str) -> Option<&str> {
        let mut all = self.0.iter();
        all.find(|(cgroup, _)| cgroup::is_within(cgroup, path)).map(|(_, name)| name.as_str())
    }
}
