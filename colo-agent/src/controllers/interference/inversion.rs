//! Keeps online work from waiting long for batch: boosts starved jobs, and the holders of locks.

use std::{collections::BTreeSet, time::Duration};

use colo_core::{model::FeatureName, policy::inversion::HOLDER_MILLICORES};

use super::{delay::Delays, floors::Floors, locks::Locks};
use crate::{
    actuator::{Grant, TransientPlan},
    controllers::Tick,
};

/// The tick while the holder of a lock is being looked for.
const SEARCHING: Duration = Duration::from_millis(20);
/// A gap of this length between two ticks shows that the agent itself is starved.
const STARVED_GAP: Duration = Duration::from_millis(300);
const OWN_BOOST_LASTS: Duration = Duration::from_secs(30);
const OWN_MILLICORES: u64 = 200;

#[derive(Default)]
pub(super) struct Inversions {
    floors: Floors,
    locks: Locks,
    last_tick: Option<Duration>,
    starved_until: Duration,
    /// The paths of the workloads that have a grant.
    pub boosted: Vec<String>,
}

impl Inversions {
    /// Runs once every policy has stated its measures.
    pub(super) fn tick(&mut self, tick: &mut Tick, delays: &mut Delays, plan: &mut TransientPlan) {
        let input = tick.input;
        let (cpus, has_scheduler, watch) = (delays.cpus(), delays.has_scheduler, &mut delays.watch);
        let holders = self.locks.tick(tick, watch.take_lock_waits(), &mut plan.actions);
        if self.locks.is_searching() {
            tick.next = tick.next.min(tick.now + SEARCHING);
        }
        holders.iter().for_each(|path| plan.release(path));
        self.boosted.clear();
        if input.is_off(FeatureName::Cpu) {
            return;
        }
        let own = self.own_grant(tick);
        plan.grants.extend(own);
        // Half of the CPUs are left to online work, however many threads the holders have.
        let threads = (cpus / 2).max(1);
        let each = (threads / holders.len().max(1)).max(1);
        // Colo's scheduler keeps the floor itself.
        let busy = if has_scheduler { Vec::new() } else { watch.busy() };
        let floors = self.floors.tick(tick, &busy, cpus, &mut plan.actions).into_iter();
        let floors = floors.filter(|(path, _)| !holders.contains(path)).map(|it| (it, 1));
        let holders =
            holders.iter().take(threads).map(|it| ((it.clone(), HOLDER_MILLICORES), each));
        for ((path, millicores), threads) in holders.chain(floors) {
            if let Some(job) = input.members.get_batch(&path) {
                plan.grants.push(Grant { cgroup: job.cgroup.clone(), millicores, threads });
                self.boosted.push(path);
            }
        }
    }

    pub(super) fn lock_holders(&self) -> BTreeSet<String> {
        self.locks.holders().map(|(path, ..)| path.clone()).collect()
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
}
