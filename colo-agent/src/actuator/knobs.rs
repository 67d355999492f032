//! Sets cgroup files, and gives them back as their owners last wanted them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use colo_core::{
    model::{Cgroup, CpuSet, Event, Health, Knob, Knobs},
    policy::suppression,
};

use super::{Enforcer, controllers::SUBTREE, journal::SavedKnob};
use crate::{
    actuator::cgroup::WriteCgroup,
    kernel::{
        cgroup::ReadCgroup,
        cores::{self, cpu_list},
        knob_reader::Reader,
    },
};

const CPUSET: &str = "cpuset";
const MAX_TOLD_ALIKE: usize = 8;

/// What cgroup v1 leaves of a list of CPUs when some go offline, and all that it then accepts.
fn still_online(list: &str) -> Option<String> {
    let cpus: CpuSet = list.parse().ok()?;
    let left: CpuSet = cpus.intersection(&cpu_list("online")).copied().collect();
    (!left.is_empty()).then(|| left.to_string())
}

/// Whether the kernel would not take a list of CPUs. After any other error the same is tried again.
fn is_refusal(error: &anyhow::Error) -> bool {
    let code = error.downcast_ref().and_then(std::io::Error::raw_os_error);
    matches!(code, Some(libc::EINVAL | libc::ERANGE | libc::ENOSPC))
}

/// One write. `setting` is `None` for a knob that goes back to its owner.
struct Change<'a> {
    saved: SavedKnob,
    setting: Option<&'a colo_core::model::Setting>,
}

impl Change<'_> {
    /// Burst may never exceed quota, so a shrinking burst goes first and a growing one last.
    fn turn(&self) -> u8 {
        let micros = |text: &str| text.parse::<u64>().ok();
        match self.saved.knob {
            Knob::Burst if micros(&self.saved.applied) < micros(&self.saved.before) => 0,
            Knob::Burst => 2,
            _ => 1,
        }
    }
}

impl Enforcer {
    /// The value that a knob would have without Colo, given what it has now.
    pub(super) fn original_given(&self, cgroup: &Cgroup, knob: Knob, current: String) -> String {
        let saved = self.journal.originals().knobs.get(&SavedKnob::key(cgroup, knob));
        let is_ours = |it: &&SavedKnob| {
            current == it.applied
                || current == it.before
                || (knob == Knob::Cpus && still_online(&it.applied).is_some_and(|it| it == current))
        };
        match saved.filter(is_ours) {
            Some(saved) => saved.original.clone(),
            None => current,
        }
    }

    /// Makes these the only knobs that this enforcer holds. Returns, by workload, what failed.
    pub(super) fn apply_knobs(&mut self, plan: &Knobs) -> BTreeMap<String, Health> {
        self.apply_knobs_keeping(plan, BTreeSet::new())
    }

    /// The same, but leaves the cpuset controller enabled for the next confinement. Switching it
    /// migrates every task below, and holds up `fork` meanwhile.
    pub(super) fn apply_knobs_keeping_cpusets(&mut self, plan: &Knobs) -> BTreeMap<String, Health> {
        let enabled = self.journal.originals().delegated.iter().filter(|(_, name)| name == CPUSET);
        let enabled = enabled.map(|(cgroup, _)| cgroup).filter(|it| it.lists(SUBTREE, CPUSET));
        self.apply_knobs_keeping(plan, enabled.cloned().collect())
    }

    fn apply_knobs_keeping(
        &mut self,
        plan: &Knobs,
        mut delegated: BTreeSet<Cgroup>,
    ) -> BTreeMap<String, Health> {
        let mut failed = BTreeMap::new();
        for ((cgroup, _), setting) in plan.iter().filter(|((_, knob), _)| *knob == Knob::Cpus) {
            let above = cgroup.ancestors();
            if let Err(error) = above.iter().try_for_each(|above| self.delegate(above, CPUSET)) {
                failed.insert(setting.workload.clone(), Health::failed(&error));
            }
            delegated.extend(above);
        }
        self.set_knobs(plan, &|_| true, &mut failed);
        self.release_controller(CPUSET, &delegated);
        failed
    }

