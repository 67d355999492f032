//! Whether online work is waiting for memory.
//!
//! One trigger on the node's pressure wakes the loop. Holding batch back raises that pressure too,
//! so it is only the cue to read online's own.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use super::Tick;
use crate::{
    cgroup::Cgroup,
    report::api::Health,
    sense::{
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

pub(in crate::daemon::control) struct Stalls {
    wake: Arc<dyn Fn() + Send + Sync>,
    /// Set when it is first needed.
    trigger: Option<std::io::Result<Trigger>>,
    alert_until: Duration,
    /// In the order of reading, each with its last reading and when that was. Listed at an alert.
    shelters: VecDeque<(Cgroup, Option<(Duration, Duration)>)>,
    /// When the stall began, and when it was last seen.
    stall: Option<(Duration, Duration)>,
}

impl Stalls {
    pub(super) fn new(wake: impl Fn() + Send + Sync + 'static) -> Self {
        let (wake, alert_until) = (Arc::new(wake), Duration::ZERO);
        Self { wake, trigger: None, alert_until, shelters: VecDeque::new(), stall: None }
    }

    pub(in crate::daemon::control) fn cue(&mut self, now: Duration) {
        self.alert_until = now + ALERT;
    }

    pub(super) fn rest(&mut self) {
        (self.trigger, self.stall) = (None, None);
        self.shelters.clear();
    }

    /// For how long online has been stalled. Nothing counts unless the node `is_full`.
    pub(super) fn of_online(&mut self, tick: &Tick, is_full: bool) -> Option<Duration> {
        let (now, scene, wake) = (tick.now, tick.scene, Arc::clone(&self.wake));
        let trigger = self.trigger.get_or_insert_with(|| Trigger::on_memory(move || wake()));
        let is_alert = is_full && (trigger.is_err() || now < self.alert_until);
        if tick.is_new_scene || !is_alert {
            self.shelters.clear();
        }
        if let Some(root) = scene.root.as_ref().filter(|_| is_alert && self.shelters.is_empty()) {
            let shelters = Layout::read(root, &scene.members).shelters.into_values();
            self.shelters = shelters.map(|cgroup| (cgroup, None)).collect();
        }
        for _ in 0..PER_TICK.min(self.shelters.len()) {
            let Some((cgroup, last)) = self.shelters.front_mut() else { break };
            if last.is_some_and(|(at, _)| now < at + SPAN) {
                break;
            }
            let total = memory::stalled(cgroup).unwrap_or_default();
            if let Some((at, earlier)) = last.replace((now, total))
                && total.saturating_sub(earlier).div_duration_f64(now - at) > STALLED
            {
                self.stall = Some((self.stall.map_or(now, |(since, _)| since), now));
            }
            self.shelters.rotate_left(1);
        }
        let round = SPAN * u32::try_from(self.shelters.len() / PER_TICK * 2).unwrap_or(0);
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
