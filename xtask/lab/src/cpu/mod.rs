//! What batch does to a service's tail latency on a shared CPU.

mod host;
pub(crate) mod inversion;
mod large;
pub mod probe;
pub mod saturation;
pub mod scheduler;
pub mod stalls;
pub mod suppression;
pub mod threaded;
mod threads;
pub(crate) mod work;
pub mod writeback;

use std::{
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::Duration,
};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

pub(crate) use self::work::burn;
pub use self::work::{Requests, Served};
use crate::{
    agent::workload,
    fixture::{Actor, Agent, Cgroup, now},
};

const HOGS: usize = 4;
/// Far more often than the kubelet does.
const OWNER_WRITES_EVERY: Duration = Duration::from_millis(250);

/// Where batch sits in the cgroup tree. The service is at the top, with weight 100.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Layout {
    /// Beside it, at the same weight.
    Sibling,
    /// Under a parent of weight 1, whose owner keeps writing that weight.
    Pod,
    /// Under a parent of weight 100, which it shares with an online cgroup that has no process.
    Mixed,
    /// The same with a process asleep in that cgroup, so that the parent must keep its weight.
    Populated,
}

/// Children come first, as they must be removed first.
pub(crate) struct Tree {
    pub batch: Cgroup,
    pub service: Cgroup,
    _sleeper: Option<Actor<()>>,
    _neighbour: Option<Cgroup>,
    parent: Option<Cgroup>,
}

