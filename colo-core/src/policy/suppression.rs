//! Suppresses the batch workloads that delay online work, and lets them out again.
//!
//! Of those that did the harm, the lowest level goes first, one step at a time. A step takes whole
//! physical cores, those on which the harm was done, so that online wakes on a free one. The node
//! has one list of cleared cores, so all culprits leave the same ones. On its last core a culprit's
//! quota is halved, down to the floor. Past that it is offered for eviction, but only if online
//! waits on the very CPU that it holds. A confinement that makes the wait worse is taken back, and
//! the quota comes next.
//!
//! After ten calm seconds the steps are undone, one every two. Each relapse doubles the ten.

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use super::{
    eviction::{Cause, Need},
    harm::{Harm, Window},
    measures::{ControlPlan, EASING},
};
use crate::{
    model::{CpuSet, Members},
    snapshot::cores::Core,
};

const CALM_TIME: Duration = Duration::from_secs(10);
const MAX_CALM_TIME: Duration = Duration::from_secs(320);
const STEP_BACK: Duration = Duration::from_secs(2);
/// How often harm at the floor must be measured afresh before eviction is asked for.
const STRIKES: u32 = 5;
/// No harm is measured afresh sooner, so several victims at once count as one.
const STRIKE_GAP: Duration = Duration::from_millis(250);
/// A confinement is taken back if the wait grows by this factor within this time.
const WORSE: (f64, Duration) = (1.25, Duration::from_secs(2));
/// How long after its last step back a workload's record is kept.
const PROBATION: Duration = Duration::from_secs(60);

/// What a decision rests on, besides the harm.
pub struct Node<'a> {
    pub members: &'a Members,
    pub cores: &'a [Core],
    /// The CPUs that a workload would have without its suppression.
    pub allowed: &'a dyn Fn(&str) -> CpuSet,
    pub can_confine: &'a dyn Fn(&str) -> bool,
    /// In millicores.
    pub floor: u64,
}

#[derive(Debug, Default)]
pub struct CpuSuppression {
    /// In the order in which they were cleared.
    cleared: Vec<CpuSet>,
    suppressions: BTreeMap<String, Suppression>,
}

#[derive(Debug, Default)]
struct Suppression {
    /// How many of the cleared cores it must keep off.
    depth: usize,
    /// In millicores, each lower than the last.
    quotas: Vec<u64>,
    evidence: String,
    /// The online workload whose harm caused its last step.
    victim: String,
    patience: Duration,
    /// When it next gets a step back or, if it is free, is forgotten.
    due: Duration,
    is_easing: bool,
    /// How often it has done harm at the floor.
    strikes: u32,
    next_strike: Duration,
    /// Its last step, if that took cores.
    confined: Option<Confinement>,
    /// Whether a confinement has been taken back, which leaves only the quota.
    confining_hurts: bool,
}

#[derive(Debug)]
struct Confinement {
    at: Duration,
    victim: String,
    /// These two are from before the step.
    depth: usize,
    ratio: f64,
}

enum Answer {
    Stepped,
    /// The culprits are at the floor, and none is to be evicted yet.
    Exhausted,
    Evict(Need),
}

impl Suppression {
    fn is_free(&self) -> bool {
        self.depth == 0 && self.quotas.is_empty()
    }
}

/// `allowed` without the `cleared` cores, but never without all of them.
pub fn remaining(allowed: CpuSet, cleared: &[CpuSet]) -> CpuSet {
    cleared.iter().fold(allowed, |left, core| {
        Some(left.without(core)).filter(|fewer| !fewer.is_empty()).unwrap_or(left)
    })
}

impl CpuSuppression {
    pub fn cleared(&self) -> CpuSet {
        self.cleared.iter().collect()
    }

