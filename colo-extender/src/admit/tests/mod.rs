mod gangs;

use colo_common::cluster::{
    Amounts, Pod,
    names::{BATCH_CPU, BATCH_MEMORY, CLASS, GATE, GROUP, LEVEL},
};
use k8s_openapi::ByteString;
use proptest::prelude::*;
use serde_json::{Value, json};

use super::{Context, review};
use crate::cache::testing::{from, seeded};

fn batch(spec: Value) -> Value {
    json!({"kind": "Pod", "metadata": {"labels": {CLASS: "Batch"}}, "spec": spec})
}

fn ask(request: Value) -> Value {
    ask_in(&Context::EMPTY, request)
}

fn ask_in(context: &Context, request: Value) -> Value {
    review(from(json!({"request": request})), context)["response"].take()
}

fn create(pod: &Value) -> Value {
    ask(json!({"uid": "u", "operation": "CREATE", "namespace": "ns", "object": pod}))
}

/// The pod as patched, and the warnings.
fn admit(pod: &Value) -> (Value, String) {
    patched(pod, &create(pod))
}

fn patched(pod: &Value, response: &Value) -> (Value, String) {
    let mut pod = pod.clone();
    assert_eq!(response["allowed"], true, "{response}");
    let patch: Option<ByteString> = from(response["patch"].clone());
    for step in patch.map_or(Vec::new(), |it| serde_json::from_slice::<Vec<Value>>(&it.0).unwrap())
    {
        let (parent, key) = step["path"].as_str().unwrap().rsplit_once('/').unwrap();
        let parent = pod.pointer_mut(parent).unwrap().as_object_mut().unwrap();
        match step.get("value") {
            Some(value) => parent.insert(key.into(), value.clone()),
            None => parent.remove(key),
        };
    }
    (pod, response["warnings"].to_string())
}

#[test]
fn requests_and_limits_become_batch_resources_and_the_rest_stays() {
    let resources = json!({
        "requests": {"cpu": "0.25", "memory": "1G", "ephemeral-storage": "1Gi"},
        "limits": {"cpu": "2", "memory": "1.5Gi"},
    });
    let (pod, warnings) = admit(&batch(json!({"containers": [{"resources": resources}]})));
    let resources = json!({
        "requests": {"cpu": "0", "memory": "0", "ephemeral-storage": "1Gi", BATCH_CPU: "250", BATCH_MEMORY: "1000000000"},
        "limits": {"cpu": "0", "memory": "0", BATCH_CPU: "2000", BATCH_MEMORY: "1536Mi"},
    });
    let spec = json!({
        "schedulerName": "colo",
        "priorityClassName": "colo-batch",
        "priority": -100,
        "preemptionPolicy": "Never",
        "containers": [{"resources": resources}],
    });
    assert_eq!(pod["spec"], spec);
    assert_eq!(warnings, "[]");
}

#[test]
fn only_a_priority_class_that_the_author_named_is_kept() {
    for (field, class) in [("f:priorityClassName", "usual"), ("f:containers", "colo-batch")] {
        let mut pod = batch(json!({"priorityClassName": "usual", "priority": 5}));
        pod["metadata"]["managedFields"] = json!([{"fieldsV1": {"f:spec": {field: {}}}}]);
        assert_eq!(admit(&pod).0["spec"]["priorityClassName"], class);
    }
}

#[test]
fn a_default_does_not_replace_a_batch_resource() {
    let resources =
        json!({"requests": {BATCH_CPU: "2k", "cpu": "100m"}, "limits": {"cpu": "500m"}});
    let (pod, warnings) = admit(&batch(json!({"containers": [{"resources": resources}]})));
    let resources = &pod["spec"]["containers"][0]["resources"];
    assert_eq!(resources["requests"], json!({BATCH_CPU: "2k", "cpu": "0", "memory": "0"}));
    assert_eq!(resources["limits"], json!({"cpu": "0", "memory": "0"}));
    assert!(warnings.contains("requests no memory") && !warnings.contains("no cpu"));
}

#[test]
fn a_pods_own_resources_go_to_its_containers() {
    let (pod, warnings) = admit(&batch(json!({
        "resources": {"requests": {"cpu": "2"}, "limits": {"cpu": "3"}},
        "initContainers": [{}],
        "containers": [{"resources": {"requests": {"cpu": "100m"}, "limits": {"cpu": "500m"}}}, {}],
    })));
    let cpu = |list: &str, at: usize| {
        ["requests", "limits"].map(|it| pod["spec"][list][at]["resources"][it][BATCH_CPU].clone())
    };
    assert_eq!(cpu("containers", 0), ["500", "500"]);
    assert_eq!(cpu("containers", 1), ["1500", "3000"]);
    assert_eq!(cpu("initContainers", 0), ["0", "3000"]);
    assert!(pod["spec"].get("resources").is_none() && warnings.contains("not their sum"));
}

