//! The series of what is lent, booked and used, in all and by namespace.

use std::{cmp::Reverse, collections::BTreeMap, sync::atomic::AtomicU64, time::Instant};

use colo_common::cluster::Amounts;
use prometheus_client::{
    metrics::{
        family::Family,
        gauge::{ConstGauge, Gauge},
    },
    registry::Registry,
};

use crate::{cache::Cluster, gang::quota::UNLIMITED};

/// Those that have booked the most CPU have series. Their label is not `namespace`, which
/// Prometheus usually sets to that of the pod that it scrapes.
const MAX_NAMESPACES: usize = 500;

#[derive(Default)]
struct Gauges(Family<Vec<(&'static str, String)>, Gauge<f64, AtomicU64>>);

/// In cores and in bytes.
#[derive(Default)]
struct Both([Gauges; 2]);

impl Both {
    fn set(&self, namespace: Option<&str>, state: &str, amounts: Amounts) {
        let labels = Vec::from_iter(
            namespace
                .map(|name| ("pod_namespace", name.into()))
                .into_iter()
                .chain([("state", state.into())]),
        );
        for (Gauges(family), (amount, unit)) in
            self.0.iter().zip([(amounts.cpu, 1000.0), (amounts.memory, 1.0)])
        {
            if amount != UNLIMITED {
                family.get_or_create(&labels).set(amount as f64 / unit);
            }
        }
    }

    fn register(self, registry: &mut Registry, prefix: &str, help: &str) {
        for (Gauges(family), (name, what)) in
            self.0.into_iter().zip([("cpu_cores", "CPU"), ("memory_bytes", "memory")])
        {
            registry.register(format!("{prefix}_{name}"), format!("Batch {what} {help}"), family);
        }
    }
}

pub fn register(registry: &mut Registry, cluster: &Cluster, may_see_names: bool, now: Instant) {
    let (lendable, mut borrowers) = cluster.groups.borrowing();
    let reports = cluster.nodes.values().filter_map(|node| {
        node.report.as_ref().filter(|report| now < report.fresh_until)?.health.as_ref()
    });
    let all = Both::default();
    all.set(None, "lendable", lendable);
    all.set(None, "booked", borrowers.iter().map(|borrower| borrower.booked).sum());
    all.set(None, "used", reports.clone().map(|health| health.used).sum());
    all.register(registry, "batch", "in the cluster");
    let waiting: usize = borrowers.iter().map(|borrower| borrower.waiting).sum();
    registry.register(
        "waiting_pods",
        "Batch pods that wait for a node",
        ConstGauge::new(waiting as f64),
    );
    if !may_see_names {
        return;
    }

    let mut used = BTreeMap::<&str, Amounts>::new();
    for part in reports.flat_map(|health| &health.namespaces) {
        let sum = used.entry(&part.name).or_default();
        *sum = *sum + Amounts { cpu: part.cpu, memory: part.memory };
    }
    borrowers.sort_by_key(|borrower| Reverse(borrower.booked.cpu));
    let (each, Gauges(waiting)) = (Both::default(), Gauges::default());
    for borrower in borrowers.iter().take(MAX_NAMESPACES) {
        let name = borrower.namespace;
        each.set(Some(name), "booked", borrower.booked);
        each.set(Some(name), "used", used.get(name).copied().unwrap_or_default());
        borrower.quota.into_iter().for_each(|hard| each.set(Some(name), "quota", hard));
        waiting.get_or_create(&vec![("pod_namespace", name.into())]).set(borrower.waiting as f64);
    }
    each.register(registry, "namespace", "of a namespace");
    registry.register(
        "namespace_waiting_pods",
        "A namespace's batch pods that wait for a node",
        waiting,
    );
}
