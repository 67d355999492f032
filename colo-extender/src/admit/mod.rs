//! Admission: makes a batch pod ask for batch resources, from the scheduler `colo`, and gates
//! the members of that scheduler's pod groups, however they are declared.
//!
//! The API server may call twice, with another webhook's sidecar added in
//! between. Converting a converted pod changes nothing.

mod downward;
mod group;
mod lookup;
mod marks;
mod owner;
mod placement;
mod priority;
mod quota;
mod resources;
#[cfg(test)]
mod tests;

use colo_common::{
    cluster::{Amounts, Pod, names},
    units::{Class, Level, UnitError},
};
use k8s_openapi::ByteString;
use kube::{Client, ResourceExt};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::cache::Cache;

type Object = Map<String, Value>;

#[derive(Deserialize)]
pub struct Review {
    request: Request,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request {
    uid: String,
    operation: String,
    namespace: Option<String>,
    object: Option<Value>,
    old_object: Option<Value>,
}

/// What a review needs of the cluster.
pub struct Context<'a> {
    /// The limits of the batch quotas that cover a pod.
    pub quota: &'a dyn Fn(&Pod) -> Option<Amounts>,
    /// The spec of the other scheduler's `PodGroup` that the pod names, or why it cannot be had.
    pub foreign_group: Option<Result<Value, String>>,
    /// Whether another colocation system lends more than Colo does.
    pub peer_lends_most: &'a dyn Fn() -> bool,
}

#[cfg(test)]
impl Context<'_> {
    pub const EMPTY: Self =
        Self { quota: &|_| None, foreign_group: None, peer_lends_most: &|| false };
}

impl Request {
    /// `None` for any other kind of object.
    fn pod(&self) -> Option<Result<Pod, String>> {
        let object = self
            .object
            .as_ref()
            .filter(|object| object["kind"].as_str().is_none_or(|kind| kind == "Pod"))?;
        let pod = Pod::deserialize(object)
            .map_err(|error| format!("not a pod: {:.200}", error.to_string()));
        Some(pod.map(|mut pod| {
            pod.metadata.namespace = self.namespace.clone().or(pod.metadata.namespace);
            pod
        }))
    }
}

/// Reads what the review needs, and gives the answer.
pub async fn answer(body: Review, cache: &Cache, client: &Client) -> Value {
    let pod =
        body.request.pod().and_then(Result::ok).filter(|_| body.request.operation == "CREATE");
    let mut foreign_group = None;
    if let Some((pod, reference)) = pod.as_ref().and_then(|pod| Some((pod, marks::reference(pod)?)))
    {
        foreign_group =
            Some(lookup::fetch(client, &pod.namespace().unwrap_or_default(), reference).await);
    }
    let (quota, peer_lends_most) = (&|pod: &Pod| cache.lock().groups.quota_over(pod), &|| {
        cache.lock().groups.peer_lends_most()
    });
    review(body, &Context { quota, foreign_group, peer_lends_most })
}

#[derive(Default)]
struct Consent {
    patch: Vec<Value>,
    warnings: Vec<String>,
}

pub fn review(Review { request }: Review, context: &Context) -> Value {
    let decision = decide(&request, context);
    crate::metrics::count_admission(decision.as_ref().ok().map(|it| !it.patch.is_empty()));
    let mut response = match decision {
        Ok(Consent { patch, warnings }) if patch.is_empty() => {
            json!({"allowed": true, "warnings": warnings})
        }
        Ok(Consent { patch, warnings }) => {
            let patch = ByteString(Value::from(patch).to_string().into_bytes());
            json!({"allowed": true, "warnings": warnings, "patchType": "JSONPatch", "patch": patch})
        }
        Err(cause) => json!({"allowed": false, "status": {"code": 400, "message": cause}}),
    };
    response["uid"] = request.uid.into();
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
}

fn decide(request: &Request, context: &Context) -> Result<Consent, String> {
    let mut consent = Consent::default();
    let Some(object) = &request.object else { return Ok(consent) };
    let Some(pod) = request.pod().transpose()? else {
        return Ok(Consent { patch: owner::mark(object, request.old_object.as_ref())?, ..consent });
    };

    if let Some(exemption) = pod.exemption() {
        if pod.is_labelled_batch() {
            consent.warnings.push(format!("{exemption}, so {} is ignored", names::CLASS));
        }
    } else if pod.labels().get(names::CLASS).is_some_and(|class| !class.is_empty()) {
        check_label::<Class>(&pod, request, names::CLASS)?;
    }
    if pod.is_batch() {
        check_label::<Level>(&pod, request, names::LEVEL)?;
    }
    // Neither a pod's requests nor its scheduler can change once it exists.
    if request.operation == "CREATE" {
        convert(&pod, object, context, &mut consent)?;
    }
    Ok(consent)
}

