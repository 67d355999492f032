use colo_core::{
    model::{Delay, Health},
    policy::{
        eviction::Cause,
        lend::{Lender, Supply},
    },
    profile::forecast::{Forecast, Method},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use super::*;
use crate::api::protocol::{IngressReport, LinkReport};

fn link(name: &str) -> LinkReport {
    LinkReport {
        name: name.into(),
        uplink: name.into(),
        health: Health::ENFORCED,
        attach: None,
        replaced_qdisc: None,
        capacity_bps: Some(8000),
        batch_min_bps: None,
        batch_max_bps: None,
        online: Traffic::default(),
        batch: Traffic { drops: 7, ..Traffic::default() },
        ingress: None,
    }
}

/// Has a sample in every family.
fn full() -> Scrape {
    let forecast = Forecast { bound: 2.0, expected: 1.0, method: Method::Trees };
    let supply = Supply { capacity: 8.0, online: 1.0, batch: 1.0, forecast };
    let usage = Snapshot {
        pressure: Some(<_>::default()),
        delay: Some(Delay::default()),
        links: vec![link("eth0")],
        cache_bytes: Some(<_>::default()),
        outlook: Some(Lender::default().update(<_>::default(), &<_>::default(), supply, supply)),
        ..Snapshot::default()
    };
    let features = vec![Feature { name: "cpu".into(), health: Health::degraded("a", "b") }];
    let latency = Latency { p50_ns: Some(1000), p99_ns: Some(2000), ..Latency::default() };
    let services = vec![Service { name: "web".into(), latency, standing: Some(Standing::Kept) }];
    Scrape { usage, features, services, ..Scrape::default() }
}

#[test]
fn the_manual_is_current() {
    let mut scrape = full();
    scrape.usage.links[0].ingress = Some(IngressReport {
        health: Health::ENFORCED,
        capacity_bps: Some(8000),
        batch_min_bps: None,
        batch_max_bps: None,
        online: Traffic::default(),
        batch: Traffic::default(),
    });
    let table = colo_manual::metrics(&scrape.into_text().unwrap());
    colo_manual::check("metrics.md", &[("agent", table)]);
}

#[test]
fn values_are_in_base_units_under_their_own_labels() {
    let mut scrape = full();
    let waits = &mut scrape.usage.delay.as_mut().unwrap().batch;
    (waits.total_ns, waits.histogram[0], waits.histogram[1], waits.histogram[19]) =
        (1_500_000_000, 1, 2, 4);
    scrape.tally.evict("job", Cause::Memory, "a test");
    let text = scrape.into_text().unwrap();
    for (series, value) in [
        (r#"colo_feature_state{feature="cpu",state="degraded"}"#, 1.0),
        (r#"colo_feature_state{feature="cpu",state="enforced"}"#, 0.0),
        (r#"colo_evictions_total{cause="memory"}"#, 1.0),
        (r#"colo_network_capacity_bytes_per_second{interface="eth0",direction="egress"}"#, 1000.0),
        (r#"colo_network_drops_total{interface="eth0",direction="egress",class="batch"}"#, 7.0),
        (r#"colo_online_wait_seconds_sum{cause="batch"}"#, 1.5),
        (r#"colo_online_wait_seconds_count{cause="batch"}"#, 7.0),
    ] {
        let found = text.lines().find_map(|it| it.strip_prefix(series)?.trim().parse::<f64>().ok());
        assert_eq!(found, Some(value), "{series} in\n{text}");
    }
    let buckets = text.lines().filter(|it| it.contains("_bucket") && it.contains("\"batch\""));
    let buckets = buckets.map(|it| {
        let end = it.split("le=\"").nth(1).unwrap().split('"').next().unwrap();
        (end.parse::<f64>().unwrap(), it.rsplit(' ').next().unwrap())
    });
    let buckets: Vec<_> = buckets.collect();
    assert_eq!([buckets[1], buckets[19]], [(2.048e-6, "3"), (f64::INFINITY, "7")]);
}

#[test]
fn interfaces_are_escaped_told_once_and_bounded() {
    let mut scrape = full();
    scrape.usage.links = ["a\"}\\", "a\"}\\"].map(link).into();
    scrape.usage.links.extend((0..500).map(|it| link(&format!("eth{it}"))));
    let text = scrape.into_text().unwrap();
    let series: Vec<_> = text.lines().filter(|it| it.starts_with("colo_network_capa")).collect();
    assert_eq!(series.len(), MAX_INTERFACES);
    assert!(series[0].contains(r#"{interface="a\"}\\","#) && series[1].contains("eth0"));
}

#[tokio::test]
async fn only_a_scrape_reaches_the_engine_and_a_silent_caller_delays_nobody() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    let (asked, scrapes) = std::sync::mpsc::channel();
    tokio::spawn(http::serve(
        listener,
        move |reply: http::Reply| {
            asked.send(()).unwrap();
            drop(reply.send(full()));
        },
        colo_common::cluster::access::Access::default(),
    ));
    let mut silent = TcpStream::connect(address).await.unwrap();
    let large = format!("GET /metrics HTTP/1.1\r\na: {}\r\n\r\n", "a".repeat(http::MAX_HEAD));
    for (request, status, part) in [
        ("GET /metrics?a=b HTTP/1.1\r\nhost: a\r\n\r\n", "200", "colo_build_info"),
        ("GET / HTTP/1.0\r\n\r\n", "404", "/metrics"),
        ("POST /metrics HTTP/1.1\r\n\r\n", "405", "GET"),
        ("\x16\x03\x01", "400", "Bad Request"),
        (large.as_str(), "431", "Too Large"),
    ] {
        let (mut stream, mut answer) = (TcpStream::connect(address).await.unwrap(), String::new());
        stream.write_all(request.as_bytes()).await.unwrap();
        stream.read_to_string(&mut answer).await.unwrap();
        assert!(answer[9..].starts_with(status) && answer.contains(part), "{answer}");
    }
    let mut answer = String::new();
    silent.read_to_string(&mut answer).await.unwrap();
    assert!(answer.starts_with("HTTP/1.1 408"), "{answer}");
    assert_eq!(scrapes.try_iter().count(), 1);
}
