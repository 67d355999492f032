//! Colo's build, test and benchmark driver. Each command does its own set-up.

mod apt;
mod bench;
mod bpf;
mod cluster;
mod demo;
mod dist;
mod guest;
mod host;
mod manifests;
mod soak;
mod test;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use colo_lab::harness::Kernel;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Install the tools, and fetch the kernels, that the other commands need
    Setup,
    /// Rebuild the checked-in BPF object
    Bpf {
        /// Change nothing: fail if the object is stale, or its source does not build or lint
        #[arg(long)]
        check: bool,
    },
    /// Rebuild the chart's CRD and scheduler config, and the plain manifests
    Manifests {
        /// Change nothing: fail if they are stale
        #[arg(long)]
        check: bool,
    },
    /// Run the unit tests, then the kernel tests in guests
    Test(test::Args),
    /// Measure Colo against its targets, in guests
    Bench(Box<bench::Args>),
    /// Show real traffic without and with Colo, or a node that lends, in a throw-away guest
    Demo(demo::Args),
    /// Build the release's archives and packages
    Dist(dist::Args),
    /// Keep an agent under seeded faults in a guest
    Soak(soak::Args),
    /// The batch process of `bench cache`
    #[command(hide = true)]
    CacheHog { bytes: usize, cpus: Vec<usize> },
    /// The first process of a cluster test's namespaces
    #[command(hide = true)]
    ClusterJob { directory: std::path::PathBuf },
}

fn main() -> Result<ExitCode> {
    let mut passed = true;
    match Task::parse() {
        Task::Setup => set_up()?,
        Task::Bpf { check: false } => bpf::build()?,
        Task::Bpf { check: true } => bpf::check()?,
        Task::Manifests { check } => manifests::run(check)?,
        Task::Test(args) => passed = test::run(&args)?,
        Task::Bench(args) => passed = bench::run(*args)?,
        Task::Demo(args) => demo::run(args)?,
        Task::Dist(args) => dist::run(&args)?,
        Task::Soak(args) => passed = soak::run(&args)?,
        Task::CacheHog { bytes, cpus } => bench::cache::hog(bytes, &cpus)?,
        Task::ClusterJob { directory } => cluster::job(&directory)?,
    }
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// After one call to apt, the parts wait for downloads and disks side by side.
fn set_up() -> Result<()> {
    host::install(&[&guest::PACKAGES[..], &guest::disk::TOOLS, &bpf::PACKAGES].concat())?;
    std::thread::scope(|scope| {
        let parts = [
            scope.spawn(|| guest::set_up(&Kernel::IN_CI)),
            scope.spawn(|| guest::disk::DEBIAN_12.fetch().map(drop)),
            scope.spawn(|| guest::disk::DEBIAN_13.fetch().map(drop)),
            scope.spawn(|| bpf::Tools::set_up().map(drop)),
            scope.spawn(cluster::set_up),
        ];
        parts
            .into_iter()
            .try_for_each(|part| part.join().unwrap_or_else(|it| std::panic::resume_unwind(it)))
    })
}
