//! The use of one application, or of one class of the node, step by step.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    DAY,
    steps::{Step, Steps},
};
use crate::profile::{
    forecast::STEP,
    usage::{Each, Resource, Usage},
};

/// One resource in the step that is not over yet.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Open {
    /// The mean so far. Of memory it is the peak, since memory cannot be made to wait.
    amount: f64,
    seconds: f64,
    /// Of the latest sample, in this step or an earlier one.
    estimated: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Series {
    steps: Steps,
    open: Each<Open>,
    /// How many steps have been finished, those since dropped too.
    finished: u64,
}

impl Series {
    /// Takes one instance's use over the `span` that has just ended.
    pub fn add(&mut self, usage: &Usage, span: Duration) {
        for resource in Resource::ALL {
            let figure = usage[resource].filter(|it| it.value.is_finite() && !span.is_zero());
            let Some(figure) = figure else { continue };
            let open = &mut self.open[resource];
            open.seconds = open.seconds.max(0.0) + span.as_secs_f64();
            open.estimated = figure.estimated;
            open.amount = match resource {
                Resource::Memory => open.amount.max(figure.value),
                _ => open.amount + (figure.value - open.amount) * span.as_secs_f64() / open.seconds,
            };
        }
    }

    /// Ends the open step. One with no sample is a gap, and takes no room.
    pub(super) fn finish(&mut self, number: u32, limit: usize) {
        let amounts = self.so_far();
        if amounts != Each::default() {
            self.trim(limit - 1);
            self.steps.0.push_back(Step::new(number, amounts));
            self.finished = self.finished.saturating_add(1);
        }
        self.open = Each::from_fn(|it| Open { amount: 0.0, seconds: 0.0, ..self.open[it] });
    }

    /// Moves a `part` of each step's use, by step number, to another series. A part is a mean over
    /// the time that it ran, which can be too much. So no step falls below the least of the rest.
    pub(super) fn move_to(&mut self, other: &mut Self, parts: &BTreeMap<u32, Step>) {
        let rest = || self.steps.0.iter().filter(|step| !parts.contains_key(&step.number));
        let least = Each::from_fn(|it| rest().filter_map(|step| step.amount(it)).reduce(f64::min));
        let mut moved = BTreeMap::new();
        for step in &mut self.steps.0 {
            let Some(part) = parts.get(&step.number) else { continue };
            let amounts = Each::from_fn(|it| {
                let spare = step.amount(it).unwrap_or(0.0) - least[it].unwrap_or(0.0);
                part.amount(it).unwrap_or(0.0).min(spare).max(0.0)
            });
            *step =
                Step::new(step.number, Each::from_fn(|it| Some(step.amount(it)? - amounts[it])));
            moved.insert(step.number, amounts);
        }
        for step in &mut other.steps.0 {
            let Some(amounts) = moved.get(&step.number) else { continue };
            *step =
                Step::new(step.number, Each::from_fn(|it| Some(step.amount(it)? + amounts[it])));
        }
    }

    pub(super) fn trim(&mut self, limit: usize) {
        self.steps.0.drain(..self.len().saturating_sub(limit));
    }

    #[expect(clippy::len_without_is_empty, reason = "nothing asks")]
    pub fn len(&self) -> usize {
        self.steps.0.len()
    }

    pub fn finished(&self) -> u64 {
        self.finished
    }

    /// The steps that are still held of those after the first `count`, oldest first.
    pub fn after(&self, count: u64) -> impl Iterator<Item = Step> {
        let new = self.finished.saturating_sub(count).try_into().unwrap_or(usize::MAX);
        self.steps.0.iter().skip(self.len().saturating_sub(new)).copied()
    }

    /// The amounts of the open step.
    pub fn so_far(&self) -> Each<Option<f64>> {
        Each::from_fn(|it| (self.open[it].seconds > 0.0).then_some(self.open[it].amount))
    }

    /// How long it has been watched, up to the day that [`Self::mean`] covers.
    pub fn seconds(&self) -> f64 {
        self.len().min(DAY) as f64 * STEP as f64
            + self.open.memory.seconds.max(self.open.cpu.seconds)
    }

    pub fn is_estimated(&self, resource: Resource) -> bool {
        self.open[resource].estimated
    }

    /// Over the last day's worth of steps in which it ran, so that a weekly job has one too.
    pub fn mean(&self) -> Each<Option<f64>> {
        Each::from_fn(|resource| {
            let open = self.open[resource];
            let mut weight = (open.seconds / STEP as f64).clamp(0.0, 1.0);
            let mut sum = open.amount * weight;
            for amount in self.steps.0.iter().rev().take(DAY).filter_map(|it| it.amount(resource)) {
                (sum, weight) = (sum + amount, weight + 1.0);
            }
            (weight > 0.0).then(|| sum / weight)
        })
    }

    /// The peak of each of `points` spans of `width` steps, oldest first. The last holds the open
    /// step, whose number is `now`.
    pub fn peaks(
        &self,
        resource: Resource,
        now: u32,
        points: usize,
        width: usize,
    ) -> Vec<Option<f64>> {
        let finished = self.by_age(now).map(|(age, step)| (age, step.amount(resource)));
        let mut peaks: Vec<Option<f64>> = vec![None; points];
        for (age, amount) in [(0, self.so_far()[resource])].into_iter().chain(finished) {
            let Some(peak) = peaks.get_mut(age / width) else { break };
            *peak = amount.into_iter().chain(*peak).reduce(f64::max);
        }
        peaks.reverse();
        peaks
    }

    /// How many steps ago the oldest one was.
    pub fn age(&self, now: u32) -> usize {
        self.by_age(now).last().map_or(0, |(age, _)| age)
    }

    /// Newest first. Where the clock went back, the steps on either side count as neighbours.
    fn by_age(&self, now: u32) -> impl Iterator<Item = (usize, Step)> {
        self.steps.0.iter().rev().scan((0_usize, now), |(age, later), step| {
            let gap = std::mem::replace(later, step.number).saturating_sub(step.number);
            *age = age.saturating_add(gap.max(1) as usize);
            Some((*age, *step))
        })
    }
}
