//! Keeps what the downward API tells a container of its CPU and memory.
//!
//! A `resourceFieldRef` cannot name a batch resource. Left alone it would give a request of 0 and
//! the whole node as the limit, and a runtime that sizes its heap by that would be killed.

use std::collections::{BTreeMap, HashMap};

use colo_common::cluster::parse_quantity;
use serde_json::{Value, json};

use super::{
    Object, containers, each,
    resources::{Ask, RESOURCES},
};

/// Each container's batch resources, in the order of `RESOURCES`.
type Asks = HashMap<String, [Ask; 2]>;

/// Replaces each such reference by its value. A volume can hold no literal, so there the value
/// comes through an annotation; those are returned.
pub fn preserve(spec: &mut Object) -> BTreeMap<String, String> {
    let name = |it: &Object| it.get("name").and_then(Value::as_str).unwrap_or_default().to_owned();
    let batch = |it: &Object| RESOURCES.map(|of| Ask::read(it, of.batch, 0).unwrap_or_default());
    let asks: Asks = containers(spec).map(|(it, _)| (name(it), batch(it))).collect();

    for (container, _) in containers(spec) {
        let own = name(container);
        for variable in each(container.get_mut("env")) {
            let reference = variable.get("valueFrom").map(|from| &from["resourceFieldRef"]);
            if let Some(value) = reference.and_then(|it| resolve(it, &own, &asks)) {
                variable.remove("valueFrom");
                variable.insert("value".into(), value.into());
            }
        }
    }

    let mut annotations = BTreeMap::new();
    let mut rewrite = |source: &mut Object| {
        for file in each(source.get_mut("downwardAPI").and_then(|it| it.get_mut("items"))) {
            if let Some(value) = file.get("resourceFieldRef").and_then(|it| resolve(it, "", &asks))
            {
                let key = format!("colo.dev/amount-{value}");
                let path = format!("metadata.annotations['{key}']");
                file.remove("resourceFieldRef");
                file.insert("fieldRef".into(), json!({"apiVersion": "v1", "fieldPath": path}));
                annotations.insert(key, value);
            }
        }
    };
    for volume in each(spec.get_mut("volumes")) {
        rewrite(volume);
        each(volume.get_mut("projected").and_then(|it| it.get_mut("sources")))
            .for_each(&mut rewrite);
    }
    annotations
}

/// As the kubelet would: the amount over the divisor, rounded up.
fn resolve(reference: &Value, own: &str, asks: &Asks) -> Option<String> {
    let container = reference["containerName"].as_str().filter(|it| !it.is_empty()).unwrap_or(own);
    let (list, name) = reference["resource"].as_str()?.split_once('.')?;
    let (resource, ask) =
        RESOURCES.iter().zip(asks.get(container)?).find(|it| it.0.ordinary == name)?;
    let amount = match list {
        "requests" => ask.request?,
        "limits" => ask.limit.filter(|&limit| limit > 0)?,
        _ => return None,
    };
    let parse = |text| parse_quantity(text, resource.scale).filter(|&it| it > 0);
    let divisor = reference["divisor"].as_str().and_then(parse).or_else(|| parse("1"))?;
    Some(amount.div_ceil(divisor).to_string())
}
