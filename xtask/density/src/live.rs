//! A real control plane, which each node watches and writes to with the agent's own code.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use colo_agent::internals::{ApiServer, Cluster, configure, connect, in_time, write_report};
use colo_common::cluster::{Amounts, Report, names};
use colo_core::model::Pod;
use colo_sim::density::{Job, Plane, Site};
use kube::{
    Client,
    api::{DeleteParams, PostParams},
    core::Request,
};
use serde_json::{Value, json};
use tokio::{
    runtime::{Builder, Runtime},
    time::sleep,
};

const PODS: &str = "/api/v1/namespaces/default/pods";
const POLL: Duration = Duration::from_millis(1);
/// How long a pod that fits is waited for. The extender may take a second to wake it.
const BIND_TIMEOUT: Duration = Duration::from_secs(4);
/// So many may be left to wait beyond that, which only lowers the figures.
const MAX_LATE: usize = 20;

pub(super) struct Live {
    nodes: Vec<(ApiServer, Cluster)>,
    client: Client,
    late: usize,
    runtime: Runtime,
}

impl Live {
    pub(super) fn connect(kubeconfig: &Path, sites: &[Site]) -> Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let client = runtime.block_on(async { connect(configure(Some(kubeconfig)).await?) })?;
        let watch = |site: &Site| {
            let cluster = Cluster::default();
            runtime.spawn(cluster.clone().watch(
                [client.clone(), client.clone()],
                site.name.clone(),
                None,
                || (),
            ));
            (ApiServer::new(client.clone(), runtime.handle().clone(), &site.name), cluster)
        };
        let nodes = sites.iter().map(watch).collect();
        Ok(Self { nodes, client, late: 0, runtime })
    }

    /// Lets the watches run until `look` finds something, or for as long as is given.
    fn wait<T>(&self, patience: Duration, look: impl Fn() -> Option<T>) -> Option<T> {
        let deadline = Instant::now() + patience;
        self.runtime.block_on(async {
            loop {
                let found = look();
                if found.is_some() || Instant::now() >= deadline {
                    return found;
                }
                sleep(POLL).await;
            }
        })
    }

    fn call<T>(&self, call: impl Future<Output = kube::Result<T>>) -> Result<()> {
        self.runtime.block_on(in_time(call))?;
        Ok(())
    }
}

impl Plane for Live {
    fn next_placed(
        &mut self,
        waiting: &[Job],
        fit: Option<(usize, &Job)>,
    ) -> Result<Option<(usize, Pod)>> {
        let placed = self.wait(if fit.is_some() { BIND_TIMEOUT } else { Duration::ZERO }, || {
            self.nodes.iter().enumerate().find_map(|(node, (_, cluster))| {
                let seen = cluster.seen();
                let mut pods = seen.pods.as_ref()?.values();
                let pod = pods.find(|pod| waiting.iter().any(|job| job.name == pod.name))?;
                Some((node, pod.clone()))
            })
        });
        if let Some((node, job)) = fit.filter(|_| placed.is_none()) {
            let request = Request::new(PODS).get(&job.name, &<_>::default())?;
            let pod: Value = self.runtime.block_on(in_time(self.client.request(request)))?;
            let (node, why) =
                (&self.nodes[node].0.node, &pod["status"]["conditions"][0]["message"]);
            eprintln!("{} fits on {node}, and still waits: {why}", job.name);
            self.late += 1;
            ensure!(self.late <= MAX_LATE, "the scheduler does not place pods that fit");
        }
        Ok(placed)
    }

    /// With ordinary resources and no scheduler's name, so only admission can make it borrow.
    fn submit(&mut self, Job { name, request, .. }: &Job) -> Result<()> {
        let requests =
            json!({"cpu": format!("{}m", request.cpu), "memory": request.memory.to_string()});
        let pod = json!({
            "metadata": {"name": name, "labels": {names::CLASS: "batch"}},
            "spec": {"containers": [{"name": "work", "image": "work", "resources": {"requests": requests}}]},
        });
        let request = Request::new(PODS).create(&PostParams::default(), pod.to_string().into())?;
        self.call(self.client.request_text(request))
    }

    fn remove(&mut self, pod: &Pod) -> Result<()> {
        let request =
            Request::new(PODS).delete(&pod.name, &DeleteParams::default().grace_period(0))?;
        self.call(self.client.request_text(request))
    }

    fn publish(&mut self, node: usize, amounts: Amounts) -> Result<()> {
        self.runtime.block_on(self.nodes[node].0.publish(Some(amounts)))?;
        Ok(())
    }

    fn report(&mut self, node: usize, report: &Report) -> Result<()> {
        let (api, cluster) = &self.nodes[node];
        let uid = self.wait(BIND_TIMEOUT, || cluster.seen().node.as_ref().map(|it| it.uid.clone()));
        let uid = uid.with_context(|| format!("there is no node {}", api.node))?;
        Ok(self.runtime.block_on(write_report(api, &uid, report))?)
    }

    fn evict(&mut self, node: usize, pod: &Pod, grace: Duration) -> Result<()> {
        Ok(self.runtime.block_on(async { self.nodes[node].0.evict(pod, grace).await })??)
    }
}
