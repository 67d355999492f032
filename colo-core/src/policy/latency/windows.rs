//! The schedule of an experiment: a window in which batch runs, and then one in which it is held.
//!
//! Windows that are next to each other meet much the same load, so drift cancels out. Their lengths
//! are random, so they cannot fall in step with a rhythm of the service's own.

use std::{
    collections::BTreeMap,
    ops::{AddAssign, Range},
    time::Duration,
};

use fastrand::Rng;

use crate::{model::latency::Requests, policy::measures::ControlPlan};

/// The start of each window is not counted: queues drain or fill, and caches refill.
const SETTLE: Duration = Duration::from_millis(120);
/// The counted part of each kind of window, in milliseconds.
const RUNNING_MS: Range<u64> = 300..600;
const HELD_MS: Range<u64> = 230..380;
/// What a pair of windows takes on average, and for how much of that batch is held back.
pub const PAIR: Duration = Duration::from_millis(995);
pub const HOLD: Duration = Duration::from_millis(425);

/// What happened between two looks at the kernel.
#[derive(Clone, Debug, Default)]
pub struct Reading {
    pub span: Duration,
    /// By the path of each service that had any.
    pub requests: BTreeMap<String, Requests>,
    /// By the path of each batch workload. It is read only for an experiment or an objective.
    pub batch: BTreeMap<String, Use>,
}

/// Each includes that of the workloads inside it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Use {
    pub cpu: Duration,
    /// In the busier direction, with a small request counted as a large one.
    pub disk_bytes: u64,
}

impl AddAssign for Use {
    fn add_assign(&mut self, more: Self) {
        (self.cpu, self.disk_bytes) = (self.cpu + more.cpu, self.disk_bytes + more.disk_bytes);
    }
}

impl AddAssign<&Self> for Reading {
    fn add_assign(&mut self, more: &Self) {
        self.span += more.span;
        for (path, requests) in &more.requests {
            *self.requests.entry(path.clone()).or_default() += requests;
        }
        for (path, used) in &more.batch {
            *self.batch.entry(path.clone()).or_default() += *used;
        }
    }
}

/// Something of the running window, and of the held one.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Arms<T> {
    pub running: T,
    pub held: T,
}

impl<T> Arms<T> {
    pub fn map<'a, U>(&'a self, of: impl Fn(&'a T) -> U) -> Arms<U> {
        Arms { running: of(&self.running), held: of(&self.held) }
    }
}

impl Arms<Reading> {
    pub fn requests_of(&self, path: &str) -> Arms<Requests> {
        self.map(|window| window.requests.get(path).cloned().unwrap_or_default())
    }
}

/// One pair of windows, in progress.
#[derive(Debug)]
pub struct Pair {
    /// When [`Self::advance`] must next be given a reading.
    pub due: Duration,
    is_held: bool,
    is_counted: bool,
    windows: Arms<Reading>,
}

impl Pair {
    pub fn begin(now: Duration) -> Self {
        Self { due: now + SETTLE, is_held: false, is_counted: false, windows: Arms::default() }
    }

    pub fn is_held(&self) -> bool {
        self.is_held
    }

    /// Takes all that has happened since the last call. Returns the windows once both are over.
    pub fn advance(
        &mut self,
        now: Duration,
        reading: &Reading,
        random: &mut Rng,
    ) -> Option<Arms<Reading>> {
        match (self.is_counted, self.is_held) {
            (true, false) => self.windows.running += reading,
            (true, true) => self.windows.held += reading,
            (false, _) => {}
        }
        if now < self.due {
            return None;
        }
        let length = match (self.is_counted, self.is_held) {
            (true, true) => return Some(std::mem::take(&mut self.windows)),
            (true, false) => SETTLE,
            (false, false) => Duration::from_millis(random.u64(RUNNING_MS)),
            (false, true) => Duration::from_millis(random.u64(HELD_MS)),
        };
        self.is_held |= self.is_counted;
        (self.is_counted, self.due) = (!self.is_counted, now + length);
        None
    }
}

/// Pauses a workload, or throttles one that may not be paused. Its IO is limited either way: what a
/// limit has queued in the kernel would otherwise go on reaching the disk.
pub fn hold_back(
    plan: &mut ControlPlan,
    path: &str,
    may_pause: bool,
    floors: Floors,
    evidence: &str,
) {
    if may_pause {
        plan.pause(path, evidence)
    } else {
        plan.throttle(path, floors.cpu, evidence)
    }
    floors.disk.into_iter().for_each(|rate| plan.limit_disk(path, rate, evidence));
}

/// What each batch workload keeps.
#[derive(Clone, Copy, Debug)]
pub struct Floors {
    /// In millicores.
    pub cpu: u64,
    /// In bytes a second. `None` if batch's IO is not to be limited.
    pub disk: Option<u64>,
}
