//! The peak suite: evictions on a simulated node with a daily peak, with and without acting ahead.

use anyhow::Result;
use colo_sim::peak::{self, Outcome};

use super::{Bench, Table};

pub fn run(bench: &mut Bench) -> Result<()> {
    let nodes: Vec<_> = (1..=20).map(peak::node).collect();
    let total = |of: fn(&Outcome) -> f64| {
        [0, 1, 2].map(|case| nodes.iter().map(|it| of(&it[case])).sum::<f64>())
    };
    let (evictions, work) = (total(|it| it.evictions.into()), total(|it| it.work));
    let avoided = evictions.map(|count| 1.0 - count / evictions[0]);

    let title = format!("A daily peak: {} nodes, 11 days each after warm-up", nodes.len());
    let columns = ["nothing", "acting ahead", "and starting only what is lendable"];
    let mut table = Table::new(title, &columns).simulated();
    table.note("evictions", evictions.map(|count| count.to_string()));
    let shares = avoided.map(|share| format!("{:.0}%", share * 100.0));
    table.row("avoided", shares, "50% or more", avoided[1..].iter().all(|share| *share >= 0.5));
    table.note("batch work finished", work.map(|done| format!("{:.0}%", done / work[0] * 100.0)));
    bench.print(&table);
    bench.save("peak", &nodes)
}
