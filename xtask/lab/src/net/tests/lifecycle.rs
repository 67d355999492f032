//! How pacing is attached, and that it outlives the agent.

use anyhow::{Result, ensure};

use super::config;
use super::control::entry;
use super::{ABOVE_CEILING, Bed, LOW_CEILING, expect};
use crate::fixture::{Agent, colo, sh};
use crate::harness::{Kernel, NEWEST};
use crate::net::{Aggressor, Load, Time, UPLINK, ms};
use crate::test;

fn protection_outlives_a_killed_agent() -> Result<()> {
    let bed = Bed::new()?;
    let round = || bed.compete(Aggressor::Flood.load(), Load::udp(70));
    Agent::start_settled(&config(""))?.kill()?;
    round()?.expect_protected("after SIGKILL")?;

    let successor = Agent::start_settled(&config(""))?;
    round()?.expect_protected("after adoption")?;

    successor.kill()?;
    colo("restore")?.success()?;
    round()?.expect_harmed("after `colo restore`")
}
test!(protection_outlives_a_killed_agent, virtual_clock());

fn a_new_agent_adopts_pacing_with_no_gap() -> Result<()> {
    let bed = Bed::new()?;
    let agent = Agent::start_settled(&config(LOW_CEILING))?;
    let window = Time::soon().lasting(ms(2000));
    let batch = bed.out().send(&bed.batch, ABOVE_CEILING, window)?;
    let online = bed.out().send(&bed.online, Load::PROBES, window)?;
    (window.start + ms(100)).wait();
    agent.kill()?;
    let _successor = Agent::start(&config(LOW_CEILING))?;
    ensure!(Time::now() + ms(100) < window.end, "the traffic ended before the adoption did");

    let batch = batch.finish()?;
    let most = window.bins(ms(20)).map(|bin| batch.mbit(bin)).fold(0.0, f64::max);
    expect("batch's most Mbit/s over 20 ms", most, 6.0..16.0)?;
    expect("online's lost datagrams", online.finish()?.lost(), ..=0)
}
test!(a_new_agent_adopts_pacing_with_no_gap, virtual_clock());

fn expect_attached_by(hook: &str) -> Result<()> {
    let bed = Bed::new()?;
    let agent = Agent::start_settled(&config(LOW_CEILING))?;
    let report = agent.json("net show")?;
    let link = entry(&report, "links", "name", UPLINK)?;
    ensure!(link["attach"] == hook && link["state"] == "enforced", "expected {hook}: {link}");

    let qdiscs = sh(format!("tc qdisc show dev {UPLINK}"))?;
    ensure!(qdiscs.contains("qdisc fq "), "no fq on the uplink: {qdiscs}");
    ensure!(qdiscs.contains("clsact") == (hook == "clsact"), "expected {hook}: {qdiscs}");
    bed.expect_classified(hook, bed.out())
}

fn attaches_by_tcx() -> Result<()> {
    expect_attached_by("tcx")
}
test!(attaches_by_tcx, virtual_clock(), kernels(NEWEST));

fn attaches_by_clsact_without_tcx() -> Result<()> {
    expect_attached_by("clsact")
}
test!(attaches_by_clsact_without_tcx, virtual_clock(), kernels(&[Kernel::V6_1]));
