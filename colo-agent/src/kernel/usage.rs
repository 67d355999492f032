//! What a workload has used. Nothing is enabled for this: where the kernel keeps no account of the
//! cgroup, its processes are added up, and the figure is an estimate.

mod node;

use std::{cell::OnceCell, collections::BTreeMap, fs, os::unix::fs::MetadataExt, time::Instant};

use colo_core::{
    model::Cgroup,
    profile::usage::{Figure, Usage},
};

pub(crate) use self::node::{CpuTime, Devices, Node};
use super::{
    io::Counters,
    memory,
    traffic::{Subject, Totals},
};
use crate::kernel::{
    cgroup::{Hierarchies, ReadCgroup},
    file::{self, counter},
};

/// With more than this, a workload's processes are not added up.
const MAX_PROCESSES: usize = 512;

/// What a count was read from. Counts from different origins do not compare.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Origin {
    Cgroup(u64),
    Processes,
    Namespace(u64),
    /// Colo's packet path, with the number of directions that it sees.
    Pacer(usize),
    /// The node's CPUs, with their number.
    Cpus(usize),
    /// A set of devices, with a hash of it.
    Devices(u32),
}

/// A running total: of CPU seconds, bytes of disk or bits of network.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Count {
    pub total: Figure,
    origin: Origin,
    pub at: Instant,
}

impl Count {
    fn now(total: Figure, origin: Origin) -> Self {
        Self { total, origin, at: Instant::now() }
    }
}

