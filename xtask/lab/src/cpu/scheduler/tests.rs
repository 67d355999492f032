use std::{fs, time::Duration};

use anyhow::{Result, ensure};

use super::{CONFIG, Trial, is_loaded, shares, start, starve, usage};
use crate::{
    agent::{assert_explained, assert_yields, feature, workload},
    cpu::{
        Layout, start_hog,
        threaded::{Case, Load, Params, hogs, measure},
    },
    fixture::{Actor, Agent, Cgroup, Machine, Undo, agent::batch_rule, colo, sh, wait_until},
    harness::{Kernel, SCHED_EXT},
    test,
};

const SECOND: Duration = Duration::from_secs(1);

fn is_near(value: f64, expected: f64, share: f64) -> bool {
    (value / expected - 1.0).abs() < share
}

fn the_machine_is_full_and_the_service_keeps_its_tail() -> Result<()> {
    let run = |case| {
        measure(Params {
            layout: Layout::Populated,
            case,
            load: Load::Light,
            seed: 1,
            requests: 2000,
        })
    };
    let (alone, control, colo) = (run(Case::Alone)?, run(Case::CpuIdle)?, run(Case::Scheduler)?);
    ensure!(control.rise_over(&alone) > 0.5, "the control shows no harm: {control:?}, {alone:?}");
    ensure!(colo.rise_over(&alone) < 0.1 && colo.cpu_use > 0.95, "{colo:?}, {alone:?}");
    Ok(())
}
test!(
    the_machine_is_full_and_the_service_keeps_its_tail,
    virtual_clock(),
    cpus(4),
    kernels(SCHED_EXT)
);

fn quotas_weights_and_nice_values_hold() -> Result<()> {
    // In CPUs, of four.
    let expected: [&[f64]; 3] =
        [&[0.5, 0.2, 0.6, 0.3], &[1.0 / 3.0, 1.0, 8.0 / 3.0], &[3.01, 0.99]];
    for (trial, expected) in Trial::ALL.into_iter().zip(expected) {
        let got = shares((trial, true, 2 * SECOND))?;
        let is_right =
            got.iter().zip(expected).all(|((_, got), expected)| is_near(*got, *expected, 0.1));
        ensure!(is_right, "{trial:?}: {got:.2?}, and not {expected:.2?}");
    }
    Ok(())
}
test!(quotas_weights_and_nice_values_hold, long(), virtual_clock(), cpus(4), kernels(SCHED_EXT));

fn batch_shares_by_level_and_keeps_one_floor() -> Result<()> {
    let (floor, is_loaded) = starve((8, 2 * SECOND))?;
    ensure!(is_near(floor, 0.1, 0.2) && is_loaded, "batch got {floor} CPUs");

    let jobs = [Cgroup::new("low")?, Cgroup::new("high")?];
    let _agent =
        start(&format!("{}level = 1\n{}level = 4\n", batch_rule("low"), batch_rule("high")))?;
    let _hogs = [Actor::spawn(hogs, &12, &jobs[0])?, Actor::spawn(hogs, &6, &jobs[1])?];
    let used = usage(&jobs.each_ref(), 2 * SECOND)?;
    ensure!(is_near(used[0], 0.8, 0.2) && is_near(used[1], 3.2, 0.1), "{used:?}");
    Ok(())
}
test!(batch_shares_by_level_and_keeps_one_floor, virtual_clock(), cpus(4), kernels(SCHED_EXT));

/// At the floor, each of these threads would wait longer than the kernel's watchdog allows.
fn a_starved_crowd_does_not_trip_the_watchdog() -> Result<()> {
    let (floor, is_loaded) = starve((1000, 50 * SECOND))?;
    ensure!(is_near(floor, 0.1, 0.3) && is_loaded, "batch got {floor} CPUs; loaded: {is_loaded}");
    Ok(())
}
test!(
    a_starved_crowd_does_not_trip_the_watchdog,
    virtual_clock(),
    cpus(2),
    kernels(SCHED_EXT),
    long(),
    timeout(900)
);

