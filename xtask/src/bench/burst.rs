//! The burst suite: how long a bursty service is throttled by its own quota.

use anyhow::Result;
use colo_lab::{
    boost::{self, Case, Requests, Run},
    harness::{Job, Kernel, Spec},
};

use super::{Bench, Table};

const RUNS: u64 = 2;
const SECONDS: u64 = 45;
const MIN_FALL: f64 = 0.8;
const CASES: [Case; 5] = [Case::Nothing, Case::Burst, Case::Turbo, Case::Both, Case::BesideBatch];
const COLUMNS: [&str; 5] = ["nothing", "burst", "turbo", "both", "both, beside batch"];

pub fn run(bench: &mut Bench) -> Result<()> {
    let mut all = Vec::new();
    for kernel in bench.kernels.clone() {
        let measure = |case| {
            eprintln!("Burst on {kernel}: {case:?}");
            let job = |seed| Job::new(boost::measure, &(case, Requests { seed, seconds: SECONDS }));
            let jobs = (1..=RUNS).map(job).collect::<Result<Vec<_>>>()?;
            Ok((case, bench.lab.run(&Spec::new(kernel).virtual_clock(), &jobs)?))
        };
        let cases = CASES.into_iter().map(measure).collect::<Result<Vec<_>>>()?;
        bench.print(&table(kernel, &cases));
        all.push((kernel, cases));
    }
    bench.save("burst", &all)
}

/// Every case gets the same seeds.
fn table(kernel: Kernel, cases: &[(Case, Vec<Run>)]) -> Table {
    let mean = |figure: fn(&Run) -> f64| -> Vec<f64> {
        cases.iter().map(|(_, runs)| runs.iter().map(figure).sum::<f64>() / RUNS as f64).collect()
    };
    let (throttled, p95) = (mean(|it| it.throttled.as_secs_f64()), mean(|it| it.p95.as_secs_f64()));
    let fall: Vec<_> = throttled.iter().map(|time| 1.0 - time / throttled[0]).collect();

    let title = format!("Burst and turbo, Linux {kernel}: mean of {RUNS} runs of {SECONDS} s");
    let mut table = Table::new(title, &COLUMNS);
    table.note("time throttled", throttled.iter().map(|time| format!("{time:.2} s")));
    table.row(
        "fall in that time",
        fall.iter().map(|fall| format!("{:.0}%", fall * 100.0)),
        &format!("{:.0}% or more with both", MIN_FALL * 100.0),
        fall[3..].iter().all(|fall| *fall >= MIN_FALL),
    );
    table.note("service p95", p95.iter().map(|p95| format!("{:.0} ms", p95 * 1e3)));
    table
}
