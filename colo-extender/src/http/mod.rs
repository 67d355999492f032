//! An HTTP/1.1 server that no caller can make wait or hoard.

mod body;
#[cfg(test)]
mod fuzz;
mod head;

use std::{pin::pin, sync::Arc, time::Duration};

use axum::{Extension, Router};
use hyper::{
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    io::{self, AsyncRead, AsyncWrite, AsyncWriteExt},
    net::TcpListener,
    sync::{Semaphore, watch},
    time::{sleep, timeout},
};
use tracing::warn;

pub use self::body::{Payload, Refusal};
use self::{body::Budget, head::Timed};
use crate::tls::CertManager;

/// For each of a TLS handshake, a request's head, and its body.
const READ_TIMEOUT: Duration = Duration::from_secs(2);
/// Longer than Go's 90 s, so that the caller closes first and never writes to a closed connection.
const IDLE: Duration = Duration::from_secs(120);
/// How long the rest of a refused request is read and dropped. Closing on unread data would reset
/// the connection, and the caller might never see the answer.
const LINGER: Duration = Duration::from_secs(1);
const MAX_HEAD: usize = 32 << 10;
/// Further callers wait to be accepted. The scheduler opens one for each parked bind.
const MAX_PLAIN_CONNECTIONS: usize = 8192;
const MAX_TLS_CONNECTIONS: usize = 400;
const MAX_METRICS_CONNECTIONS: usize = 64;

const TOO_SLOW: &[u8] =
    b"HTTP/1.1 408 Request Timeout\r\nconnection: close\r\ncontent-length: 0\r\n\r\n";

/// Who calls at a listener.
pub enum ListenerKind {
    Plain,
    Tls(Arc<CertManager>),
    Metrics,
}

/// Accepts until `stopping` changes. Each connection holds a copy of it until it has finished.
pub async fn serve(
    listener: TcpListener,
    kind: ListenerKind,
    routes: Router,
    mut stopping: watch::Receiver<()>,
) {
    let routes = routes.layer(Extension(Budget::default()));
    let (tls, most) = match kind {
        ListenerKind::Plain => (None, MAX_PLAIN_CONNECTIONS),
        ListenerKind::Tls(certs) => (Some(certs), MAX_TLS_CONNECTIONS),
        ListenerKind::Metrics => (None, MAX_METRICS_CONNECTIONS),
    };
    let places = Arc::new(Semaphore::new(most));
    loop {
        let next = async { (places.clone().acquire_owned().await, listener.accept().await) };
        let (place, stream, peer) = tokio::select! {
            _ = stopping.changed() => return,
            next = next => match next {
                (place, Ok((stream, peer))) => (place, stream, peer),
                (_, Err(error)) => {
                    warn!("cannot accept a connection: {error}");
                    sleep(Duration::from_millis(100)).await;
                    continue;
                }
            },
        };
        let _ = stream.set_nodelay(true);
        let acceptor = tls.as_ref().map(|certs| certs.acceptor());
        let (routes, stopping) = (routes.clone().layer(Extension(peer.ip())), stopping.clone());
        tokio::spawn(async move {
            match acceptor {
                None => converse(stream, routes, stopping).await,
                Some(Some(acceptor)) => {
                    if let Ok(Ok(stream)) = timeout(READ_TIMEOUT, acceptor.accept(stream)).await {
                        converse(stream, routes, stopping).await;
                    }
                }
                // There is no certificate yet.
                Some(None) => {}
            }
            drop(place);
        });
    }
}

async fn converse<S>(stream: S, routes: Router, mut stopping: watch::Receiver<()>)
where
    S: AsyncRead + AsyncWrite + Unpin + Send,
{
    let mut stream = Timed::new(stream);
    let (routes, handling) = (TowerToHyperService::new(routes), stream.handling());
    let service = service_fn(move |request| handling.clone().during(routes.call(request)));
    {
        let mut builder = http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(IDLE).max_buf_size(MAX_HEAD);
        let mut connection = pin!(builder.serve_connection(TokioIo::new(&mut stream), service));
        // An error here is the caller's, and hyper has answered it where it could.
        tokio::select! {
            _ = connection.as_mut() => {}
            _ = stopping.changed() => {
                connection.as_mut().graceful_shutdown();
                let _ = connection.await;
                return;
            }
        }
    }
    let (mut stream, too_slow) = stream.finish();
    let farewell = async {
        if too_slow {
            stream.write_all(TOO_SLOW).await?;
        }
        let _ = stream.shutdown().await;
        io::copy(&mut stream, &mut io::sink()).await
    };
    let _ = timeout(LINGER, farewell).await;
}
