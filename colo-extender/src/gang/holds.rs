//! Room that is saved for a group, from the other pods that Colo places.
//!
//! A group gets some when it has lost a member, when it has started under `minResources`, and when
//! it is the oldest to wait for room that it could have. Each lasts a bounded time.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use colo_common::cluster::Amounts;
use tracing::info;

use super::{
    Groups, Moment,
    group::{Group, Key, Member, State, is_due},
    needs::Needs,
    object::{Reason, Why},
    shape::Shape,
    sites::{Site, Sites},
    standing::{AssessmentInput, Standing},
};

/// How long a lost member's room waits for its replacement, grace period and back-off included.
const VACANCY_LASTS: Duration = Duration::from_secs(120);
/// How long a group waits before room is saved for it.
const SAVE_AFTER: Duration = Duration::from_secs(2);
/// How long room is saved for a waiting group, and then how long it is not. Also how long
/// `minResources` is held.
const SAVED_FOR: Duration = Duration::from_secs(300);
const REPLAN: Duration = Duration::from_secs(1);
/// For how long a group that could not fit at all is not looked at again.
const UNFIT_FOR: Duration = Duration::from_secs(10);
/// How many groups' room is planned in one pass.
const MAX_PLANS: usize = 8;

/// By node.
pub type Rooms = BTreeMap<Arc<str>, Needs>;

#[derive(PartialEq)]
pub struct Hold {
    pub key: Key,
    /// A pod above this priority may take the room.
    priority: i32,
    rooms: Rooms,
    /// What it keeps of its namespace's quotas.
    batch: Amounts,
    /// Whether the group has yet to start. It then gives way to one that has.
    is_waiting: bool,
}

#[derive(Default)]
pub struct Saving {
    /// The room that each lost member had, and when it left.
    vacancies: Vec<(Arc<str>, Needs, Instant)>,
    /// When it was given the turn with `minResources`, until its members have booked that much.
    pub started: Option<Instant>,
    waiting_since: Option<Instant>,
    saved_since: Option<Instant>,
    /// The room for the members that it needs, the nodes that suit them, and when that was planned.
    plan: Option<(Rooms, HashSet<Arc<str>>, Instant)>,
    unfit: Option<Instant>,
}

impl Saving {
    /// Whether it has not lately been found too large for the cluster.
    pub fn could_fit(&self, now: Instant) -> bool {
        is_due(self.unfit, 2 * UNFIT_FOR, now)
    }

    pub fn note_loss(&mut self, member: &Member, now: Instant) {
        // Room that it was evicted from is meant for another.
        let node =
            member.pod.node.clone().filter(|_| !member.pod.is_displaced && member.doomed.is_none());
        self.vacancies.extend(node.map(|node| (node, member.pod.shape.needs.clone(), now)));
    }
}

impl Sites {
    fn holds_against<'a>(
        &'a self,
        own: Option<&'a Key>,
        priority: i32,
    ) -> impl Iterator<Item = &'a Hold> {
        let started = self.holds.iter().find(|hold| Some(&hold.key) == own && !hold.is_waiting);
        self.holds.iter().filter(move |hold| {
            let gives_way =
                hold.is_waiting && started.is_some_and(|it| hold.priority <= it.priority);
            Some(&hold.key) != own && priority <= hold.priority && !gives_way
        })
    }

    /// What is saved on a node, from a pod of this group and priority.
    pub fn held(&self, node: &str, own: Option<&Key>, priority: i32) -> Needs {
        let mut held = Needs::default();
        self.holds_against(own, priority)
            .filter_map(|hold| hold.rooms.get(node))
            .for_each(|needs| held.add(needs));
        held
    }

    /// The same, of a namespace's quotas.
    pub fn held_of_quota(&self, namespace: &str, own: Option<&Key>, priority: i32) -> Amounts {
        self.holds_against(own, priority)
            .filter(|hold| *hold.key.namespace == *namespace)
            .map(|hold| hold.batch)
            .sum()
    }

    pub fn has_hold(&self, key: &Key) -> bool {
        self.holds.iter().any(|hold| hold.key == *key)
    }

    /// Whether a pod on this node would take room that is saved for others.
    pub fn takes_held(&self, node: &str, shape: &Shape, own: Option<&Key>) -> bool {
        let held = self.held(node, own, shape.priority);
        let Some((site, facts)) = self
            .nodes
            .get(node)
            .and_then(|site| Some((site, site.facts.as_ref()?)))
            .filter(|_| held.overlaps(&shape.needs))
        else {
            return false;
        };
        let mut booked = site.booked.clone();
        [&held, &shape.needs]
            .into_iter()
            .chain(self.unbound.binding_on(node))
            .for_each(|needs| booked.add(needs));
        shape.needs.overbooked_part(&facts.offered, &booked).overlaps(&held)
    }

    pub fn has_room(&self, node: &str, shape: &Shape, own: Option<&Key>) -> bool {
        let fits = self.nodes.get(node).and_then(|site| {
            Some(shape.needs.times_in(&site.facts.as_ref()?.offered, &site.booked) > 0)
        });
        fits == Some(true) && !self.takes_held(node, shape, own)
    }
}

