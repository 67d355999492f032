//! What the node and each application have used, in the forecaster's steps. This is what is stored.
//!
//! The wall clock only says when a step ends, and labels it. All that is dropped is dropped by a
//! count of steps, so no jump of the clock loses anything.

mod series;
mod steps;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

pub use self::{series::Series, steps::Step};
use super::{
    baseline::Lines,
    forecast::{MEMORY, STEP},
    intensity::Intensity,
    usage::{Classes, Usage},
};

pub const FORMAT: u32 = 1;
/// In steps, as are the next three.
pub const DAY: usize = 288;
const NODE_STEPS: usize = MEMORY;
pub const APPLICATION_STEPS: usize = 7 * DAY;
/// Long enough for a monthly job.
const FORGET_AFTER: u64 = 35 * DAY as u64;
pub const MAX_APPLICATIONS: usize = 512;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Application {
    /// Of one instance: the mean of those that ran.
    pub series: Series,
    pub baselines: Lines,
    /// Steps since it last ran, but for those in which no agent did.
    absent: u64,
    /// The first and the last step in which it counted towards online's use.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    online: Option<(u32, u32)>,
}

impl Application {
    pub fn intensity(&self) -> Intensity {
        Intensity::of(self.series.mean())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct History {
    /// The number of the open step.
    step: u32,
    pub node: Classes<Series>,
    pub applications: BTreeMap<String, Application>,
}

impl History {
    pub fn step(&self) -> u32 {
        self.step
    }

    /// Opens the step that holds `time`, in Unix seconds. Returns how many steps away that is.
    pub fn advance(&mut self, time: i64) -> u32 {
        let step = u32::try_from(time.max(0) / STEP).unwrap_or(u32::MAX);
        let ended = std::mem::replace(&mut self.step, step);
        if ended != step {
            self.node_series().for_each(|series| series.finish(ended, NODE_STEPS));
            self.applications.retain(|_, application| {
                application.series.finish(ended, APPLICATION_STEPS);
                application.absent = application.absent.saturating_add(1);
                application.absent <= FORGET_AFTER
            });
        }
        ended.abs_diff(step)
    }

    pub fn add_node(&mut self, usage: &Classes<Usage>, span: Duration) {
        for (series, usage) in self.node_series().zip([usage.whole, usage.online, usage.batch]) {
            series.add(&usage, span);
        }
    }

    /// Whether every place is held by an application that `is_running`.
    pub fn is_full(&self, is_running: impl Fn(&str) -> bool) -> bool {
        let known = &self.applications;
        known.len() >= MAX_APPLICATIONS && known.keys().all(|name| is_running(name))
    }

    /// Takes one instance's sample. It is dropped if the application is new, and every place is
    /// held by one that `is_running`.
    pub fn add(
        &mut self,
        name: &str,
        usage: &Usage,
        span: Duration,
        is_running: impl Fn(&str) -> bool,
    ) {
        if self.applications.len() >= MAX_APPLICATIONS && !self.applications.contains_key(name) {
            // A crowd of names that each ran once must not push out last night's backup.
            let staleness =
                |it: &Application| (it.absent as f64 + 1.0) / (it.series.len() + 1) as f64;
            let stopped = self.applications.iter().filter(|(name, _)| !is_running(name));
            let stalest = stopped.max_by(|a, b| staleness(a.1).total_cmp(&staleness(b.1)));
            let Some(stalest) = stalest.map(|(name, _)| name.clone()) else { return };
            self.applications.remove(&stalest);
        }
        let application = self.applications.entry(name.into()).or_default();
        application.series.add(usage, span);
        application.absent = 0;
    }

    /// Notes the class in which an application runs now. If it has become batch, its past use moves
    /// from the node's online series to the batch one, and this returns true.
    pub fn set_class(&mut self, name: &str, is_batch: bool) -> bool {
        let (Some(application), step) = (self.applications.get_mut(name), self.step) else {
            return false;
        };
        if !is_batch {
            let (first, last) = application.online.unwrap_or((step, step));
            application.online = Some((first.min(step), last.max(step)));
            return false;
        }
        let Some((first, last)) = application.online.take() else { return false };
        let past = application.series.after(0).filter(|it| (first..=last).contains(&it.number));
        let past: BTreeMap<_, _> = past.map(|it| (it.number, it)).collect();
        self.node.online.move_to(&mut self.node.batch, &past);
        !past.is_empty()
    }

    /// Holds what a file brought to this version's limits.
    pub fn trim(&mut self) {
        self.node_series().for_each(|series| series.trim(NODE_STEPS));
        self.applications.values_mut().for_each(|it| it.series.trim(APPLICATION_STEPS));
        while self.applications.len() > MAX_APPLICATIONS {
            self.applications.pop_last();
        }
    }

    fn node_series(&mut self) -> impl Iterator<Item = &mut Series> {
        let Classes { whole, online, batch } = &mut self.node;
        [whole, online, batch].into_iter()
    }
}
