//! Enables controllers above the cgroups that need them, and disables them again.

use std::collections::BTreeSet;

use anyhow::Result;
use nix::{
    sched::{sched_getaffinity, sched_setaffinity},
    unistd::Pid,
};

use super::Enforcer;
use crate::{cgroup::Cgroup, report::events::Event};

const SUBTREE: &str = "cgroup.subtree_control";

impl Enforcer {
    /// Gives the children of `cgroup` a controller's files.
    pub(super) fn delegate(&mut self, cgroup: &Cgroup, controller: &str) -> Result<()> {
        if cgroup.lists(SUBTREE, controller) {
            return Ok(());
        }
        self.journal.record(|originals| {
            originals.delegated.extend([(cgroup.clone(), controller.into())]);
        })?;
        switch(cgroup, '+', controller)?;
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
            if cgroup.exists() && cgroup.lists(SUBTREE, controller) {
                let dir = cgroup.dir.display();
                if cgroup.children().iter().any(|child| relies_on(child, controller)) {
                    let message = format!("left the {controller} controller enabled below {dir}");
                    self.log.record(Event::action(message).because("others have come to use it"));
                } else if self.note(switch(cgroup, '-', controller)).is_some() {
                    let message = format!("disabled the {controller} controller below {dir}");
                    self.log.record(Event::action(message));
                } else {
                    continue;
                }
            }
            self.journal.forget(|originals| _ = originals.delegated.remove(&entry));
        }
    }
}

/// Before Linux 6.2, switching cpuset on or off unpins every thread below, so they are pinned again.
fn switch(cgroup: &Cgroup, sign: char, controller: &str) -> Result<()> {
    let threads = if controller == "cpuset" { cgroup.threads() } else { BTreeSet::new() };
    let threads = threads.into_iter().map(Pid::from_raw);
    let pins: Vec<_> = threads.filter_map(|it| Some((it, sched_getaffinity(it).ok()?))).collect();
    cgroup.write(SUBTREE, &format!("{sign}{controller}"))?;
    for (thread, cpus) in pins {
        if sched_getaffinity(thread).is_ok_and(|now| now != cpus) {
            // It fails only if the thread has ended.
            let _ = sched_setaffinity(thread, &cpus);
        }
    }
    Ok(())
}

/// Whether taking the controller away would discard a setting.
fn relies_on(cgroup: &Cgroup, controller: &str) -> bool {
    let differs =
        |file, default: &str| cgroup.read(file).is_some_and(|it| !it.starts_with(default));
    let is_set = |file| cgroup.read(file).is_some_and(|it| !it.is_empty());
    cgroup.lists(SUBTREE, controller)
        || match controller {
            "cpuset" => {
                let every = super::knobs::every_cpu();
                is_set("cpuset.mems")
                    || (is_set("cpuset.cpus") && cgroup.read("cpuset.cpus") != Some(every))
            }
            _ => {
                cgroup.rank().is_some_and(|rank| rank != cgroup.default_rank())
                    || differs("cpu.max", "max")
            }
        }
}
