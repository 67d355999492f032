//! Watches this node, its pods and the agents' ConfigMap.
//!
//! What was last seen stands while the API server is away, so nothing is lifted for that.

use std::{
    collections::BTreeMap,
    fmt::Debug,
    pin::pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use colo_common::cluster::{self, Amounts, Mode, names};
use colo_core::{
    config::Labels,
    model::{Pod, Pods},
};
use futures_util::StreamExt;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, Client, Resource, ResourceExt,
    runtime::watcher::{self, Event},
};
use serde::de::DeserializeOwned;

/// The server ends each watch after this long, so a connection that is silent for longer has died.
const WATCH_SECONDS: u32 = 60;
pub(crate) const SILENCE: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 15);
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LAST_RETRY: Duration = Duration::from_secs(10);
/// A watch that resumes says nothing, so a fault is over when it has not recurred for this long.
const FAULT_LASTS: Duration = Duration::from_secs(20);

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub uid: String,
    pub labels: Labels,
    pub mode: Mode,
    /// The batch resources in its capacity, and in its allocatable, if either names one.
    pub published: Option<[Amounts; 2]>,
    /// The memory that pods may use before the kubelet evicts one, in bytes. Huge pages count.
    pub pod_memory: u64,
}

impl Node {
    pub(crate) fn of(node: &cluster::Node) -> Self {
        let lists = [&node.status.capacity, &node.status.allocatable];
        let is_listed = |name| lists.iter().any(|list| list.0.contains_key(name));
        let is_published = is_listed(names::BATCH_CPU) || is_listed(names::BATCH_MEMORY);
        let allocatable = node.status.allocatable.0.iter();
        let memory = allocatable.filter(|it| it.0 == "memory" || it.0.starts_with("hugepages-"));
        let memory = memory.filter_map(|(_, amount)| cluster::parse_quantity(&amount.0, 0));
        Self {
            pod_memory: memory.fold(0, u64::saturating_add),
            uid: node.uid().unwrap_or_default(),
            labels: node.labels().clone(),
            mode: node.mode(),
            published: is_published.then(|| lists.map(cluster::Quantities::batch)),
        }
    }
}

/// What the ConfigMap holds.
#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub text: Option<String>,
    pub uninstall: Option<String>,
}

/// Each is `None` until it has been listed. The node and the settings also are while they are gone.
#[derive(Default)]
pub struct Seen {
    pub node: Option<Node>,
    pub pods: Option<Pods>,
    pub settings: Option<Settings>,
    fault: Option<(Instant, String)>,
}

impl Seen {
    /// Why what is held may be out of date.
    pub(crate) fn fault(&self) -> Option<&str> {
        self.fault.as_ref().filter(|(at, _)| at.elapsed() < FAULT_LASTS).map(|(_, why)| &**why)
    }
}

#[derive(Clone, Default)]
pub struct Cluster(Arc<Mutex<Seen>>);

impl Cluster {
    pub fn seen(&self) -> MutexGuard<'_, Seen> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Never returns. `config_map` is its namespace and name. `wake` runs after each change.
    pub async fn watch(
        self,
        [client, pod_reader]: [Client; 2],
        node: String,
        config_map: Option<(String, String)>,
        wake: impl Fn() + Sync,
    ) {
        let named = |name: &str| format!("metadata.name={name}");
        let pods = self.follow(
            (Api::all(pod_reader), format!("spec.nodeName={node}")),
            |pod: &cluster::Pod| (pod.cgroup_uid().unwrap_or_default().into(), Pod::of(pod)),
            |seen, pods| seen.pods = Some(pods.clone()),
            &wake,
        );
        let node = self.follow(
            (Api::all(client.clone()), named(&node)),
            |node| (String::new(), Node::of(node)),
            |seen, nodes| seen.node = nodes.values().next().cloned(),
            &wake,
        );
        let settings = async {
            let Some((namespace, name)) = &config_map else { return };
            let digest = |map: &ConfigMap| {
                let text = map.data.as_ref().and_then(|data| data.get(names::CONFIG_KEY)).cloned();
                let uninstall = map.annotations().get(names::UNINSTALL).cloned();
                (String::new(), Settings { text, uninstall })
            };
            let api = Api::namespaced(client.clone(), namespace);
            let store = |seen: &mut Seen, all: &BTreeMap<_, Settings>| {
                seen.settings = all.values().next().cloned();
            };
            self.follow((api, named(name)), digest, store, &wake).await;
        };
        tokio::join!(pods, node, settings);
    }

