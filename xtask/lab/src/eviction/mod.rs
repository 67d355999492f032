//! Batch that delays a service even at its floor is evicted, if its rule allows that.

use std::{
    process::Command,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use anyhow::{Result, ensure};
use nix::sys::signal::{SigHandler, Signal, signal};

use crate::{
    agent::{assert_explained, feature},
    cpu::burn,
    fixture::{Actor, Agent, Cgroup, Place, Process, Undo, actor, colo, wait_until},
    harness::NEWEST,
    role, test,
};

const GRACE: Duration = Duration::from_secs(3);

static TERMINATED: AtomicBool = AtomicBool::new(false);

/// A hog that is ready once at its start, and again at each SIGTERM, on which it may exit.
fn hog(exits: bool) -> Result<()> {
    extern "C" fn note(_: i32) {
        TERMINATED.store(true, Ordering::Relaxed);
    }
    // SAFETY: the handler only stores to an atomic.
    unsafe { signal(Signal::SIGTERM, SigHandler::Handler(note)) }?;
    actor::ready();
    loop {
        burn(1000);
        if TERMINATED.swap(false, Ordering::Relaxed) {
            actor::ready();
            if exits {
                return Ok(());
            }
        }
    }
}
role!(hog);

fn service((): ()) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(1);
    while !actor::stopping() {
        burn(random.u32(500..5000));
        thread::sleep(Duration::from_micros(random.u64(..8000)));
    }
    Ok(())
}
role!(service);

fn start_hog(cgroup: &Cgroup, exits: bool) -> Result<Actor<()>> {
    let mut hog = Actor::spawn(hog, &exits, cgroup)?;
    hog.wait_ready()?;
    Ok(hog)
}

fn is_populated(cgroup: &Cgroup) -> Result<bool> {
    Ok(cgroup.stat("cgroup.events", "populated")? == 1)
}

fn wait_for_log(agent: &Agent, phrase: &str) -> Result<()> {
    wait_until(&format!("the agent says `{phrase}`"), || Ok(agent.log()?.contains(phrase)))
}

/// The mixed layout: batch has its parent's rank against the service, so only eviction ends the harm.
fn the_willing_are_evicted_in_order_and_the_rest_live() -> Result<()> {
    let (web, _shared) = (Cgroup::with_weight("web", 100)?, Cgroup::with_weight("shared", 100)?);
    let job = |name: &str| Cgroup::with_weight(&format!("shared/{name}"), 100);
    // With no online work in it, the parent would get the least weight.
    let neighbour = job("neighbour")?;
    let _sleeper = Actor::spawn(crate::cpu::work::blocked, &(), &neighbour)?;
    let (stubborn, polite) = (job("stubborn")?, job("polite")?);
    let (pardoned, unwilling) = (job("pardoned")?, job("unwilling")?);
    let always =
        |job: &Cgroup, level| format!("{}level = {level}\nevict = 'always'\n", job.batch_rule());
    let config = [
        format!(
            "[eviction]\ngrace = '{GRACE:?}'\ncool_down = '1s'\n[interference]\nfloor = '50%'\n"
        ),
        format!("{}level = 1\n", unwilling.batch_rule()),
        always(&stubborn, 1),
        always(&polite, 2),
        always(&pardoned, 3),
    ]
    .concat();
    let _service = Actor::spawn(service, &(), &web)?;
    let _unwilling_hog = start_hog(&unwilling, true)?;
    let below = Cgroup::new("shared/stubborn/below")?;
    let mut stubborn_hog = start_hog(&below, false)?;
    let mut polite_hog = start_hog(&polite, true)?;

    let agent = Agent::start_with(&config, &["--dry-run"], Place::default())?;
    wait_for_log(&agent, "would have evicted it for interference")?;
    thread::sleep(GRACE + Duration::from_secs(1));
    ensure!(is_populated(&stubborn)? && is_populated(&polite)?, "a dry run evicted");
    agent.stop()?;

    // One that ignores SIGTERM runs, unthrottled and thawed, until its grace period is over.
    let agent = Agent::start(&config)?;
    stubborn_hog.wait_ready()?;
    stubborn.write("cgroup.freeze", 1)?;
    thread::sleep(GRACE / 3);
    let found = (stubborn.read("cgroup.freeze")?, stubborn.read("cpu.max")?);
    ensure!(found == ("0".into(), "max 100000".into()), "it cannot exit: {found:?}");
    ensure!(
        is_populated(&stubborn)? && is_populated(&polite)?,
        "it got no grace, or was not alone"
    );
    wait_for_log(&agent, "stubborn: evicted: it ended after the kill (even at the floor")?;
    ensure!(!is_populated(&stubborn)?, "it outlived its eviction");
    wait_until("its owner's freeze is back", || Ok(stubborn.read("cgroup.freeze")? == "1"))?;

    polite_hog.wait_ready()?;
    polite_hog.join()?;
    wait_for_log(&agent, "polite: evicted: it ended within its grace period")?;
    wait_for_log(&agent, "unwilling may be evicted only for memory")?;
    ensure!(!agent.log()?.contains("eviction is degraded"), "a forbidden kill is no fault");

    let mut pardoned_hog = start_hog(&pardoned, false)?;
    pardoned_hog.wait_ready()?;
    agent.cli("class set shared/pardoned online")?;
    wait_for_log(&agent, "called off its eviction (it is not batch)")?;
    thread::sleep(GRACE * 2);
    ensure!(is_populated(&pardoned)?, "an online workload was killed");
    // As online work it would starve its batch siblings, which then delay nobody.
    drop(pardoned_hog);

    let _restarted = start_hog(&polite, true)?;
    wait_for_log(&agent, "evicting only gets it restarted: shared/polite")?;
    wait_for_log(&agent, "eviction is degraded: nothing can be evicted")?;
    thread::sleep(GRACE);
    for cgroup in [&unwilling, &polite] {
        ensure!(is_populated(cgroup)?, "{} was killed", cgroup.name());
    }
    agent.stop()
}
test!(
    the_willing_are_evicted_in_order_and_the_rest_live,
    virtual_clock(),
    kernels(NEWEST),
    timeout(200)
);

