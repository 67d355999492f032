//! The services suite: Redis, nginx and PostgreSQL alone, and beside batch that uses everything at once.

use std::{
    fs,
    io::{Seek, Write},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;
use colo_lab::{
    harness::{Job, Kernel},
    services::{self, CPUS, Case, Layout, MEAN_GAP, Params, Run, SERVICES, Throughput, postgres},
};
use serde::Serialize;

use super::{Bench, Plot, Table, median, spread};
use crate::{cluster::tools, host};

/// They are unpacked and not installed, so no service starts on this machine.
const PACKAGES: [&str; 13] = [
    "postgresql-15/bookworm",
    "libpq5/bookworm",
    "libicu72/bookworm",
    "libxml2/bookworm",
    "libldap-2.5-0/bookworm",
    "libsasl2-2/bookworm",
    "redis-server/bookworm",
    "redis-tools/bookworm",
    "nginx/bookworm",
    "libjemalloc2/bookworm",
    "liblzf1/bookworm",
    "libatomic1/bookworm",
    "libssl3/bookworm",
];
pub(super) const REQUESTS: u32 = 9300;
const CASES: [Case; 4] = [Case::Alone, Case::Nothing, Case::ByHand, Case::Colo];
const COLUMNS: [&str; 4] = ["alone", "nothing", "cpu.idle and HTB", "Colo"];
const COLO: usize = 3;

const MOST_RISE: f64 = 5.0;
const LEAST_USE: f64 = 55.0;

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
    runs: [Vec<Run>; 4],
}

pub fn run(bench: &mut Bench) -> Result<()> {
    let (packages, length) = (unpack()?, MEAN_GAP * REQUESTS);
    // The controls run with the first seed only.
    let cases = |seed| {
        CASES.into_iter().filter(move |it| seed == 1 || matches!(it, Case::Alone | Case::Colo))
    };
    let plan: Vec<_> =
        (1..=bench.seeds).flat_map(|seed| cases(seed).map(move |case| (seed, case))).collect();
    let kernels = bench.newest_unless_chosen().into_iter();
    let sites: Vec<_> =
        kernels.flat_map(|it| [(it, Layout::Systemd), (it, Layout::Kubelet)]).collect();
    let boot = |&(kernel, layout): &(Kernel, Layout)| {
        let job = |&(seed, case): &(u64, Case)| {
            let params = Params { layout, case, seed, length, packages: packages.clone() };
            Job::new(services::measure, &params)
        };
        Ok((services::guest(kernel), plan.iter().map(job).collect::<Result<_>>()?))
    };
    let boots = sites.iter().map(boot).collect::<Result<Vec<_>>>()?;
    let mut all = Vec::new();
    for ((kernel, layout), runs) in sites.into_iter().zip(bench.lab.side_by_side::<Run>(&boots)?) {
        let of_case = |case| {
            plan.iter().zip(&runs).filter(|(it, _)| it.1 == case).map(|it| it.1.clone()).collect()
        };
        all.push(Measured { kernel, layout, runs: CASES.map(of_case) });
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

/// The programs, and beside them PostgreSQL's database.
pub(super) fn unpack() -> Result<PathBuf> {
    let packages = tools::debian("servers", &PACKAGES)?;
    let template = packages.join(postgres::TEMPLATE);
    if !template.exists() {
        let (work, mut schema) = (tempfile::tempdir_in(&packages)?, tempfile::tempfile()?);
        let program = |name| postgres_program(&packages, name, work.path());
        host::output(program("initdb").args(["--no-sync", "--no-locale", "--wal-segsize=1"]))?;
        schema.write_all(postgres::SCHEMA.as_bytes())?;
        schema.rewind()?;
        host::output(program("postgres").args(["--single", "postgres"]).stdin(schema))?;
        fs::rename(work.keep(), template)?;
    }
    Ok(packages)
}

fn postgres_program(packages: &Path, name: &str, data: &Path) -> Command {
    let mut command = Command::new("unshare");
    command.args(postgres::AS_NOBODY).arg(packages.join(postgres::PROGRAMS).join(name));
    command.env("PGDATA", data).env("LD_LIBRARY_PATH", packages.join("usr/lib/x86_64-linux-gnu"));
    command
}

/// A service's latencies in these runs, in milliseconds and in order.
fn latencies(runs: &[Run], service: usize) -> Vec<f64> {
    let all = runs.iter().flat_map(|run| &run.served[service].latencies_ns);
    let mut all: Vec<_> = all.map(|&ns| f64::from(ns) / 1e6).collect();
    all.sort_by(f64::total_cmp);
    all
}

pub(super) fn percentile(run: &Run, service: usize, percent: usize) -> f64 {
    let all = latencies(std::slice::from_ref(run), service);
    all[all.len() * percent / 100]
}

impl Measured {
    fn name(&self) -> String {
        format!("{:?}", self.layout).to_lowercase()
    }

    fn medians(&self, figure: impl Fn(&Run) -> f64) -> [f64; 4] {
        self.runs.each_ref().map(|runs| median(runs.iter().map(&figure).collect()))
    }

    /// Each run's figure as a percentage of that alone with the same seed.
    fn against_alone(&self, figure: impl Fn(&Run) -> f64) -> [Vec<f64>; 4] {
        self.runs.each_ref().map(|runs| {
            let pairs = runs.iter().zip(&self.runs[0]);
            pairs.map(|(run, base)| figure(run) / figure(base) * 100.0).collect()
        })
    }

    fn table(&self) -> Table {
        let title = format!(
            "Services, {} layout, Linux {}, {CPUS} CPUs: median of {} runs of {REQUESTS} requests each",
            self.name(),
            self.kernel,
            self.runs[COLO].len()
        );
        let mut table = Table::new(title, &COLUMNS);
        let rise = |percent: f64| format!("{:+.1}%", percent - 100.0);
        for (index, service) in SERVICES.iter().enumerate() {
            for percent in [50, 99] {
                let times = self.medians(|run| percentile(run, index, percent));
                table
                    .note(&format!("{service} p{percent}, ms"), times.map(|it| format!("{it:.3}")));
            }
            let p99s = self.against_alone(|run| percentile(run, index, 99));
            let p99 = p99s.clone().map(median);
            let (target, met) = (format!("{MOST_RISE}% or less"), p99[COLO] <= 100.0 + MOST_RISE);
            table.row("  rise in p99", p99.map(rise), &target, met);
            table.note("  over the seeds", p99s.map(|all| spread(all.iter().map(|it| it - 100.0))));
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
        table.row("CPUs used", used.map(percent), &target, used[COLO] >= LEAST_USE);
        table.note("and by the agent", self.medians(|run| run.agent_use * 100.0).map(percent));
        for (name, rate) in RESOURCES {
            let rates = self.medians(|run| rate(&run.batch));
            table.note(&format!("batch: {name}"), rates.map(|it| format!("{it:.1}")));
        }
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
