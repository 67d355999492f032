//! What the whole node has used.

use std::{
    collections::BTreeSet,
    fs,
    path::Path,
    time::{Duration, Instant},
};

use colo_core::{
    model::Device,
    profile::usage::{Figure, Usage},
};

use super::{Count, Origin, Reading, rate};
use crate::kernel::{disks, file, io::Counters, memory};

pub(super) const LOOPBACK: &str = "lo";

/// The devices at the bottom of each stack, so that no byte counts twice.
#[derive(Debug, Default)]
pub(crate) struct Devices {
    pub disks: Vec<Device>,
    nics: BTreeSet<String>,
}

impl Devices {
    /// How long a list of them serves.
    pub(crate) const RESCAN: Duration = Duration::from_secs(60);

    pub(crate) fn find() -> Self {
        let disks = disks::find(Path::new(disks::SYS_BLOCK));
        let links = fs::read_dir("/sys/class/net").into_iter().flatten().flatten();
        let nics = links.filter(|link| link.path().join("device").exists());
        Self {
            disks: disks.iter().map(|disk| disk.device).collect(),
            nics: nics.filter_map(|link| link.file_name().into_string().ok()).collect(),
        }
    }

    pub(super) fn disk_bytes(&self, counters: &Counters) -> f64 {
        let flows = self.disks.iter().flat_map(|disk| counters.get(*disk));
        flows.fold(0.0, |sum, flow| sum + flow.bytes as f64)
    }

    fn disk(&self) -> Option<Count> {
        let origin = Origin::Devices(crc32fast::hash(format!("{:?}", self.disks).as_bytes()));
        Some(Count::now(Figure::measured(self.disk_bytes(&Counters::of_disks()?)), origin))
    }

    /// With no NIC, as in a container, every other link counts, and some traffic twice.
    fn network(&self) -> Option<Count> {
        let text = file::read("/proc/net/dev")?;
        let estimated = self.nics.is_empty();
        let counts = |name| if estimated { name != LOOPBACK } else { self.nics.contains(name) };
        let (mut value, mut names) = (0.0, crc32fast::Hasher::new());
        for (name, bits) in links(&text).filter(|(name, _)| counts(*name)) {
            value += bits;
            names.update(name.as_bytes());
        }
        Some(Count::now(Figure { value, estimated }, Origin::Devices(names.finalize())))
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct CpuTime {
    pub cpus: usize,
    /// In seconds, over all of them.
    idle: f64,
}

impl CpuTime {
    pub(crate) fn read() -> Option<Self> {
        let (cpus, ticks) = idle_ticks(&file::read("/proc/stat")?)?;
        Some(Self { cpus, idle: ticks / procfs::ticks_per_second() as f64 })
    }

    /// In cores. `None` if CPUs have come or gone.
    pub(crate) fn used_since(&self, earlier: &Self, span: Duration) -> Option<f64> {
        let (cores, idle) = (self.cpus as f64, (self.idle - earlier.idle) / span.as_secs_f64());
        (self.cpus == earlier.cpus).then(|| (cores - idle).clamp(0.0, cores))
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Node {
    pub cores: f64,
    /// In bytes.
    pub memory: f64,
    /// Its count of CPU time is of the time that was idle.
    reading: Reading,
}

impl Node {
    pub(crate) fn read(devices: &Devices) -> Option<Self> {
        let CpuTime { cpus, idle } = CpuTime::read()?;
        let cpu = Some(Count::now(Figure::measured(idle), Origin::Cpus(cpus)));
        let memory::Node { total, available, active_cache, .. } = memory::node()?;
        let used = (total.saturating_sub(available) + active_cache).min(total);
        let memory = Some(Figure::measured(used as f64));
        let (disk, network) = (devices.disk(), devices.network());
        let reading = Reading { at: Instant::now(), cpu, memory, disk, network };
        Some(Self { cores: cpus as f64, memory: total as f64, reading })
    }

    pub(crate) fn at(&self) -> Instant {
        self.reading.at
    }

    /// A tickless kernel times idleness exactly, and only samples the rest, which a service that
    /// runs in short bursts escapes. So use is all that was not idle.
    pub(crate) fn since(&self, earlier: &Self) -> Usage {
        let idle = rate(earlier.reading.cpu, self.reading.cpu);
        let cpu = idle.map(|_| Figure::measured(self.cores).less(idle));
        Usage { cpu, ..self.reading.since(&earlier.reading) }
    }
}

/// From `/proc/stat`: the number of CPUs, and their time idle or waiting for a disk.
pub(super) fn idle_ticks(text: &str) -> Option<(usize, f64)> {
    let mut lines = text.lines();
    let mut totals = lines.next()?.strip_prefix("cpu ")?.split_whitespace().skip(3);
    let mut next = || totals.next()?.parse::<u64>().ok();
    let ticks = next()? as f64 + next()? as f64;
    let cpus = lines.take_while(|line| line.starts_with("cpu")).count();
    (cpus > 0).then_some((cpus, ticks))
}

/// From `net/dev`: each link, with the bits that it has received and sent.
pub(super) fn links(text: &str) -> impl Iterator<Item = (&str, f64)> {
    text.lines().filter_map(|line| {
        let (name, figures) = line.split_once(':')?;
        let mut figures = figures.split_whitespace().map(|word| word.parse::<u64>().ok());
        Some((name.trim(), (figures.next()?? as f64 + figures.nth(7)?? as f64) * 8.0))
    })
}