    /// Takes one step at most, however many `harms` call for it, and returns whether it did.
    /// `victims` has the windows that they were measured in, by path.
    pub fn answer_all(
        &mut self,
        harms: &[Harm],
        victims: &mut BTreeMap<String, Window>,
        node: &Node,
        now: Duration,
        plan: &mut ControlPlan,
    ) -> bool {
        for harm in harms {
            match self.answer(harm, node, now) {
                Answer::Stepped => {
                    victims.values_mut().for_each(Window::restart);
                    return true;
                }
                Answer::Exhausted => {
                    victims.get_mut(&harm.victim).into_iter().for_each(Window::restart);
                }
                Answer::Evict(need) => plan.needs.push(need),
            }
        }
        false
    }

    fn answer(&mut self, harm: &Harm, node: &Node, now: Duration) -> Answer {
        let level = |path: &str| node.members.get(path).and_then(|member| member.level);
        let mut culprits = harm.culprits();
        culprits.retain(|(path, _)| level(path).is_some());
        // Each time that a quota stops one workload, the scheduler lets others catch up. That is
        // not theirs to answer for.
        let Some(worst) = culprits.iter().max_by_key(|(_, waited)| *waited).cloned() else {
            return Answer::Exhausted;
        };
        if self.suppressions.get(&worst.0).is_some_and(|suppression| !suppression.quotas.is_empty())
        {
            culprits.retain(|(path, waited)| {
                self.suppressions.contains_key(path) || *waited * 4 >= worst.1 * 3
            });
        }
        culprits.sort_by_key(|(path, _)| level(path));
        let mut stepped = false;
        for peers in culprits.chunk_by(|a, b| level(&a.0) == level(&b.0)) {
            for (path, waited) in peers {
                stepped |= self.tighten(path, harm, *waited, node, now);
            }
            if stepped {
                return Answer::Stepped;
            }
        }
        culprits.retain(|(path, _)| {
            is_direct(harm, path)
                && self.suppressions.get(path).is_some_and(|it| it.strikes >= STRIKES)
        });
        let Some(amount) = culprits.iter().map(|(_, waited)| *waited).max() else {
            return Answer::Exhausted;
        };
        Answer::Evict(Need {
            cause: Cause::Interference,
            amount,
            candidates: culprits,
            within: None,
            evidence: format!("even at the floor, {}", harm.evidence(amount)),
        })
    }

    /// Returns whether there was a step to take.
    fn tighten(
        &mut self,
        path: &str,
        harm: &Harm,
        waited: u64,
        node: &Node,
        now: Duration,
    ) -> bool {
        let allowed = (node.allowed)(path);
        let suppression = self.suppressions.entry(path.into()).or_default();
        if std::mem::take(&mut suppression.is_easing) {
            suppression.patience *= 2;
        }
        suppression.patience = suppression.patience.clamp(CALM_TIME, MAX_CALM_TIME);
        suppression.due = now + suppression.patience;

        if let Some(last) = suppression.confined.take()
            && last.victim == harm.victim
            && now <= last.at + WORSE.1
            && harm.ratio() > last.ratio * WORSE.0
        {
            (suppression.depth, suppression.confining_hurts) = (last.depth, true);
        }
        let may_confine = !suppression.confining_hurts && (node.can_confine)(path);
        let before = remaining(allowed.clone(), &self.cleared[..suppression.depth]);
        if may_confine && remaining(allowed.clone(), &self.cleared) == before {
            self.cleared.extend(to_clear(&before, &harm.waits[path].by_cpu, node.cores));
        }
        let held =
            |cpus: &CpuSet| node.cores.iter().filter(|core| !core.cpus.is_disjoint(cpus)).count();
        let held_at = |depth: usize| held(&remaining(allowed.clone(), &self.cleared[..depth]));
        let fewest = held_at(self.cleared.len()).max(held(&before) * 3 / 4);
        if may_confine && fewest < held(&before) {
            let (victim, ratio) = (harm.victim.clone(), harm.ratio());
            suppression.confined =
                Some(Confinement { at: now, victim, depth: suppression.depth, ratio });
            suppression.depth = (suppression.depth..)
                .find(|depth| held_at(*depth) <= fewest)
                .unwrap_or(suppression.depth);
        } else {
            let quota = suppression.quotas.last().copied().unwrap_or(1000 * before.len() as u64);
            if quota <= node.floor {
                if is_direct(harm, path) && now >= suppression.next_strike {
                    suppression.strikes = suppression.strikes.saturating_add(1);
                    suppression.next_strike = now + STRIKE_GAP;
                }
                return false;
            }
            suppression.quotas.push((quota / 2).max(node.floor));
        }
        (suppression.evidence, suppression.victim) = (harm.evidence(waited), harm.victim.clone());
        true
    }

