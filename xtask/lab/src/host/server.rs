//! The story of an ordinary server: two services and four kinds of batch, from no config.

use std::{
    fs,
    path::Path,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{
    logins::{add_users, as_user},
    systemd::{AGENT, Units, systemctl},
};
use crate::{
    fixture::{agent::colo_json, http, sh, wait_within},
    harness::{Flavour, Kernel, progress},
    scenario, test,
};

pub const KERNEL: Kernel = Kernel::V6_12;
pub const MEMORY_MIB: u32 = 2048;
pub const SECONDS: u64 = 1200;
const SERVICES: [&str; 2] = ["postgresql@17-main.service", "nginx.service"];
const JOBS: [&str; 4] = ["backup", "report", "build", "encode"];
pub const OBJECTIVE: f64 = 0.05;

/// Each job computes for so many seconds of CPU time, and then leaves a file.
const FILES: [(&str, &str); 7] = [
    (
        "/usr/local/bin/work",
        "#!/bin/sh\ntrap \"touch /srv/done/$1; exit\" XCPU\nulimit -S -t $2\nwhile :; do :; done\n",
    ),
    (
        "/usr/local/bin/backup",
        "#!/bin/sh -e\npg_dump postgres | gzip > /tmp/backup.gz\nwork backup 25\n",
    ),
    (
        "/usr/local/bin/report",
        "#!/bin/sh -e\npsql -qtc 'select count(*) from pgbench_accounts' postgres >/dev/null\n/usr/local/bin/work report 50\n",
    ),
    (
        "/etc/systemd/system/backup.service",
        "[Service]\nType=oneshot\nUser=postgres\nExecStart=backup\n",
    ),
    ("/etc/systemd/system/backup.timer", "[Timer]\nOnActiveSec=12h\nOnUnitActiveSec=1d\n"),
    ("/etc/cron.d/report", "@reboot postgres /usr/local/bin/report\n"),
    ("/home/alice/Makefile", "all:\n\twork build 25\n"),
];

fn set_up() -> Result<()> {
    FILES.iter().try_for_each(|(path, text)| fs::write(path, text))?;
    // The guest has no network, and loading netfilter is slow.
    fs::create_dir_all("/etc/docker")?;
    fs::write("/etc/docker/daemon.json", r#"{"bridge": "none", "iptables": false}"#)?;
    sh(format!(
        "chmod +x /usr/local/bin/*; mkdir -m 777 /srv/done; systemd-tmpfiles --create postgresql-common.conf
         sed -i 's/scram-sha-256$/trust/' /etc/postgresql/17/main/pg_hba.conf
         systemctl start {} docker backup.timer; pgbench -iq -h 127.0.0.1 -U postgres postgres 2>&1
         mkdir -p /tmp/image/bin; cp /usr/local/bin/work /bin/busybox /tmp/image/bin; ln -s busybox /tmp/image/bin/sh
         tar -C /tmp/image -c . | docker import - encoder",
        SERVICES.join(" ")
    ))
    .map(drop)
}

/// Runs a command as the operator would, and shows it with its output.
fn show(command: &str) -> Result<String> {
    progress(format!("$ {command}"))?;
    let output = sh(format!("{command} 2>&1"))?;
    output.lines().try_for_each(progress)?;
    progress("").map(|()| output)
}

/// Gives what `colo verify --json` found.
pub fn story((): ()) -> Result<Value> {
    let (_units, _users) = (Units::install(&[])?, add_users()?);
    progress(
        "Starting PostgreSQL, nginx, their clients, a cron job and a container. There is no config.",
    )?;
    set_up()?;
    systemctl(&format!("start {AGENT} cron"))?;
    sh("systemd-run --unit=clients pgbench -nS -R 100 -T 1200 -h 127.0.0.1 -U postgres postgres
        docker run -d --name encode --network=none -v /srv/done:/srv/done encoder work encode 50")?;
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) && http::get("127.0.0.1:80", "/").is_ok() {
                thread::sleep(Duration::from_millis(8));
            }
        });
        let outcome = operate();
        is_over.store(true, Ordering::Relaxed);
        outcome
    })
}
scenario!(story);

fn operate() -> Result<Value> {
    let rules = show("colo suggest --write --for 15s")?;
    for part in ["unit = \"backup.service\"", "cron = \"report\"", "container = \"encode\""] {
        ensure!(rules.contains(part), "no rule has {part}");
    }
    ensure!(rules.matches("[[workload]]").count() == 3, "a service has a rule");
    progress("alice$ colo run --detach --name build -- make")?;
    as_user("alice", "colo run --detach --name build -- make")?.success()?;
    progress("The backup's hour comes.\n")?;
    systemctl("start --no-block backup.service")?;
    thread::sleep(Duration::from_secs(20));
    show("colo status")?;
    progress("$ colo verify --json --for 60s postgresql@17-main nginx")?;
    let report = colo_json("verify --for 60s postgresql@17-main nginx")?;
    let is_done = |job: &&str| Path::new("/srv/done").join(job).exists();
    wait_within(Duration::from_secs(SECONDS / 2), "all batch work is done", || {
        Ok(JOBS.iter().all(is_done))
    })?;
    as_user("alice", "colo wait build")?.success()?;
    show("colo jobs")?;
    Ok(report)
}

/// Each service's slowdown at p99, with the ends of its 95% interval.
pub fn slowdowns(report: &Value) -> Result<Vec<(String, [f64; 3])>> {
    let services = report["services"].as_array().into_iter().flatten().map(|service| {
        let [Some(estimate), Some(low), Some(high)] =
            ["estimate", "low", "high"].map(|key| service["p99"]["slowdown"][key].as_f64())
        else {
            return None;
        };
        Some((service["cgroup"].as_str()?.rsplit('/').next()?.to_owned(), [estimate, low, high]))
    });
    services
        .collect::<Option<Vec<_>>>()
        .filter(|all| all.len() == SERVICES.len())
        .with_context(|| format!("a p99 is missing: {report}"))
}

/// The slowdowns are timings, so `cargo xtask demo` holds them to their target.
fn suggest_run_and_verify_take_a_server_from_no_config_to_finished_batch() -> Result<()> {
    slowdowns(&story(())?).map(drop)
}
test!(
    suggest_run_and_verify_take_a_server_from_no_config_to_finished_batch,
    kernels(&[KERNEL]),
    flavour(Flavour::Server),
    memory_mib(MEMORY_MIB),
    long(),
    timeout(SECONDS)
);
