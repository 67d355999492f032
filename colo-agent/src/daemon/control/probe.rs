//! The life of the run-queue probe, and of the nudging that rests on it.

use std::{
    collections::{BTreeMap, BTreeSet},
    thread::{self, JoinHandle},
    time::Duration,
};

use anyhow::Result;
use colo_common::kernel::delay::Who;

use super::{Scene, Tick};
use crate::{
    enforce::Nudgers,
    policy::harm::Waits,
    report::{
        api::{FeatureName, Health},
        events::Event,
    },
    sense::delay::{Delays, Probe},
};

const RETRY: Duration = Duration::from_secs(300);

#[derive(Default)]
pub(super) enum Watch {
    #[default]
    Off,
    /// On a thread of its own, so that neither this loop nor the agent's start waits for it.
    Loading(JoinHandle<Result<Probe, Health>>),
    On(Box<Watching>),
    Failed(Health, Duration),
}

pub(super) struct Watching {
    probe: Probe,
    /// By cgroup id.
    paths: BTreeMap<u64, String>,
    /// Made when batch first runs ahead of online work.
    nudgers: Option<Nudgers>,
    nudge_trouble: Option<Health>,
    map_trouble: Option<Health>,
}

impl Watch {
    /// Returns how long each online workload has waited behind batch since the last tick.
    pub(super) fn tick(&mut self, tick: &Tick, wanted: bool) -> BTreeMap<String, Waits> {
        *self = match std::mem::take(self) {
            _ if !wanted => Self::Off,
            Self::Off => match thread::Builder::new().name("load".into()).spawn(Probe::load) {
                Ok(thread) => Self::Loading(thread),
                Err(error) => Self::Failed(Health::failed(&error.into()), tick.now),
            },
            Self::Loading(thread) if thread.is_finished() => {
                let crashed = |_| Err(Health::failed(&anyhow::anyhow!("its loader crashed")));
                match thread.join().unwrap_or_else(crashed) {
                    Ok(probe) => Self::On(Box::new(Watching::new(probe, tick.scene))),
                    Err(health) => Self::Failed(health, tick.now),
                }
            }
            Self::Failed(_, at) if tick.now > at + RETRY => Self::Off,
            other => other,
        };
        let Self::On(watching) = self else { return BTreeMap::new() };
        watching.tick(tick)
    }

    /// Whether run-queue delay is measured, or is about to be.
    pub(super) fn has_probe(&self) -> bool {
        matches!(self, Self::On(_) | Self::Loading(_))
    }

    pub(super) fn health(&self) -> Health {
        match self {
            Self::Off | Self::Loading(_) => Health::enforced("its probe is loading"),
            Self::Failed(health, _) => Health {
                state: crate::report::api::State::Degraded,
                reason: health
                    .reason
                    .as_ref()
                    .map(|it| format!("only PSI and CPI raise incidents, since {it}")),
                fix: health.fix.clone(),
            },
            Self::On(it) => {
                it.map_trouble.clone().or(it.nudge_trouble.clone()).unwrap_or(Health::ENFORCED)
            }
        }
    }

    /// Whether batch is made to give way at once where it runs ahead of online work.
    pub(super) fn nudges(&self) -> bool {
        match self {
            Self::On(watching) => watching.nudge_trouble.is_none(),
            other => matches!(other, Self::Loading(_)),
        }
    }

    pub(super) fn delays(&self) -> Option<Delays> {
        let Self::On(watching) = self else { return None };
        Some(watching.probe.delays.clone())
    }
}

impl Watching {
    fn new(probe: Probe, scene: &Scene) -> Self {
        let paths = BTreeMap::new();
        let mut new = Self { probe, paths, nudgers: None, nudge_trouble: None, map_trouble: None };
        new.follow(scene);
        new
    }

    fn follow(&mut self, scene: &Scene) {
        self.paths = scene.members.iter().map(|it| (it.cgroup.id, it.path.clone())).collect();
        let batch = scene.members.batch().map(|(member, _)| Who::batch(member.cgroup.id));
        let online = scene.members.online().map(|member| match &scene.own {
            Some(own) if *own == member.path => Who::bystander(member.cgroup.id),
            _ => Who::protected(member.cgroup.id),
        });
        let told = self.probe.set_workloads(batch.chain(online));
        self.map_trouble = told.err().map(|error| Health::failed(&error));
    }

    fn tick(&mut self, tick: &Tick) -> BTreeMap<String, Waits> {
        if tick.is_new_scene || self.map_trouble.is_some() {
            self.follow(tick.scene);
        }
        let (mut victims, mut cpus) = (BTreeMap::<_, Waits>::new(), BTreeSet::new());
        for (blame, waited) in self.probe.take_blame() {
            if let Some(victim) = self.paths.get(&blame.victim)
                && let Some(culprit) = self.paths.get(&blame.culprit)
                && let Ok(cpu) = u32::try_from(blame.cpu)
            {
                let waits = victims.entry(victim.clone()).or_default();
                waits.entry(culprit.clone()).or_default().insert(cpu, waited);
                cpus.insert(cpu);
            }
        }
        if tick.enforcer.is_none() || tick.scene.off.contains_key(&FeatureName::Cpu) {
            self.nudgers = None;
        } else if let Err(error) = self.nudge(&cpus, tick) {
            self.nudge_trouble = Some(Health::degraded(
                format!("online work can wait a whole tick behind batch, since {error:#}"),
                "let the agent run real-time threads on every CPU, and restart it",
            ));
        }
        victims
    }

    fn nudge(&mut self, cpus: &BTreeSet<u32>, tick: &Tick) -> Result<()> {
        if self.nudgers.is_none() && !cpus.is_empty() {
            self.nudgers = Some(Nudgers::new(self.probe.bells()?)?);
        }
        let Some(nudgers) = &mut self.nudgers else { return Ok(()) };
        for &cpu in cpus {
            if nudgers.cover(cpu)? {
                let event = Event::action(format!("began to nudge batch off CPU {cpu}"));
                tick.log.record(event.because("the scheduler ran it ahead of online work there"));
            }
        }
        nudgers.check()
    }
}
