//! Machines with isolated CPUs, or with very many.

use std::{thread, time::Duration};

use anyhow::{Context, Result, ensure};

use super::{Layout, probe::total, start_hog, start_measuring};
use crate::{
    agent::{NETWORK, feature, uplink, workload},
    fixture::{field, sh, wait_until},
    harness::Kernel,
    incident::perf_descriptors,
    test,
};

/// The kernel moves nothing to an isolated CPU, so a wait beside one lasts.
const ISOLATED: &str = "isolcpus=1 possible_cpus=384";

fn a_wait_is_batchs_doing_only_while_batch_holds_a_cpu_that_online_may_use() -> Result<()> {
    let tree = Layout::Sibling.build()?;
    let _agent = start_measuring(&tree.batch.batch_rule(), &["--dry-run"], &tree.service)?;
    let online = [start_hog(&tree.service, Some(0))?, start_hog(&tree.service, Some(0))?];
    let blamed = |cpus: &str| {
        for hog in &online {
            sh(format!("taskset -cp {cpus} {}", hog.pid()))?;
        }
        let before = workload(&tree.service)?["delay"].clone();
        thread::sleep(Duration::from_secs(1));
        let after = workload(&tree.service)?["delay"].clone();
        let gain = |cause| anyhow::Ok((total(&after, cause)? - total(&before, cause)?) as f64);
        anyhow::Ok(gain("batch")? / (gain("batch")? + gain("online")?))
    };
    let _batch = start_hog(&tree.batch, Some(1))?;
    let (pinned, free) = (blamed("0")?, blamed("0,1")?);
    ensure!(pinned < 0.05 && free > 0.8, "batch is blamed for {pinned}, and then for {free}");
    // Half of its floor.
    tree.batch.write("cpu.max", "5000 100000")?;
    thread::sleep(Duration::from_secs(1));
    let within_floor = blamed("0,1")?;
    ensure!(within_floor < 0.02, "within its floor, batch is blamed for {within_floor}");
    Ok(())
}
test!(
    a_wait_is_batchs_doing_only_while_batch_holds_a_cpu_that_online_may_use,
    long_on_oldest(),
    virtual_clock(),
    cpus(2),
    boot_args(ISOLATED)
);

fn maps_stay_small_for_384_cpus_and_counters_stay_off_isolated_ones() -> Result<()> {
    ensure!(sh("cat /sys/devices/system/cpu/possible")?.trim() == "0-383");
    crate::fixture::agent::count_software_events()?;
    let (tree, _uplink) = (Layout::Sibling.build()?, uplink()?);
    let config = format!("{NETWORK}{}", tree.batch.batch_rule());
    // What this kernel reports for a map leaves out its copies for each CPU.
    let kernel_kib = || {
        let info = std::fs::read_to_string("/proc/meminfo")?;
        let kinds = ["Percpu", "VmallocUsed", "SUnreclaim"].map(|kind| field(&info, kind));
        kinds.into_iter().sum::<Option<u64>>().context("/proc/meminfo lacks a field")
    };
    let before = kernel_kib()?;
    let agent = start_measuring(&config, &[], &tree.service)?;
    ensure!(feature(&agent, "network")?["state"] == "enforced");
    let mib = (kernel_kib()? - before) as f64 / 1024.0;
    crate::harness::progress(format!("the kernel holds {mib:.1} MiB for the agent"))?;
    ensure!((1.0..32.0).contains(&mib));
    wait_until("the service is counted", || Ok(perf_descriptors(&agent)? >= 2))?;
    thread::sleep(Duration::from_secs(1));
    ensure!(perf_descriptors(&agent)? == 2, "it counts on the isolated CPU");
    Ok(())
}
// Later kernels allow for no more CPUs than the firmware lists.
test!(
    maps_stay_small_for_384_cpus_and_counters_stay_off_isolated_ones,
    virtual_clock(),
    cpus(2),
    boot_args(ISOLATED),
    kernels(&[Kernel::V6_1])
);

fn batch_never_gets_an_isolated_cpu_and_has_all_the_others_after_a_stop() -> Result<()> {
    let tree = Layout::Sibling.build()?;
    tree.service.enable("cpuset")?;
    tree.service.write("cpuset.cpus", 0)?;
    let job = crate::fixture::Actor::spawn(super::work::blocked, &(), &tree.batch)?;
    // Entering a cpuset gave it every CPU. This is the mask that it would inherit from PID 1.
    sh(format!("taskset -cp 0-2 {}", job.pid()))?;
    let cpus = || {
        let status = std::fs::read_to_string(format!("/proc/{}/status", job.pid()))?;
        let list = status.lines().find_map(|it| it.strip_prefix("Cpus_allowed_list:\t"));
        list.map(str::to_owned).context("no list of CPUs")
    };
    let whole = "[[workload]]\ncgroup = 'service'\nclass = 'online'\nwhole_cores = true\n";
    let agent =
        start_measuring(&format!("{whole}{}", tree.batch.batch_rule()), &[], &tree.service)?;
    wait_until("it is confined", || Ok(cpus()? == "1-2"))?;
    agent.stop()?;
    ensure!(cpus()? == "0-2", "after the stop it may use {}", cpus()?);
    Ok(())
}
test!(
    batch_never_gets_an_isolated_cpu_and_has_all_the_others_after_a_stop,
    long(),
    virtual_clock(),
    cpus(4),
    boot_args("isolcpus=3")
);
