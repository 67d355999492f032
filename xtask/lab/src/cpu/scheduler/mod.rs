//! Colo's sched_ext scheduler: what it must give each cgroup, beside what the stock one gives.

mod tests;

use std::{fs, thread, time::Duration};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::{cpu_time, cpus, threaded::hogs};
use crate::{
    agent::feature,
    fixture::{Actor, Agent, Cgroup, Place, agent::batch_rule},
};

pub(crate) const CONFIG: &str = "[cpu]\nscheduler = \"colo\"\n";
const SETTLE: Duration = Duration::from_secs(1);

/// Starts an agent with these rules, and checks that its scheduler runs.
pub(crate) fn start(rules: &str) -> Result<Agent> {
    start_in(rules, Place::default())
}

pub(crate) fn start_in(rules: &str, place: Place) -> Result<Agent> {
    let agent = Agent::start_with(&format!("{CONFIG}{rules}"), &[], place)?.settled()?;
    let state = feature(&agent, "scheduler")?;
    ensure!(state["state"] == "enforced" && is_loaded()?, "{state}");
    Ok(agent)
}

pub(crate) fn is_loaded() -> Result<bool> {
    Ok(fs::read_to_string("/sys/kernel/sched_ext/state")?.trim() == "enabled")
}

/// One cgroup of a [`Trial`].
struct Part {
    name: &'static str,
    /// A file of the cpu controller and its value. With none, it has no controller.
    setting: Option<(&'static str, &'static str)>,
    /// Hogs for each CPU, and their nice value.
    hogs: u32,
    nice: i32,
}

const fn weight(name: &'static str, weight: &'static str, hogs: u32) -> Part {
    Part { name, setting: Some(("cpu.weight", weight)), hogs, nice: 0 }
}

const fn quota(name: &'static str, quota: &'static str, hogs: u32) -> Part {
    Part { name, setting: Some(("cpu.max", quota)), hogs, nice: 0 }
}

/// Hogs in cgroups with settings that the scheduler must obey.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Trial {
    /// On a service, on a parent of two, and on batch.
    Quota,
    /// At two depths, against unequal numbers of threads.
    Weights,
    Nice,
}

impl Trial {
    pub const ALL: [Self; 3] = [Self::Quota, Self::Weights, Self::Nice];

    fn parts(self) -> Vec<Part> {
        match self {
            Self::Quota => vec![
                quota("web", "50000 100000", 1),
                quota("pod", "40000 50000", 0),
                quota("pod/small", "20000 100000", 1),
                weight("pod/rest", "100", 1),
                quota("batch", "30000 100000", 1),
            ],
            Self::Weights => vec![
                weight("light", "100", 0),
                weight("light/one", "100", 3),
                weight("light/three", "300", 1),
                weight("heavy", "200", 2),
            ],
            Self::Nice => vec![
                weight("web", "100", 0),
                Part { name: "web/nice0", setting: None, hogs: 2, nice: 0 },
                Part { name: "web/nice5", setting: None, hogs: 2, nice: 5 },
            ],
        }
    }
}

/// The CPUs that each cgroup with hogs uses, by its name.
pub fn shares(
    (trial, has_scheduler, length): (Trial, bool, Duration),
) -> Result<Vec<(String, f64)>> {
    let _agent = has_scheduler.then(|| start(&batch_rule("batch"))).transpose()?;
    let (mut parents, mut busy) = (Vec::new(), Vec::new());
    for Part { name, setting, hogs, nice } in trial.parts() {
        let cgroup = Cgroup::new(name)?;
        if let Some((file, value)) = setting {
            cgroup.enable("cpu")?;
            cgroup.write(file, value)?;
        }
        match hogs * cpus()? {
            0 => parents.push(cgroup),
            threads => busy.push((Actor::spawn(nice_hogs, &(threads, nice), &cgroup)?, cgroup)),
        }
    }
    busy.iter_mut().try_for_each(|(hogs, _)| hogs.wait_ready())?;
    let cgroups: Vec<_> = busy.iter().map(|(_, cgroup)| cgroup).collect();
    Ok(cgroups.iter().map(|cgroup| cgroup.name().into()).zip(usage(&cgroups, length)?).collect())
}
crate::scenario!(shares);

/// In CPUs, once things have settled.
fn usage(cgroups: &[&Cgroup], length: Duration) -> Result<Vec<f64>> {
    let read = || cgroups.iter().map(|cgroup| cpu_time(cgroup)).collect::<Result<Vec<_>>>();
    thread::sleep(SETTLE);
    let (start, before) = (crate::fixture::now(), read()?);
    thread::sleep(length);
    let span = crate::fixture::now() - start;
    Ok(read()?
        .into_iter()
        .zip(before)
        .map(|(after, before)| (after - before).div_duration_f64(span))
        .collect())
}

fn nice_hogs((threads, nice): (u32, i32)) -> Result<()> {
    // SAFETY: the call takes no pointer.
    ensure!(unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, nice) } == 0, "cannot set nice");
    hogs(threads)
}
crate::role!(nice_hogs);

/// Online work fills every CPU, beside this many batch threads. Returns the CPUs that batch gets, and
/// whether the scheduler is still loaded.
pub fn starve((threads, length): (u32, Duration)) -> Result<(f64, bool)> {
    let (batch, online) =
        (Cgroup::with_weight("batch", 100)?, Cgroup::with_weight("service", 100)?);
    let _agent = start(&batch.batch_rule())?;
    let mut job = Actor::spawn(hogs, &threads, &batch)?;
    job.wait_ready()?;
    let mut service = Actor::spawn(hogs, &(2 * cpus()?), &online)?;
    service.wait_ready()?;
    Ok((usage(&[&batch], length)?[0], is_loaded()?))
}
crate::scenario!(starve);