impl Group {
    /// What its bound members have yet to book of `minResources`. For batch members, `cpu` and
    /// `memory` there mean the batch resources, unless it names those itself.
    pub fn unbooked_minimum(&self) -> Option<Needs> {
        let minimum = self.spec.as_ref()?.min_resources.as_ref()?;
        let is_mapped = minimum.batch().is_zero() && self.shapes().any(|shape| shape.is_batch);
        let map = |needs: &Needs| if is_mapped { needs.as_batch() } else { needs.clone() };
        let mut left = map(minimum);
        self.in_state(State::Bound).for_each(|member| left.remove(&map(&member.pod.shape.needs)));
        (left != Needs::default()).then_some(left)
    }

    /// Its `minResources`, until a member is bound.
    pub fn awaited_minimum(&self) -> Option<Needs> {
        self.unbooked_minimum().filter(|_| self.in_state(State::Bound).next().is_none())
    }

    /// Lays `wanted` over the free room. Also gives what found none.
    fn spread(&self, wanted: Needs, input: AssessmentInput) -> (Rooms, Needs) {
        let priority = self.top_priority();
        self.spread_beside(wanted, input, |name, site| {
            let mut taken = input.sites.held(name, Some(&self.key), priority);
            taken.add(&site.booked);
            taken
        })
    }

    /// Where `wanted` would go, once the other pods that Colo has placed have ended.
    pub fn spread_eventually(&self, wanted: Needs, input: AssessmentInput) -> Option<Rooms> {
        let (rooms, unplaced) = self.spread_beside(wanted, input, |_, site| {
            let (mut taken, tenants) = (site.booked.clone(), site.tenants.iter());
            tenants.filter(|it| it.is_ours || it.is_leaving).for_each(|it| taken.remove(&it.needs));
            taken
        });
        (unplaced == Needs::default()).then_some(rooms)
    }

    fn spread_beside(
        &self,
        mut wanted: Needs,
        AssessmentInput { sites, at }: AssessmentInput,
        taken: impl Fn(&str, &Site) -> Needs,
    ) -> (Rooms, Needs) {
        let is_batch = !wanted.batch().is_zero();
        // An online driver's node selector says nothing of its batch executors'.
        let is_unknown = is_batch && !self.shapes().any(|shape| shape.is_batch);
        let nodes = sites.nodes.iter().filter_map(|(name, site)| {
            let facts = site.facts.as_ref().filter(|facts| {
                is_unknown || self.shapes().any(|shape| shape.suits(name, facts))
            })?;
            let mut free = facts.offered.clone();
            free.remove(&taken(name, site));
            (!is_batch || (at.objection)(name).is_none()).then_some((name, free))
        });
        let (mut nodes, mut rooms) = (Vec::from_iter(nodes), Rooms::new());
        // A pod needs all its resources on one node, so they are first taken in proportion.
        for part in [Needs::in_proportion, Needs::within] {
            for (name, free) in &mut nodes {
                let taken = part(&wanted, free);
                if taken != Needs::default() {
                    wanted.remove(&taken);
                    free.remove(&taken);
                    rooms.entry(Arc::clone(name)).or_default().add(&taken);
                }
            }
        }
        (rooms, wanted)
    }

    pub fn check_min_resources(&self, input: AssessmentInput) -> Result<(), Why> {
        let unplaced =
            self.unbooked_minimum().map(|wanted| self.spread(wanted, input).1).unwrap_or_default();
        let lack = super::shortage::of_minimum(&unplaced);
        if unplaced == Needs::default() {
            Ok(())
        } else {
            Err(Reason::NoRoom.because(format!("has no room for its minResources{lack}")))
        }
    }

    fn top_priority(&self) -> i32 {
        self.live().map(|member| member.pod.shape.priority).max().unwrap_or(i32::MIN)
    }

    fn hold(&self, rooms: Rooms) -> Option<Hold> {
        let batch = rooms.values().map(Needs::batch).sum();
        (!rooms.is_empty()).then(|| Hold {
            key: self.key.clone(),
            priority: self.top_priority(),
            rooms,
            batch,
            is_waiting: false,
        })
    }

