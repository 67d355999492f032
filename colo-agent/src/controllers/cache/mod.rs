//! Shares the last-level cache and memory bandwidth, through resctrl.

#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, time::Duration};

use anyhow::Result;
use colo_core::{
    config,
    model::{Feature, FeatureName, Health, Inventory},
    policy::cache::{self, Steps},
};

use crate::{
    actuator::{CacheGroups, Kind, Lasting, LastingPlan, SlowOutcome},
    controllers::{Controller, Slow, SlowReport, Status, Survey, Tick},
    kernel::{
        cgroup::Hierarchies,
        resctrl::{self, Filesystem, Mount},
    },
};

/// How often what costs more on a bigger machine is read: the mounts, and the groups' threads.
const AUDIT: Duration = Duration::from_secs(5);

/// How long another user of resctrl may hold its lock. Anyone can take it, so not for ever.
const LOCK_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct Cache {
    /// With the time at which to look again.
    mount: Option<(Mount, Duration)>,
    /// When the lock was last free. `None` before the first plan.
    unlocked: Option<Duration>,
    /// The health if the last plan is carried out, and with what came of it.
    expected: Option<Health>,
    health: Option<Health>,
    steps: Steps,
    next_audit: Duration,
}

struct Inputs<'a> {
    now: Duration,
    config: &'a config::Cache,
    hierarchies: &'a Hierarchies,
    inventory: &'a Inventory,
    /// The batch workloads that are suppressed for harm that they did.
    culprits: &'a BTreeSet<String>,
    wants_audit: bool,
}

impl Controller<Slow> for Cache {
    const FEATURES: &[&str] = &["cache"];
    const SWITCH: Option<FeatureName> = Some(FeatureName::Cache);

    fn probe(survey: &Survey) -> Vec<Feature> {
        let health = match Mount::find().map(|mount| resctrl::read(&mount)) {
            Ok(Ok(snapshot)) => cache::support(&survey.config.cache, &snapshot),
            Ok(Err(error)) => Health::failed(&error),
            Err(unsupported) => unsupported,
        };
        vec![Feature::new("cache", health)]
    }

    fn plan(&mut self, tick: &mut Tick<Slow>, plan: &mut LastingPlan) {
        let Tick { now, input, news, .. } = *tick;
        let known = self.mount.take().filter(|(_, until)| now < *until);
        let mount = match known.map_or_else(|| Mount::find().map(|mount| (mount, now + AUDIT)), Ok)
        {
            Ok(found) => self.mount.insert(found).0.clone(),
            Err(unsupported) => {
                return *self = Self { expected: Some(unsupported), ..Self::default() };
            }
        };
        // The first plan does not wait, since there is no earlier health to go on reporting.
        let lock = mount.try_lock();
        if lock.is_some() || self.unlocked.is_none() {
            self.unlocked = Some(now);
        } else if self.unlocked.is_some_and(|at| now < at + LOCK_TIMEOUT) {
            return plan.push(Lasting::Unchanged(Kind::Cache));
        }
        self.steps.expects_peak = news.fast.expects_peak;
        let inputs = Inputs {
            now,
            config: &input.config.cache,
            hierarchies: &input.hierarchies,
            inventory: news.inventory,
            culprits: &news.fast.culprits,
            wants_audit: tick.actuator.wants_cache_audit(),
        };
        plan.push(match self.groups(&mount, &inputs) {
            Ok(groups) => Lasting::Cache { mount, groups, _lock: lock },
            Err(error) => {
                self.expected = Some(Health::failed(&error));
                Lasting::Unchanged(Kind::Cache)
            }
        });
    }

    fn report(&mut self, outcome: &SlowOutcome, _: &mut SlowReport) -> Status {
        if let Some(expected) = self.expected.take() {
            self.health = Some(
                Health::of_paths(&outcome.failed).unwrap_or(Health::ENFORCED).or_worse(expected),
            );
        }
        self.health.clone().into()
    }
}

impl Cache {
    fn groups(&mut self, fs: &dyn Filesystem, inputs: &Inputs) -> Result<CacheGroups> {
        let snapshot = resctrl::read(fs)?;
        // Before the cgroups are read, or a thread born in between would seem to have left batch.
        let mut audit = None;
        if inputs.now >= self.next_audit || inputs.wants_audit {
            audit = Some(resctrl::listed(fs, &snapshot.own)?);
            self.next_audit = inputs.now + AUDIT;
        }
        let jobs = resctrl::jobs(inputs.hierarchies, inputs.inventory);
        let blamed = inputs
            .inventory
            .batch()
            .filter(|(workload, _)| inputs.culprits.contains(&workload.path));
        let blamed = blamed.map(|(workload, level)| (level, workload.path.as_str())).collect();
        self.steps.advance(inputs.now, jobs.iter().map(|job| job.level), &blamed);
        let plan = cache::plan(inputs.config, &snapshot, &self.steps);
        self.expected = Some(plan.health.clone());
        Ok(CacheGroups { plan, jobs, audit })
    }
}
