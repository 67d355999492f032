//! An objective against harm that the run-queue probe cannot see, beside fixed limits on batch.

use std::{thread, time::Duration};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{
    percentile,
    work::{self, ADDRESS, Load, Work, latencies, start_server},
};
use crate::{
    cpu::cpu_time,
    fixture::{Actor, Agent, Cgroup, now},
    harness::progress,
    io::{self, Bulk, Disk, Limit},
};

/// How long Colo is given.
pub const ONSET: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Harm {
    /// Batch writes to the disk that the service reads.
    Disk(Limit),
    /// Batch sweeps memory from another core. It needs real caches.
    Cache,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Case {
    /// In bytes a second, or millicores. `None` is no limit.
    Fixed(Option<u64>),
    /// With these settings, and perhaps an objective of 5%.
    Colo { settings: String, has_objective: bool },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Run {
    /// Over the p99 with no batch, just before and after.
    pub rise: f64,
    /// In bytes a second, or millicores.
    pub batch: f64,
}

pub fn measure((harm, case, length): (Harm, Case, Duration)) -> Result<Run> {
    let [online, batch, elsewhere] =
        ["web", "job", "clients"].map(|name| Cgroup::with_weight(name, 100));
    let (online, batch, elsewhere) = (online?, batch?, elsewhere?);
    let disk = if let Harm::Disk(limit) = harm { Some(Disk::new(limit)?) } else { None };
    let work = if disk.is_some() { Work::Read(io::PATH.into()) } else { Work::LookUp };
    let _server = start_server(&online, ADDRESS, work)?;
    let clients = Load { cpu: disk.is_none().then_some(0), ..Load::STEADY }.start(&elsewhere)?;
    let spend = |time| {
        let start = now();
        thread::sleep(time);
        start..now()
    };
    spend(Duration::from_secs(1));
    let before = spend(length / 2);

    let writer = disk
        .as_ref()
        .map(|disk| disk.start_bulk(&batch, io::PATH, Bulk::DirectWrites))
        .transpose()?;
    let sweeper = disk.is_none().then(|| Actor::spawn(work::sweep, &(), &batch)).transpose()?;
    let agent = match (&case, &disk) {
        (Case::Colo { settings, has_objective }, _) => {
            let own =
                if *has_objective { "[[workload]]\ncgroup = 'web'\nslowdown = '5%'\n" } else { "" };
            let others = "[[workload]]\ncgroup = 'clients'\nslowdown = 'any'\n";
            Some(Agent::start(&format!("{settings}\n{own}{others}{}", batch.batch_rule()))?)
        }
        (Case::Fixed(Some(rate)), Some(disk)) => {
            batch.enable("io")?;
            batch.write("io.max", format!("{} wbps={rate}", disk.read("dev")?)).map(|()| None)?
        }
        (Case::Fixed(Some(millicores)), None) => {
            batch.write("cpu.cfs_quota_us", millicores * 100).map(|()| None)?
        }
        (Case::Fixed(None), _) => None,
    };
    spend(if agent.is_some() { ONSET } else { Duration::from_secs(2) });
    let done = || match &disk {
        Some(disk) => disk.written(),
        None => Ok(cpu_time(&batch)?.as_secs_f64() * 1e3),
    };
    let (first, counted, last) = (done()?, spend(length), done()?);
    let story = agent.as_ref().map(|agent| agent.cli("events --workload web")).transpose()?;
    story
        .iter()
        .flat_map(|story| story.lines())
        .filter(|line| line.contains("its objective"))
        .try_for_each(progress)?;
    drop((agent, writer, sweeper));

    spend(Duration::from_secs(1));
    let (after, times) = (spend(length / 2), clients.stop()?);
    let mut alone = [latencies(&times, before), latencies(&times, after)].concat();
    alone.sort();
    let rise =
        percentile(&latencies(&times, counted), 99).div_duration_f64(percentile(&alone, 99)) - 1.0;
    let run = Run { rise, batch: (last - first) / length.as_secs_f64() };
    progress(format!("{harm:?}, {case:?}: {run:.3?}")).map(|()| run)
}
crate::scenario!(measure);
