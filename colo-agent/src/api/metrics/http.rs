//! Serves `GET /metrics`, once a connection. No caller can make the agent wait, or keep it busy.

use std::{net::IpAddr, sync::Arc, time::Duration};

use axum::{
    Extension, Router,
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
    routing::get,
};
use futures_util::FutureExt;
use hyper::{
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
use tokio::{
    io::{self, AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::{Notify, Semaphore, oneshot},
    time::{Instant, sleep, sleep_until, timeout, timeout_at},
};

use super::Scrape;
use colo_common::cluster::access::Access;

pub(super) const MAX_HEAD: usize = 8 << 10;
const MAX_HEADERS: usize = 64;
/// Further callers wait to be accepted.
const MAX_CONNECTIONS: usize = 16;
/// For the request to come, and again for the answer to go.
const IO_TIMEOUT: Duration = Duration::from_secs(2);
/// Less than the 10 s for which Prometheus waits, so that it learns why.
const FOR_ENGINE: Duration = Duration::from_secs(8);
/// How long a connection keeps its place after the answer, which bounds the rate of scrapes.
const PAUSE: Duration = Duration::from_millis(500);

pub(crate) type Reply = oneshot::Sender<Scrape>;

pub(crate) async fn serve(
    listener: TcpListener,
    ask: impl Fn(Reply) + Clone + Send + Sync + 'static,
    access: Access,
) {
    let refuse_method = async || (StatusCode::METHOD_NOT_ALLOWED, "use GET\n");
    let router = Router::new()
        .route(
            "/metrics",
            get(move |Extension(peer), headers| scrape(ask, access, peer, headers))
                .fallback(refuse_method),
        )
        .fallback(async || (StatusCode::NOT_FOUND, "the metrics are at /metrics\n"));
    let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    loop {
        let place = Arc::clone(&places).acquire_owned().await;
        let Ok((stream, peer)) = listener.accept().await else {
            // Out of descriptors, most likely.
            sleep(PAUSE).await;
            continue;
        };
        let router = router.clone().layer(Extension(peer.ip()));
        tokio::spawn(async move {
            converse(stream, router).await;
            drop(place);
        });
    }
}

async fn converse(mut stream: TcpStream, router: Router) {
    let mut http = http1::Builder::new();
    http.keep_alive(false).half_close(true).max_buf_size(MAX_HEAD).max_headers(MAX_HEADERS);
    http.timer(TokioTimer::new()).header_read_timeout(IO_TIMEOUT);
    let (routes, answered) = (TowerToHyperService::new(router), Notify::new());
    let service = service_fn(|request| routes.call(request).inspect(|_| answered.notify_one()));
    let is_late = tokio::select! {
        outcome = http.serve_connection(TokioIo::new(&mut stream), service) => {
            outcome.is_err_and(|error| error.is_timeout())
        }
        () = answered.notified().then(|()| sleep(IO_TIMEOUT)) => false,
    };
    // hyper leaves a late request unanswered.
    if is_late {
        let _ = stream.try_write(b"HTTP/1.1 408 Request Timeout\r\nconnection: close\r\n\r\n");
    }
    let _ = stream.shutdown().await;
    // Closing on unread data would reset the connection, and the caller might never see the answer.
    let (until, mut rest) = (Instant::now() + PAUSE, stream.take(8 * MAX_HEAD as u64));
    let _ = timeout_at(until, io::copy(&mut rest, &mut io::sink())).await;
    sleep_until(until).await;
}

async fn scrape(ask: impl Fn(Reply), access: Access, peer: IpAddr, headers: HeaderMap) -> Response {
    let sees_services = access
        .admits(peer, headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()))
        .await;
    let (reply, answer) = oneshot::channel();
    ask(reply);
    let scrape = timeout(FOR_ENGINE, answer).await.ok().and_then(Result::ok);
    let page = scrape.and_then(|mut scrape| {
        scrape.services.retain(|_| sees_services);
        scrape.into_text().ok()
    });
    page.map(|page| ([(header::CONTENT_TYPE, CONTENT_TYPE)], page))
        .ok_or((StatusCode::SERVICE_UNAVAILABLE, "the agent is stuck, or stopping: see its log\n"))
        .into_response()
}
