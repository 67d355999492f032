//! The calls that groups make to the API server.

use std::{
    collections::BTreeMap,
    fmt::Debug,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use colo_common::cluster::{Amounts, Pod, names};
use jiff::Timestamp;
use k8s_openapi::api::core::v1;
use kube::{
    Api, Client, Config, Resource,
    api::{DeleteParams, EvictParams, ListParams, Patch, PatchParams, PostParams, Preconditions},
};
use serde::de::IgnoredAny;
use serde_json::{Value, from_value, json};
use tokio::{
    sync::{Mutex, Semaphore},
    time::timeout,
};

use super::{
    AnyGroup, Binding, Subject,
    declared::Declaration,
    fold::TRIGGER_NODE,
    group::Key,
    object::{COMMIT, DECLARED, Reason, Status, TRIGGER},
    quota::UNLIMITED,
    roles,
    view::View,
};
use crate::cache::PodName;

const API_TIMEOUT: Duration = Duration::from_secs(10);
/// Each bind in flight has a connection of its own. Without a bound, a backlog makes handshakes,
/// which take CPU from both ends, and so lengthen the backlog.
const BINDS: usize = 16;
const CONFIRMATION_LASTS: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Calls {
    pub client: Client,
    /// Does not retry a 429, which from an eviction means a disruption budget.
    evictor: Client,
    binds: Arc<Semaphore>,
    confirmed: Arc<Mutex<BTreeMap<Key, Arc<Mutex<Confirmation>>>>>,
}

/// When a group's view was last checked, and the outcome.
type Confirmation = Option<(Instant, Result<(), String>)>;

impl Calls {
    pub fn new(mut config: Config) -> kube::Result<Self> {
        let client = config.clone().try_into()?;
        config.default_retry = false;
        let (evictor, binds) = (config.try_into()?, Arc::new(Semaphore::new(BINDS)));
        Ok(Self { client, evictor, binds, confirmed: Arc::default() })
    }

    /// A binding's annotations are copied to its pod in the same write.
    pub async fn bind(&self, bind: &Binding, commit: Option<&str>, dry_run: bool) -> Result<()> {
        let Binding { pod, node } = bind;
        let annotations = commit.map(|id| json!({COMMIT: id}));
        let binding = json!({
            "apiVersion": "v1",
            "kind": "Binding",
            "metadata": {"name": pod.name, "uid": pod.uid, "annotations": annotations},
            "target": {"kind": "Node", "name": node},
        });
        let (pods, params) =
            (self.pods(&pod.namespace), PostParams { dry_run, field_manager: None });
        let _place = self.binds.acquire().await;
        strictly(pods.create_subresource::<_, IgnoredAny>("binding", &pod.name, &params, &binding))
            .await
            .map(drop)
    }

    /// `None` removes the record.
    pub async fn record(&self, key: &Key, commit: Option<&str>) -> Result<()> {
        let patch =
            Patch::Merge(json!({"metadata": {"annotations": {key.commit_annotation(): commit}}}));
        let (groups, params) = (self.groups(key), PatchParams::default());
        let call = groups.patch(&key.name, &params, &patch);
        if commit.is_some() { strictly(call).await.map(drop) } else { unless_gone(call).await }
    }

    pub async fn report(&self, key: &Key, status: &Status) -> Result<()> {
        let patch = Patch::Merge(json!({"status": status}));
        unless_gone(self.groups(key).patch_status(&key.name, &PatchParams::default(), &patch)).await
    }

    pub(super) async fn declare(&self, key: &Key, declaration: &Declaration) -> Result<()> {
        let annotations =
            json!({DECLARED: "true", names::MIN_ROLES: roles::write(&declaration.min_roles)});
        let mut object = json!({
            "apiVersion": AnyGroup::api_version(&()),
            "kind": AnyGroup::kind(&()),
            "metadata": {"name": &*key.name, "annotations": annotations},
            "spec": {"minMember": declaration.min_member},
        });
        if let Some(amounts) = &declaration.min_resources {
            object["spec"]["minResources"] = amounts.clone();
        }
        // Unforced, it fails where a user has meanwhile made one with another minimum.
        strictly(self.groups(key).patch(
            &key.name,
            &PatchParams::apply("colo-extender"),
            &Patch::Apply(object),
        ))
        .await
        .map(drop)
    }

    pub async fn forget(&self, key: &Key, uid: String) -> Result<()> {
        let params = DeleteParams::default()
            .preconditions(Preconditions { uid: Some(uid), resource_version: None });
        unless_gone(self.groups(key).delete(&key.name, &params)).await
    }

    /// The quota controller keeps the entries that it does not count itself.
    pub async fn show_quota(&self, namespace: &str, name: &str, used: Amounts) -> Result<()> {
        let amount = |amount: u64| (amount != UNLIMITED).then(|| amount.to_string());
        let patch = json!({"status": {"used": {names::QUOTA_CPU: amount(used.cpu), names::QUOTA_MEMORY: amount(used.memory)}}});
        let quotas = Api::<v1::ResourceQuota>::namespaced(self.client.clone(), namespace);
        unless_gone(quotas.patch_status(name, &PatchParams::default(), &Patch::Merge(patch))).await
    }

    pub async fn wake(&self, pod: &PodName) -> Result<()> {
        crate::wake::annotate(&self.client, pod).await
    }

    pub async fn ungate(&self, pod: &PodName) -> Result<()> {
        let gate = json!({"$patch": "delete", "name": names::GATE});
        let patch = json!({"metadata": {"uid": pod.uid}, "spec": {"schedulingGates": [gate]}});
        self.patch(pod, &Patch::Strategic(patch)).await
    }

    pub async fn mark_spare(&self, pod: &PodName, is_spare: bool) -> Result<()> {
        let annotations = json!({names::SPARE: is_spare.then_some("true")});
        let patch = json!({"metadata": {"uid": pod.uid, "annotations": annotations}});
        self.patch(pod, &Patch::Merge(patch)).await
    }

    pub async fn denominate(&self, pod: &PodName) -> Result<()> {
        let patch = json!({"metadata": {"uid": pod.uid}, "status": {"nominatedNodeName": null}});
        let (pods, params) = (self.pods(&pod.namespace), PatchParams::default());
        unless_gone(pods.patch_status(&pod.name, &params, &Patch::Merge(patch))).await
    }

    /// Fails unless the API server shows what the view does.
    pub(super) async fn confirm(&self, view: &View) -> Result<()> {
        let key = &view.key;
        // A list, since that right is enough for all else.
        let named = ListParams::default().fields(&format!("metadata.name={}", key.name));
        let objects = strictly(self.groups(key).list(&named)).await?.items;
        let mut pods = Vec::new();
        if view.needs_pods() {
            let members = ListParams::default().labels(&format!("{}={}", names::GROUP, key.name));
            pods = strictly(self.pods(&key.namespace).list(&members)).await?.items;
        }
        view.confirm(objects.first(), &pods).map_err(anyhow::Error::msg)
    }

    /// The same, but many members that bind together share one confirmation.
    pub async fn confirm_lately(&self, view: &View) -> Result<(), String> {
        let (asked, latest) = (Instant::now(), {
            let mut all = self.confirmed.lock().await;
            let is_fresh = |it: &Confirmation| {
                it.as_ref().is_some_and(|it| it.0.elapsed() < CONFIRMATION_LASTS)
            };
            all.retain(|_, it| {
                Arc::strong_count(it) > 1 || it.try_lock().is_ok_and(|it| is_fresh(&it))
            });
            all.entry(view.key.clone()).or_default().clone()
        });
        let mut latest = latest.lock().await;
        let outcome = match latest.take().filter(|(when, _)| asked < *when + CONFIRMATION_LASTS) {
            Some(shared) => shared,
            None => {
                let outcome = self.confirm(view).await.map_err(|error| error.to_string());
                (Instant::now(), outcome)
            }
        };
        latest.insert(outcome).1.clone()
    }

    pub async fn evict(&self, pod: &PodName) -> Result<()> {
        let pods = Api::<v1::Pod>::namespaced(self.evictor.clone(), &pod.namespace);
        let params = EvictParams { delete_options: Some(only(pod)), ..EvictParams::default() };
        unless_gone(pods.evict(&pod.name, &params)).await
    }

    /// The owner keeps a controller from adopting it for its labels, and has it collected if this
    /// process dies between the two calls. It meets the restricted Pod Security Standard.
    pub async fn trigger(
        &self,
        key: &Key,
        owner: &str,
        labels: &BTreeMap<String, String>,
    ) -> Result<()> {
        let mut owner = reference(key, owner);
        owner["controller"] = true.into();
        let nothing = json!({"cpu": "0", "memory": "0"});
        let trigger = from_value(json!({
            "metadata": {
                "generateName": "colo-bell-",
                "labels": labels,
                "annotations": {TRIGGER: "true"},
                "ownerReferences": [owner],
            },
            "spec": {
                "nodeName": TRIGGER_NODE,
                "automountServiceAccountToken": false,
                "terminationGracePeriodSeconds": 0,
                "securityContext": {"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}},
                "containers": [{
                    "name": "bell",
                    "image": format!("{TRIGGER_NODE}/none"),
                    "resources": {"requests": nothing, "limits": nothing},
                    "securityContext": {"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}},
                }],
            },
        }))?;
        let pods = Api::<v1::Pod>::namespaced(self.client.clone(), &key.namespace);
        let name = strictly(pods.create(&PostParams::default(), &trigger)).await?.metadata.name;
        unless_gone(
            pods.delete(&name.unwrap_or_default(), &DeleteParams::default().grace_period(0)),
        )
        .await
    }

    pub(super) async fn tell(
        &self,
        subject: &Subject,
        reason: Reason,
        message: &str,
    ) -> Result<()> {
        let (namespace, mut object) = match subject {
            Subject::Group(key, uid) => (&*key.namespace, reference(key, uid)),
            Subject::Pod(PodName { uid, namespace, name }) => {
                (&**namespace, json!({"apiVersion": "v1", "kind": "Pod", "name": name, "uid": uid}))
            }
        };
        object["namespace"] = namespace.into();
        let now = Timestamp::now();
        let event = from_value(json!({
            "metadata": {"generateName": "colo-group-"},
            "involvedObject": object,
            "type": "Warning",
            "reason": reason.to_string(),
            "message": message,
            "source": {"component": "colo-extender"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }))?;
        let events = Api::<v1::Event>::namespaced(self.client.clone(), namespace);
        unless_gone(events.create(&PostParams::default(), &event)).await
    }

    async fn patch(&self, pod: &PodName, patch: &Patch<Value>) -> Result<()> {
        unless_gone(self.pods(&pod.namespace).patch(&pod.name, &PatchParams::default(), patch))
            .await
    }

    fn pods(&self, namespace: &str) -> Api<Pod> {
        Api::namespaced(self.client.clone(), namespace)
    }

    fn groups(&self, key: &Key) -> Api<AnyGroup> {
        Api::namespaced(self.client.clone(), &key.namespace)
    }
}

fn reference(key: &Key, uid: &str) -> Value {
    let (version, kind) = (AnyGroup::api_version(&()), AnyGroup::kind(&()));
    json!({"apiVersion": version, "kind": kind, "name": &*key.name, "uid": uid})
}

/// Not a later pod of the same name.
fn only(pod: &PodName) -> DeleteParams {
    let preconditions = Preconditions { uid: Some(pod.uid.clone()), resource_version: None };
    DeleteParams::default().preconditions(preconditions)
}

/// A refusal reads as the API server's own words.
async fn strictly<T>(call: impl Future<Output = kube::Result<T>>) -> Result<T> {
    match timeout(API_TIMEOUT, call).await {
        Err(_) => Err(anyhow!("the API server did not answer in {API_TIMEOUT:?}")),
        Ok(Err(kube::Error::Api(status))) => Err(anyhow!(status.message)),
        Ok(answer) => Ok(answer?),
    }
}

async fn unless_gone<T: Debug>(call: impl Future<Output = kube::Result<T>>) -> Result<()> {
    strictly(async {
        match call.await {
            Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
            answer => answer.map(drop),
        }
    })
    .await
}
