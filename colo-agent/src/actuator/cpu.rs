//! Ranks cgroups, and enables the cpu controller above them.

use std::collections::BTreeMap;

use anyhow::Result;
use colo_core::{
    model::{Cgroup, Event, Health, Knob, Rank},
    policy::cpu::Plan,
};

use super::{Enforcer, journal::SavedRank};
use crate::{actuator::cgroup::WriteCgroup, kernel::cgroup::ReadCgroup};

const CONTROLLER: &str = "cpu";

impl Enforcer {
    /// Returns, by path, why each workload that lacks its rank does.
    pub(super) fn apply_cpu(&mut self, plan: &Plan) -> BTreeMap<String, Health> {
        self.release_ranks(plan);
        let undelegated = plan.delegate.iter().filter_map(|cgroup| {
            self.delegate(cgroup, CONTROLLER).err().map(|error| (cgroup, Health::failed(&error)))
        });
        let undelegated: Vec<_> = undelegated.collect();

        let mut failed = self.idle_threads(&plan.threads);
        failed.extend(self.rank_units(&plan.units));
        let mut changes = Vec::new();
        for (path, ranking) in &plan.ranks {
            match ranking.cgroup.try_rank() {
                Err(error) => drop(failed.insert(path.clone(), Health::failed(&error))),
                Ok(Some(current)) if current != ranking.rank => {
                    changes.push((path, ranking, current))
                }
                Ok(None) if ranking.cgroup.exists() => {
                    let mut above = undelegated.iter();
                    let cause = above.find(|(above, _)| ranking.cgroup.dir.starts_with(&above.dir));
                    let none = || Health::failed(&anyhow::anyhow!("it has no cpu controller"));
                    failed
                        .insert(path.clone(), cause.map_or_else(none, |(_, cause)| cause.clone()));
                }
                _ => {}
            }
        }
        // One write to the journal, however many cgroups have appeared.
        let recorded = self.journal.record(|originals| {
            for (path, ranking, current) in &changes {
                let original = originals
                    .ranks
                    .get(*path)
                    .map_or(*current, |saved| original_value(saved, *current));
                let cgroup = ranking.cgroup.clone();
                originals.ranks.insert(
                    (*path).clone(),
                    SavedRank { cgroup, original, applied: ranking.rank, before: *current },
                );
            }
        });
        for (path, ranking, current) in changes {
            let outcome = match &recorded {
                Ok(()) => {
                    set_rank(&ranking.cgroup, ranking.rank).map_err(|error| Health::failed(&error))
                }
                Err(error) => Err(Health::failed(error)),
            };
            match outcome {
                Ok(()) => self.log.record(
                    Event::action(format!(
                        "changed its CPU rank from {current} to {}",
                        ranking.rank
                    ))
                    .about(path)
                    .because(&ranking.reason),
                ),
                Err(cause) if ranking.cgroup.exists() => drop(failed.insert(path.clone(), cause)),
                Err(_) => {}
            }
        }
        self.release_controller(CONTROLLER, &plan.delegate);
        failed
    }

    fn release_ranks(&mut self, plan: &Plan) {
        let saved = self.journal.originals().ranks.iter();
        let unwanted = saved.filter(|(path, saved)| {
            plan.ranks.get(*path).is_none_or(|ranking| ranking.cgroup != saved.cgroup)
        });
        let unwanted: Vec<_> =
            unwanted.map(|(path, saved)| (path.clone(), saved.clone())).collect();
        for (path, saved) in unwanted {
            let Some(current) = self.note(saved.cgroup.try_rank()) else { continue };
            if let Some(current) = current.filter(|_| saved.cgroup.exists()) {
                let original = original_value(&saved, current);
                let outcome = set_rank(&saved.cgroup, original);
                if saved.cgroup.exists() && self.note(outcome).is_none() {
                    continue;
                }
                self.log.record(
                    Event::action(format!("put its CPU rank back to {original}")).about(&path),
                );
            }
            self.journal.forget(|originals| _ = originals.ranks.remove(&path));
        }
    }
}

/// The rank that the cgroup's owner wants: the first original, unless it has since set another.
fn original_value(saved: &SavedRank, current: Rank) -> Rank {
    // Clearing `cpu.idle` leaves the default weight, which so says nothing of the owner's wishes.
    if [saved.applied, saved.before, saved.cgroup.default_rank()].contains(&current) {
        saved.original
    } else {
        current
    }
}

fn set_rank(cgroup: &Cgroup, rank: Rank) -> Result<()> {
    let Rank::Weight(weight) = rank else { return cgroup.write("cpu.idle", "1") };
    if cgroup.try_rank()? == Some(Rank::Idle) {
        cgroup.write("cpu.idle", "0")?;
    }
    cgroup.set(if cgroup.is_v2() { Knob::Weight } else { Knob::Shares }, &weight.to_string())
}
