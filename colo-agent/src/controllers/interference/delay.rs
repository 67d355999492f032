//! One tick of the answer to run-queue delay: who waited behind whom, and what that costs them.

use std::collections::BTreeMap;

use colo_core::{
    model::{BATCH_SLICE, Health},
    policy::{
        harm::{Lately, Waits, Window},
        measures::ControlPlan,
        suppression::{CpuSuppression, Node},
    },
};

use super::{
    affinity::{Affinity, can_confine},
    host::Host,
    probe::Watch,
};
use crate::{actuator::TransientPlan, controllers::Tick, kernel::cgroup::ReadCgroup};

#[derive(Default)]
pub(super) struct Delays {
    pub watch: Watch,
    pub lately: Lately,
    /// Whether Colo's scheduler runs. Online work then never waits behind batch, so nothing is
    /// confined or throttled for that.
    pub has_scheduler: bool,
    /// By path, for those that have lately waited behind batch.
    victims: BTreeMap<String, Window>,
    suppressions: CpuSuppression,
    /// Whether this tick has taken a step of suppression.
    has_stepped: bool,
    /// By victim: the waits from while the last step was being written.
    waits_before_step: BTreeMap<String, Waits>,
    affinity: Affinity,
    host: Host,
    health: Option<Health>,
}

impl Delays {
    /// The `boosted` workloads ran ahead of online work by Colo's own doing, and are not blamed.
    pub(super) fn tick(&mut self, tick: &Tick, boosted: &[String], plan: &mut TransientPlan) {
        let input = tick.input;
        // Linux 6.18 takes seconds to verify the whole probe, most of which would then go unused.
        if input.awaits_scheduler {
            return;
        }
        let has_scheduler =
            input.scheduler.as_ref().is_some_and(|scheduler| scheduler.is_running());
        // A loader cannot be stopped, and would go on unseen beside the next one.
        if has_scheduler != self.has_scheduler && !self.watch.is_loading() {
            *self = Self { has_scheduler, ..Self::default() };
        }
        let (mut waits, occupancy) = self.watch.tick(tick, !self.has_scheduler, plan);
        if has_scheduler {
            return self.affinity.refresh_if_due(tick);
        }
        for waits in [&std::mem::take(&mut self.waits_before_step), &waits] {
            if !waits.is_empty() {
                tick.news.latency.lock().history.add_waits(waits);
            }
        }
        self.lately.add(waits.clone());
        waits.values_mut().for_each(|waits| waits.retain(|path, _| !boosted.contains(path)));
        self.observe(tick, waits);
        self.affinity.observe(tick, occupancy.as_ref().map(|it| &it.online[..]));
        self.host.tick(tick, occupancy.as_ref(), &self.affinity, plan);
        self.health = self.affinity.confine(tick, plan);

        let harms = self.victims.iter().filter_map(|(path, window)| {
            let options = input.members.get(path)?.options;
            window.harm(path, options.tolerance(input.config.interference.tolerance))
        });
        let harms: Vec<_> = harms.collect();
        let node = Node {
            members: &input.members,
            cores: &self.affinity.cores,
            allowed: &|path| self.affinity.allowed(tick, path),
            can_confine: &|path| can_confine(tick, path),
            floor: input.config.interference.floor.of(1000),
        };
        self.has_stepped =
            self.suppressions.answer_all(&harms, &mut self.victims, &node, tick.now, plan);
        self.suppressions.hold(&node, tick.now, plan);
        plan.agent_avoids =
            [&self.affinity.kept_free(), &self.suppressions.cleared()].into_iter().collect();
    }

    /// Runs once every policy has asked for its throttles. Returns those that got more quota than
    /// was asked for.
    pub(super) fn confine_throttled(&mut self, tick: &Tick, plan: &mut ControlPlan) -> Vec<String> {
        if plan.quotas.is_empty() {
            return Vec::new();
        }
        self.affinity.refresh_if_due(tick);
        let allowed = |path: &str| self.affinity.allowed(tick, path);
        plan.confine_throttled(&tick.input.members, allowed, |path| can_confine(tick, path))
    }

    /// Runs once the plan is in force. Writing a cpuset can take a whole tick, and what online waits
    /// meanwhile is no evidence that the step has failed.
    pub(super) fn set_aside_waits_before_step(&mut self) {
        if std::mem::take(&mut self.has_stepped) {
            self.waits_before_step = self.watch.take_waits();
        }
    }

    fn observe(&mut self, tick: &Tick, mut waits: BTreeMap<String, Waits>) {
        let used = |path: &str| {
            let member = tick.input.members.get(path).filter(|member| member.level.is_none())?;
            Some(tick.node.cpu_usage(&member.cgroup)? * 1000)
        };
        // The probe takes a job for the batch slice itself until it has been told of that job.
        let slice = tick.input.members.get(BATCH_SLICE);
        if !waits.is_empty() && slice.is_some_and(|slice| !slice.cgroup.has_processes()) {
            waits.values_mut().for_each(|waits| _ = waits.remove(BATCH_SLICE));
        }
        self.victims.retain(|path, window| {
            let Some(used) = used(path) else { return false };
            window.add(used, waits.remove(path).unwrap_or_default());
            !window.is_calm()
        });
        for (path, waits) in waits {
            self.victims.extend(used(&path).map(|used| (path, Window::new(used, waits))));
        }
    }

    /// How many are online, and not isolated.
    pub(super) fn cpus(&self) -> usize {
        self.affinity.cores.iter().map(|core| core.cpus.len()).sum()
    }

    pub(super) fn health(&self) -> Health {
        let of_probe = self.watch.health();
        let parts = [self.health.clone(), self.host.health(), Some(of_probe)];
        parts.into_iter().flatten().reduce(Health::or_worse).unwrap_or(Health::ENFORCED)
    }
}