    /// Keeps a digest of each object that the field selector picks, and stores them on each change.
    async fn follow<K, T: PartialEq + Clone>(
        &self,
        (api, fields): (Api<K>, String),
        digest: impl Fn(&K) -> (String, T),
        store: impl Fn(&mut Seen, &BTreeMap<String, T>),
        wake: &impl Fn(),
    ) where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        // From the server's cache, as the kubelet lists: thousands of agents may start at once.
        // With a page size, kube-rs would leave out the `resourceVersion=0` that asks for it.
        let config = watcher::Config { page_size: None, ..<_>::default() };
        let config = config.fields(&fields).any_semantic();
        let mut events = pin!(watcher::watcher(api, config.timeout(WATCH_SECONDS)));
        let (mut all, mut listed) = (BTreeMap::new(), BTreeMap::new());
        let mut retry = FIRST_RETRY;
        while let Some(event) = events.next().await {
            let has_changed = match event {
                Ok(Event::Init) => {
                    listed.clear();
                    false
                }
                Ok(Event::InitApply(object)) => {
                    listed.extend([digest(&object)]);
                    false
                }
                Ok(Event::InitDone) => {
                    all = std::mem::take(&mut listed);
                    true
                }
                Ok(Event::Apply(object)) => {
                    let (key, now) = digest(&object);
                    let has_changed = all.insert(key, now.clone()) != Some(now);
                    // What is stored may have been amended from the answer to a write.
                    if !has_changed {
                        store(&mut self.seen(), &all);
                    }
                    has_changed
                }
                Ok(Event::Delete(object)) => all.remove(&digest(&object).0).is_some(),
                // Its place in the history has expired, and it lists again.
                Err(watcher::Error::WatchError(status)) if status.code == 410 => false,
                Err(error) => {
                    let cause = match &error {
                        watcher::Error::InitialListFailed(cause)
                        | watcher::Error::WatchStartFailed(cause)
                        | watcher::Error::WatchFailed(cause) => explain(cause),
                        other => other.to_string(),
                    };
                    self.note_fault(
                        format!("cannot watch {}: {cause}", K::plural(&())),
                        &mut retry,
                    );
                    tokio::time::sleep(retry).await;
                    false
                }
            };
            if has_changed {
                store(&mut self.seen(), &all);
                wake();
            }
        }
    }

    /// The first cause stands while the fault lasts, so that it is told once.
    fn note_fault(&self, why: String, retry: &mut Duration) {
        let mut seen = self.seen();
        let earlier = seen.fault().map(str::to_owned);
        *retry = if earlier.is_some() { LAST_RETRY.min(*retry * 2) } else { FIRST_RETRY };
        seen.fault = Some((Instant::now(), earlier.unwrap_or(why)));
    }
}

/// The server's own words, or else the innermost cause.
pub(crate) fn explain(error: &kube::Error) -> String {
    if let kube::Error::Api(status) = error {
        let causes = status.details.iter().flat_map(|it| &it.causes).map(|it| &*it.message);
        return [&*status.message].into_iter().chain(causes).collect::<Vec<_>>().join(" ");
    }
    let chain = std::iter::successors(Some(error as &dyn std::error::Error), |it| it.source());
    chain.last().map(ToString::to_string).unwrap_or_default()
}
