//! Debian's Redis, nginx and PostgreSQL under open-loop load, beside batch that uses everything.
//!
//! The clients, and the receiver of batch's upload, stand for other machines. They run on an
//! isolated CPU of their own, outside every workload.

mod ballast;
mod batch;
mod clients;
mod layout;
mod nginx;
pub mod postgres;
mod redis;
pub mod saturated;
pub mod timed;

use std::{io, path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

pub use self::{
    batch::Throughput,
    clients::{MEAN_GAP, Served},
    layout::Layout,
};
use self::{
    batch::{Batch, Upload},
    clients::Plan,
    layout::Site,
};
use crate::{
    cpu::{cpu_time, scheduler, wait_until_measured, work::pin},
    fixture::{Actor, Agent, Cgroup, Place, sh},
    harness::{Kernel, Spec, progress},
    io::{Disk, Limit},
    net::{self, LINK_MBIT, Network, Port, Time, UPLINK, ms},
};

/// In the order of [`Run::served`].
pub const SERVICES: [&str; 3] = ["Redis", "nginx", "PostgreSQL"];
/// Those that the services and batch share. The next is the clients'.
pub const CPUS: usize = 4;
const MEMORY_MIB: u32 = 1024;
/// The time in which clients connect and batch's processes are made, before the first request.
const HEAD_START: Duration = ms(3000);
/// Requests that are sent before batch starts, and not counted.
const WARM_UP: Duration = ms(1000);

/// Half of its CPUs are [`ballast`].
pub fn guest(kernel: Kernel) -> Spec {
    let boot_args = "isolcpus=4-9";
    Spec { cpus: 10, memory_mib: MEMORY_MIB, boot_args, ..Spec::new(kernel).virtual_clock() }
}

/// The same for sched_ext, which does not load under `isolcpus`. A cpuset partition takes its place.
pub fn partitioned_guest(kernel: Kernel) -> Spec {
    Spec { boot_args: "", ..guest(kernel) }
}

/// Puts the calling process, and so all that it starts outside a workload, on CPUs of their own.
struct Partition(Cgroup);

impl Partition {
    fn enter() -> Result<Self> {
        let cgroup = Cgroup::new("elsewhere")?;
        cgroup.enable("cpuset")?;
        cgroup.write("cpuset.cpus", "4-9")?;
        cgroup.write("cpuset.cpus.partition", "isolated")?;
        cgroup.write("cgroup.procs", 0).map(|()| Self(cgroup))
    }
}

impl Drop for Partition {
    fn drop(&mut self) {
        let _ = std::fs::write(self.0.path().with_file_name("cgroup.procs"), "0");
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Case {
    Alone,
    Nothing,
    /// `cpu.idle` and HTB.
    ByHand,
    Colo,
    /// Colo with its own scheduler.
    Scheduler,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Params {
    pub layout: Layout,
    pub case: Case,
    pub seed: u64,
    pub length: Duration,
    /// Where Debian's packages are unpacked.
    pub packages: PathBuf,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Run {
    pub served: [Served; 3],
    /// The share of the CPUs that the services and batch used between them.
    pub cpu_use: f64,
    /// The agent's own share.
    pub agent_use: f64,
    pub batch: Throughput,
    /// What the agent logged.
    pub log: String,
}

/// Runs in a [`guest`].
pub fn measure(Params { layout, case, seed, length, packages }: Params) -> Result<Run> {
    progress(format!("{layout:?} layout, {case:?}, seed {seed}"))?;
    let is_isolated = std::fs::read_to_string("/proc/cmdline")?.contains("isolcpus");
    let _partition = (!is_isolated).then(Partition::enter).transpose()?;
    let network = Network::new(Port::default())?;
    let disk = Disk::new(Limit::Rate)?;
    let site = Site::new(layout, &network)?;
    let (_redis, redis) = redis::start(&packages, &site.redis, &network)?;
    let (_nginx, nginx) = nginx::start(&packages, &site.nginx, &network)?;
    let (_postgres, postgres) = postgres::start(&packages, &site.postgres, &network)?;
    if case == Case::ByHand {
        protect_by_hand(&site)?;
    }
    let config = format!(
        "[network]\ninterfaces = [\"{UPLINK}\"]\ncapacity = \"{LINK_MBIT}Mbit\"\n{}",
        layout.batch_rule()
    );
    let agent = match case {
        Case::Colo => {
            let agent = Agent::start_with(&config, &[], &site.agent)?;
            wait_until_measured(&site.redis.workload).map(|()| Some(agent))?
        }
        Case::Scheduler => Some(scheduler::start_in(&config, (&site.agent).into())?),
        _ => None,
    };

    let files = nginx::exchanges(nginx)?;
    let scan = (case != Case::Alone).then(|| batch::fill_memory(&site, &disk)).transpose()?;

    let whole = (Time::now() + HEAD_START).lasting(WARM_UP + length);
    let counted = whole.skip(WARM_UP);
    let far = Place { cgroup: None, netns: network.receiver.netns() };
    let plan = Plan { seed, servers: [redis, nginx, postgres], files, whole, counted };
    let mut clients = Actor::spawn(clients::run, &plan, far)?;
    clients.wait_ready()?;
    let start = |scan| Batch::start(scan, Upload::start(&site, &network, counted)?, &site, counted);
    let batch = scan.map(start).transpose()?;
    ensure!(Time::now() < whole.start, "setting up took longer than its head start");

    whole.start.wait();
    let _ballast = Actor::spawn(ballast::run, &(CPUS + 1), Place::default())?;
    run_remotely()?;
    let sample = |at: Time| {
        at.wait();
        anyhow::Ok((site.cpu_time()?, cpu_time(&site.agent)?, disk.moved()?))
    };
    let (before, after) = (sample(counted.start)?, sample(counted.end)?);
    let served = clients.join()?;
    let batch = batch.map(|batch| batch.finish(after.2 - before.2)).transpose()?;
    Ok(Run {
        served,
        cpu_use: (after.0 - before.0).div_duration_f64(length) / CPUS as f64,
        agent_use: (after.1 - before.1).div_duration_f64(length) / CPUS as f64,
        batch: batch.unwrap_or_default(),
        log: agent.map(|agent| agent.log()).transpose()?.unwrap_or_default(),
    })
}
crate::scenario!(measure);

fn protect_by_hand(site: &Site) -> Result<()> {
    site.outermost_batch().try_for_each(|cgroup| cgroup.write("cpu.idle", 1))?;
    net::shape("fq_codel")?;
    sh(format!(
        "tc filter add dev {UPLINK} parent 1: protocol ip u32 match ip dport {} 0xffff flowid {}",
        batch::UPLOAD_PORT,
        net::BATCH_CLASS
    ))
    .map(drop)
}

/// Moves the calling thread to the clients' CPU, as a real-time thread.
fn run_remotely() -> Result<()> {
    pin(Some(CPUS))?;
    let (policy, priority) = (libc::SCHED_FIFO | libc::SCHED_RESET_ON_FORK, 50);
    // SAFETY: the kernel's `sched_param` is one integer, which outlives the call.
    let result = unsafe { libc::syscall(libc::SYS_sched_setscheduler, 0, policy, &priority) };
    ensure!(result == 0, "cannot use SCHED_FIFO: {}", io::Error::last_os_error());
    Ok(())
}
