//! A small soak, and proof that the soak's checks can fail.

use std::process::Command;

use anyhow::{Result, ensure};

use super::{Holding, Params, Run, canary::Canary, holdings::Holdings};
use crate::{
    fixture::{Cgroup, Place, Process, colo, sh, wait_until},
    harness::NEWEST,
    test,
};

fn a_short_soak_breaks_no_promise() -> Result<()> {
    let figures = super::soak(Params { seed: 1, scale: 1, scheduler: false })?;
    let baseline = &figures.holdings[0].1;
    let leaks = figures.holdings.iter().flat_map(|(_, later)| later.leaks(baseline));
    ensure!(leaks.count() == 0, "{:?}", figures.holdings);
    Ok(())
}
test!(a_short_soak_breaks_no_promise, kernels(NEWEST), long(), timeout(180));

fn a_canary_notices_each_kind_of_harm() -> Result<()> {
    let online = Cgroup::with_weight("online", 100)?;
    ["memory", "io", "cpuset"].into_iter().try_for_each(|it| online.enable(it))?;
    let mut sleep = Command::new("sleep");
    Place::from(&online).apply(sleep.arg("infinity"))?;
    let process = Process::spawn(&mut sleep)?;
    let canary = Canary::new(&online)?;
    let notices = |what: &str| wait_until(what, || Ok(canary.harm()?.contains(what)));
    for (file, harmful, free) in [
        ("cgroup.freeze", "1", "0"),
        ("cpu.idle", "1", "0"),
        ("cpu.weight", "1", "100"),
        ("memory.high", "1G", "max"),
        ("io.weight", "1", "100"),
        ("cpuset.cpus", "0", "0-1"),
    ] {
        let harm = canary.harm()?;
        ensure!(harm.is_empty(), "{harm:?}, before anything was written to {file}");
        // Undone before the canary looks.
        online.write(file, harmful).and_then(|()| online.write(file, free))?;
        notices(file)?;
    }
    sh(format!("chrt --idle --pid 0 {0}; echo 1000 > /proc/{0}/oom_score_adj", process.pid()))?;
    notices("SCHED_IDLE").and_then(|()| notices("oom_score_adj"))?;
    online.write("cpu.max", "1000 10000")?;
    let mut spin = Command::new("sh");
    Place::from(&online).apply(spin.args(["-c", "while :; do :; done"]))?;
    let _spinner = Process::spawn(&mut spin)?;
    notices("cpu.max").and_then(|()| notices("nr_throttled"))?;
    drop(process);
    notices("a process has ended")
}
test!(a_canary_notices_each_kind_of_harm, kernels(NEWEST));

fn a_soak_fails_if_online_work_is_taken_for_batch_or_anything_leaks() -> Result<()> {
    let mut run = Run::start(Params { seed: 1, scale: 1, scheduler: false })?;
    run.weigh("baseline")?;
    let baseline = run.figures.holdings[0].1.clone();
    // The agent rightly holds an entry for each, but to the count they are leaks.
    let extras = (0..4).map(|it| Cgroup::new(&format!("job-{it}"))).collect::<Result<Vec<_>>>()?;
    wait_until("the leaks are seen", || {
        let leaks = Holdings::of(run.agent.pid())?.leaks(&baseline);
        Ok([Holding::MapEntries, Holding::JournalEntries].iter().all(|it| leaks.contains(it)))
    })?;
    drop(extras);

    colo("class set web batch")?.success()?;
    wait_until("packets are lost", || Ok(run.watch.seen().lost > 0))?;
    let verdict = super::ensure_unharmed(&run.watch.seen()).err().map(|it| it.to_string());
    ensure!(verdict.as_ref().is_some_and(|it| it.contains("web: cpu.idle")), "{verdict:?}");
    run.stop()
}
test!(a_soak_fails_if_online_work_is_taken_for_batch_or_anything_leaks, kernels(NEWEST), long());
