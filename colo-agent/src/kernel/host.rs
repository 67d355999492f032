//! The host-wide scheduler settings that Colo changes for a while.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use colo_core::model::{CpuSet, Health, HostKnob};
use nix::{sched::sched_getaffinity, unistd::Pid};

use crate::kernel::file;

pub(crate) const SCHED_FEATURES: &str = "/sys/kernel/debug/sched/features";
pub(crate) const WRITEBACK_CPUS: &str = "/sys/bus/workqueue/devices/writeback/cpumask";
pub(crate) const NO_SIS_UTIL: &str = "NO_SIS_UTIL";

/// Colo never mounts it, so that hiding it keeps the agent off the host's scheduler.
pub(crate) fn has_debugfs() -> bool {
    Path::new(SCHED_FEATURES).parent().is_some_and(Path::exists)
}

/// `None` while transparent huge pages are off.
pub(crate) fn khugepaged() -> Result<Option<Pid>> {
    let threads = file::try_read("/proc/2/task/2/children")?.unwrap_or_default();
    for pid in threads.split_whitespace() {
        if file::try_read(format!("/proc/{pid}/comm"))?.is_some_and(|it| it == "khugepaged\n") {
            return Ok(Some(Pid::from_raw(pid.parse()?)));
        }
    }
    Ok(None)
}

/// What a machine loses when [`HostKnob::SisUtil`] cannot be set.
pub(crate) fn without_idle_search(cause: &str) -> Health {
    Health::degraded(
        format!(
            "batch can make the kernel stop searching for an idle CPU, and is confined and \
             throttled in its place, since {cause}"
        ),
        "mount debugfs at /sys/kernel/debug, on a kernel that is not locked down",
    )
}

pub(crate) fn read(knob: HostKnob) -> Result<String> {
    let read = |path| fs::read_to_string(path).with_context(|| format!("cannot read {path}"));
    match knob {
        HostKnob::SisUtil => {
            ensure!(has_debugfs(), "debugfs is not mounted at /sys/kernel/debug");
            let features = read(SCHED_FEATURES)?;
            let own = features.split_whitespace().find(|word| word.ends_with("SIS_UTIL"));
            Ok(own.context("this kernel has no SIS_UTIL")?.into())
        }
        HostKnob::WritebackCpus => Ok(CpuSet::from_mask(&read(WRITEBACK_CPUS)?)?.to_string()),
        HostKnob::KhugepagedCpus => {
            let cpus = sched_getaffinity(khugepaged()?.context("khugepaged does not run")?)?;
            let all = 0..u32::try_from(nix::sched::CpuSet::count())?;
            let cpus: CpuSet = all.filter(|cpu| cpus.is_set(*cpu as usize) == Ok(true)).collect();
            Ok(cpus.to_string())
        }
    }
}
