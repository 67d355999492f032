//! ResourceQuotas on the batch resources. Kubernetes stores those, and enforces none.

use std::sync::Arc;

use colo_common::cluster::{Amounts, Pod, Quantities, lean_metadata, names, parse_quantity};
use k8s_openapi::api::core::v1::{self, ScopeSelector, ScopedResourceSelectorRequirement};
use kube::{Resource, api::ObjectMeta};
use serde::Deserialize;

/// No limit.
pub const UNLIMITED: u64 = u64::MAX;

#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = v1::ResourceQuota)]
pub struct ResourceQuota {
    #[serde(deserialize_with = "lean_metadata")]
    pub metadata: ObjectMeta,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    hard: Quantities,
    scopes: Vec<String>,
    scope_selector: ScopeSelector,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Status {
    used: Quantities,
}

/// What a quota's scopes can tell of a batch pod.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Scope {
    priority_class: Option<Arc<str>>,
    has_deadline: bool,
}

impl Scope {
    pub fn of(pod: &Pod) -> Self {
        let priority_class =
            pod.spec.priority_class_name.as_deref().filter(|name| !name.is_empty()).map(Into::into);
        Self { priority_class, has_deadline: pod.spec.active_deadline_seconds.is_some() }
    }
}

#[derive(Clone, PartialEq)]
pub struct Quota {
    pub hard: Amounts,
    /// What its status says. [`UNLIMITED`] stands for nothing.
    pub shown: Amounts,
    scopes: Vec<ScopedResourceSelectorRequirement>,
}

fn amounts(list: &Quantities) -> Amounts {
    let get = |name| {
        list.0.get(name).and_then(|amount| parse_quantity(&amount.0, 0)).unwrap_or(UNLIMITED)
    };
    Amounts { cpu: get(names::QUOTA_CPU), memory: get(names::QUOTA_MEMORY) }
}

impl Quota {
    /// `None` if it names no batch resource.
    pub fn of(ResourceQuota { spec, status, .. }: &ResourceQuota) -> Option<Self> {
        let plain = spec.scopes.iter().map(|scope| ScopedResourceSelectorRequirement {
            scope_name: scope.clone(),
            operator: "Exists".into(),
            values: None,
        });
        let scopes =
            plain.chain(spec.scope_selector.match_expressions.iter().flatten().cloned()).collect();
        let hard = amounts(&spec.hard);
        (hard.cpu.min(hard.memory) < UNLIMITED).then(|| Self {
            hard,
            shown: amounts(&status.used),
            scopes,
        })
    }

    pub fn covers(&self, scope: &Scope) -> bool {
        self.scopes.iter().all(|wanted| {
            let class = scope.priority_class.as_deref();
            let is_listed =
                wanted.values.iter().flatten().any(|value| Some(value.as_str()) == class);
            match (wanted.scope_name.as_str(), wanted.operator.as_str()) {
                ("PriorityClass", "In") => is_listed,
                ("PriorityClass", "NotIn") => !is_listed,
                ("PriorityClass", operator) => class.is_some() == (operator == "Exists"),
                ("Terminating", _) => scope.has_deadline,
                ("NotTerminating", _) => !scope.has_deadline,
                // Admission has made every batch pod BestEffort.
                (name, _) => name == "BestEffort",
            }
        })
    }

    /// What its status is to say, when so much is booked under it.
    pub fn to_show(&self, booked: Amounts) -> Amounts {
        self.hard.zip(booked, |hard, booked| if hard == UNLIMITED { UNLIMITED } else { booked })
    }
}
