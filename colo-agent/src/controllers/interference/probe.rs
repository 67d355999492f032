//! The life of the run-queue probe, and of the kicking that rests on it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::LazyLock,
    thread::{self, JoinHandle},
    time::Duration,
};

use anyhow::Result;
use colo_common::kernel::delay::{Activity, LockWait, WorkloadId};
use colo_core::{
    model::{FeatureName, Health},
    policy::harm::{self, Waits},
};

use crate::{
    actuator::{Originals, TransientPlan},
    controllers::{TICK, Tick},
    input::Input,
    kernel::{
        cores::cpu_list,
        delay::{Delays, Escaped, Probe},
    },
};

const RETRY: Duration = Duration::from_secs(300);

/// What the CPUs did in the last tick.
pub(super) struct Occupancy {
    /// By CPU: the share of it that online workloads used.
    pub online: Vec<f64>,
    /// By CPU: the share of it that anything but batch used.
    pub all_but_batch: Vec<f64>,
    pub has_batch: bool,
}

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
    /// Whether batch has ever run ahead of online work.
    needs_kicks: bool,
    kick_trouble: Option<Health>,
    map_trouble: Option<Health>,
    /// The last reading of each CPU's time by activity, and when it was taken.
    cpu_times: Option<(Duration, Vec<[u64; 4]>)>,
    /// By CPU: the share of it that anything but batch used, when that was last known.
    busy: Vec<f64>,
}

impl Watch {
    /// Returns how long each online workload has waited behind batch since the last tick, and what
    /// the CPUs have done.
    pub(super) fn tick(
        &mut self,
        tick: &Tick,
        measures_delay: bool,
        plan: &mut TransientPlan,
    ) -> (BTreeMap<String, Waits>, Option<Occupancy>) {
        *self = match std::mem::take(self) {
            Self::Off => match thread::Builder::new()
                .name("load".into())
                .spawn(move || Probe::load(measures_delay))
            {
                Ok(thread) => Self::Loading(thread),
                Err(error) => Self::Failed(Health::failed(&error.into()), tick.now),
            },
            Self::Loading(thread) if thread.is_finished() => {
                let crashed = |_| Err(Health::failed(&anyhow::anyhow!("its loader crashed")));
                match thread.join().unwrap_or_else(crashed) {
                    Ok(probe) => Self::On(Box::new(Watching::new(probe, tick.input))),
                    Err(health) => Self::Failed(health, tick.now),
                }
            }
            Self::Failed(_, at) if tick.now > at + RETRY => Self::Off,
            other => other,
        };
        let Self::On(watching) = self else { return <_>::default() };
        let (waits, occupancy) = (watching.tick(tick, plan), watching.occupancy(tick.now));
        occupancy.iter().for_each(|it| watching.busy.clone_from(&it.all_but_batch));
        (waits, occupancy)
    }

    /// By CPU: the share of it that anything but batch uses. With no probe, each may be full.
    pub(super) fn busy(&self) -> Vec<f64> {
        static CPUS: LazyLock<usize> = LazyLock::new(|| cpu_list("possible").len());
        match self {
            Self::On(watching) => watching.busy.clone(),
            Self::Failed(..) => vec![1.0; *CPUS],
            Self::Off | Self::Loading(_) => Vec::new(),
        }
    }

    /// The waits since the last tick, which the next then lacks.
    pub(super) fn take_waits(&mut self) -> BTreeMap<String, Waits> {
        let Self::On(watching) = self else { return BTreeMap::new() };
        watching.take_waits().0
    }

    pub(super) fn take_lock_waits(&mut self) -> Vec<(u32, LockWait)> {
        let Self::On(watching) = self else { return Vec::new() };
        watching.probe.take_lock_waits()
    }

    pub(super) fn escaped(&self) -> Option<Escaped> {
        let Self::On(watching) = self else { return None };
        Some(watching.probe.escaped.clone())
    }

    pub(super) fn is_loading(&self) -> bool {
        matches!(self, Self::Loading(thread) if !thread.is_finished())
    }

    /// Whether run-queue delay is measured, or is about to be.
    pub(super) fn has_probe(&self) -> bool {
        matches!(self, Self::On(_) | Self::Loading(_))
    }

    pub(super) fn health(&self) -> Health {
        match self {
            Self::Off | Self::Loading(_) => {
                Health::degraded("its probe is loading", "wait a few seconds")
            }
            Self::Failed(health, _) => Health {
                state: colo_core::model::State::Degraded,
                reason: health
                    .reason
                    .as_ref()
                    .map(|it| format!("only PSI and CPI raise incidents, since {it}")),
                fix: health.fix.clone(),
            },
            Self::On(it) => {
                let blind_spot = it.probe.blind_spot.as_ref().map(|cause| {
                    Health::degraded(
                        format!("file locks and forks are not followed, since {cause}"),
                        "run it in the host's pid namespace, on a kernel with CONFIG_FILE_LOCKING",
                    )
                });
                let trouble = it.map_trouble.clone().or(it.kick_trouble.clone());
                trouble.or(blind_spot).unwrap_or(Health::ENFORCED)
            }
        }
    }