/// `None` across a count that was reset, as when a process took its share with it.
pub(crate) fn rate(earlier: Option<Count>, later: Option<Count>) -> Option<Figure> {
    let (earlier, later) = (earlier?, later?);
    let (grown, span) = (later.total.value - earlier.total.value, later.at - earlier.at);
    (earlier.origin == later.origin && grown >= 0.0 && !span.is_zero())
        .then(|| Figure { value: grown / span.as_secs_f64(), ..later.total })
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Reading {
    pub at: Instant,
    cpu: Option<Count>,
    memory: Option<Figure>,
    disk: Option<Count>,
    network: Option<Count>,
}

impl Reading {
    pub(crate) fn since(&self, earlier: &Self) -> Usage {
        Usage {
            cpu: rate(earlier.cpu, self.cpu),
            memory: self.memory,
            disk: rate(earlier.disk, self.disk),
            network: rate(earlier.network, self.network),
        }
    }
}

/// What Colo's packet path has counted, by cgroup id. It is empty while no link is paced.
#[derive(Debug, Default)]
pub(crate) struct Paced(BTreeMap<u64, Count>);

impl Paced {
    pub(crate) fn of(totals: &Totals, at: Instant) -> Self {
        let sees =
            |way| totals.keys().any(|it| matches!(it, Subject::LinkOnline(_, it) if *it == way));
        let ways =
            colo_common::kernel::Direction::BOTH.into_iter().filter(|way| sees(*way)).count();
        let (total, origin) = (Figure { value: 0.0, estimated: ways < 2 }, Origin::Pacer(ways));
        let mut counts = BTreeMap::new();
        for (subject, traffic) in totals.iter().filter(|_| ways > 0) {
            if let Subject::Workload(id, _) = subject {
                let count = counts.entry(*id).or_insert(Count { total, origin, at });
                count.total.value += traffic.bytes as f64 * 8.0;
            }
        }
        Self(counts)
    }
}

/// A workload's cgroups, for one reading.
pub(crate) struct Place {
    /// On cgroup v2, unless its processes are placed on v1 alone.
    cgroup: Cgroup,
    memory_v1: Option<Cgroup>,
    processes: OnceCell<Vec<i32>>,
}

impl Place {
    pub(crate) fn find(hierarchies: &Hierarchies, path: &str) -> Option<Self> {
        let [unified, cpu_v1, memory_v1] =
            [&hierarchies.unified, &hierarchies.cpu_v1, &hierarchies.memory_v1]
                .map(|root| Cgroup::at(root.as_ref()?.join(path)));
        let cgroup = match (unified, cpu_v1) {
            (Some(v2), Some(v1)) if !v2.is_populated() && v1.is_populated() => v1,
            (unified, cpu_v1) => unified.or(cpu_v1)?,
        };
        Some(Self { cgroup, memory_v1, processes: OnceCell::new() })
    }

    /// `None` if no process is there.
    pub(crate) fn read(&self, devices: &Devices, paced: &Paced) -> Option<Reading> {
        self.cgroup.is_populated().then(|| Reading {
            at: Instant::now(),
            cpu: self.cpu(),
            memory: self.memory(),
            disk: self.disk(devices),
            network: self.own_network().or_else(|| paced.0.get(&self.cgroup.id).copied()),
        })
    }

    pub(crate) fn cpu(&self) -> Option<Count> {
        let v2 = || Some(self.cgroup.stat("cpu.stat", "usage_usec")? as f64 / 1e6);
        let v1 = || Some(self.cgroup.read("cpuacct.usage")?.parse::<u64>().ok()? as f64 / 1e9);
        if let Some(seconds) = v2().or_else(v1) {
            return Some(Count::now(Figure::measured(seconds), Origin::Cgroup(self.cgroup.id)));
        }
        self.add_up(|pid| {
            let stat = procfs::process::Process::new(pid).ok()?.stat().ok()?;
            let ticks = (stat.utime + stat.stime) as f64 + (stat.cutime + stat.cstime) as f64;
            Some(ticks / procfs::ticks_per_second() as f64)
        })
    }

    /// What it holds, less the cache and slab that the kernel would take first.
    pub(crate) fn memory(&self) -> Option<Figure> {
        let sum = |stat: &str, keys: &[&str]| -> u64 {
            keys.iter().filter_map(|key| counter(stat, key)).sum()
        };
        let v2 = || {
            let (charged, stat) =
                (memory::charged(&self.cgroup)?, self.cgroup.read("memory.stat")?);
            Some(charged.saturating_sub(sum(&stat, &["inactive_file", "slab_reclaimable"])))
        };
        let v1 = || {
            let lists = [
                "total_active_anon",
                "total_inactive_anon",
                "total_active_file",
                "total_unevictable",
            ];
            Some(sum(&self.memory_v1.as_ref()?.read("memory.stat")?, &lists))
        };
        // Nothing is charged where the processes came before the controller, or are placed elsewhere.
        match v2().or_else(v1).filter(|bytes| *bytes > 0) {
            Some(bytes) => Some(Figure::measured(bytes as f64)),
            None => Some(self.add_up(|pid| Some(memory::of_process(pid)? as f64))?.total),
        }
    }

    fn disk(&self, devices: &Devices) -> Option<Count> {
        if let Some(counters) = Counters::of_cgroup(&self.cgroup) {
            let bytes = Figure::measured(devices.disk_bytes(&counters));
            return Some(Count::now(bytes, Origin::Cgroup(self.cgroup.id)));
        }
        self.add_up(|pid| {
            // A process inherits the counts of those that it reaps, and PID 1 reaps every service.
            let io = (pid != 1).then(|| file::read(format!("/proc/{pid}/io")))??;
            Some(counter(&io, "read_bytes:")? as f64 + counter(&io, "write_bytes:")? as f64)
        })
    }

    /// The traffic of its first process's network namespace, unless that is the agent's.
    fn own_network(&self) -> Option<Count> {
        let process = format!("/proc/{}", self.processes().iter().find(|pid| **pid > 0)?);
        let namespace = |process: &str| Some(fs::metadata(format!("{process}/ns/net")).ok()?.ino());
        let own = namespace(&process).filter(|own| Some(*own) != namespace("/proc/self"))?;
        let text = file::read(format!("{process}/net/dev"))?;
        let links = node::links(&text).filter(|(name, _)| *name != node::LOOPBACK);
        let bits = links.fold(0.0, |sum, (_, bits)| sum + bits);
        Some(Count::now(Figure::measured(bits), Origin::Namespace(own)))
    }

    fn add_up(&self, of: impl Fn(i32) -> Option<f64>) -> Option<Count> {
        let processes = Some(self.processes()).filter(|all| all.len() <= MAX_PROCESSES)?;
        let total = match processes {
            [] => Figure::measured(0.0),
            _ => {
                Figure::estimate(processes.iter().filter_map(|pid| of(*pid)).reduce(|a, b| a + b)?)
            }
        };
        Some(Count::now(total, Origin::Processes))
    }

    fn processes(&self) -> &[i32] {
        self.processes.get_or_init(|| self.cgroup.processes().into_iter().collect())
    }
}

#[cfg(test)]
mod tests;
