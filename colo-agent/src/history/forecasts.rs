//! Runs the forecasters over each new step, and after a restart over all the stored ones.
//!
//! Only the node and its largest applications have them. They are handed to a thread of idle
//! priority and handed back, the node's first. Until they are back, the last forecast stands.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use colo_core::profile::{
    forecast::{self, Forecast, Forecaster},
    history::{History, Series, Step},
    usage::Resource,
};

use crate::actuator::IdleTask;

/// What is forecast, in the order of each pair here.
pub(super) const RESOURCES: [Resource; 2] = [Resource::Cpu, Resource::Memory];
/// This many of the largest applications get a model, and keep it while among twice as many.
const MODELLED: usize = 4;
/// In steps. A new model costs a second, and applications of a size would otherwise take turns.
const RANK_EVERY: u32 = 12;
/// How long the stored steps may take, before a cold forecast stands in.
const WARM_UP_TIMEOUT: Duration = Duration::from_secs(10);

/// An application's name, or `None` for the node's online total.
type Key = Option<String>;

struct Model {
    forecasters: [Forecaster; 2],
    /// How many of its series' steps it has seen.
    fed: u64,
}

struct Task {
    key: Key,
    model: Model,
    steps: Vec<Step>,
    ceilings: [f64; 2],
    latest: [Option<Forecast>; 2],
}

impl Task {
    fn run(mut self) -> Self {
        for (index, forecaster) in self.model.forecasters.iter_mut().enumerate() {
            for step in &self.steps {
                if let Some(used) = step.amount(RESOURCES[index]) {
                    let ceiling = self.ceilings[index];
                    self.latest[index] = Some(forecaster.observe(step.time(), used, ceiling));
                }
            }
        }
        self
    }
}

pub(super) struct Forecasts {
    miss_rate: f64,
    began: Instant,
    /// Those that are not at work.
    models: BTreeMap<Key, Model>,
    /// With how many steps each rests on.
    latest: BTreeMap<Key, (u64, [Option<Forecast>; 2])>,
    job: Option<IdleTask<Vec<Task>>>,
    /// The step in which a job last failed. There is no other in that step.
    failed_in: Option<u32>,
    /// The largest applications, largest first, and the step in which they were.
    largest: (Option<u32>, Vec<String>),
}

impl Forecasts {
    pub(super) fn new(miss_rate: f64) -> Self {
        let (models, latest, largest) = <_>::default();
        Self {
            miss_rate,
            began: Instant::now(),
            models,
            latest,
            job: None,
            failed_in: None,
            largest,
        }
    }

    /// `capacity` is the node's.
    pub(super) fn tick(&mut self, history: &History, running: &BTreeSet<&str>, capacity: [f64; 2]) {
        if let Some(job) = &mut self.job {
            let Some(outcome) = job.poll() else { return };
            self.failed_in = outcome.is_err().then_some(history.step());
            for Task { key, model, latest, .. } in outcome.unwrap_or_default() {
                self.latest.insert(key.clone(), (model.fed, latest));
                self.models.insert(key, model);
            }
            self.job = None;
        }
        if self.failed_in == Some(history.step()) {
            return;
        }
        let mut tasks = Vec::from_iter(self.task(None, &history.node.online, capacity));
        if tasks.is_empty() {
            tasks = self.of_applications(history, running);
        }
        if !tasks.is_empty() {
            let work = move || tasks.into_iter().map(Task::run).collect();
            self.job = IdleTask::start("forecast", work).ok();
            self.failed_in = self.job.is_none().then_some(history.step());
        }
    }

    /// Drops the models of the applications that are no longer among the largest.
    fn of_applications(&mut self, history: &History, running: &BTreeSet<&str>) -> Vec<Task> {
        let is_stale =
            self.largest.0.is_none_or(|step| step.abs_diff(history.step()) >= RANK_EVERY);
        if is_stale || self.largest.1.len() < MODELLED {
            let size = |name: &&str| Some(history.applications.get(*name)?.intensity().size());
            let mut sizes: Vec<_> =
                running.iter().filter_map(|it| Some((size(it)?, *it))).collect();
            sizes.sort_by(|a, b| b.0.total_cmp(&a.0));
            let names = sizes.into_iter().take(2 * MODELLED).map(|(_, name)| name.into());
            self.largest = (Some(history.step()), names.collect());
        }
        let is_wanted = |(rank, name): &(usize, &String)| {
            let has_model = || self.models.contains_key(&Some((*name).clone()));
            running.contains(name.as_str()) && (*rank < MODELLED || has_model())
        };
        let wanted = self.largest.1.iter().enumerate().filter(is_wanted);
        let wanted: Vec<_> = wanted.map(|(_, name)| name.clone()).collect();
        let is_kept = |key: &Key| key.as_ref().is_none_or(|name| wanted.contains(name));
        self.models.retain(|key, _| is_kept(key));
        self.latest.retain(|key, _| is_kept(key));
        let task = |name: String| {
            let series = &history.applications.get(&name)?.series;
            self.task(Some(name), series, [0.0; 2])
        };
        wanted.into_iter().filter_map(task).collect()
    }

