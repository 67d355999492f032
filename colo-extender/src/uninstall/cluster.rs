//! The calls that an uninstall makes to the API server.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Debug,
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result};
use colo_common::cluster::{Node, NodeReport, Pod, names};
use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, EvictParams, ListParams, Patch, PatchParams, Preconditions},
};
use serde::de::DeserializeOwned;
use serde_json::json;

use super::{
    ConfigMapName,
    remains::{Reports, concerns_us, name},
};

const PAGE: u32 = 500;
const EVICTIONS_AT_ONCE: usize = 16;
const TIMEOUT: Duration = Duration::from_secs(60);

pub struct Cluster {
    client: Client,
    /// Does not retry a 429, which from an eviction means a disruption budget.
    evictor: Client,
    config_map: ConfigMapName,
}

impl Cluster {
    pub async fn connect(kubeconfig: Option<&Path>, config_map: &ConfigMapName) -> Result<Self> {
        let mut config = crate::find_cluster(kubeconfig, None).await?;
        config.read_timeout = Some(TIMEOUT);
        let client = Client::try_from(config.clone())?;
        config.default_retry = false;
        Ok(Self { client, evictor: config.try_into()?, config_map: config_map.clone() })
    }

    fn config_maps(&self) -> Api<ConfigMap> {
        Api::namespaced(self.client.clone(), &self.config_map.namespace)
    }

    pub async fn annotations(&self) -> Result<BTreeMap<String, String>> {
        let ConfigMapName { namespace, name } = &self.config_map;
        let found = self.config_maps().get_opt(name).await;
        let found = found.with_context(|| format!("cannot read ConfigMap {namespace}/{name}"))?;
        let found = found.with_context(|| {
            format!(
                "there is no ConfigMap {namespace}/{name}: name the agents' with --config-map, \
                 or if Colo never ran, use `helm uninstall --no-hooks`"
            )
        })?;
        Ok(found.metadata.annotations.unwrap_or_default())
    }

    pub async fn direct(&self, step: &str) -> Result<()> {
        let patch = Patch::Merge(json!({"metadata": {"annotations": {names::UNINSTALL: step}}}));
        let name = &self.config_map.name;
        let patched = self.config_maps().patch(name, &PatchParams::default(), &patch).await;
        patched.map(drop).with_context(|| format!("cannot annotate ConfigMap {name}"))
    }

    pub async fn nodes(&self) -> Result<BTreeSet<String>> {
        self.gather(|node: Node| node.metadata.name).await.context("cannot list the nodes")
    }

    pub async fn reports(&self) -> Result<Reports> {
        let entry = |it: NodeReport| Some((it.name_any(), it.status.unwrap_or_default()));
        self.gather(entry).await.context("cannot list the NodeReports")
    }

    pub async fn pods_of_concern(&self) -> Result<Vec<Pod>> {
        let keep = |pod: Pod| concerns_us(&pod).then_some(pod);
        self.gather(keep).await.context("cannot list the pods")
    }

    /// A page at a time, so that only what `keep` returns is held.
    async fn gather<K, T, All>(&self, keep: impl Fn(K) -> Option<T>) -> kube::Result<All>
    where
        K: kube::Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
        All: Default + Extend<T>,
    {
        let api = Api::<K>::all(self.client.clone());
        let (mut all, mut params) = (All::default(), ListParams::default().limit(PAGE));
        loop {
            let page = api.list(&params).await?;
            all.extend(page.items.into_iter().filter_map(&keep));
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                return Ok(all);
            }
        }
    }

    /// Each pod's name, and why it was not evicted, if so.
    pub async fn evict(&self, pods: &[Pod]) -> Vec<(String, Result<(), String>)> {
        let calls = pods.iter().map(|pod| async move { (name(pod), self.evict_one(pod).await) });
        stream::iter(calls).buffered(EVICTIONS_AT_ONCE).collect().await
    }

    async fn evict_one(&self, pod: &Pod) -> Result<(), String> {
        let namespace = pod.namespace().unwrap_or_default();
        let pods =
            Api::<k8s_openapi::api::core::v1::Pod>::namespaced(self.evictor.clone(), &namespace);
        // Not a later pod of the same name.
        let preconditions = Some(Preconditions { uid: pod.uid(), resource_version: None });
        let delete_options = Some(DeleteParams { preconditions, ..DeleteParams::default() });
        let params = EvictParams { delete_options, ..EvictParams::default() };
        match pods.evict(&pod.name_any(), &params).await {
            Ok(_) => Ok(()),
            Err(kube::Error::Api(status)) => Err(status.message),
            Err(error) => Err(error.to_string()),
        }
    }

    pub async fn remove_batch_resources(&self, node: &str) -> Result<()> {
        let none = json!({names::BATCH_CPU: null, names::BATCH_MEMORY: null});
        let patch = Patch::Merge(json!({"status": {"capacity": none, "allocatable": none}}));
        let nodes = Api::<Node>::all(self.client.clone());
        match nodes.patch_status(node, &PatchParams::default(), &patch).await {
            Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
            other => {
                other.map(drop).with_context(|| format!("cannot remove {node}'s batch resources"))
            }
        }
    }

    pub async fn delete_reports(&self) -> Result<()> {
        let reports = Api::<NodeReport>::all(self.client.clone());
        let all = reports.delete_collection(&DeleteParams::default(), &ListParams::default()).await;
        all.map(drop).context("cannot delete the NodeReports")
    }
}
