//! Who is suppressed, among guilty and innocent batch.

use std::{collections::BTreeSet, thread, time::Duration};

use anyhow::{Result, ensure};
use nix::{
    sched::{sched_getaffinity, sched_setaffinity},
    unistd::Pid,
};
use serde::{Deserialize, Serialize};

use super::{Layout, start_hog, start_measuring, work};
use crate::{
    agent::workload,
    fixture::{Actor, Cgroup, Machine, agent::batch_rule, agent::colo_json, colo, now, wait_until},
};

pub const GUILTY: &str = "shared.slice/batch";

#[derive(Debug, Serialize, Deserialize)]
pub struct Verdicts {
    /// Whose cores or quota were taken while the guilty one ran, and how soon.
    pub beside_guilty: BTreeSet<String>,
    pub reaction: Duration,
    /// The share of its time that the service waited behind batch: before that, and after.
    pub waiting: [f64; 2],
    /// Whose were taken while the service only held itself back, and the share that it waited.
    pub self_inflicted: (BTreeSet<String>, f64),
}

/// Watches each case for `seconds`. The service is pinned to CPU 0. With one CPU the suppression is a
/// quota, and with two it is the other CPU.
pub fn trial((seconds, settings): (u64, String)) -> Result<Verdicts> {
    let has_two = super::cpus()? > 1;
    let tree = Layout::Populated.build()?;
    if has_two {
        // A parent's weight is split among the CPUs that it runs on. With half of 100 it would take
        // little more than the service leaves, and preemption kicks alone would end the harm.
        tree.batch.write("../cpu.weight", 1000)?;
    }
    // Two hogs on one CPU share a parent. Side by side they do harm, which `stalls` counts.
    let jobs = Cgroup::with_weight("jobs", 100)?;
    let ranked = Cgroup::with_weight(if has_two { "ranked" } else { "jobs/ranked" }, 100)?;
    // On a CPU of its own where there is one, and otherwise where its rank holds.
    let elsewhere = Cgroup::with_weight(
        if has_two { "shared.slice/elsewhere" } else { "jobs/elsewhere" },
        100,
    )?;
    let asleep = Cgroup::with_weight("shared.slice/asleep", 100)?;
    // The innocent are at the level that yields first.
    let innocent =
        [&jobs, &ranked, &elsewhere, &asleep].map(|it| batch_rule(it.name()) + "level = 1\n");
    let before = Machine::snapshot()?;
    let agent = start_measuring(
        &(settings + &innocent.concat() + &tree.batch.batch_rule()),
        &[],
        &tree.service,
    )?;
    // While it is still starting it is not asleep, and can really hold the service up.
    let mut sleeper = Actor::spawn(work::sleeper, &(), &asleep)?;
    sleeper.wait_ready()?;
    let _innocent =
        (start_hog(&ranked, Some(0))?, start_hog(&elsewhere, Some(has_two.into()))?, sleeper);
    // Pinned from birth: starting up on the other CPU, it would really wait behind `elsewhere`.
    let anywhere = sched_getaffinity(Pid::from_raw(0))?;
    work::pin(Some(0))?;
    let mut service = Actor::spawn(work::pulse, &(Some(0), 10), &tree.service)?;
    sched_setaffinity(Pid::from_raw(0), &anywhere)?;
    service.wait_ready()?;
    // The share of the time that the service waits for a cause while `meanwhile` runs, and that time.
    let waiting = |cause: &str, meanwhile: &mut dyn FnMut() -> Result<()>| {
        let total = || super::probe::total(&workload(&tree.service)?["delay"], cause);
        let (first, start) = (total()?, now());
        meanwhile()?;
        let length = now() - start;
        anyhow::Ok((Duration::from_nanos(total()? - first).div_duration_f64(length), length))
    };
    let mut rest = || {
        thread::sleep(Duration::from_secs(seconds));
        Ok(())
    };

    // The tolerance is a share of what the service runs. On two CPUs the clock is real and noisy,
    // so the service must run enough for that share to cover a few ticks.
    tree.service.write("cpu.max", if has_two { "25000 100000" } else { "5000 100000" })?;
    let (throttled, _) = waiting("quota", &mut rest)?;
    let self_inflicted = (restrained()?, throttled);
    tree.service.write("cpu.max", "max")?;

    let is_confined = || match has_two {
        true => tree.batch.read("cpuset.cpus").is_ok_and(|cpus| cpus == "1"),
        false => tree.batch.read("cpu.max").is_ok_and(|quota| !quota.starts_with("max")),
    };
    let mut guilty = Vec::new();
    let (harm, reaction) = waiting("batch", &mut || {
        guilty.extend([start_hog(&tree.batch, Some(0))?, start_hog(&tree.batch, Some(0))?]);
        wait_until("the guilty one is suppressed", || Ok(is_confined()))
    })?;
    let waiting = [harm, waiting("batch", &mut rest)?.0];
    let beside_guilty = restrained()?;
    let has_quota = !tree.batch.read("cpu.max")?.starts_with("max");
    ensure!(
        is_confined() && has_quota != has_two,
        "a confinement that works was not the last step"
    );

    agent.kill()?;
    wait_until("the guard lifts the measures", || Ok(!is_confined()))?;
    colo("restore")?.success()?;
    let pinned = sched_getaffinity(Pid::from_raw(service.pid().try_into()?))?;
    ensure!(!pinned.is_set(1)?, "the service has lost its own affinity");
    before.assert_unchanged()?;
    Ok(Verdicts { beside_guilty, reaction, waiting, self_inflicted })
}
crate::scenario!(trial);

