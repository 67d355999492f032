//! Keeps the agent's own threads off the cores that it has cleared for online work.

use std::fs;

use nix::{
    sched::{self, sched_getaffinity, sched_setaffinity},
    unistd::Pid,
};

use crate::cpuset::CpuSet;

/// Being the only idle ones, those cores are where the scheduler would otherwise wake the agent.
#[derive(Default)]
pub(crate) struct Aside {
    avoided: CpuSet,
    /// The CPUs that the agent was given.
    given: Option<sched::CpuSet>,
}

impl Aside {
    /// It is a courtesy, so what the kernel refuses, such as leaving no CPU, is let be.
    pub(crate) fn avoid(&mut self, cpus: CpuSet) {
        if cpus == self.avoided {
            return;
        }
        self.given = self.given.or(sched_getaffinity(Pid::from_raw(0)).ok());
        let Some(mut allowed) = self.given else { return };
        cpus.iter().for_each(|cpu| _ = allowed.unset(*cpu as usize));
        for thread in fs::read_dir("/proc/self/task").into_iter().flatten().flatten() {
            let name = fs::read_to_string(thread.path().join("comm")).unwrap_or_default();
            if !name.starts_with(super::nudge::THREAD_PREFIX)
                && let Ok(id) = thread.file_name().to_string_lossy().parse()
            {
                let _ = sched_setaffinity(Pid::from_raw(id), &allowed);
            }
        }
        self.avoided = cpus;
    }
}