    /// The room of the members that it has lost, while the others run and it needs them.
    pub fn hold_vacancies(&mut self, sites: &Sites, now: Instant) -> Option<Hold> {
        if self.saving.vacancies.is_empty() {
            return None;
        }
        let need =
            self.need(sites).filter(|_| self.in_state(State::Bound).next().is_some()).unwrap_or(0);
        let vacancies = &mut self.saving.vacancies;
        vacancies.retain(|(_, _, since)| now < *since + VACANCY_LASTS);
        vacancies.drain(..vacancies.len().saturating_sub(need));
        let mut rooms = Rooms::new();
        vacancies
            .iter()
            .for_each(|(node, needs, _)| rooms.entry(node.clone()).or_default().add(needs));
        self.hold(rooms)
    }

    pub fn hold_minimum(&mut self, input: AssessmentInput) -> Option<Hold> {
        let is_current =
            self.saving.started? + SAVED_FOR > input.at.now && self.live().next().is_some();
        let wanted = self.unbooked_minimum().filter(|_| is_current);
        self.saving.started.take_if(|_| wanted.is_none());
        self.hold(self.spread(wanted?, input).0)
    }

    /// Whether it waits for room or for quota, and may have some saved.
    fn wants_saving(&mut self, now: Instant) -> bool {
        let waits = match &self.assessment.standing {
            Standing::Barred(why) => [Reason::NoRoom, Reason::OverQuota].contains(&why.reason),
            Standing::Eligible(..) => self.failures() < 2,
            Standing::Free => self.in_state(State::Bound).next().is_some(),
            Standing::Whole => false,
        };
        let saving = &mut self.saving;
        if !waits {
            (saving.waiting_since, saving.plan) = (None, None);
            saving.saved_since.take_if(|_| matches!(self.assessment.standing, Standing::Whole));
            return false;
        }
        saving.saved_since.take_if(|since| *since + 2 * SAVED_FOR <= now);
        *saving.waiting_since.get_or_insert(now) + SAVE_AFTER <= now
            && saving.saved_since.is_none_or(|since| now < since + SAVED_FOR)
            && is_due(saving.unfit, UNFIT_FOR, now)
    }
}

impl Groups {
    pub(super) fn refresh_holds(&mut self, at: Moment) {
        let (input, now) = (AssessmentInput { sites: &self.sites, at }, at.now);
        let (mut holds, mut line) = (Vec::new(), Vec::new());
        for group in self.all.values_mut().filter(|group| group.is_ours()) {
            let own = group.hold_vacancies(input.sites, now).or_else(|| group.hold_minimum(input));
            if group.wants_saving(now) && own.is_none() {
                line.push(group);
            }
            holds.extend(own);
        }
        line.sort_by_cached_key(|group| {
            let is_broken = group.in_state(State::Bound).next().is_some();
            (
                !is_broken,
                Reverse(group.top_priority()),
                group.saving.saved_since.is_none(),
                group.pending().map(|member| member.born).min(),
            )
        });
        // Only one group saves room on any node.
        let (mut taken, mut plans) = (HashSet::<Arc<str>>::new(), 0);
        // The namespaces in which one saves anything, and those in which one saves only quota.
        let (mut saving, mut over_quota) = (HashSet::new(), HashSet::new());
        for group in line {
            // Free room is of no use to such a group, so other namespaces may have it.
            let is_over_quota = matches!(&group.assessment.standing, Standing::Barred(why) if why.reason == Reason::OverQuota);
            let namespace = group.key.namespace.clone();
            if over_quota.contains(&namespace) || (is_over_quota && saving.contains(&namespace)) {
                continue;
            }
            let overlaps =
                |plan: &(Rooms, HashSet<_>, _)| !is_over_quota && !plan.1.is_disjoint(&taken);
            if group
                .saving
                .plan
                .as_ref()
                .is_none_or(|plan| !overlaps(plan) && plan.2 + REPLAN <= now)
                && plans < MAX_PLANS
            {
                plans += 1;
                group.saving.plan =
                    group.plan_eventual_room(input).map(|(rooms, suited)| (rooms, suited, now));
                group.saving.unfit = group.saving.plan.is_none().then_some(now);
            }
            let Some((rooms, suited, _)) =
                group.saving.plan.as_ref().filter(|plan| !overlaps(plan))
            else {
                continue;
            };
            let Some(mut hold) = group.hold(rooms.clone()) else { continue };
            let is_owed =
                input.sites.owed_to_others(&group.key.namespace, hold.priority, hold.batch);
            if group.saving.saved_since.is_some() || !rooms.keys().any(|node| is_owed(node)) {
                if is_over_quota {
                    hold.rooms.clear();
                    over_quota.insert(namespace.clone());
                } else {
                    taken.extend(suited.iter().cloned());
                }
                saving.insert(namespace);
                holds.push(Hold { is_waiting: true, ..hold });
                if group.saving.saved_since.is_none() {
                    info!("saving room for the pod group {}", group.key);
                    group.saving.saved_since = Some(now);
                }
            }
        }
        self.sites.changes.gains +=
            u64::from(self.sites.holds.iter().any(|old| !holds.contains(old)));
        self.sites.holds = holds;
    }
}
