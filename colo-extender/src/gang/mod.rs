//! Pod groups, placed all or nothing, and who else may have room: by quota, fair share and what is
//! saved for groups. `docs/groups.md` and `docs/sharing.md` have the rules.
//!
//! [`Groups`] is a state machine that does no I/O. The watches feed it (`fold`), the scheduler asks
//! it (`verbs`), and time moves it on (`turn`, `upkeep`). What it wants done it leaves as
//! [`Order`]s, which `act` carries out.

mod accounts;
pub mod act;
mod api;
mod claims;
mod commit;
mod declared;
mod fold;
mod group;
mod holds;
mod labels;
pub mod lead;
mod needs;
mod object;
mod overbooking;
mod problem;
pub mod quota;
mod reclaim;
mod release;
mod requeue;
mod restrict;
pub mod roles;
mod room;
mod shape;
mod shares;
mod shortage;
mod sites;
mod spread;
mod standing;
#[cfg(test)]
mod tests;
mod turn;
mod unbound;
mod upkeep;
mod verbs;
mod verdict;
mod victims;
mod view;

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use colo_common::cluster::{Amounts, Pod, names};
use tokio::sync::Notify;

pub use self::{
    accounts::weight_of,
    fold::{MAX_MEMBERS, Namespace},
    object::{AnyGroup, PodGroup, Status},
    restrict::{OVER_QUOTA, SAVED, SHARE},
    verbs::{Answer, Binding, Decision, PreemptionScope},
};
use self::{
    declared::Declaration,
    group::{Group, Key},
    object::Why,
    overbooking::Arrivals,
    restrict::Refused,
    shortage::Objection,
    sites::Sites,
    standing::Standing,
    turn::Turn,
    view::View,
};
use crate::cache::PodName;

#[derive(Default)]
pub struct Groups {
    /// Whether another replica's scheduler leads, so that this one must do nothing.
    is_standby: bool,
    sites: Sites,
    arrivals: Arrivals,
    /// A group lasts while a `PodGroup` or a pod bears its name.
    all: BTreeMap<Key, Group>,
    /// By UID: the group of each member.
    homes: HashMap<Arc<str>, Key>,
    /// By node: the UIDs that its agent last reported as evicted.
    evicted: HashMap<String, Vec<String>>,
    turn: Option<Turn>,
    /// When the scheduler last asked about a member.
    heard: Option<Instant>,
    kept_up: Option<Instant>,
    shared_out: Option<Instant>,
    quotas_shown: Option<Instant>,
    last_turn: Option<Instant>,
    refused: Refused,
    /// How long a namespace waits below its fair share before pods are evicted for it, if ever.
    pub reclaim_after: Option<Duration>,
    orders: Vec<Order>,
    /// Hurries the next step.
    signal: Arc<Notify>,
}

pub struct Borrowing<'a> {
    pub namespace: &'a str,
    pub booked: Amounts,
    pub quota: Option<Amounts>,
    /// How many pods.
    pub waiting: usize,
}

/// What a decision needs from outside.
#[derive(Clone, Copy)]
pub struct Moment<'a> {
    pub now: Instant,
    pub objection: Objection<'a>,
}

#[derive(Debug)]
enum Order {
    /// Has the scheduler try a pod that the filter refused.
    Wake(PodName),
    Ungate(PodName),
    /// Frees the room that the scheduler keeps for a pod that has preempted.
    Denominate(PodName),
    /// Has it try the pods that its own filters turned down. `owner` is the `PodGroup`'s UID.
    Trigger {
        key: Key,
        owner: String,
        labels: BTreeMap<String, String>,
    },
    Commit {
        key: Key,
        binds: Vec<Binding>,
        rehearse: bool,
    },
    /// Removes the record of a commit, if any view that this rests on is confirmed.
    Close(Key, Option<View>),
    /// Evicts what a short commit bound, on the same condition.
    Undo(Key, Vec<PodName>, Option<View>),
    Evict(PodName),
    /// Evicts a pod whose room another scheduler has booked too.
    Yield(PodName),
    /// Evicts a pod for the fair share of this other namespace.
    Reclaim(PodName, String),
    /// Makes or changes a `PodGroup`, as its pods declare it.
    Declare(Key, Declaration),
    /// Deletes such a `PodGroup`, which has this UID.
    Forget(Key, String),
    ShowQuota {
        namespace: Arc<str>,
        name: String,
        used: Amounts,
    },
    MarkSpare(PodName, bool),
    Report(Key, Status),
    Tell {
        subject: Subject,
        group: Arc<str>,
        why: Why,
    },
}

/// What an Event is about.
#[derive(Debug)]
enum Subject {
    Pod(PodName),
    /// With the `PodGroup`'s UID.
    Group(Key, String),
}

impl Groups {
    /// Takes every step that is due.
    fn step(&mut self, at: Moment) -> Vec<Order> {
        if !self.is_standby {
            self.advance_turn(at);
            self.keep_up(at);
        }
        std::mem::take(&mut self.orders)
    }

    pub fn leads(&self) -> bool {
        !self.is_standby
    }

    /// How many groups stand each way. A standby does not assess them, and counts none.
    pub fn census(&self) -> [(&'static str, usize); 3] {
        let mut counts = [("whole", 0), ("placing", 0), ("blocked", 0)];
        for group in self.all.values().filter(|it| self.leads() && it.is_ours()) {
            let state = match group.assessment.standing {
                Standing::Whole => 0,
                // Such as that of a Job that has ended.
                _ if group.pending().next().is_none() => continue,
                Standing::Free | Standing::Eligible(..) => 1,
                Standing::Barred(_) => 2,
            };
            counts[state].1 += 1;
        }
        counts
    }

    /// The tightest limits of the batch quotas that cover the pod, if any does.
    pub fn quota_over(&self, pod: &Pod) -> Option<Amounts> {
        let account = self.sites.accounts.namespaces.get(pod.metadata.namespace.as_deref()?)?;
        account.tightest(|quota| quota.covers(&quota::Scope::of(pod)))
    }

    /// Whether the nodes that another colocation system lends offer more CPU than Colo's do.
    pub fn peer_lends_most(&self) -> bool {
        let (mut own, mut peers) = (0u64, 0u64);
        for facts in self.sites.nodes.values().filter_map(|site| site.facts.as_ref()) {
            let is_own = facts.labels.get(names::COLOCATION) == Some("true");
            let sum = if is_own { &mut own } else { &mut peers };
            *sum = sum.saturating_add(facts.offered.batch().cpu);
        }
        peers > own
    }

    /// What all nodes lend, and each namespace that has booked or waits for some, or has a quota.
    pub fn borrowing(&self) -> (Amounts, Vec<Borrowing<'_>>) {
        let lent = self
            .sites
            .nodes
            .values()
            .filter_map(|site| Some(site.facts.as_ref()?.offered.batch()))
            .sum();
        let namespaces =
            self.sites.accounts.namespaces.iter().map(|(namespace, account)| Borrowing {
                namespace,
                booked: account.booked(),
                quota: account.tightest(|_| true),
                waiting: account.waiting().len(),
            });
        (lent, namespaces.collect())
    }

    pub fn stand_by(&mut self, is_standby: bool, now: Instant) {
        if is_standby && !self.is_standby {
            self.abort("its extender is stopping, or no longer leads", now);
            // The leader's records are read afresh if the lead comes back.
            self.all.values_mut().for_each(Group::forget_own_writes);
        }
        self.is_standby = is_standby;
    }
}
