//! Priority on cgroups that systemd owns and rewrites.

use std::fs;

use anyhow::{Error, Result, ensure};

use super::systemd::{self, AGENT, Units, property, rule, systemctl};
use crate::{
    agent::{
        assert_competes, assert_explained, assert_yields, is_idle, start_job, throughout,
        wait_until_idle, workload,
    },
    fixture::{
        Undo,
        agent::{STATE_DIR, colo_json, write_config},
        colo, sh, wait_until,
    },
    harness::{Flavour, NEWEST},
    test,
};

const BATCH: &str = "backup.service";
const ONLINE: &str = "web.service";

/// Runs a daemon-reload, and waits for the cgroup writes that systemd queues behind it.
pub fn daemon_reload() -> Result<()> {
    systemctl("daemon-reload")?;
    property(AGENT, "ActiveState").map(drop)
}

/// Runs `action` with the agent stopped in its tracks, so that it cannot mend anything.
pub fn while_agent_is_paused(action: impl FnOnce() -> Result<()>) -> Result<()> {
    systemctl(&format!("kill --signal=STOP {AGENT}"))?;
    let done = action();
    systemctl(&format!("kill --signal=CONT {AGENT}"))?;
    done
}

fn priority_holds_whatever_systemd_does_to_the_unit() -> Result<()> {
    let _units = Units::install(&[(BATCH, "CPUWeight=250"), (ONLINE, "")])?;
    let (batch, online) = (systemd::cgroup(BATCH)?, systemd::cgroup(ONLINE)?);

    // The control: a rank written straight to the cgroup does not last.
    batch.write("cpu.idle", 1)?;
    daemon_reload()?;
    assert_competes(&batch, &online)?;

    systemd::start_ranking(&rule("unit", BATCH))?;
    assert_yields(&batch, &online)?;
    while_agent_is_paused(|| throughout("batch is idle", || is_idle(&batch), daemon_reload))?;
    assert_yields(&batch, &online)?;

    systemctl(&format!("set-property {BATCH} CPUWeight=400"))?;
    wait_until("systemd holds the rank again", || Ok(property(BATCH, "CPUWeight")? != "400"))?;
    wait_until_idle(&batch)?;
    // That left a drop-in under /etc, which masks the one that systemd writes for Colo.
    while_agent_is_paused(|| throughout("batch is still idle", || is_idle(&batch), daemon_reload))?;
    // A stopped unit gets its own weight back. Waiting for that keeps the old rank from passing for the new.
    systemctl(&format!("stop {BATCH}"))?;
    wait_until("its weight is back", || Ok(property(BATCH, "CPUWeight")? == "400"))?;
    systemctl(&format!("start {BATCH}"))?;
    wait_until_idle(&batch)?;
    assert_yields(&batch, &online)?;

    // The operator's latest word on the weight is what comes back.
    systemctl(&format!("stop {AGENT}"))?;
    let weights = (property(BATCH, "CPUWeight")?, batch.read("cpu.weight")?);
    let settings = systemd::settings(BATCH)?;
    ensure!(!settings.contains("CPUWeight=idle"), "a drop-in is left:\n{settings}");
    ensure!(weights.0 == "400" && weights.1 == "400", "systemd and the kernel have {weights:?}");
    assert_competes(&batch, &online)?;
    systemd::assert_no_failed_write()
}
test!(
    priority_holds_whatever_systemd_does_to_the_unit,
    kernels(NEWEST),
    flavour(Flavour::Systemd),
    timeout(240)
);

