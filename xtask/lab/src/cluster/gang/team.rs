//! A namespace that borrows from a pool of nodes that others may use too.

use std::{
    collections::HashMap,
    ops::Range,
    time::{Duration, Instant},
};

use anyhow::Result;
use fastrand::Rng;
use serde_json::{Value, json};

use super::{
    Case, Group,
    case::{node_of, text},
    group::LABEL,
};
use crate::cluster::extender::Pod;

pub const QUOTA_CPU: &str = "requests.kubernetes.io/batch-cpu";

#[derive(Clone, Copy)]
pub struct Team<'a> {
    pub case: Case<'a>,
    pub pool: &'a str,
    /// Whether its pods are for the stock scheduler, as a control.
    pub is_stock: bool,
}

impl<'a> Team<'a> {
    /// On the pool of the same name.
    pub fn of(case: Case<'a>) -> Self {
        Self { case, pool: case.name, is_stock: false }
    }

    /// Another on the same pool.
    pub fn neighbour(self, name: &'a str) -> Result<Self> {
        Ok(Self { case: Case::open(self.case.rig, name)?, ..self })
    }

    /// It asks for one lent core.
    pub fn pod(self, name: &str) -> Pod {
        let pod = Pod::batch(name, 1000).in_pool(self.pool);
        if self.is_stock { pod.for_stock_scheduler() } else { pod }
    }

    pub fn pods(self, numbers: Range<usize>) -> impl Iterator<Item = Pod> {
        numbers.map(move |at| self.pod(&format!("pod-{at}")))
    }

    pub fn member(self, group: &str, name: &str) -> Pod {
        let pod = self.pod(&format!("{group}-{name}")).label(LABEL, group);
        if self.is_stock { pod } else { pod.gated() }
    }

    /// Creates a group that needs all its members, `NAME-0` and so on.
    pub fn gang(self, name: &'a str, size: usize) -> Result<Group<'a>> {
        let group = Group::create(self.case, name, size)?;
        self.case.submit((0..size).map(|at| self.member(name, &at.to_string())))?;
        Ok(group)
    }

    pub fn set_weight(self, weight: u32) -> Result<()> {
        let metadata =
            json!({"metadata": {"annotations": {"colo.dev/weight": weight.to_string()}}});
        self.case.rig.patch(&format!("/api/v1/namespaces/{}", self.case.name), &metadata).map(drop)
    }

    /// Returns once the extender has seen it.
    pub fn set_quota(self, cores: usize) -> Result<()> {
        let quota = json!({"metadata": {"name": "batch"}, "spec": {"hard": {QUOTA_CPU: (cores * 1000).to_string()}}});
        self.case.rig.create(&self.case.path("resourcequotas"), &quota)?;
        self.case
            .wait("the quota has a status", || Ok(self.is_stock || self.quota_used()?.is_string()))
    }

    pub fn quota_used(self) -> Result<Value> {
        Ok(self.case.rig.get(&self.case.path("resourcequotas/batch"))?["status"]["used"][QUOTA_CPU]
            .take())
    }

    /// The names of its pods that have a node.
    pub fn bound(self) -> Result<Vec<String>> {
        let pods = self.case.rig.list(&self.case.path("pods?fieldSelector=spec.nodeName!="))?;
        let names = pods.iter().map(|pod| text(&pod["metadata"]["name"]));
        Ok(names.filter(|name| !name.starts_with("colo-bell-")).map(Into::into).collect())
    }

    pub fn holds(self, count: usize) -> Result<()> {
        self.case.wait(&format!("{count} pods are bound"), || Ok(self.bound()?.len() == count))
    }

    pub fn clear(self) -> Result<()> {
        self.case.rig.delete(&self.case.path("pods")).map(drop)
    }
}

/// An endless supply of a team's pods, each of which ends some time after it is bound.
pub struct Stream<'a> {
    pub team: Team<'a>,
    /// In milliseconds.
    lifetimes: Range<u64>,
    ends: HashMap<String, Instant>,
    made: usize,
    random: Rng,
}

impl<'a> Stream<'a> {
    /// How many of its pods wait at any time.
    const BACKLOG: usize = 12;

    pub fn new(team: Team<'a>, lifetimes: Range<u64>, seed: u64) -> Self {
        Self { team, lifetimes, ends: HashMap::new(), made: 0, random: Rng::with_seed(seed) }
    }

    /// Ends the pods that are due, and makes more. Gives how many were bound before that.
    pub fn step(&mut self) -> Result<usize> {
        let (case, now) = (self.team.case, Instant::now());
        let mut pods = case.rig.list(&case.path("pods"))?;
        pods.retain(|pod| text(&pod["metadata"]["name"]).starts_with("pod-"));
        let bound = Vec::from_iter(
            pods.iter()
                .filter(|pod| node_of(pod).is_some())
                .map(|pod| text(&pod["metadata"]["name"])),
        );
        for name in &bound {
            let lifetime = || now + Duration::from_millis(self.random.u64(self.lifetimes.clone()));
            if *self.ends.entry((*name).into()).or_insert_with(lifetime) <= now {
                case.delete(name)?;
            }
        }
        let more = Self::BACKLOG.saturating_sub(pods.len() - bound.len());
        case.flood(self.team.pods(self.made..self.made + more))?;
        self.made += more;
        Ok(bound.len())
    }
}
