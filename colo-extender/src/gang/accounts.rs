//! What each namespace has booked of the batch resources, what it waits for, and its quotas.
//!
//! A pod counts from the moment that it passes the filter, since the scheduler goes on to the next
//! before the watch shows this one bound.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use colo_common::cluster::{Amounts, Pod, names};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use tracing::warn;

use super::quota::{Quota, Scope};
use crate::cache::{self, PodName};

/// Longer than a bind can be parked, or wait for its volumes.
const PASS_LASTS: Duration = Duration::from_secs(660);
const WEIGHTS: std::ops::RangeInclusive<f64> = 0.001..=1000.0;

#[derive(Default)]
pub struct Accounts {
    /// By UID: the pods that request a batch resource, and have not ended.
    pub pods: HashMap<Arc<str>, Borrower>,
    pub namespaces: BTreeMap<Arc<str>, Account>,
    /// The oldest first.
    passes: VecDeque<(Instant, Arc<str>)>,
    /// The latest time that any pod has shown, which stands in for a clock.
    pub latest: Timestamp,
}

#[derive(Default)]
pub struct Account {
    weight: Option<f64>,
    /// By name, each with the round of listing that last saw it.
    pub quotas: BTreeMap<String, (Quota, u32)>,
    booked: HashMap<Scope, Amounts>,
    /// In the order of their turns.
    waiting: BTreeSet<(Reverse<i32>, Timestamp, Arc<str>)>,
    /// When one of its pods last passed the filter.
    pub served: Option<Instant>,
}

pub struct Borrower {
    pub id: PodName,
    pub scope: Scope,
    pub amounts: Amounts,
    pub priority: i32,
    pub place: Place,
    /// When it was created, or once it runs, when it started.
    pub since: Timestamp,
    pub seen: Instant,
    /// Since when it has had room and its turn, and has not come for them.
    pub offered: Option<Instant>,
    /// When its eviction for another's share was asked for.
    pub reclaimed: Option<Instant>,
    round: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    /// For another scheduler, or behind another's gate.
    Held,
    Waiting,
    Passed(Instant),
    Bound,
}

/// Reads a namespace's annotation.
pub fn weight_of(written: &str) -> Option<f64> {
    written.trim().parse().ok().filter(|weight| WEIGHTS.contains(weight))
}

impl Account {
    pub fn weight(&self) -> f64 {
        self.weight.unwrap_or(1.0)
    }

    pub fn booked(&self) -> Amounts {
        self.booked.values().copied().sum()
    }

    pub fn booked_under(&self, quota: &Quota) -> Amounts {
        self.booked
            .iter()
            .filter(|(scope, _)| quota.covers(scope))
            .map(|(_, amounts)| *amounts)
            .sum()
    }

    /// The lowest limits of the quotas that count.
    pub fn tightest(&self, counts: impl Fn(&Quota) -> bool) -> Option<Amounts> {
        let quotas = self.quotas.values().map(|(quota, _)| quota).filter(|quota| counts(quota));
        quotas.map(|quota| quota.hard).reduce(|one, other| one.zip(other, u64::min))
    }

    /// UIDs, by priority and then by age.
    pub fn waiting(&self) -> impl ExactSizeIterator<Item = &Arc<str>> {
        self.waiting.iter().map(|(_, _, uid)| uid)
    }

    fn is_empty(&self) -> bool {
        self.weight.is_none()
            && self.quotas.is_empty()
            && self.booked.is_empty()
            && self.waiting.is_empty()
    }
}

impl Accounts {
    /// A quota that `more` would pass, as its name and the resource's.
    pub fn quota_passed(&self, namespace: &str, scope: &Scope, more: Amounts) -> Option<String> {
        let account = self.namespaces.get(namespace)?;
        let mut quotas = account.quotas.iter().filter(|(_, (quota, _))| quota.covers(scope));
        quotas.find_map(|(name, (quota, _))| {
            let left = quota.hard - account.booked_under(quota);
            let resource = if more.cpu > left.cpu { names::QUOTA_CPU } else { names::QUOTA_MEMORY };
            more.exceeds(left)
                .then(|| format!("the ResourceQuota {name}, which has too little {resource} left"))
        })
    }

    /// Changes an account, which is made if need be and dropped once empty.
    pub fn edit(&mut self, namespace: &str, change: impl FnOnce(&mut Account)) {
        let account = self.namespaces.entry(namespace.into()).or_default();
        change(account);
        if account.is_empty() {
            self.namespaces.remove(namespace);
        }
    }

    pub fn set_weight(&mut self, namespace: &str, written: Option<&str>) {
        let weight = written.and_then(weight_of);
        if written.is_some() && weight.is_none() {
            warn!(
                "the namespace {namespace} has the weight 1, since its {} is not a number from 0.001 to 1000",
                names::WEIGHT
            );
        }
        self.edit(namespace, |account| account.weight = weight);
    }

