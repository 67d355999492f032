//! What batch does to a service's tail latency on a shared CPU.

mod work;

use std::{thread, time::Duration};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

pub use self::work::Requests;
use crate::fixture::{Actor, Agent, Cgroup, now};

const HOGS: usize = 4;

/// Where batch sits in the cgroup tree, relative to the service.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Layout {
    /// Beside it, at the same weight.
    Sibling,
}

impl Layout {
    /// The service's cgroup, and batch's.
    fn build(self) -> Result<(Cgroup, Cgroup)> {
        match self {
            Self::Sibling => {
                Ok((Cgroup::with_weight("service", 100)?, Cgroup::with_weight("batch", 100)?))
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Case {
    /// No batch work: the baseline.
    Alone,
    /// Hogs, and no protection: the control.
    Nothing,
    Colo,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Params {
    pub layout: Layout,
    pub case: Case,
    pub requests: Requests,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Run {
    pub p99: Duration,
    /// The share of the CPU that the service and batch used between them.
    pub cpu_use: f64,
}

impl Run {
    /// How much longer the tail is than in `alone`, as a fraction of that.
    pub fn rise_over(&self, alone: &Self) -> f64 {
        self.p99.div_duration_f64(alone.p99) - 1.0
    }
}

/// Needs one CPU on the virtual clock.
pub fn measure(Params { layout, case, requests }: Params) -> Result<Run> {
    let (service, batch) = layout.build()?;
    let hogs = if case == Case::Alone { 0 } else { HOGS };
    let _hogs = (0..hogs).map(|_| start_hog(&batch)).collect::<Result<Vec<_>>>()?;
    let _agent = (case == Case::Colo).then(|| Agent::start(&batch.batch_rule())).transpose()?;

    let used = || Ok::<_, anyhow::Error>(cpu_time(&service)? + cpu_time(&batch)?);
    let (start, used_before) = (now(), used()?);
    let p99 = Actor::spawn(work::service, &requests, &service)?.join()?;
    Ok(Run { p99, cpu_use: (used()? - used_before).div_duration_f64(now() - start) })
}
crate::scenario!(measure);

/// The share that a hog in `batch` wins against a hog in `online`, on one CPU. Good on either clock.
pub fn contested_share(batch: &Cgroup, online: &Cgroup) -> Result<f64> {
    let _hogs = (start_hog(batch)?, start_hog(online)?);
    let before = (cpu_time(batch)?, cpu_time(online)?);
    thread::sleep(Duration::from_secs(1));
    let (batch, online) = (cpu_time(batch)? - before.0, cpu_time(online)? - before.1);
    Ok(batch.div_duration_f64(batch + online))
}

fn start_hog(cgroup: &Cgroup) -> Result<Actor<()>> {
    let mut hog = Actor::spawn(work::hog, &0, cgroup)?;
    hog.wait_ready()?;
    Ok(hog)
}

fn cpu_time(cgroup: &Cgroup) -> Result<Duration> {
    Ok(Duration::from_micros(cgroup.stat("cpu.stat", "usage_usec")?))
}

fn a_service_keeps_its_tail_while_batch_fills_the_cpu() -> Result<()> {
    let requests = Requests { seed: 1, count: 1000 };
    let run = |case| measure(Params { layout: Layout::Sibling, case, requests });
    let (alone, nothing, colo) = (run(Case::Alone)?, run(Case::Nothing)?, run(Case::Colo)?);

    ensure!(nothing.rise_over(&alone) > 0.8, "the control shows no harm: {nothing:?}, {alone:?}");
    ensure!(colo.rise_over(&alone) < 0.4, "the service suffers: {colo:?}, {alone:?}");
    ensure!(colo.cpu_use > 0.9, "batch does not fill the CPU: {colo:?}");
    Ok(())
}
crate::test!(a_service_keeps_its_tail_while_batch_fills_the_cpu, virtual_clock());
