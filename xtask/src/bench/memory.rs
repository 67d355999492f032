//! The memory suite: a service that grows, and one that serves from its cache, beside batch.

use anyhow::Result;
use colo_lab::{
    harness::{Job, Kernel, Spec},
    memory::{self, Case, Grown, Growth, Holding, Served, Serving},
};

use super::{Bench, Table};

const CASES: [Case; 3] = [Case::Alone, Case::Nothing, Case::Colo];
const COLUMNS: [&str; 3] = ["alone", "nothing", "colo"];
const MAX_RISE: f64 = 0.05;
const SERVING: Serving = Serving { working_set: 500, streamed: 6 << 10, seconds: 20 };

pub fn run(bench: &mut Bench) -> Result<()> {
    let mut all = Vec::new();
    for kernel in bench.kernels.clone() {
        let spec = Spec { memory_mib: 1536, ..Spec::new(kernel).virtual_clock() };
        let holdings = [Holding::Anonymous, Holding::Zram, Holding::Cache];
        let jobs = holdings.into_iter().flat_map(|holding| {
            let growth = Growth { holding, batch: [350, 150], online: 950, rate: 200 };
            CASES.map(|case| Job::new(memory::growth, &(case, growth)))
        });
        eprintln!("Memory on {kernel}: growth");
        let grown = bench.lab.run(&spec, &jobs.collect::<Result<Vec<_>>>()?)?;
        for (holding, runs) in holdings.into_iter().zip(grown.chunks(CASES.len())) {
            bench.print(&growth_table(kernel, holding, runs));
        }
        eprintln!("Memory on {kernel}: serving");
        let jobs = CASES.into_iter().map(|case| Job::new(memory::serving, &(case, SERVING)));
        let served = bench.lab.run(&spec, &jobs.collect::<Result<Vec<_>>>()?)?;
        bench.print(&serving_table(kernel, &served));
        all.push((kernel, grown, served));
    }
    bench.save("memory", &all)
}

fn growth_table(kernel: Kernel, holding: Holding, runs: &[Grown]) -> Table {
    let what = match holding {
        Holding::Anonymous => "anonymous memory",
        Holding::Zram => "anonymous memory, with zram",
        Holding::Cache => "page cache",
    };
    let mut table =
        Table::new(format!("Online grows, Linux {kernel}: batch holds {what}"), &COLUMNS);
    let colo = runs[2];
    let rise = |run: &Grown| Some(run.took?.div_duration_f64(runs[0].took?) - 1.0);
    let times = runs.iter().map(|run| match run.took.zip(rise(run)) {
        Some((took, rise)) => format!("{:.2} s ({:+.1}%)", took.as_secs_f64(), rise * 100.0),
        None => "killed".into(),
    });
    let evicts = holding == Holding::Anonymous;
    if evicts {
        table.row(
            "time to grow",
            times,
            "+5% or less",
            rise(&colo).is_some_and(|it| it <= MAX_RISE),
        );
    } else {
        table.note("time to grow", times);
    }
    let kills = runs.iter().map(|run| run.oom_kills.to_string());
    table.row("kernel OOM kills", kills, "0", colo.oom_kills == 0);
    for (index, level) in [1, 5].into_iter().enumerate() {
        let fate = |lives| if lives { "lives" } else { "ended" };
        let fates = ["-"].into_iter().chain(runs[1..].iter().map(|run| fate(run.lives[index])));
        let wanted = !(evicts && level == 1);
        table.row(
            &format!("level {level}"),
            fates.map(Into::into),
            fate(wanted),
            colo.lives[index] == wanted,
        );
    }
    let held = runs.iter().map(|run| if run.is_held { "yes" } else { "no" }.into());
    table.row("ends frozen or capped", held, "no", !colo.is_held);
    table
}

fn serving_table(kernel: Kernel, runs: &[Served]) -> Table {
    let title = format!("Online serves from its cache, Linux {kernel}: batch streams 6 GiB");
    let mut table = Table::new(title, &COLUMNS);
    let rise = |run: &Served| run.p99.div_duration_f64(runs[0].p99) - 1.0;
    let p99 = |run: &Served| {
        format!("{:.2} ms ({:+.1}%)", run.p99.as_secs_f64() * 1e3, rise(run) * 100.0)
    };
    table.row("p99", runs.iter().map(p99), "+5% or less", rise(&runs[2]) <= MAX_RISE);
    table.note("cache kept", runs.iter().map(|run| format!("{:.0}%", run.kept * 100.0)));
    table
}