fn off_evicts_all_batch_only_when_asked_to() -> Result<()> {
    let (web, kept) = (Cgroup::new("web")?, Cgroup::new("kept")?);
    let (stubborn, polite) = (Cgroup::new("stubborn")?, Cgroup::new("polite")?);
    let config = [
        "[eviction]\ngrace = '1s'\n".into(),
        format!("{}evict = 'never'\n", kept.batch_rule()),
        stubborn.batch_rule(),
        polite.batch_rule(),
    ];
    let agent = Agent::start(&config.concat())?;
    agent.cli("off")?;
    let hogs = [(&web, true), (&kept, true), (&stubborn, false), (&polite, true)];
    let _hogs =
        hogs.into_iter().map(|(it, exits)| start_hog(it, exits)).collect::<Result<Vec<_>>>()?;
    agent.cli("off")?;
    thread::sleep(Duration::from_secs(2));
    ensure!(is_populated(&stubborn)? && is_populated(&polite)?, "a plain `colo off` evicted");

    colo("off --evict-batch")?.exits(0, &["evicting 2 workloads", "kept stays"])?;
    wait_until("both have ended", || Ok(!is_populated(&stubborn)? && !is_populated(&polite)?))?;
    ensure!(is_populated(&web)? && is_populated(&kept)?, "one that may not go was evicted");
    Ok(())
}
test!(off_evicts_all_batch_only_when_asked_to, kernels(NEWEST));

fn cron_outlives_the_eviction_of_its_jobs() -> Result<()> {
    let cron = Cgroup::new("cron.service")?;
    let mut daemon = Command::new("setsid");
    daemon.args([
        "sh",
        "-c",
        "sleep 0.1; setsid -w sh -c \"trap '' TERM; sleep 600 & wait\"; exec sleep 600",
    ]);
    Place::from(&cron).apply(&mut daemon)?;
    let daemon = Process::spawn(&mut daemon)?;
    let processes = || cron.read("cgroup.procs");
    wait_until("the job runs", || Ok(processes()?.lines().count() >= 3))?;

    let agent = Agent::start(&format!("[eviction]\ngrace = '1s'\n{}", cron.batch_rule()))?;
    agent.cli("off --evict-batch")?;
    wait_for_log(&agent, "evicted: it ended")?;
    wait_until("only the daemon is left", || Ok(processes()? == daemon.pid().to_string()))
}
test!(cron_outlives_the_eviction_of_its_jobs, kernels(NEWEST));

fn eviction_is_unsupported_on_a_read_only_mount() -> Result<()> {
    let job = Cgroup::new("job")?;
    let remount = |mode| format!("mount -o remount,bind,{mode} /sys/fs/cgroup");
    let _mount = Undo::after(remount("ro"), remount("rw"))?;
    let agent = Agent::start(&job.batch_rule())?;
    assert_explained(&feature(&agent, "eviction")?, "read-only")
}
test!(eviction_is_unsupported_on_a_read_only_mount, kernels(NEWEST));
