//! The io suite: fio's random reads beside bulk writes, on a virtual disk that has a limit.

use std::time::Duration;

use anyhow::Result;
use colo_lab::{
    harness::{Job, Spec},
    io::{self, Case, Limit, ONSET, Params, Run},
};

use super::{Bench, Table};

const SECONDS: u64 = 30;
const MAX_RISE: f64 = 10.0;
const MIN_SHARE: f64 = 90.0;
const CASES: [Case; 5] =
    [Case::Alone, Case::Nothing, Case::BuiltinCost, Case::Colo, Case::ColoWithModel];
const COLUMNS: [&str; 5] = ["alone", "nothing", "built-in io.cost", "Colo", "Colo, with a model"];
const COLO: usize = 3;
const SETTINGS: [(Limit, bool); 3] =
    [(Limit::Rate, false), (Limit::Rate, true), (Limit::Queue, false)];

pub fn run(bench: &mut Bench) -> Result<()> {
    let mut all = Vec::new();
    for kernel in bench.kernels.clone() {
        for (limit, buffered) in SETTINGS {
            let writes = if buffered { "buffered" } else { "direct" };
            let disk = if limit == Limit::Rate { "100 MiB/s" } else { "two requests at a time" };
            let title = format!("Disk of {disk}, {writes} writes, Linux {kernel}");
            eprintln!("{title}");
            // The model is that of the rate-limited disk.
            let cases = if limit == Limit::Rate { &CASES[..] } else { &CASES[..=COLO] };
            let job =
                |&case| Job::new(io::measure, &Params { case, limit, buffered, seconds: SECONDS });
            let jobs = cases.iter().map(job).collect::<Result<Vec<_>>>()?;
            let runs: Vec<Run> = bench.lab.run(&Spec::new(kernel).virtual_clock(), &jobs)?;
            bench.print(&table(title, limit, &runs));
            all.push((kernel, limit, buffered, runs));
        }
    }
    bench.save("io", &all)
}

fn table(title: String, limit: Limit, runs: &[Run]) -> Table {
    let mut table = Table::new(format!("{title}: {SECONDS} s"), &COLUMNS[..runs.len()]);
    let millis = |run: &Run| format!("{:.2} ms", run.reads.p99.as_secs_f64() * 1e3);
    table.note("online p99", runs.iter().map(millis));
    table
        .note("online reads a second", runs.iter().map(|it| format!("{:.0}", it.reads.per_second)));

    let mut rise = |label: &str, p99: fn(&Run) -> Duration| {
        let rises = runs.iter().map(|it| (p99(it).div_duration_f64(p99(&runs[0])) - 1.0) * 100.0);
        let cells = rises.clone().map(|rise| format!("{rise:+.1}%"));
        // Where requests queue behind each other, any work of batch's delays some.
        if limit == Limit::Queue {
            return table.note(label, cells);
        }
        let met = rises.skip(COLO).all(|rise| rise <= MAX_RISE);
        table.row(label, cells, &format!("{MAX_RISE}% or less"), met);
    };
    rise("rise in p99", |run| run.reads.p99);
    rise(&format!("rise after the first {ONSET:?}"), |run| run.reads.settled_p99);

    // The disk's capacity is what batch gets of it alone, with nothing in the way.
    let shares =
        |rate: fn(&Run) -> f64| runs.iter().map(move |it| rate(it) / runs[1].before * 100.0);
    let percent = |share: f64| format!("{share:.0}%");
    for (label, rate) in [
        ("batch alone", (|run| run.before) as fn(&Run) -> f64),
        ("batch, once online has left", |run| run.after),
    ] {
        let met = shares(rate).skip(COLO).all(|share| share >= MIN_SHARE);
        table.row(label, shares(rate).map(percent), &format!("{MIN_SHARE}% or more"), met);
    }
    table.note("batch beside online", shares(|run| run.beside).map(percent));
    table
}