    /// Eases whatever is due, and states what still holds.
    pub fn hold(&mut self, node: &Node, now: Duration, measures: &mut ControlPlan) {
        self.suppressions.retain(|path, suppression| {
            let is_batch = node.members.get(path).is_some_and(|member| member.level.is_some());
            is_batch && !(suppression.is_free() && now >= suppression.due)
        });
        for (path, suppression) in
            self.suppressions.iter_mut().filter(|(_, suppression)| !suppression.is_free())
        {
            if now >= suppression.due {
                if suppression.quotas.pop().is_none() {
                    suppression.depth -= suppression.depth.div_ceil(4);
                }
                suppression.evidence = EASING.into();
                (suppression.is_easing, suppression.strikes) = (true, 0);
                suppression.due = now + if suppression.is_free() { PROBATION } else { STEP_BACK };
            }
            measures.blame(path, &suppression.victim);
            if !suppression.is_easing {
                measures.harm = Some(suppression.evidence.clone());
            }
            if suppression.depth > 0 {
                let cpus = remaining((node.allowed)(path), &self.cleared[..suppression.depth]);
                measures.cpus.insert(path.clone(), (cpus, suppression.evidence.clone()));
            }
            if let Some(&quota) = suppression.quotas.last() {
                measures.throttle(path, quota.max(node.floor), &suppression.evidence);
            }
        }
        self.cleared.truncate(
            self.suppressions.values().map(|suppression| suppression.depth).max().unwrap_or(0),
        );
    }
}

/// Whether online waited on the CPUs that this workload held, and was harmed by such waits alone.
fn is_direct(harm: &Harm, path: &str) -> bool {
    let blamed = &harm.waits[path];
    harm.is_direct() && blamed.direct * 2 >= blamed.total()
}

/// Up to a quarter of the cores in `left`, the most blamed first, and never the last. The last of
/// a NUMA node goes only when no other will do, since the workload's memory may be there.
fn to_clear(left: &CpuSet, waits: &BTreeMap<u32, u64>, cores: &[Core]) -> Vec<CpuSet> {
    let held: Vec<_> = cores.iter().filter(|core| !core.cpus.is_disjoint(left)).collect();
    let blame = |core: &Core| core.cpus.iter().filter_map(|cpu| waits.get(cpu)).sum::<u64>();
    let mut blamed: Vec<_> = held.iter().filter(|core| blame(core) > 0).collect();
    blamed.sort_by_key(|core| Reverse(blame(core)));
    let mut on_node = BTreeMap::<u32, usize>::new();
    held.iter().for_each(|core| *on_node.entry(core.node).or_default() += 1);
    let spare = blamed.iter().filter(|core| {
        on_node.get_mut(&core.node).is_some_and(|count| {
            *count -= 1;
            *count > 0
        })
    });
    let spare: Vec<_> = spare.copied().collect();
    let chosen = if spare.is_empty() { blamed } else { spare };
    let most = held.len().div_ceil(4).min(held.len().saturating_sub(1));
    chosen.into_iter().take(most).map(|core| core.cpus.clone()).collect()
}

/// The cores that hold any of `cpus`.
pub fn whole_cores(cpus: &CpuSet, cores: &[Core]) -> CpuSet {
    cores.iter().map(|core| &core.cpus).filter(|core| !core.is_disjoint(cpus)).collect()
}

#[cfg(test)]
mod tests;
