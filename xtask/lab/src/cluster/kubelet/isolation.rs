//! What a batch pod gets on the node, measured by its effect.

use std::{
    io::Read,
    net::TcpListener,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};

use super::{
    HIGH, LOW,
    pods::{self, Batch, MEMORY_LIMIT_MIB, PEER, Pod},
    site::{LINK_MBIT, Site},
    work,
};
use crate::{
    agent::find,
    cluster::{
        ADDRESS,
        node::{
            Playing,
            worker::{self, Classed},
        },
    },
    cpu::work::hog,
};

/// About a second's worth, when paced.
const BURST_BYTES: usize = 1 << 20;
/// More than any step can send while paced.
const STREAM_BYTES: usize = 256 << 20;
/// The peer is BestEffort, so it has the least weight there is: 10 to the kernel, where idle is 3.
const IDLE_SHARE: f64 = 3.0 / 13.0;
const PACED_MBIT: f64 = LINK_MBIT as f64 * 1.3;

/// A TCP flow from a pod to the sandbox.
struct Flow {
    sender: Playing<()>,
    arrivals: JoinHandle<Result<Vec<(Instant, usize)>>>,
}

impl Flow {
    fn start(from: &Pod, bytes: usize) -> Result<Self> {
        let listener = TcpListener::bind((ADDRESS, 0))?;
        let sender = from.remote.start(work::send, &(listener.local_addr()?, bytes))?;
        let arrivals = thread::spawn(move || {
            let (mut stream, mut buffer) = (listener.accept()?.0, vec![0; 1 << 20]);
            let mut arrivals = vec![(Instant::now(), 0)];
            while let length @ 1.. = stream.read(&mut buffer)? {
                arrivals.push((Instant::now(), length));
            }
            Ok(arrivals)
        });
        Ok(Self { sender, arrivals })
    }

    /// The rate of its busiest second, or of the whole if that was shorter, in Mbit/s.
    fn peak(self, end: fn(Playing<()>) -> Result<()>) -> Result<f64> {
        end(self.sender)?;
        let arrivals = self.arrivals.join().ok().context("the receiver panicked")??;
        let span = (arrivals[arrivals.len() - 1].0 - arrivals[0].0).min(Duration::from_secs(1));
        let bytes_from = |first: usize| {
            let within = arrivals[first..].iter().take_while(|it| it.0 <= arrivals[first].0 + span);
            within.map(|it| it.1).sum::<usize>()
        };
        let most = (0..arrivals.len()).map(bytes_from).max().unwrap_or(0);
        Ok(most as f64 * 8e-6 / span.as_secs_f64())
    }
}

/// What a pod gets beside the online peer.
#[derive(Debug)]
pub struct Gets {
    pub cpu_share: f64,
    /// Alone on the link.
    pub mbit: f64,
}

impl Gets {
    pub fn measure(site: &Site, pod: &Pod, peer: &Pod) -> Result<Self> {
        let mbit = Flow::start(pod, BURST_BYTES)?.peak(Playing::join)?;
        Ok(Self { cpu_share: cpu_share(site, pod, peer)?, mbit })
    }

    pub fn assert_isolated(&self) -> Result<()> {
        ensure!(self.cpu_share < IDLE_SHARE * 1.3 && self.mbit < PACED_MBIT, "batch gets {self:?}");
        Ok(())
    }

    pub fn assert_free(&self) -> Result<()> {
        ensure!(self.cpu_share > 0.4 && self.mbit > 2.0 * PACED_MBIT, "the control gets {self:?}");
        Ok(())
    }
}

/// The pod's part of what it and the rival get of a CPU that both want.
pub fn cpu_share(site: &Site, pod: &Pod, rival: &Pod) -> Result<f64> {
    let start = |pod: &Pod| pod.remote.start(hog, &Some(0))?.ready();
    let hogs = [start(pod)?, start(rival)?];
    let [own, other] = site.cpu_use([pod, rival])?;
    hogs.into_iter().rev().try_for_each(Playing::stop)?;
    Ok(own / (own + other))
}

