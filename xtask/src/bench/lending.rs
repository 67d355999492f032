//! The lending suite: how much a node writes to the API server, and how soon it acts.

use std::time::Duration;

use anyhow::Result;
use colo_lab::{
    cluster::kubelet::bench::{Figures, measure},
    harness::Job,
};

use super::{Bench, Table};
use crate::cluster::Cluster;

const STEADY_MINUTES: u32 = 2;
const WRITES_A_MINUTE: f64 = 2.0;
const EVICTION_DELAY: Duration = Duration::from_secs(1);
const CLASS_DELAY: Duration = Duration::from_millis(100);

pub fn run(bench: &mut Bench) -> Result<()> {
    let steady = Duration::from_secs(60) * STEADY_MINUTES;
    let job = Job { timeout: steady + Duration::from_secs(600), ..Job::new(measure, &steady)? };
    let figures: Figures = Cluster::with_node(bench.lab.profile)?.run(&job)?.output()?;

    let mut table = Table::new("A lending node, Linux 6.12", &["Colo"]);
    let rate = figures.steady_writes.len() as f64 / f64::from(STEADY_MINUTES);
    let target = format!("{WRITES_A_MINUTE} or fewer");
    table.row(
        "API writes a minute, steady",
        [format!("{rate:.1}")],
        &target,
        rate <= WRITES_A_MINUTE,
    );
    let evictions = figures.eviction_delays.iter().copied().map(Some).collect();
    for (label, delays, limit) in [
        ("from the end of the hold time to the eviction call", &evictions, EVICTION_DELAY),
        ("from a pod's first instruction to its class, no NRI", &figures.class_delays, CLASS_DELAY),
    ] {
        let show =
            |it: &Option<Duration>| it.map_or("never".into(), |it| it.as_millis().to_string());
        let cell = format!("{} ms", delays.iter().map(show).collect::<Vec<_>>().join(", "));
        let is_met = delays.iter().all(|delay| delay.is_some_and(|it| it <= limit));
        table.row(label, [cell], &format!("{} ms or less", limit.as_millis()), is_met);
    }
    bench.print(&table);
    bench.save("lending", &figures)
}