fn it_outlives_a_killed_agent_until_it_is_restored() -> Result<()> {
    let (batch, web) = (Cgroup::with_weight("batch", 100)?, Cgroup::with_weight("web", 100)?);
    let before = Machine::snapshot()?;
    web.write("cpu.max", "50000 100000")?;
    let agent = start(&batch.batch_rule())?;
    let service = Actor::spawn(hogs, &4, &web)?;
    wait_until("throttling is reported", || {
        Ok(workload(&web)?["throttled"]["total_ns"].as_u64() > Some(0))
    })?;
    agent.kill()?;
    ensure!(is_near(usage(&[&web], SECOND)?[0], 0.5, 0.15), "the quota lapsed on an idle machine");
    drop(service);

    // An upgrade.
    let agent = start(&batch.batch_rule())?;
    ensure!(agent.log()?.contains("unloaded Colo's CPU scheduler"), "{}", agent.log()?);
    agent.kill()?;
    colo("restore --transient")?.success()?;
    ensure!(is_loaded()?, "the clean-up after a crash unloaded it");
    colo("restore")?.success()?;
    ensure!(!is_loaded()?, "`colo restore` left it");
    web.write("cpu.max", "max 100000")?;
    before.assert_unchanged()
}
test!(
    it_outlives_a_killed_agent_until_it_is_restored,
    virtual_clock(),
    cpus(4),
    kernels(SCHED_EXT)
);

fn a_cpu_goes_and_comes_back_with_no_agent() -> Result<()> {
    let (batch, web) = (Cgroup::with_weight("batch", 100)?, Cgroup::with_weight("web", 100)?);
    web.write("cpu.max", "10000 100000")?;
    start(&batch.batch_rule())?.kill()?;
    let _pinned =
        (start_hog(&batch, Some(1))?, start_hog(&batch, Some(1))?, start_hog(&web, Some(1))?);
    let _free = Actor::spawn(hogs, &4, &batch)?;
    for (state, cpus) in [(0, 1.0), (1, 2.0), (0, 1.0), (1, 2.0)] {
        sh(format!("echo {state} > /sys/devices/system/cpu/cpu1/online"))?;
        let used: f64 = usage(&[&web, &batch], SECOND / 2)?.iter().sum();
        ensure!(is_near(used, cpus, 0.25) && is_loaded()?, "{used} CPUs of {cpus} are used");
    }
    colo("restore")?.success().map(drop)
}
test!(a_cpu_goes_and_comes_back_with_no_agent, kernels(SCHED_EXT));

/// Neither an exit nor time at real-time priority may leave a debt that is never repaid.
fn a_limited_cgroup_goes_on_after_real_time_and_its_processes_can_exit() -> Result<()> {
    let (batch, web) = (Cgroup::with_weight("batch", 100)?, Cgroup::with_weight("web", 100)?);
    let _agent = start(&batch.batch_rule())?;
    let mut large = Actor::spawn(crate::soak::work::hold, &200, &web)?;
    large.wait_ready()?;
    let _hog = start_hog(&web, None)?;
    web.write("cpu.max", "5000 100000")?;
    let threads = web.read("cgroup.threads")?.replace('\n', " ");
    sh(format!(
        "for t in {threads}; do chrt -f -p 1 $t; done; sleep 1; for t in {threads}; do chrt -o -p 0 $t; done"
    ))?;
    let used = usage(&[&web], SECOND)?[0];
    ensure!(is_near(used, 0.05, 0.3), "it uses {used} CPUs");
    web.write("cgroup.kill", 1)?;
    wait_until("they have exited", || Ok(web.stat("cgroup.events", "populated")? == 0))
}
test!(
    a_limited_cgroup_goes_on_after_real_time_and_its_processes_can_exit,
    virtual_clock(),
    cpus(4),
    kernels(SCHED_EXT),
    long()
);

