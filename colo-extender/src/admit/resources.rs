//! Turns CPU and memory into batch resources.
//!
//! Under `kubernetes.io/` a request may be less than its limit, or stand alone, so both carry over.
//! The ordinary ones become 0. That is still BestEffort, but unlike their absence it satisfies a
//! ResourceQuota, and leaves a LimitRange nothing to put back.

use colo_common::cluster::{names, parse_quantity};
use serde_json::{Value, json};

use super::{Object, containers};

pub struct Resource {
    pub ordinary: &'static str,
    pub batch: &'static str,
    /// The batch resource counts in units of 10^-`scale` of the ordinary one.
    pub scale: i32,
}

pub const RESOURCES: [Resource; 2] = [
    Resource { ordinary: "cpu", batch: names::BATCH_CPU, scale: 3 },
    Resource { ordinary: "memory", batch: names::BATCH_MEMORY, scale: 0 },
];

/// Of one resource.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Ask {
    pub request: Option<u64>,
    pub limit: Option<u64>,
}

impl Ask {
    /// From a container or a pod's spec.
    pub fn read(owner: &Object, name: &str, scale: i32) -> Result<Self, String> {
        let amount = |list: &str| match owner.get("resources").map(|it| &it[list][name]) {
            None | Some(Value::Null) => Ok(None),
            Some(text) => (text.as_str().and_then(|it| parse_quantity(it, scale)).map(Some))
                .ok_or_else(|| format!("resources.{list}.{name} is not an amount of 0 or more")),
        };
        Ok(Self { request: amount("requests")?, limit: amount("limits")? })
    }

    /// Removes the ordinary resource, and gives what it was.
    fn take(owner: &mut Object, resource: &Resource) -> Result<Self, String> {
        let ask = Self::read(owner, resource.ordinary, resource.scale)?;
        for list in lists(owner) {
            list.remove(resource.ordinary);
        }
        // A limit of 0 is no limit.
        let limit = ask.limit.filter(|&limit| limit > 0);
        Ok(Self { request: ask.request.filter(|&it| it > 0 || limit.is_some()), limit })
    }

    fn write(self, container: &mut Object, resource: &Resource) {
        for (list, amount) in [("requests", self.request), ("limits", self.limit)] {
            let Some(amount) = amount else { continue };
            let text = match resource.ordinary {
                "memory" if amount > 0 && amount % (1 << 20) == 0 => format!("{}Mi", amount >> 20),
                _ => amount.to_string(),
            };
            set(container, list, resource.batch, &text);
        }
    }
}

fn set(container: &mut Object, list: &str, name: &str, amount: &str) {
    if let Some(list) = child(container, "resources").and_then(|it| child(it, list)) {
        list.insert(name.into(), amount.into());
    }
}

fn child<'a>(parent: &'a mut Object, key: &str) -> Option<&'a mut Object> {
    parent.entry(key).or_insert_with(|| json!({})).as_object_mut()
}

/// The requests and the limits.
fn lists(owner: &mut Object) -> impl Iterator<Item = &mut Object> {
    let resources = owner.get_mut("resources").and_then(Value::as_object_mut);
    resources.into_iter().flat_map(Object::values_mut).filter_map(Value::as_object_mut)
}

pub fn convert(spec: &mut Object, warnings: &mut Vec<String>) -> Result<(), String> {
    for resource in &RESOURCES {
        if !convert_one(spec, resource, warnings)? {
            let name = resource.ordinary;
            warnings.push(format!("the batch pod requests no {name}, so none is set aside for it"));
        }
    }
    if lists(spec).all(|list| list.is_empty()) {
        spec.remove("resources");
    }
    Ok(())
}

/// Returns whether the pod asks for any.
fn convert_one(
    spec: &mut Object,
    resource: &Resource,
    warnings: &mut Vec<String>,
) -> Result<bool, String> {
    let whole = Ask::take(spec, resource)?;
    let mut asks = Vec::new();
    for (container, init) in containers(spec) {
        let ordinary = Ask::take(container, resource)?;
        // Beside a batch resource, an ordinary one is most likely a LimitRange's default.
        let batch = Ask::read(container, resource.batch, 0)?;
        let mut ask = if batch == Ask::default() { ordinary } else { batch };
        ask.request = ask.request.or(ask.limit);
        let stays = !init || container.get("restartPolicy").is_some_and(|it| it == "Always");
        asks.push((ask, stays));
    }
    if share_out(whole, &mut asks) {
        let name = resource.ordinary;
        warnings
            .push(format!("the pod's {name} limit now holds for each container, not their sum"));
    }
    for ((container, _), (ask, _)) in containers(spec).zip(&asks) {
        if Ask::read(container, resource.batch, 0)? != *ask {
            ask.write(container, resource);
        }
        for list in ["requests", "limits"] {
            set(container, list, resource.ordinary, "0");
        }
    }
    Ok(asks.iter().any(|(ask, _)| ask.request > Some(0)))
}

/// A pod's own `resources` cannot name a batch resource, so its containers take them over. Those
/// with no limit get the pod's, and those that stay running share what else the pod requests.
/// Returns whether together they may now exceed the pod's limit.
fn share_out(whole: Ask, asks: &mut [(Ask, bool)]) -> bool {
    let total = |asks: &[(Ask, bool)], of: fn(&Ask) -> Option<u64>| {
        asks.iter().filter(|it| it.1).filter_map(|it| of(&it.0)).fold(0, u64::saturating_add)
    };
    let requested = total(asks, |ask| ask.request);
    let wanted = whole.request.or(whole.limit.filter(|_| requested == 0)).unwrap_or(0);
    let mut left = wanted.saturating_sub(requested);
    for (ask, stays) in asks.iter_mut() {
        ask.limit = ask.limit.or(whole.limit);
        let request = ask.request.unwrap_or(0);
        let room = ask.limit.map_or(u64::MAX, |limit| limit.saturating_sub(request));
        let more = if *stays { left.min(room) } else { 0 };
        left -= more;
        // A request that is left out would default to the limit.
        if more > 0 || ask.limit.is_some() {
            ask.request = Some(request + more);
        }
    }
    whole.limit.is_some_and(|limit| total(asks, |ask| ask.limit) > limit)
}
