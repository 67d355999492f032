//! Rates, from the totals in the last few samples of one agent.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    time::Instant,
};

use colo_common::units::Class;
use colo_core::model::{ByClass, Delay, State, Traffic, Waits, latency::Latency};
use jiff::Timestamp;
use serde::Serialize;

use crate::{
    api::{
        events::Entry,
        protocol::{LinkReport, Status},
        usage::{Snapshot, Stalls},
    },
    cli::{delays, latencies},
};

/// Rates span this many samples, which keeps rows from trading places every second.
const WINDOW: usize = 4;
const MAX_HISTORY: usize = 120;

pub(super) struct Sample {
    pub at: Instant,
    pub time: Timestamp,
    pub usage: Snapshot,
    pub status: Status,
    /// Or why there are none.
    pub events: Result<Vec<Entry>, String>,
}

/// What `--json` prints, so the field names are a promise to users.
#[derive(Serialize)]
pub(super) struct Report<'a> {
    time: Timestamp,
    seconds: f64,
    pub resources: Vec<Resource>,
    /// `None` while run-queue delay is not measured.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waits: Option<Vec<Wait<'a>>>,
    /// By the cgroup of each workload that has had requests.
    latency: BTreeMap<&'a str, Latency>,
    events: &'a [Entry],
}

#[derive(Serialize)]
pub(super) struct Resource {
    pub name: String,
    pub unit: Unit,
    #[serde(flatten)]
    pub used: ByClass<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capacity: Option<f64>,
    /// The share of the time for which each class's worst-off workload waited for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stall: Option<ByClass<f64>>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Unit {
    Cores,
    Bytes,
    BytesPerSecond,
    BitsPerSecond,
}

/// An online workload's waits for a CPU, in seconds a second.
#[derive(Serialize)]
pub(super) struct Wait<'a> {
    pub cgroup: &'a str,
    pub batch: f64,
    pub online: f64,
    pub quota: f64,
    pub behind: Vec<&'a str>,
    #[serde(skip)]
    pub p99: Option<String>,
}

pub(super) struct Model {
    pub latest: Sample,
    /// The rest of the window, oldest first.
    earlier: VecDeque<Sample>,
    /// By resource, oldest first.
    pub history: BTreeMap<String, VecDeque<ByClass<f64>>>,
    /// Why the last call failed, if it did.
    pub failure: Option<String>,
    /// When a new agent last took another's place.
    pub restart: Option<(Instant, Timestamp)>,
}

impl Model {
    pub(super) fn new(latest: Sample) -> Self {
        Self { latest, earlier: [].into(), history: [].into(), failure: None, restart: None }
    }

    pub(super) fn add(&mut self, sample: Sample) {
        let last = std::mem::replace(&mut self.latest, sample);
        let was_away = self.failure.take().is_some();
        let is_new = last.usage.pid != self.latest.usage.pid;
        if is_new {
            self.restart = Some((self.latest.at, self.latest.time));
        }
        if is_new || was_away {
            return self.earlier.clear();
        }
        self.earlier.push_back(last);
        if self.earlier.len() == WINDOW {
            self.earlier.pop_front();
        }
        let Some(Report { resources, .. }) = self.report() else { return };
        self.history.retain(|name, _| resources.iter().any(|it| it.name == *name));
        for Resource { name, used, .. } in resources {
            let points = self.history.entry(name).or_default();
            points.push_back(used);
            if points.len() > MAX_HISTORY {
                points.pop_front();
            }
        }
    }

