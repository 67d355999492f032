//! `cargo xtask soak`: keeps an agent under faults in a guest.

use std::time::{Duration, Instant};

use anyhow::Result;
use colo_lab::{
    harness::{Job, Kernel, Spec},
    soak::{self, Figures, Moment, Params},
};

use crate::{
    bench::Table,
    guest::{Lab, Profile},
};

/// Room for thousands of cgroups.
const MEMORY_MIB: u32 = 1536;

#[derive(clap::Args)]
pub struct Args {
    /// Gives the plan of faults [default: a new one]
    #[arg(long)]
    seed: Option<u64>,
    /// The size of the run, in percent; under 10 the BPF maps are not filled
    #[arg(long, default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    scale: u32,
    #[arg(long, default_value = "6.12")]
    kernel: Kernel,
    /// Run Colo's scheduler, and add ejections and CPU hotplug. It takes Linux 6.18 or 7.3
    #[arg(long, requires = "kernel")]
    scheduler: bool,
}

/// Returns whether every promise was kept.
pub fn run(args: &Args) -> Result<bool> {
    let seed = args.seed.unwrap_or_else(|| fastrand::u32(..).into());
    let (params, kernel) =
        (Params { seed, scale: args.scale, scheduler: args.scheduler }, args.kernel);
    let flag = if args.scheduler { " --scheduler" } else { "" };
    let again =
        format!("cargo xtask soak --seed {seed} --scale {} --kernel {kernel}{flag}", args.scale);
    eprintln!("The seed is {seed}.");
    let passed = endure(params, kernel)?;
    match passed {
        true => println!("The soak passed, with seed {seed}."),
        false => println!("The soak failed. To repeat it: {again}"),
    }
    Ok(passed)
}

/// On dev binaries, which check for overflow.
fn endure(params: Params, kernel: Kernel) -> Result<bool> {
    let lab = Lab::prepare(Profile::Dev, &[kernel])?;
    let timeout = Duration::from_secs(600 + 15 * u64::from(params.scale));
    let job = Job { timeout, ..Job::new(soak::soak, &params)? };
    let spec = Spec { memory_mib: MEMORY_MIB, ..Spec::new(kernel) };
    let started = Instant::now();
    let figures = match lab.run::<Figures>(&spec, &[job]) {
        Ok(mut figures) => figures.remove(0),
        Err(error) => {
            println!("{error:#}");
            return Ok(false);
        }
    };
    let title = format!("A soak of {} s, Linux {kernel}", started.elapsed().as_secs());
    let tables = [promises(title, params, &figures), leaks(&figures)];
    tables.iter().for_each(|table| println!("\n{table}"));
    Ok(tables.iter().all(|table| table.missed() == 0))
}

fn promises(title: String, params: Params, figures: &Figures) -> Table {
    let mut table = Table::new(title, &["Colo"]);
    let mut at_least = |label: &str, count: u32, least: u32| {
        table.row(label, [count.to_string()], &format!("{least} or more"), count >= least);
    };
    at_least("cgroups made and removed", figures.cgroups, params.cgroups());
    at_least("SIGKILLs", figures.kills.values().sum(), params.kills());
    at_least("of which left the journal half written", figures.torn_writes, 1);
    at_least("exact restores, the last included", figures.exact_restores, 2);
    figures.faults.iter().for_each(|(kind, count)| table.note(kind, [count.to_string()]));
    for (moment, count) in &figures.kills {
        table.note(&format!("killed {}", describe(*moment)), [count.to_string()]);
    }
    if params.floods() {
        let full = &figures.full_maps;
        table.row("BPF maps filled", [full.join(", ")], "2", full.len() >= 2);
    }
    let online = &figures.online;
    let harm = format!("{} in {} looks", online.harm.len(), online.looks);
    table.row("online work throttled, paused or evicted", [harm], "0", online.harm.is_empty());
    let lost = format!("{} of {}", online.lost, online.packets);
    table.row("online packets paced or dropped", [lost], "0", online.lost == 0);
    table.note("lost while a qdisc was replaced", [online.lost_in_swaps.to_string()]);
    let means: Vec<_> = online.on_batch.iter().map(String::as_str).collect();
    table.note("seen on batch by the same checks", [means.join(", ")]);
    let seconds = |time: Duration| [format!("{:.1} s", time.as_secs_f64())];
    table.note("longest until batch was isolated again", seconds(figures.slowest_recovery));
    if params.floods() {
        table.note("and after a reload with the maps full", seconds(figures.flooded_recovery));
    }
    table.note("the agent's start", seconds(figures.start));
    table
}

fn describe(moment: Moment) -> &'static str {
    match moment {
        Moment::Start => "while starting",
        Moment::Work => "at work",
        Moment::Reload => "in a reload",
        Moment::Drafting => "as it began a file",
        Moment::BetweenCopies => "as it replaced a file",
        Moment::Changing => "as it changed a cgroup",
        Moment::FullDisk => "on a full disk",
        Moment::Stop => "while stopping",
    }
}

fn leaks(figures: &Figures) -> Table {
    let stages: Vec<_> = figures.holdings.iter().map(|(stage, _)| stage.as_str()).collect();
    let mut table = Table::new("What the agent held after each stage", &stages);
    let all = || figures.holdings.iter().map(|(_, holdings)| holdings);
    let Some(baseline) = all().next() else { return table };
    for (holding, first) in &baseline.0 {
        let cells = all().map(|holdings| holdings.0[holding].to_string());
        let met = all().all(|holdings| !holdings.leaks(baseline).contains(holding));
        table.row(holding.label(), cells, &format!("{} or less", first + holding.slack()), met);
    }
    table
}
