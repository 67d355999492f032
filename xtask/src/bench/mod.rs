//! `cargo xtask bench`: measures Colo against its targets. One file a suite.

mod burst;
pub mod cache;
mod cloud;
mod contention;
mod cost;
mod cpi;
mod cpu;
mod delay;
mod density;
mod extender;
mod groups;
mod ingress;
mod io;
mod latency;
mod lending;
mod links;
mod memory;
pub mod net;
mod packet;
mod peak;
mod plot;
mod replay;
mod sandbox;
mod saturation;
mod scheduler;
mod scheduling;
mod services;
mod sharing;
mod switch;
mod table;
mod threaded;
mod writeback;

use std::{fs, sync::OnceLock, time::Duration};

use anyhow::Result;
use colo_lab::harness::{Job, Kernel, NEWEST, Spec};
use serde::{Serialize, de::DeserializeOwned};

use self::plot::Plot;
pub use self::table::Table;
use crate::{
    cluster::Cluster,
    guest::{Lab, Profile},
    host,
};

/// A suite's name, and the function that runs it.
type Suite = (&'static str, fn(&mut Bench) -> Result<()>);

const SUITES: &[Suite] = &[
    ("threaded", threaded::defaults),
    ("throughput", threaded::throughput),
    ("native", threaded::native),
    ("writeback", writeback::run),
    ("saturation", saturation::run),
    ("services", services::run),
    ("scheduler", scheduler::tails),
    ("scheduler-services", scheduler::real_services),
    ("scheduler-alone", scheduler::alone),
    ("scheduler-shares", scheduler::shares),
    ("scheduler-floor", scheduler::floor),
    ("latency", latency::accuracy),
    ("latency-cost", latency::cost),
    ("verify", latency::verify),
    ("objectives", latency::objectives),
    ("native-objective", latency::native_objective),
    ("density", density::run),
    ("cost", cost::run),
    ("native-cost", cost::native),
    ("sibling", cpu::sibling),
    ("pod", cpu::pod),
    ("mixed", cpu::mixed),
    ("delay", delay::run),
    ("switch", switch::run),
    ("burst", burst::run),
    ("cpi", cpi::run),
    ("net", net::run),
    ("links", links::run),
    ("cloud", cloud::run),
    ("ingress", ingress::run),
    ("packet", packet::run),
    ("cache", cache::run),
    ("io", io::run),
    ("memory", memory::run),
    ("peak", peak::run),
    ("lending", lending::run),
    ("extender", extender::run),
    ("scheduling", scheduling::run),
    ("sharing", sharing::run),
    ("contention", contention::run),
    ("groups", groups::run),
    ("replay", replay::run),
];

#[derive(clap::Args)]
pub struct Args {
    /// The suites to run; all by default
    #[arg(value_parser = SUITES.iter().map(|(name, _)| *name).collect::<Vec<_>>())]
    suite: Vec<String>,
    /// Measure on this kernel only [default: each; for `links` and `ingress`, the newest]
    #[arg(long)]
    kernel: Vec<Kernel>,
    /// Use the dev profile's binaries, which build sooner
    #[arg(long)]
    dev: bool,
    /// How many seeds the threaded, throughput, writeback, native, services and scheduler suites run Colo with
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..=100))]
    seeds: u64,
    #[command(flatten)]
    net: net::Options,
    #[command(flatten)]
    cost: cost::Options,
    #[command(flatten)]
    cache: cache::Options,
    #[command(flatten)]
    replay: replay::Options,
    #[command(flatten)]
    threaded: threaded::Options,
}

/// The lab, which is built only once a suite wants a guest.
pub struct Guests {
    profile: Profile,
    kernels: Vec<Kernel>,
    lab: OnceLock<Lab>,
}

impl Guests {
    fn get(&self) -> Result<&Lab> {
        if let Some(lab) = self.lab.get() {
            return Ok(lab);
        }
        let lab = Lab::prepare(self.profile, &self.kernels)?;
        Ok(self.lab.get_or_init(|| lab))
    }

    pub fn run<R: DeserializeOwned>(&self, spec: &Spec, jobs: &[Job]) -> Result<Vec<R>> {
        self.get()?.run(spec, jobs)
    }