#[test]
fn the_downward_api_still_tells_the_truth() {
    let of = |resource: &str, divisor: &str| json!({"resourceFieldRef": {"containerName": "c", "resource": resource, "divisor": divisor}});
    let env = [
        of("limits.cpu", "0"),
        of("limits.cpu", "1m"),
        of("requests.memory", "1Mi"),
        of("limits.memory", "1"),
    ];
    let (pod, _) = admit(&batch(json!({
        "containers": [{
            "name": "c",
            "resources": {"requests": {"memory": "1Gi"}, "limits": {"cpu": "1500m"}},
            "env": env.iter().map(|it| json!({"valueFrom": it})).collect::<Value>(),
        }],
        "volumes": [{"projected": {"sources": [{"downwardAPI": {"items": [env[1]]}}]}}],
    })));
    let expected =
        json!([{"value": "2"}, {"value": "1500"}, {"value": "1024"}, {"valueFrom": env[3]}]);
    assert_eq!(pod["spec"]["containers"][0]["env"], expected);
    let file = &pod["spec"]["volumes"][0]["projected"]["sources"][0]["downwardAPI"]["items"][0];
    assert_eq!(file["fieldRef"]["fieldPath"], "metadata.annotations['colo.dev/amount-1500']");
    assert_eq!(pod["metadata"]["annotations"], json!({"colo.dev/amount-1500": "1500"}));
}

#[test]
fn a_refusal_names_its_cause() {
    let cause = |pod: &Value| create(pod)["status"]["message"].to_string();
    let mut pod = batch(json!({"containers": [{"resources": {"limits": {"cpu": "-1"}}}]}));
    assert!(cause(&pod).contains("resources.limits.cpu is not an amount"));
    pod["metadata"]["labels"][LEVEL] = "6".into();
    assert!(cause(&pod).contains("colo.dev/level=6: not a level"));
    pod["metadata"]["labels"][CLASS] = "bacth".into();
    assert!(cause(&pod).contains("colo.dev/class=bacth: unknown class"));
}

#[test]
fn an_update_is_never_patched_and_is_refused_only_for_a_new_fault() {
    let good = batch(json!({"containers": [{}]}));
    let mut bad = good.clone();
    bad["metadata"]["labels"][LEVEL] = "0".into();
    for (old, new, allowed) in [(&good, &bad, false), (&bad, &bad, true), (&bad, &good, true)] {
        let response =
            ask(json!({"uid": "u", "operation": "UPDATE", "object": new, "oldObject": old}));
        assert_eq!((&response["allowed"], response.get("patch")), (&json!(allowed), None));
    }
}

#[test]
fn online_and_exempt_pods_are_left_alone() {
    let mut pod = batch(json!({"priority": 2_000_000_000, "containers": [{}]}));
    let warning = r#"["critical pods are never batch, so colo.dev/class is ignored"]"#;
    assert_eq!(admit(&pod), (pod.clone(), warning.into()));
    pod["spec"]["priority"] = 0.into();
    pod["metadata"]["labels"][CLASS] = "online".into();
    assert_eq!(admit(&pod), (pod.clone(), "[]".into()));
}

fn member(class: &str, affinity: Value) -> Value {
    let containers = json!([{"resources": {"requests": {"cpu": "1", "memory": "1Gi"}}}]);
    json!({
        "metadata": {"labels": {GROUP: "train", CLASS: class}},
        "spec": {"schedulerName": "colo", "containers": containers, "affinity": affinity},
    })
}

fn required(kind: &str) -> Value {
    json!({kind: {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "zone"}]}})
}

#[test]
fn a_member_is_colos_if_it_names_colo_or_is_batch() {
    for (class, named, scheduler) in [
        ("online", "default-scheduler", "default-scheduler"),
        ("online", "theirs", "theirs"),
        ("online", "colo", "colo"),
        ("batch", "default-scheduler", "colo"),
        ("batch", "theirs", "colo"),
    ] {
        let mut pod = member(class, required("podAffinity"));
        pod["spec"]["schedulerName"] = named.into();
        let (admitted, warnings) = admit(&pod);
        let spec = &admitted["spec"];
        assert_eq!(spec["schedulerName"], scheduler);
        assert_eq!(warnings.contains("not by theirs"), (class, named) == ("batch", "theirs"));
        assert_eq!(spec.get("schedulingGates").is_some(), scheduler == "colo", "{admitted}");
        assert_eq!(spec["containers"] == pod["spec"]["containers"], class == "online");
    }
}