    /// Enables a controller in the `delegate` cgroups and nowhere else of Colo's doing, and makes
    /// `plan` the only files of it that this enforcer holds. Returns, by workload, what failed.
    pub(super) fn apply_controller(
        &mut self,
        controller: &str,
        delegate: &BTreeSet<Cgroup>,
        plan: &Knobs,
    ) -> BTreeMap<String, Health> {
        let mut failed = BTreeMap::new();
        for above in delegate {
            let Err(error) = self.delegate(above, controller) else { continue };
            let below = plan.iter().filter(|((it, _), _)| it.dir.starts_with(&above.dir));
            for (_, setting) in below.filter(|((it, _), _)| it != above && it.exists()) {
                failed.entry(setting.workload.clone()).or_insert_with(|| Health::failed(&error));
            }
        }
        self.set_knobs(plan, &|knob| knob.controller() == controller, &mut failed);
        self.release_controller(controller, delegate);
        failed
    }

    /// Gives back the knobs in `scope` that are held but not in `plan`.
    fn set_knobs(
        &mut self,
        plan: &Knobs,
        scope: &dyn Fn(Knob) -> bool,
        failed: &mut BTreeMap<String, Health>,
    ) {
        let mut changes = self.changes(plan, scope, failed);
        changes.sort_by_cached_key(|change| (change.turn(), change.saved.cgroup.dir.clone()));
        let recorded = self.journal.record(|originals| {
            for Change { saved, .. } in changes.iter().filter(|it| it.setting.is_some()) {
                originals.knobs.insert(SavedKnob::key(&saved.cgroup, saved.knob), saved.clone());
            }
        });
        let mut events = Vec::new();
        for Change { saved, setting } in changes {
            let Some(setting) = setting else {
                self.release_knob(&saved, &mut events);
                continue;
            };
            let written = recorded
                .as_ref()
                .map_err(Health::failed)
                .and_then(|()| self.write(&saved).map_err(|error| Health::failed(&error)));
            match written {
                Ok(()) => {
                    if !saved.knob.is_restless() || saved.before == saved.original {
                        let event = Event::action(&setting.action).because(&setting.evidence);
                        events.push(event.about(&setting.workload));
                    }
                    // From now on, the earlier value can only be the owner's doing.
                    let key = SavedKnob::key(&saved.cgroup, saved.knob);
                    let settled = SavedKnob { before: saved.applied.clone(), ..saved };
                    self.journal.forget(|originals| _ = originals.knobs.insert(key, settled));
                }
                Err(cause) if saved.cgroup.exists() => {
                    failed.entry(setting.workload.clone()).or_insert(cause);
                }
                Err(_) => {}
            }
        }
        self.tell(events);
    }

