//! Evicts for a namespace that has waited below its fair share, where the operator has asked for that.
//!
//! A victim's namespace keeps at least the share that the other then has, so no eviction is undone
//! by the next.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use colo_common::cluster::Amounts;

use super::{
    Groups, Moment, Order,
    accounts::{Account, Borrower},
    group::{Key, State},
    needs::Needs,
    shape::Shape,
    sites::{Site, Tenant},
};

/// How long the watch may take to show that a victim is leaving.
pub const WATCH_LAG: Duration = Duration::from_secs(5);
/// How long a pod whose eviction was refused is then left alone.
const SPARED_FOR: Duration = Duration::from_secs(60);
/// How many pods or groups of each namespace get room in one pass.
const MAX_SERVED: usize = 16;

/// The cluster as it will be, once the victims have gone and those that they make room for have come.
#[derive(Clone, Default)]
struct Outcome<'a> {
    /// By node: what comes.
    added: HashMap<&'a str, Needs>,
    /// By namespace: what comes, and what goes.
    changes: HashMap<&'a str, (Amounts, Amounts)>,
    /// By UID, each with the namespace for whose sake it goes.
    victims: HashMap<&'a str, (&'a Borrower, &'a str)>,
}

/// What an eviction costs, the gravest first: whether it breaks a group, its priority, and the work lost.
type Cost = (bool, i32, u64);

impl Groups {
    pub(super) fn reclaim(&mut self, after: Duration, at: Moment) {
        let (accounts, mut outcome) = (&self.sites.accounts, Outcome::default());
        let is_leaving = |tenant: &&Tenant| self.is_leaving(tenant, at.now);
        for pod in self
            .sites
            .nodes
            .values()
            .flat_map(|site| &site.tenants)
            .filter(is_leaving)
            .filter_map(|tenant| accounts.pods.get(&tenant.uid))
        {
            let (_, goes) = outcome.changes.entry(&pod.id.namespace).or_default();
            *goes = *goes + pod.amounts;
        }
        let mut demands = Vec::from_iter(&self.sites.shares.demands);
        demands.sort_by(|a, b| {
            self.share(&outcome, &a.namespace).total_cmp(&self.share(&outcome, &b.namespace))
        });
        for demand in demands {
            let (mut served, mut groups) = (0, Vec::new());
            let has_waited = |uid: &&Arc<str>| {
                accounts.pods.get(*uid).is_some_and(|pod| pod.seen + after <= at.now)
            };
            for uid in demand.pods.iter().filter(has_waited) {
                let group = self.homes.get(uid).and_then(|key| self.all.get(key));
                let need = group.and_then(|group| group.need(&self.sites)).unwrap_or(0);
                let shapes: Vec<&Shape> = match group.filter(|_| need > 0) {
                    Some(group) if groups.contains(&&group.key) => continue,
                    Some(group) => {
                        groups.push(&group.key);
                        group.candidates().take(need).map(|member| &*member.pod.shape).collect()
                    }
                    None => self.shape_of(uid).into_iter().collect(),
                };
                // Only the scheduler can tell where any other could go.
                if !shapes.iter().all(|shape| shape.is_plain()) {
                    continue;
                }
                let applicant = (&*demand.namespace, group.map(|group| &group.key));
                let Some(next) = self.make_room(outcome.clone(), applicant, &shapes, at) else {
                    break;
                };
                (outcome, served) = (next, served + 1);
                if served == MAX_SERVED {
                    break;
                }
            }
        }
        let victims = Vec::from_iter(
            outcome
                .victims
                .into_values()
                .map(|(pod, namespace)| (pod.id.clone(), namespace.to_owned())),
        );
        for (pod, namespace) in victims {
            self.sites
                .accounts
                .pods
                .entry(pod.uid.as_str().into())
                .and_modify(|pod| pod.reclaimed = Some(at.now));
            self.orders.push(Order::Reclaim(pod, namespace));
        }
    }

    fn is_leaving(&self, tenant: &Tenant, now: Instant) -> bool {
        tenant.is_leaving
            || self
                .sites
                .accounts
                .pods
                .get(&tenant.uid)
                .and_then(|pod| pod.reclaimed)
                .is_some_and(|when| now < when + WATCH_LAG)
    }

    fn share(&self, outcome: &Outcome, namespace: &str) -> f64 {
        let (account, (comes, goes)) = (
            self.sites.accounts.namespaces.get(namespace),
            outcome.changes.get(namespace).copied().unwrap_or_default(),
        );
        self.sites.shares.share(
            account.map(Account::booked).unwrap_or_default() + comes - goes,
            account.map_or(1.0, Account::weight),
        )
    }

