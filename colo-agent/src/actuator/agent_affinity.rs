//! Keeps the agent's own threads out of online work's way.

use std::fs;

use colo_core::model::CpuSet;
use nix::{
    sched::{self, sched_getaffinity, sched_setaffinity},
    unistd::Pid,
};

/// Longer than the kernel's own, which is 3 ms at most.
const SLICE_NS: u64 = 10_000_000;

/// Being the only idle ones, the cores that are cleared for online work are where the scheduler
/// would otherwise wake the agent.
#[derive(Default)]
pub(crate) struct AgentAffinity {
    avoided: CpuSet,
    /// The CPUs that the agent was given.
    given: Option<sched::CpuSet>,
}

impl AgentAffinity {
    /// Since Linux 6.12 a task that wakes preempts one with a longer time slice. So with a long one
    /// the agent keeps its share of a CPU, and a service that wakes can go first. Threads
    /// that start later inherit it, and earlier kernels ignore it.
    pub(crate) fn set_sched_slice() {
        let Some(own) = own_attributes().filter(|it| it.sched_policy == 0) else { return };
        let longer = libc::sched_attr { sched_runtime: SLICE_NS, ..own };
        // SAFETY: the struct states its own size.
        unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const longer, 0) };
    }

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
            if !name.starts_with(super::kick::THREAD_PREFIX)
                && let Ok(id) = thread.file_name().to_string_lossy().parse()
            {
                let _ = sched_setaffinity(Pid::from_raw(id), &allowed);
            }
        }
        self.avoided = cpus;
    }
}

fn own_attributes() -> Option<libc::sched_attr> {
    // SAFETY: the struct is all integers, and the kernel writes no more than the size given.
    unsafe {
        let mut own: libc::sched_attr = std::mem::zeroed();
        let outcome = libc::syscall(libc::SYS_sched_getattr, 0, &raw mut own, size_of_val(&own), 0);
        (outcome == 0).then_some(own)
    }
}

#[test]
fn the_slice_is_inherited_and_leaves_the_nice_value() {
    // SAFETY: the call takes no pointer, and acts on this test's thread alone.
    unsafe { libc::nice(1) };
    let before = own_attributes().unwrap();
    AgentAffinity::set_sched_slice();
    let after = std::thread::spawn(own_attributes).join().unwrap().unwrap();
    assert_eq!((after.sched_policy, after.sched_nice), (before.sched_policy, before.sched_nice));
    // A kernel that has no slices reports 0.
    let is_left = before.sched_runtime == 0 || before.sched_policy != 0;
    assert_eq!(after.sched_runtime, if is_left { before.sched_runtime } else { SLICE_NS });
}
