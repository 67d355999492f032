//! The extender suite: how fast it answers in a large cluster, and in how much memory.

use std::time::Duration;

use anyhow::Result;
use colo_lab::{
    cluster::extender::scale::{Figures, Size, measure},
    harness::Job,
};

use super::{Bench, Table};

const SIZE: Size = Size { nodes: 5000, pods: 50_000, candidates: 500, rounds: 10_000 };
const P99: Duration = Duration::from_millis(2);
const MEMORY_MIB: u64 = 150;

pub fn run(bench: &mut Bench) -> Result<()> {
    let job = Job { timeout: Duration::from_secs(900), ..Job::new(measure, &SIZE)? };
    let figures: Figures = bench.lab.in_cluster(&job)?;

    let Size { nodes, pods, candidates, .. } = SIZE;
    let title = format!("The extender: {candidates} candidates of {nodes} nodes, {pods} pods");
    let mut table = Table::new(title, &["Colo"]).native();
    let show = |time: Duration| [format!("{:.2} ms", time.as_secs_f64() * 1000.0)];
    let p99 = percentile(&figures.live, 99);
    table.note("filter plus score, median", show(percentile(&figures.live, 50)));
    table.row("p99", show(p99), &format!("{P99:?} or less"), p99 <= P99);
    table.note("p99 with the API server idle", show(percentile(&figures.quiet, 99)));
    let mib = figures.peak_kib.div_ceil(1024);
    let target = format!("{MEMORY_MIB} MiB or less");
    table.row("peak resident memory", [format!("{mib} MiB")], &target, mib <= MEMORY_MIB);
    table.note("from start to ready", [format!("{:.1} s", figures.start.as_secs_f64())]);
    bench.print(&table);
    bench.save("extender", &figures)
}

fn percentile(times: &[Duration], percent: usize) -> Duration {
    let mut sorted = times.to_vec();
    sorted.sort_unstable();
    sorted[sorted.len() * percent / 100]
}
