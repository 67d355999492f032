//! Keeps a pod from room that is not its own: by its namespace's quota, others' fair shares, and
//! what is saved for groups. Wakes it when that has changed.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashMap},
    time::{Duration, Instant},
};

use colo_common::cluster::{Amounts, Pod};

use super::{
    Groups, Moment, Order,
    group::{Group, Key, State, is_due},
    needs::Needs,
    object::{Reason, Why},
    quota::Scope,
    shape::Shape,
    sites::Sites,
};
use crate::cache::{self, PodName};

/// How every reason here begins.
pub const WAITS: &str = "it waits for ";
pub const OVER_QUOTA: &str = "it waits for the ResourceQuota";
pub const SHARE: &str = "it waits for namespaces that are further below their fair share";
pub const SAVED: &str = "it waits for a pod group, for which the room is saved";
/// Before a pod that was woken, and has not come, is woken again.
const AGAIN: Duration = Duration::from_secs(5);
/// In one pass, for each namespace: how many pods are woken, and how many may be found not to fit.
const MAX_WAKES: usize = 32;
const MAX_MISSES: usize = 8;

/// The pods that were refused here, by namespace and then in the order of their refusal.
#[derive(Default)]
pub struct Refused {
    by_namespace: BTreeMap<String, BTreeMap<u64, (PodName, Option<Instant>)>>,
    /// By UID: its namespace, and its place there.
    places: HashMap<String, (String, u64)>,
    count: u64,
}

impl Refused {
    pub fn add(&mut self, pod: &Pod) {
        let id = PodName::of(pod);
        self.count += 1;
        let (_, place) =
            self.places.entry(id.uid.clone()).or_insert((id.namespace.clone(), self.count));
        self.by_namespace.entry(id.namespace.clone()).or_default().insert(*place, (id, None));
    }

    pub fn has(&self, uid: &str) -> bool {
        self.places.contains_key(uid)
    }

    pub fn remove(&mut self, uid: &str) {
        let Some((namespace, place)) = self.places.remove(uid) else { return };
        if self
            .by_namespace
            .get_mut(&namespace)
            .is_some_and(|pods| pods.remove(&place).is_some() && pods.is_empty())
        {
            self.by_namespace.remove(&namespace);
        }
    }

    pub fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        Vec::from_iter(self.places.keys().filter(|uid| !keep(uid)).cloned())
            .iter()
            .for_each(|uid| self.remove(uid));
    }
}

/// One pod that asks for room.
struct Applicant<'a> {
    namespace: &'a str,
    scope: &'a Scope,
    shape: &'a Shape,
    group: Option<&'a Key>,
}

impl<'a> Applicant<'a> {
    fn of(pod: &'a Pod, (scope, shape, group): &'a (Scope, Shape, Option<Key>)) -> Self {
        let namespace = pod.metadata.namespace.as_deref().unwrap_or_default();
        Self { namespace, scope, shape, group: group.as_ref() }
    }
}

