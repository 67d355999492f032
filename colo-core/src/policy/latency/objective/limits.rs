//! The limits on one service's culprits, and the search for the loosest that keeps its objective.
//!
//! One resource is tried at a time: first at its floor, which protects the service at once and
//! shows whether the harm comes that way. The range up to what the culprits used is then halved.

use std::{collections::BTreeMap, time::Duration};

use super::{Census, Node};
use crate::{
    model::cgroup,
    policy::{incident::Suspect, measures::ControlPlan, whole},
};

/// The search ends when the shares that keep and miss are within this factor.
const RESOLUTION: f64 = 1.1;
/// How long a limit stands before a looser one is tried. Each one that fails doubles the wait.
const CALM_TIME: Duration = Duration::from_secs(60);
const MAX_CALM_TIME: Duration = Duration::from_secs(1920);
/// At this share of what the culprits used, a limit no longer binds, and is lifted.
const LIFTED: f64 = 1.5;
/// A resource that does not keep the objective stays at its floor if it cures this much of the harm.
const HELPS: f64 = 0.25;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Resource {
    Disk,
    /// Batch's use of caches, the memory bus and sibling threads falls with its CPU time.
    Cpu,
}

struct Limit {
    resource: Resource,
    /// By path: what each culprit used, in bytes a second or millicores.
    appetites: BTreeMap<String, u64>,
    /// How much of that each may use. None is taken below the floor.
    share: f64,
    /// The share at which all are at the floor.
    least: f64,
}

#[derive(Clone, Copy, Default)]
enum Search {
    #[default]
    None,
    /// With the log of the slowdown before it.
    Floor(f64),
    Between {
        kept: f64,
        missed: f64,
    },
    /// The last share that was kept has been raised by this factor.
    Raised {
        kept: f64,
        factor: f64,
    },
}

#[derive(Default)]
pub(super) struct Limits {
    /// The last is the one that is tuned.
    in_force: Vec<Limit>,
    untried: Vec<Limit>,
    search: Search,
    calm_time: Duration,
    next_raise: Duration,
    pub is_spent: bool,
}

impl Limits {
    pub(super) fn is_empty(&self) -> bool {
        self.in_force.is_empty()
    }

    /// Whether a share is on trial, and wants a verdict.
    pub(super) fn is_searching(&self) -> bool {
        !matches!(self.search, Search::None)
    }

    /// Whether the share on trial is the first looser one after a calm.
    pub(super) fn is_raising(&self) -> bool {
        matches!(self.search, Search::Raised { .. })
    }

    /// Starts on newly proven culprits. `ratio` is the log of the slowdown that they cause.
    pub(super) fn impose(&mut self, culprits: &[Suspect], ratio: f64, census: &Census, node: Node) {
        let limit = |resource, floor: u64, used: &dyn Fn(&Suspect) -> Option<(String, u64)>| {
            let earlier = self.in_force.iter().filter(|limit| limit.resource == resource);
            let appetites = culprits.iter().filter_map(used).map(|(path, used)| {
                let before = earlier.clone().filter_map(|limit| limit.appetites.get(&path));
                let most = before.fold(used, |most, before| most.max(*before));
                (path, most)
            });
            let appetites: BTreeMap<_, _> = appetites.filter(|(_, used)| *used > floor).collect();
            let least = floor as f64 / *appetites.values().max()? as f64;
            Some(Limit { resource, appetites, share: least, least })
        };
        // IO is counted and limited for the outermost batch workload.
        let disk = |suspect: &Suspect| {
            let mut around = [&*suspect.path].into_iter().chain(cgroup::ancestors(&suspect.path));
            around
                .find_map(|path| Some((path.into(), *census.disk.get(path).filter(|it| **it > 0)?)))
        };
        let cpu = |suspect: &Suspect| Some((suspect.path.clone(), suspect.millicores));
        let of_disk = node.floors.disk.and_then(|floor| limit(Resource::Disk, floor, &disk));
        self.untried =
            limit(Resource::Cpu, node.floors.cpu, &cpu).into_iter().chain(of_disk).collect();
        self.retain(|path| !culprits.iter().any(|suspect| cgroup::is_within(&suspect.path, path)));
        self.calm_time = CALM_TIME;
        self.try_next(ratio);
    }

