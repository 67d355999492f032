//! Makes, sets and removes Colo's resctrl groups.
//!
//! Threads are taken only from the default group, and removing a group returns its threads there.
//! So the journal needs the groups, each with its base shares, and no thread.

mod threads;

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
};

use anyhow::{Error, Result, anyhow};
use colo_common::units::Level;
use colo_core::model::{Event, Health};

pub(super) use self::threads::TaskAssignments;
use super::Enforcer;
use crate::{
    actuator::CacheGroups,
    kernel::resctrl::{self, Filesystem, Schemata, group_name},
};

impl Enforcer {
    /// Returns the health of each job, by path.
    pub(crate) fn apply_cache(
        &mut self,
        fs: &dyn Filesystem,
        CacheGroups { plan, jobs, audit }: CacheGroups,
    ) -> BTreeMap<String, Health> {
        let mut assignments = std::mem::take(&mut self.assignments);
        audit.into_iter().for_each(|listed| assignments.audit(listed));
        // First, since a new group may need the id of an old one.
        let mut present = self.remove_groups(fs, |group| !plan.groups.contains_key(&group));
        let bases = plan.groups.iter().map(|(group, it)| (*group, it.base.clone()));
        let bases: BTreeMap<_, _> = bases.collect();
        let saved = &self.journal.originals().cache_groups;
        let recorded = if bases.iter().all(|(group, base)| saved.get(group) == Some(base)) {
            Ok(())
        } else {
            self.journal.record(|originals| originals.cache_groups.extend(bases))
        };

        let mut failed = BTreeMap::new();
        for (&group, wanted) in &plan.groups {
            let mut apply = || {
                if !present.contains(&group) {
                    self.make_group(fs, group)?;
                    present.insert(group);
                    assignments.vacate(group);
                }
                self.set_schemata(fs, group, &wanted.schemata, &wanted.reason)
            };
            let failure = match &recorded {
                Ok(()) => apply().err().map(|error| Health::failed(&error)),
                Err(error) => Some(Health::failed(error)),
            };
            failed.extend(failure.map(|failure| (group, failure)));
        }
        let group_for = |level| plan.group_for(level).filter(|group| present.contains(group));
        let mut health = self.follow_threads(fs, &jobs, group_for, &mut assignments);
        self.assignments = assignments;
        for job in jobs {
            if let Some(failure) = plan.group_for(job.level).and_then(|group| failed.get(&group)) {
                health.insert(job.path, failure.clone());
            }
        }
        health
    }

    pub(crate) fn wants_cache_audit(&self) -> bool {
        self.assignments.wants_audit
    }

    /// Returns tightened groups to their base shares.
    pub(crate) fn relax_cache(&mut self, fs: &dyn Filesystem) {
        let present = self.note(resctrl::own_groups(fs)).unwrap_or_default();
        for (group, base) in self.journal.originals().cache_groups.clone() {
            if present.contains(&group) {
                let outcome = self.set_schemata(fs, group, &base, "no agent is left to relax it");
                self.note(outcome);
            }
        }
    }

    /// With no filesystem there are no groups: unmounting it removes them.
    pub(crate) fn release_cache(&mut self, fs: Option<&dyn Filesystem>) {
        self.assignments = <_>::default();
        match fs {
            Some(fs) => drop(self.remove_groups(fs, |_| true)),
            None => self.forget_groups(|_| true),
        }
    }

    /// Returns those that are left. The name tells which are Colo's, should the journal be lost.
    fn remove_groups(
        &mut self,
        fs: &dyn Filesystem,
        unwanted: impl Fn(Level) -> bool,
    ) -> BTreeSet<Level> {
        let Some(mut present) = self.note(resctrl::own_groups(fs)) else { return BTreeSet::new() };
        present.retain(|&group| {
            if !unwanted(group) {
                return true;
            }
            let name = group_name(group);
            let outcome = crate::kernel::file::ignore_gone(fs.remove(&name));
            let outcome = outcome.map_err(|error| refusal(fs, &format!("remove {name}"), &error));
            if outcome.is_ok() {
                self.log.record(Event::action(format!(
                    "removed the resctrl group {name}, and returned its threads to the default one"
                )));
            }
            self.note(outcome).is_none()
        });
        self.forget_groups(|group| unwanted(group) && !present.contains(&group));
        present
    }

    fn forget_groups(&mut self, gone: impl Fn(Level) -> bool) {
        if self.journal.originals().cache_groups.keys().any(|group| gone(*group)) {
            self.journal.forget(|originals| originals.cache_groups.retain(|it, _| !gone(*it)));
        }
    }

    fn make_group(&self, fs: &dyn Filesystem, group: Level) -> Result<()> {
        let name = group_name(group);
        fs.make(&name).map_err(|error| refusal(fs, &format!("make {name}"), &error))?;
        self.log.record(Event::action(format!("made the resctrl group {name}")));
        Ok(())
    }

    fn set_schemata(
        &self,
        fs: &dyn Filesystem,
        group: Level,
        wanted: &Schemata,
        reason: &str,
    ) -> Result<()> {
        let changes = wanted.changes_to(&resctrl::schemata_of(fs, group)?);
        if !changes.0.is_empty() {
            let name = group_name(group);
            // The kernel takes all of a write or none, and wants the last newline.
            fs.write(&format!("{name}/schemata"), &(changes.lines().join("\n") + "\n"))
                .map_err(|error| refusal(fs, &format!("set {name} to {changes}"), &error))?;
            let event = Event::action(format!("set the resctrl group {name} to {changes}"));
            self.log.record(event.because(reason));
        }
        Ok(())
    }

    /// One whose journal is in `dir`, and which needs no lock.
    #[cfg(test)]
    pub(crate) fn for_cache_tests(dir: &std::path::Path) -> Self {
        Self::with(super::Journal::open(dir).unwrap(), <_>::default())
    }
}

/// Adds the kernel's own explanation, which says more than its error number.
fn refusal(fs: &dyn Filesystem, attempt: &str, error: &io::Error) -> Error {
    // Other errors arise before resctrl is asked, and leave it with an earlier explanation.
    let explained = [libc::EINVAL, libc::ENOSPC, libc::EBUSY, libc::EPERM];
    let status = error.raw_os_error().filter(|number| explained.contains(number));
    let status = status.and_then(|_| fs.read("info/last_cmd_status").ok());
    match status.as_deref().map(str::trim).filter(|status| *status != "ok") {
        Some(status) => anyhow!("resctrl refused to {attempt}: {}", status.replace('\n', "; ")),
        None => anyhow!("resctrl refused to {attempt}: {error}"),
    }
}
