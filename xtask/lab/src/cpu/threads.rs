//! `SCHED_IDLE` for the threads of batch whose cgroup's rank does not hold.

use std::{fs, process::Command};

use anyhow::{Context, Result, ensure};

use super::{Layout, start_hog};
use crate::fixture::{Agent, Cgroup, Place, Process, colo, sh, wait_until};

/// Runs `sleep` under a policy, given as `chrt`'s arguments.
fn sleeper(cgroup: &Cgroup, policy: &str) -> Result<Process> {
    let mut command = Command::new("chrt");
    command.args(policy.split(' ')).args(["sleep", "600"]);
    Place::from(cgroup).apply(&mut command)?;
    let process = Process::spawn(&mut command)?;
    let comm = format!("/proc/{}/comm", process.pid());
    wait_until("it sleeps", || Ok(fs::read(&comm)? == b"sleep\n"))?;
    Ok(process)
}

/// Its real-time priority and its policy, by number.
fn policy(pid: u32) -> Result<String> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let (_, fields) = stat.rsplit_once(") ").context("no name in stat")?;
    Ok(fields.split(' ').skip(37).take(2).collect::<Vec<_>>().join(" "))
}

fn threads_are_idled_followed_and_given_back_their_own_policies() -> Result<()> {
    const IDLE: &str = "0 5";
    let tree = Layout::Pod.build()?;
    let below = Cgroup::new("besteffort/batch/below")?;
    let service = start_hog(&tree.service, Some(1))?;
    let sleepers = ["--other 0", "--batch 0", "--fifo 7", "--idle 0"].map(|it| sleeper(&below, it));
    let sleepers = sleepers.into_iter().collect::<Result<Vec<_>>>()?;
    let policies = || sleepers.iter().map(|it| policy(it.pid())).collect::<Result<Vec<_>>>();
    let originals = policies()?;
    ensure!(originals == ["0 0", "0 3", "7 1", IDLE], "{originals:?}");

    let agent = Agent::start(&tree.batch.batch_rule())?;
    ensure!(policies()? == [IDLE; 4] && policy(service.pid())? == "0 0", "{:?}", policies()?);
    let (late, leaver) = (sleeper(&below, "--rr 3")?, sleeper(&below, "--other 0")?);
    wait_until("newcomers are idle", || {
        Ok(policy(late.pid())? == IDLE && policy(leaver.pid())? == IDLE)
    })?;
    tree.service.write("cgroup.procs", leaver.pid())?;
    wait_until("one that became online is not", || Ok(policy(leaver.pid())? == "0 0"))?;

    // One that is forked with the policy, and leaves before any pass can see it.
    let script = format!(
        "sh -c 'echo 0 > {}/cgroup.procs; exec sleep 601' & wait",
        tree.service.path().display()
    );
    let mut parent = Command::new("chrt");
    Place::from(&below).apply(parent.args(["--idle", "0", "sh", "-c", &script]))?;
    let known = tree.service.read("cgroup.procs")?;
    let _parent = Process::spawn(&mut parent)?;
    wait_until("a child that left is not", || {
        let present = tree.service.read("cgroup.procs")?;
        let stray = present.lines().find(|pid| !known.lines().any(|it| it == *pid));
        stray.map_or(Ok(false), |pid| Ok(policy(pid.parse()?)? == "0 0"))
    })?;

    agent.kill()?;
    // As if it had been forked since, and had inherited the policy.
    let heir = sleeper(&below, "--other 0")?;
    sh(format!("chrt --idle --pid 0 {}", heir.pid()))?;
    colo("restore")?.success()?;
    ensure!(policies()? == originals, "{:?}", policies()?);
    ensure!(policy(late.pid())? == "3 2" && policy(heir.pid())? == "0 0");
    Ok(())
}
crate::test!(
    threads_are_idled_followed_and_given_back_their_own_policies,
    kernels(crate::harness::NEWEST)
);