    /// `None` unless all of them then have a node, as far as can be foreseen.
    fn make_room<'a>(
        &'a self,
        mut outcome: Outcome<'a>,
        (namespace, group): (&'a str, Option<&Key>),
        shapes: &[&Shape],
        at: Moment,
    ) -> Option<Outcome<'a>> {
        let (comes, _) = outcome.changes.entry(namespace).or_default();
        *comes = *comes + shapes.iter().map(|shape| shape.needs.batch()).sum();
        for shape in shapes {
            let nodes = self.sites.suited(shape, at).filter(|(name, ..)| {
                !self.sites.held(name, group, shape.priority).overlaps(&shape.needs)
            });
            let plans = nodes.filter_map(|(name, site, _)| {
                Some((name, self.victims_on((name, site), &outcome, (namespace, shape), at.now)?))
            });
            let (node, victims) = plans.min_by_key(|(_, victims)| {
                victims.iter().map(|(cost, _)| *cost).reduce(|sum, cost| {
                    (sum.0 || cost.0, sum.1.max(cost.1), sum.2.saturating_add(cost.2))
                })
            })?;
            outcome.added.entry(node).or_default().add(&shape.needs);
            victims.into_iter().for_each(|(_, pod)| self.evict(&mut outcome, pod, namespace));
        }
        Some(outcome)
    }

    fn evict<'a>(&self, outcome: &mut Outcome<'a>, pod: &'a Borrower, namespace: &'a str) {
        let (_, goes) = outcome.changes.entry(&pod.id.namespace).or_default();
        *goes = *goes + self.broken_by(pod).unwrap_or(pod.amounts);
        outcome.victims.insert(&pod.id.uid, (pod, namespace));
    }

    /// What the pod's whole group has booked, if the group needs it.
    fn broken_by(&self, pod: &Borrower) -> Option<Amounts> {
        let group = self.all.get(self.homes.get(pod.id.uid.as_str())?)?;
        group.members.get(pod.id.uid.as_str()).filter(|member| !member.pod.is_spare)?;
        Some(group.in_state(State::Bound).map(|member| member.pod.shape.needs.batch()).sum())
    }

    fn victims_on<'a>(
        &'a self,
        (node, site): (&str, &'a Site),
        outcome: &Outcome<'a>,
        (namespace, shape): (&'a str, &Shape),
        now: Instant,
    ) -> Option<Vec<(Cost, &'a Borrower)>> {
        let (accounts, offered, mut booked) =
            (&self.sites.accounts, &site.facts.as_ref()?.offered, site.booked.clone());
        outcome
            .added
            .get(node)
            .into_iter()
            .chain([&shape.needs])
            .for_each(|needs| booked.add(needs));
        let (gone, staying): (Vec<_>, Vec<_>) = site.tenants.iter().partition(|tenant| {
            self.is_leaving(tenant, now) || outcome.victims.contains_key(&*tenant.uid)
        });
        gone.iter().for_each(|tenant| booked.remove(&tenant.needs));
        let candidates = staying.into_iter().filter_map(|tenant| {
            let pod = accounts.pods.get(&tenant.uid).filter(|pod| {
                pod.priority <= shape.priority
                    && pod.reclaimed.is_none_or(|when| when + SPARED_FOR <= now)
            })?;
            let seconds = accounts.latest.duration_since(pod.since).as_secs().unsigned_abs() + 1;
            Some((
                (
                    self.broken_by(pod).is_some(),
                    pod.priority,
                    seconds.saturating_mul(pod.amounts.cpu.max(1)),
                ),
                tenant,
                pod,
            ))
        });
        let mut candidates = Vec::from_iter(candidates);
        candidates.sort_by_key(|(cost, ..)| *cost);
        let (least, mut victims) = (self.share(outcome, namespace), Vec::new());
        let mut after = Outcome { changes: outcome.changes.clone(), ..Outcome::default() };
        for (cost, tenant, pod) in candidates {
            if !shape.needs.overbooked_part(offered, &booked).overlaps(&tenant.needs) {
                continue;
            }
            let mut next = after.clone();
            self.evict(&mut next, pod, namespace);
            if pod.id.namespace != namespace && self.share(&next, &pod.id.namespace) >= least {
                booked.remove(&tenant.needs);
                victims.push((cost, pod, &tenant.needs));
                after = next;
            }
        }
        if shape.needs.is_overbooked(offered, &booked) {
            return None;
        }
        // A cheap victim may be needless beside a larger one that came after it.
        let needed = victims.into_iter().rev().filter(|(.., needs)| {
            booked.add(needs);
            let is_needed = shape.needs.is_overbooked(offered, &booked);
            if is_needed {
                booked.remove(needs);
            }
            is_needed
        });
        Some(needed.map(|(cost, pod, _)| (cost, pod)).collect())
    }
}
