//! One pass over cache and memory bandwidth.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use anyhow::Result;
use colo_core::{
    config,
    model::{Event, FeatureName, Health, Inventory},
    policy::cache::{self, Plan, Steps},
};

use super::engine::Engine;
use crate::{
    actuator::{Enforcer, TaskAssignments},
    kernel::{
        cgroup::Hierarchies,
        resctrl::{self, Filesystem, Mount, group_name},
    },
};

/// How often what costs more on a bigger machine is read: the mounts, and the groups' threads.
const AUDIT: Duration = Duration::from_secs(5);
/// How long another user of resctrl may hold its lock. Anyone can take it, so not for ever.
const LOCK_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) struct Cache {
    start: Instant,
    /// With the time at which to look again.
    mount: Option<(Mount, Duration)>,
    /// When the lock was last free.
    unlocked: Duration,
    health: Health,
    sharing: Sharing,
}

/// What one pass leaves for the next.
#[derive(Default)]
struct Sharing {
    steps: Steps,
    assignments: TaskAssignments,
    next_audit: Duration,
    plan: Option<Plan>,
}

struct Inputs<'a> {
    now: Duration,
    config: &'a config::Cache,
    hierarchies: &'a Hierarchies,
    inventory: &'a Inventory,
    culprits: &'a BTreeSet<String>,
}

impl Default for Cache {
    fn default() -> Self {
        Self {
            start: Instant::now(),
            mount: None,
            unlocked: Duration::ZERO,
            health: Health::ENFORCED,
            sharing: Sharing::default(),
        }
    }
}

impl Cache {
    pub(super) fn health(&self) -> Health {
        self.health.clone()
    }

    /// What a dry run says that it would do.
    pub(super) fn intentions(&self) -> Vec<Event> {
        let groups = self.sharing.plan.iter().flat_map(|plan| &plan.groups);
        let events = groups.map(|(&level, group)| {
            let (name, schemata) = (group_name(level), &group.schemata);
            Event::action(format!("would put batch in a resctrl group {name}, with {schemata}"))
                .because(&group.reason)
        });
        events.collect()
    }

    fn stand_down(&mut self, fs: Option<&dyn Filesystem>, enforcer: Option<&mut Enforcer>) {
        self.sharing = Sharing::default();
        if let Some(enforcer) = enforcer {
            enforcer.release_cache(fs);
        }
    }
}

impl Sharing {
    fn pass(
        &mut self,
        fs: &dyn Filesystem,
        enforcer: Option<&mut Enforcer>,
        &Inputs { now, config, hierarchies, inventory, culprits }: &Inputs,
    ) -> Result<Health> {
        let snapshot = resctrl::read(fs)?;
        // Before the cgroups are read, or a thread born in between would seem to have left batch.
        if now >= self.next_audit || self.assignments.wants_audit {
            self.assignments.audit(resctrl::listed(fs, &snapshot.own)?);
            self.next_audit = now + AUDIT;
        }
        let jobs = resctrl::jobs(hierarchies, inventory);
        let blamed = inventory.batch().filter(|(workload, _)| culprits.contains(&workload.path));
        let blamed = blamed.map(|(workload, level)| (level, workload.path.as_str())).collect();
        self.steps.advance(now, jobs.iter().map(|job| job.level), &blamed);

        let plan = self.plan.insert(cache::plan(config, &snapshot, &self.steps));
        let parts = enforcer.map(|it| it.apply_cache(fs, plan, &jobs, &mut self.assignments));
        let parts = parts.iter().flatten().map(|(path, health)| (path.as_str(), health));
        Ok(Health::of_parts(parts).unwrap_or(Health::ENFORCED).or_worse(plan.health.clone()))
    }
}

impl Engine {
    /// `culprits` are the batch workloads that are suppressed for harm that they did.
    pub(super) fn reconcile_cache(&mut self, culprits: &BTreeSet<String>) {
        let off = self.why_off(FeatureName::Cache, self.config.cache.enabled);
        let (cache, enforcer) = (&mut self.cache, self.enforcer.as_mut());
        cache.sharing.steps.expects_peak = self.report.expects_peak;
        let now = cache.start.elapsed();
        let known = cache.mount.take().filter(|(_, until)| now < *until);
        let found = known.map_or_else(|| Mount::find().map(|mount| (mount, now + AUDIT)), Ok);
        let (mount, until) = match found {
            Ok(found) => found,
            Err(unsupported) => {
                cache.stand_down(None, enforcer);
                cache.health = off.unwrap_or(unsupported);
                return;
            }
        };
        if let Some(off) = off {
            cache.stand_down(Some(&mount), enforcer);
            cache.health = off;
        } else {
            let lock = mount.try_lock();
            if lock.is_some() {
                cache.unlocked = now;
            }
            // The first pass does not wait, since there is no earlier health to go on reporting.
            if lock.is_some()
                || cache.sharing.plan.is_none()
                || now >= cache.unlocked + LOCK_TIMEOUT
            {
                let (hierarchies, inventory) = (&self.hierarchies, &self.inventory);
                let inputs =
                    Inputs { now, config: &self.config.cache, hierarchies, inventory, culprits };
                let outcome = cache.sharing.pass(&mount, enforcer, &inputs);
                cache.health = outcome.unwrap_or_else(|error| Health::failed(&error));
            }
        }
        cache.mount = Some((mount, until));
    }
}

#[cfg(test)]
mod tests;
