//! The nodes as a group sees them: what each offers, and who is on it.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, LazyLock},
    time::Instant,
};

use colo_common::cluster::{Node, Pod, names};
use k8s_openapi::api::core::v1::Taint;
use kube::ResourceExt;

use super::{
    Moment,
    accounts::Accounts,
    holds::Hold,
    labels::Labels,
    needs::Needs,
    shape::{Seen, Shape},
    shares::Shares,
    unbound::Unbound,
};

static NO_LABELS: LazyLock<Labels> = LazyLock::new(Labels::default);

#[derive(Default)]
pub struct Sites {
    /// By name. A site lasts while a Node or a pod bears the name.
    pub nodes: BTreeMap<Arc<str>, Site>,
    /// By UID: the node of each tenant.
    homes: HashMap<Arc<str>, Arc<str>>,
    namespaces: HashMap<Arc<str>, (Labels, u32)>,
    pub unbound: Unbound,
    pub accounts: Accounts,
    pub shares: Shares,
    pub holds: Vec<Hold>,
    pub changes: Changes,
}

/// Counts, by which a conclusion knows that it may be out of date.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Changes {
    /// Of the nodes' and namespaces' labels, and the taints.
    pub layout: u64,
    /// Of which pods are where.
    pub tenancy: u64,
    /// Of anything that may have made room.
    pub gains: u64,
}

#[derive(Default)]
pub struct Site {
    pub facts: Option<NodeInfo>,
    pub booked: Needs,
    pub tenants: Vec<Tenant>,
    /// When it last gained room, or changed its labels or taints.
    pub gained: Option<Instant>,
}

pub struct NodeInfo {
    pub labels: Labels,
    /// Those that keep a pod off.
    pub taints: Vec<Taint>,
    pub offered: Needs,
    round: u32,
}

/// A bound pod that has not ended.
#[derive(PartialEq)]
pub struct Tenant {
    pub uid: Arc<str>,
    namespace: Arc<str>,
    labels: Labels,
    pub needs: Needs,
    pub priority: i32,
    pub is_batch: bool,
    pub is_leaving: bool,
    /// Whether Colo decides who has its room next.
    pub is_ours: bool,
    /// Whether its controller would replace it with a pod that another scheduler places.
    is_replaced_by_others: bool,
    round: u32,
}

impl Tenant {
    /// Whether a member of this priority and class may have its room.
    pub fn yields_to(&self, priority: i32, is_batch: bool) -> bool {
        self.priority < priority && (self.is_batch || !is_batch) && !self.would_come_back()
    }

    /// No scheduler honours another's nominations, so its replacement would take the room again.
    pub fn would_come_back(&self) -> bool {
        self.is_replaced_by_others && !self.is_leaving
    }
}

impl Sites {
    pub fn facts(&self, node: &str) -> Option<&NodeInfo> {
        self.nodes.get(node)?.facts.as_ref()
    }

