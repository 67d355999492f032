//! The throttles on one victim's culprits: halved while it suffers, and raised slowly once it does
//! not.

use std::{collections::BTreeMap, time::Duration};

use super::experiment::Proof;
use crate::policy::{
    eviction::{Cause, Need},
    measures::ControlPlan,
};

/// The first sample after a change is partly from before it.
const HIGH_SAMPLES: u32 = 2;
/// How long the victim must be well before anything is given back. Each relapse doubles it.
const CALM_TIME: Duration = Duration::from_secs(10);
const MAX_DOUBLINGS: u32 = 4;
const STEP: Duration = Duration::from_secs(5);

/// In millicores.
struct Culprit {
    quota: u64,
    /// What it used when it was convicted.
    appetite: u64,
    /// It was proven to do harm even at the floor, and the victim has not been well since.
    is_incurable: bool,
}

#[derive(Default)]
pub(super) struct Hold {
    /// The victim is well when its signal is no higher than this.
    pub goal: f64,
    culprits: BTreeMap<String, Culprit>,
    evidence: String,
    high_samples: u32,
    next_raise: Duration,
    was_raised: bool,
    relapses: u32,
}

impl Hold {
    /// Returns whether the culprits were all at the floor already, which leaves only eviction.
    pub(super) fn sentence(&mut self, now: Duration, proof: &Proof, goal: f64, floor: u64) -> bool {
        let is_at_floor = |path| self.culprits.get(path).is_some_and(|it| it.quota <= floor);
        let is_incurable = proof.culprits.iter().all(|suspect| is_at_floor(&suspect.path));
        self.spare();
        for suspect in &proof.culprits {
            let appetite = suspect.millicores.max(floor);
            let new = Culprit { quota: floor.max(appetite / 2), appetite, is_incurable };
            self.culprits.entry(suspect.path.clone()).or_insert(new).is_incurable = is_incurable;
        }
        self.evidence.clone_from(&proof.evidence);
        (self.goal, self.high_samples, self.next_raise) = (goal, 0, now + CALM_TIME);
        is_incurable
    }

    pub(super) fn observe(&mut self, now: Duration, value: f64, floor: u64) {
        if value <= self.goal {
            self.high_samples = 0;
            return self.spare();
        }
        self.high_samples += 1;
        if self.high_samples >= HIGH_SAMPLES {
            for culprit in self.culprits.values_mut() {
                culprit.quota = floor.max(culprit.quota.min(culprit.appetite) / 2);
            }
            let relapsed = std::mem::take(&mut self.was_raised);
            self.relapses = MAX_DOUBLINGS.min(self.relapses + u32::from(relapsed));
            (self.high_samples, self.next_raise) = (0, now + CALM_TIME * (1 << self.relapses));
        }
    }

    /// Raises the quotas by a quarter, if it is time to. Returns whether nobody is held any more.
    pub(super) fn give_back(&mut self, now: Duration) -> bool {
        if now >= self.next_raise {
            (self.next_raise, self.was_raised) = (now + STEP, true);
            self.spare();
            // The last steps no longer bind, and so show a relapse before it would take a new
            // experiment.
            self.culprits.retain(|_, culprit| {
                culprit.quota += culprit.quota.div_ceil(4);
                culprit.quota < 2 * culprit.appetite
            });
        }
        self.culprits.is_empty()
    }

    /// Whether throttling has nothing more to give.
    pub(super) fn is_spent(&self, floor: u64) -> bool {
        self.culprits.values().all(|culprit| culprit.quota <= floor)
    }

    /// Stops asking for an eviction.
    pub(super) fn spare(&mut self) {
        self.culprits.values_mut().for_each(|culprit| culprit.is_incurable = false);
    }

    /// Returns whether anybody is still held. Once one has gone, the case against the rest is stale.
    pub(super) fn retain(&mut self, is_batch: impl Fn(&str) -> bool) -> bool {
        if self.culprits.extract_if(.., |path, _| !is_batch(path)).count() > 0 {
            self.spare();
        }
        !self.culprits.is_empty()
    }

    pub(super) fn culprits(&self) -> impl Iterator<Item = String> {
        self.culprits.keys().cloned()
    }

    pub(super) fn throttle(&self, floor: u64, measures: &mut ControlPlan) {
        for (path, culprit) in &self.culprits {
            measures.throttle(path, culprit.quota.max(floor), &self.evidence);
        }
    }

    pub(super) fn ask_for_eviction(&self, measures: &mut ControlPlan) {
        let incurable = self.culprits.iter().filter(|(_, culprit)| culprit.is_incurable);
        let candidates: Vec<_> = incurable.map(|(path, it)| (path.clone(), it.appetite)).collect();
        if !candidates.is_empty() {
            measures.needs.push(Need {
                cause: Cause::Interference,
                // Any one of them, and then the victim is measured again.
                amount: 1,
                candidates,
                within: None,
                evidence: format!("throttling was not enough: {}", self.evidence),
            });
        }
    }
}
