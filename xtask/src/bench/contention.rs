//! The contention suite: whether pod groups that compete, under faults, are left partly bound.

use std::time::Duration;

use anyhow::Result;
use colo_lab::{
    cluster::gang::contention::{Figures, Run, measure},
    harness::Job,
};

use super::{Bench, Table};

const GROUPS: usize = 200;

pub fn run(bench: &mut Bench) -> Result<()> {
    let under = |stock: bool| -> Result<Figures> {
        let job = Job::new(measure, &Run { groups: GROUPS, stock })?;
        bench.lab.in_cluster(&Job { timeout: Duration::from_secs(900), ..job })
    };
    let (stock, colo) = (under(true)?, under(false)?);

    let Figures { pods, room, .. } = colo;
    let title = format!("{GROUPS} groups, {pods} pods, room for {room} on simulated nodes");
    let mut table = Table::new(title, &["stock", "Colo"]).native();
    let both = [&stock, &colo];
    let cells = |figure: fn(&Figures) -> usize| both.map(|it| figure(it).to_string());
    table.row("groups partly bound", cells(|it| it.partly_bound), "none", colo.partly_bound == 0);
    table.note("pods that they hold", cells(|it| it.pods_of_partly_bound));
    // A scheduler that binds nothing would meet the first target too.
    table.row("groups whole", cells(|it| it.whole), "some", colo.whole > 0);
    table.note("pods that they run", cells(|it| it.pods_of_whole));
    let settled = both.map(|it| String::from(if it.settled { "yes" } else { "no" }));
    table.note("binding had stopped", settled);
    bench.print(&table);
    bench.save("contention", &both)
}
