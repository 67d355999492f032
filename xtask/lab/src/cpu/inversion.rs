//! Online work that needs something from starved batch: a file lock, or an answer.

use std::{fs::File, thread, time::Duration};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;

use super::{Layout, cpu_time, cpus, start_measuring, threaded::hogs, threads::policy, work};
use crate::{
    fixture::{Actor, Cgroup, Machine, actor, now, wait_until, wait_within},
    harness::NEWEST,
    test,
};

const LOCK: &str = "/tmp/inversion.lock";
const WORK: Duration = Duration::from_millis(600);

/// Takes the lock, and works once it is told to stop.
fn holder((): ()) -> Result<()> {
    let file = File::create(LOCK)?;
    file.lock()?;
    actor::ready();
    while !actor::stopping() {
        thread::sleep(Duration::from_millis(20));
    }
    work::spin(WORK)
}
crate::role!(holder);

pub(crate) fn waiter(lock: String) -> Result<()> {
    actor::ready();
    Ok(File::open(lock)?.lock()?)
}
crate::role!(waiter);

/// How long a job takes over its work while online fills the CPUs, and perhaps wants its lock.
pub(crate) fn time_to_finish(
    batch: &Cgroup,
    online: &Cgroup,
    is_lock_wanted: bool,
) -> Result<Duration> {
    let mut job = Actor::spawn(holder, &(), batch)?;
    job.wait_ready()?;
    let _hogs = Actor::spawn(hogs, &(2 * cpus()?), online)?;
    thread::sleep(Duration::from_millis(500));
    let start = now();
    let waiter = is_lock_wanted.then(|| Actor::spawn(waiter, &LOCK.into(), online)).transpose()?;
    job.stop()?;
    drop(waiter);
    Ok(now() - start)
}

fn a_starved_job_gets_its_floor_and_a_locks_holder_far_more() -> Result<()> {
    let tree = Layout::Sibling.build()?;
    let time = |is_lock_wanted| time_to_finish(&tree.batch, &tree.service, is_lock_wanted);
    let without = time(true)?;
    let before = Machine::snapshot()?;
    let agent = start_measuring(&tree.batch.batch_rule(), &[], &tree.service)?;
    let (locked, starved) = (time(true)?, time(false)?);
    eprintln!("without Colo {without:?}, with a lock {locked:?}, at the floor {starved:?}");
    ensure!(locked < 2 * without, "online waited for {locked:?}, and {without:?} without Colo");
    ensure!((4..10).contains(&starved.as_secs()), "at its floor the job took {starved:?}");
    let events = agent.cli("events")?;
    ensure!(events.contains(LOCK) && events.contains("to its floor"), "{events}");

    // The control: rank alone.
    agent.cli("off interference")?;
    let _online = Actor::spawn(hogs, &(2 * cpus()?), &tree.service)?;
    let job = Actor::spawn(hogs, &1, &tree.batch)?;
    thread::sleep(Duration::from_millis(500));
    let used = cpu_time(&tree.batch)?;
    thread::sleep(Duration::from_secs(2));
    let used = cpu_time(&tree.batch)? - used;
    ensure!(used < Duration::from_millis(60), "the control is not starved: it ran for {used:?}");
    drop(job);

    // What a job forks in a boost inherits its nice value.
    agent.cli("on interference")?;
    let mut command = std::process::Command::new("nice");
    command.args(["-n7", "sh", "-c", "while :; do sleep 600 & done"]);
    crate::fixture::Place::from(&tree.batch).apply(&mut command)?;
    let _forker = crate::fixture::Process::spawn(&mut command)?;
    let pids =
        || anyhow::Ok(Vec::from_iter(tree.batch.read("cgroup.procs")?.lines().map(String::from)));
    wait_within(Duration::from_secs(30), "it has forked", || Ok(pids()?.len() > 40))?;
    tree.batch.write("cgroup.freeze", 1)?;
    wait_within(Duration::from_secs(30), "its last fork has ended", || {
        Ok(tree.batch.read("cgroup.events")?.contains("frozen 1"))
    })?;
    thread::sleep(Duration::from_millis(100));
    for pid in pids()? {
        let stat = std::fs::read_to_string(format!("/proc/{pid}/stat"))?;
        ensure!(stat.split(' ').nth(18) == Some("7"), "a child lost its nice value: {stat}");
    }
    tree.batch.write("cgroup.kill", 1)?;
    tree.batch.write("cgroup.freeze", 0)?;
    agent.stop()?;
    before.assert_unchanged()
}
test!(
    a_starved_job_gets_its_floor_and_a_locks_holder_far_more,
    long_on_oldest(),
    virtual_clock(),
    cpus(2),
    timeout(240)
);

fn no_thread_stays_real_time_when_the_agent_is_killed_in_a_boost() -> Result<()> {
    const BOOSTED: &str = "1 1";
    let tree = Layout::Sibling.build()?;
    let agent = start_measuring(&tree.batch.batch_rule(), &[], &tree.service)?;
    let file = File::create(LOCK)?;
    file.lock()?;
    // The job inherits the lock, and this process lets go of it.
    nix::fcntl::fcntl(&file, nix::fcntl::FcntlArg::F_SETFD(nix::fcntl::FdFlag::empty()))?;
    let job = super::start_hog(&tree.batch, Some(1))?;
    drop(file);
    let _waiter = Actor::spawn(waiter, &LOCK.into(), &tree.service)?;
    wait_within(Duration::from_secs(8), "the agent is stopped in a boost", || {
        agent.signal(Signal::SIGCONT)?;
        thread::sleep(Duration::from_millis(33));
        agent.signal(Signal::SIGSTOP)?;
        thread::sleep(Duration::from_millis(30));
        Ok(policy(job.pid())? == BOOSTED)
    })?;
    agent.kill()?;
    wait_until("the guard puts its policy back", || Ok(policy(job.pid())? == "0 0"))?;
    crate::fixture::colo("restore")?.success().map(drop)
}
test!(
    no_thread_stays_real_time_when_the_agent_is_killed_in_a_boost,
    virtual_clock(),
    cpus(2),
    kernels(NEWEST)
);
