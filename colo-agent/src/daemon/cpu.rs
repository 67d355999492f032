//! One pass over CPU priority, and what it leaves to report.

use super::engine::Engine;
use crate::{
    policy::cpu::{self, Plan},
    report::{
        api::{Health, State},
        events::Event,
    },
    sense,
};

pub(super) struct Cpu {
    pub health: Health,
    /// Its health is that of each workload after enforcement.
    plan: Plan,
}

impl Default for Cpu {
    fn default() -> Self {
        Self { health: Health::ENFORCED, plan: Plan::default() }
    }
}

impl Cpu {
    pub(super) fn health_of(&self, workload: &str) -> Health {
        self.plan.health.get(workload).unwrap_or(&self.health).clone()
    }

    pub(super) fn intentions(&self) -> impl Iterator<Item = Event> {
        self.plan.ranks.iter().map(|(path, ranking)| {
            Event::action(format!("would make its CPU rank {}", ranking.rank))
                .about(path)
                .because(&ranking.reason)
        })
    }
}

impl Engine {
    pub(super) fn reconcile_cpu(&mut self) {
        let (mut plan, mut health) = match self.why_off("cpu", self.config.cpu.enabled) {
            Some(off) => (Plan::default(), off),
            None => {
                let snapshot = sense::cpu::read(&self.hierarchies, &self.inventory);
                (cpu::plan(&self.inventory, &snapshot), cpu::support(snapshot.controller))
            }
        };
        if let Some(enforcer) = &mut self.enforcer {
            let failures = enforcer.apply_cpu(&plan);
            plan.health.extend(failures);
        }
        if health.state == State::Enforced {
            let parts = plan.health.iter().map(|(path, health)| (path.as_str(), health));
            health = Health::of_parts(parts).unwrap_or(health);
        }
        self.cpu = Cpu { health, plan };
    }
}
