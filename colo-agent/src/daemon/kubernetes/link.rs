//! The thread that talks to the API server and the container runtime, so that nothing else waits.

use std::{
    collections::BTreeSet,
    future::pending,
    path::Path,
    sync::{Arc, Mutex, PoisonError, mpsc::Sender},
    time::Duration,
};

use anyhow::{Context, Result};
use colo_common::cluster;
use kube::{Client, api::ObjectMeta, config::Kubeconfig};
use tokio::{
    sync::{oneshot, watch},
    task::AbortHandle,
    time::{Instant, sleep},
};

use crate::{
    config::{self, Peer},
    daemon::{Options, wake::Wake},
    enforce::ApiServer,
    report::node::{self, Wanted},
    workload::{
        Pod,
        cluster::Cluster,
        nri::{self, Sandbox},
    },
};

/// How long a batch pod that the runtime announces waits for the watch, which knows its limits.
const WATCH_LAG: Duration = Duration::from_millis(500);
const CONNECT: Duration = Duration::from_secs(5);

/// Why something does not work, if it does not.
#[derive(Clone, Default)]
pub(super) struct Trouble(Arc<Mutex<Option<String>>>);

impl Trouble {
    fn set(&self, why: Option<String>) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = why;
    }

    pub(super) fn get(&self) -> Option<String> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}

pub(super) struct Link {
    pub api: ApiServer,
    pub cluster: Cluster,
    pub wishes: watch::Sender<Wanted>,
    pub writes: Trouble,
    pub nri: Trouble,
    plugin: Option<(config::Kubernetes, AbortHandle)>,
    engine: Sender<Wake>,
}

impl Link {
    pub(super) fn start(options: &Options, node: &str, engine: Sender<Wake>) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let client = runtime.block_on(connect(options.kubeconfig.as_deref()))?;
        let api = ApiServer::new(client, runtime.handle().clone(), node);
        let (cluster, writes) = (Cluster::default(), Trouble::default());

        let waker = engine.clone();
        let wake = move || drop(waker.send(Wake::Cgroups));
        let config_map = options.config_map.clone();
        runtime.spawn(cluster.clone().watch(api.client.clone(), node.into(), config_map, wake));
        let ((wishes, inbox), trouble) = (watch::channel(Wanted::default()), writes.clone());
        let on_outcome = move |why| trouble.set(why);
        runtime.spawn(node::keep_published(api.clone(), cluster.clone(), inbox, on_outcome));
        let thread = std::thread::Builder::new().name("cluster".into());
        thread.spawn(move || runtime.block_on(pending::<()>()))?;
        Ok(Self { api, cluster, wishes, writes, nri: Trouble::default(), plugin: None, engine })
    }

    /// Has the runtime hold new batch pods back until the engine has seen to them.
    pub(super) fn plug_in(&mut self, config: Option<&config::Kubernetes>) {
        let is_same = |old: &config::Kubernetes| {
            config.is_some_and(|it| it.nri_socket == old.nri_socket && it.peers == old.peers)
        };
        if let Some((_, task)) = self.plugin.take_if(|(old, _)| !is_same(old)) {
            task.abort();
        }
        let Some(config) = config.filter(|_| self.plugin.is_none()) else { return };
        let peers = config.peers.clone();
        let (cluster, engine, trouble) =
            (self.cluster.clone(), self.engine.clone(), self.nri.clone());
        trouble.set(Some("connecting".into()));
        let task = self.api.runtime.spawn(nri::serve(
            config.nri_socket.clone(),
            move |sandbox| prepare(sandbox, peers.clone(), cluster.clone(), engine.clone()),
            move |status| trouble.set(status.err()),
        ));
        self.plugin = Some((config.clone(), task.abort_handle()));
    }
}

pub(super) async fn connect(kubeconfig: Option<&Path>) -> Result<Client> {
    let mut config = match kubeconfig {
        Some(path) => {
            let unusable = || format!("cannot use the kubeconfig {}", path.display());
            let file = Kubeconfig::read_from(path).with_context(unusable)?;
            kube::Config::from_custom_kubeconfig(file, &<_>::default())
                .await
                .with_context(unusable)?
        }
        None => kube::Config::incluster()
            .context("--node needs the credentials of a pod; outside one, give --kubeconfig too")?,
    };
    // A disruption budget answers 429, which the client would retry for long.
    config.default_retry = false;
    config.connect_timeout = Some(CONNECT);
    config.read_timeout = Some(crate::workload::cluster::SILENCE);
    Client::try_from(config).context("cannot make a client for the API server")
}

/// Ends when the pod may start. One that has nothing to do with Colo never waits.
async fn prepare(sandbox: Sandbox, peers: BTreeSet<Peer>, cluster: Cluster, engine: Sender<Wake>) {
    let Sandbox { uid, namespace, name, labels, annotations } = sandbox;
    let is_static = annotations.get("kubernetes.io/config.source").is_some_and(|it| it != "api");
    let metadata = ObjectMeta {
        uid: Some(uid.clone()),
        namespace: Some(namespace),
        name: Some(name),
        labels: Some(labels),
        annotations: Some(annotations),
        ..<_>::default()
    };
    let announced = Pod::of(&cluster::Pod { metadata, ..<_>::default() });
    let watched = || cluster.seen().pods.as_ref()?.get(&uid).cloned();
    let deadline = Instant::now() + WATCH_LAG;
    while announced.is_batch && !is_static && watched().is_none() && Instant::now() < deadline {
        sleep(WATCH_LAG / 50).await;
    }
    let pod = watched().unwrap_or(announced);
    if !is_static && (pod.is_batch || !pod.peers.is_disjoint(&peers)) {
        let (done, is_done) = oneshot::channel();
        drop(engine.send(Wake::Pod(Box::new(pod), done)));
        let _ = is_done.await;
    }
}
