//! Keeps the metrics' listener where the config wants it, and answers its scrapes.

use std::{
    io,
    net::{SocketAddr, TcpListener},
    path::PathBuf,
    sync::mpsc::Sender,
};

use colo_common::cluster::access::{Access, read_token};
use colo_core::model::{Feature, Health};
use kube::Client;
use tokio::{runtime::Handle, task::JoinHandle};

use super::{engine::Engine, wake::Wake};
use crate::api::metrics::{
    Scrape,
    http::{self, Reply},
};

/// Where to listen, and the file of the token.
type Endpoint = (SocketAddr, Option<PathBuf>);

pub(super) struct Exporter {
    runtime: Handle,
    engine: Sender<Wake>,
    /// With the address and the token's file.
    serving: Option<(Endpoint, JoinHandle<()>)>,
    /// Why it should listen, and does not.
    trouble: Option<String>,
}

impl Exporter {
    const FIX: &str = "free that port, or change `listen` under [metrics] or --metrics-listen (the \
         chart's metrics.agentPort); it is tried every second";

    pub(super) fn new(runtime: Handle, engine: Sender<Wake>) -> Self {
        Self { runtime, engine, serving: None, trouble: None }
    }

    /// Metrics isolate nothing, so they are among the features only while they fail.
    pub(super) fn feature(&self) -> Option<Feature> {
        let health = Health::degraded(self.trouble.clone()?, Self::FIX);
        Some(Feature { name: "metrics".into(), health })
    }

    pub(super) fn warning(&self) -> Option<String> {
        let token_file = self.serving.as_ref().and_then(|((_, file), _)| file.as_ref());
        let unread = token_file.and_then(|file| {
            let error = read_token(file).err()?;
            Some(format!("cannot read `token_file` under [metrics], {}: {error}", file.display()))
        });
        self.trouble.as_ref().map(|why| format!("no metrics are served: {why}")).or(unread)
    }

    fn follow(&mut self, wanted: Option<(SocketAddr, Option<PathBuf>)>, cluster: Option<Client>) {
        if let Some((_, task)) =
            self.serving.take_if(|(served, _)| Some(&*served) != wanted.as_ref())
        {
            task.abort();
            // The next address may have the same port.
            let _ = self.runtime.block_on(task);
        }
        self.trouble = None;
        if let Some((address, token_file)) = wanted.filter(|_| self.serving.is_none()) {
            match self.listen(address, Access::new(token_file.clone(), cluster)) {
                Ok(task) => self.serving = Some(((address, token_file), task)),
                Err(error) => self.trouble = Some(format!("cannot listen on {address}: {error}")),
            }
        }
    }

    fn listen(&self, address: SocketAddr, access: Access) -> io::Result<JoinHandle<()>> {
        let listener = TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        let (_entered, engine) = (self.runtime.enter(), self.engine.clone());
        let ask = move |reply| drop(engine.send(Wake::Scrape(reply)));
        Ok(tokio::spawn(http::serve(listener.try_into()?, ask, access)))
    }
}

impl Engine {
    pub(super) fn reconcile_metrics(&mut self) {
        let address = self.options.metrics_listen.unwrap_or(self.config.metrics.listen);
        let wanted =
            self.config.metrics.enabled.then(|| (address, self.config.metrics.token_file.clone()));
        self.exporter
            .follow(wanted, self.kubernetes.as_ref().map(|kubernetes| kubernetes.api().client));
    }

    pub(super) fn answer_scrape(&mut self, reply: Reply) {
        if reply.is_closed() {
            return;
        }
        drop(reply.send(Scrape {
            usage: self.usage(),
            tally: self.log.count(|tally| tally.clone()),
            features: self.features(),
            is_dry_run: self.options.dry_run,
            is_config_rejected: self.bad_config.is_some(),
            warnings: self.warnings().len(),
            services: self.services(),
            not_undone: self.not_undone().count(),
        }));
    }
}