    fn changes<'a>(
        &mut self,
        plan: &'a Knobs,
        scope: &dyn Fn(Knob) -> bool,
        failed: &mut BTreeMap<String, Health>,
    ) -> Vec<Change<'a>> {
        let held = self.journal.originals().knobs.values().filter(|saved| scope(saved.knob));
        let unwanted = held.filter(|saved| !plan.contains_key(&(saved.cgroup.clone(), saved.knob)));
        let (mut reader, mut changes) = (Reader::default(), Vec::new());
        for saved in unwanted.cloned().collect::<Vec<_>>() {
            let read = self.read_settled(&mut reader, &saved.cgroup, saved.knob);
            let Some(before) = self.note(read.context("cannot lift a measure")) else { continue };
            let applied =
                before.clone().map(|it| self.original_given(&saved.cgroup, saved.knob, it));
            let (before, applied) = (before.unwrap_or_default(), applied.unwrap_or_default());
            changes.push(Change { saved: SavedKnob { applied, before, ..saved }, setting: None });
        }
        for ((cgroup, knob), setting) in plan {
            match self.read_settled(&mut reader, cgroup, *knob) {
                Err(error) => {
                    _ = failed.entry(setting.workload.clone()).or_insert(Health::failed(&error))
                }
                Ok(Some(before)) if !knob.is_met(&before, &setting.value) => {
                    let saved = SavedKnob {
                        workload: setting.workload.clone(),
                        cgroup: cgroup.clone(),
                        knob: *knob,
                        original: self.original_given(cgroup, *knob, before.clone()),
                        applied: setting.value.clone(),
                        before,
                    };
                    changes.push(Change { saved, setting: Some(setting) });
                }
                Ok(None) if cgroup.exists() => {
                    let error = anyhow::anyhow!("its cgroup has no {}", knob.file());
                    failed.entry(setting.workload.clone()).or_insert(Health::failed(&error));
                }
                _ => {}
            }
        }
        changes
    }

    /// Fails while an earlier write could still change the value.
    fn read_settled(
        &mut self,
        reader: &mut Reader,
        cgroup: &Cgroup,
        knob: Knob,
    ) -> Result<Option<String>> {
        if knob == Knob::High {
            self.high_writes.check_landed(cgroup)?;
        }
        reader.try_read(cgroup, knob)
    }

    fn release_knob(&mut self, saved: &SavedKnob, events: &mut Vec<Event>) {
        if saved.applied != saved.before {
            let outcome = self.write(saved).context("cannot lift a measure");
            if saved.cgroup.exists() && self.note(outcome).is_none() {
                return;
            }
            let message = match saved.knob {
                Knob::Freeze if saved.applied == "0" => "let it run again".into(),
                Knob::IoMax(..) if saved.applied == "max" => "lifted its IO limit".into(),
                knob => format!("put its {} back to {:?}", knob.file(), saved.applied),
            };
            events.push(Event::action(message).about(&saved.workload));
        }
        let key = SavedKnob::key(&saved.cgroup, saved.knob);
        self.journal.forget(|originals| _ = originals.knobs.remove(&key));
    }

    fn write(&mut self, SavedKnob { cgroup, knob, applied, .. }: &SavedKnob) -> Result<()> {
        if *knob == Knob::High && applied != "max" {
            return self.high_writes.start(cgroup, applied);
        }
        if *knob != Knob::Cpus {
            return cgroup.set(*knob, applied);
        }
        if !applied.is_empty() {
            let write = |list: &str| cgroup.set(*knob, list);
            return write(applied).or_else(|error| {
                let left = still_online(applied).filter(|_| is_refusal(&error));
                write(&left.ok_or(error)?)
            });
        }
        // The kernel refuses to empty the list of a cgroup that has tasks, so it gets the CPUs that
        // an empty one would. Any more could take in a sibling's partition, and so dissolve it.
        cgroup.set(*knob, "\n").or_else(|error| {
            let held = &self.journal.originals().knobs;
            let above = cgroup.ancestors().into_iter();
            let free = above.take_while(|it| !held.contains_key(&SavedKnob::key(it, Knob::Cpus)));
            let granted = free.last().filter(|_| is_refusal(&error));
            let granted = granted.and_then(|it| cores::effective(&it)).ok_or(error)?;
            // Any write replaces the inherited mask that keeps tasks off the isolated CPUs.
            let isolated = cpu_list("isolated");
            cgroup.set(*knob, &suppression::remaining(granted, &[isolated]).to_string())
        })
    }

    /// An experiment pauses all its suspects twice a second, so many at once are told as one.
    fn tell(&self, mut events: Vec<Event>) {
        // One measure can take several knobs.
        events.dedup();
        for alike in events.chunk_by(|a, b| (&a.message, &a.evidence) == (&b.message, &b.evidence))
        {
            match alike {
                [first, rest @ ..] if rest.len() >= MAX_TOLD_ALIKE => {
                    let message = format!("{}, and {} others", first.message, rest.len());
                    self.log.record(Event { message, ..first.clone() });
                }
                _ => alike.iter().for_each(|event| self.log.record(event.clone())),
            }
        }
    }
}