impl Groups {
    /// Gives why it may have no node at all, or else a test of each node. `more` is counted with it.
    fn judge<'a>(
        &'a self,
        pod: &'a Applicant,
        more: Amounts,
    ) -> Result<impl Fn(&str) -> Option<&'static str>, String> {
        let (sites, Applicant { namespace, scope, shape, group }) = (&self.sites, pod);
        let amounts = shape.needs.batch();
        let turn = self.turn.as_ref().and_then(|turn| self.all.get(&turn.key));
        let is_own_turn = turn.is_some_and(|turn| Some(&turn.key) == *group);
        let promised = turn.filter(|turn| {
            !is_own_turn && *turn.key.namespace == **namespace && !sites.has_hold(&turn.key)
        });
        let promised = promised.map(|turn| turn.unbooked_need(sites)).unwrap_or_default()
            + sites.held_of_quota(namespace, *group, shape.priority);
        let promised = promised
            .zip(amounts, |promised, asked| if asked > 0 && !is_own_turn { promised } else { 0 });
        if let Some(quota) =
            sites.accounts.quota_passed(namespace, scope, amounts + more + promised)
        {
            return Err(format!("{WAITS}{quota}"));
        }
        let has_right = is_own_turn || group.is_some_and(|key| sites.has_hold(key));
        let is_owed = sites.owed_to_others(namespace, shape.priority, amounts);
        Ok(move |node: &str| {
            let saved = sites.takes_held(node, shape, *group).then_some(SAVED);
            saved.or_else(|| (!has_right && is_owed(node)).then_some(SHARE))
        })
    }

    /// The nodes among these that the pod may not have, each with the reason.
    pub fn restrict<'a>(
        &mut self,
        pod: &Pod,
        nodes: &[&'a str],
    ) -> Vec<(&'a str, Cow<'static, str>)> {
        let uid = cache::uid(pod);
        self.unpass(uid);
        let parts = (Scope::of(pod), Shape::of(pod), Key::of_member(pod));
        let applicant = Applicant::of(pod, &parts);
        let barred = match self.judge(&applicant, Amounts::default()) {
            Ok(why) => {
                Vec::from_iter(nodes.iter().filter_map(|node| Some((*node, why(node)?.into()))))
            }
            Err(why) => nodes.iter().copied().zip(std::iter::repeat(why.into())).collect(),
        };
        if !barred.is_empty() && self.shape_of(uid).is_some() {
            self.refused.add(pod);
        }
        barred
    }

    /// The scheduler has a node for the pod.
    pub fn passed(&mut self, pod: &Pod, round: u32, now: Instant) {
        self.refused.remove(cache::uid(pod));
        self.sites.accounts.pass(pod, round, now);
        self.sites.shares.take(pod.batch_requests());
    }

    /// The scheduler no longer has a node for the pod.
    pub fn unpass(&mut self, uid: &str) {
        self.sites.unbound.forget_binding(uid);
        self.sites.changes.gains += u64::from(self.sites.accounts.unpass(uid));
    }

    /// Whether preempting on the node would get the pod nothing, since the filter would then refuse it.
    pub fn would_refuse(&self, pod: &Pod, node: &str) -> bool {
        let parts = (Scope::of(pod), Shape::of(pod), Key::of_member(pod));
        let applicant = Applicant::of(pod, &parts);
        self.judge(&applicant, Amounts::default()).map_or(true, |why| why(node).is_some())
    }

    /// Wakes as many of the refused pods as now have room.
    pub(super) fn wake_refused(&mut self, at: Moment) {
        let (mut due, none) = (Vec::new(), Scope::default());
        for (namespace, pods) in &self.refused.by_namespace {
            let (mut more, mut wakes, mut planned) =
                (Amounts::default(), 0, HashMap::<&str, Needs>::new());
            let asleep = pods.iter().filter(|(_, (_, woken))| is_due(*woken, AGAIN, at.now));
            let mut missed = Vec::new();
            for (place, (id, _)) in asleep {
                let Some(shape) = self.shape_of(&id.uid).filter(|shape| !missed.contains(shape))
                else {
                    continue;
                };
                let scope =
                    self.sites.accounts.pods.get(id.uid.as_str()).map_or(&none, |pod| &pod.scope);
                let applicant =
                    Applicant { namespace, scope, shape, group: self.homes.get(id.uid.as_str()) };
                let node = self.judge(&applicant, more).ok().and_then(|why| {
                    self.sites.suited(shape, at).find(|(name, site, facts)| {
                        let mut booked = site.booked.clone();
                        planned.get(&***name).into_iter().for_each(|needs| booked.add(needs));
                        shape.needs.times_in(&facts.offered, &booked) > 0 && why(name).is_none()
                    })
                });
                if let Some((name, ..)) = node {
                    planned.entry(name).or_default().add(&shape.needs);
                    more = more + shape.needs.batch();
                    due.push((namespace.clone(), *place));
                    wakes += 1;
                } else {
                    missed.push(shape);
                }
                if wakes >= MAX_WAKES || missed.len() >= MAX_MISSES {
                    break;
                }
            }
        }
        for (namespace, place) in due {
            if let Some((id, woken)) =
                self.refused.by_namespace.get_mut(&namespace).and_then(|pods| pods.get_mut(&place))
            {
                *woken = Some(at.now);
                self.orders.push(Order::Wake(id.clone()));
            }
        }
    }
}

impl Group {
    /// The least of the batch resources that it must still book, beyond what has passed the filter.
    pub fn unbooked_need(&self, sites: &Sites) -> Amounts {
        let has_passed = |uid: &str| sites.accounts.has_passed(uid);
        let (passed, mut others): (Vec<_>, Vec<_>) =
            self.candidates().partition(|member| has_passed(&member.uid));
        others.sort_by_cached_key(|member| {
            (member.pod.shape.needs.batch().cpu, member.pod.shape.needs.batch().memory)
        });
        let needed = others.iter().take(self.need(sites).unwrap_or(0).saturating_sub(passed.len()));
        let minimum = self.awaited_minimum().unwrap_or_default().batch();
        let passed: Amounts = passed.iter().map(|member| member.pod.shape.needs.batch()).sum();
        needed
            .map(|member| member.pod.shape.needs.batch())
            .sum::<Amounts>()
            .zip(minimum - passed, u64::max)
    }

    fn scope<'a>(&self, sites: &'a Sites) -> Option<&'a Scope> {
        self.candidates().find_map(|member| Some(&sites.accounts.pods.get(&member.uid)?.scope))
    }

    /// A group counts whole, so that two cannot each hold a part of one quota.
    pub fn check_quota(&self, sites: &Sites) -> Result<(), Why> {
        let namespace = &*self.key.namespace;
        if sites.accounts.namespaces.get(namespace).is_none_or(|account| account.quotas.is_empty())
        {
            return Ok(());
        }
        let wanted = self.unbooked_need(sites)
            + sites.held_of_quota(namespace, Some(&self.key), self.priority().unwrap_or(0));
        let quota = sites.accounts.quota_passed(
            namespace,
            self.scope(sites).unwrap_or(&Scope::default()),
            wanted,
        );
        quota.map_or(Ok(()), |quota| {
            Err(Reason::OverQuota.because(format!("waits for {quota} for all that it needs")))
        })
    }

    /// Whether its namespace's quotas would hold it, were it alone there.
    pub fn fits_quota_alone(&self, sites: &Sites) -> bool {
        let bound: Amounts =
            self.in_state(State::Bound).map(|member| member.pod.shape.needs.batch()).sum();
        let quotas = sites
            .accounts
            .namespaces
            .get(&self.key.namespace)
            .into_iter()
            .flat_map(|account| account.quotas.values());
        let mut own =
            quotas.filter(|(quota, _)| self.scope(sites).is_none_or(|scope| quota.covers(scope)));
        own.all(|(quota, _)| !(bound + self.unbooked_need(sites)).exceeds(quota.hard))
    }
}
