//! `colo top` agrees with the kernel's own accounts.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::find;
use crate::{
    cpu::{Layout, cpu_time, start_hog, start_measuring, work},
    fixture::{Actor, colo, now},
    harness::NEWEST,
    test,
};

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or(f64::NAN)
}

fn top_shows_use_by_class_and_who_delays_whom() -> Result<()> {
    let tree = Layout::Mixed.build()?;
    // A dry run leaves the contest as it is, so that it is steady.
    let agent = start_measuring(&tree.batch.batch_rule(), &["--dry-run"], &tree.service)?;
    let mut service = Actor::spawn(work::pulse, &(Some(0), 10), &tree.service)?;
    service.wait_ready()?;

    // Checks the cores of each class, and gives batch's with the service's waits.
    let look = || {
        let used = || anyhow::Ok([cpu_time(&tree.service)?, cpu_time(&tree.batch)?]);
        let (before, start) = (used()?, now());
        let top = agent.json("top")?;
        let (after, span) = (used()?, now() - start);
        let cpu = find(&top["resources"], "name", "cpu")?;
        for (i, class) in ["online", "batch"].into_iter().enumerate() {
            let cores = (after[i] - before[i]).div_duration_f64(span);
            ensure!((number(&cpu[class]) - cores).abs() < 0.15, "{class} used {cores:.2}: {cpu}");
        }
        let waits = find(&top["waits"], "cgroup", tree.service.name()).unwrap_or_default();
        println!("{cpu} {waits}");
        anyhow::Ok((number(&cpu["batch"]), waits))
    };
    let (cores, waits) = look()?;
    ensure!(cores < 0.02 && waits["batch"].as_f64().is_none_or(|it| it == 0.0), "{cores} {waits}");

    let _hogs = [start_hog(&tree.batch, Some(0))?, start_hog(&tree.batch, Some(0))?];
    let (cores, waits) = look()?;
    ensure!(
        cores > 0.3 && (0.1..cores + 0.05).contains(&number(&waits["batch"])),
        "{cores} {waits}"
    );
    ensure!(waits["behind"] == json!([tree.batch.name()]), "{waits}");

    let frame = agent.cli("top")?;
    let row = |start: &str| frame.lines().find(|row| row.starts_with(start)).unwrap_or_default();
    ensure!(row(tree.service.name()).ends_with(tree.batch.name()), "no culprit in\n{frame}");
    let actions = frame.split_once("RECENT ACTIONS").unwrap_or_default().1;
    ensure!(actions.contains(tree.batch.name()) && !frame.contains('\x1b'), "{frame}");
    agent.stop()?;
    colo("top")?.exits(1, &["no agent is running"])
}
test!(top_shows_use_by_class_and_who_delays_whom, virtual_clock(), kernels(NEWEST), long());
