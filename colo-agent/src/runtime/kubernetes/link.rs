//! The thread that talks to the API server and the container runtime, so that nothing else waits.

use std::{
    future::pending,
    path::Path,
    sync::{Arc, Mutex, PoisonError, mpsc::Sender},
    time::Duration,
};

use anyhow::{Context, Result};
use colo_core::config;
use kube::{Client, config::Kubeconfig};
use tokio::{sync::watch, task::AbortHandle};

use super::starting::{Prepared, Starts};
use crate::{
    actuator::ApiServer,
    discovery::{cluster::Cluster, nri},
    runtime::{
        Options,
        kubernetes::report::{self, Wanted},
        wake::Wake,
    },
};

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
    pub prepared: watch::Sender<Prepared>,
    plugin: Option<(config::Kubernetes, AbortHandle)>,
    engine: Sender<Wake>,
}

impl Link {
    pub(super) fn start(options: &Options, node: &str, engine: Sender<Wake>) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (client, pod_reader) = runtime.block_on(async {
            let mut config = configure(options.kubeconfig.as_deref()).await?;
            let client = connect(config.clone())?;
            if !options.read_pods_as_node {
                return anyhow::Ok((client.clone(), client));
            }
            config.auth_info.impersonate = Some(format!("system:node:{node}"));
            Ok((client, connect(config)?))
        })?;
        let api = ApiServer::new(client, runtime.handle().clone(), node);
        let (cluster, writes) = (Cluster::default(), Trouble::default());

        let waker = engine.clone();
        let wake = move || drop(waker.send(Wake::Cgroups));
        let config_map = options.config_map.clone();
        let clients = [api.client.clone(), pod_reader];
        runtime.spawn(cluster.clone().watch(clients, node.into(), config_map, wake));
        let ((wishes, inbox), trouble) = (watch::channel(Wanted::default()), writes.clone());
        let on_outcome = move |why| trouble.set(why);
        runtime.spawn(report::keep_published(api.clone(), cluster.clone(), inbox, on_outcome));
        let thread = std::thread::Builder::new().name("cluster".into());
        thread.spawn(move || runtime.block_on(pending::<()>()))?;
        let (nri, prepared) = <_>::default();
        Ok(Self { api, cluster, wishes, writes, nri, prepared, plugin: None, engine })
    }

    /// Has the runtime ask about each container that it creates, or with `None` stop asking.
    pub(super) fn plug_in(&mut self, config: Option<&config::Kubernetes>) {
        let is_same = |old: &config::Kubernetes| {
            config.is_some_and(|it| it.nri_socket == old.nri_socket && it.peers == old.peers)
        };
        if let Some((_, task)) = self.plugin.take_if(|(old, _)| !is_same(old)) {
            task.abort();
        }
        let Some(config) = config.filter(|_| self.plugin.is_none()) else { return };
        let starts = Starts {
            peers: config.peers.clone(),
            cluster: self.cluster.clone(),
            prepared: self.prepared.subscribe(),
            engine: self.engine.clone(),
        };
        let trouble = self.nri.clone();
        trouble.set(Some("connecting".into()));
        let on_status = move |status: Result<(), String>| trouble.set(status.err());
        let task = self.api.runtime.spawn(nri::serve(config.nri_socket.clone(), starts, on_status));
        self.plugin = Some((config.clone(), task.abort_handle()));
    }
}

pub async fn configure(kubeconfig: Option<&Path>) -> Result<kube::Config> {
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
    config.read_timeout = Some(crate::discovery::cluster::SILENCE);
    Ok(config)
}

pub fn connect(config: kube::Config) -> Result<Client> {
    Client::try_from(config).context("cannot make a client for the API server")
}
