//! The CPU suite: a service's p99 alone, beside unprotected hogs, and with Colo.

use anyhow::Result;
use colo_lab::{
    cpu::{self, Case, Layout, Params, Requests, Run},
    harness::{Job, Kernel, Spec},
};
use serde::Serialize;

use super::{Bench, Table};

/// An idle cgroup still wins a whole tick now and then, so single runs scatter.
const RUNS: u64 = 5;
const REQUESTS: usize = 3000;
const MAX_RISE: f64 = 0.03;
const MIN_CPU_USE: f64 = 0.95;

/// Every case gets the same seeds, so the runs at one index saw the same requests.
#[derive(Serialize)]
struct Measured {
    kernel: Kernel,
    layout: Layout,
    alone: Vec<Run>,
    nothing: Vec<Run>,
    colo: Vec<Run>,
}

pub fn run(bench: &mut Bench) -> Result<()> {
    let mut all = Vec::new();
    for kernel in bench.kernels.clone() {
        let measured = measure(bench, kernel, Layout::Sibling)?;
        bench.print(&table(&measured));
        all.push(measured);
    }
    bench.save("cpu", &all)
}

fn measure(bench: &Bench, kernel: Kernel, layout: Layout) -> Result<Measured> {
    let runs = |case| {
        eprintln!("CPU on {kernel}: {layout:?}, {case:?}");
        let params = |seed| Params { layout, case, requests: Requests { seed, count: REQUESTS } };
        let jobs = (1..=RUNS).map(|seed| Job::new(cpu::measure, &params(seed)));
        bench.lab.run(&Spec::new(kernel).virtual_clock(), &jobs.collect::<Result<Vec<_>>>()?)
    };
    let (alone, nothing, colo) = (runs(Case::Alone)?, runs(Case::Nothing)?, runs(Case::Colo)?);
    Ok(Measured { kernel, layout, alone, nothing, colo })
}

fn table(Measured { kernel, layout, alone, nothing, colo }: &Measured) -> Table {
    let cases = [alone, nothing, colo];
    let p99 = cases.map(|runs| Spread::of(runs.iter().map(|run| run.p99.as_secs_f64())));
    let cpu_use = cases.map(|runs| Spread::of(runs.iter().map(|run| run.cpu_use)));
    let rise = cases
        .map(|runs| Spread::of(runs.iter().zip(alone).map(|(run, alone)| run.rise_over(alone))));
    let signed = |fraction: f64| format!("{:+.1}%", fraction * 100.0);

    let layout = format!("{layout:?}").to_lowercase();
    let mut table = Table::new(
        format!(
            "CPU, {layout} layout, Linux {kernel}: median of {RUNS} runs of {REQUESTS} requests"
        ),
        &["alone", "nothing", "Colo"],
    );
    table.note("service p99", p99.map(|p99| format!("{:.2} ms", p99.median * 1e3)));
    table.row(
        "rise in p99",
        rise.map(|rise| signed(rise.median)),
        &format!("{:.0}% or less", MAX_RISE * 100.0),
        rise[2].median <= MAX_RISE,
    );
    table.note("rise in the worst run", rise.map(|rise| signed(rise.highest)));
    table.row(
        "CPU used",
        cpu_use.map(|used| format!("{:.1}%", used.median * 100.0)),
        &format!("{:.0}% or more", MIN_CPU_USE * 100.0),
        cpu_use[2].median >= MIN_CPU_USE,
    );
    table
}

#[derive(Clone, Copy)]
struct Spread {
    median: f64,
    highest: f64,
}

impl Spread {
    fn of(values: impl Iterator<Item = f64>) -> Self {
        let mut values: Vec<_> = values.collect();
        values.sort_by(f64::total_cmp);
        Self { median: values[values.len() / 2], highest: values[values.len() - 1] }
    }
}
