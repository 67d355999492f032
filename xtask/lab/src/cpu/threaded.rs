//! A threaded service on several CPUs, from the moment that batch starts beside it.
//!
//! The service has two threads a CPU, each with Poisson requests of its own, and uses 30% of the
//! machine. Batch is two hogs a CPU.

use std::{thread, time::Duration};

use anyhow::{Result, anyhow, ensure};
use nix::{sys::prctl, time::ClockId};
use serde::{Deserialize, Serialize};

use super::{Layout, Tree, burn, cpu_time, cpus, start_measuring, work::poisson};
use crate::fixture::{Actor, Agent, Cgroup, actor, now};

const THREADS_PER_CPU: u32 = 2;
const REQUEST_TIME: Duration = Duration::from_micros(1800);
/// Each thread is busy for 15% of the time.
const MEAN_GAP: Duration = Duration::from_millis(12);
/// How long the service runs before batch starts. Those requests are not counted.
const LEAD: Duration = Duration::from_millis(1500);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Case {
    /// No batch: the baseline.
    Alone,
    /// Batch, and no protection: the control.
    Nothing,
    /// `cpu.idle`, set by hand.
    CpuIdle,
    /// The agent, with this config before the rule for batch.
    Colo(String),
    /// The agent, with its own scheduler.
    Scheduler,
}