pub fn holds(site: &Site) -> Result<()> {
    let peer = site.pod(PEER)?;
    Gets::measure(site, &site.pod(HIGH.name)?, &peer)?.assert_isolated()?;
    let online = Flow::start(&peer, BURST_BYTES)?.peak(Playing::join)?;
    ensure!(online > 2.0 * PACED_MBIT, "online sends only {online:.1} Mbit/s");
    Ok(())
}

/// The same pod, with the features that isolate it turned off.
pub fn unprotected(site: &Site) -> Result<Gets> {
    let (batch, peer) = (site.pod(HIGH.name)?, site.pod(PEER)?);
    let off = ["cpu.enabled", "network.enabled", "interference.enabled"].map(|key| (key, "false"));
    site.with_config(&off, || Gets::measure(site, &batch, &peer))
}

pub fn lifted_by_config(site: &Site) -> Result<()> {
    unprotected(site)?.assert_free()
}

/// Checks that a batch pod stays paced, idle and limited all through `meanwhile`.
pub fn without_a_gap(site: &Site, meanwhile: impl FnOnce() -> Result<()>) -> Result<()> {
    let batch = site.pod(HIGH.name)?;
    let watch = site.node.start(work::watch_settings, &batch.uid)?.ready()?;
    let flow = Flow::start(&batch, STREAM_BYTES)?;
    meanwhile()?;
    let (seen, peak) = (watch.stop()?, flow.peak(Playing::stop)?);
    let expected = format!("1 {} ", MEMORY_LIMIT_MIB << 20);
    ensure!(seen == [expected], "cpu.idle and memory.max were {seen:?}");
    ensure!(peak < PACED_MBIT, "in one second batch sent {peak:.1} Mbit");
    ensure!(peak > PACED_MBIT / 4.0, "batch hardly sent: {peak:.1} Mbit in its best second");
    Ok(())
}

/// Each pod's program looks at its pod's cgroup before it does anything else.
pub fn classed(site: &Site, jobs: &[Batch]) -> Result<()> {
    let feature = find(&site.node.colo("status")?["features"], "name", "kubernetes")?;
    let is_held_back = feature["reason"].to_string().contains("holds pods back through NRI");
    ensure!(is_held_back == site.setup.nri, "the agent says {feature}");
    for job in jobs {
        let classed = site.pod(job.name)?.remote.call(worker::classed, &())?;
        let is_in_time = match classed {
            Classed::AtOnce => true,
            Classed::After(delay) => !site.setup.nri && delay <= Duration::from_millis(100),
            Classed::Never => false,
        };
        ensure!(is_in_time, "{} was classed: {classed:?}", job.name);
    }
    Ok(())
}

pub fn cpu_limit(site: &Site) -> Result<()> {
    let (limited, control) = (site.pod(LOW.name)?, site.pod(HIGH.name)?);
    let _hogs = [
        limited.remote.start(hog, &Some(0))?.ready()?,
        control.remote.start(hog, &Some(1))?.ready()?,
    ];
    let limit = f64::from(LOW.limit_millicores) / 1e3;
    let [limited, control] = site.cpu_use([&limited, &control])?;
    ensure!(control > limit * 1.5, "the control uses only {control:.2} CPUs");
    ensure!(limited < limit * 1.3, "a pod limited to {limit} CPUs uses {limited:.2}");
    Ok(())
}

/// This ends the Job.
pub fn memory_limit(site: &Site, job: Batch) -> Result<()> {
    let pod = site.pod(job.name)?;
    pod.remote.start(worker::hoard, &(MEMORY_LIMIT_MIB / 4))?.ready()?.stop()?;
    let _too_much = pod.remote.start(worker::hoard, &(MEMORY_LIMIT_MIB * 2))?;
    pods::await_pod(&site.plane, job.name, "is killed for its memory", |pod| {
        Ok(pod["status"]["containerStatuses"][0]["state"]["terminated"]["reason"] == "OOMKilled")
    })
    .map(drop)
}
