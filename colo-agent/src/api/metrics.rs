//! The agent's Prometheus metrics. The number of series has a fixed bound.

pub(crate) mod http;
mod page;
#[cfg(test)]
mod tests;

use std::{cmp::Reverse, collections::BTreeMap, fmt};

use colo_core::model::{
    ByClass, Feature, Kind, State, Traffic,
    latency::{Latency, Standing},
};
use colo_core::text::plain;
use procfs::{WithCurrentSystemInfo, process::Process};
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, prometheus_text},
    registry::Registry,
};

use self::page::{Labels, Page, by, lone};
use super::{
    tally::{Measure, Tally},
    usage::Snapshot,
};

/// The first so many, by name, have series.
const MAX_INTERFACES: usize = 64;
/// So do this many services: those with an objective, and then the busiest.
const MAX_SERVICES: usize = 64;

#[derive(Debug)]
pub(crate) struct Service {
    pub name: String,
    pub latency: Latency,
    pub standing: Option<Standing>,
}

/// All that one scrape tells.
#[derive(Debug, Default)]
pub(crate) struct Scrape {
    pub usage: Snapshot,
    pub tally: Tally,
    pub features: Vec<Feature>,
    pub is_dry_run: bool,
    pub is_config_rejected: bool,
    pub warnings: usize,
    pub not_undone: usize,
    /// Empty for a caller who may not see them.
    pub services: Vec<Service>,
}

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let page = &mut Page(encoder);
        self.health(page)?;
        process(page)?;
        actions(&self.tally, page)?;
        resources(&self.usage, page)?;
        network(&self.usage, page)?;
        services(&self.services, page)?;
        lending(&self.usage, page)
    }
}

impl Scrape {
    fn into_text(self) -> Result<String, fmt::Error> {
        let (mut registry, mut text) = (Registry::default(), String::new());
        registry.register_collector(Box::new(self));
        prometheus_text::encode(&mut text, &registry).map(|()| text)
    }

    fn health(&self, page: &mut Page) -> fmt::Result {
        let version = by("version", [(env!("CARGO_PKG_VERSION"), 1.0)]);
        page.gauge("colo_build_info", "Always 1.", version)?;
        page.gauge("colo_dry_run", "1 in a dry run.", lone(f64::from(self.is_dry_run)))?;
        let states = self.features.iter().flat_map(|Feature { name, health }| {
            [State::Enforced, State::Degraded, State::Unsupported, State::Off].map(|it| {
                let labels = vec![("feature", name.as_str()), ("state", it.as_str())];
                (labels, f64::from(it == health.state))
            })
        });
        page.gauge("colo_feature_state", "1 for each feature's state.", states)?;
        let rejected = lone(f64::from(self.is_config_rejected));
        page.gauge("colo_config_rejected", "1 while the latest config is refused.", rejected)?;
        page.gauge("colo_warnings", "Warnings in `colo status`.", lone(self.warnings as f64))?;
        let not_undone = lone(self.not_undone as f64);
        page.gauge("colo_undo_failures", "Changes that could not be put back.", not_undone)?;

        let loops = [("engine", self.tally.engine), ("control", self.tally.control)];
        let passes = by("loop", loops.map(|(name, it)| (name, it.count as f64)));
        page.counter("colo_loop_passes", "Passes of each loop.", passes)?;
        let busy = by("loop", loops.map(|(name, it)| (name, it.busy.as_secs_f64())));
        page.counter("colo_loop_busy_seconds", "Time spent in those passes.", busy)
    }
}

fn process(page: &mut Page) -> fmt::Result {
    let stat = Process::myself().and_then(|it| it.stat()).ok();
    let ticks = stat.as_ref().map(|it| (it.utime + it.stime) as f64);
    let used = lone(ticks.map(|it| it / procfs::ticks_per_second() as f64));
    page.counter("process_cpu_seconds", "The agent's CPU time.", used)?;
    let resident = lone(stat.map(|it| it.rss_bytes().get() as f64));
    page.gauge("process_resident_memory_bytes", "The agent's resident memory.", resident)
}

fn actions(tally: &Tally, page: &mut Page) -> fmt::Result {
    let counts = |label, names: &[&'static str], counts: &[u64]| -> Vec<_> {
        by(label, names.iter().zip(counts).map(|(name, it)| (*name, *it as f64))).collect()
    };
    let kinds = [Kind::Action, Kind::Command, Kind::State, Kind::Warning];
    let events = by("kind", kinds.map(|it| (it.as_str(), tally.events[it as usize] as f64)));
    page.counter("colo_events", "Events recorded.", events)?;
    let begun = counts("action", &Measure::NAMES, &tally.begun);
    page.counter("colo_actions", "Actions begun, outside a dry run.", begun)?;
    let mut held = [0; Measure::NAMES.len()];
    tally.held.iter().for_each(|(measure, _)| held[*measure as usize] += 1);
    let held = counts("action", &Measure::NAMES, &held);
    page.gauge("colo_actions_in_force", "Workloads under each action now.", held)?;
    let evictions = counts("cause", &Tally::CAUSES, &tally.evictions);
    page.counter("colo_evictions", "Evictions begun, even if refused.", evictions)
}

