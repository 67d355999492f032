//! What the agent holds of the machine, counted from outside it.

use std::{
    collections::BTreeMap,
    fs, iter,
    os::{
        fd::{AsFd, AsRawFd},
        unix::fs::MetadataExt,
    },
    path::Path,
};

use anyhow::{Context, Result};
use aya::maps::{MapInfo, MapType, loaded_maps};
use colo_common::kernel::sched_ext::BATCH_GROUP;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::fixture::{agent::STATE_DIR, children};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Holding {
    Descriptors,
    Watches,
    Threads,
    Children,
    MapEntries,
    Maps,
    Programs,
    Links,
    Pins,
    JournalEntries,
    MemoryKib,
}

impl Holding {
    pub fn label(self) -> &'static str {
        match self {
            Self::Descriptors => "descriptors",
            Self::Watches => "inotify watches",
            Self::Threads => "threads",
            Self::Children => "child processes",
            Self::MapEntries => "BPF map entries",
            Self::Maps => "BPF maps",
            Self::Programs => "BPF programs",
            Self::Links => "BPF links",
            Self::Pins => "BPF pins",
            Self::JournalEntries => "journal entries",
            Self::MemoryKib => "anonymous memory, KiB",
        }
    }

    /// How far it may be above the baseline. A heap does not shrink to the page.
    pub fn slack(self) -> usize {
        if self == Self::MemoryKib { 2048 } else { 0 }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Holdings(pub BTreeMap<Holding, usize>);

impl Holdings {
    /// Leaves out what kicking holds, which is a fixed amount for each CPU, taken when first needed.
    pub(super) fn of(pid: u32) -> Result<Self> {
        let process = Path::new("/proc").join(pid.to_string());
        let read = |path: &Path, file| fs::read_to_string(path.join(file)).unwrap_or_default();
        let threads = children(&process.join("task"))?;
        let kick_threads =
            threads.iter().filter(|it| read(it, "comm").starts_with("nudge/")).count();
        let kicking = kick_threads.min(1);
        let offspring = threads.iter().map(|it| read(it, "children").split_whitespace().count());
        let descriptors = children(&process.join("fdinfo"))?;
        let details = descriptors.iter().filter_map(|it| fs::read_to_string(it).ok());
        let [maps, programs, links] = bpf_objects();
        Ok(Self(BTreeMap::from([
            (
                Holding::Descriptors,
                descriptors.len().saturating_sub(2 * kick_threads + 3 * kicking),
            ),
            (Holding::Watches, details.map(|it| it.matches("inotify wd:").count()).sum()),
            (Holding::Threads, threads.len() - kick_threads),
            (Holding::Children, offspring.sum()),
            (Holding::MapEntries, hash_maps().map(|map| retained(&map)).sum()),
            (Holding::Maps, maps.saturating_sub(kick_threads)),
            (Holding::Programs, programs),
            (Holding::Links, links.saturating_sub(kicking)),
            (Holding::Pins, children(Path::new("/sys/fs/bpf/colo/v1"))?.len()),
            (Holding::JournalEntries, journal_entries()?),
            (Holding::MemoryKib, kib(&read(&process, "status"), "RssAnon")?),
        ])))
    }

    /// The lesser of each count, which leaves out what was held only for a moment.
    pub(super) fn least(mut self, other: &Self) -> Self {
        for (holding, count) in &other.0 {
            self.0.entry(*holding).and_modify(|it| *it = (*it).min(*count)).or_insert(*count);
        }
        self
    }

    /// Those of which there is more than in `baseline`.
    pub fn leaks(&self, baseline: &Self) -> Vec<Holding> {
        let leaked = self.0.iter().filter(|(it, count)| **count > baseline.0[it] + it.slack());
        leaked.map(|(holding, _)| *holding).collect()
    }
}

/// A figure of a file such as `/proc/meminfo`.
pub(super) fn kib(text: &str, key: &str) -> Result<usize> {
    Ok(crate::fixture::field(text, key)
        .with_context(|| format!("there is no {key}"))?
        .try_into()?)
}

/// How many maps, programs and links the kernel has.
pub(super) fn bpf_objects() -> [usize; 3] {
    let programs = aya::programs::loaded_programs().count();
    [loaded_maps().count(), programs, aya::programs::loaded_links().count()]
}

/// The names of the maps that have no room for a workload. One keeps a place for "none".
pub(super) fn full_maps() -> Vec<String> {
    let full = hash_maps().filter(|map| keys(map).len() + 1 >= map.max_entries() as usize);
    full.map(|map| map.name_as_str().unwrap_or_default().to_owned()).collect()
}

/// Arrays have no entries to leak.
fn hash_maps() -> impl Iterator<Item = MapInfo> {
    let is_hash = |map: &MapInfo| matches!(map.map_type(), Ok(MapType::Hash | MapType::PerCpuHash));
    loaded_maps().flatten().filter(is_hash)
}

/// The scheduler's entry for a cgroup is made when that first runs, so it counts only once the cgroup is gone.
fn retained(map: &MapInfo) -> usize {
    let mut keys = keys(map);
    if map.name_as_str() == Some("GROUPS") {
        let ids = cgroup_ids(Path::new("/sys/fs/cgroup"));
        let live = ids.iter().flat_map(|id| [*id, id | BATCH_GROUP].map(u64::to_ne_bytes));
        live.for_each(|live| keys.retain(|key| *key != live));
    }
    keys.len()
}

fn cgroup_ids(cgroup: &Path) -> Vec<u64> {
    let Some(own) = cgroup.metadata().ok().filter(fs::Metadata::is_dir) else { return Vec::new() };
    let below = children(cgroup).unwrap_or_default();
    below.iter().flat_map(|child| cgroup_ids(child)).chain([own.ino()]).collect()
}

/// aya can list only a map whose types it knows.
fn keys(map: &MapInfo) -> Vec<Vec<u8>> {
    const BPF_MAP_GET_NEXT_KEY: libc::c_int = 4;
    let Ok(fd) = map.fd() else { return Vec::new() };
    let after = |last: Option<&Vec<u8>>| {
        let mut key = vec![0_u8; map.key_size() as usize];
        let last = last.map_or(0, |last| last.as_ptr() as u64);
        let attr: [u64; 3] =
            [fd.as_fd().as_raw_fd().cast_unsigned().into(), last, key.as_mut_ptr() as u64];
        // SAFETY: the kernel reads `attr` and a key, and writes a key, for which there is room.
        let result = unsafe {
            libc::syscall(libc::SYS_bpf, BPF_MAP_GET_NEXT_KEY, &attr, size_of_val(&attr))
        };
        (result == 0).then_some(key)
    };
    iter::successors(after(None), |last| after(Some(last)))
        .take(map.max_entries() as usize)
        .collect()
}

fn journal_entries() -> Result<usize> {
    let journal: Value =
        serde_json::from_slice(&fs::read(Path::new(STATE_DIR).join("journal.json"))?)?;
    let kinds = journal["data"]["originals"].as_object().context("the journal has no originals")?;
    let length =
        |kind: &Value| kind.as_object().map(|it| it.len()).or(kind.as_array().map(Vec::len));
    Ok(kinds.values().filter_map(length).sum())
}