    /// `None` until there are two snapshots to compare.
    pub(super) fn report(&self) -> Option<Report<'_>> {
        let (first, last) = (self.earlier.front()?, &self.latest);
        let seconds = last.usage.seconds - first.usage.seconds;
        (seconds > 0.0).then(|| Report {
            time: last.time,
            seconds,
            resources: resources(&first.usage, &last.usage, seconds),
            waits: (first.usage.delay.is_some() && last.usage.delay.is_some())
                .then(|| self.waits(first)),
            latency: latencies::services(&last.status)
                .into_iter()
                .filter_map(|(it, _)| Some((it.cgroup.as_str(), it.latency?)))
                .collect(),
            events: last.events.as_deref().unwrap_or_default(),
        })
    }

    /// Those that batch delayed most come first. A new workload waits for its second sample.
    fn waits(&self, first: &Sample) -> Vec<Wait<'_>> {
        let span_ns = (self.latest.at - first.at).as_nanos().max(1) as f64;
        let before = first.status.workloads.iter();
        let before: HashMap<_, _> = before.map(|it| (&it.cgroup, it.delay.as_ref())).collect();
        let mut behind = self.culprits();
        let online = self.latest.status.workloads.iter().filter(|it| it.class == Class::Online);
        let waits = online.filter_map(|workload| {
            let delay = growth((*before.get(&workload.cgroup)?)?, workload.delay.as_ref()?);
            let [batch, online, quota] =
                [&delay.batch, &delay.online, &delay.quota].map(|it| it.total_ns as f64 / span_ns);
            let cgroup = workload.cgroup.as_str();
            let behind = behind.remove(cgroup).unwrap_or_default();
            let p99 = delays::percentile(&delay, 99);
            (batch + online + quota > 0.0).then_some(Wait {
                cgroup,
                batch,
                online,
                quota,
                behind,
                p99,
            })
        });
        let mut waits: Vec<_> = waits.collect();
        let others = |wait: &Wait| wait.online + wait.quota;
        waits.sort_by(|a, b| b.batch.total_cmp(&a.batch).then(others(b).total_cmp(&others(a))));
        waits
    }

    /// By victim, the latest first. Each sample tells of the second before it.
    fn culprits(&self) -> HashMap<&str, Vec<&str>> {
        let mut found = HashMap::<_, Vec<_>>::new();
        let samples = self.earlier.iter().skip(1).chain([&self.latest]).rev();
        for victim in samples.flat_map(|sample| &sample.status.workloads) {
            for culprit in &victim.behind {
                let known = found.entry(victim.cgroup.as_str()).or_default();
                if !known.contains(&culprit.as_str()) {
                    known.push(culprit.as_str());
                }
            }
        }
        found
    }
}

/// Totals start again with a new cgroup of the same path, which then counts for nothing.
fn growth(before: &Delay, after: &Delay) -> Delay {
    let of = |before: &Waits, after: &Waits| Waits {
        total_ns: after.total_ns.saturating_sub(before.total_ns),
        histogram: std::array::from_fn(|i| after.histogram[i].saturating_sub(before.histogram[i])),
    };
    Delay {
        batch: of(&before.batch, &after.batch),
        online: of(&before.online, &after.online),
        quota: of(&before.quota, &after.quota),
        migrations: after.migrations.saturating_sub(before.migrations),
    }
}

fn floats(ByClass { online, batch }: ByClass<u64>) -> ByClass<f64> {
    ByClass { online: online as f64, batch: batch as f64 }
}

fn resources(before: &Snapshot, after: &Snapshot, seconds: f64) -> Vec<Resource> {
    let rate = |before: ByClass<f64>, after: ByClass<f64>| ByClass {
        online: (after.online - before.online).max(0.0) / seconds,
        batch: (after.batch - before.batch).max(0.0) / seconds,
    };
    let stall = |of: fn(Stalls) -> f64| {
        let totals = |it: ByClass<Stalls>| ByClass { online: of(it.online), batch: of(it.batch) };
        Some(rate(totals(before.pressure?), totals(after.pressure?)))
    };
    let row = |name: &str, unit, used, capacity, stall| Resource {
        name: name.into(),
        unit,
        used,
        capacity,
        stall,
    };
    let cpu = rate(before.cpu_seconds, after.cpu_seconds);
    let (cpus, memory) = (after.cpus as f64, after.memory_capacity_bytes as f64);
    let held = floats(after.memory_bytes);
    let read = rate(floats(before.disk_read_bytes), floats(after.disk_read_bytes));
    let written = rate(floats(before.disk_written_bytes), floats(after.disk_written_bytes));
    let mut rows = vec![
        row("cpu", Unit::Cores, cpu, Some(cpus), stall(|it| it.cpu_seconds)),
        row("memory", Unit::Bytes, held, Some(memory), stall(|it| it.memory_seconds)),
        // The kernel keeps one stall for both directions.
        row("disk read", Unit::BytesPerSecond, read, None, stall(|it| it.disk_seconds)),
        row("disk write", Unit::BytesPerSecond, written, None, stall(|it| it.disk_seconds)),
    ];
    rows.extend(after.cache_bytes.map(|held| row("cache", Unit::Bytes, floats(held), None, None)));
    rows.extend(after.links.iter().flat_map(directions));
    rows
}

/// Traffic is counted only where it is paced.
fn directions(link: &LinkReport) -> impl Iterator<Item = Resource> {
    let row = |way: &str, state: State, online: Traffic, batch: Traffic, capacity: Option<u64>| {
        (state <= State::Degraded).then(|| Resource {
            name: format!("{} {way}", link.name),
            unit: Unit::BitsPerSecond,
            used: floats(ByClass { online: online.rate_bps, batch: batch.rate_bps }),
            capacity: capacity.map(|bps| bps as f64),
            stall: None,
        })
    };
    let sent = row("out", link.health.state, link.online, link.batch, link.capacity_bps);
    let ingress = link.ingress.as_ref();
    let received =
        ingress.and_then(|it| row("in", it.health.state, it.online, it.batch, it.capacity_bps));
    sent.into_iter().chain(received)
}
