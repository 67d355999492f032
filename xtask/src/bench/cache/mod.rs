//! The cache suite: a service that lives in L3, beside a batch hog that streams through memory.
//!
//! No guest has resctrl, so this alone runs the agent on this machine, and only when told to. Only
//! the cache feature is on, and the only batch workload is a cgroup that the suite makes.

mod agent;
mod cores;
mod work;

use std::{path::Path, thread};

use anyhow::{Context, Result, anyhow, ensure};
use nix::sys::statfs::{RDTGROUP_SUPER_MAGIC, statfs};
use serde::Serialize;

pub use self::work::hog;
use self::{
    agent::Agent,
    cores::Cores,
    work::{Hog, Latency, Service},
};
use super::{
    Bench, Table, median,
    sandbox::{Cgroups, machine},
};

const ROUNDS: usize = 5;
const RESCTRL: &str = "/sys/fs/resctrl";
/// The `[cache]` keys of each case with Colo. The second are the default floors.
const SHARES: [&str; 2] = ["", "l3 = \"10%\"\nbandwidth = \"10%\""];

#[derive(clap::Args)]
#[group(id = "cache")]
pub struct Options {
    /// Let the `cache` suite run the agent here, as root, and load this machine's memory bus
    #[arg(long, requires = "suite")]
    on_this_machine: bool,
}

#[derive(Serialize)]
struct Measured {
    machine: String,
    cores: Cores,
    /// What `colo status` said of the feature.
    state: serde_json::Value,
    /// Alone, with nothing, with Colo, and with Colo at the floor.
    rounds: Vec<[Run; 4]>,
}

#[derive(Serialize)]
struct Run {
    service: Latency,
    hog_bytes_per_second: f64,
}

pub fn run(bench: &mut Bench) -> Result<()> {
    if let Some(why) = obstacle(&bench.cache) {
        bench.skip("cache", why);
        return Ok(());
    }
    ensure!(nix::unistd::geteuid().is_root(), "the cache suite runs the agent: run it as root");
    agent::check_that_colo_is_not_in_use()?;
    let cores = Cores::find(Path::new("/sys/devices/system/cpu"))?;
    let binaries = agent::binaries(bench.lab.profile)?;
    // A thread has its own affinity, which ends with it.
    let measured = thread::spawn(move || measure(cores, &binaries)).join();
    let measured = measured.map_err(|_| anyhow!("the suite panicked"))??;
    bench.print(&table(&measured));
    println!("The agent's cache feature: {}", measured.state);
    bench.save("cache", &measured)
}

fn obstacle(options: &Options) -> Option<&'static str> {
    match statfs(RESCTRL).map(|found| found.filesystem_type() == RDTGROUP_SUPER_MAGIC) {
        Err(_) => Some("this machine has no resctrl; it takes Intel RDT or AMD QoS, on bare metal"),
        Ok(false) => Some("resctrl is not mounted; run `mount -t resctrl resctrl /sys/fs/resctrl`"),
        Ok(true) => (!options.on_this_machine).then_some(
            "it runs the agent on this machine; allow that with `cargo xtask bench cache \
             --on-this-machine`",
        ),
    }
}

fn measure(cores: Cores, binaries: &Path) -> Result<Measured> {
    let cgroups = Cgroups::new()?;
    let (mut rounds, mut state) = (Vec::new(), serde_json::Value::Null);
    let mut service = Service::new(cores.service, cores.l3_bytes / 3)?;
    for round in 1..=ROUNDS {
        eprintln!("Cache: round {round} of {ROUNDS}");
        let alone = Run { service: service.measure(), hog_bytes_per_second: 0.0 };
        let mut hog = cgroups.within(true, || Hog::start(&cores))?;
        let pid = hog.pid();
        let mut contest = || {
            let (service, hog_bytes_per_second) = hog.rate_during(|| service.measure())?;
            anyhow::Ok(Run { service, hog_bytes_per_second })
        };
        let nothing = contest()?;
        let [colo, floor] = SHARES.map(|keys| {
            let agent = Agent::start(binaries, keys, pid, cores.hog[0])?;
            state = agent.state()?;
            let run = contest()?;
            agent.stop().context("cannot stop the agent").map(|()| run)
        });
        rounds.push([alone, nothing, colo?, floor?]);
    }
    Ok(Measured { machine: machine()?, cores, state, rounds })
}

fn table(Measured { machine, cores, rounds, .. }: &Measured) -> Table {
    let of = |figure: fn(&Run, &Run) -> f64| {
        [0, 1, 2, 3].map(|case| median(rounds.iter().map(|it| figure(&it[case], &it[0])).collect()))
    };
    let title = format!(
        "Cache, {machine}, {} MiB of L3, {} hog threads: median of {ROUNDS} rounds",
        cores.l3_bytes >> 20,
        cores.hog.len()
    );
    let mut table = Table::new(title, &["alone", "nothing", "Colo", "Colo, at the floor"]).native();
    let micros = |value: f64| format!("{value:.0} us");
    table.note("service median", of(|run, _| run.service.median_us).map(micros));
    table.note("service p99", of(|run, _| run.service.p99_us).map(micros));
    let rise = of(|run, alone| run.service.p99_us / alone.service.p99_us - 1.0);
    table.row(
        "rise in p99",
        rise.map(|rise| format!("{:+.1}%", rise * 100.0)),
        "nothing's is over 10%, and the floor halves it",
        rise[1] > 0.1 && rise[3] <= rise[1] / 2.0,
    );
    let streamed = of(|run, _| run.hog_bytes_per_second);
    table.note("hog streams", streamed.map(|rate| format!("{:.1} GB/s", rate / 1e9)));
    table
}
