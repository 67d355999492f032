//! `cargo xtask bench`: measures Colo against its targets. One file a suite.

mod cpu;
pub mod net;
mod table;

use std::fs;

use anyhow::Result;
use colo_lab::harness::Kernel;
use serde::Serialize;

pub use self::table::Table;
use crate::{
    guest::{Lab, Profile},
    host,
};

/// A suite's name, and the function that runs it.
type Suite = (&'static str, fn(&mut Bench) -> Result<()>);

const SUITES: &[Suite] = &[("cpu", cpu::run), ("net", net::run)];

#[derive(clap::Args)]
pub struct Args {
    /// The suites to run; all by default
    #[arg(value_parser = SUITES.iter().map(|(name, _)| *name).collect::<Vec<_>>())]
    suite: Vec<String>,
    /// Measure on this kernel only
    #[arg(long, default_values_t = Kernel::ALL)]
    kernel: Vec<Kernel>,
    /// Use the dev profile's binaries, which build sooner
    #[arg(long)]
    dev: bool,
    #[command(flatten)]
    net: net::Options,
}

/// What a suite runs in, and reports to.
pub struct Bench {
    pub lab: Lab,
    pub kernels: Vec<Kernel>,
    net: net::Options,
    missed: usize,
}

impl Bench {
    pub fn print(&mut self, table: &Table) {
        println!("\n{table}");
        self.missed += table.missed();
    }

    /// Saves raw measurements as `target/bench/NAME.json`.
    pub fn save(&self, name: &str, measurements: &impl Serialize) -> Result<()> {
        let directory = host::target().join("bench");
        fs::create_dir_all(&directory)?;
        let file = directory.join(format!("{name}.json"));
        fs::write(&file, serde_json::to_vec(measurements)?)?;
        eprintln!("Saved {}", file.display());
        Ok(())
    }
}

/// Returns whether every target was met.
pub fn run(args: Args) -> Result<bool> {
    let profile = if args.dev { Profile::Dev } else { Profile::Release };
    let mut bench = Bench {
        lab: Lab::prepare(profile, &args.kernel)?,
        kernels: args.kernel,
        net: args.net,
        missed: 0,
    };
    for (name, suite) in SUITES {
        if args.suite.is_empty() || args.suite.iter().any(|wanted| wanted == name) {
            suite(&mut bench)?;
        }
    }
    match bench.missed {
        0 => println!("Every target was met."),
        missed => println!("Targets missed: {missed}."),
    }
    Ok(bench.missed == 0)
}
