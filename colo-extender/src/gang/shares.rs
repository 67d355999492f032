//! Fair shares of the lent capacity, by dominant resource.
//!
//! A namespace's share is the larger of its parts of the lent CPU and memory, over its weight. A pod
//! may not take room that the namespaces with smaller shares need in order to catch up with its own.
//! Only pods that could run count as need, so what one namespace leaves, another uses.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use colo_common::cluster::Amounts;

use super::{
    Groups, Moment, accounts::Account, object::Reason, shape::Shape, sites::Sites,
    standing::Standing,
};

/// Of each namespace's waiting pods, this many at the head count as its need.
const MAX_WAITERS: usize = 1024;
/// And this many different kinds of them.
const MAX_KINDS: usize = 8;
/// A pod that leaves room unused for this long is kept out by something else, such as a volume.
const UNUSED: Duration = Duration::from_secs(5);
/// It then does not count for this long.
const IGNORED: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Shares {
    /// What all the nodes lend.
    pub capacity: Amounts,
    pub demands: Vec<Demand>,
}

/// What one namespace waits for, as of the last look.
pub struct Demand {
    pub namespace: Arc<str>,
    /// The UIDs of the pods that count, in order.
    pub pods: Vec<Arc<str>>,
    total: Amounts,
    first: Amounts,
    /// The highest of any of them. A pod above that need not leave them room.
    priority: i32,
    /// The open nodes that any of them could use, and what those have free.
    nodes: HashSet<Arc<str>>,
    free: Amounts,
}

fn each(amounts: Amounts) -> [f64; 2] {
    [amounts.cpu as f64, amounts.memory as f64]
}

impl Shares {
    pub fn share(&self, booked: Amounts, weight: f64) -> f64 {
        let parts = each(booked).into_iter().zip(each(self.capacity)).filter(|(_, all)| *all > 0.0);
        parts.map(|(booked, all)| booked / all).fold(0.0, f64::max) / weight
    }

    pub fn share_of(&self, account: Option<&Account>) -> f64 {
        account.map_or(0.0, |account| self.share(account.booked(), account.weight()))
    }

    /// How much of its demand would bring a namespace to this share.
    fn need(&self, demand: &Demand, account: Option<&Account>, share: f64) -> [f64; 2] {
        let (booked, weight) = account
            .map_or((Amounts::default(), 1.0), |account| (account.booked(), account.weight()));
        let [booked, all, total, first] =
            [booked, self.capacity, demand.total, demand.first].map(each);
        let asked = (0..2).filter(|at| total[*at] > 0.0);
        let part =
            asked.map(|at| (share * weight * all[at] - booked[at]) / total[at]).fold(1.0, f64::min);
        [0, 1].map(|at| (total[at] * part).max(first[at]))
    }

    /// Counts a pod that has passed the filter against the free room, until the next look.
    pub fn take(&mut self, amounts: Amounts) {
        self.demands.iter_mut().for_each(|demand| demand.free = demand.free - amounts);
    }
}

impl Sites {
    /// Gives a test of whether so much, on a node, would take room that other namespaces are owed.
    pub fn owed_to_others(
        &self,
        namespace: &str,
        priority: i32,
        amounts: Amounts,
    ) -> impl Fn(&str) -> bool {
        let (shares, account) =
            (&self.shares, |namespace: &str| self.accounts.namespaces.get(namespace));
        let own = shares.share_of(account(namespace));
        let behind = shares.demands.iter().filter(|demand| {
            priority <= demand.priority && shares.share_of(account(&demand.namespace)) < own
        });
        let mut needs = Vec::from_iter(
            behind.map(|demand| (demand, shares.need(demand, account(&demand.namespace), own))),
        );
        let is_short = move |needs: &mut dyn Iterator<Item = &(&Demand, [f64; 2])>,
                             pick: fn(u64, u64) -> u64| {
            let sums =
                needs.map(|(demand, need)| (*need, demand.free)).reduce(|sum, (need, free)| {
                    ([0, 1].map(|at| sum.0[at] + need[at]), sum.1.zip(free, pick))
                });
            let asked = each(amounts);
            sums.is_some_and(|(need, free)| {
                (0..2).any(|at| {
                    asked[at] > 0.0 && need[at] > 0.0 && asked[at] + need[at] > each(free)[at]
                })
            })
        };
        // Mostly there is room for all, and no node need be looked up.
        if !is_short(&mut needs.iter(), u64::min) {
            needs.clear();
        }
        move |node| {
            is_short(&mut needs.iter().filter(|(demand, _)| demand.nodes.contains(node)), u64::max)
        }
    }
}

impl Groups {
    /// Of a pod that waits for the scheduler `colo`.
    pub(super) fn shape_of(&self, uid: &str) -> Option<&Shape> {
        let member = || Some(&*self.all.get(self.homes.get(uid)?)?.members.get(uid)?.pod.shape);
        member().or_else(|| self.sites.unbound.shape_of(uid))
    }

