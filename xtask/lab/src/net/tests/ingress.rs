//! What arrives, and workloads' own limits.

use std::ops::Range;

use anyhow::{Context, Result, ensure};

use super::control::entry;
use super::{ABOVE_CEILING, NEWEST, config, expect};
use crate::fixture::{Agent, Cgroup, Machine, Place, colo};
use crate::net::inbound::{Inbound, Site};
use crate::net::{Family, Load, Path, Port, Time, Trace, UPLINK, Window, ms};
use crate::test;

const LOW_CEILING: &str = "[ingress]\nbatch_max = \"10Mbit\"";
const HELD: Range<f64> = 6.0..13.0;
const FREE: Range<f64> = 27.0..33.0;

impl Inbound {
    /// Checks the Mbit/s that `cgroup` sends and receives of [`ABOVE_CEILING`], both at once.
    fn expect_rates(&self, what: &str, cgroup: &Cgroup, want: [Range<f64>; 2]) -> Result<()> {
        let window = Time::soon().lasting(ms(300));
        let out = self.send(cgroup, ABOVE_CEILING, window)?;
        let back = self.receive(cgroup, ABOVE_CEILING, window)?;
        let ([sent, received], settled) = (want, window.skip(ms(150)));
        expect(&format!("{what}: Mbit/s sent"), out.finish()?.mbit(settled), sent)?;
        expect(&format!("{what}: Mbit/s received"), back.finish()?.mbit(settled), received)
    }
}

fn batch_downloads_leave_the_upstream_queue_short_and_yield() -> Result<()> {
    let inbound = Inbound::new(Site::NatPod, Port::default())?;
    let compete = |when: &str, queue_ms: Range<f64>, online: Range<f64>| {
        let seen = inbound.compete(1, ms(600))?;
        let delay = seen.upstream_p99.context("no probe arrived")?.as_secs_f64() * 1e3;
        expect(&format!("{when}: batch's Mbit/s alone"), seen.rounds[0].borrowed, 75.0..)?;
        expect(&format!("{when}: online's p99 delay in ms"), delay, queue_ms)?;
        expect(&format!("{when}: online's Mbit/s"), seen.rounds[0].online, online)
    };
    compete("no agent", 6.0..100.0, 0.0..55.0)?;
    let _agent = Agent::start_settled(&config(""))?;
    compete("Colo", 0.0..6.0, 65.0..110.0)
}
test!(batch_downloads_leave_the_upstream_queue_short_and_yield, virtual_clock(), kernels(NEWEST));

/// The first agent has ingress off, so it leaves just what one from before that feature does.
fn ingress_is_added_handed_over_and_restored_with_no_gap() -> Result<()> {
    let inbound = Inbound::new(Site::Pod, Port::default())?;
    let Inbound { bed, .. } = &inbound;
    let before = Machine::snapshot()?;
    let config = |more: &str| config(&format!("batch_max = \"10Mbit\"\n{LOW_CEILING}\n{more}"));
    let start = |more| Agent::start_with(&config(more), &["--keep-on-exit"], Place::default());
    start("enabled = false")?.stop()?;

    let window = Time::soon().lasting(ms(3000));
    let load = Load::trains(20).ecn_capable();
    let sent = inbound.send(&bed.batch, load, window)?;
    let to_host =
        Path { family: Family::V6, ..Path::new(&bed.network.receiver, &bed.network.host) };
    let received = to_host.deliver(&bed.batch, None, load, window)?;
    let online = inbound.receive(&bed.online, Load::PROBES, window)?;
    let control = window.start.lasting(ms(100));
    control.end.wait();
    start("")?.stop()?;
    let paced = window.skip(Time::now() - window.start + ms(100));
    paced.start.wait();
    let agent = start("")?;
    ensure!(Time::now() + ms(100) < window.end, "the traffic ended before the hand-over did");

    let (sent, received, online) = (sent.finish()?, received.finish()?, online.finish()?);
    let most = |trace: &Trace, window: Window| {
        window.bins(ms(200)).map(|bin| trace.mbit(bin)).fold(0.0, f64::max)
    };
    expect("with ingress off, batch's Mbit/s received", received.mbit(control), 18.0..)?;
    expect("batch's most Mbit/s sent", most(&sent, window), 6.0..14.0)?;
    expect("batch's most Mbit/s received", most(&received, paced), 6.0..14.0)?;
    expect("marks on what batch received", received.marked(), 100..)?;
    expect("online's lost datagrams", online.lost(), ..=0)?;
    let report = agent.json("net show")?;
    let link = &entry(&report, "links", "name", UPLINK)?["ingress"];
    ensure!(link["state"] == "enforced" && link["batch"]["drops"].as_u64() > Some(0), "{link}");

    agent.kill()?;
    colo("restore")?.success()?;
    before.assert_unchanged()
}
test!(ingress_is_added_handed_over_and_restored_with_no_gap, virtual_clock());

fn a_workload_is_limited_both_ways_with_no_batch_rule() -> Result<()> {
    let inbound = Inbound::new(Site::Pod, Port::default())?;
    let (online, other) = (&inbound.bed.online, &inbound.bed.batch);
    let before = Machine::snapshot()?;
    let config = "[interference]\nenabled = false\n\
                  [[workload]]\ncgroup = \"online\"\nclass = \"online\"\negress = \"10Mbit\"";
    let agent = Agent::start_settled(config)?;
    inbound.expect_rates("by the rule", online, [HELD, FREE])?;
    agent.cli("net limit online --egress none --ingress 10Mbit")?;
    colo("net limit nobody --egress 1Mbit")?.exits(2, &["no workload is called"])?;
    agent.stop()?;

    let agent = Agent::start_settled(config)?;
    inbound.expect_rates("set live, after a restart", online, [FREE, HELD])?;
    inbound.expect_rates("another workload", other, [FREE, FREE])?;
    let report = agent.json("net show")?;
    let row = entry(&report, "workloads", "cgroup", "online")?;
    ensure!(row["ingress_limit_bps"] == 10_000_000 && row["egress_limit_bps"].is_null(), "{row}");
    ensure!(agent.cli("events --workload online")?.contains("set its ingress limit to 10Mbit"));

    agent.cli("off ingress")?;
    inbound.expect_rates("with ingress off", online, [FREE, FREE])?;
    agent.cli("on ingress")?;
    agent.cli("net reset")?;
    inbound.expect_rates("after the reset", online, [HELD, FREE])?;
    agent.stop()?;
    before.assert_unchanged()
}
test!(a_workload_is_limited_both_ways_with_no_batch_rule, virtual_clock(), kernels(NEWEST));
