//! Hard topology spread constraints, as a plan for a group must keep them.

use std::collections::HashMap;

use k8s_openapi::api::core::v1::TopologySpreadConstraint;

use super::problem::Problem;

/// One constraint, and the pods that it counts so far.
#[derive(Clone)]
pub struct Spread<'a> {
    constraint: &'a TopologySpreadConstraint,
    /// By node. `None` for one that lacks the key, or that the pod does not select.
    domain: Vec<Option<usize>>,
    /// By domain.
    counts: Vec<i32>,
    /// By class: whether it has this constraint, and whether it is counted by it.
    classes: Vec<(bool, bool)>,
}

impl<'a> Spread<'a> {
    pub fn all(problem: &'a Problem) -> Vec<Self> {
        let mut all = Vec::<Self>::new();
        for (shape, constraint) in problem.classes.iter().flat_map(|class| {
            class.shape.spreads.iter().map(|constraint| (class.shape, constraint))
        }) {
            if all.iter().any(|known| known.constraint == constraint) {
                continue;
            }
            let matches = |labels: &super::labels::Labels| {
                constraint.label_selector.as_ref().is_some_and(|selector| labels.meet(selector))
            };
            let is_ignored =
                |policy: &Option<String>, default| policy.as_deref().unwrap_or(default) == "Ignore";
            let (mut values, mut counts) = (HashMap::new(), Vec::new());
            let domain = problem.nodes.iter().map(|node| {
                let is_eligible = (is_ignored(&constraint.node_affinity_policy, "Honor")
                    || shape.selects(node.name, node.facts))
                    && (is_ignored(&constraint.node_taints_policy, "Ignore")
                        || shape.untolerated(node.facts).is_none());
                let value =
                    node.facts.labels.get(&constraint.topology_key).filter(|_| is_eligible)?;
                let domain = *values.entry(value).or_insert(counts.len());
                counts.resize(values.len(), 0);
                let seen = node
                    .site
                    .tenants
                    .iter()
                    .filter(|tenant| !tenant.is_leaving)
                    .map(|tenant| problem.sites.seen_tenant(tenant));
                counts[domain] += seen
                    .map(|pod| {
                        i32::from(pod.namespace == problem.namespace() && matches(pod.labels))
                    })
                    .sum::<i32>();
                Some(domain)
            });
            let domain = domain.collect();
            let classes = problem
                .classes
                .iter()
                .map(|class| {
                    (
                        class.shape.spreads.contains(constraint),
                        matches(&class.members[0].pod.labels),
                    )
                })
                .collect();
            all.push(Self { constraint, domain, counts, classes });
        }
        all
    }

    pub fn allows(&self, class: usize, node: usize) -> bool {
        let (is_bound, is_counted) = self.classes[class];
        let has_too_few = usize::try_from(self.constraint.min_domains.unwrap_or(1))
            .is_ok_and(|least| self.counts.len() < least);
        let fewest = self.counts.iter().copied().min().filter(|_| !has_too_few).unwrap_or(0);
        !is_bound
            || self.domain[node].is_some_and(|domain| {
                self.counts[domain] + i32::from(is_counted) - fewest <= self.constraint.max_skew
            })
    }

    pub fn add(&mut self, class: usize, node: usize) {
        self.domain[node]
            .into_iter()
            .for_each(|domain| self.counts[domain] += i32::from(self.classes[class].1));
    }
}