    /// For guests on the virtual clock, which cannot disturb each other. Results are in order.
    pub fn side_by_side<R: DeserializeOwned + Send>(
        &self,
        boots: &[(Spec, Vec<Job>)],
    ) -> Result<Vec<Vec<R>>> {
        let lab = self.get()?;
        host::side_by_side(boots, std::thread::available_parallelism()?.get(), |(spec, jobs)| {
            eprintln!("Running {} in a guest: {spec}", jobs.len());
            lab.run(spec, jobs)
        })
    }

    /// Runs a scenario natively, in the sandbox of a cluster test.
    pub fn in_cluster<R: DeserializeOwned>(&self, job: &Job) -> Result<R> {
        Cluster::prepare(self.profile)?.run(job)?.output()
    }
}

/// What a suite runs in, and reports to.
pub struct Bench {
    pub lab: Guests,
    pub kernels: Vec<Kernel>,
    kernels_chosen: bool,
    seeds: u64,
    net: net::Options,
    cost: cost::Options,
    cache: cache::Options,
    replay: replay::Options,
    threaded: threaded::Options,
    missed: usize,
    skipped: Vec<&'static str>,
}

impl Bench {
    /// The kernels for what hardly depends on the kernel.
    fn newest_unless_chosen(&self) -> Vec<Kernel> {
        if self.kernels_chosen { self.kernels.clone() } else { NEWEST.into() }
    }

    pub fn print(&mut self, table: &Table) {
        println!("\n{table}");
        self.missed += table.missed();
    }

    fn skip(&mut self, suite: &'static str, why: &str) {
        println!("\nThe {suite} suite was skipped: {why}.");
        self.skipped.push(suite);
    }

    /// Saves raw measurements as `target/bench/NAME.json`.
    pub fn save(&self, name: &str, measurements: &impl Serialize) -> Result<()> {
        keep(&format!("{name}.json"), &serde_json::to_vec(measurements)?)
    }

    /// Draws `target/bench/NAME.svg`.
    fn draw(&self, name: &str, plot: &Plot) -> Result<()> {
        keep(&format!("{name}.svg"), plot.svg()?.as_bytes())
    }
}

fn keep(name: &str, contents: &[u8]) -> Result<()> {
    let directory = host::target().join("bench");
    fs::create_dir_all(&directory)?;
    let file = directory.join(name);
    fs::write(&file, contents)?;
    eprintln!("Saved {}", file.display());
    Ok(())
}

fn millis(time: Option<Duration>) -> String {
    time.map_or("never".into(), |time| format!("{:.2} ms", time.as_secs_f64() * 1e3))
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The range of some percentages, if there are several.
fn spread(percents: impl Iterator<Item = f64>) -> String {
    let mut percents: Vec<_> = percents.collect();
    percents.sort_by(f64::total_cmp);
    match percents[..] {
        [least, .., most] => format!("{least:+.1} to {most:+.1}%"),
        _ => String::new(),
    }
}

/// Returns whether every target was met.
pub fn run(args: Args) -> Result<bool> {
    let profile = if args.dev { Profile::Dev } else { Profile::Release };
    let kernels_chosen = !args.kernel.is_empty();
    let kernels = if kernels_chosen { args.kernel } else { Kernel::ALL.into() };
    let mut bench = Bench {
        lab: Guests { profile, kernels: kernels.clone(), lab: OnceLock::new() },
        kernels,
        kernels_chosen,
        seeds: args.seeds,
        net: args.net,
        cost: args.cost,
        cache: args.cache,
        replay: args.replay,
        threaded: args.threaded,
        missed: 0,
        skipped: Vec::new(),
    };
    for (name, suite) in SUITES {
        if args.suite.is_empty() || args.suite.iter().any(|wanted| wanted == name) {
            suite(&mut bench)?;
        }
    }
    match bench.missed {
        0 if !bench.skipped.is_empty() => {
            println!("No target was missed. Skipped: {}.", bench.skipped.join(", "));
        }
        0 => println!("Every target was met."),
        missed => println!("Targets missed: {missed}."),
    }
    Ok(bench.missed == 0)
}