    /// The nodes that suit a pod, and for a batch pod are open.
    pub fn suited<'a>(
        &'a self,
        shape: &Shape,
        at: Moment,
    ) -> impl Iterator<Item = (&'a Arc<str>, &'a Site, &'a NodeInfo)> {
        let all =
            self.nodes.iter().filter_map(|(name, site)| Some((name, site, site.facts.as_ref()?)));
        all.filter(move |(name, _, facts)| {
            shape.suits(name, facts) && (!shape.is_batch || (at.objection)(name).is_none())
        })
    }

    pub fn seen<'a>(&'a self, namespace: &'a str, labels: &'a Labels) -> Seen<'a> {
        let namespace_labels = self.namespaces.get(namespace).map_or(&*NO_LABELS, |it| &it.0);
        Seen { namespace, namespace_labels, labels }
    }

    pub fn seen_tenant<'a>(&'a self, tenant: &'a Tenant) -> Seen<'a> {
        self.seen(&tenant.namespace, &tenant.labels)
    }

    pub fn set_node(&mut self, node: &Node, round: u32, now: Instant) {
        let bars = node.spec.taints.iter().filter(|it| it.effect != "PreferNoSchedule");
        let mut taints: Vec<_> = bars.cloned().collect();
        if node.spec.unschedulable {
            let (key, effect) = ("node.kubernetes.io/unschedulable".into(), "NoSchedule".into());
            taints.push(Taint { key, effect, ..Taint::default() });
        }
        let (labels, offered) = (Labels::of(node.labels()), Needs::of(&node.status.allocatable));
        let new = NodeInfo { labels, taints, offered, round };
        let (site, gains) =
            (self.nodes.entry(node.name_any().into()).or_default(), self.changes.gains);
        match &site.facts {
            Some(old) if old.labels == new.labels && old.taints == new.taints => {
                self.changes.gains += u64::from(new.offered.exceeds(&old.offered));
                self.changes.tenancy += u64::from(new.offered != old.offered);
            }
            _ => self.changes.rearranged(),
        }
        site.facts = Some(new);
        if self.changes.gains != gains {
            site.gained = Some(now);
        }
    }

    pub fn has_tenant(&self, uid: &str) -> bool {
        self.homes.contains_key(uid)
    }

    /// `is_gone` is given a node's name, and the round of listing that last saw it.
    pub fn drop_nodes(&mut self, is_gone: impl Fn(&str, u32) -> bool) {
        self.nodes.retain(|name, site| {
            if site.facts.take_if(|it| is_gone(name, it.round)).is_some() {
                self.changes.rearranged();
            }
            site.facts.is_some() || !site.tenants.is_empty()
        });
    }

    pub fn set_namespace(&mut self, name: &str, labels: Labels, round: u32) {
        if self.namespaces.get(name).is_none_or(|old| old.0 != labels) {
            self.changes.layout += 1;
        }
        self.namespaces.insert(name.into(), (labels, round));
    }

    /// A namespace goes after its pods, so no conclusion changes.
    pub fn drop_namespaces(&mut self, is_gone: impl Fn(&str, u32) -> bool) {
        self.namespaces.retain(|name, (_, round)| !is_gone(name, *round));
    }

    pub fn set_tenant(&mut self, pod: &Pod, uid: &str, node: &str, round: u32) {
        let uid = shared(self.homes.get_key_value(uid), uid);
        let namespace = pod.metadata.namespace.as_deref().unwrap_or_default();
        let new = Tenant {
            uid: uid.clone(),
            namespace: shared(self.namespaces.get_key_value(namespace), namespace),
            labels: Labels::of(pod.labels()),
            needs: Needs::of_pod(pod),
            priority: pod.spec.priority.unwrap_or(0),
            is_batch: pod.is_batch(),
            is_leaving: pod.metadata.deletion_timestamp.is_some(),
            is_ours: pod.spec.scheduler_name.as_deref() == Some(names::SCHEDULER),
            is_replaced_by_others: pod.controller().is_some()
                && pod.spec.scheduler_name.as_deref() != Some(names::SCHEDULER),
            round,
        };
        let node = shared(self.nodes.get_key_value(node), node);
        let site = self.nodes.entry(node.clone()).or_default();
        if let Some(at) = site.tenants.iter().position(|it| it.uid == uid) {
            if site.tenants[at] == new {
                return;
            }
            site.booked.remove(&site.tenants.swap_remove(at).needs);
            self.changes.gains += 1;
        }
        self.changes.tenancy += 1;
        site.booked.add(&new.needs);
        site.tenants.push(new);
        self.homes.insert(uid, node);
    }

    pub fn drop_tenant(&mut self, uid: &str, now: Instant) {
        let Some(node) = self.homes.remove(uid) else { return };
        let Some(site) = self.nodes.get_mut(&node) else { return };
        for gone in site.tenants.extract_if(.., |it| *it.uid == *uid) {
            site.booked.remove(&gone.needs);
        }
        site.gained = Some(now);
        if site.facts.is_none() && site.tenants.is_empty() {
            self.nodes.remove(&node);
        }
        self.changes.tenancy += 1;
        self.changes.gains += 1;
    }

    /// Drops those that this round of listing has not seen.
    pub fn sweep_tenants(&mut self, round: u32, now: Instant) {
        let missed = self.nodes.values().flat_map(|it| &it.tenants).filter(|it| it.round != round);
        let missed: Vec<_> = missed.map(|it| it.uid.clone()).collect();
        missed.iter().for_each(|uid| self.drop_tenant(uid, now));
    }
}

impl Changes {
    fn rearranged(&mut self) {
        self.layout += 1;
        self.gains += 1;
    }
}

/// The key that a map already has, or else a new one.
fn shared<V>(known: Option<(&Arc<str>, &V)>, name: &str) -> Arc<str> {
    known.map_or_else(|| name.into(), |(key, _)| key.clone())
}
