//! Gives starved batch a share of a CPU, by making its threads real-time for a part of every 10 ms.
//!
//! That passes every weight and quota, in any layout of cgroups, and changes no file that has an
//! owner. The threads' own policies are saved first, so that the guard can put them back.

mod forks;

use std::{
    collections::{BTreeMap, VecDeque},
    fs,
    path::{Path, PathBuf},
    sync::{
        Mutex, MutexGuard, PoisonError,
        mpsc::{self, Receiver, Sender, TryRecvError},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use colo_core::model::Cgroup;

use self::forks::Forks;
use super::threads::Policy;
use crate::{
    kernel::{cgroup::ReadCgroup, file, threads::runnable_on},
    paths,
};

const PERIOD: Duration = Duration::from_millis(10);
/// Grants end by themselves if the fast loop stops renewing them.
const LAPSE: Duration = Duration::from_secs(1);
/// How long a list of runnable threads is used while one of them still is.
const RESCAN: Duration = Duration::from_millis(200);
/// How long the order of a job's threads is kept for its next turn.
const FORGET: Duration = Duration::from_secs(60);
/// The search for them takes at most one part in this many of a CPU.
const SCAN_DUTY: u32 = 20;

/// No thread is boosted while this is held, so the policies that are read meanwhile are their own.
pub(super) fn suspend() -> MutexGuard<'static, ()> {
    static POLICIES: Mutex<()> = Mutex::new(());
    POLICIES.lock().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Grant {
    pub cgroup: Cgroup,
    /// For each boosted thread.
    pub millicores: u64,
    /// How many at once. Its runnable threads take turns.
    pub threads: usize,
}

/// The thread that does it. Dropping this puts every policy back.
pub(crate) struct RtBoost(Option<Worker>);

type Worker = (Sender<Vec<Grant>>, JoinHandle<Result<()>>);

impl RtBoost {
    pub(crate) fn start() -> Result<Self> {
        let (sender, inbox) = mpsc::channel();
        let thread = thread::Builder::new().name("rt-boost".into()).stack_size(128 << 10);
        Ok(Self(Some((sender, thread.spawn(move || serve(&inbox))?))))
    }

    /// Replaces the grants. With none, the thread ends. This never waits for it.
    pub(crate) fn grant(&self, grants: Vec<Grant>) {
        self.0.iter().for_each(|(sender, _)| _ = sender.send(grants.clone()));
    }

    /// The thread's outcome, once it has ended.
    pub(crate) fn poll(&mut self) -> Option<Result<()>> {
        let (_, thread) = self.0.take_if(|(_, thread)| thread.is_finished())?;
        Some(thread.join().unwrap_or_else(|_| Err(anyhow!("its thread crashed"))))
    }
}

impl Drop for RtBoost {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.0.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}

fn originals_file() -> PathBuf {
    Path::new(paths::RUN_DIR).join("rt-boost.json")
}

/// Puts back the policies that an agent left boosted when it died or was stopped.
pub(super) fn undo() -> Result<()> {
    let text = file::try_read(originals_file()).context("cannot read the boosted threads")?;
    // It is written while no thread is boosted, so one that is cut short holds nothing to undo.
    let originals: BTreeMap<i32, Policy> =
        text.and_then(|it| serde_json::from_str(&it).ok()).unwrap_or_default();
    originals.into_iter().try_for_each(|(thread, original)| put_back(thread, original))
}

fn put_back(thread: i32, original: Policy) -> Result<()> {
    if Policy::of(thread) == Some(Policy::BOOSTED) {
        original.give(thread).with_context(|| format!("thread {thread} keeps SCHED_FIFO"))?;
    }
    Ok(())
}

fn serve(inbox: &Receiver<Vec<Grant>>) -> Result<()> {
    Policy::ABOVE_BOOSTED.give(0).context("the agent may not use SCHED_FIFO")?;
    let (mut queues, mut saved) = (BTreeMap::<u64, Runnable>::new(), BTreeMap::new());
    let (mut grants, mut renewed, mut forks) = (Vec::new(), Instant::now(), Forks::new());
    loop {
        let is_idle = grants.is_empty() || renewed.elapsed() > LAPSE;
        match if is_idle { inbox.recv().map_err(Into::into) } else { inbox.try_recv() } {
            Ok(latest) if latest.is_empty() => break,
            Ok(latest) => {
                (grants, renewed) = (latest, Instant::now());
                queues.retain(|_, it| it.scanned.is_some_and(|(at, _)| at.elapsed() < FORGET));
                continue;
            }
            Err(TryRecvError::Empty) => {}
            Err(TryRecvError::Disconnected) => break,
        }
        let mut slices = Vec::new();
        for Grant { cgroup, millicores, threads } in &grants {
            let length = PERIOD.mul_f64(*millicores as f64 / 1000.0);
            let chosen = queues.entry(cgroup.id).or_default().next(cgroup, *threads);
            slices.extend(chosen.into_iter().map(|thread| (length, thread)));
        }
        slices.sort_unstable();
        let took = boost(&slices, &mut saved)?;
        forks.restore_inheritance(&saved);
        thread::sleep(PERIOD.saturating_sub(took));
    }
    let _ = fs::remove_file(originals_file());
    Ok(())
}

/// Boosts each thread for its time, the shortest first. Returns how long that took.
fn boost(slices: &[(Duration, i32)], saved: &mut BTreeMap<i32, Policy>) -> Result<Duration> {
    let _policies = suspend();
    let originals = slices.iter().filter_map(|(_, thread)| Some((*thread, Policy::of(*thread)?)));
    let originals: BTreeMap<_, _> = originals.filter(|(_, policy)| policy.is_fair()).collect();
    if originals != *saved {
        fs::write(originals_file(), serde_json::to_vec(&originals)?)
            .context("cannot save the threads' policies")?;
        *saved = originals;
    }
    // From here on this must wait for no lock, as a boosted thread can starve its holder.
    let start = Instant::now();
    let given = saved.keys().try_for_each(|thread| Policy::BOOSTED.give(*thread));
    let mut outcome = given.context("the kernel refuses batch's threads SCHED_FIFO");
    for (length, thread) in slices {
        thread::sleep(length.saturating_sub(start.elapsed()));
        outcome = outcome.and(saved.get(thread).map_or(Ok(()), |it| put_back(*thread, *it)));
    }
    outcome.map(|()| start.elapsed())
}

/// A workload's threads that want a CPU.
#[derive(Default)]
struct Runnable {
    threads: VecDeque<i32>,
    /// When they were listed, and how long that took.
    scanned: Option<(Instant, Duration)>,
}

impl Runnable {
    fn next(&mut self, cgroup: &Cgroup, count: usize) -> Vec<i32> {
        let pause = if self.threads.is_empty() { Duration::ZERO } else { RESCAN };
        if self.scanned.is_none_or(|(at, took)| at.elapsed() >= pause.max(took * SCAN_DUTY)) {
            let (start, mut present) = (Instant::now(), cgroup.threads());
            self.threads.retain(|thread| present.remove(thread));
            self.threads.extend(present.into_iter().filter(|it| runnable_on(*it).is_some()));
            self.scanned = Some((Instant::now(), start.elapsed()));
        }
        let awake = std::iter::from_fn(|| self.threads.pop_front());
        let chosen: Vec<_> = awake.filter(|it| runnable_on(*it).is_some()).take(count).collect();
        self.threads.extend(&chosen);
        chosen
    }
}