/// A bad value that the pod already had is let be, or its finalizers could never be removed.
fn check_label<T>(pod: &Pod, request: &Request, label: &str) -> Result<(), String>
where
    T: std::str::FromStr<Err = UnitError>,
{
    let before =
        request.old_object.as_ref().and_then(|old| old["metadata"]["labels"][label].as_str());
    let Some(value) = pod.labels().get(label).filter(|value| Some(value.as_str()) != before) else {
        return Ok(());
    };
    value.parse::<T>().map(drop).map_err(|error| format!("label {label}={value:.63}: {error}"))
}

fn convert(
    pod: &Pod,
    object: &Value,
    context: &Context,
    consent: &mut Consent,
) -> Result<(), String> {
    let Consent { patch, warnings } = consent;
    // Colo would keep it from the nodes that are lent to it, and so stall the other system's work.
    let is_peers = !pod.is_labelled_batch()
        && pod.spec.scheduler_name.as_deref() != Some(names::SCHEDULER)
        && (context.quota)(pod).is_none()
        && (context.peer_lends_most)();
    if is_peers {
        return Ok(());
    }
    let before = object["spec"].as_object().ok_or("the pod has no spec")?;
    let mut spec = before.clone();
    let written = |key: &str| object["metadata"][key].as_object().cloned().unwrap_or_default();
    let (mut labels, mut annotations) = (written("labels"), written("annotations"));
    if pod.is_batch() {
        resources::convert(&mut spec, warnings)?;
        annotations.extend(
            downward::preserve(&mut spec).into_iter().map(|(key, value)| (key, value.into())),
        );
        if !pod.spec.overhead.ordinary().is_zero() {
            let warning = "the RuntimeClass's overhead cannot be borrowed, so the pod needs a node \
                           with that much ordinary CPU and memory unbooked";
            warnings.push(warning.into());
        }
    }

    let scheduler = pod.spec.scheduler_name.as_deref().unwrap_or_default();
    let names_another = !["", "default-scheduler", names::SCHEDULER].contains(&scheduler);
    // The scheduler `colo` would split one of Kubernetes' own pod groups.
    let is_native =
        ["workloadRef", "schedulingGroup"].iter().any(|key| object["spec"][key].is_object());
    if is_native && scheduler == names::SCHEDULER {
        return Err(
            "the scheduler colo cannot place Kubernetes' own pod groups; leave schedulerName out"
                .into(),
        );
    }
    let is_taken = pod.is_batch() && !is_native;
    if is_taken {
        if names_another {
            warnings.push(format!("batch pods are scheduled by colo, not by {scheduler:.63}"));
        }
        spec.insert("schedulerName".into(), names::SCHEDULER.into());
        priority::default_class(object, &mut spec);
    }
    let node = pod.spec.node_name.as_deref().filter(|name| !name.is_empty());
    if pod.is_batch() || !pod.batch_requests().is_zero() {
        let stored = Pod {
            spec: serde_json::from_value(spec.clone().into()).unwrap_or_default(),
            ..pod.clone()
        };
        (context.quota)(&stored)
            .map_or(Ok(()), |hard| quota::check(&stored, node.is_some(), hard))?;
    }
    if let Some(node) = node.filter(|_| pod.is_batch()) {
        placement::require_node(&mut spec, node)?;
        warnings.push("nodeName became node affinity: the pod waits until that node lends".into());
    }
    let is_colos = is_taken || scheduler == names::SCHEDULER;
    if is_colos
        && let Some(gang) = marks::read(pod, context.foreign_group.clone().transpose()?.as_ref())?
    {
        group::declare(pod, gang, &mut labels, &mut annotations);
    }
    if is_colos && labels.get(names::GROUP).is_some_and(|name| name != "") {
        if node.is_some() && !pod.is_batch() {
            // The API server would refuse a gate beside it.
            warnings.push("nodeName starts the pod without waiting for its group".into());
        } else {
            group::gate(pod, &mut spec);
        }
    }

    // Only keys that this module names can differ, and none of them needs escaping.
    for key in before.keys().filter(|key| !spec.contains_key(*key)) {
        patch.push(json!({"op": "remove", "path": format!("/spec/{key}")}));
    }
    for (key, value) in spec.iter().filter(|(key, value)| before.get(*key) != Some(*value)) {
        patch.push(json!({"op": "add", "path": format!("/spec/{key}"), "value": value}));
    }
    for (key, now) in [("labels", labels), ("annotations", annotations)]
        .into_iter()
        .filter(|(key, now)| written(key) != *now)
    {
        patch.push(json!({"op": "add", "path": format!("/metadata/{key}"), "value": now}));
    }
    Ok(())
}

/// The objects in a list that may be absent.
fn each(list: Option<&mut Value>) -> impl Iterator<Item = &mut Object> {
    list.and_then(Value::as_array_mut).into_iter().flatten().filter_map(Value::as_object_mut)
}

/// Every container, and whether it is an init container.
fn containers(spec: &mut Object) -> impl Iterator<Item = (&mut Object, bool)> {
    let lists = spec.iter_mut().filter(|it| ["containers", "initContainers"].contains(&&**it.0));
    lists.flat_map(|(key, list)| each(Some(list)).map(move |it| (it, key != "containers")))
}
