//! Changes that go through the Kubernetes API server. None of them waits for it.

use std::{
    future::Future,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use colo_common::cluster::{self, Amounts, names};
use colo_core::{model::Pod, policy::evicted::Evicted};
use jiff::Timestamp;
use k8s_openapi::api::core::v1;
use kube::{
    Api, Client, Resource,
    api::{Patch, PatchParams, PostParams},
    core::Request,
};
use serde_json::{Value, json};
use tokio::{runtime::Handle, sync::oneshot};

use crate::discovery::cluster::explain;

const TIMEOUT: Duration = Duration::from_secs(5);
const MARK_TRIES: u32 = 10;
const MARK_RETRY: Duration = Duration::from_secs(2);
/// The most that the API server takes in an Event's message.
const MAX_MESSAGE_BYTES: usize = 1024;

#[derive(Clone)]
pub struct ApiServer {
    pub client: Client,
    pub runtime: Handle,
    pub node: String,
    evicted: Arc<Mutex<Evicted>>,
}

/// Why a call failed, and the server's code if it answered.
#[derive(Debug, thiserror::Error)]
#[error("{why}")]
pub struct Refusal {
    pub code: Option<u16>,
    pub why: String,
}

pub async fn in_time<T>(call: impl Future<Output = kube::Result<T>>) -> Result<T, Refusal> {
    let late = |_| Refusal { code: None, why: "the API server did not answer in time".into() };
    tokio::time::timeout(TIMEOUT, call).await.map_err(late)?.map_err(|error| {
        let code = if let kube::Error::Api(status) = &error { Some(status.code) } else { None };
        Refusal { code, why: explain(&error) }
    })
}

impl ApiServer {
    pub fn new(client: Client, runtime: Handle, node: &str) -> Self {
        Self { client, runtime, node: node.into(), evicted: Arc::default() }
    }

    /// All clones share it, so it has the evictions of every thread.
    pub(crate) fn evicted(&self) -> MutexGuard<'_, Evicted> {
        self.evicted.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Evicts the pod, unless a disruption budget forbids it. The call outlives its receiver.
    pub fn evict(&self, pod: &Pod, grace: Duration) -> oneshot::Receiver<Result<(), Refusal>> {
        let path =
            format!("{}/{}/eviction", v1::Pod::url_path(&(), Some(&pod.namespace)), pod.name);
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            // The chart's admission policy finds the agents' evictions by this label.
            "metadata": {"name": pod.name, "labels": {"colo.dev/evictor": "agent"}},
            // With no grace at all, the pod would leave the API while it still ran.
            "deleteOptions": {"gracePeriodSeconds": grace.as_secs().max(1), "preconditions": {"uid": pod.uid}},
        });
        let (call, (sender, receiver)) = (self.post(path, eviction), oneshot::channel());
        let (api, pod) = (self.clone(), pod.clone());
        self.runtime.spawn(async move {
            let outcome = call.await;
            if outcome.is_ok() {
                api.evicted().note(&pod, Instant::now());
            }
            // It is gone already, or its name has passed to another pod.
            let is_gone = |it: &Refusal| {
                it.code == Some(404) || (it.code == Some(409) && it.why.contains("UID"))
            };
            drop(sender.send(outcome.or_else(|it| if is_gone(&it) { Ok(()) } else { Err(it) })));
        });
        receiver
    }

    /// Marks a pod that is killed on the node as an eviction would, so that a Job's
    /// `podFailurePolicy` can tell that the pod was not at fault.
    pub(crate) fn mark_disrupted(&self, pod: &Pod) {
        let condition = json!({
            "type": "DisruptionTarget",
            "status": "True",
            "reason": "KilledByColo",
            "message": "Colo killed the pod on its node",
            "lastTransitionTime": Timestamp::now(),
        });
        let patch = json!({"metadata": {"uid": pod.uid}, "status": {"conditions": [condition]}});
        let pods = Api::<cluster::Pod>::namespaced(self.client.clone(), &pod.namespace);
        let name = pod.name.clone();
        self.runtime.spawn(async move {
            let (patch, params) = (Patch::Strategic(patch), PatchParams::default());
            for _ in 0..MARK_TRIES {
                match in_time(pods.patch_status(&name, &params, &patch)).await {
                    Ok(_) | Err(Refusal { code: Some(404), .. }) => break,
                    Err(error) => {
                        let why = colo_core::text::plain(&error.why);
                        tracing::warn!("cannot mark the pod {name} as disrupted: {why}");
                    }
                }
                tokio::time::sleep(MARK_RETRY).await;
            }
        });
    }

    /// Leaves a warning on the pod, or else on the node. It is lost if the API server is away.
    pub(crate) fn warn(&self, pod: Option<&Pod>, reason: &str, message: &str) {
        let (namespace, subject) = match pod {
            Some(Pod { namespace, name, uid, .. }) => (
                namespace.as_str(),
                json!({"apiVersion": "v1", "kind": "Pod", "namespace": namespace, "name": name, "uid": uid}),
            ),
            // The name as the UID is what `kubectl describe node` looks for.
            None => (
                "default",
                json!({"apiVersion": "v1", "kind": "Node", "name": self.node, "uid": self.node}),
            ),
        };
        let now = Timestamp::now();
        let event = json!({
            "metadata": {"generateName": "colo-"},
            "involvedObject": subject,
            "type": "Warning",
            "reason": reason,
            "message": message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)],
            "source": {"component": "colo-agent", "host": self.node},
            "count": 1,
            "firstTimestamp": now,
            "lastTimestamp": now,
        });
        let call = self.post(v1::Event::url_path(&(), Some(namespace)), event);
        self.runtime.spawn(async {
            if let Err(error) = call.await {
                tracing::warn!("cannot leave an Event: {}", colo_core::text::plain(&error.why));
            }
        });
    }

    /// Sets the node's batch resources, or removes them. Gives the node as it then is.
    pub async fn publish(&self, amounts: Option<Amounts>) -> Result<cluster::Node, Refusal> {
        let list = json!({
            names::BATCH_CPU: amounts.map(|it| it.cpu.to_string()),
            names::BATCH_MEMORY: amounts.map(|it| it.memory.to_string()),
        });
        let patch = Patch::Merge(json!({"status": {"capacity": list, "allocatable": list}}));
        let (nodes, params) = (Api::all(self.client.clone()), PatchParams::default());
        in_time(nodes.patch_status(&self.node, &params, &patch)).await
    }

    fn post(&self, path: String, body: Value) -> impl Future<Output = Result<(), Refusal>> + use<> {
        let client = self.client.clone();
        in_time(async move {
            let request =
                Request::new(path).create(&PostParams::default(), body.to_string().into());
            client.request_text(request.map_err(kube::Error::BuildRequest)?).await.map(drop)
        })
    }
}
