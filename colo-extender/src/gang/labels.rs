//! Labels, and the ways in which Kubernetes selects by them.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{NodeSelector, NodeSelectorRequirement, Taint, Toleration},
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};

/// Sorted by key. One is kept for every pod, and a map would take five times the memory.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Labels(Box<[(Box<str>, Box<str>)]>);

impl Labels {
    pub fn of(map: &BTreeMap<String, String>) -> Self {
        Self(map.iter().map(|(key, value)| (key.as_str().into(), value.as_str().into())).collect())
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.binary_search_by(|it| (*it.0).cmp(key)).ok().map(|at| &*self.0[at].1)
    }

    pub fn include(&self, wanted: &BTreeMap<String, String>) -> bool {
        wanted.iter().all(|(key, value)| self.get(key) == Some(value))
    }

    /// An empty selector selects all.
    pub fn meet(&self, selector: &LabelSelector) -> bool {
        selector.match_labels.iter().all(|wanted| self.include(wanted))
            && (selector.match_expressions.iter().flatten())
                .all(|it| holds(self.get(&it.key), &it.operator, it.values.as_deref()))
    }

    /// Any one term will do, but an empty term selects nothing. `name` is the node's.
    pub fn meet_for_node(&self, name: &str, selector: &NodeSelector) -> bool {
        let on =
            |value, it: &NodeSelectorRequirement| holds(value, &it.operator, it.values.as_deref());
        selector.node_selector_terms.iter().any(|term| {
            let labels = term.match_expressions.as_deref().unwrap_or_default();
            let fields = term.match_fields.as_deref().unwrap_or_default();
            labels.len() + fields.len() > 0
                && labels.iter().all(|it| on(self.get(&it.key), it))
                && fields.iter().all(|it| on(Some(name), it))
        })
    }
}

/// The keys that a selector reads.
pub fn keys(selector: &LabelSelector) -> impl Iterator<Item = &str> {
    let exact = selector.match_labels.iter().flat_map(BTreeMap::keys);
    exact.chain(selector.match_expressions.iter().flatten().map(|it| &it.key)).map(String::as_str)
}

fn holds(value: Option<&str>, operator: &str, values: Option<&[String]>) -> bool {
    let values = values.unwrap_or_default();
    let is_listed = || value.is_some_and(|value| values.iter().any(|it| it == value));
    match operator {
        "In" => is_listed(),
        "NotIn" => !is_listed(),
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        _ => compares(value, operator, values.first().map(String::as_str)),
    }
}

fn compares(value: Option<&str>, operator: &str, bound: Option<&str>) -> bool {
    let number = |text: Option<&str>| text?.parse::<i64>().ok();
    number(value).zip(number(bound)).is_some_and(|(value, bound)| match operator {
        "Gt" => value > bound,
        "Lt" => value < bound,
        _ => false,
    })
}

pub fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let agrees = |field: &Option<String>, with: &str| {
        field.as_deref().is_none_or(|it| it.is_empty() || it == with)
    };
    let (value, wanted) = (taint.value.as_deref(), toleration.value.as_deref());
    agrees(&toleration.effect, &taint.effect)
        && agrees(&toleration.key, &taint.key)
        && match toleration.operator.as_deref().unwrap_or_default() {
            "Exists" => true,
            "" | "Equal" => value.unwrap_or_default() == wanted.unwrap_or_default(),
            operator => compares(value, operator, wanted),
        }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::cache::testing::from;

    fn rule(key: &str, operator: &str, values: &[&str]) -> Value {
        json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]})
    }

    #[test]
    fn selectors_read_as_in_kubernetes() {
        let labels = Labels::of(&from(json!({"a": "1", "b": "x"})));
        for (selector, selects) in [
            (json!({}), true),
            (json!({"matchLabels": {"a": "1", "b": "y"}}), false),
            (rule("a", "In", &["2", "1"]), true),
            (rule("c", "NotIn", &["1"]), true),
            (rule("a", "NotIn", &["1"]), false),
            (rule("c", "Exists", &[]), false),
            (rule("c", "DoesNotExist", &[]), true),
        ] {
            assert_eq!(labels.meet(&from(selector.clone())), selects, "{selector}");
        }
        let by_name =
            json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n"]}]});
        for (terms, selects) in [
            (json!([{}]), false),
            (json!([rule("a", "Gt", &["1"]), rule("a", "Lt", &["2"])]), true),
            (json!([rule("b", "Lt", &["2"])]), false),
            (json!([by_name]), true),
        ] {
            let selector = from(json!({"nodeSelectorTerms": terms}));
            assert_eq!(labels.meet_for_node("n", &selector), selects, "{terms}");
        }
    }

    #[test]
    fn tolerations_read_as_in_kubernetes() {
        let taint = from(json!({"key": "gpu", "value": "2", "effect": "NoSchedule"}));
        for (toleration, passes) in [
            (json!({"operator": "Exists"}), true),
            (json!({"key": "gpu", "value": "2"}), true),
            (json!({"key": "gpu"}), false),
            (json!({"key": "gpu", "operator": "Gt", "value": "1"}), true),
            (json!({"key": "gpu", "operator": "Exists", "effect": "NoExecute"}), false),
        ] {
            assert_eq!(tolerates(&from(toleration.clone()), &taint), passes, "{toleration}");
        }
    }
}