/// The workloads that have ever been confined, throttled or paused.
fn restrained() -> Result<BTreeSet<String>> {
    let events = colo_json("events")?;
    let events = events["events"].as_array().cloned().unwrap_or_default();
    ensure!(!events.is_empty(), "there is no record");
    let is_restraint =
        |text: &str| ["confined", "throttled", "paused"].iter().any(|it| text.starts_with(it));
    let restraints =
        events.iter().filter(|event| event["message"].as_str().is_some_and(is_restraint));
    Ok(restraints.filter_map(|event| Some(event["workload"].as_str()?.to_owned())).collect())
}

fn only_the_guilty_are_suppressed_and_a_crash_lifts_it() -> Result<()> {
    // Under emulation on the real clock, even a prompt preemption takes long enough to be blamed.
    let verdicts = trial((1, "[interference]\ntolerance = '10%'\n".into()))?;
    let Verdicts {
        beside_guilty, waiting: [before, after], self_inflicted: (blamed, waited), ..
    } = &verdicts;
    ensure!(*before > 0.1, "the control shows no harm: {verdicts:?}");
    ensure!(beside_guilty.iter().eq([GUILTY]) && *after < before / 4.0, "{verdicts:?}");
    ensure!(blamed.is_empty() && *waited > 0.2, "{verdicts:?}");
    Ok(())
}
crate::test!(only_the_guilty_are_suppressed_and_a_crash_lifts_it);

fn on_one_cpu_only_the_guilty_are_throttled() -> Result<()> {
    let verdicts = trial((1, String::new()))?;
    let Verdicts { beside_guilty, waiting: [before, after], self_inflicted: (blamed, _), .. } =
        &verdicts;
    ensure!(
        beside_guilty.iter().eq([GUILTY]) && blamed.is_empty() && after < before,
        "{verdicts:?}"
    );
    Ok(())
}
crate::test!(on_one_cpu_only_the_guilty_are_throttled, virtual_clock());

fn batch_keeps_off_the_cores_of_a_service_that_wants_them_whole() -> Result<()> {
    let tree = Layout::Sibling.build()?;
    tree.service.enable("cpuset")?;
    let rule = "[[workload]]\ncgroup = 'service'\nclass = 'online'\nwhole_cores = true\n";
    let hog = start_hog(&tree.batch, None)?;
    let may_use = |cpu| {
        Ok::<_, anyhow::Error>(
            sched_getaffinity(Pid::from_raw(hog.pid().try_into()?))?.is_set(cpu)?,
        )
    };
    let agent = crate::fixture::Agent::start(&(tree.batch.batch_rule() + rule))?;
    ensure!(may_use(0)?, "batch was confined for a service that may run anywhere");
    colo("status --verbose")?.exits(0, &["service wants whole cores", "AllowedCPUs"])?;

    tree.service.write("cpuset.cpus", 0)?;
    wait_until("batch is off CPU 0", || Ok(!may_use(0)? && may_use(1)?))?;
    agent.cli("off interference")?;
    ensure!(may_use(0)?, "`colo off` left batch confined");
    ensure!(workload(&tree.service)?["delay"].is_null(), "`colo off` left the probe");
    Ok(())
}
crate::test!(
    batch_keeps_off_the_cores_of_a_service_that_wants_them_whole,
    kernels(crate::harness::NEWEST)
);
