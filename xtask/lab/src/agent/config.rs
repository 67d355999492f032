//! Config files, good and bad, at start and on reload.

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;

use super::{Host, NETWORK, agent_once, feature, find, is_idle, wait_until_idle};
use crate::{
    fixture::{
        Agent, Cgroup, Machine, Place,
        agent::{CONFIG_FILE, write_config},
        colo, wait_until,
    },
    harness::NEWEST,
    test,
};

fn a_bad_config_exits_2_naming_the_key_the_value_and_the_line() -> Result<()> {
    let host = Host::new()?;
    let before = Machine::snapshot()?;
    for (key, value, more) in [
        ("batch_mim", "10%", ""),
        ("batch_min", "-5Mbit", ""),
        ("batch_max", "100mb", ""),
        ("batch_min", "60%", "batch_max = \"40%\"\n"),
    ] {
        write_config(&format!("{NETWORK}{key} = \"{value}\"\n{more}{}", host.batch.batch_rule()))?;
        agent_once()?.exits(2, &[key, value, "line 4"])?;
        colo(&format!("check {CONFIG_FILE}"))?.exits(2, &[key, value, "line 4"])?;
    }
    write_config(&host.config())?;
    colo(&format!("check {CONFIG_FILE}"))?.success()?;
    before.assert_unchanged()
}
test!(a_bad_config_exits_2_naming_the_key_the_value_and_the_line, kernels(NEWEST));

fn a_bad_reload_changes_nothing() -> Result<()> {
    let host = Host::new()?;
    let agent = host.enforce()?;
    let enforcing = Machine::snapshot()?;

    // The good parts of this file would change both the rate and the classes.
    let good = NETWORK.replace("100Mbit", "50Mbit") + &host.online.batch_rule();
    write_config(&format!("{good}levle = 2\n"))?;
    agent.signal(Signal::SIGHUP)?;
    wait_until("the agent logs the typo", || Ok(agent.log()?.contains("levle")))?;
    colo("reload")?.exits(2, &["levle", "line 7"])?;

    enforcing.assert_unchanged()?;
    ensure!(capacity(&agent)? == Some(100_000_000));
    Ok(())
}
test!(a_bad_reload_changes_nothing, kernels(NEWEST));

fn a_good_reload_applies_and_gives_back_what_it_drops() -> Result<()> {
    let host = Host::new()?;
    let other = Cgroup::with_weight("other", 30)?;
    let before = Machine::snapshot()?;
    let agent = host.enforce()?;

    write_config(&(NETWORK.replace("100Mbit", "50Mbit") + &other.batch_rule()))?;
    agent.signal(Signal::SIGHUP)?;
    wait_until_idle(&other)?;
    ensure!(capacity(&agent)? == Some(50_000_000));
    ensure!(!is_idle(&host.batch) && host.batch.read("cpu.weight")? == "250");

    let unused = "[network]\n[network.link.wire]\nbatch_max = \"1Mbit\"\n";
    write_config(&format!("{unused}{}", other.batch_rule()))?;
    colo("reload")?.exits(0, &["the limits for wire are not in use"])?;

    write_config(&format!(
        "{NETWORK}enabled = false\n[cpu]\nenabled = false\n[memory]\nenabled = false\n{}",
        other.batch_rule()
    ))?;
    agent.cli("reload")?;
    ensure!(feature(&agent, "cpu")?["state"] == "off");
    ensure!(feature(&agent, "network")?["state"] == "off");
    before.assert_unchanged()
}
test!(a_good_reload_applies_and_gives_back_what_it_drops, kernels(NEWEST));

fn capacity(agent: &Agent) -> Result<Option<u64>> {
    Ok(find(&agent.json("net show")?["links"], "name", "uplink")?["capacity_bps"].as_u64())
}

fn a_dry_run_reports_but_changes_nothing() -> Result<()> {
    let host = Host::new()?;
    let before = Machine::snapshot()?;
    let agent = Agent::start_with(&host.config(), &["--dry-run"], Place::default())?;
    let status = agent.json("status")?;
    ensure!(status["mode"] == "dry-run", "{status}");
    ensure!(find(&status["workloads"], "cgroup", "batch")?["class"] == "batch", "{status}");
    host.assert_competes(&host.batch)?;
    before.assert_unchanged()
}
test!(a_dry_run_reports_but_changes_nothing, long_on_oldest());

fn with_no_batch_rule_nothing_changes() -> Result<()> {
    let _host = Host::new()?;
    let before = Machine::snapshot()?;
    let _agent = Agent::start(NETWORK)?;
    before.assert_unchanged()
}
test!(with_no_batch_rule_nothing_changes, kernels(NEWEST));
