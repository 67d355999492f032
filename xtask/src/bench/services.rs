//! The services suite: Redis and nginx alone, and beside batch that uses everything at once.

use std::{path::Path, thread, time::Duration};

use anyhow::{Result, anyhow};
use colo_lab::{
    harness::{Job, Kernel, Spec},
    services::{self, Case, Layout, MEMORY_MIB, Params, Run, SERVICES, Throughput},
};
use serde::Serialize;

use super::{Bench, Plot, Table, median};
use crate::{cluster::tools, guest::Lab};

/// They are unpacked and not installed, so no service starts on this machine.
const PACKAGES: [&str; 7] = [
    "redis-server/bookworm",
    "redis-tools/bookworm",
    "nginx/bookworm",
    "libjemalloc2/bookworm",
    "liblzf1/bookworm",
    "libatomic1/bookworm",
    "libssl3/bookworm",
];
const RUNS: u64 = 5;
const LENGTH: Duration = Duration::from_secs(3);
const CASES: [Case; 5] =
    [Case::Alone, Case::Nothing, Case::ByHand, Case::Colo, Case::ColoWithoutUpload];
const COLUMNS: [&str; 5] = ["alone", "nothing", "cpu.idle and HTB", "Colo", "Colo, no upload"];
const NOTHING: usize = 1;
const COLO: usize = 3;

const MOST_RISE: f64 = 5.0;
const LEAST_USE: f64 = 70.0;
const LEAST_KEPT: f64 = 70.0;

