//! Each thing that can be wrong with the host or the caller gets a clear message.

use std::{fs, os::unix::process::CommandExt, process::Command};

use anyhow::{Result, ensure};

use super::{Host, agent_once, assert_explained, feature, has_fq, is_idle, wait_until_idle};
use crate::{
    fixture::{Agent, Cgroup, Machine, Output, Undo, agent::STATE_DIR, colo, wait_until},
    harness::NEWEST,
    net::{self, Load, Network, Path, Port, Time, ms},
    test,
};

const NOBODY: u32 = 65534;

fn without_an_agent_doctor_works_and_status_exits_1() -> Result<()> {
    let _host = Host::new()?;
    let before = Machine::snapshot()?;
    colo("status")?.exits(1, &["agent"])?;
    colo("doctor")?.exits(0, &["cpu", "fq"])?;
    before.assert_unchanged()
}
test!(without_an_agent_doctor_works_and_status_exits_1);

fn a_second_agent_is_turned_away() -> Result<()> {
    let host = Host::new()?;
    let agent = host.enforce()?;
    let enforcing = Machine::snapshot()?;
    agent_once()?.exits(1, &["agent", &agent.pid().to_string()])?;

    // The lock is for the node, whatever paths the second agent is given.
    let elsewhere = ["--socket", "/tmp/second.sock", "--state-dir", "/tmp/second"];
    Output::of(Command::new("colo-agent").args(elsewhere))?.exits(1, &["agent"])?;
    ensure!(agent.json("status")?["pid"] == agent.pid());
    enforcing.assert_unchanged()
}
test!(a_second_agent_is_turned_away, kernels(NEWEST));

fn a_caller_who_is_not_root_can_look_but_not_change() -> Result<()> {
    let as_nobody = |program: &str, args: &str| {
        Output::of(Command::new(program).args(args.split_whitespace()).uid(NOBODY).gid(NOBODY))
    };
    let host = Host::new()?;
    as_nobody("colo-agent", "")?.exits(1, &["root"])?;

    let agent = host.enforce()?;
    let enforcing = Machine::snapshot()?;
    as_nobody("colo", "status")?.success()?;
    for change in ["class set online batch", "net set --batch-max 50%", "net reset", "reload"] {
        as_nobody("colo", change)?.exits(1, &["root"])?;
    }
    ensure!(agent.json("status")?["overrides"] == serde_json::json!([]));
    agent.kill()?;
    as_nobody("colo", "restore")?.exits(1, &["root"])?;
    enforcing.assert_unchanged()?;
    colo("restore")?.exits(0, &[])
}
test!(a_caller_who_is_not_root_can_look_but_not_change, kernels(NEWEST));

/// Checks that `colo doctor` has a failing check that blames `cause`, and still exits with 0.
fn assert_doctor_blames(cause: &str) -> Result<()> {
    let report: serde_json::Value = serde_json::from_str(&colo("doctor --json")?.success()?)?;
    let mut checks = report["checks"].as_array().into_iter().flatten();
    ensure!(checks.any(|check| assert_explained(check, cause).is_ok()), "no `{cause}` in {report}");
    Ok(())
}

fn a_machine_without_resctrl_says_so() -> Result<()> {
    let batch = Cgroup::new("batch")?;
    let agent = Agent::start(&batch.batch_rule())?;
    let cache = feature(&agent, "cache")?;
    ensure!(cache["state"] == "unsupported", "{cache}");
    assert_explained(&cache, "resctrl")?;
    assert_doctor_blames("resctrl")
}
test!(a_machine_without_resctrl_says_so, kernels(NEWEST));

fn a_kernel_without_fq_still_gets_cpu_priority() -> Result<()> {
    let _no_fq = super::without_fq()?;
    let host = Host::new()?;
    let before = Machine::snapshot()?;
    assert_doctor_blames("fq")?;

    let agent = Agent::start(&host.config())?;
    assert_explained(&feature(&agent, "network")?, "fq")?;
    host.assert_yields(&host.batch)?;
    agent.stop()?;
    before.assert_unchanged()
}
test!(a_kernel_without_fq_still_gets_cpu_priority);

fn a_kernel_without_the_cpu_controller_still_gets_pacing() -> Result<()> {
    let (batch, network) = (Cgroup::new("batch")?, Network::new(Port::default())?);
    let batch_mbit = || {
        let window = Time::soon().lasting(ms(300));
        let path = Path::new(&network.host, &network.receiver);
        Ok::<_, anyhow::Error>(path.send(&batch, Load::udp(30), window)?.finish()?.mbit(window))
    };
    let unpaced = batch_mbit()?;
    let before = Machine::snapshot()?;
    assert_doctor_blames("cpu")?;

    let agent = Agent::start(&net::config("batch_max = \"10Mbit\""))?;
    assert_explained(&feature(&agent, "cpu")?, "cpu")?;
    let paced = batch_mbit()?;
    ensure!(unpaced > 25.0 && (6.0..12.0).contains(&paced), "{unpaced} Mbit/s, then {paced}");
    agent.stop()?;
    before.assert_unchanged()
}
test!(
    a_kernel_without_the_cpu_controller_still_gets_pacing,
    long(),
    kernels(NEWEST),
    virtual_clock(),
    boot_args("cgroup_disable=cpu")
);

/// The state directory on a small disk of its own.
struct SmallDisk {
    _mount: Undo,
}

impl SmallDisk {
    fn mount() -> Result<Self> {
        let mount = format!("mkdir {STATE_DIR}; mount -t tmpfs -o size=256k tmpfs {STATE_DIR}");
        Ok(Self { _mount: Undo::after(mount, format!("umount {STATE_DIR}"))? })
    }

    fn fill(&self) -> Result<()> {
        let written = fs::write(format!("{STATE_DIR}/filler"), vec![0; 1 << 20]);
        ensure!(written.is_err(), "the disk did not fill");
        Ok(())
    }

    fn free(&self) -> Result<()> {
        Ok(fs::remove_file(format!("{STATE_DIR}/filler"))?)
    }
}

fn on_a_full_disk_nothing_changes_until_there_is_room() -> Result<()> {
    let (host, disk) = (Host::new()?, SmallDisk::mount()?);
    disk.fill()?;
    let before = Machine::snapshot()?;

    let agent = Agent::start(&host.config())?;
    assert_explained(&feature(&agent, "cpu")?, "space")?;
    assert_explained(&feature(&agent, "network")?, "space")?;
    before.assert_unchanged()?;

    disk.free()?;
    wait_until_idle(&host.batch)?;
    wait_until("the uplink has fq", has_fq)?;
    agent.stop()?;
    before.assert_unchanged()
}
test!(on_a_full_disk_nothing_changes_until_there_is_room, kernels(NEWEST));

fn a_disk_that_fills_later_refuses_changes_but_not_the_stop() -> Result<()> {
    let (host, disk) = (Host::new()?, SmallDisk::mount()?);
    let before = Machine::snapshot()?;
    let agent = host.enforce()?;
    disk.fill()?;

    colo("class set online batch")?.exits(1, &["space"])?;
    ensure!(is_idle(&host.batch) && !is_idle(&host.online));
    agent.stop()?;
    before.assert_unchanged()
}
test!(a_disk_that_fills_later_refuses_changes_but_not_the_stop, kernels(NEWEST));
