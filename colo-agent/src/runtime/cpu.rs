//! One pass over CPU priority, and what it leaves to report.

use colo_core::{
    model::{BATCH_SLICE, Cgroup, Event, FeatureName, Health, Rank, State, cgroup},
    policy::cpu::{self, Plan},
};

use super::engine::Engine;
use crate::kernel::{self, cgroup::ReadCgroup, cpu::Snapshot, systemd::Manager};

pub(super) struct Cpu {
    pub health: Health,
    /// Its health is that of each workload after enforcement.
    plan: Plan,
    /// Its version, once it has answered.
    systemd: Option<u32>,
}

impl Default for Cpu {
    fn default() -> Self {
        Self { health: Health::ENFORCED, plan: Plan::default(), systemd: None }
    }
}

impl Cpu {
    pub(super) fn health_of(&self, workload: &str) -> Health {
        self.plan.health.get(workload).unwrap_or(&self.health).clone()
    }

    /// What `colo off` could not lift. While the feature is off, the plan holds nothing else.
    pub(super) fn not_lifted(&self) -> impl Iterator<Item = String> {
        let failures = self.plan.health.iter().filter(|_| self.health.state == State::Off);
        failures.map(|(path, health)| {
            format!("{path} still has batch's CPU rank: {}", health.reason.as_deref().unwrap_or(""))
        })
    }

    pub(super) fn intentions(&self) -> impl Iterator<Item = Event> {
        let cgroups =
            self.plan.ranks.iter().map(|(path, ranking)| (path, ranking.rank, &ranking.reason));
        let units =
            self.plan.units.iter().map(|(path, ranking)| (path, ranking.rank, &ranking.reason));
        let threads = self
            .plan
            .threads
            .keys()
            .map(|path| Event::action("would give its threads SCHED_IDLE").about(path));
        let ranks = cgroups.chain(units).map(|(path, rank, reason)| {
            Event::action(format!("would make its CPU rank {rank}")).about(path).because(reason)
        });
        ranks.chain(threads)
    }
}

impl Engine {
    /// The batch slice's own unit file ranks it, even while the agent ranks nothing.
    pub(super) fn slice_warning(&self) -> Option<String> {
        let fix = if self.options.dry_run {
            format!("`systemctl set-property --runtime {BATCH_SLICE} CPUWeight=100`")
        } else if !self.config.cpu.enabled && !self.overrides.is_off(FeatureName::Cpu) {
            "`colo off cpu`".into()
        } else {
            return None;
        };
        let slice = Cgroup::at(self.hierarchies.cpu()?.join(BATCH_SLICE))?;
        // On cgroup v1, systemd makes 2 shares of `idle`.
        let is_idle = matches!(slice.rank()?, Rank::Idle | Rank::Weight(..=2));
        (is_idle && slice.is_populated()).then(|| {
            format!(
                "this agent ranks nothing, but the work in {BATCH_SLICE} still yields the CPU, \
                 since the slice itself is idle; to lift that, run {fix}"
            )
        })
    }

    pub(super) fn reconcile_cpu(&mut self) {
        let off = self.why_off(FeatureName::Cpu, self.config.cpu.enabled);
        let lifted = self.overrides.is_off(FeatureName::Cpu);
        let mut systemd = self.cpu.systemd;
        let mut read = || {
            systemd = systemd.or_else(|| Manager::connect()?.version());
            kernel::cpu::read(&self.hierarchies, &self.inventory, systemd)
        };
        let (mut plan, mut health) = match off {
            Some(off) if lifted => (cpu::lifted(&read()), off),
            Some(off) => (Plan::default(), off),
            None => {
                let snapshot = read();
                let support = cpu::support(snapshot.controller);
                (
                    cpu::plan(&self.inventory, &Snapshot { kicks: self.report.kicks, ..snapshot }),
                    support,
                )
            }
        };
        if let Some(enforcer) = &mut self.enforcer {
            let ranked = self.members.batch().filter(|_| health.state == State::Enforced);
            for (job, _) in ranked.filter(|(it, _)| !it.holds_others) {
                let mut around = cgroup::ancestors(&job.path).chain([job.path.as_str()]);
                if !around.any(|path| plan.threads.contains_key(path))
                    && enforcer.has_real_time(&job.path, &job.cgroup)
                {
                    plan.threads.insert(job.path.clone(), job.cgroup.clone());
                }
            }
            let failures = enforcer.apply_cpu(&plan);
            // A workload yields no better than the batch workload that it is in.
            for (path, health) in &mut plan.health {
                if let Some(outer) = cgroup::ancestors(path).find_map(|above| failures.get(above)) {
                    *health = health.clone().or_worse(outer.clone());
                }
            }
            plan.health.extend(failures);
        }
        if health.state == State::Enforced {
            if let Some(foreign) = kernel::host::foreign_scheduler() {
                let parts = plan.health.values_mut().chain([&mut health]);
                parts.for_each(|part| *part = foreign.clone().or_worse(part.clone()));
            }
            let parts = plan.health.iter().map(|(path, health)| (path.as_str(), health));
            health = Health::of_parts(parts).unwrap_or(health);
        }
        self.cpu = Cpu { health, plan, systemd };
    }
}
