//! What the extender knows of the cluster: a small record for each node, pod and application.
//!
//! Objects are decoded, folded in and dropped. A fresh list updates the records in place, marking
//! each, and then sweeps the unmarked, so it neither doubles the memory nor leaves a gap.
//! Nothing here does I/O or reads a clock, but for `watch`.

mod apps;
mod nodes;
mod pods;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;
mod waiting;
mod watch;

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Instant,
};

use colo_common::cluster::Pod;
use kube::runtime::watcher::Event;

use self::{apps::Apps, pods::PodRecord, waiting::Waiting};
pub use self::{
    apps::Character,
    nodes::{Health, NodeRecord},
    pods::{uid, weight},
    waiting::PodName,
    watch::follow,
};
use crate::{
    gang::{AnyGroup, Groups, Moment, Namespace, quota::ResourceQuota},
    schedule::objection,
};

/// What is watched.
pub const KINDS: [&str; 6] =
    ["nodes", "nodereports", "pods", "podgroups", "namespaces", "resourcequotas"];

#[derive(Clone, Default)]
pub struct Cache(Arc<Mutex<Cluster>>);

impl Cache {
    pub fn lock(&self) -> MutexGuard<'_, Cluster> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Default)]
pub struct Cluster {
    /// By name. A record lasts while a Node, a report or a pod bears the name.
    pub nodes: HashMap<Arc<str>, NodeRecord, ahash::RandomState>,
    /// By UID, those of any class that hold a place on a node.
    pods: HashMap<Box<str>, PodRecord>,
    /// The pods whose place was guessed, oldest first.
    guesses: VecDeque<(Instant, Box<str>)>,
    pub apps: Apps,
    pub waiting: Waiting,
    pub groups: Groups,
    node_list: Listing,
    report_list: Listing,
    pod_list: Listing,
    group_list: Listing,
    namespace_list: Listing,
    quota_list: Listing,
}

/// How far the listing of one kind has come.
#[derive(Default)]
struct Listing {
    /// Counts the lists begun. A record bears the round that last saw its object.
    round: u32,
    ever_finished: bool,
}

impl Listing {
    /// Gives the round that the event belongs to.
    fn note<K>(&mut self, event: &Event<K>) -> u32 {
        self.round += u32::from(matches!(event, Event::Init));
        self.ever_finished |= matches!(event, Event::InitDone);
        self.round
    }
}

impl Cluster {
    /// A kind that has not yet been read in full.
    pub fn unlisted(&self) -> Option<&'static str> {
        KINDS
            .into_iter()
            .zip(self.listed())
            .find_map(|(kind, is_listed)| (!is_listed).then_some(kind))
    }

    /// Whether each of [`KINDS`] has been.
    pub fn listed(&self) -> [bool; KINDS.len()] {
        [
            &self.node_list,
            &self.report_list,
            &self.pod_list,
            &self.group_list,
            &self.namespace_list,
            &self.quota_list,
        ]
        .map(|list| list.ever_finished)
    }

    /// In a loop of their own, the lookups' cache misses overlap.
    pub fn find_nodes(&self, names: &[&str]) -> Vec<Option<&NodeRecord>> {
        names.iter().map(|name| self.nodes.get(*name)).collect()
    }

    pub fn ask_groups<T>(&mut self, now: Instant, ask: impl FnOnce(&mut Groups, Moment) -> T) -> T {
        let objection = &|node: &str| objection(self.nodes.get(node), now);
        ask(&mut self.groups, Moment { now, objection })
    }

    fn on_group(&mut self, event: &Event<AnyGroup>) {
        self.groups.on_group(event, self.group_list.note(event));
    }

    fn on_namespace(&mut self, event: &Event<Namespace>) {
        self.groups.on_namespace(event, self.namespace_list.note(event));
    }

    fn on_quota(&mut self, event: &Event<ResourceQuota>) {
        self.groups.on_quota(event, self.quota_list.note(event));
    }

    /// The scheduler has a node for the pod.
    pub fn passed(&mut self, pod: &Pod, now: Instant) {
        self.groups.passed(pod, self.pod_list.round, now);
    }

    /// Forgets what has expired, and gives the next pod to wake.
    pub fn tick(&mut self, now: Instant) -> Option<PodName> {
        self.expire_guesses(now);
        if self.unlisted().is_some() { None } else { self.waiting.next(now) }
    }

    /// Changes a node's record, which is made if need be and dropped once empty.
    fn edit(&mut self, name: &str, change: impl FnOnce(&mut NodeRecord, &mut Apps)) -> Arc<str> {
        let known = self.nodes.get_key_value(name);
        let name = known.map_or_else(|| name.into(), |(name, _)| name.clone());
        let node = self.nodes.entry(name.clone()).or_default();
        change(node, &mut self.apps);
        if node.is_empty() {
            self.nodes.remove(&name);
        }
        name
    }
}