    /// Whether a member is kept waiting only by a lack of room. Any other pod is taken to be.
    fn lacks_only_room(&self, uid: &str, now: Instant) -> bool {
        self.homes.get(uid).and_then(|key| self.all.get(key)).is_none_or(|group| {
            match &group.assessment.standing {
                Standing::Barred(why) => {
                    why.reason == Reason::NoRoom && group.saving.could_fit(now)
                }
                _ => group.failures() < 2,
            }
        })
    }

    pub(super) fn assess_demands(&mut self, at: Moment) {
        let offered =
            self.sites.nodes.values().filter_map(|site| Some(site.facts.as_ref()?.offered.batch()));
        self.sites.shares.capacity = offered.sum();
        let accounts = &self.sites.accounts.namespaces;
        let is_shared = accounts
            .values()
            .filter(|account| account.waiting().len() > 0 || !account.booked().is_zero())
            .nth(1)
            .is_some();
        let waiting =
            accounts.iter().filter(|(_, account)| is_shared && account.waiting().len() > 0);
        let mut offers = Vec::new();
        let demands = waiting
            .filter_map(|(namespace, account)| self.demand(namespace, account, at, &mut offers))
            .collect();
        self.sites.shares.demands = demands;
        for (uid, offered) in offers {
            self.sites.accounts.pods.entry(uid).and_modify(|pod| pod.offered = offered);
        }
    }

    /// Adds to `offers` each pod whose `offered` is to change.
    fn demand(
        &self,
        namespace: &Arc<str>,
        account: &Account,
        at: Moment,
        offers: &mut Vec<(Arc<str>, Option<Instant>)>,
    ) -> Option<Demand> {
        let (sites, none) = (&self.sites, Amounts::default());
        let mut demand = Demand {
            namespace: namespace.clone(),
            pods: Vec::new(),
            total: none,
            first: none,
            priority: i32::MIN,
            nodes: HashSet::new(),
            free: none,
        };
        // Each with the nodes that could hold it, and whether it may have one of them now.
        let mut kinds = Vec::<(&Shape, Vec<&Arc<str>>, bool)>::new();
        let mut counted = HashSet::new();
        for uid in
            account.waiting().take(MAX_WAITERS).filter(|uid| self.lacks_only_room(uid, at.now))
        {
            let Some((pod, shape)) = sites.accounts.pods.get(uid).zip(self.shape_of(uid)) else {
                continue;
            };
            let unused = pod.offered.map(|offered| {
                at.now.saturating_duration_since(offered.max(account.served.unwrap_or(offered)))
            });
            if unused.is_some_and(|unused| (UNUSED..IGNORED).contains(&unused))
                || sites
                    .accounts
                    .quota_passed(namespace, &pod.scope, demand.total + pod.amounts)
                    .is_some()
            {
                continue;
            }
            if kinds.len() < MAX_KINDS && !kinds.iter().any(|(kind, ..)| *kind == shape) {
                let is_owed = sites.owed_to_others(namespace, pod.priority, pod.amounts);
                let nodes = Vec::from_iter(
                    sites
                        .suited(shape, at)
                        .filter(|(_, _, facts)| !shape.needs.exceeds(&facts.offered))
                        .map(|(name, ..)| name),
                );
                let has_room =
                    nodes.iter().any(|node| sites.has_room(node, shape, None) && !is_owed(node));
                kinds.push((shape, nodes, has_room));
            }
            let Some((kind, (_, nodes, has_room))) = kinds
                .iter()
                .enumerate()
                .find(|(_, (kind, nodes, _))| *kind == shape && !nodes.is_empty())
            else {
                continue;
            };
            // Room for one member is of no use to a group that needs several.
            let goes_alone =
                self.homes.get(uid).and_then(|key| self.all.get(key)).is_none_or(|group| {
                    matches!(group.assessment.standing, Standing::Whole | Standing::Free)
                });
            let offered = (*has_room && goes_alone)
                .then(|| pod.offered.filter(|_| unused < Some(IGNORED)).unwrap_or(at.now));
            offers.extend((offered != pod.offered).then(|| (uid.clone(), offered)));
            if counted.insert(kind) {
                demand.nodes.extend(nodes.iter().copied().cloned());
            }
            demand.first = if demand.pods.is_empty() { pod.amounts } else { demand.first };
            (demand.total, demand.priority) =
                (demand.total + pod.amounts, demand.priority.max(pod.priority));
            demand.pods.push(uid.clone());
        }
        let free =
            demand.nodes.iter().filter_map(|node| sites.nodes.get(node)).filter_map(|site| {
                Some(site.facts.as_ref()?.offered.batch() - site.booked.batch())
            });
        demand.free = free.sum::<Amounts>() - sites.accounts.unseen();
        (!demand.pods.is_empty()).then_some(demand)
    }
}
