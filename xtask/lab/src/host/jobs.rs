//! Jobs under systemd: users' own, detached ones, and those that wait for room.

use std::{fs, path::Path};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{
    logins::{add_users, as_user, login, sleeper, workload_of},
    systemd::{self, AGENT, Units, systemctl},
};
use crate::{
    agent::find,
    fixture::{Cgroup, Output, Process, Undo, agent::colo_json, colo, sh, wait_until},
    harness::{Flavour, NEWEST},
    test,
};

fn job(name: &str) -> Result<Value> {
    find(&colo_json("jobs")?["jobs"], "name", name)
}

fn wait_for(name: &str, state: &str) -> Result<Value> {
    wait_until(&format!("{name} is {state}"), || {
        Ok(job(name).is_ok_and(|job| job["state"] == state))
    })?;
    job(name)
}

fn shell(script: &str) -> Result<Output> {
    Output::of(std::process::Command::new("sh").args(["-c", script]))
}

/// Also has systemd forget the jobs that have ended.
fn start_agent(config: &str) -> Result<Undo> {
    systemd::start_ranking(config)?;
    Undo::after("true", format!("systemctl stop {AGENT}; colo restore"))
}

fn a_user_runs_and_lowers_only_their_own_jobs() -> Result<()> {
    let (_users, _units) = (add_users()?, Units::install(&[("web.service", "User=alice")])?);
    // With no agent, her own systemd makes the scope.
    let _early = Process::spawn(&mut login("alice", "colo run --name early -- sleep 921"))?;
    let early = sleeper(921)?;
    let _agent = start_agent("[jobs]\nper_user = 3\n")?;
    ensure!(workload_of(&early)?["level"] == 3, "the job was not adopted");

    let own = as_user("alice", "colo run -- sh -c 'id -u; cat /proc/self/cgroup'")?;
    ensure!(
        own.stdout.starts_with("1001\n0::/user.slice/user-1001.slice/colo-run-")
            && own.stderr.is_empty(),
        "{own:?}"
    );
    let script = "ulimit -n 321; SECRET=hunter2 colo run --detach --name build -- sh -c 'echo $SECRET $(ulimit -Hn) $PWD; sleep 922'";
    as_user("alice", script)?.success()?;
    ensure!(Cgroup::of_process(sleeper(922)?)?.name().starts_with("user.slice/user-1001.slice/"));
    ensure!(!systemctl("show colo-run-*")?.contains("hunter2"), "anyone can read the environment");
    wait_until("she can read its log", || {
        Ok(as_user("alice", "colo logs build")?.success()? == "hunter2 321 /home/alice\n")
    })?;

    let _shell = Process::spawn(&mut login("alice", "sh -c 'sleep 923; true'; true"))?;
    let child = sleeper(923)?;
    let parent = sh(format!("cut -d' ' -f4 /proc/{child}/stat"))?;
    let service = systemd::property("web.service", "MainPID")?;
    let refusals = [
        ("bob", format!("class set --pid {parent}"), 1, "another user"),
        ("bob", "stop build".into(), 2, "no job called"),
        ("bob", "logs build".into(), 2, "no job called"),
        ("bob", "level build 1".into(), 1, "not a running job of yours"),
        ("bob", "run --evict never -- true".into(), 1, "only root"),
        ("bob", "run --user alice -- true".into(), 1, "only root"),
        (
            "bob",
            "class set --pid $(sleep 9 | su alice >/dev/null 2>&1 & sleep 2; echo $!) </dev/null"
                .into(),
            1,
            "use sudo",
        ),
        ("alice", format!("class set --pid {service}"), 1, "system service"),
        ("alice", "level build 4".into(), 1, "only root may raise"),
    ];
    for (user, command, code, why) in refusals {
        as_user(user, &format!("colo {}", command.trim()))?.exits(code, &[why])?;
    }
    as_user("bob", "unshare --user --map-current-user colo run -- true")?
        .exits(1, &["container"])?;
    as_user("bob", "colo jobs")?.exits(0, &["No jobs"])?;

    as_user(
        "alice",
        &format!("colo level build 1 && colo class set --pid {} batch", parent.trim()),
    )?
    .success()?;
    ensure!(job("build")?["level"] == 1 && workload_of(&child)?["class"] == "batch");
    as_user("alice", "colo run -- true")?.exits(1, &["3 jobs at once"])?;
    as_user("alice", "colo stop build && colo stop early && colo wait build")?.exits(143, &[])
}
test!(
    a_user_runs_and_lowers_only_their_own_jobs,
    kernels(NEWEST),
    flavour(Flavour::Debian13),
    timeout(240)
);

