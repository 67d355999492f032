//! The scheduling suite: what consulting the extender costs the scheduler.

use std::time::Duration;

use anyhow::Result;
use colo_lab::{
    cluster::extender::throughput::{Figures, Size, measure},
    harness::Job,
};

use super::{Bench, Table, median};

const SIZE: Size = Size { nodes: 500, pods: 2000, runs: 5 };
const PERCENT: f64 = 85.0;

pub fn run(bench: &mut Bench) -> Result<()> {
    let job = Job { timeout: Duration::from_secs(600), ..Job::new(measure, &SIZE)? };
    let figures: Figures = bench.lab.in_cluster(&job)?;

    let title =
        format!("Scheduling {} batch pods on {} nodes, under a quota", SIZE.pods, SIZE.nodes);
    let mut table = Table::new(title, &["stock", "Colo"]).native();
    let both = [&figures.stock, &figures.colo];
    let show = |rates: &Vec<f64>| rates.iter().map(|it| format!("{it:.0}")).collect::<Vec<_>>();
    table.note("pods a second, each run", both.map(|rates| show(rates).join(", ")));
    let [stock, colo] = both.map(|rates| median(rates.clone()));
    let percent = colo / stock * 100.0;
    let cells = [format!("{stock:.0}"), format!("{colo:.0}, {percent:.0}%")];
    table.row("median", cells, &format!("{PERCENT}% or more"), percent >= PERCENT);
    bench.print(&table);
    bench.save("scheduling", &figures)
}
