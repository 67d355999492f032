use anyhow::ensure;

use super::*;
use crate::{
    fixture::{Machine, Place, sh, wait_until},
    harness::NEWEST,
    test,
};

/// Online grows past what is available beside batch.
fn growth_of(case: Case, holding: Holding) -> Result<Grown> {
    let online = if holding == Holding::Zram { 510 } else { 550 };
    // Once the first is gone, the rest must fit beside the agent's own locked memory.
    growth((case, Growth { holding, batch: [290, 30], online, rate: 200 }))
}

fn online_grows_at_the_cost_of_the_lowest_level_alone() -> Result<()> {
    let control = growth_of(Case::Nothing, Holding::Anonymous)?;
    ensure!(control.oom_kills > 0 && control.took.is_none(), "no harm to prevent: {control:?}");
    let run = growth_of(Case::Colo, Holding::Anonymous)?;
    ensure!(run.oom_kills == 0 && run.lives == [false, true] && !run.is_held, "{run:?}");
    let run = growth_of(Case::Colo, Holding::Zram)?;
    ensure!(run.oom_kills == 0 && run.lives == [true, true], "with zram: {run:?}");
    Ok(())
}
test!(
    online_grows_at_the_cost_of_the_lowest_level_alone,
    virtual_clock(),
    kernels(NEWEST),
    timeout(200)
);

fn online_keeps_its_cache_while_batch_streams() -> Result<()> {
    let kept = |case| serving((case, Serving { working_set: 200, streamed: 1300, seconds: 1 }));
    let (control, run) = (kept(Case::Nothing)?.kept, kept(Case::Colo)?.kept);
    // The multi-generation LRU takes a little from a protected cgroup before batch is capped.
    ensure!(control < 0.7 && run > 0.85, "it kept {run:.2}, and without Colo {control:.2}");
    Ok(())
}
test!(online_keeps_its_cache_while_batch_streams, virtual_clock(), kernels(NEWEST), timeout(120));

fn score(pid: u32) -> Result<String> {
    Ok(fs::read_to_string(format!("/proc/{pid}/oom_score_adj"))?.trim().into())
}

fn a_hungry_job_is_capped_and_a_killed_agent_leaves_it_free() -> Result<()> {
    let (web, job) = (Cgroup::new("shared/web")?, Cgroup::new("shared/job")?);
    let config = format!("[memory]\nheadroom = '50%'\nevict_below = '1%'\n{}", job.batch_rule());
    let resting = ready(Actor::spawn(work::grow, &(1, 1), &job)?)?;
    fs::write(format!("/proc/{}/oom_score_adj", resting.pid()), "-7")?;
    let machine = Machine::snapshot()?;
    let agent = Agent::start_with(&config, &["--dry-run"], Place::default())?;
    ensure!(agent.log()?.contains("shared/web: would protect its memory"), "{}", agent.log()?);
    ensure!(score(resting.pid())? == "-7", "a dry run changed a score");
    agent.stop()?;
    machine.assert_unchanged()?;

    let agent = Agent::start(&config)?;
    let lows = [web.read("../memory.low")?, web.read("memory.low")?, job.read("memory.low")?];
    ensure!(lows == ["max", "max", "0"], "memory.low: {lows:?}");
    let scores = [score(resting.pid())?, score(agent.pid())?];
    ensure!(scores == ["1000", "-1000"], "the OOM scores of batch and the agent: {scores:?}");
    let status = fs::read_to_string(format!("/proc/{}/status", agent.pid()))?;
    ensure!(status.lines().any(|it| it.starts_with("VmLck") && !it.ends_with(" 0 kB")), "{status}");
    // Its owner can still change the score, with no privilege.
    sh(format!("setpriv --bounding-set -sys_resource choom -p {} -n 0", resting.pid()))?;
    sh(format!("choom -p {} -n -7", resting.pid()))?;

    let mut hungry = Actor::spawn(work::grow, &(480, 200), &job)?;
    wait_until("it is capped", || is_held(&job))?;
    thread::sleep(Duration::from_secs(3));
    let size = job.read("memory.current")?.parse::<u64>()? / MIB;
    ensure!(size < 440, "it grew to {size} MiB");
    ensure!(agent.cli("status")?.contains("capped its memory at"), "{}", agent.cli("status")?);
    agent.kill()?;
    wait_until("the guard lifts the cap", || Ok(!is_held(&job)?))?;
    hungry.wait_ready()?;
    ensure!(web.read("memory.low")? == "max", "protection ended with the agent");

    crate::fixture::colo("restore")?.success()?;
    ensure!(score(resting.pid())? == "-7", "its score is now {}", score(resting.pid())?);
    hungry.stop()?;
    machine.assert_unchanged()
}
test!(a_hungry_job_is_capped_and_a_killed_agent_leaves_it_free, virtual_clock(), timeout(120));

fn cold_cache_is_trimmed_on_a_node_with_room() -> Result<()> {
    let (_disks, job) = (disks()?, accounted("job")?);
    let _cache = ready(Actor::spawn(work::cache, &Stretch { disk: 0, mib: 200 }, &job)?)?;
    let lost_with = |trim: bool| {
        let agent = Agent::start(&format!("[memory]\ntrim = {trim}\n{}", job.batch_rule()))?;
        let before = job.stat("memory.stat", "file")?;
        thread::sleep(Duration::from_secs(12));
        ensure!(agent.log()?.contains("job: trimmed") == trim, "{}", agent.log()?);
        agent.stop()?;
        Ok(before.saturating_sub(job.stat("memory.stat", "file")?) / MIB)
    };
    let (control, trimmed) = (lost_with(false)?, lost_with(true)?);
    ensure!(control == 0 && trimmed >= 5, "it lost {trimmed} MiB, and without trimming {control}");
    Ok(())
}
test!(cold_cache_is_trimmed_on_a_node_with_room, virtual_clock(), kernels(NEWEST));