fn after_an_ejection_the_stock_means_take_over() -> Result<()> {
    let tree = Layout::Sibling.build()?;
    let agent = start(&tree.batch.batch_rule())?;
    fs::write("/proc/sysrq-trigger", "S")?;
    wait_until("the agent knows", || Ok(feature(&agent, "scheduler")?["state"] == "degraded"))?;
    assert_explained(&feature(&agent, "scheduler")?, "sysrq")?;
    ensure!(agent.cli("events")?.contains("sysrq") && !is_loaded()?, "{}", agent.log()?);
    ensure!(tree.batch.read("cpu.idle")? == "1", "batch is not idle");
    crate::cpu::wait_until_measured(&tree.service)?;
    let both = (Actor::spawn(hogs, &4, &tree.batch)?, Actor::spawn(hogs, &8, &tree.service)?);
    let used = usage(&[&tree.batch], SECOND / 2)?[0];
    ensure!(used < 0.4, "batch got {used} CPUs");
    drop(both);

    for (command, is_expected) in [("reload", true), ("off", false), ("on", true)] {
        agent.cli(command)?;
        ensure!(is_loaded()? == is_expected, "after `colo {command}`: {}", agent.log()?);
    }
    agent.kill()?;
    colo("off")?.success()?;
    ensure!(!is_loaded()?, "`colo off` with no agent left it");
    Ok(())
}
test!(after_an_ejection_the_stock_means_take_over, virtual_clock(), cpus(4), kernels(SCHED_EXT));

fn it_is_loaded_only_when_asked_for_and_never_over_another() -> Result<()> {
    let batch = Cgroup::new("batch")?;
    let config = format!("{CONFIG}{}", batch.batch_rule());
    let check = |agent: Agent, word: &str| {
        ensure!(!agent.log()?.contains("loaded Colo's"), "{}", agent.log()?);
        assert_explained(&feature(&agent, "scheduler")?, word)
    };
    check(Agent::start(&batch.batch_rule())?, "the kernel's own")?;
    check(
        Agent::start_with(&config, &["--dry-run"], crate::fixture::Place::default())?,
        "dry run",
    )?;
    ensure!(!is_loaded()?, "it is loaded");
    let _cover =
        Undo::after("mount -t tmpfs none /sys/kernel/sched_ext", "umount /sys/kernel/sched_ext")?;
    sh("cd /sys/kernel/sched_ext; mkdir root; echo lavd > root/ops; echo enabled > state")?;
    check(Agent::start(&config)?, "lavd")
}
test!(
    it_is_loaded_only_when_asked_for_and_never_over_another,
    virtual_clock(),
    cpus(4),
    kernels(SCHED_EXT)
);

fn a_kernel_without_sched_ext_keeps_the_stock_means() -> Result<()> {
    let tree = Layout::Sibling.build()?;
    let agent = Agent::start_settled(&format!("{CONFIG}{}", tree.batch.batch_rule()))?;
    assert_explained(&feature(&agent, "scheduler")?, "no sched_ext")?;
    ensure!(agent.cli("doctor")?.contains("no sched_ext"), "the doctor does not say so");
    assert_yields(&tree.batch, &tree.service)
}
test!(a_kernel_without_sched_ext_keeps_the_stock_means, virtual_clock(), kernels(&[Kernel::V6_1]));

/// Two caches of two cores, each with two threads.
fn batch_leaves_whole_cores_and_work_spreads_over_caches() -> Result<()> {
    let (batch, web, db) = (Cgroup::new("batch")?, Cgroup::new("web")?, Cgroup::new("db")?);
    let whole = "[[workload]]\ncgroup = 'db'\nclass = 'online'\nwhole_cores = true\n";
    let _agent = start(&format!("{whole}{}", batch.batch_rule()))?;
    let _job = Actor::spawn(hogs, &12, &batch)?;
    // The service, its hogs, and the CPUs that it and batch then use.
    for (service, threads, expected) in
        [(&web, 1, [1.0, 7.0]), (&db, 1, [1.0, 6.0]), (&web, 7, [7.0, 1.0])]
    {
        let _service = Actor::spawn(hogs, &threads, service)?;
        let used = usage(&[service, &batch], SECOND / 2)?;
        let is_right =
            used.iter().zip(expected).all(|(used, expected)| (used - expected).abs() < 0.25);
        ensure!(is_right, "{threads} of {}: {used:.2?}", service.name());
    }
    Ok(())
}
test!(
    batch_leaves_whole_cores_and_work_spreads_over_caches,
    long(),
    virtual_clock(),
    cpus(8),
    topology("sockets=2,cores=2,threads=2"),
    kernels(SCHED_EXT)
);