    /// Whether batch is made to give way at once where it runs ahead of online work.
    pub(super) fn kicks(&self) -> bool {
        matches!(self, Self::On(watching) if watching.kick_trouble.is_none())
    }

    pub(super) fn delays(&self) -> Option<Delays> {
        let Self::On(watching) = self else { return None };
        Some(watching.probe.delays.clone())
    }
}

impl Watching {
    fn new(probe: Probe, input: &Input) -> Self {
        let paths = BTreeMap::new();
        let mut new = Self {
            probe,
            paths,
            needs_kicks: false,
            kick_trouble: None,
            map_trouble: None,
            cpu_times: None,
            busy: Vec::new(),
        };
        new.follow(input);
        new
    }

    fn follow(&mut self, input: &Input) {
        self.paths = input.members.iter().map(|it| (it.cgroup.id, it.path.clone())).collect();
        let batch = input.members.batch().map(|(member, _)| WorkloadId::batch(member.cgroup.id));
        let online = input.members.online().map(|member| match input.protects(member) {
            true => WorkloadId::protected(member.cgroup.id),
            false => WorkloadId::bystander(member.cgroup.id),
        });
        let told = self.probe.set_floor(input.config.interference.floor.of(1000));
        let told = told.and(self.probe.set_workloads(batch.chain(online)));
        self.map_trouble = told.err().map(|error| Health::failed(&error));
    }

    fn tick(&mut self, tick: &Tick, plan: &mut TransientPlan) -> BTreeMap<String, Waits> {
        if tick.news.is_new_input || self.map_trouble.is_some() {
            self.follow(tick.input);
        }
        let (victims, cpus) = self.take_waits();
        self.needs_kicks |= !cpus.is_empty();
        // The rings come with a program on every wake-up, which a dry run has no use for.
        if self.needs_kicks && !tick.input.is_off(FeatureName::Cpu) && !tick.actuator.is_dry_run() {
            match self.probe.kick_rings() {
                Ok(rings) => plan.kicks = Some((rings, cpus)),
                Err(error) => {
                    (self.needs_kicks, self.kick_trouble) =
                        (false, Some(crate::actuator::without_kicks(&error)))
                }
            }
        }
        victims
    }

    /// By victim: the waits since the last call. With them come the CPUs on which batch ran ahead.
    fn take_waits(&mut self) -> (BTreeMap<String, Waits>, BTreeSet<u32>) {
        let (mut victims, mut cpus) = (BTreeMap::<_, Waits>::new(), BTreeSet::new());
        for (blame, waited) in self.probe.take_blame() {
            if let Some(victim) = self.paths.get(&blame.victim)
                && let Some(culprit) = self.paths.get(&blame.culprit)
            {
                let (waits, is_direct) =
                    (victims.entry(victim.clone()).or_default(), blame.is_elsewhere == 0);
                waits.entry(culprit.clone()).or_default().add(blame.cpu, waited, is_direct);
                cpus.extend(is_direct.then_some(blame.cpu));
            }
        }
        for (victim, spilled) in self.probe.take_spilled() {
            let Some(victim) = self.paths.get(&victim) else { continue };
            // With no blame of its own in the map, it is taken to have another victim's culprits.
            let sample =
                victims.get(victim).or(victims.values().next()).cloned().unwrap_or_default();
            harm::share_out(victims.entry(victim.clone()).or_default(), spilled, &sample);
        }
        (victims, cpus)
    }

    /// `None` for a turn that came early, whose span would be too short to tell a burst.
    fn occupancy(&mut self, now: Duration) -> Option<Occupancy> {
        if self.cpu_times.as_ref().is_some_and(|(at, _)| now < *at + TICK * 3 / 4) {
            return None;
        }
        let (then, earlier) = self.cpu_times.replace((now, self.probe.cpu_times()?))?;
        let later = &self.cpu_times.as_ref()?.1;
        let shares = |activity: Activity| {
            later.iter().zip(&earlier).map(move |(later, earlier)| {
                let ns = later[activity as usize].saturating_sub(earlier[activity as usize]);
                Duration::from_nanos(ns).div_duration_f64(now - then).min(1.0)
            })
        };
        Some(Occupancy {
            online: shares(Activity::Protected).collect(),
            all_but_batch: shares(Activity::Protected)
                .zip(shares(Activity::Other))
                .map(|(a, b)| a + b)
                .collect(),
            has_batch: shares(Activity::Batch).any(|share| share > 0.0),
        })
    }
}

#[cfg(test)]
mod tests {
    use colo_core::model::State;

    use super::*;

    #[test]
    fn a_probe_that_is_not_loaded_yet_is_not_enforced() {
        let loading = Watch::Loading(thread::spawn(|| Err(Health::ENFORCED)));
        for watch in [Watch::Off, loading] {
            assert_eq!(watch.health().state, State::Degraded);
            assert!(!watch.kicks());
        }
    }
}
