//! Enables controllers above the cgroups that need them, and disables them again.

use std::collections::BTreeSet;

use anyhow::Result;
use colo_core::model::{Cgroup, CpuSet, Event};
use nix::{
    sched::{sched_getaffinity, sched_setaffinity},
    unistd::Pid,
};

use super::Enforcer;
use crate::{
    actuator::cgroup::WriteCgroup,
    kernel::{
        cgroup::ReadCgroup,
        cores::{self, cpu_list},
    },
};

pub(super) const SUBTREE: &str = "cgroup.subtree_control";

pub(super) type Pins = Vec<(Pid, nix::sched::CpuSet)>;

impl Enforcer {
    /// Gives the children of `cgroup` a controller's files.
    pub(super) fn delegate(&mut self, cgroup: &Cgroup, controller: &str) -> Result<()> {
        if cgroup.try_lists(SUBTREE, controller)? {
            return Ok(());
        }
        self.journal.record(|originals| {
            originals.delegated.extend([(cgroup.clone(), controller.into())]);
        })?;
        self.switch(cgroup, '+', controller)?;
        self.controllers_enabled += 1;
        let message = format!("enabled the {controller} controller below {}", cgroup.dir.display());
        self.log.record(Event::action(message).because("a workload there needs it"));
        Ok(())
    }

    /// Disables a controller wherever Colo enabled it, but for `wanted`.
    pub(super) fn release_controller(&mut self, controller: &str, wanted: &BTreeSet<Cgroup>) {
        // Children first: a controller cannot be taken from a cgroup that passes it on.
        let saved = self.journal.originals().delegated.iter().rev();
        let unwanted =
            saved.filter(|(cgroup, name)| name == controller && !wanted.contains(cgroup));
        for entry in unwanted.cloned().collect::<Vec<_>>() {
            let cgroup = &entry.0;
            if self.journal.originals().has_setting_below(cgroup, controller) {
                // It could not be put back. Try both again in the next pass.
                continue;
            }
            let Some(is_on) = self.note(cgroup.try_lists(SUBTREE, controller)) else { continue };
            if is_on && cgroup.exists() {
                let dir = cgroup.dir.display();
                let Some(is_used) = self.note(is_used_below(cgroup, controller)) else { continue };
                if is_used {
                    let message = format!("left the {controller} controller enabled below {dir}");
                    self.log.record(Event::action(message).because("others have come to use it"));
                } else {
                    let switched = self.switch(cgroup, '-', controller);
                    if self.note(switched).is_none() {
                        continue;
                    }
                    let message = format!("disabled the {controller} controller below {dir}");
                    self.log.record(Event::action(message));
                }
            } else {
                self.repin(cgroup, controller);
            }
            if controller == "cpuset" {
                self.pins.remove(cgroup);
            }
            self.journal.forget(|originals| _ = originals.delegated.remove(&entry));
        }
    }

    /// Before Linux 6.2, switching cpuset on or off unpins every thread below, so they are pinned again.
    fn switch(&mut self, cgroup: &Cgroup, sign: char, controller: &str) -> Result<()> {
        let write = || cgroup.write(SUBTREE, &format!("{sign}{controller}"));
        if controller != "cpuset" {
            return write();
        }
        if sign == '+' {
            self.repin(cgroup, controller);
        }
        let threads = cgroup.try_threads()?.into_iter().map(Pid::from_raw);
        let mut pins: Pins =
            threads.filter_map(|it| Some((it, sched_getaffinity(it).ok()?))).collect();
        write()?;
        pins.retain(|(thread, cpus)| sched_getaffinity(*thread).is_ok_and(|now| now != *cpus));
        self.pins.insert(cgroup.clone(), pins);
        self.repin(cgroup, controller);
        Ok(())
    }

    /// Also mends what another has undone by switching cpuset off, as systemd does at a reload.
    fn repin(&self, cgroup: &Cgroup, controller: &str) {
        let pins = self.pins.get(cgroup).filter(|_| controller == "cpuset");
        for (thread, cpus) in pins.into_iter().flatten() {
            // It fails only if the thread has ended.
            let _ = sched_setaffinity(*thread, cpus);
        }
    }
}

/// Whether taking the controller away would discard a setting.
fn is_used_below(parent: &Cgroup, controller: &str) -> Result<bool> {
    // Each file, with how it starts while nobody has set it. An empty one is unset too.
    let files: &[_] = match controller {
        "cpuset" => &[("cpuset.mems", None)],
        "memory" => &[
            ("memory.high", Some("max")),
            ("memory.max", Some("max")),
            ("memory.swap.max", Some("max")),
            ("memory.zswap.max", Some("max")),
            ("memory.min", Some("0")),
            ("memory.low", Some("0")),
            ("memory.oom.group", Some("0")),
        ],
        "io" => &[("io.max", None), ("io.latency", None)],
        _ => &[("cpu.max", Some("max"))],
    };
    for child in parent.try_children()? {
        let mut is_used = child.try_lists(SUBTREE, controller)?;
        for (file, unset) in files {
            let text = child.try_read(file)?.unwrap_or_default();
            is_used |= !text.is_empty() && unset.is_none_or(|unset| !text.starts_with(unset));
        }
        is_used |= match controller {
            "cpuset" => child.try_read("cpuset.cpus")?.is_some_and(|own| narrows(&own, parent)),
            "io" => child.try_read("io.weight")?.is_some_and(|it| it != "default 100"),
            "cpu" => child.try_rank()?.is_some_and(|rank| rank != child.default_rank()),
            _ => false,
        };
        if is_used {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Whether a child's list of CPUs leaves out some that it would otherwise use.
fn narrows(list: &str, parent: &Cgroup) -> bool {
    let own: CpuSet = list.parse().unwrap_or_default();
    let usual = |all: CpuSet| all.without(&cpu_list("isolated"));
    !own.is_empty() && cores::effective(parent).is_none_or(|all| !usual(all).is_subset(&own))
}