    /// `None` if there is no step that its model has not seen.
    fn task(&mut self, key: Key, series: &Series, ceilings: [f64; 2]) -> Option<Task> {
        let fed = self.models.get(&key).map_or(0, |model| model.fed);
        series.after(fed).next()?;
        let new = || Model { forecasters: RESOURCES.map(|_| Forecaster::new(self.miss_rate)), fed };
        let mut model = self.models.remove(&key).unwrap_or_else(new);
        let steps = series.after(std::mem::replace(&mut model.fed, series.finished())).collect();
        let latest = self.latest.get(&key).map_or([None; 2], |(_, latest)| *latest);
        Some(Task { key, model, steps, ceilings, latest })
    }

    /// For an application that has no model. `None` before its first step.
    pub(super) fn brief(&self, series: &Series, resource: Resource) -> Option<Forecast> {
        let samples =
            series.after(0).filter_map(|step| Some((step.time(), step.amount(resource)?)));
        forecast::brief(samples, self.miss_rate)
    }

    /// The latest that rests on all of `series`, or all but its last step.
    pub(super) fn of(&self, application: Option<&str>, series: &Series) -> [Option<Forecast>; 2] {
        let latest = self.latest.get(&application.map(Into::into));
        let fresh = latest.filter(|(fed, _)| series.finished().saturating_sub(*fed) <= 1);
        fresh.map_or([None; 2], |(_, latest)| *latest)
    }

    /// Whether the node's first forecast is worth waiting for.
    pub(super) fn is_starting(&self) -> bool {
        self.job.is_some()
            && !self.latest.contains_key(&None)
            && self.began.elapsed() < WARM_UP_TIMEOUT
    }

    /// What a forecaster makes of `used` alone.
    pub(super) fn cold(&self, used: f64, ceiling: f64) -> Forecast {
        Forecaster::without_trees(self.miss_rate).observe(0, used, ceiling)
    }

    /// Whether the node's forecast has stopped following its `series`.
    pub(super) fn is_behind(&self, series: &Series) -> bool {
        let is_due = self.latest.contains_key(&None)
            || (self.job.is_some() && self.began.elapsed() > 60 * WARM_UP_TIMEOUT);
        self.failed_in.is_some() || (is_due && self.of(None, series) == [None; 2])
    }
}

#[cfg(test)]
mod tests {
    use colo_core::profile::{
        forecast::STEP,
        usage::{Classes, sample},
    };

    use super::*;

    const NAMES: [&str; 6] = ["a", "b", "c", "d", "e", "f"];

    fn live(history: &mut History, step: i32) {
        let (cores, span) = (2.0 + (f64::from(step) / 9.0).sin(), Duration::from_secs(300));
        let usage = |scale: f64| sample([Some(cores * scale), Some(1e9), None, None]);
        history.add_node(&Classes::split(usage(1.0), sample([Some(0.0); 4])), span);
        for (name, scale) in NAMES.into_iter().zip(1..) {
            history.add(name, &usage(f64::from(scale)), span, |_| true);
        }
        history.advance(i64::from(step + 1) * STEP);
    }

    fn settle(forecasts: &mut Forecasts, history: &History, running: &[&str]) {
        let running = running.iter().copied().collect();
        loop {
            forecasts.tick(history, &running, [8.0, 8e9]);
            if forecasts.job.is_none() {
                break;
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    #[test]
    fn a_restart_comes_to_the_same_forecast_and_only_the_largest_get_models() {
        let (mut history, mut running) = (History::default(), Forecasts::new(0.01));
        for step in 0..100 {
            live(&mut history, step);
            if step % 25 == 24 {
                settle(&mut running, &history, &NAMES);
            }
        }
        let mut restarted = Forecasts::new(0.01);
        settle(&mut restarted, &history, &NAMES);
        assert_eq!(restarted.latest, running.latest);
        let [cpu, _] = restarted.of(None, &history.node.online);
        assert!((1.0..=8.0).contains(&cpu.unwrap().bound), "{cpu:?}");
        let modelled: Vec<_> =
            restarted.models.keys().map(|it| it.as_deref().unwrap_or("")).collect();
        assert_eq!(modelled, ["", "c", "d", "e", "f"]);
        let small = restarted.brief(&history.applications["a"].series, Resource::Cpu);
        assert!((2.0..=8.0).contains(&small.unwrap().bound), "{small:?}");

        settle(&mut restarted, &history, &["c"]);
        assert_eq!(restarted.models.len(), 2);
        live(&mut history, 100);
        assert!(!restarted.is_behind(&history.node.online));
        live(&mut history, 101);
        assert!(restarted.is_behind(&history.node.online));
    }
}
