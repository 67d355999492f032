//! Sets host-wide scheduler settings, and gives them back as the operator last wanted them.

use std::{collections::BTreeMap, fs};

use anyhow::{Context, Result};
use colo_core::{
    model::{CpuSet, Event, HostKnob},
    policy::measures::HostPlan,
};
use nix::sched::sched_setaffinity;

use super::{Enforcer, journal::SavedValue};
use crate::kernel::host;

impl Enforcer {
    /// Makes these the only host-wide settings that this enforcer holds. Returns what failed.
    pub(super) fn apply_host(&mut self, plan: &HostPlan) -> BTreeMap<HostKnob, String> {
        let mut unwanted = self.journal.originals().host.clone();
        unwanted.retain(|knob, _| !plan.contains_key(knob));
        for (knob, saved) in unwanted {
            let released = self.release_host(knob, &saved);
            self.note(released.with_context(|| format!("cannot put back {}", knob.name())));
        }
        let failures = plan.iter().filter_map(|(knob, (value, evidence))| {
            Some((*knob, format!("{:#}", self.set_host(*knob, value, evidence).err()?)))
        });
        failures.collect()
    }

    fn set_host(&mut self, knob: HostKnob, value: &str, evidence: &str) -> Result<()> {
        let before = host::read(knob)?;
        if before == value {
            return Ok(());
        }
        let earlier = self.journal.originals().host.get(&knob);
        let original = earlier.map_or(before.clone(), |saved| saved.original_given(&before));
        let saved = SavedValue { original, applied: value.into(), before };
        self.journal.record(|originals| _ = originals.host.insert(knob, saved.clone()))?;
        write(knob, value)?;
        let settled = SavedValue { before: value.into(), ..saved };
        self.journal.forget(|originals| _ = originals.host.insert(knob, settled));
        self.log.record(Event::action(format!("set {} to {value}", knob.name())).because(evidence));
        Ok(())
    }

    fn release_host(&mut self, knob: HostKnob, saved: &SavedValue) -> Result<()> {
        // A thread that has ended took its affinity with it.
        if knob != HostKnob::KhugepagedCpus || host::khugepaged()?.is_some() {
            let current = host::read(knob)?;
            let original = saved.original_given(&current);
            if current != original {
                write(knob, &original)?;
                self.log.record(Event::action(format!("put {} back to {original}", knob.name())));
            }
        }
        self.journal.forget(|originals| _ = originals.host.remove(&knob));
        Ok(())
    }
}

fn write(knob: HostKnob, value: &str) -> Result<()> {
    let write =
        |path, text: &str| fs::write(path, text).with_context(|| format!("cannot write {path}"));
    match knob {
        HostKnob::SisUtil => write(host::SCHED_FEATURES, value),
        HostKnob::WritebackCpus => write(host::WRITEBACK_CPUS, &value.parse::<CpuSet>()?.to_mask()),
        HostKnob::KhugepagedCpus => {
            let mut cpus = nix::sched::CpuSet::new();
            value.parse::<CpuSet>()?.iter().try_for_each(|cpu| cpus.set(*cpu as usize))?;
            let thread = host::khugepaged()?.context("khugepaged does not run")?;
            sched_setaffinity(thread, &cpus).context("cannot set the affinity of khugepaged")
        }
    }
}