impl Layout {
    pub(crate) fn build(self) -> Result<Tree> {
        let (parent, batch) = match self {
            Self::Sibling => (None, "batch"),
            Self::Pod => (Some(Cgroup::with_weight("besteffort", 1)?), "besteffort/batch"),
            Self::Mixed | Self::Populated => {
                (Some(Cgroup::with_weight("shared.slice", 100)?), "shared.slice/batch")
            }
        };
        let is_shared = matches!(self, Self::Mixed | Self::Populated);
        let neighbour = is_shared.then(|| Cgroup::with_weight("shared.slice/neighbour", 100));
        let neighbour = neighbour.transpose()?;
        let sleeper = neighbour.as_ref().filter(|_| self == Self::Populated);
        let mut sleeper = sleeper.map(|it| Actor::spawn(work::blocked, &(), it)).transpose()?;
        sleeper.iter_mut().try_for_each(Actor::wait_ready)?;
        Ok(Tree {
            batch: Cgroup::with_weight(batch, 100)?,
            service: Cgroup::with_weight("service", 100)?,
            _sleeper: sleeper,
            _neighbour: neighbour,
            parent,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Case {
    /// No batch work: the baseline.
    Alone,
    /// Hogs, and no protection: the control.
    Nothing,
    /// Colo with `[interference]` disabled, which leaves `cpu.idle` and `SCHED_IDLE`.
    Rank,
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
    pub served: Served,
    /// The share of the machine that the service and batch used between them.
    pub cpu_use: f64,
    /// How many of the owner's writes failed.
    pub refused: u32,
}

impl Run {
    /// How much longer the tail is than in `alone`, as a fraction of that.
    pub fn rise_over(&self, alone: &Self) -> f64 {
        self.served.p99.div_duration_f64(alone.served.p99) - 1.0
    }
}

/// Each run has a tree, hogs and an agent of its own.
pub fn measure(Params { layout, case, requests }: Params) -> Result<Run> {
    let Tree { batch, service, parent, .. } = &layout.build()?;
    let _agent = match case {
        Case::Alone | Case::Nothing => None,
        Case::Rank => {
            Some(Agent::start(&format!("[interference]\nenabled = false\n{}", batch.batch_rule()))?)
        }
        Case::Colo => Some(start_measuring(&batch.batch_rule(), &[], service)?),
    };
    let hogs = if case == Case::Alone { 0 } else { HOGS };
    let _hogs = (0..hogs).map(|_| start_hog(batch, None)).collect::<Result<Vec<_>>>()?;
    if layout != Layout::Sibling && matches!(case, Case::Rank | Case::Colo) {
        // Work that is moved in from outside gets its policy in the agent's next pass.
        crate::fixture::colo("reload")?.success()?;
    }

    let used = || Ok::<_, anyhow::Error>(cpu_time(service)? + cpu_time(batch)?);
    let (start, used_before) = (now(), used()?);
    let (served, refused) = thread::scope(|scope| {
        let (_running, ended) = mpsc::channel::<()>();
        let owner = parent.as_ref().filter(|_| layout == Layout::Pod).map(|parent| {
            scope.spawn(move || {
                let due =
                    || ended.recv_timeout(OWNER_WRITES_EVERY) == Err(RecvTimeoutError::Timeout);
                let writes = std::iter::from_fn(|| due().then(|| parent.write("cpu.weight", 1)));
                writes.map(|write| u32::from(write.is_err())).sum()
            })
        });
        let served = Actor::spawn(work::service, &requests, service).and_then(Actor::join);
        drop(_running);
        (served, owner.map_or(0, |owner| owner.join().unwrap_or(u32::MAX)))
    });
    let capacity = (now() - start) * cpus()?;
    Ok(Run {
        served: served?,
        cpu_use: (used()? - used_before).div_duration_f64(capacity),
        refused,
    })
}
crate::scenario!(measure);

/// Starts an agent, and waits until its probe measures `cgroup`.
pub(crate) fn start_measuring(config: &str, args: &[&str], cgroup: &Cgroup) -> Result<Agent> {
    let agent = Agent::start_with(config, args, crate::fixture::Place::default())?;
    wait_until_measured(cgroup).map(|()| agent)
}

pub(crate) fn wait_until_measured(cgroup: &Cgroup) -> Result<()> {
    crate::fixture::wait_until("the probe is attached", || {
        thread::sleep(Duration::from_millis(100));
        Ok(workload(cgroup)?["delay"].is_object())
    })
}

/// The share that a hog in `batch` wins against a hog in `online`, on one CPU. Good on either clock.
pub fn contested_share(batch: &Cgroup, online: &Cgroup) -> Result<f64> {
    // Suppression may have taken CPU 0 from batch, or take it meanwhile. The contest follows batch.
    let first_cpu =
        || usize::from(batch.read("cpuset.cpus.effective").is_ok_and(|it| it.starts_with('1')));
    let cpu = first_cpu();
    let share = contest_on(cpu, batch, online)?;
    if first_cpu() == cpu { Ok(share) } else { contest_on(first_cpu(), batch, online) }
}

fn contest_on(cpu: usize, batch: &Cgroup, online: &Cgroup) -> Result<f64> {
    let _hogs = (start_hog(batch, Some(cpu))?, start_hog(online, Some(cpu))?);
    let before = (cpu_time(batch)?, cpu_time(online)?);
    thread::sleep(Duration::from_secs(1));
    let (batch, online) = (cpu_time(batch)? - before.0, cpu_time(online)? - before.1);
    Ok(batch.div_duration_f64(batch + online))
}

pub(crate) fn start_hog(cgroup: &Cgroup, cpu: Option<usize>) -> Result<Actor<()>> {
    let mut hog = Actor::spawn(work::hog, &cpu, cgroup)?;
    hog.wait_ready()?;
    Ok(hog)
}

pub(crate) fn cpu_time(cgroup: &Cgroup) -> Result<Duration> {
    Ok(Duration::from_micros(cgroup.stat("cpu.stat", "usage_usec")?))
}

fn cpus() -> Result<u32> {
    Ok(thread::available_parallelism()?.get().try_into()?)
}

fn a_service_keeps_its_tail_while_batch_fills_the_cpu() -> Result<()> {
    // Kicking begins after the first stolen tick, which on its own would be the p99 of a short run.
    let requests = Requests { seed: 1, count: 3000, real_clock: false };
    let run = |layout, case| measure(Params { layout, case, requests });
    let (alone, nothing) =
        (run(Layout::Sibling, Case::Alone)?, run(Layout::Sibling, Case::Nothing)?);
    ensure!(nothing.rise_over(&alone) > 0.8, "the control shows no harm: {nothing:?}, {alone:?}");
    for layout in [Layout::Sibling, Layout::Pod] {
        let colo = run(layout, Case::Colo)?;
        ensure!(
            colo.rise_over(&alone) < 0.4,
            "{layout:?}: the service suffers: {colo:?}, {alone:?}"
        );
        ensure!(colo.cpu_use > 0.85 && colo.refused == 0, "{layout:?}: {colo:?}");
    }
    Ok(())
}
crate::test!(a_service_keeps_its_tail_while_batch_fills_the_cpu, virtual_clock());
