//! What decides where a pod may go. Members of one template share a shape.

use std::collections::{BTreeMap, BTreeSet};

use colo_common::cluster::Pod;
use k8s_openapi::api::core::v1::{
    NodeSelector, PodAffinityTerm, Taint, Toleration, TopologySpreadConstraint,
};

use super::{
    labels::{Labels, tolerates},
    needs::Needs,
    sites::NodeInfo,
};

/// A required term. The API server has already folded `matchLabelKeys` and `mismatchLabelKeys`
/// into its selector, and the scheduler reads only that.
pub type Term = PodAffinityTerm;

#[derive(Debug, PartialEq)]
pub struct Shape {
    pub affinity: Vec<Term>,
    pub anti_affinity: Vec<Term>,
    node_selector: BTreeMap<String, String>,
    node_affinity: Option<NodeSelector>,
    tolerations: Vec<Toleration>,
    pub needs: Needs,
    /// The names of the resources in `needs`.
    pub resources: BTreeSet<String>,
    pub priority: i32,
    pub never_preempts: bool,
    pub is_batch: bool,
    /// Whether the scheduler has a filter for it that the extender cannot predict.
    pub is_opaque: bool,
    /// Whether it has volume claims. The scheduler alone knows which nodes those allow.
    pub has_volumes: bool,
    /// Its hard topology spread constraints.
    pub spreads: Vec<TopologySpreadConstraint>,
}

impl Shape {
    pub fn of(pod: &Pod) -> Self {
        let spec = &pod.spec;
        let all = spec.affinity.as_deref();
        let near = all.and_then(|it| it.pod_affinity.as_ref());
        let far = all.and_then(|it| it.pod_anti_affinity.as_ref());
        let node = all.and_then(|it| it.node_affinity.as_ref());
        let containers = spec.containers.iter().chain(&spec.init_containers);
        let ports = containers.clone().flat_map(|it| &it.ports);
        let lists = containers.map(|it| &it.resources.requests);
        let lists = lists.chain([&spec.resources.requests, &spec.overhead]);
        let named = lists.flat_map(|list| list.0.keys().map(String::as_str)).chain(["pods"]);
        let needs = Needs::of_pod(pod);
        let spreads = &spec.topology_spread_constraints;
        Self {
            affinity: near
                .and_then(|it| it.required_during_scheduling_ignored_during_execution.clone())
                .unwrap_or_default(),
            anti_affinity: far
                .and_then(|it| it.required_during_scheduling_ignored_during_execution.clone())
                .unwrap_or_default(),
            node_selector: spec.node_selector.clone(),
            node_affinity: node
                .and_then(|it| it.required_during_scheduling_ignored_during_execution.clone()),
            tolerations: spec.tolerations.clone(),
            resources: named.filter(|name| needs.amount(name) > 0).map(Into::into).collect(),
            needs,
            priority: spec.priority.unwrap_or(0),
            never_preempts: spec.preemption_policy.as_deref() == Some("Never"),
            is_batch: pod.is_batch(),
            is_opaque: !spec.resource_claims.is_empty()
                || ports.into_iter().any(|port| port.host_port > 0),
            has_volumes: pod.claims().count() > spec.resource_claims.len(),
            spreads: spreads
                .iter()
                .filter(|spread| spread.when_unsatisfiable == "DoNotSchedule")
                .cloned()
                .collect(),
        }
    }

    /// Whether any node that suits it and has its resources will do.
    pub fn is_plain(&self) -> bool {
        !self.is_opaque
            && !self.has_volumes
            && self.spreads.is_empty()
            && self.terms().next().is_none()
    }

    pub fn terms(&self) -> impl Iterator<Item = &Term> {
        self.affinity.iter().chain(&self.anti_affinity)
    }

    /// By its node selector, node affinity and tolerations.
    pub fn suits(&self, name: &str, node: &NodeInfo) -> bool {
        self.selects(name, node) && self.untolerated(node).is_none()
    }

    /// By its node selector and node affinity.
    pub fn selects(&self, name: &str, node: &NodeInfo) -> bool {
        node.labels.include(&self.node_selector)
            && self.node_affinity.iter().all(|it| node.labels.meet_for_node(name, it))
    }

    pub fn untolerated<'a>(&self, node: &'a NodeInfo) -> Option<&'a Taint> {
        node.taints.iter().find(|taint| !self.tolerations.iter().any(|it| tolerates(it, taint)))
    }
}

/// A pod as a term sees it.
#[derive(Clone, Copy)]
pub struct Seen<'a> {
    pub namespace: &'a str,
    pub namespace_labels: &'a Labels,
    pub labels: &'a Labels,
}

impl Seen<'_> {
    /// `home` is the namespace of the pod that carries the term.
    pub fn matches(self, term: &Term, home: &str) -> bool {
        let listed = term.namespaces.as_deref().unwrap_or_default();
        let is_in_scope = match &term.namespace_selector {
            None if listed.is_empty() => self.namespace == home,
            selector => {
                listed.iter().any(|it| it == self.namespace)
                    || selector.as_ref().is_some_and(|it| self.namespace_labels.meet(it))
            }
        };
        is_in_scope && term.label_selector.as_ref().is_some_and(|it| self.labels.meet(it))
    }
}
