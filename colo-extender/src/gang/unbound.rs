//! The pods that wait for a node, and whether the scheduler `colo` must yield room to another's.
//!
//! One event wakes every scheduler, and none sees what another has reserved. So where room is too
//! short for both, Colo's bind waits until the other scheduler has had its try.

use std::{
    cell::Cell,
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use colo_common::cluster::{Pod, names};

use super::{
    group::{Key, is_due},
    needs::Needs,
    shape::Shape,
    sites::{NodeInfo, Sites},
};

/// The stock scheduler tries a pod within its longest back-off, which is 10 s.
const LONGEST_YIELD: Duration = Duration::from_secs(11);
/// For how long a rival that has left room unused is not waited for again.
const IGNORED_FOR: Duration = Duration::from_secs(300);
/// How long the watches may take to show what the scheduler has seen.
const WATCH_LAG: Duration = Duration::from_secs(1);
/// How many different kinds of waiting pod are checked before a preemption.
const MAX_KINDS: usize = 64;

/// By UID.
#[derive(Default)]
pub struct Unbound {
    own: HashMap<Arc<str>, Waiter>,
    /// Other schedulers' pods.
    rivals: HashMap<Arc<str>, Waiter>,
    /// Colo's binds beside a rival or saved room, until the watch shows them: the node, and when.
    binding: HashMap<Arc<str>, (String, Instant)>,
}

struct Waiter {
    shape: Shape,
    since: Instant,
    is_unschedulable: bool,
    /// When it was last found to have left room unused, and so to be kept out by something else.
    declined: Cell<Option<Instant>>,
    nominated: Option<String>,
    round: u32,
}

#[derive(Debug, PartialEq)]
pub enum Clearance {
    Go,
    Wait,
    /// Another scheduler has booked the room.
    Taken,
    /// It is saved for a group.
    Saved,
}

impl Unbound {
    /// Of one of Colo's own.
    pub fn shape_of(&self, uid: &str) -> Option<&Shape> {
        Some(&self.own.get(uid)?.shape)
    }

    /// What the binds that the watch has yet to show will book there.
    pub fn binding_on<'a>(&'a self, node: &'a str) -> impl Iterator<Item = &'a Needs> {
        self.binding
            .iter()
            .filter(move |(_, (on, _))| on == node)
            .filter_map(|(uid, _)| Some(&self.shape_of(uid)?.needs))
    }

    pub fn forget_binding(&mut self, uid: &str) {
        self.binding.remove(uid);
    }
}

impl Sites {
    pub fn set_unbound(&mut self, pod: &Pod, uid: &str, round: u32, now: Instant) {
        let is_leaving = pod.has_ended() || pod.metadata.deletion_timestamp.is_some();
        if is_leaving || pod.spec.node_name.is_some() || !pod.spec.scheduling_gates.is_empty() {
            return self.drop_unbound(uid);
        }
        let is_own = pod.spec.scheduler_name.as_deref() == Some(names::SCHEDULER);
        let all = if is_own { &mut self.unbound.own } else { &mut self.unbound.rivals };
        let waiter = Waiter {
            shape: Shape::of(pod),
            since: all.get(uid).map_or(now, |it| it.since),
            is_unschedulable: pod.status.conditions.iter().any(|it| it.reason == "Unschedulable"),
            declined: all.get(uid).map(|it| it.declined.clone()).unwrap_or_default(),
            nominated: pod.status.nominated_node_name.clone(),
            round,
        };
        all.insert(uid.into(), waiter);
    }

    pub fn drop_unbound(&mut self, uid: &str) {
        self.unbound.own.remove(uid);
        self.unbound.binding.remove(uid);
        // A group may now preempt where this pod would have taken the room.
        let rival = self.unbound.rivals.remove(uid);
        self.changes.gains += u64::from(rival.is_some_and(|it| it.is_unschedulable));
    }

    /// Drops those that this round of listing has not seen.
    pub fn sweep_unbound(&mut self, round: u32) {
        self.unbound.own.retain(|_, it| it.round == round);
        self.unbound.rivals.retain(|_, it| it.round == round);
    }

    /// Whether one of Colo's pods may be bound now. `asked` is when the scheduler's call came.
    pub fn clear(
        &mut self,
        (uid, group): (&str, Option<&Key>),
        node: &str,
        asked: Instant,
        now: Instant,
    ) -> Clearance {
        let may_lag = now < asked + WATCH_LAG;
        self.unbound.forget_binding(uid);
        let site = self.nodes.get(node).and_then(|site| Some((site, site.facts.as_ref()?)));
        let known = self.unbound.own.get(uid).zip(site);
        let Some((Waiter { shape, .. }, (site, facts))) =
            known.filter(|(pod, (_, facts))| pod.shape.suits(node, facts))
        else {
            let has_rivals = !self.unbound.rivals.is_empty() || !self.holds.is_empty();
            return if may_lag && has_rivals { Clearance::Wait } else { Clearance::Go };
        };
        let mut booked = site.booked.clone();
        booked.add(&shape.needs);
        if shape.needs.overbooks_listed(&facts.offered, &booked) {
            return if may_lag { Clearance::Wait } else { Clearance::Taken };
        } else if self.takes_held(node, shape, group) {
            return Clearance::Saved;
        } else if self.unbound.rivals.is_empty() && self.holds.is_empty() {
            return Clearance::Go;
        } else if self.is_contended(node, &shape.needs, asked, now) {
            return Clearance::Wait;
        }
        self.unbound.binding.retain(|_, (_, since)| now < *since + WATCH_LAG);
        self.unbound.binding.insert(uid.into(), (node.into(), now));
        Clearance::Go
    }

    /// Whether `needs`, which has waited since `asked`, would take room that another scheduler may be
    /// about to book.
    pub fn is_contended(&self, node: &str, needs: &Needs, asked: Instant, now: Instant) -> bool {
        let Some(site) = self.nodes.get(node) else { return false };
        let Some(facts) = &site.facts else { return false };
        let mut wanted = Needs::default();
        for rival in self.unbound.rivals.values() {
            let is_nominated = rival.nominated.as_deref() == Some(node);
            let may_come = is_due(rival.declined.get(), IGNORED_FOR, now)
                && (is_nominated || fits(&rival.shape, node, facts, &site.booked));
            let opened = site.gained.map_or(rival.since, |gained| gained.max(rival.since));
            if may_come && now < opened.min(asked) + LONGEST_YIELD {
                wanted.add(&rival.shape.needs);
            } else if may_come && !is_nominated {
                rival.declined.set(Some(now));
            }
        }
        let mut booked = site.booked.clone();
        let Unbound { own, binding, .. } = &self.unbound;
        let binding = binding.iter().filter(|(_, it)| it.0 == node && now < it.1 + WATCH_LAG);
        binding.filter_map(|(uid, _)| own.get(uid)).for_each(|it| booked.add(&it.shape.needs));
        booked.add(needs);
        booked.add(&wanted);
        needs.overbooked_part(&facts.offered, &booked).overlaps(&wanted)
    }

    /// The different kinds of pod that other schedulers have found no node for.
    pub fn starved_rivals(&self) -> Vec<&Shape> {
        let mut kinds: Vec<&Shape> = Vec::new();
        for rival in self.unbound.rivals.values().filter(|it| it.is_unschedulable) {
            if kinds.len() < MAX_KINDS && !kinds.contains(&&rival.shape) {
                kinds.push(&rival.shape);
            }
        }
        kinds
    }
}

/// Whether one of `rivals` would take the room that opens as a node's bookings fall.
pub fn would_take(
    rivals: &[&Shape],
    node: &str,
    facts: &NodeInfo,
    [before, after]: [&Needs; 2],
) -> bool {
    rivals.iter().any(|it| fits(it, node, facts, after) && !fits(it, node, facts, before))
}

fn fits(shape: &Shape, node: &str, facts: &NodeInfo, booked: &Needs) -> bool {
    shape.needs.times_in(&facts.offered, booked) > 0 && shape.suits(node, facts)
}