fn classes<T>(ByClass { online, batch }: ByClass<T>) -> [(&'static str, T); 2] {
    [("online", online), ("batch", batch)]
}

fn resources(usage: &Snapshot, page: &mut Page) -> fmt::Result {
    let bytes = |it: ByClass<u64>| by("class", classes(it).map(|(class, it)| (class, it as f64)));
    let workloads = by("class", classes(usage.workloads).map(|(class, it)| (class, it as f64)));
    page.gauge("colo_workloads", "Workloads of each class.", workloads)?;
    page.gauge("colo_cpu_capacity_cores", "The node's CPUs.", lone(usage.cpus as f64))?;
    page.counter("colo_cpu_seconds", "CPU time used.", by("class", classes(usage.cpu_seconds)))?;
    let capacity = lone(usage.memory_capacity_bytes as f64);
    page.gauge("colo_memory_capacity_bytes", "The node's memory.", capacity)?;
    page.gauge("colo_memory_bytes", "The working set, up to 15 s old.", bytes(usage.memory_bytes))?;
    let cache = usage.cache_bytes.into_iter().flat_map(bytes);
    page.gauge("colo_cache_bytes", "L3 cache held, if resctrl monitors it.", cache)?;

    let ways = [("read", usage.disk_read_bytes), ("write", usage.disk_written_bytes)];
    let disk = ways.into_iter().flat_map(|(way, it)| {
        classes(it).map(|(class, it)| (vec![("class", class), ("direction", way)], it as f64))
    });
    page.counter("colo_disk_bytes", "Traffic of all disks.", disk)?;
    let stalls = usage.pressure.into_iter().flat_map(classes).flat_map(|(class, it)| {
        [("cpu", it.cpu_seconds), ("memory", it.memory_seconds), ("disk", it.disk_seconds)]
            .map(|(resource, it)| (vec![("class", class), ("resource", resource)], it))
    });
    page.counter("colo_stall_seconds", "The worst-off workload's stalls.", stalls)?;
    let causes = usage.delay.iter();
    let waits =
        causes.flat_map(|it| [("batch", &it.batch), ("online", &it.online), ("quota", &it.quota)]);
    page.histogram("colo_online_wait_seconds", "A histogram of CPU waits.", by("cause", waits))
}

fn network(usage: &Snapshot, page: &mut Page) -> fmt::Result {
    let links: BTreeMap<_, _> = usage.links.iter().map(|it| (it.name.as_str(), it)).collect();
    let (mut capacities, mut flows) = (Vec::new(), Vec::<(Labels, Traffic)>::new());
    for (name, link) in links.into_iter().take(MAX_INTERFACES) {
        let egress = ("egress", link.capacity_bps, link.online, link.batch);
        let ingress =
            link.ingress.iter().map(|it| ("ingress", it.capacity_bps, it.online, it.batch));
        for (direction, capacity, online, batch) in ingress.chain([egress]) {
            let labels = vec![("interface", name), ("direction", direction)];
            capacities.extend(capacity.map(|bits| (labels.clone(), bits as f64 / 8.0)));
            let of_class = |(class, it)| ([&labels[..], &[("class", class)]].concat(), it);
            flows.extend(classes(ByClass { online, batch }).map(of_class));
        }
    }
    page.gauge("colo_network_capacity_bytes_per_second", "What a link can carry.", capacities)?;
    let each = |of: fn(&Traffic) -> u64| {
        flows.iter().map(move |(labels, traffic)| (labels.clone(), of(traffic) as f64))
    };
    page.counter("colo_network_bytes", "Bytes passed while paced.", each(|it| it.bytes))?;
    page.counter("colo_network_packets", "Packets passed.", each(|it| it.packets))?;
    page.counter("colo_network_marks", "Packets marked as congested.", each(|it| it.marks))?;
    page.counter("colo_network_drops", "Packets dropped.", each(|it| it.drops))
}

fn services(all: &[Service], page: &mut Page) -> fmt::Result {
    let mut all: Vec<_> = all.iter().collect();
    all.sort_by_key(|service| (service.standing.is_none(), Reverse(service.latency.requests)));
    // Two series must not have one name.
    let all = all.into_iter().take(MAX_SERVICES).rev();
    let named: BTreeMap<_, _> = all.map(|service| (plain(&service.name), service)).collect();
    let named = named.iter().map(|(name, service)| (&**name, *service));

    let rates = by("workload", named.clone().map(|(name, it)| (name, it.latency.per_second())));
    page.gauge("colo_requests_per_second", "Requests timed, over the last minute.", rates)?;
    let latencies = named.clone().flat_map(|(name, Service { latency, .. })| {
        [("50", latency.p50_ns), ("99", latency.p99_ns)].into_iter().filter_map(move |(at, ns)| {
            Some((vec![("workload", name), ("percentile", at)], ns? as f64 / 1e9))
        })
    });
    page.gauge("colo_request_latency_seconds", "Their latency.", latencies)?;
    let missed = named.filter_map(|(name, service)| match service.standing? {
        Standing::Kept => Some((name, 0.0)),
        Standing::Searching | Standing::NotBatch | Standing::AtFloor => Some((name, 1.0)),
        _ => None,
    });
    page.gauge(
        "colo_objective_missed",
        "1 or 0, once an objective is judged.",
        by("workload", missed),
    )
}

fn lending(usage: &Snapshot, page: &mut Page) -> fmt::Result {
    let (cpu, memory) = usage.outlook.map(|it| (it.cpu, it.memory)).unzip();
    for (name, offer) in [("cpu_cores", cpu), ("memory_bytes", memory)] {
        let lendable = lone(offer.map(|it| it.lendable));
        page.gauge(&format!("colo_lendable_{name}"), "What batch may yet borrow.", lendable)?;
        let bound = lone(offer.map(|it| it.supply.forecast.bound));
        page.gauge(&format!("colo_forecast_{name}"), "The bound on online's next hour.", bound)?;
    }
    Ok(())
}