    pub fn set_pod(&mut self, pod: &Pod, round: u32, now: Instant) {
        let (uid, amounts) = (cache::uid(pod), pod.batch_requests());
        let old = self.remove(uid);
        let is_bound = pod.spec.node_name.is_some();
        if amounts.is_zero()
            || pod.has_ended()
            || (!is_bound && pod.metadata.deletion_timestamp.is_some())
        {
            return;
        }
        let is_ours = pod.spec.scheduler_name.as_deref() == Some(names::SCHEDULER)
            && pod.spec.scheduling_gates.iter().all(|gate| gate.name == names::GATE);
        let place = match old.as_ref().map(|old| old.place) {
            _ if is_bound => Place::Bound,
            Some(passed @ Place::Passed(_)) => passed,
            _ if is_ours => Place::Waiting,
            _ => Place::Held,
        };
        let since = pod
            .status
            .start_time
            .clone()
            .or(pod.creation_timestamp())
            .map(|time| time.0)
            .unwrap_or_default();
        self.latest = self.latest.max(since);
        let (seen, offered, reclaimed) =
            old.map_or((now, None, None), |old| (old.seen, old.offered, old.reclaimed));
        let (id, scope, priority) =
            (PodName::of(pod), Scope::of(pod), pod.spec.priority.unwrap_or(0));
        self.insert(
            uid.into(),
            Borrower {
                id,
                scope,
                amounts,
                priority,
                place,
                since,
                seen,
                offered,
                reclaimed,
                round,
            },
        );
    }

    /// Counts a pod that has passed the filter. The watch may not have shown it yet.
    pub fn pass(&mut self, pod: &Pod, round: u32, now: Instant) {
        let uid = cache::uid(pod);
        if !self.pods.contains_key(uid) && !uid.is_empty() {
            self.set_pod(pod, round, now);
        }
        if self.pods.get(uid).is_some_and(|pod| pod.place != Place::Bound)
            && let Some(pod) = self.remove(uid)
        {
            let namespace = pod.id.namespace.clone();
            self.insert(uid.into(), Borrower { place: Place::Passed(now), offered: None, ..pod });
            self.edit(&namespace, |account| account.served = Some(now));
            self.passes.push_back((now, uid.into()));
        }
    }

    pub fn has_passed(&self, uid: &str) -> bool {
        self.pods.get(uid).is_some_and(|pod| matches!(pod.place, Place::Passed(_)))
    }

    /// For a pod that the scheduler has given up placing where it had. Says whether it was counted.
    pub fn unpass(&mut self, uid: &str) -> bool {
        let has_passed = self.has_passed(uid);
        if has_passed && let Some(pod) = self.remove(uid) {
            self.insert(uid.into(), Borrower { place: Place::Waiting, ..pod });
        }
        has_passed
    }

    /// What has passed the filter, and is not yet on any node.
    pub fn unseen(&self) -> Amounts {
        let passed = self.passes.iter().filter_map(|(when, uid)| {
            self.pods.get(uid).filter(|pod| pod.place == Place::Passed(*when))
        });
        passed.map(|pod| pod.amounts).sum()
    }

    /// Says whether any was still counted.
    pub fn expire_passes(&mut self, now: Instant) -> bool {
        let stands = |(when, uid): &(Instant, Arc<str>)| {
            self.pods.get(uid).is_some_and(|pod| pod.place == Place::Passed(*when))
        };
        self.passes.retain(stands);
        let mut was_any = false;
        while let Some((_, uid)) = self.passes.pop_front_if(|(when, _)| *when + PASS_LASTS <= now) {
            was_any |= self.unpass(&uid);
        }
        was_any
    }

    /// Drops those that this round of listing has not seen.
    pub fn sweep_pods(&mut self, round: u32) {
        let missed = Vec::from_iter(
            self.pods.iter().filter(|(_, pod)| pod.round != round).map(|(uid, _)| uid.clone()),
        );
        missed.iter().for_each(|uid| drop(self.remove(uid)));
    }

    pub fn remove(&mut self, uid: &str) -> Option<Borrower> {
        let (uid, pod) = self.pods.remove_entry(uid)?;
        self.edit(&pod.id.namespace, |account| match pod.place {
            Place::Held => {}
            Place::Waiting => {
                account.waiting.remove(&(Reverse(pod.priority), pod.since, uid));
            }
            Place::Passed(_) | Place::Bound => {
                account
                    .booked
                    .entry(pod.scope.clone())
                    .and_modify(|booked| *booked = *booked - pod.amounts);
                account.booked.retain(|_, booked| !booked.is_zero());
            }
        });
        Some(pod)
    }

    fn insert(&mut self, uid: Arc<str>, pod: Borrower) {
        self.edit(&pod.id.namespace, |account| match pod.place {
            Place::Held => {}
            Place::Waiting => {
                account.waiting.insert((Reverse(pod.priority), pod.since, uid.clone()));
            }
            Place::Passed(_) | Place::Bound => {
                let booked = account.booked.entry(pod.scope.clone()).or_default();
                *booked = *booked + pod.amounts;
            }
        });
        self.pods.insert(uid, pod);
    }
}
