//! Watches online work, through the kernel, for the whole of a run.

use std::{
    collections::BTreeSet,
    fs,
    path::PathBuf,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, AtomicU64, Ordering::SeqCst},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use serde::{Deserialize, Serialize};

use super::{
    restraint,
    wire::{BURST, Line},
};
use crate::fixture::Cgroup;

const REST: Duration = Duration::from_millis(500);

/// An online cgroup. Its files are watched by inotify, so no write is too brief to be seen.
pub(super) struct Canary {
    path: PathBuf,
    writes: Inotify,
    processes: BTreeSet<String>,
    /// Its owner's quota, which Colo may raise and never lower.
    quota: Option<u64>,
}

impl Canary {
    pub(super) fn new(cgroup: &Cgroup) -> Result<Self> {
        let writes = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
        writes.add_watch(&cgroup.path(), AddWatchFlags::IN_MODIFY)?;
        let processes = cgroup.read("cgroup.procs")?.lines().map(Into::into).collect();
        let quota = quota(&cgroup.read("cpu.max")?);
        Ok(Self { path: cgroup.path(), writes, processes, quota })
    }

    /// All that has been done to it since the last call, or is in force.
    pub(super) fn harm(&self) -> Result<BTreeSet<String>> {
        let read = |file| fs::read_to_string(self.path.join(file)).context(file);
        let written = std::iter::from_fn(|| self.writes.read_events().ok()).flatten();
        let written = written.filter_map(|event| event.name?.into_string().ok());
        let mut harm: BTreeSet<_> = written.filter(|file| restraint::is_a_lever(file)).collect();
        harm.extend(restraint::of_workload(&self.path)?.into_iter().map(Into::into));
        if let Some(owners) = self.quota {
            if quota(&read("cpu.max")?).is_none_or(|now| now >= owners) {
                harm.remove("cpu.max");
            }
        } else if !read("cpu.stat")?.contains("nr_throttled 0\n") {
            harm.insert("nr_throttled".into());
        }
        let present = read("cgroup.procs")?;
        if !self.processes.iter().all(|pid| present.lines().any(|it| it == pid)) {
            harm.insert("a process has ended".into());
        }
        Ok(harm)
    }
}

fn quota(cpu_max: &str) -> Option<u64> {
    cpu_max.split(' ').next()?.parse().ok()
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Seen {
    pub looks: u64,
    pub harm: BTreeSet<String>,
    pub packets: usize,
    pub lost: usize,
    /// Lost while the uplink's qdisc was being replaced, which drops what it holds.
    pub lost_in_swaps: usize,
    /// What the same checks saw on batch, which shows that the agent was using these means.
    pub on_batch: BTreeSet<String>,
}

#[derive(Default)]
struct Shared {
    seen: Mutex<Seen>,
    /// Odd while the qdisc may be replaced.
    swaps: AtomicU64,
    ended: AtomicBool,
}

impl Shared {
    fn seen(&self) -> MutexGuard<'_, Seen> {
        self.seen.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(super) struct Watch {
    shared: Arc<Shared>,
    thread: JoinHandle<Result<()>>,
}

impl Watch {
    pub(super) fn start(canaries: Vec<Canary>, mut line: Line, batch: PathBuf) -> Self {
        let shared = Arc::<Shared>::default();
        let theirs = Arc::clone(&shared);
        let thread = thread::spawn(move || {
            loop {
                let is_last = theirs.ended.load(SeqCst);
                look(&canaries, &mut line, &theirs)?;
                let on_batch = restraint::of_workload(&batch)?;
                theirs.seen().on_batch.extend(on_batch.into_iter().map(Into::into));
                if is_last {
                    return Ok(());
                }
                thread::sleep(REST);
            }
        });
        Self { shared, thread }
    }

    /// Until [`Self::expect_no_swap`], the agent has cause to replace the uplink's qdisc.
    pub(super) fn expect_swap(&self) {
        self.shared.swaps.fetch_or(1, SeqCst);
    }

    pub(super) fn expect_no_swap(&self) {
        self.shared.swaps.fetch_add(self.shared.swaps.load(SeqCst) % 2, SeqCst);
    }

    pub(super) fn seen(&self) -> Seen {
        self.shared.seen().clone()
    }

    pub(super) fn finish(self) -> Result<Seen> {
        self.shared.ended.store(true, SeqCst);
        self.thread.join().map_err(|_| anyhow!("the watch on online work panicked"))??;
        Ok(self.shared.seen().clone())
    }
}

fn look(canaries: &[Canary], line: &mut Line, shared: &Shared) -> Result<()> {
    for canary in canaries {
        let harm = canary.harm()?.into_iter().map(|it| format!("{}: {it}", canary.path.display()));
        shared.seen().harm.extend(harm);
    }
    let swaps = shared.swaps.load(SeqCst);
    let lost = line.loss();
    let mut seen = shared.seen();
    match swaps.is_multiple_of(2) && swaps == shared.swaps.load(SeqCst) {
        true => seen.lost += lost,
        false => seen.lost_in_swaps += lost,
    }
    seen.packets += 2 * BURST;
    seen.looks += 1;
    Ok(())
}
