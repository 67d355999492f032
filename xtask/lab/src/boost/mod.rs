//! A bursty service under a quota of its own, with and without burst and turbo.

mod tests;

use std::{thread, time::Duration};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::{
    cpu::{burn, start_hog},
    fixture::{Actor, Agent, Cgroup, now},
};

/// A quarter of a CPU.
const QUOTA: &str = "25000 100000";
/// With requests of 5 to 45 ms, the service uses half of its quota on average.
const MEAN_GAP: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Case {
    Nothing,
    Burst,
    Turbo,
    Both,
    /// As `Both`, on a CPU that batch fills.
    BesideBatch,
}

impl Case {
    fn config(self) -> Option<String> {
        let (burst, turbo) = ("burst = \"50%\"\n", "turbo = 2\n");
        let keys = match self {
            Self::Nothing => return None,
            Self::Burst => burst.into(),
            Self::Turbo => turbo.into(),
            Self::Both => [burst, turbo].concat(),
            Self::BesideBatch => {
                [burst, turbo, &crate::fixture::agent::batch_rule("batch")].concat()
            }
        };
        Some(format!("[cpu]\n{keys}"))
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Requests {
    pub seed: u64,
    pub seconds: u64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Run {
    pub throttled: Duration,
    pub p95: Duration,
}

/// The same limit on a pod and on its container, as the kubelet sets it.
struct Pod {
    container: Cgroup,
    pod: Cgroup,
}

impl Pod {
    fn new() -> Result<Self> {
        let pod = Cgroup::with_weight("pod", 100)?;
        let this = Self { container: Cgroup::with_weight("pod/app", 100)?, pod };
        this.cgroups().into_iter().try_for_each(|cgroup| cgroup.write("cpu.max", QUOTA))?;
        Ok(this)
    }

    fn cgroups(&self) -> [&Cgroup; 2] {
        [&self.pod, &self.container]
    }

    fn serve(&self, requests: Requests) -> Result<Run> {
        let throttled = || -> Result<u64> {
            self.cgroups().iter().map(|cgroup| cgroup.stat("cpu.stat", "throttled_usec")).sum()
        };
        let before = throttled()?;
        let p95 = Actor::spawn(service, &requests, &self.container)?.join()?;
        Ok(Run { throttled: Duration::from_micros(throttled()? - before), p95 })
    }
}

/// Needs one CPU on the virtual clock. The run includes the time that Colo takes to notice.
pub fn measure((case, requests): (Case, Requests)) -> Result<Run> {
    // One limit, since the times of two that throttle at once would be counted twice.
    let (pod, batch) = (Pod::new()?, Cgroup::with_weight("batch", 100)?);
    pod.pod.write("cpu.max", "max")?;
    let _hog = (case == Case::BesideBatch).then(|| start_hog(&batch, None)).transpose()?;
    let _agent = case.config().map(|config| Agent::start(&config)).transpose()?;
    pod.serve(requests)
}
crate::scenario!(measure);

/// Serves Poisson arrivals in order, and returns the 95th percentile of latency from when each was
/// due.
fn service(Requests { seed, seconds }: Requests) -> Result<Duration> {
    let (mut random, start) = (fastrand::Rng::with_seed(seed), now());
    let (mut due, mut latencies) = (start, Vec::new());
    while due < start + Duration::from_secs(seconds) {
        due += MEAN_GAP.mul_f64(-(1.0 - random.f64()).ln());
        thread::sleep(due.saturating_sub(now()));
        burn(random.u32(5000..45_000));
        latencies.push(now() - due);
    }
    latencies.sort();
    Ok(latencies[latencies.len() * 95 / 100])
}
crate::role!(service);
