//! Users' logins and cron's jobs: what a job opens is batch, and what a rule names.

use std::{fs, os::unix::fs::MetadataExt, thread, time::Duration};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::systemd::{self, AGENT, Units, systemctl};
use crate::{
    agent::workload,
    fixture::{Cgroup, Output, Process, Undo, agent::colo_json, colo, sh, wait_until, wait_within},
    harness::{Flavour, NEWEST},
    test,
};

/// The users alice (1001) and bob (1002), who can log in and read their own logs.
pub(super) fn add_users() -> Result<Undo> {
    Undo::after(
        "useradd -m -u 1001 alice; useradd -m -u 1002 bob; journalctl --flush; systemctl start systemd-logind",
        "systemctl stop user.slice systemd-logind; userdel -rf alice; userdel -rf bob",
    )
}

pub(super) fn login(user: &str, script: &str) -> std::process::Command {
    let mut su = std::process::Command::new("su");
    su.args(["-", user, "-c", script]);
    su
}

/// Runs a script in a new login session of the user's.
pub(super) fn as_user(user: &str, script: &str) -> Result<Output> {
    Output::of(&mut login(user, script))
}

/// Waits for the process that is `sleep SECONDS`, and gives its pid.
pub(super) fn sleeper(seconds: u32) -> Result<String> {
    let is_it = |pid: &String| {
        fs::read(format!("/proc/{pid}/cmdline"))
            .is_ok_and(|words| words == format!("sleep\0{seconds}\0").as_bytes())
    };
    let mut found = None;
    wait_until(&format!("sleep {seconds} runs"), || {
        found = fs::read_dir("/proc")?
            .flatten()
            .filter_map(|entry| entry.file_name().into_string().ok())
            .find(is_it);
        Ok(found.is_some())
    })?;
    found.context("it does not run")
}

/// What the agent says of the workload that holds a process.
pub(super) fn workload_of(pid: &str) -> Result<Value> {
    let (status, own) = (colo_json("status")?, format!("{}/", Cgroup::of_process(pid)?.name()));
    let around = status["workloads"].as_array().into_iter().flatten();
    let mut around = around.filter(|workload| {
        own.starts_with(&format!("{}/", workload["cgroup"].as_str().unwrap_or("?")))
    });
    around.next_back().cloned().with_context(|| format!("no workload holds {own}"))
}

fn wait_until_batch(seconds: u32, level: u8) -> Result<Value> {
    let pid = sleeper(seconds)?;
    wait_until(&format!("sleep {seconds} is batch"), || {
        Ok(workload_of(&pid).is_ok_and(|workload| workload["level"] == level))
    })?;
    workload_of(&pid)
}

fn a_session_that_a_job_opens_is_batch_and_no_other() -> Result<()> {
    let (_units, _users) = (Units::install(&[])?, add_users()?);
    let _earlier = Process::spawn(&mut login("alice", "sleep 901"))?;
    let earlier = sleeper(901)?;
    systemd::start_ranking("")?;
    let job = |script: &str| Process::spawn(std::process::Command::new("sh").args(["-c", script]));
    // The first leaves its job empty. The second has a parent that stays in it.
    let _jobs = [
        job("exec colo run --level 2 --name direct -- su - alice -c 'sleep 902'")?,
        job("exec colo run --level 1 --name script -- sh -c 'sudo -i sleep 903; true'")?,
    ];
    let sessions = [wait_until_batch(902, 2)?, wait_until_batch(903, 1)?];
    ensure!(
        sessions[1]["cgroup"].to_string().contains("user-0.slice/session-"),
        "sudo opened no session: {sessions:?}"
    );
    let _later = Process::spawn(&mut login("alice", "sleep 904"))?;
    let others = [earlier, sleeper(904)?, systemd::property("user@1001.service", "MainPID")?];

    systemctl(&format!("restart {AGENT}"))?;
    for seconds in [902, 903] {
        let cgroup = Cgroup::of_process(sleeper(seconds)?)?;
        ensure!(
            workload(&cgroup)?["class"] == "batch" && cgroup.read("cpu.idle")? == "1",
            "{} does not yield",
            cgroup.name()
        );
    }
    for pid in &others {
        wait_until("the other sessions are online", || Ok(workload_of(pid)?["class"] == "online"))?;
    }
    colo("jobs")?.exits(0, &["direct", "running"])?;
    colo("stop direct")?.success()?;
    ensure!(
        sh("cat /proc/[0-9]*/cmdline 2>&1 | tr '\\0' _ | grep -c sleep_90[2] || true")? == "0\n",
        "the session outlived its job"
    );
    colo("stop script")?.success().map(drop)
}
test!(
    a_session_that_a_job_opens_is_batch_and_no_other,
    kernels(NEWEST),
    flavour(Flavour::Debian13),
    timeout(180)
);

