//! Gangs as people declare them, and pods under a quota.

use colo_common::cluster::{Amounts, names::*};
use serde_json::{Value, json};

use super::{Context, admit, ask, ask_in, batch, create, patched};
use crate::gang::quota::UNLIMITED;

fn marked(labels: Value, annotations: Value) -> Value {
    let mut pod = batch(json!({"containers": [{"resources": {"requests": {"cpu": "1"}}}]}));
    labels
        .as_object()
        .into_iter()
        .flatten()
        .for_each(|(key, value)| pod["metadata"]["labels"][key] = value.clone());
    pod["metadata"]["annotations"] = annotations;
    pod
}

fn create_in(context: &Context, pod: &Value) -> Value {
    ask_in(context, json!({"uid": "u", "operation": "CREATE", "namespace": "ns", "object": pod}))
}

fn beside(spec: Value) -> Context<'static> {
    Context { foreign_group: Some(Ok(spec)), ..Context::EMPTY }
}

fn cause(response: &Value) -> &str {
    response["status"]["message"].as_str().unwrap_or("allowed")
}

#[test]
fn each_schedulers_marks_become_colos() {
    let none = || Value::Null;
    for (labels, annotations) in [
        (none(), json!({"scheduling.k8s.io/group-name": "train"})),
        (none(), json!({"scheduling.volcano.sh/group-name": "train"})),
        (
            none(),
            json!({"gang.scheduling.koordinator.sh/name": "train", "gang.scheduling.koordinator.sh/min-available": "4"}),
        ),
        (
            json!({"kueue.x-k8s.io/pod-group-name": "train"}),
            json!({"kueue.x-k8s.io/pod-group-total-count": " 4"}),
        ),
        (json!({"pod-group.scheduling.sigs.k8s.io": "train"}), none()),
        (
            json!({"pod-group.scheduling.sigs.k8s.io/name": "train", "pod-group.scheduling.sigs.k8s.io/min-available": "4"}),
            none(),
        ),
    ] {
        let (pod, context) = (marked(labels, annotations), beside(json!({"minMember": 4})));
        let (pod, _) = patched(&pod, &create_in(&context, &pod));
        assert_eq!(pod["metadata"]["labels"][GROUP], "train", "{pod}");
        assert_eq!(pod["metadata"]["annotations"][MIN_MEMBER], "4");
        assert_eq!(pod["spec"]["schedulingGates"], json!([{"name": GATE}]));
        assert_eq!(create_in(&context, &pod).get("patch"), None);
    }
}

#[test]
fn volcanos_minimums_for_tasks_and_resources_carry_over() {
    let pod = marked(Value::Null, json!({"scheduling.k8s.io/group-name": "a"}));
    let annotations =
        |spec| patched(&pod, &create_in(&beside(spec), &pod)).0["metadata"]["annotations"].take();
    assert_eq!(
        annotations(json!({"minMember": 3, "minTaskMember": {"ps": 1, "worker": 2}}))[MIN_ROLES],
        "ps=1,worker=2"
    );
    assert_eq!(annotations(json!({"minMember": 3, "minTaskMember": {"ps": 1}}))[MIN_ROLES], "ps=1");
    assert_eq!(
        annotations(json!({"minMember": 1, "minResources": {"cpu": "5"}}))[MIN_RESOURCES],
        r#"{"cpu":"5"}"#
    );
    assert_eq!(annotations(json!({"minMember": 1})), pod["metadata"]["annotations"]);
}