#[test]
fn a_batch_pods_node_name_becomes_a_part_of_each_term_of_its_node_affinity() {
    let affinity = |terms: Value| {
        let required = json!({"nodeSelectorTerms": terms});
        json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}})
    };
    let name = json!([{"key": "metadata.name", "operator": "In", "values": ["a"]}]);
    let has = |key| json!([{"key": key, "operator": "Exists"}]);
    let own = json!([{"matchExpressions": has("gpu")}, {"matchExpressions": has("ssd")}]);
    let mut both = own.clone();
    (both[0]["matchFields"], both[1]["matchFields"]) = (name.clone(), name.clone());
    for (before, after) in [(Value::Null, json!([{"matchFields": name}])), (affinity(own), both)] {
        let (pod, _) = admit(&batch(json!({"nodeName": "a", "affinity": before})));
        assert_eq!(
            (pod["spec"].get("nodeName"), &pod["spec"]["affinity"]),
            (None, &affinity(after))
        );
        assert_eq!(create(&pod).get("patch"), None);
    }
}

#[test]
fn a_member_is_gated_once_beside_its_other_gates() {
    for class in ["online", "batch"] {
        let mut pod = member(class, Value::Null);
        assert_eq!(admit(&pod).0["spec"]["schedulingGates"], json!([{"name": GATE}]));

        pod["spec"]["schedulingGates"] = json!([{"name": "queue"}]);
        let (gated, _) = admit(&pod);
        assert_eq!(gated["spec"]["schedulingGates"], json!([{"name": "queue"}, {"name": GATE}]));
        let requests = &gated["spec"]["containers"][0]["resources"]["requests"];
        assert_eq!(requests.get(BATCH_CPU).is_some(), class == "batch");
        assert_eq!(create(&gated).get("patch"), None);
    }
}

#[test]
fn no_other_pod_is_gated() {
    let mut placed = member("online", required("podAffinity"));
    placed["spec"]["nodeName"] = "a".into();
    assert!(admit(&placed).1.contains("without waiting for its group"));
    let mut alone = member("batch", required("podAffinity"));
    alone["metadata"]["labels"][GROUP] = "".into();
    for pod in [placed, alone] {
        assert_eq!(admit(&pod).0["spec"].get("schedulingGates"), None, "{pod}");
    }

    // Or the extender could never lift the gate.
    let pod = member("online", required("podAffinity"));
    let response = ask(json!({"uid": "u", "operation": "UPDATE", "object": pod, "oldObject": pod}));
    assert_eq!((&response["allowed"], response.get("patch")), (&json!(true), None));
}

/// As the API server hands it over: a request is at most its limit, and defaults to it.
fn container() -> impl Strategy<Value = Value> {
    let amounts = || (prop::option::of(1..5000_u64), prop::option::of(0..5000_u64));
    (amounts(), amounts(), any::<bool>()).prop_map(|(cpu, memory, sidecar)| {
        let mut container = json!({"restartPolicy": sidecar.then_some("Always")});
        for (name, unit, (request, more)) in [("cpu", "m", cpu), ("memory", "Ki", memory)] {
            let Some(request) = request else { continue };
            container["resources"]["requests"][name] = format!("{request}{unit}").into();
            if let Some(more) = more {
                container["resources"]["limits"][name] = format!("{}{unit}", request + more).into();
            }
        }
        container
    })
}

fn junk() -> impl Strategy<Value = Value> {
    let key = "containers|resources|requests|limits|cpu|env|valueFrom|volumes|downwardAPI|items";
    let leaf = prop_oneof![Just(Value::Null), Just(json!(1)), "[0-9m-]{0,3}".prop_map(Value::from)];
    leaf.prop_recursive(5, 30, 3, move |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::btree_map(key, inner, 0..3).prop_map(|it| json!(it)),
        ]
    })
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_pod_asks_for_as_much_after_as_before_and_a_second_call_changes_nothing(
        init in prop::collection::vec(container(), 0..4),
        main in prop::collection::vec(container(), 1..4),
    ) {
        let pod = batch(json!({"initContainers": init, "containers": main}));
        let (converted, _) = admit(&pod);
        let (before, after): (Pod, Pod) = (from(pod), from(converted.clone()));
        prop_assert_eq!(after.batch_requests(), before.peak(|it| it.requests.ordinary()));
        prop_assert_eq!(after.peak(|it| it.limits.batch()), before.peak(|it| it.limits.ordinary()));
        prop_assert_eq!(after.peak(|it| it.requests.ordinary() + it.limits.ordinary()), Amounts::default());
        prop_assert_eq!(create(&converted)["patch"].take(), Value::Null);
    }

    #[test]
    fn any_shape_gets_a_verdict(spec in junk()) {
        prop_assert!(create(&batch(spec))["allowed"].is_boolean());
    }
}
