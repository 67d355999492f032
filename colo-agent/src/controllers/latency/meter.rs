//! The life of the request probe, and the readings of requests and of batch's use.

use std::{
    collections::BTreeMap,
    thread::{self, JoinHandle},
    time::Duration,
};

use colo_common::kernel::latency::MAX_SERVICES;
use colo_core::{
    model::{Health, Member},
    policy::{
        io::limit::weight,
        latency::windows::{Reading, Use},
    },
};

use crate::{
    controllers::Tick,
    input::Input,
    kernel::{io::Counters, latency::Probe},
};

const RETRY: Duration = Duration::from_secs(300);

#[derive(Default)]
pub(super) enum Meter {
    #[default]
    Off,
    /// On a thread of its own, so that this loop does not wait for the verifier.
    Loading(JoinHandle<Result<Probe, Health>>),
    On(Box<Metering>),
    Failed(Health, Duration),
}

pub(super) struct Metering {
    probe: Probe,
    /// Of the online workloads, by cgroup id.
    paths: BTreeMap<u64, String>,
    map_trouble: Option<Health>,
    read_at: Duration,
    /// By cgroup id: each batch workload's CPU time in microseconds, and its IO.
    batch: BTreeMap<u64, (u64, Counters)>,
}

pub(super) fn without_cgroup_v2() -> Health {
    Health::unsupported("cgroup v2 is not mounted", "mount it")
}

impl Meter {
    /// Loads or unloads the probe. Returns whether it is on.
    pub(super) fn follow(&mut self, tick: &Tick, is_wanted: bool) -> bool {
        let failed = |health| Self::Failed(health, tick.now);
        *self = match (std::mem::take(self), tick.input.root.clone()) {
            (Self::Loading(thread), _) if thread.is_finished() => {
                let crashed = |_| Err(Health::failed(&anyhow::anyhow!("its loader crashed")));
                let start = |probe| Self::On(Metering::new(probe, tick).into());
                thread.join().unwrap_or_else(crashed).map_or_else(failed, start)
            }
            (Self::On(_) | Self::Failed(..) | Self::Off, _) if !is_wanted => Self::Off,
            (Self::Off, None) => failed(without_cgroup_v2()),
            (Self::Off, Some(root)) => {
                let thread = thread::Builder::new().name("load".into());
                let thread = thread.spawn(move || Probe::load(&root));
                thread.map_or_else(|error| failed(Health::failed(&error.into())), Self::Loading)
            }
            (Self::Failed(_, at), _) if tick.now > at + RETRY => Self::Off,
            (other, _) => other,
        };
        let Self::On(metering) = self else { return false };
        if tick.news.is_new_input || metering.map_trouble.is_some() {
            metering.follow(tick.input);
        }
        true
    }

    /// What has happened since the last call.
    pub(super) fn read(&mut self, tick: &Tick, with_batch: bool) -> Reading {
        let Self::On(metering) = self else { return Reading::default() };
        let requests = metering.probe.take().into_iter();
        let requests =
            requests.filter_map(|(id, all)| Some((metering.paths.get(&id)?.clone(), all)));
        Reading {
            requests: requests.collect(),
            span: tick.now - std::mem::replace(&mut metering.read_at, tick.now),
            batch: metering.batch_use(tick, with_batch),
        }
    }

    pub(super) fn failure(&self) -> Option<String> {
        let Self::Failed(health, _) = self else { return None };
        health.reason.clone()
    }

    pub(super) fn health(&self) -> Health {
        match self {
            Self::Off => Health::off(
                "there is no batch and no objective, so requests are not timed",
                "set `always = true` under [latency]",
            ),
            Self::Loading(_) => Health::off("its probe is loading", "wait a few seconds"),
            Self::Failed(health, _) => health.clone(),
            Self::On(metering) if metering.probe.is_full => Health::degraded(
                format!("over {MAX_SERVICES} workloads have requests, and not all are timed"),
                "set `slowdown = \"any\"` for those that do not matter",
            ),
            Self::On(metering) => metering.map_trouble.clone().unwrap_or(Health::ENFORCED),
        }
    }
}

impl Metering {
    fn new(probe: Probe, tick: &Tick) -> Self {
        let (paths, batch) = <_>::default();
        let mut new = Self { probe, paths, map_trouble: None, read_at: tick.now, batch };
        new.follow(tick.input);
        new
    }

    fn follow(&mut self, input: &Input) {
        let is_measured = |member: &&Member| {
            input.own.as_ref() != Some(&member.path)
                && member.options.is_timed()
                && member.level.is_none()
        };
        let measured = input.members.online().filter(is_measured);
        self.paths = measured.map(|member| (member.cgroup.id, member.path.clone())).collect();
        let batch = input.members.batch().map(|(member, _)| member);
        let all = batch.chain(input.members.online());
        let told =
            self.probe.set_workloads(all.map(|member| (member.cgroup.id, is_measured(&member))));
        self.map_trouble = told.err().map(|error| Health::failed(&error));
    }

    fn batch_use(&mut self, tick: &Tick, is_wanted: bool) -> BTreeMap<String, Use> {
        let (earlier, io) = (std::mem::take(&mut self.batch), &tick.input.io);
        let jobs = tick.input.members.batch().filter(|_| is_wanted);
        let uses = jobs.filter_map(|(job, _)| {
            let micros = tick.node.cpu_usage(&job.cgroup)?;
            let has_io = io.batch.iter().any(|outermost| outermost.cgroup.id == job.cgroup.id);
            let sent =
                has_io.then(|| Counters::of_cgroup(&job.cgroup)).flatten().unwrap_or_default();
            let used = earlier.get(&job.cgroup.id).map(|(micros_then, sent_then)| {
                let sent = sent.since(sent_then);
                let layers = io.disks.iter().flat_map(|disk| disk.stack());
                Use {
                    cpu: Duration::from_micros(micros.saturating_sub(*micros_then)),
                    disk_bytes: layers.map(|device| weight(sent.get(device))).max().unwrap_or(0),
                }
            });
            self.batch.insert(job.cgroup.id, (micros, sent));
            Some((job.path.clone(), used?))
        });
        uses.collect()
    }
}