#[test]
fn a_mark_that_cannot_be_honoured_is_refused() {
    let koordinator = |key: &str, value: &str| {
        let mut annotations = json!({"gang.scheduling.koordinator.sh/name": "a", "gang.scheduling.koordinator.sh/min-available": "2"});
        annotations[format!("gang.scheduling.koordinator.sh/{key}")] = value.into();
        marked(Value::Null, annotations)
    };
    let kueue = |annotations| marked(json!({"kueue.x-k8s.io/pod-group-name": "b"}), annotations);
    let mut twice = koordinator("mode", "Strict");
    twice["metadata"]["labels"]["kueue.x-k8s.io/pod-group-name"] = "b".into();
    twice["metadata"]["annotations"]["kueue.x-k8s.io/pod-group-total-count"] = "3".into();
    for (pod, words) in [
        (koordinator("groups", r#"["ns/a","ns/b"]"#), "koordinator.sh/groups"),
        (koordinator("min-available", "0"), "from 1 to 4096"),
        (kueue(Value::Null), "pod-group-total-count must be"),
        (kueue(json!({"kueue.x-k8s.io/pod-group-fast-admission": "true"})), "fast-admission"),
        (twice, "keep one of the marks"),
        (marked(Value::Null, json!({GANG: "true"})), "belongs on a Job"),
        (marked(Value::Null, json!({MIN_MEMBER: "2"})), "needs a controller"),
    ] {
        assert!(cause(&create(&pod)).contains(words), "{}", create(&pod));
    }
    let volcano = marked(Value::Null, json!({"scheduling.k8s.io/group-name": "a"}));
    let hard = beside(json!({"minMember": 2, "networkTopology": {"highestTierAllowed": 1}}));
    assert!(cause(&create_in(&hard, &volcano)).contains("networkTopology"));
    let missing = Context { foreign_group: Some(Err("no such group".into())), ..hard };
    assert_eq!(cause(&create_in(&missing, &volcano)), "no such group");
}

#[test]
fn a_jobs_annotation_makes_each_run_a_gang_of_as_many_as_run_at_once() {
    let template = json!({"metadata": {"labels": {"app": "a"}}, "spec": {"containers": [{}]}});
    let job = json!({
        "kind": "Job",
        "metadata": {"annotations": {GANG: "True"}},
        "spec": {"parallelism": 8, "completions": 4, "template": template},
    });
    let template = admit(&job).0["spec"]["template"].take();
    assert_eq!(
        template["metadata"],
        json!({"labels": {"app": "a"}, "annotations": {MIN_MEMBER: "4"}})
    );
    let groups = ["1", "1", "2"].map(|uid| {
        let mut pod = template.clone();
        pod["metadata"]["ownerReferences"] = json!([{"apiVersion": "batch/v1", "kind": "Job", "name": "a", "uid": uid, "controller": true}]);
        admit(&pod).0["metadata"]["labels"][GROUP].as_str().unwrap().to_owned()
    });
    assert!(groups[0] == groups[1] && groups[1] != groups[2], "{groups:?}");

    let mut mistyped = job;
    mistyped["metadata"]["annotations"][GANG] = "yes".into();
    assert!(cause(&create(&mistyped)).contains(r#""true" or "false""#));
}

#[test]
fn a_cron_jobs_annotation_reaches_its_jobs_until_it_is_removed() {
    let cron = json!({"kind": "CronJob", "metadata": {"annotations": {GANG: "true"}}, "spec": {"jobTemplate": {}}});
    let (old, _) = admit(&cron);
    assert_eq!(old["spec"]["jobTemplate"]["metadata"]["annotations"], json!({GANG: "true"}));
    let mut new = old.clone();
    new["metadata"]["annotations"] = json!({});
    let response = ask(json!({"uid": "u", "operation": "UPDATE", "object": new, "oldObject": old}));
    assert_eq!(
        patched(&new, &response).0["spec"]["jobTemplate"]["metadata"]["annotations"],
        json!({})
    );
}

#[test]
fn any_request_for_a_batch_resource_is_colos_but_for_a_native_pod_group() {
    let containers = json!([{"resources": {"requests": {BATCH_CPU: "500"}}}]);
    let mut pod = json!({"metadata": {}, "spec": {"schedulerName": "default-scheduler", "containers": containers}});
    assert_eq!(admit(&pod).0["spec"]["schedulerName"], "colo");
    pod["spec"]["workloadRef"] = json!({"name": "a"});
    assert_eq!(admit(&pod).0["spec"]["schedulerName"], "default-scheduler");
}

#[test]
fn a_quota_refuses_what_it_could_not_hold_back() {
    let under = |memory, change: Value| {
        let mut pod = marked(Value::Null, Value::Null);
        change
            .as_object()
            .into_iter()
            .flatten()
            .for_each(|(key, value)| pod["spec"][key] = value.clone());
        let context =
            Context { quota: &move |_| Some(Amounts { cpu: 4000, memory }), ..Context::EMPTY };
        cause(&create_in(&context, &pod)).to_owned()
    };
    assert_eq!(under(UNLIMITED, Value::Null), "allowed");
    assert!(under(1 << 30, Value::Null).contains("some memory"));
    let borrows = json!([{"resources": {"requests": {BATCH_CPU: "500"}}}]);
    for (change, words) in [
        (json!({"nodeName": "a"}), "nodeName"),
        (json!({"containers": [{}]}), "some CPU"),
        (json!({"workloadRef": {}}), "own pod groups"),
        (json!({"priority": 2_000_000_000, "containers": borrows}), "critical"),
    ] {
        assert!(under(UNLIMITED, change).contains(words), "{words}");
    }
}

#[test]
fn a_peers_pod_keeps_its_scheduler_while_the_peer_lends_most() {
    let containers = json!([{"resources": {"requests": {BATCH_CPU: "500"}}}]);
    let pod = json!({"metadata": {}, "spec": {"schedulerName": "koord-scheduler", "containers": containers}});
    let is_taken = |context: &Context, pod: &Value| {
        patched(pod, &create_in(context, pod)).0["spec"]["schedulerName"] == SCHEDULER
    };
    let beside_peer = Context { peer_lends_most: &|| true, ..Context::EMPTY };
    assert!(is_taken(&Context::EMPTY, &pod));
    assert!(!is_taken(&beside_peer, &pod));
    assert!(is_taken(&beside_peer, &marked(Value::Null, Value::Null)));
    assert!(is_taken(
        &Context { quota: &|_| Some(Amounts { cpu: 4000, memory: UNLIMITED }), ..beside_peer },
        &pod
    ));
}
