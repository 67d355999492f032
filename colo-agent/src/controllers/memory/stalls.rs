//! Whether online work is waiting for memory.
//!
//! One trigger on the node's pressure wakes the loop. Holding batch back raises that pressure too,
//! so it is only the cue to read online's own.

use std::{
    collections::{BTreeSet, VecDeque},
    time::Duration,
};

use colo_core::model::{Cgroup, Health};

use crate::{
    controllers::Tick,
    kernel::{
        memory::{self, Layout},
        pressure::Trigger,
    },
};

/// How long after a cue online is read.
const ALERT: Duration = Duration::from_secs(2);
/// A cgroup is stalled if it waits for this share of the time.
const STALLED: f64 = 0.05;
/// A shorter reading is too coarse, and a stall ends once it has not been seen for the longer.
const SPAN: Duration = Duration::from_millis(80);
const ENDS: Duration = Duration::from_millis(500);
const PER_TICK: usize = 16;

#[derive(Clone, Copy)]
struct Reading {
    at: Duration,
    stalled: Duration,
    limits_met: u64,
}

#[derive(Default)]
pub(super) struct Stalls {
    /// Set when it is first needed.
    trigger: Option<std::io::Result<Trigger>>,
    alert_until: Duration,
    /// In the order of reading, each with its last reading. Listed at an alert.
    protected: VecDeque<(Cgroup, Option<Reading>)>,
    /// When the stall began, and when it was last seen.
    stall: Option<(Duration, Duration)>,
}

impl Stalls {
    pub(super) fn cue(&mut self, now: Duration) {
        self.alert_until = now + ALERT;
    }

    pub(super) fn rest(&mut self) {
        (self.trigger, self.stall) = (None, None);
        self.protected.clear();
    }

    /// For how long online has been stalled. Nothing counts unless the node `is_full`.
    pub(super) fn of_online(&mut self, tick: &Tick, is_full: bool) -> Option<Duration> {
        let (now, input, wake) = (tick.now, tick.input, tick.news.on_memory_stall.clone());
        let trigger = self
            .trigger
            .get_or_insert_with(|| Trigger::on_memory(move || wake.iter().for_each(|wake| wake())));
        let is_alert = now < self.alert_until || (is_full && trigger.is_err());
        if !is_alert {
            self.protected.clear();
        }
        let is_stale = is_alert && is_full && (tick.news.is_new_input || self.protected.is_empty());
        if let Some(root) = input.root.as_ref().filter(|_| is_stale) {
            let protected = Layout::read(root, &input.members).protected.into_values();
            let mut new: BTreeSet<_> = protected.collect();
            self.protected.retain(|(cgroup, _)| new.remove(cgroup));
            self.protected.extend(new.into_iter().map(|cgroup| (cgroup, None)));
        } else if tick.news.is_new_input {
            self.protected.clear();
        }
        for _ in 0..if is_full { PER_TICK.min(self.protected.len()) } else { 0 } {
            let Some((cgroup, last)) = self.protected.front_mut() else { break };
            if last.is_some_and(|last| now < last.at + SPAN) {
                break;
            }
            let stalled = memory::stalled(&tick.node.cgroup(cgroup)).unwrap_or_default();
            let limits_met = memory::limits_met(&tick.node.cgroup(cgroup));
            // Waiting under a limit of its own is not batch's fault.
            if let Some(last) = last.replace(Reading { at: now, stalled, limits_met })
                && limits_met == last.limits_met
                && stalled.saturating_sub(last.stalled).div_duration_f64(now - last.at) > STALLED
            {
                self.stall = Some((self.stall.map_or(now, |(since, _)| since), now));
            }
            self.protected.rotate_left(1);
        }
        let round = SPAN * u32::try_from(self.protected.len() / PER_TICK * 2).unwrap_or(0);
        self.stall.take_if(|(_, seen)| now > *seen + ENDS + round);
        self.stall.map(|(since, seen)| seen - since)
    }

    pub(super) fn trouble(&self) -> Option<Health> {
        let error = self.trigger.as_ref()?.as_ref().err()?;
        Some(Health::degraded(
            format!("no pressure trigger can be set ({error}), so stalls may go unseen"),
            "boot with psi=1, and give the agent CAP_SYS_RESOURCE",
        ))
    }
}