fn rank_holds_in_the_slice_and_is_degraded_outside_it() -> Result<()> {
    let (outside, inside, online) = ("outside.service", "inside.service", "shop.service");
    // Not in system.slice: the lab's own work there draws that slice's weight to the other CPU.
    let services = [
        (outside, "Slice=mixed.slice"),
        (inside, "Slice=colo.slice"),
        (online, "Slice=shop.slice"),
    ];
    let _units = Units::install(&services)?;
    systemd::start_ranking(&rule("unit", outside))?;
    let [outside, inside, online] = [outside, inside, online].map(systemd::cgroup);
    let (outside, inside, online) = (outside?, inside?, online?);

    let cpu = &workload(&outside)?["cpu"];
    ensure!(cpu["state"] == "degraded", "{cpu}");
    assert_explained(cpu, "shop.slice")?;
    ensure!(cpu["fix"].to_string().contains("Slice=colo.slice"), "{cpu}");
    assert_competes(&outside, &online)?;

    let status = workload(&inside)?;
    ensure!(status["class"] == "batch" && status["cpu"]["state"] == "enforced", "{status}");
    assert_yields(&inside, &online)?;
    colo("class set colo.slice online")?.exits(2, &["colo off"])?;

    // The slice's own file makes it idle, and that is lifted even when nothing can be saved.
    let in_sandbox = format!("nsenter -m -t {}", property(AGENT, "MainPID")?);
    let read_only = Undo::after(
        format!("{in_sandbox} mount -o bind,ro {STATE_DIR} {STATE_DIR}"),
        format!("{in_sandbox} umount --lazy {STATE_DIR}"),
    )?;
    colo("off")?.exits(0, &["only until the agent restarts"])?;
    assert_competes(&inside, &online)?;
    drop(read_only);
    colo("on")?.success()?;

    let (process, job) = start_job(1)?;
    let scope = job.name().trim_start_matches("colo.slice/");
    ensure!(property(scope, "ActiveState")? == "active", "systemd does not know of {scope}");
    assert_yields(&job, &online)?;
    drop(process);
    wait_until("the scope is removed", || Ok(!job.path().exists()))?;

    // With the feature disabled the slice is still idle, and the operator is told.
    let slice_is_idle = || Ok::<_, Error>(fs::read(inside.path().join("../cpu.idle"))? == b"1\n");
    write_config("[cpu]\nenabled = false\n")?;
    colo("reload")?.exits(0, &["still yields", "colo off cpu"])?;
    ensure!(slice_is_idle()?, "the warning is untrue");
    colo("off cpu")?.success()?;
    let status = colo("status --verbose")?.success()?;
    ensure!(!slice_is_idle()? && !status.contains("still yields"), "{status}");
    colo("on cpu")?.success()?;
    systemd::assert_no_failed_write()
}
test!(
    rank_holds_in_the_slice_and_is_degraded_outside_it,
    kernels(NEWEST),
    flavour(Flavour::Systemd),
    timeout(240)
);

fn what_is_set_for_a_transient_unit_goes_with_it() -> Result<()> {
    let _units = Units::install(&[(BATCH, "")])?;
    systemd::start_ranking("")?;
    sh("systemd-run --collect --unit=once sleep infinity")?;
    for unit in [BATCH, "once.service"] {
        colo(&format!("class set system.slice/{unit} batch"))?.success()?;
    }
    systemctl(&format!("stop {BATCH} once.service"))?;
    let overrides = || anyhow::Ok(colo_json("status")?["overrides"].to_string());
    wait_until("its class is dropped", || Ok(!overrides()?.contains("once")))?;
    ensure!(overrides()?.contains(BATCH), "an installed unit lost its class");
    colo(&format!("class reset system.slice/{BATCH}"))?.success().map(drop)
}
test!(what_is_set_for_a_transient_unit_goes_with_it, kernels(NEWEST), flavour(Flavour::Systemd));

fn an_evicted_service_is_stopped_its_own_way_and_systemd_knows_why() -> Result<()> {
    let graceful = "ExecStart=\nExecStart=sh -c 'trap \"touch /run/graceful; exit 0\" INT; \
                    while :; do sleep 1; done'\nKillSignal=SIGINT\nKillMode=mixed\nRestart=on-failure";
    let services = [
        ("job-plain.service", "Restart=on-failure"),
        ("job-graceful.service", graceful),
        ("job-stopped.service", "ExecStop=sh -c 'echo $MAINPID > /run/stopped'"),
        ("job-needed.service", "ExecStop=true"),
        ("front.service", "[Unit]\nRequires=job-needed.service"),
    ];
    let _units = Units::install(&services)?;
    let main = property("job-stopped.service", "MainPID")?;
    systemd::start_ranking(&rule("unit", "job-*"))?;
    colo("off --evict-batch")?.success()?;
    for unit in ["job-plain.service", "job-graceful.service"] {
        wait_until(&format!("{unit} is retried"), || Ok(property(unit, "NRestarts")? == "1"))?;
    }
    ensure!(fs::exists("/run/graceful")?, "it did not get its own stop signal");
    // It has that variable only while the main process lives.
    wait_until("ExecStop= runs", || {
        Ok(fs::read_to_string("/run/stopped").is_ok_and(|it| it.trim() == main))
    })?;
    wait_until("the needed one ends", || Ok(property("job-needed.service", "MainPID")? == "0"))?;
    ensure!(property("front.service", "ActiveState")? == "active", "its dependant was stopped");
    let log = sh("journalctl --sync; journalctl --output=cat --unit=job-plain")?;
    ensure!(log.contains("Colo is evicting") && log.contains("Failed with result"), "{log}");
    colo("on")?.success().map(drop)
}
test!(
    an_evicted_service_is_stopped_its_own_way_and_systemd_knows_why,
    kernels(NEWEST),
    flavour(Flavour::Systemd),
    timeout(240)
);