    fn try_next(&mut self, ratio: f64) {
        let next = self.untried.pop();
        self.is_spent = next.is_none();
        self.search = if self.is_spent { Search::None } else { Search::Floor(ratio) };
        self.in_force.extend(next);
    }

    /// Takes the verdict on the share in force, and the log of the slowdown under it.
    pub(super) fn conclude(&mut self, now: Duration, is_kept: bool, ratio: f64) {
        let Some(limit) = self.in_force.last_mut() else { return self.search = Search::None };
        let share = limit.share;
        self.next_raise = now + self.calm_time;
        self.search = match (self.search, is_kept) {
            (Search::None, _) => Search::None,
            (Search::Floor(before), false) => {
                if ratio > before * (1.0 - HELPS) {
                    self.in_force.pop();
                }
                return self.try_next(ratio);
            }
            (Search::Floor(_), true) => Search::Between { kept: share, missed: 1.0 },
            (Search::Between { missed, .. }, true) => Search::Between { kept: share, missed },
            (Search::Between { kept, .. }, false) => Search::Between { kept, missed: share },
            (Search::Raised { factor, .. }, true) => {
                self.calm_time = CALM_TIME;
                Search::Raised { kept: share, factor: factor * factor }
            }
            (Search::Raised { kept, .. }, false) => {
                self.calm_time = MAX_CALM_TIME.min(self.calm_time * 2);
                Search::Between { kept, missed: share }
            }
        };
        self.is_spent &= !is_kept;
        self.set_share(now);
    }

    fn set_share(&mut self, now: Duration) {
        let Some(limit) = self.in_force.last_mut() else { return };
        match self.search {
            Search::Between { kept, missed } if missed > kept * RESOLUTION * 1.001 => {
                limit.share = (kept * missed).sqrt();
            }
            Search::Between { kept, .. } => {
                (limit.share, self.search) = (kept, Search::None);
                self.next_raise = now + self.calm_time;
            }
            Search::Raised { kept, .. } if kept >= LIFTED => {
                self.in_force.pop();
                (self.search, self.next_raise) = (Search::None, now);
            }
            Search::Raised { kept, factor } => limit.share = LIFTED.min(kept * factor),
            Search::Floor(_) | Search::None => {}
        }
    }

    /// Tries a looser limit, if it is time to.
    pub(super) fn raise(&mut self, now: Duration) {
        if let Some(limit) = self.in_force.last().filter(|_| !self.is_searching())
            && now >= self.next_raise
        {
            (self.search, self.is_spent) =
                (Search::Raised { kept: limit.share, factor: RESOLUTION }, false);
            self.set_share(now);
        }
    }

    /// Tightens the limit by one step. Returns whether there was one to take.
    pub(super) fn lower(&mut self, now: Duration) -> bool {
        let limit = self.in_force.last_mut().filter(|limit| limit.share > limit.least);
        self.next_raise = now + self.calm_time;
        limit
            .map(|limit| limit.share = limit.least.max(limit.share.min(1.0) / RESOLUTION))
            .is_some()
    }

    pub(super) fn retain(&mut self, is_culprit: impl Fn(&str) -> bool) {
        let keep = |limit: &mut Limit| {
            limit.appetites.retain(|path, _| is_culprit(path));
            !limit.appetites.is_empty()
        };
        if self.in_force.last_mut().is_some_and(|tuned| !keep(tuned)) {
            (self.search, self.is_spent) = (Search::None, false);
        }
        self.in_force.retain_mut(keep);
    }

    pub(super) fn state(&self, victim: &str, evidence: &str, node: Node, plan: &mut ControlPlan) {
        for Limit { resource, appetites, share, .. } in &self.in_force {
            for (path, appetite) in appetites {
                let most = whole(*appetite as f64 * share);
                plan.blame(path, victim);
                match (resource, node.floors.disk) {
                    (Resource::Disk, Some(floor)) => {
                        plan.limit_disk(path, most.max(floor), evidence)
                    }
                    (Resource::Disk, None) => {}
                    (Resource::Cpu, _) => plan.throttle(path, most.max(node.floors.cpu), evidence),
                }
            }
        }
    }
}
