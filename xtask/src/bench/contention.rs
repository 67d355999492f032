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
    let under = |stock: bool, has_faults: bool| -> Result<Figures> {
        let job = Job::new(measure, &Run { groups: GROUPS, stock, has_faults })?;
        bench.lab.in_cluster(&Job { timeout: Duration::from_secs(900), ..job })
    };
    let (stock, colo, calm) = (under(true, true)?, under(false, true)?, under(false, false)?);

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
    table.note(
        "seconds to fill the room",
        both.map(|figures| format!("{:.0}", figures.seconds_to_fill)),
    );
    let is_full = calm.settled && calm.pods_of_whole * 100 >= room * 95;
    let cells =
        [String::new(), format!("{:.0}, with {} pods", calm.seconds_to_fill, calm.pods_of_whole)];
    table.row(
        "the same, with no faults",
        cells,
        "60 or less",
        is_full && calm.seconds_to_fill <= 60.0,
    );
    bench.print(&table);
    bench.save("contention", &[&stock, &colo, &calm])
}
