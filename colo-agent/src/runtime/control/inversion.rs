//! Keeps online work from waiting long for batch: boosts starved jobs, and the holders of locks.

use std::time::Duration;

use anyhow::Result;
use colo_core::{
    model::{FeatureName, Health},
    policy::{inversion::HOLDER_MILLICORES, measures::ControlPlan},
};

use super::{Tick, delay::Delays, floors::Floors, locks::Locks};
use crate::actuator::{Grant, RtBoost, Transient};

/// The tick while the holder of a lock is being looked for.
const SEARCHING: Duration = Duration::from_millis(20);
const RETRY: Duration = Duration::from_secs(60);
/// A gap of this length between two ticks shows that the agent itself is starved.
const STARVED_GAP: Duration = Duration::from_millis(300);
const OWN_BOOST_LASTS: Duration = Duration::from_secs(30);
const OWN_MILLICORES: u64 = 200;

#[derive(Default)]
pub(super) struct Inversions {
    floors: Floors,
    locks: Locks,
    grants: Vec<Grant>,
    boost: Option<RtBoost>,
    trouble: Option<(Duration, Health)>,
    last_tick: Option<Duration>,
    starved_until: Duration,
    /// The paths of the workloads that have a grant.
    pub boosted: Vec<String>,
}

impl Inversions {
    /// Runs once every policy has stated its measures.
    pub(super) fn tick(&mut self, tick: &mut Tick, delays: &mut Delays, plan: &mut ControlPlan) {
        let input = tick.input;
        if input.off.contains_key(&FeatureName::Interference) {
            return *self = Self::default();
        }
        let (cpus, watch) = (delays.cpus(), &mut delays.watch);
        let holders = self.locks.tick(tick, watch.take_lock_waits());
        if self.locks.is_searching() {
            tick.next = tick.next.min(tick.now + SEARCHING);
        }
        holders.iter().for_each(|path| plan.release(path));
        (self.grants, self.boosted) = <_>::default();
        if input.off.contains_key(&FeatureName::Cpu) {
            return;
        }
        let own = self.own_grant(tick);
        self.grants.extend(own);
        // Half of the CPUs are left to online work, however many threads the holders have.
        let threads = (cpus / 2).max(1);
        let each = (threads / holders.len().max(1)).max(1);
        let floors = self.floors.tick(tick, &watch.busy(), cpus).into_iter();
        let floors = floors.filter(|(path, _)| !holders.contains(path)).map(|it| (it, 1));
        let holders =
            holders.iter().take(threads).map(|it| ((it.clone(), HOLDER_MILLICORES), each));
        for ((path, millicores), threads) in holders.chain(floors) {
            if let Some(job) = input.members.get(&path).filter(|it| it.level.is_some()) {
                self.grants.push(Grant { cgroup: job.cgroup.clone(), millicores, threads });
                self.boosted.push(path);
            }
        }
    }

    /// An agent whose pod requests no CPU has the least weight, and is needed most on a full node.
    fn own_grant(&mut self, tick: &Tick) -> Option<Grant> {
        if self.last_tick.replace(tick.now).is_some_and(|last| tick.now >= last + STARVED_GAP) {
            self.starved_until = tick.now + OWN_BOOST_LASTS;
        }
        let own = tick.input.members.get(tick.input.own.as_ref()?)?;
        (own.pod.as_ref()?.cpu_request == 0 && tick.now < self.starved_until).then(|| Grant {
            cgroup: own.cgroup.clone(),
            millicores: OWN_MILLICORES,
            threads: 1,
        })
    }

    pub(super) fn apply(&mut self, now: Duration, transient: &mut Transient) {
        self.trouble.take_if(|(at, _)| now > *at + RETRY);
        if let Err(error) = self.grant(transient) {
            let health = Health::degraded(
                format!("starved batch can keep a lock from online work, since {error:#}"),
                "allow real-time threads in the agent's and batch's cgroups",
            );
            self.trouble = Some((now, health));
        }
    }

    fn grant(&mut self, transient: &mut Transient) -> Result<()> {
        if let Some(outcome) = self.boost.as_mut().and_then(RtBoost::poll) {
            self.boost = None;
            outcome?;
        }
        if !self.grants.is_empty() && self.trouble.is_none() {
            transient.post_guard()?;
            self.boost = Some(self.boost.take().map_or_else(RtBoost::start, Ok)?);
        }
        self.boost.iter().for_each(|boost| boost.grant(self.grants.clone()));
        Ok(())
    }

    pub(super) fn health(&self) -> Option<Health> {
        self.trouble.as_ref().map(|(_, health)| health.clone())
    }
}
