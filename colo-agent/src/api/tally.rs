//! Counts of what the agent has done since it started, for the metrics and for `colo jobs`.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use colo_core::{
    model::{Knob, Knobs, Members},
    policy::{eviction::Cause, jobs::ledger::Restraint},
};

/// What the fast loop can do to a workload for a while.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Measure {
    Confine,
    Throttle,
    Pause,
    CapMemory,
    LimitDisk,
    Boost,
}

impl Measure {
    pub(super) const NAMES: [&str; 6] =
        ["confine", "throttle", "pause", "cap_memory", "limit_disk", "boost"];

    fn of(knob: Knob, value: &str, is_batch: bool) -> Option<Self> {
        match knob {
            Knob::Quota | Knob::Burst if !is_batch => Some(Self::Boost),
            Knob::Quota | Knob::CfsQuota => Some(Self::Throttle),
            Knob::Cpus => Some(Self::Confine),
            Knob::Freeze if value == "1" => Some(Self::Pause),
            Knob::High => Some(Self::CapMemory),
            Knob::IoMax(..) => Some(Self::LimitDisk),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Passes {
    pub(super) count: u64,
    pub(super) busy: Duration,
}

impl Passes {
    pub(crate) fn add(&mut self, took: Duration) {
        self.count += 1;
        self.busy += took;
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Tally {
    pub engine: Passes,
    pub control: Passes,
    /// By kind.
    pub(super) events: [u64; 4],
    /// By measure.
    pub(super) begun: [u64; Measure::NAMES.len()],
    /// Each with its workload.
    pub(super) held: BTreeSet<(Measure, String)>,
    pub(super) evictions: [u64; Self::CAUSES.len()],
    /// By workload, since the engine last took them.
    pub restraints: BTreeMap<String, Restraint>,
    /// On the fast loop's clock.
    counted: Duration,
}

impl Tally {
    pub(super) const CAUSES: [&str; 4] = ["interference", "memory", "load", "command"];

    /// Counts the time since the last tick against the workloads that were held back in it.
    pub(crate) fn pass_time(&mut self, now: Duration) {
        let span = now.saturating_sub(std::mem::replace(&mut self.counted, now));
        // Batch is confined for most of its life, and runs freely on the CPUs that it has.
        let held = self
            .held
            .iter()
            .filter(|(measure, _)| ![Measure::Confine, Measure::Boost].contains(measure));
        for path in BTreeSet::from_iter(held.map(|(_, path)| path)) {
            self.restraints.entry(path.clone()).or_default().seconds += span.as_secs_f64();
        }
    }

    pub(crate) fn evict(&mut self, path: &str, cause: Cause, evidence: &str) {
        self.restraints.entry(path.into()).or_default().evicted =
            Some(format!("for {cause}: {evidence}"));
        self.evictions[match cause {
            Cause::Interference => 0,
            Cause::Memory => 1,
            Cause::Load => 2,
            Cause::Operator => 3,
        }] += 1;
    }

    /// Takes the fast loop's whole plan. A measure begins once, however often its value moves.
    pub(crate) fn hold(&mut self, plan: &Knobs, members: &Members, took: impl Fn(&str) -> bool) {
        let held =
            plan.iter().filter(|(_, it)| took(&it.workload)).filter_map(|((_, knob), it)| {
                let is_batch = members.get(&it.workload)?.level.is_some();
                Some((Measure::of(*knob, &it.value, is_batch)?, it.workload.clone()))
            });
        let held: BTreeSet<_> = held.collect();
        held.difference(&self.held).for_each(|(measure, _)| self.begun[*measure as usize] += 1);
        self.held = held;
    }
}

#[cfg(test)]
mod tests {
    use colo_core::{model::Member, policy::measures::ControlPlan};

    use super::*;

    #[test]
    fn a_measure_counts_when_it_takes_hold_and_not_as_it_tightens() {
        let members = Members::from_iter([Member::sample("job", 1)]);
        let mut tally = Tally::default();
        let mut throttle = |millicores: Option<u64>, took: bool| {
            let mut measures = ControlPlan::default();
            millicores.into_iter().for_each(|it| measures.throttle("job", it, "harm"));
            tally.hold(&measures.knobs(&members, |_, _| None), &members, |_| took);
            (tally.begun[Measure::Throttle as usize], tally.held.len())
        };
        assert_eq!(throttle(Some(500), false), (0, 0));
        assert_eq!(throttle(Some(500), true), (1, 1));
        assert_eq!(throttle(Some(200), true), (1, 1));
        assert_eq!(throttle(None, true), (1, 0));
        assert_eq!(throttle(Some(200), true), (2, 1));
    }
}
