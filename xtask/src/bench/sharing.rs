//! The sharing suite: whether teams get their shares, and groups their room.

use std::time::Duration;

use anyhow::Result;
use colo_lab::{
    cluster::gang::fairness::{Figures, GANG_PATIENCE, LOSSES, QUOTAS, WEIGHTS, measure},
    harness::Job,
};

use super::{Bench, Table};

pub fn run(bench: &mut Bench) -> Result<()> {
    let under = |is_stock: bool| -> Result<Figures> {
        bench
            .lab
            .in_cluster(&Job { timeout: Duration::from_secs(900), ..Job::new(measure, &is_stock)? })
    };
    let both = [under(true)?, under(false)?];
    let (colo, cells) = (&both[1], |cell: &dyn Fn(&Figures) -> String| both.each_ref().map(cell));
    let mut table =
        Table::new("Sharing lent capacity, on simulated nodes", &["stock", "Colo"]).native();

    let all: u32 = WEIGHTS.iter().sum();
    let is_fair = colo
        .shares
        .iter()
        .zip(WEIGHTS)
        .all(|(share, weight)| (share * f64::from(all) / f64::from(weight) - 1.0).abs() <= 0.1);
    let shares =
        cells(&|figures| figures.shares.map(|share| format!("{:.1}%", share * 100.0)).join(", "));
    table.row(&format!("shares, for the weights {WEIGHTS:?}"), shares, "within 10%", is_fair);
    table.row(
        "lent capacity booked",
        cells(&|figures| format!("{:.1}%", figures.booked * 100.0)),
        "95% or more",
        colo.booked >= 0.95,
    );
    let is_within = colo.peaks.iter().zip(QUOTAS).all(|(peak, quota)| *peak <= quota);
    table.row(
        "most cores at once",
        cells(&|figures| format!("{:?}", figures.peaks)),
        &format!("{QUOTAS:?} or less"),
        is_within,
    );

    let never = format!(">{}", GANG_PATIENCE.as_secs());
    let waits = cells(&|figures| {
        Vec::from_iter(
            figures
                .gang_waits
                .iter()
                .map(|wait| wait.map_or(never.clone(), |wait| format!("{wait:.1}"))),
        )
        .join(", ")
    });
    let is_soon = colo.gang_waits.iter().all(|wait| wait.is_some_and(|wait| wait <= 15.0));
    table.row("seconds until a gang of 6 is bound", waits, "15 or less", is_soon);
    table.row(
        "a lost member's room regained",
        cells(&|figures| figures.regained.to_string()),
        &format!("{LOSSES} of {LOSSES}"),
        colo.regained == LOSSES,
    );
    bench.print(&table);
    bench.save("sharing", &both)
}