/// Cron starts through a script that a rule matches, as `*` matches systemd's own executor.
fn rules_in_conf_d_take_a_users_logins_and_crons_jobs_but_not_cron() -> Result<()> {
    let (_units, _users) = (Units::install(&[])?, add_users()?);
    let _cron = Undo::after(
        "printf '#!/bin/sh\\nsleep 911\\ntrue\\n' > /usr/local/bin/report; chmod +x /usr/local/bin/report
         printf '@reboot root cd / && /usr/local/bin/report\\n@reboot root sleep 912\\n@reboot alice sleep 913\\n' > /etc/cron.d/lab
         printf '#!/bin/sh\\nsleep 2\\nexec cron -f\\n' > /usr/local/bin/report-daemon; chmod +x /usr/local/bin/report-daemon
         printf '[Service]\\nExecStart=\\nExecStart=/usr/local/bin/report-daemon\\n' | systemctl edit --runtime --stdin cron
         mkdir -p /etc/colo/conf.d; cd /etc/colo/conf.d
         printf '[[workload]]\\ncron = \"report*\"\\nlevel = 1\\n' > a.toml
         printf '[[workload]]\\nuser = \"alice\"\\nlevel = 5\\n' > b.toml",
        "systemctl kill cron; systemctl stop cron; systemctl revert cron; rm /etc/cron.d/lab /run/crond.reboot",
    )?;
    colo("check")?.exits(0, &["conf.d is valid", "alice"])?;
    systemd::start_ranking("[[workload]]\nuser = 'alice'\nlevel = 2\n")?;
    systemctl("start cron")?;
    let _login = Process::spawn(&mut login("alice", "sleep 914"))?;
    let report = wait_until_batch(911, 1)?;
    ensure!(report["source"] == "the rule on line 1 of conf.d/a.toml", "{report}");
    wait_until_batch(913, 2)?;
    wait_until_batch(914, 2)?;
    for pid in [sleeper(912)?, systemd::property("cron.service", "MainPID")?] {
        let own = workload_of(&pid)?;
        ensure!(own["class"] == "online" && own["cgroup"] == "system.slice/cron.service", "{own}");
    }
    as_user("alice", "colo run --level 3 -- true")?.exits(1, &["only root may raise"])
}
test!(
    rules_in_conf_d_take_a_users_logins_and_crons_jobs_but_not_cron,
    kernels(NEWEST),
    flavour(Flavour::Debian13),
    timeout(180)
);

fn a_users_cron_jobs_past_64_stay_in_cron_and_keep_nobody_elses_there() -> Result<()> {
    let (_units, _users) = (Units::install(&[])?, add_users()?);
    let _cron = Undo::after(
        "yes '@reboot alice exec sleep 921' | head -66 > /etc/cron.d/lab
         echo '@reboot bob sleep 20; exec sleep 922' >> /etc/cron.d/lab",
        "systemctl kill cron; systemctl stop cron; rm /etc/cron.d/lab /run/crond.reboot",
    )?;
    systemd::start_ranking("[[workload]]\ncron = '*'\nlevel = 1\n")?;
    systemctl("start cron")?;
    let moved = |uid: u32| {
        thread::sleep(Duration::from_secs(1));
        let jobs = colo_json("jobs")?.to_string();
        anyhow::Ok(jobs.matches(&format!("\"name\":\"cron:{uid}:")).count())
    };
    wait_within(Duration::from_secs(120), "64 are moved", || Ok(moved(1001)? >= 64))?;
    wait_until_batch(922, 1)?;
    thread::sleep(Duration::from_secs(3));
    let in_cron = fs::read_to_string("/sys/fs/cgroup/system.slice/cron.service/cgroup.procs")?;
    let is_alices =
        |pid: &&str| fs::metadata(format!("/proc/{pid}")).is_ok_and(|dir| dir.uid() == 1001);
    let counts = (moved(1001)?, in_cron.lines().filter(is_alices).count());
    ensure!(counts == (64, 2), "moved, and left in cron: {counts:?}");
    Ok(())
}
test!(
    a_users_cron_jobs_past_64_stay_in_cron_and_keep_nobody_elses_there,
    long(),
    kernels(NEWEST),
    flavour(Flavour::Debian13),
    timeout(300)
);
