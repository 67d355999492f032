//! `cargo xtask demo`: an ordinary server from no config; the network contest without and with
//! Colo, as a table and a picture; or a Kubernetes node that lends.

mod svg;

use std::{fs, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow};
use colo_lab::{
    cluster::kubelet::demo,
    harness::{Event, Flavour, Job, Kernel, Spec},
    host::server,
    net::{Aggressor, Contest, LINK_MBIT, Mode, Outcome, Port, contest},
};

use self::svg::{Chart, Column};
use crate::{
    bench::net::{BUSY_P99, FIGURES, LOSS},
    cluster::Cluster,
    guest::{Lab, Profile},
    host,
};

const KERNEL: Kernel = Kernel::V6_12;
const RUNS: [(Mode, &str); 2] = [(Mode::Nothing, "Without Colo"), (Mode::Colo, "With Colo")];

#[derive(clap::Args)]
pub struct Args {
    /// What to show
    #[arg(value_enum, default_value_t = Subject::Server)]
    subject: Subject,
    /// Where to draw the network's timeline [default: target/demo.svg]
    #[arg(long, value_name = "PATH")]
    svg: Option<PathBuf>,
    /// Use the dev profile's binaries, which build sooner
    #[arg(long)]
    dev: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Subject {
    /// PostgreSQL and nginx beside a backup, a cron job, a build and a container
    Server,
    /// Traffic without and with Colo
    Network,
    /// Batch Jobs on a fully booked Kubernetes node
    Cluster,
}

pub fn run(args: Args) -> Result<()> {
    let profile = if args.dev { Profile::Dev } else { Profile::Release };
    match args.subject {
        Subject::Server => server(profile),
        Subject::Network => network(profile, args.svg),
        Subject::Cluster => cluster(profile),
    }
}

fn server(profile: Profile) -> Result<()> {
    eprintln!("Setting up and building");
    let lab = Lab::prepare(profile, &[server::KERNEL])?;
    let spec = Spec {
        flavour: Flavour::Server,
        memory_mib: server::MEMORY_MIB,
        ..Spec::new(server::KERNEL)
    };
    let job =
        Job { timeout: Duration::from_secs(server::SECONDS), ..Job::new(server::story, &())? };
    lab.watch(&spec, &[job], |_, event| {
        match event {
            Event::Progress(text) => println!("{text}"),
            Event::Finished(outcome) => {
                let slowdowns = server::slowdowns(&outcome.output()?)?;
                println!("All the batch work has finished. What `colo verify` found at p99:");
                for (service, shares) in slowdowns {
                    let verdict = match shares {
                        [.., high] if high <= server::OBJECTIVE => "met",
                        [_, low, _] if low > server::OBJECTIVE => "MISSED",
                        _ => "not shown",
                    };
                    let [estimate, low, high] = shares.map(|share| share * 100.0);
                    println!(
                        "  {service}: {estimate:+.0}% (95% interval: {low:+.0} to {high:+.0}%); the target of 5% is {verdict}"
                    );
                }
                println!("\nIn a throw-away guest: {spec}. Under emulation, tails are noisy.");
            }
            Event::Retired => {}
        }
        Ok(())
    })
}

fn cluster(profile: Profile) -> Result<()> {
    eprintln!("Setting up and building");
    let job = Job { timeout: Duration::from_secs(600), ..Job::new(demo::show, &())? };
    Cluster::with_node(profile)?.run(&job)?.output()
}

fn network(profile: Profile, svg: Option<PathBuf>) -> Result<()> {
    eprintln!("[1/3] Setting up and building");
    let lab = Lab::prepare(profile, &[KERNEL])?;

    eprintln!(
        "[2/3] Booting a throw-away guest. In it, batch runs four greedy TCP flows over a \
         {LINK_MBIT} Mbit/s link,\n      while an online service is quiet, then busy, then rests."
    );
    let burst_kb = Port::default().burst_kb;
    let jobs = RUNS.iter().map(|&(mode, _)| {
        let aggressor = Aggressor::Tcp;
        Job::new(contest, &Contest { mode, aggressor, nat: false, burst_kb, greedy: false })
    });
    let outcomes =
        lab.run(&Spec::new(KERNEL).virtual_clock(), &jobs.collect::<Result<Vec<_>>>()?)?;
    let outcomes: [Outcome; 2] = outcomes.try_into().map_err(|_| anyhow!("a run is missing"))?;

    eprintln!("[3/3] Results\n");
    println!("{:36}{:>14}{:>12}", "", RUNS[0].1, RUNS[1].1);
    for figure in &FIGURES {
        let [without, with] = outcomes.each_ref().map(|outcome| figure.show(outcome));
        println!("{:36}{without:>14}{with:>12}", figure.label);
    }
    let caption = format!(
        "Emulated: Linux {KERNEL} in QEMU on a virtual clock. Batch runs four greedy TCP flows \
         over a {LINK_MBIT} Mbit/s link."
    );
    println!("\n{caption}");

    let columns = [0, 1].map(|run| {
        let outcome = &outcomes[run];
        let (delay, loss) = (BUSY_P99.show(outcome), LOSS.show(outcome));
        Column {
            title: RUNS[run].1,
            summary: format!("online: p99 delay {delay} when busy, {loss} lost"),
            outcome,
        }
    });
    let path = svg.unwrap_or_else(|| host::target().join("demo.svg"));
    fs::write(&path, Chart { columns, caption: &caption }.svg()?)
        .with_context(|| format!("cannot write {}", path.display()))?;
    println!("The timeline is in {}", path.display());
    Ok(())
}