fn systemd_retries_a_job_and_keeps_its_output_and_its_exit_code() -> Result<()> {
    let _units = Units::install(&[])?;
    let _agent = start_agent("")?;
    let id =
        sh("colo run --detach --retry 2 --user nobody --name flaky -- sh -c 'id -un; exit 7'")?;
    colo(&format!("wait {id}"))?.exits(7, &[])?;
    let flaky = job("flaky")?;
    ensure!(flaky["state"] == "failed" && flaky["retries"] == 2, "{flaky}");
    wait_until("the log has each try", || Ok(sh("colo logs flaky")? == "nobody\n".repeat(3)))?;

    let attached = shell(
        "colo run --retry 3 -- sh -c 'echo out; echo error >&2; test -e /tmp/tried || ! touch /tmp/tried'",
    )?;
    fs::remove_file("/tmp/tried")?;
    ensure!(
        attached.status.success()
            && attached.stdout == "out\nout\n"
            && attached.stderr == "error\nerror\n",
        "{attached:?}"
    );
    ensure!(
        sh("SECRET=1 colo run --user nobody -- sh -c 'echo $USER$SECRET $(id -G)'")?
            == "nobody 65534\n"
    );

    sh("colo run --detach --name forks -- sh -c 'sleep 932 &'")?;
    let child = sleeper(932)?;
    std::thread::sleep(std::time::Duration::from_secs(1));
    ensure!(job("forks")?["state"] == "running", "its child is not counted");
    colo("stop forks")?.success()?;
    wait_until("the child has ended", || Ok(!fs::exists(format!("/proc/{child}"))?))?;

    // On a terminal it ends with a summary, and by any of its names it can be limited.
    let seen = sh("script -qec 'colo run --name nap -- sleep 1; sleep 2' /dev/null </dev/null")?;
    ensure!(seen.contains("nap took") && seen.contains("of CPU"), "{seen}");
    let id = sh("colo run --detach -- sleep 931")?;
    sleeper(931)?;
    for name in ["run:sleep", "sleep", id.trim()] {
        sh(format!("colo net limit {name} --egress 1Mbit; colo net reset --workload {name}"))?;
    }
    systemctl(&format!("stop {AGENT}"))?;
    colo("wait flaky")?.exits(7, &[])?;
    colo("stop sleep")?.success()?;
    colo("restore")?.success()?;
    ensure!(
        systemctl("list-units --all --plain --no-legend colo-run-*")?.is_empty(),
        "a unit is left"
    );
    Ok(())
}
test!(
    systemd_retries_a_job_and_keeps_its_output_and_its_exit_code,
    kernels(NEWEST),
    flavour(Flavour::Debian13),
    timeout(180)
);

fn detached_jobs_work_on_debian_12() -> Result<()> {
    systemd_retries_a_job_and_keeps_its_output_and_its_exit_code()
}
test!(
    detached_jobs_work_on_debian_12,
    kernels(NEWEST),
    flavour(Flavour::Systemd),
    long(),
    timeout(180)
);

fn a_job_waits_for_room_and_so_does_its_retry_after_an_eviction() -> Result<()> {
    let _units = Units::install(&[])?;
    let _agent = start_agent("")?;
    let mut allowance = None;
    wait_until("there is a forecast", || {
        allowance = colo_json("profile")?["outlook"]["memory"]["allowance"].as_f64();
        Ok(allowance.is_some())
    })?;
    // One such job fits, and two do not.
    let need =
        format!("--memory {:.0}Mi", allowance.context("no forecast")? * 0.6 / f64::from(1 << 20));
    colo("run --memory 1Ti -- true")?.exits(2, &["never fit"])?;
    sh(format!("colo run --detach --retry 1 --name first {need} -- sleep 941"))?;
    sleeper(941)?;
    let mut second = Process::spawn(std::process::Command::new("sh").args([
        "-c",
        &format!("exec colo run --name second {need} -- sh -c 'touch /tmp/second; exec sleep 942'"),
    ]))?;
    wait_for("second", "waiting")?;
    ensure!(!Path::new("/tmp/second").exists(), "it started with no room");

    sh("colo off cache --evict-batch")?;
    sleeper(942)?;
    fs::remove_file("/tmp/second")?;
    let first = wait_for("first", "waiting")?;
    ensure!(first["evictions"] == 1 && first["retries"] == 1, "{first}");
    colo("stop second")?.success()?;
    second.exit_status()?;
    sleeper(941)?;
    sh("colo off cache --evict-batch")?;
    let evicted = colo("wait first")?;
    ensure!(!evicted.status.success() && evicted.stderr.contains("was evicted"), "{evicted:?}");
    Ok(())
}
test!(
    a_job_waits_for_room_and_so_does_its_retry_after_an_eviction,
    kernels(NEWEST),
    flavour(Flavour::Debian13),
    timeout(180)
);
