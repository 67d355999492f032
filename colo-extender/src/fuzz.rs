//! Fuzzes admission and quantities. `http` and `schedule` have fuzzers of their own.

use colo_common::cluster::{names, parse_quantity};
use colo_fuzz::check;
use k8s_openapi::ByteString;
use serde_json::{Value, json};

use crate::{admit, cache::testing::from};

#[test]
fn quantities() {
    colo_fuzz::text(check!(), 2000, &["250m", "1.5Gi", "+2", "12e3", "1E", ".5k"], |text| {
        let [units, thousandths] = [0, 3].map(|scale| parse_quantity(text, scale));
        assert!(units <= thousandths && units.is_some() == thousandths.is_some());
        let units = units.ok_or("not a quantity")?;
        assert_eq!(parse_quantity(&units.to_string(), 0), Some(units));
        Ok::<_, &str>(())
    });
}

#[test]
fn admission() {
    let resources = json!({"requests": {"cpu": "0.25", "memory": "1G"}, "limits": {"cpu": "2", "memory": "1.5Gi"}});
    let field = json!({"resourceFieldRef": {"resource": "limits.cpu", "divisor": "1m"}});
    let container =
        json!({"name": "a", "resources": resources, "env": [{"name": "N", "valueFrom": field}]});
    let labels = json!({names::CLASS: "batch", names::LEVEL: "2", names::GROUP: "g"});
    let term = json!({"labelSelector": {"matchLabels": labels}, "topologyKey": "zone"});
    let spec = json!({
        "containers": [container], "initContainers": [container], "resources": resources,
        "affinity": {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}},
        "schedulingGates": [{"name": "other"}],
    });
    let pod = json!({"kind": "Pod", "metadata": {"labels": labels}, "spec": spec});
    let review =
        json!({"request": {"uid": "u", "operation": "CREATE", "namespace": "ns", "object": pod}});
    colo_fuzz::bytes(check!(), 500, &[review.to_string()], |input| {
        let review = serde_json::from_slice(input).map_err(|error| error.to_string())?;
        let response = admit::review(review, &admit::Context::EMPTY)["response"].take();
        if response["allowed"] != true {
            return Err(from::<String>(response["status"]["message"].clone()));
        }
        if let Some(ByteString(patch)) = from(response["patch"].clone()) {
            for step in serde_json::from_slice::<Vec<Value>>(&patch).unwrap() {
                let path = step["path"].as_str().unwrap();
                assert!(
                    path.starts_with("/spec/")
                        || ["/metadata/labels", "/metadata/annotations"].contains(&path),
                    "{path}"
                );
            }
        }
        Ok(())
    });
}
