//! What decides where a pod may go. Members of one template share a shape.

use std::collections::BTreeMap;

use colo_common::cluster::Pod;
use k8s_openapi::api::core::v1::{NodeSelector, PodAffinityTerm, Toleration};

use super::{
    labels::{Labels, tolerates},
    needs::Needs,
    sites::Facts,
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
    pub priority: i32,
    pub never_preempts: bool,
    pub is_batch: bool,
    /// Whether the scheduler has a filter for it that the extender cannot predict.
    pub is_opaque: bool,
}

impl Shape {
    pub fn of(pod: &Pod) -> Self {
        let spec = &pod.spec;
        let all = spec.affinity.as_deref();
        let near = all.and_then(|it| it.pod_affinity.as_ref());
        let far = all.and_then(|it| it.pod_anti_affinity.as_ref());
        let node = all.and_then(|it| it.node_affinity.as_ref());
        let ports = spec.containers.iter().chain(&spec.init_containers).flat_map(|it| &it.ports);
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
            needs: Needs::of_pod(pod),
            priority: spec.priority.unwrap_or(0),
            never_preempts: spec.preemption_policy.as_deref() == Some("Never"),
            is_batch: pod.is_batch(),
            is_opaque: !spec.resource_claims.is_empty()
                || spec.volumes.iter().any(|it| it.is_claimed())
                || ports.into_iter().any(|it| it.host_port > 0)
                || spreads.iter().any(|it| it.when_unsatisfiable == "DoNotSchedule"),
        }
    }

    pub fn terms(&self) -> impl Iterator<Item = &Term> {
        self.affinity.iter().chain(&self.anti_affinity)
    }

    /// By its node selector, node affinity and tolerations.
    pub fn suits(&self, name: &str, node: &Facts) -> bool {
        node.labels.include(&self.node_selector)
            && self.node_affinity.iter().all(|it| node.labels.meet_for_node(name, it))
            && node
                .taints
                .iter()
                .all(|taint| self.tolerations.iter().any(|it| tolerates(it, taint)))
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
