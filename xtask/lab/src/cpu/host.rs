//! What Colo changes outside batch's own cgroups, and only for as long as it helps.

use std::fs;

use anyhow::{Result, ensure};

use super::{Layout, start_hog, start_measuring, threaded::hogs, work};
use crate::{
    agent::{assert_competes, assert_explained, assert_yields, feature, throughout},
    fixture::{
        Actor, Agent, Cgroup, Machine, SCHED_FEATURES, Undo, WRITEBACK_CPUS, agent::write_config,
        colo, sh, wait_until,
    },
    harness::NEWEST,
    test,
};

fn searches() -> Result<bool> {
    Ok(fs::read_to_string(SCHED_FEATURES)?.contains("NO_SIS_UTIL"))
}

fn the_idle_search_is_on_only_while_batch_shares_a_machine_with_room() -> Result<()> {
    let tree = Layout::Sibling.build()?;
    let (before, rule) = (Machine::snapshot()?, tree.batch.batch_rule());
    let agent = start_measuring(&rule, &[], &tree.service)?;
    ensure!(!searches()?, "it was set without batch");
    let hog = start_hog(&tree.batch, None)?;
    wait_until("it is set", searches)?;
    wait_until("status names it", || Ok(agent.cli("status --verbose")?.contains("NO_SIS_UTIL")))?;

    let online = Actor::spawn(hogs, &8, &tree.service)?;
    wait_until("online fills the machine", || Ok(!searches()?))?;
    drop(online);
    wait_until("there is room again", searches)?;
    drop(hog);
    wait_until("batch has gone", || Ok(!searches()?))?;

    let _hog = start_hog(&tree.batch, None)?;
    for (setting, is_set) in [(true, true), (false, false), (true, true)] {
        write_config(&format!("[interference]\nidle_search = {setting}\n{rule}"))?;
        agent.cli("reload")?;
        wait_until("the config holds", || Ok(searches()? == is_set))?;
    }
    agent.kill()?;
    wait_until("the guard undoes it", || Ok(!searches()?))?;
    colo("restore")?.success()?;
    before.assert_unchanged()
}
test!(
    the_idle_search_is_on_only_while_batch_shares_a_machine_with_room,
    long(),
    virtual_clock(),
    cpus(4)
);

fn without_debugfs_or_under_sched_ext_status_says_so() -> Result<()> {
    let cover =
        |path: &str| Undo::after(format!("mount -t tmpfs tmpfs {path}"), format!("umount {path}"));
    let tree = Layout::Sibling.build()?;
    let _hog = start_hog(&tree.batch, None)?;
    let hidden = (cover("/sys/kernel/debug")?, cover("/sys/kernel/sched_ext")?);
    // These files stand in for a scheduler.
    sh("cd /sys/kernel/sched_ext; mkdir root; echo lavd > root/ops; echo enabled > state")?;
    let agent = start_measuring(&tree.batch.batch_rule(), &[], &tree.service)?;
    assert_explained(&feature(&agent, "interference")?, "debugfs is not mounted")?;
    assert_explained(&feature(&agent, "cpu")?, "lavd")?;
    ensure!(sh("ls /sys/kernel/debug")?.is_empty(), "the agent mounted debugfs");
    drop(hidden);
    wait_until("it finds debugfs", searches)
}
test!(without_debugfs_or_under_sched_ext_status_says_so, virtual_clock(), cpus(4), kernels(NEWEST));

fn kernel_threads_follow_batch_only_if_asked() -> Result<()> {
    let tree = Layout::Sibling.build()?;
    let masks = || {
        let khugepaged = sh("taskset -p $(grep -lx khugepaged /proc/[0-9]*/comm | cut -d/ -f3)")?;
        let khugepaged = khugepaged.split_whitespace().last().unwrap_or_default().to_owned();
        anyhow::Ok([fs::read_to_string(WRITEBACK_CPUS)?.trim().to_owned(), khugepaged])
    };
    let thp = "/sys/kernel/mm/transparent_hugepage/enabled";
    let _khugepaged = Undo::after(format!("echo madvise > {thp}"), "true")?;
    let agent = start_measuring(&tree.batch.batch_rule(), &[], &tree.service)?;
    let _work = (start_hog(&tree.batch, None)?, start_hog(&tree.service, Some(0))?);
    wait_until("two CPUs are free", || {
        Ok(tree.batch.read("cpuset.cpus").is_ok_and(|it| it == "2-3"))
    })?;
    ensure!(masks()? == ["f", "f"], "{:?}", masks()?);

    let rule = tree.batch.batch_rule();
    write_config(&format!("[interference]\nconfine_kernel_threads = true\n{rule}"))?;
    agent.cli("reload")?;
    wait_until("they follow batch", || Ok(masks()? == ["c", "c"]))?;
    agent.kill()?;
    wait_until("the guard frees them", || Ok(masks()? == ["f", "f"]))?;
    colo("restore")?.success().map(drop)
}
test!(kernel_threads_follow_batch_only_if_asked, long(), virtual_clock(), cpus(4),);

fn a_parent_has_the_least_weight_only_while_all_its_processes_are_batch() -> Result<()> {
    let tree = Layout::Mixed.build()?;
    let weight = || tree.batch.read("../cpu.weight");
    assert_competes(&tree.batch, &tree.service)?;
    let config = format!("[interference]\ntolerance = '100%'\n{}", tree.batch.batch_rule());
    let agent = Agent::start(&config)?;
    wait_until("it is lowered", || Ok(weight()? == "1"))?;
    assert_yields(&tree.batch, &tree.service)?;

    let newcomer = Cgroup::new("shared.slice/newcomer")?;
    let _sleeper = Actor::spawn(work::sleeper, &(), &newcomer)?;
    wait_until("it is given back", || Ok(weight()? == "100"))?;
    throughout(
        "the parent has its weight",
        || weight().is_ok_and(|it| it == "100"),
        || agent.stop(),
    )
}
test!(a_parent_has_the_least_weight_only_while_all_its_processes_are_batch, virtual_clock());
