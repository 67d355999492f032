//! `colo-extender serve`: wires the watches, the listeners and the certificate together.

use std::{
    future::pending,
    net::SocketAddr,
    path::PathBuf,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use axum::{
    Router,
    extract::State,
    http::StatusCode,
    middleware::from_fn,
    routing::{get, post},
};
use colo_common::cluster::access::Access;
use kube::Client;
use nix::{
    sys::resource::{Resource, getrlimit, setrlimit},
    unistd::gethostname,
};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    sync::watch,
    time::timeout,
};
use tracing::{info, warn};

use crate::{
    admit,
    cache::{self, Cache},
    gang::{
        act::{self, Calls},
        lead::{self, LeaseName},
    },
    http::{self, ListenerKind, Payload, Refusal},
    metrics, schedule,
    tls::{self, CertManager},
    wake,
};

/// How long requests in flight get to finish after a signal.
const GRACE: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Options {
    /// [default: $KUBECONFIG, ~/.kube/config, or the pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Where to answer in plain HTTP. Callers are not authenticated, so keep it on loopback
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8888")]
    listen: SocketAddr,
    /// Where to serve /metrics and nothing else, in plain HTTP
    #[arg(long, value_name = "ADDR")]
    metrics_listen: Option<SocketAddr>,
    /// The scheduler's Lease. With several replicas, only the leader's may act on pod groups
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = lead::parse)]
    lease: Option<LeaseName>,
    /// Evict for a namespace whose pods have waited this long below its fair share, such as 2m
    #[arg(long, value_name = "TIME", value_parser = parse_wait)]
    reclaim_after: Option<Duration>,
    #[command(flatten)]
    webhook: Option<tls::Options>,
}

fn parse_wait(text: &str) -> Result<Duration, &'static str> {
    let wait =
        text.parse::<jiff::SignedDuration>().ok().and_then(|wait| Duration::try_from(wait).ok());
    wait.filter(|wait| (1..=86_400).contains(&wait.as_secs()))
        .ok_or("write a time from 1s to 24h, such as 2m")
}

pub async fn run(options: Options) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let config = crate::find_cluster(options.kubeconfig.as_deref(), None).await?;
    let calls = Calls::new(config).context("cannot make a client of the API server")?;
    let client = calls.client.clone();
    let host = gethostname()?.to_string_lossy().into_owned();
    // Each parked bind holds a connection.
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let _ = setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files);
    let cache = Cache::default();
    cache.lock().groups.stand_by(options.lease.is_some(), Instant::now());
    cache.lock().groups.reclaim_after = options.reclaim_after;
    let certs = options.webhook.map(|options| Arc::new(CertManager::new(client.clone(), options)));
    let (stop, stopping) = watch::channel(());

    let both = common_routes(cache.clone(), client.clone(), certs.clone());
    if let Some(certs) = &certs {
        let listener = bind(certs.address(), "--webhook-listen").await?;
        let (kind, routes) =
            (ListenerKind::Tls(certs.clone()), both.clone().layer(from_fn(metrics::observe)));
        tokio::spawn(http::serve(listener, kind, routes, stopping.clone()));
    }
    let scrapes = metrics::routes(cache.clone(), Access::new(None, Some(client.clone())));
    if let Some(address) = options.metrics_listen {
        match bind(address, "--metrics-listen").await {
            Ok(it) => drop(tokio::spawn(http::serve(
                it,
                ListenerKind::Metrics,
                scrapes.clone(),
                stopping.clone(),
            ))),
            // Pods must be placed all the same.
            Err(error) => warn!("no metrics are served: {error:#}"),
        }
    }
    let all = both.merge(schedule::routes(cache.clone(), calls.clone()));
    let all = all.layer(from_fn(metrics::observe)).merge(scrapes);
    tokio::spawn(http::serve(
        bind(options.listen, "--listen").await?,
        ListenerKind::Plain,
        all,
        stopping,
    ));

    let certify = async {
        match &certs {
            Some(certs) => certs.run().await,
            None => pending().await,
        }
    };
    let lead = async {
        match &options.lease {
            Some(lease) => lead::follow(&client, lease, &host, &cache).await,
            None => pending().await,
        }
    };
    // These run on the main thread, so that decoding a long list holds up no request.
    tokio::select! {
        () = cache::follow(&client, &cache) => {}
        () = wake::run(&client, &cache) => {}
        () = act::run(&calls, &cache) => {}
        () = lead => {}
        () = certify => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    info!("stopping");
    cache.lock().groups.stand_by(true, Instant::now());
    stop.send_replace(());
    let _ = timeout(GRACE, stop.closed()).await;
    Ok(())
}

async fn bind(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    let failed = || format!("cannot listen on {address}; free it, or change {flag}");
    let listener = TcpListener::bind(address).await.with_context(failed)?;
    info!("listening on {} ({flag})", listener.local_addr()?);
    Ok(listener)
}

/// What may be offered beyond the pod: none of it changes the extender's state.
fn common_routes(cache: Cache, client: Client, certs: Option<Arc<CertManager>>) -> Router {
    let admit = async |State((cache, client)): State<(Cache, Client)>, body: Payload| {
        Ok::<_, Refusal>(axum::Json(admit::answer(body.parse()?, &cache, &client).await))
    };
    let admit = post(admit).with_state((cache.clone(), client));
    let ready = move || async move {
        if let Some(kind) = cache.lock().unlisted() {
            (StatusCode::SERVICE_UNAVAILABLE, format!("still listing {kind}\n"))
        } else if certs.is_some_and(|certs| certs.acceptor().is_none()) {
            (StatusCode::SERVICE_UNAVAILABLE, "the webhook has no certificate yet\n".into())
        } else {
            (StatusCode::OK, "ok\n".into())
        }
    };
    Router::new()
        .route("/admit", admit)
        .route("/readyz", get(ready))
        .route("/livez", get(|| async { "ok\n" }))
}
