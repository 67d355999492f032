//! What the escalation knows of one batch workload.

use std::time::Duration;

use super::{MIB, REFAULTS};
use crate::{policy::whole, snapshot::memory::Usage};

/// The kernel charges in batches, so a smaller rise says nothing.
const NOISE: u64 = MIB;
/// Growth over a longer span says little about what a workload is doing now.
const RECENT: Duration = Duration::from_millis(250);
/// A workload that waits for memory this much of the time has none that is cold.
const HOT: f64 = 0.1;
/// Trimming slows as a workload's stalls near this share of its time.
const TRIM_PRESSURE: f64 = 0.005;
const TRIM_EVERY: Duration = Duration::from_secs(4);
pub(super) const TRIM_REST: Duration = Duration::from_secs(60);
/// What is never trimmed: about what its programs take.
const TRIM_KEEPS: u64 = 16 * MIB;

/// A measure in force.
pub(super) struct Held {
    /// When it was last needed, or changed.
    pub at: Duration,
    pub evidence: String,
}

#[derive(Default)]
pub(super) struct Track {
    pub id: u64,
    read_at: Option<Duration>,
    /// Of its cgroup.
    pub whole: Usage,
    /// The same, without the workloads inside it.
    pub own: Usage,
    /// In bytes a second.
    pub growth: f64,
    /// The part of that which is not cache, if the last two readings were close enough to tell.
    pub taking: Option<f64>,
    pub stall_share: f64,
    pub cap: Option<(u64, Held)>,
    pub raised_at: Duration,
    /// How far its cap has been raised in all.
    pub raised_by: u64,
    /// With when it began.
    pub freeze: Option<(Duration, Held)>,
    pub unfrozen_until: Duration,
    /// The kernel could not take what was last asked of it.
    pub barren_until: Duration,
    pub trim_at: Duration,
    /// What its processes hold, and when that was read.
    pub resident: Option<(Duration, u64)>,
}

impl Track {
    pub(super) fn new(id: u64, now: Duration) -> Self {
        Self { id, trim_at: now + TRIM_EVERY, ..Self::default() }
    }

    pub(super) fn observe(&mut self, now: Duration, whole: Usage, own: Usage) {
        if let Some(span) = self.read_at.replace(now).map(|at| now - at).filter(|it| !it.is_zero())
        {
            // What went to swap was not given up.
            let size = |usage: &Usage| usage.charged + usage.swapped;
            let rise = size(&own).saturating_sub(size(&self.own));
            self.growth = if rise < NOISE { 0.0 } else { rise as f64 / span.as_secs_f64() };
            let held = |usage: &Usage| size(usage).saturating_sub(usage.cache);
            let taken = held(&own).saturating_sub(held(&self.own)) as f64;
            self.taking = (span <= RECENT).then(|| taken / span.as_secs_f64());
            let stalled = whole.stalled.saturating_sub(self.whole.stalled);
            self.stall_share = stalled.div_duration_f64(span);
            // Without PSI, only these show that what was taken is missed.
            if whole.refaults + whole.swap_ins
                > self.whole.refaults + self.whole.swap_ins + REFAULTS
            {
                self.trim_at = now + TRIM_REST;
            }
        }
        if self.stall_share > TRIM_PRESSURE {
            self.trim_at = now + TRIM_REST;
        }
        (self.whole, self.own) = (whole, own);
    }

    pub(super) fn is_hot(&self) -> bool {
        self.stall_share > HOT
    }

    /// Whether it is past its cap, where the kernel holds it up.
    pub(super) fn is_over_cap(&self) -> bool {
        self.cap.as_ref().is_some_and(|(cap, _)| self.whole.charged > *cap)
    }

    /// Whether it still wants more, after its cap was raised by several hundredths of memory.
    pub(super) fn is_runaway(&self, percent: u64) -> bool {
        self.is_over_cap() && self.raised_by >= 3 * percent
    }

    /// How much to trim now: a part of what can be taken, and less the more it waits for memory.
    pub(super) fn trim(&mut self, now: Duration, has_swap: bool, one_in: u64) -> Option<u64> {
        if now < self.trim_at || self.cap.is_some() || self.growth > 0.0 {
            return None;
        }
        self.trim_at = now + TRIM_EVERY;
        let takeable = self.own.cache + if has_swap { self.own.swappable } else { 0 };
        let ease = (1.0 - self.stall_share / TRIM_PRESSURE).max(0.0);
        let amount = whole((takeable.saturating_sub(TRIM_KEEPS) / one_in) as f64 * ease);
        (amount >= MIB).then_some(amount)
    }
}
