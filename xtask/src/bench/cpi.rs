//! The CPI suite: the real incident policy on seeded series, and on a real PMU where there is one.

use std::time::Duration;

use anyhow::Result;
use colo_lab::{
    harness::{Job, Spec},
    incident::{self, Hardware},
};
use colo_sim::incident::{Incident, Series, series};

use super::{Bench, Table};
use crate::guest;

const SEEDS: u64 = 20;
const MIN_CAUGHT: f64 = 0.95;
const MAX_PAUSE: Duration = Duration::from_millis(200);

pub fn run(bench: &mut Bench) -> Result<()> {
    let all: Vec<_> = (1..=SEEDS).map(series).collect();
    bench.print(&simulated(&all));
    bench.save("cpi", &all)?;
    on_hardware(bench)
}

fn simulated(all: &[Series]) -> Table {
    let strong: Vec<_> = all.iter().flat_map(|series| &series.incidents).collect();
    let faint: Vec<_> = all.iter().flat_map(|series| &series.faint_incidents).collect();
    let caught = |incidents: &[&Incident]| {
        let count = incidents.iter().filter(|it| it.seconds_to_catch.is_some()).count();
        let share = count as f64 / incidents.len() as f64;
        (share, [format!("{:.1}% of {}", share * 100.0, incidents.len())])
    };
    let sum = |figure: fn(&Series) -> usize| all.iter().map(figure).sum::<usize>();
    let mut times: Vec<_> = strong.iter().filter_map(|it| it.seconds_to_catch).collect();
    times.sort_unstable();

    let title = format!("CPI: {SEEDS} seeded services with drift, spikes and load changes");
    let mut table = Table::new(title, &["Colo"]).simulated();
    let (share, cells) = caught(&strong);
    let target = format!("{:.0}% or more", MIN_CAUGHT * 100.0);
    table.row("rises of 20 to 100% caught in 2 minutes", cells, &target, share >= MIN_CAUGHT);
    table.note("rises of 10 to 20% caught in 2 minutes", caught(&faint).1);
    let median = times.get(times.len() / 2).map_or("never".into(), |time| format!("{time} s"));
    table.note("median time to the throttle", [median]);
    let wronged = strong.iter().chain(&faint).filter(|it| it.innocents_throttled > 0).count();
    table.note("incidents in which an innocent job was throttled", [wronged.to_string()]);

    let evictions = sum(|series| series.evictions as usize);
    let label = |what| format!("{what} in {SEEDS} healthy weeks");
    table.row(&label("evictions"), [evictions.to_string()], "none", evictions == 0);
    table.note(&label("throttles"), [sum(|series| series.throttles).to_string()]);
    let pauses = sum(|series| series.pauses as usize) as f64 / (7 * SEEDS) as f64;
    table.note("pauses of a job in a healthy day", [format!("{pauses:.0}")]);
    let longest = all.iter().map(|series| series.longest_pause).max().unwrap_or_default();
    let target = format!("{MAX_PAUSE:?} or less");
    table.row("longest pause", [format!("{longest:?}")], &target, longest <= MAX_PAUSE);
    table
}

fn on_hardware(bench: &mut Bench) -> Result<()> {
    let skip = |why: &str| println!("CPI on a real PMU: skipped, as {why}.\n");
    if !guest::has_kvm() {
        skip("there is no KVM here, and an emulated guest has neither a PMU nor caches");
        return Ok(());
    }
    for kernel in bench.newest_unless_chosen() {
        let job =
            Job { timeout: Duration::from_secs(240), ..Job::new(incident::on_hardware, &())? };
        for outcome in bench.lab.run(&Spec::new(kernel), &[job])? {
            bench.save(&format!("cpi-hardware-{kernel}"), &outcome)?;
            match outcome {
                Hardware::Skipped(why) => skip(&why),
                Hardware::Measured { latencies: [alone, nothing, _], .. }
                    if nothing < alone.mul_f64(1.2) =>
                {
                    skip("batch slowed the service by under 20%: its CPUs may share no cache");
                }
                Hardware::Measured { latencies, guilty_throttled, innocents_throttled } => {
                    let title = format!("CPI on a real PMU, Linux {kernel} under KVM");
                    let mut table = Table::new(title, &["alone", "nothing", "Colo"]).native();
                    let only_colo = |cell: String| [String::new(), String::new(), cell];
                    table.note("mean latency", latencies.map(|it| format!("{it:.2?}")));
                    let cells = only_colo(usize::from(guilty_throttled).to_string());
                    table.row("guilty jobs throttled", cells, "1", guilty_throttled);
                    let cells = only_colo(innocents_throttled.to_string());
                    table.row("innocent jobs throttled", cells, "none", innocents_throttled == 0);
                    bench.print(&table);
                }
            }
        }
    }
    Ok(())
}