type Resource = (&'static str, fn(&Throughput) -> f64);
const RESOURCES: [Resource; 4] = [
    ("CPU, million instructions/s", |it| it.million_instructions),
    ("memory, MiB/s", |it| it.memory_mib),
    ("disk, MiB/s", |it| it.disk_mib),
    ("network, Mbit/s", |it| it.network_mbit),
];

#[derive(Serialize)]
struct Measured {
    kernel: Kernel,
    layout: Layout,
    /// In the order of [`CASES`]. Runs at one index saw the same requests.
    runs: [Vec<Run>; 5],
}

pub fn run(bench: &mut Bench) -> Result<()> {
    let packages = &tools::debian("services", &PACKAGES)?;
    let mut all = Vec::new();
    for kernel in bench.newest_unless_chosen() {
        let lab = bench.lab.get()?;
        // Guests on the virtual clock cannot disturb each other.
        let layouts = thread::scope(|scope| {
            [Layout::Systemd, Layout::Kubelet]
                .map(|layout| scope.spawn(move || measure(lab, kernel, layout, packages)))
                .map(|guest| guest.join().map_err(|_| anyhow!("a guest's thread panicked"))?)
        });
        all.extend(layouts.into_iter().collect::<Result<Vec<_>>>()?);
    }
    bench.save("services", &all)?;
    for measured in all {
        bench.print(&measured.table());
        for (index, service) in SERVICES.iter().enumerate() {
            let name = format!("services-{}-{}", measured.name(), service.to_lowercase());
            bench.draw(&name, &measured.plot(index))?;
        }
    }
    Ok(())
}

fn measure(lab: &Lab, kernel: Kernel, layout: Layout, packages: &Path) -> Result<Measured> {
    let spec = Spec { memory_mib: MEMORY_MIB, ..Spec::new(kernel).virtual_clock() };
    let params = (1..=RUNS).flat_map(|seed| {
        CASES.map(|case| Params { layout, case, seed, length: LENGTH, packages: packages.into() })
    });
    let jobs = params.map(|it| Job::new(services::measure, &it)).collect::<Result<Vec<_>>>()?;
    let runs: Vec<Run> = lab.run(&spec, &jobs)?;
    let of_case = |case| runs.iter().skip(case).step_by(CASES.len()).cloned().collect();
    Ok(Measured { kernel, layout, runs: std::array::from_fn(of_case) })
}

/// A service's latencies in these runs, in milliseconds and in order.
fn latencies(runs: &[Run], service: usize) -> Vec<f64> {
    let all = runs.iter().flat_map(|run| &run.served[service].latencies_ns);
    let mut all: Vec<_> = all.map(|&ns| f64::from(ns) / 1e6).collect();
    all.sort_by(f64::total_cmp);
    all
}

fn percentile(run: &Run, service: usize, percent: usize) -> f64 {
    let all = latencies(std::slice::from_ref(run), service);
    all[all.len() * percent / 100]
}

impl Measured {
    fn name(&self) -> String {
        format!("{:?}", self.layout).to_lowercase()
    }

    fn medians(&self, figure: impl Fn(&Run) -> f64) -> [f64; 5] {
        self.runs.each_ref().map(|runs| median(runs.iter().map(&figure).collect()))
    }

    /// Each run's figure as a percentage of that in case `base` with the same seed.
    fn against(&self, base: usize, figure: impl Fn(&Run) -> f64) -> [Vec<f64>; 5] {
        self.runs.each_ref().map(|runs| {
            let pairs = runs.iter().zip(&self.runs[base]);
            pairs.map(|(run, base)| figure(run) / figure(base) * 100.0).collect()
        })
    }

    fn table(&self) -> Table {
        let title = format!(
            "Redis and nginx, {} layout, Linux {}: median of {RUNS} runs of {LENGTH:?}",
            self.name(),
            self.kernel
        );
        let mut table = Table::new(title, &COLUMNS);
        let rise = |percent: f64| format!("{:+.1}%", percent - 100.0);
        for (index, service) in SERVICES.iter().enumerate() {
            for percent in [50, 99] {
                let times = self.medians(|run| percentile(run, index, percent));
                table
                    .note(&format!("{service} p{percent}, ms"), times.map(|it| format!("{it:.3}")));
            }
            let p99s = self.against(0, |run| percentile(run, index, 99));
            let p99 = p99s.clone().map(median);
            let (target, met) = (format!("{MOST_RISE}% or less"), p99[COLO] <= 100.0 + MOST_RISE);
            table.row("  rise in p99", p99.map(rise), &target, met);
            table.note(
                "  in the worst run",
                p99s.map(|it| rise(it.into_iter().fold(0.0, f64::max))),
            );
        }
        let failed = self.runs.each_ref().map(|runs| {
            runs.iter().flat_map(|run| &run.served).map(|served| served.failed).sum::<usize>()
        });
        table.row(
            "failed requests, in all",
            failed.map(|it| it.to_string()),
            "none",
            failed[COLO] == 0,
        );

        let percent = |percent: f64| format!("{percent:.1}%");
        let used = self.medians(|run| run.cpu_use * 100.0);
        let target = format!("{LEAST_USE}% or more");
        table.row("CPU used", used.map(percent), &target, used[COLO] >= LEAST_USE);
        table.note("and by the agent", self.medians(|run| run.agent_use * 100.0).map(percent));
        let mut least = [f64::INFINITY; 5];
        for (name, rate) in RESOURCES {
            let rates = self.medians(|run| rate(&run.batch));
            table.note(&format!("batch: {name}"), rates.map(|it| format!("{it:.1}")));
            let kept = self.against(NOTHING, |run| rate(&run.batch)).map(median);
            least = std::array::from_fn(|case| least[case].min(kept[case]));
        }
        let target = format!("{LEAST_KEPT}% or more");
        table.row("least kept of the four", least.map(percent), &target, least[COLO] >= LEAST_KEPT);
        table
    }

    fn plot(&self, service: usize) -> Plot {
        let title = format!("{}, {} layout (emulated)", SERVICES[service], self.name());
        let x = "percentile, in nines: 1 is p90, 2 is p99, 3 is p99.9";
        let mut plot = Plot::new(title, x, "latency, ms").logarithmic();
        for (name, runs) in COLUMNS.iter().zip(&self.runs[..=COLO]) {
            let all = latencies(runs, service);
            let point = |step: u8| {
                let nines = f64::from(step) / 20.0;
                let slower = all.len() as f64 / 10f64.powf(nines);
                let mut slowest_first = (1..).zip(all.iter().rev());
                slowest_first
                    .find(|(count, _)| f64::from(*count) >= slower)
                    .map(|it| (nines, *it.1))
            };
            plot.line(*name, (0..=60).filter_map(point));
        }
        plot
    }
}