impl Case {
    pub(super) fn protect(&self, batch: &Cgroup, online: &Cgroup) -> Result<Option<Agent>> {
        match self {
            Self::Alone | Self::Nothing => Ok(None),
            Self::CpuIdle => batch.write("cpu.idle", 1).map(|()| None),
            Self::Scheduler => super::scheduler::start(&batch.batch_rule()).map(Some),
            Self::Colo(config) => {
                start_measuring(&format!("{config}\n{}", batch.batch_rule()), &[], online).map(Some)
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Load {
    /// 30% of the machine.
    Light,
    /// 60% of it.
    Heavy,
    /// 30%, but each request is due on four threads at once, and lasts until the last has done.
    FannedOut,
}

impl Load {
    fn mean_gap(self) -> Duration {
        if self == Self::Heavy { MEAN_GAP / 2 } else { MEAN_GAP }
    }

    fn width(self) -> u32 {
        if self == Self::FannedOut { 4 } else { 1 }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Params {
    pub layout: Layout,
    pub case: Case,
    pub load: Load,
    pub seed: u64,
    /// About this many are counted, or this many parts of them.
    pub requests: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Run {
    pub requests: usize,
    pub p50: Duration,
    pub p99: Duration,
    pub p999: Duration,
    /// Shares of the machine: what the service and batch used between them, and batch alone.
    pub cpu_use: f64,
    pub batch_use: f64,
    /// What the agent logged, and its status at the end.
    pub log: String,
}

impl Run {
    /// How much longer the p99 is than in `alone`, as a fraction of that.
    pub fn rise_over(&self, alone: &Self) -> f64 {
        self.p99.div_duration_f64(alone.p99) - 1.0
    }
}

/// Each run has a tree, hogs and an agent of its own.
pub fn measure(params: Params) -> Result<Run> {
    measure_in(&params.layout.build()?, params)
}
crate::scenario!(measure);

pub(super) fn measure_in(
    tree: &Tree,
    Params { case, load, seed, requests, .. }: Params,
) -> Result<Run> {
    let Tree { batch, service, .. } = tree;
    let threads = cpus()? * THREADS_PER_CPU;
    let agent = case.protect(batch, service)?;

    let start = now() + LEAD;
    let end = start + load.mean_gap() * requests / threads;
    let server = Actor::spawn(serve, &Schedule { load, seed, threads, start, end }, service)?;
    sleep_until(start);
    let used = || anyhow::Ok([cpu_time(service)?, cpu_time(batch)?]);
    let before = used()?;
    let _hogs = (case != Case::Alone).then(|| Actor::spawn(hogs, &threads, batch)).transpose()?;
    sleep_until(end);
    let after = used()?;
    let share =
        |of: usize| anyhow::Ok((after[of] - before[of]).div_duration_f64((end - start) * cpus()?));

    let mut latencies = server.join()?;
    latencies.sort();
    let permille = |permille: usize| latencies[latencies.len() * permille / 1000];
    let log = agent.map(|agent| anyhow::Ok(agent.log()? + &agent.cli("status")?)).transpose()?;
    Ok(Run {
        requests: latencies.len(),
        p50: permille(500),
        p99: permille(990),
        p999: permille(999),
        cpu_use: share(0)? + share(1)?,
        batch_use: share(1)?,
        log: log.unwrap_or_default(),
    })
}

fn sleep_until(time: Duration) {
    thread::sleep(time.saturating_sub(now()));
}

/// Times are on the monotonic clock.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Schedule {
    load: Load,
    seed: u64,
    threads: u32,
    /// Requests that are due between these two are counted.
    start: Duration,
    end: Duration,
}

/// Returns the latencies. The loop is open: each counts from when its request was due.
fn serve(Schedule { load, seed, threads, start, end }: Schedule) -> Result<Vec<Duration>> {
    prctl::set_timerslack(1)?;
    let answer = |thread: u32| {
        let arrivals = poisson(seed << 16 | u64::from(thread / load.width()), load.mean_gap());
        let dues = arrivals.map(|at| start - LEAD + at).take_while(|due| *due < end);
        let (ready, mut latencies) = (now(), Vec::new());
        for due in dues.skip_while(|due| *due < ready) {
            if due > now() {
                sleep_until(due);
            }
            let finished = work()?;
            latencies.extend((due >= start).then(|| finished - due));
        }
        anyhow::Ok(latencies)
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..threads).map(|it| scope.spawn(move || answer(it))).collect();
        let latencies = threads.into_iter().map(|it| it.join().map_err(|_| anyhow!("a panic"))?);
        let latencies = latencies.collect::<Result<Vec<_>>>()?;
        let requests = latencies.chunks(load.width() as usize).flat_map(|parts| {
            (0..parts[0].len())
                .filter_map(move |request| parts.iter().map(|part| part[request]).max())
        });
        Ok(requests.collect())
    })
}
crate::role!(serve);

/// Uses one request's CPU time, and returns when it finished.
///
/// Emulated CPUs share one instruction a nanosecond, so work is counted in CPU time. Reading that
/// is a scheduling point, so it is read only once the work could be complete.
fn work() -> Result<Duration> {
    let used = || ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from);
    let (total, mut left) = (used()? + REQUEST_TIME, REQUEST_TIME);
    loop {
        let until = now() + left;
        while now() < until {
            burn(1);
        }
        let finished = now();
        left = total.saturating_sub(used()?);
        if left.is_zero() {
            return Ok(finished);
        }
    }
}

/// Keeps this many threads busy, until it is stopped.
pub(crate) fn hogs(threads: u32) -> Result<()> {
    thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| {
                while !actor::stopping() {
                    burn(1000);
                }
            });
        }
        actor::ready();
    });
    Ok(())
}
crate::role!(hogs);

fn a_threaded_service_keeps_its_tail_on_four_cpus() -> Result<()> {
    let run = |case| {
        measure(Params {
            layout: Layout::Sibling,
            case,
            load: Load::Light,
            seed: 1,
            requests: 3000,
        })
    };
    let (alone, control) = (run(Case::Alone)?, run(Case::Nothing)?);
    ensure!(control.rise_over(&alone) > 1.0, "the control shows no harm: {control:?}, {alone:?}");
    let (by_hand, colo) = (run(Case::CpuIdle)?, run(Case::Colo(String::new()))?);
    let rises = [&control, &by_hand, &colo].map(|run| run.rise_over(&alone));
    eprintln!("p99 rose by {rises:.2?} with nothing, cpu.idle and Colo");
    ensure!(colo.rise_over(&alone) < 0.25 && colo.cpu_use > 0.5, "{colo:?}, {alone:?}");
    ensure!(colo.p99 < by_hand.p99, "no better than cpu.idle: {colo:?}, {by_hand:?}");
    Ok(())
}
crate::test!(
    a_threaded_service_keeps_its_tail_on_four_cpus,
    long_on_oldest(),
    virtual_clock(),
    cpus(4)
);
