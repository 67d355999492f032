//! A kill must be needed, and must help.

use anyhow::ensure;

use super::*;
use crate::{
    fixture::{agent::batch_rule, field, wait_within},
    harness::NEWEST,
    test,
};

struct Job {
    holder: Actor<Duration>,
    cgroup: Cgroup,
}

impl Job {
    /// Returns while it may still be growing.
    fn start(name: &str, mib: u32) -> Result<Self> {
        let cgroup = accounted(name)?;
        Ok(Self { holder: Actor::spawn(work::grow, &(mib, 200), &cgroup)?, cgroup })
    }

    fn holding(name: &str, mib: u32) -> Result<Self> {
        let mut job = Self::start(name, mib)?;
        job.holder.wait_ready().map(|()| job)
    }

    fn lives(&self) -> bool {
        self.cgroup.stat("cgroup.events", "populated").is_ok_and(|it| it == 1)
    }
}

/// In MiB: all memory, and what can still be had of it.
fn room() -> Result<(u32, u32)> {
    let info = fs::read_to_string("/proc/meminfo")?;
    let mib = |key| anyhow::Ok(u32::try_from(field(&info, key).context("no such field")? >> 10)?);
    let zones = fs::read_to_string("/proc/zoneinfo")?;
    let on_cpus = zones.lines().filter_map(|line| line.trim().strip_prefix("count:"));
    let on_cpus: u32 = on_cpus.filter_map(|pages| pages.trim().parse::<u32>().ok()).sum();
    Ok((mib("MemTotal")?, mib("MemAvailable")? + on_cpus / 256))
}

fn nobody_is_killed_on_a_full_node_until_online_grows_again() -> Result<()> {
    let agent = Agent::start(&batch_rule("job*"))?;
    let old = Job::holding("job-old", 20)?;
    agent.cli("off")?;
    let (total, available) = room()?;
    let _web = Job::holding("web", available - total * 7 / 100)?;
    agent.cli("on")?;
    let new = Job::start("job-new", 15)?;
    thread::sleep(Duration::from_secs(20));
    ensure!(room()?.1 < total * 8 / 100, "the node is not below the line: {:?}", room()?);
    ensure!(old.lives() && new.lives(), "a job was killed in vain");

    let more = accounted("more")?;
    let _more = Actor::spawn(work::grow, &(25, 5), &more)?;
    wait_within(Duration::from_secs(20), "the larger job goes", || Ok(!old.lives()))
}
test!(nobody_is_killed_on_a_full_node_until_online_grows_again, virtual_clock(), kernels(NEWEST));

fn a_memory_bomb_goes_before_the_small_jobs_of_a_lower_level() -> Result<()> {
    let config = format!("{}level = 1\n{}level = 5\n", batch_rule("small*"), batch_rule("bomb"));
    let _agent = Agent::start(&config)?;
    let small = (0..5).map(|it| Job::holding(&format!("small{it}"), 8));
    let (small, kills) = (small.collect::<Result<Vec<_>>>()?, oom_kills()?);
    let bomb = Job::start("bomb", 4000)?;
    wait_within(Duration::from_secs(150), "the bomb goes", || Ok(!bomb.lives()))?;
    ensure!(small.iter().all(Job::lives) && oom_kills()? == kills, "others paid for it");
    Ok(())
}
test!(
    a_memory_bomb_goes_before_the_small_jobs_of_a_lower_level,
    virtual_clock(),
    kernels(NEWEST),
    timeout(240)
);

fn many_small_jobs_go_as_fast_as_online_grows() -> Result<()> {
    let jobs = (0..100).map(|it| Job::holding(&format!("job{it}"), 4));
    let jobs = jobs.collect::<Result<Vec<_>>>()?;
    let _agent = Agent::start_settled(&batch_rule("job*"))?;
    let (web, kills, size) = (accounted("web")?, oom_kills()?, room()?.1 + 150);
    let took = ready(Actor::spawn(work::grow, &(size, 200), &web)?)?.stop()?;
    let (slowdown, left) =
        (took.as_secs_f64() * 200.0 / f64::from(size), jobs.iter().filter(|it| it.lives()).count());
    ensure!(oom_kills()? == kills && slowdown < 1.25, "online took {slowdown:.2} times as long");
    ensure!((10..80).contains(&left), "{left} jobs are left");
    Ok(())
}
test!(many_small_jobs_go_as_fast_as_online_grows, virtual_clock(), kernels(NEWEST), timeout(180));

fn a_slice_loses_one_scope_and_online_work_inside_batch_is_never_touched() -> Result<()> {
    let online = "[[workload]]\ncgroup = 'jobs/db'\nclass = 'online'\n";
    let db = Job::holding("jobs/db", 200)?;
    let (large, small) = (
        Job::holding("jobs/a.slice/large.scope", 250)?,
        Job::holding("jobs/a.slice/small.scope", 10)?,
    );
    let agent = Agent::start(&format!("[eviction]\ngrace = '1s'\n{online}{}", batch_rule("jobs")))?;
    let score = fs::read_to_string(format!("/proc/{}/oom_score_adj", db.holder.pid()))?;
    ensure!(score.trim() == "0", "the database has the OOM score {score}");

    let _web = Job::holding("web", room()?.1 + 20)?;
    ensure!([&db, &large, &small].map(Job::lives) == [true, false, true], "{}", agent.log()?);
    agent.cli("off --evict-batch")?;
    wait_within(Duration::from_secs(10), "all batch has gone", || Ok(!small.lives()))?;
    ensure!(db.lives(), "the database was evicted");
    Ok(())
}
test!(
    a_slice_loses_one_scope_and_online_work_inside_batch_is_never_touched,
    virtual_clock(),
    kernels(NEWEST)
);
