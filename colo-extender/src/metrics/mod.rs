//! The extender's Prometheus metrics. Every label but `pod_namespace` has a fixed set of values.

mod lending;

use std::{net::IpAddr, sync::LazyLock, time::Instant};

use axum::{
    Extension, Router,
    extract::{Request, State},
    http::{
        HeaderMap,
        header::{AUTHORIZATION, CONTENT_TYPE},
    },
    middleware::Next,
    response::Response,
    routing::get,
};
use colo_common::cluster::access::Access;
use prometheus_client::{
    encoding::prometheus_text,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::{ConstGauge, Gauge},
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use crate::{
    cache::{Cache, Cluster, KINDS, NodeRecord},
    schedule::objection,
};

const VERBS: [&str; 5] = ["filter", "prioritize", "preempt", "bind", "admit"];

type By<M> = Family<[(&'static str, &'static str); 1], M>;

/// What is counted as it happens. The rest is read from the cache at each scrape.
struct Counts {
    durations: By<Histogram>,
    refusals: By<Counter>,
    admissions: By<Counter>,
    binds: By<Counter>,
    watch_errors: By<Counter>,
    write_errors: Counter,
    overbookings: Counter,
}

static COUNTS: LazyLock<Counts> = LazyLock::new(|| {
    // A series that began at 1 would hide its first event from `increase`.
    let zeroes = |label, values: &[&'static str]| {
        let family = By::<Counter>::default();
        values.iter().for_each(|value| drop(family.get_or_create(&[(label, *value)])));
        family
    };
    // From 250 microseconds to the minute for which a member's bind may be parked.
    let durations: By<Histogram> =
        Family::new_with_constructor(|| Histogram::new(exponential_buckets(250e-6, 4.0, 10)));
    VERBS.into_iter().for_each(|verb| drop(durations.get_or_create(&[("verb", verb)])));
    Counts {
        durations,
        refusals: zeroes("verb", &VERBS),
        admissions: zeroes("result", &["changed", "unchanged", "denied"]),
        binds: zeroes("result", &["bound", "failed"]),
        watch_errors: zeroes("kind", &KINDS),
        write_errors: Counter::default(),
        overbookings: Counter::default(),
    }
});

/// Middleware that times each call of a verb.
pub async fn observe(request: Request, next: Next) -> Response {
    let path = request.uri().path().strip_prefix('/');
    let (verb, began) = (VERBS.into_iter().find(|it| Some(*it) == path), Instant::now());
    let response = next.run(request).await;
    if let Some(verb) = verb {
        COUNTS.durations.get_or_create(&[("verb", verb)]).observe(began.elapsed().as_secs_f64());
        if !response.status().is_success() {
            COUNTS.refusals.get_or_create(&[("verb", verb)]).inc();
        }
    }
    response
}

/// `is_changed` is `None` for a pod that was denied.
pub fn count_admission(is_changed: Option<bool>) {
    let result = is_changed.map_or("denied", |it| if it { "changed" } else { "unchanged" });
    COUNTS.admissions.get_or_create(&[("result", result)]).inc();
}

pub fn count_bind(is_bound: bool) {
    COUNTS.binds.get_or_create(&[("result", if is_bound { "bound" } else { "failed" })]).inc();
}

pub fn count_watch_error(kind: &str) {
    if let Some(kind) = KINDS.into_iter().find(|it| *it == kind) {
        COUNTS.watch_errors.get_or_create(&[("kind", kind)]).inc();
    }
}

pub fn count_write_error() {
    COUNTS.write_errors.inc();
}

pub fn count_overbooking() {
    COUNTS.overbookings.inc();
}

pub fn routes(cache: Cache, access: Access) -> Router {
    let scrape = |State(cache): State<Cache>,
                  Extension(peer): Extension<IpAddr>,
                  headers: HeaderMap| async move {
        let may_see_names = access
            .admits(peer, headers.get(AUTHORIZATION).and_then(|header| header.to_str().ok()))
            .await;
        let registry = gather(&cache.lock(), may_see_names, Instant::now());
        ([(CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], text(&registry))
    };
    Router::new().route("/metrics", get(scrape)).with_state(cache)
}

fn text(registry: &Registry) -> String {
    let mut text = String::new();
    // A string takes any write.
    let _ = prometheus_text::encode(&mut text, registry);
    text
}

fn gather(cluster: &Cluster, may_see_names: bool, now: Instant) -> Registry {
    let mut all = Registry::with_prefix("colo_extender");
    all.register("build_info", "Always 1", gauges("version", [(env!("CARGO_PKG_VERSION"), 1)]));
    let listed = KINDS.into_iter().zip(cluster.listed().map(usize::from));
    all.register("listed", "1 once a kind has been read in full", gauges("kind", listed));
    let leads = ConstGauge::new(i64::from(cluster.groups.leads()));
    all.register("leader", "1 if this replica acts on pod groups", leads);
    all.register("nodes", "Nodes, by their reports", gauges("state", nodes(cluster, now)));
    let groups = gauges("state", cluster.groups.census());
    all.register("pod_groups", "Pod groups, counted on the leader", groups);

    lending::register(&mut all, cluster, may_see_names, now);
    let Counts { durations, refusals, admissions, binds, watch_errors, write_errors, overbookings } =
        &*COUNTS;
    all.register("request_duration_seconds", "A histogram of calls", durations.clone());
    all.register("request_errors", "HTTP errors", refusals.clone());
    all.register("admissions", "Pods reviewed", admissions.clone());
    all.register("binds", "Binds answered", binds.clone());
    all.register("watch_errors", "Failures to list or watch", watch_errors.clone());
    all.register("write_errors", "Failed writes for pod groups", write_errors.clone());
    let help = "Pods evicted since another scheduler booked the same room";
    all.register("overbookings", help, overbookings.clone());
    all
}

fn gauges(label: &'static str, all: impl IntoIterator<Item = (&'static str, usize)>) -> By<Gauge> {
    let family = By::<Gauge>::default();
    for (value, count) in all {
        family.get_or_create(&[(label, value)]).set(count.try_into().unwrap_or(i64::MAX));
    }
    family
}

fn nodes(cluster: &Cluster, now: Instant) -> [(&'static str, usize); 4] {
    let mut counts = [("not_lending", 0), ("silent", 0), ("closed", 0), ("open", 0)];
    for node @ NodeRecord { object, report, .. } in cluster.nodes.values() {
        let Some(object) = object else { continue };
        let is_heard =
            report.as_ref().is_some_and(|it| it.health.is_some() && now < it.fresh_until);
        let state = match objection(Some(node), now) {
            _ if object.mode.objection().is_some() => 0,
            _ if !is_heard => 1,
            Some(_) => 2,
            None => 3,
        };
        counts[state].1 += 1;
    }
    counts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stranger_sees_totals_and_no_namespace() {
        let cluster = crate::cache::testing::with_a_borrower();
        let [open, full] = [false, true].map(|may| text(&gather(&cluster, may, Instant::now())));
        assert!(open.contains("colo_extender_batch_cpu_cores{state=\"booked\"} 1.5"), "{open}");
        assert!(full.contains("namespace=\"team\"") && !open.contains("team"));
    }

    #[test]
    fn the_manual_is_current() {
        let text = text(&gather(&crate::cache::testing::with_a_borrower(), true, Instant::now()));
        colo_manual::check("metrics.md", &[("extender", colo_manual::metrics(&text))]);
    }
}
