//! A service under drifting load, whose requests batch slows by a known amount.

use std::{collections::BTreeSet, f64::consts::TAU, time::Duration};

use colo_core::{
    config::WorkloadOptions,
    model::{
        Event, Member, Members,
        latency::{Requests, Standing},
    },
    policy::{
        latency::{
            objective::{Node, Objectives},
            verify::{self, Verification},
            windows::{Floors, Reading, Use},
        },
        measures::ControlPlan,
        whole,
    },
};
use fastrand::Rng;
use serde::Serialize;

const STEP: Duration = Duration::from_millis(20);
const SERVICE: &str = "web";
/// The first can do harm, and the second never does.
const JOBS: [&str; 2] = ["culprit", "innocent"];
/// What each job would use, in millicores, and the culprit in bytes a second.
const APPETITE: (u64, u64) = (4000, 100_000_000);
const FLOORS: Floors = Floors { cpu: 100, disk: Some(1_000_000) };

#[derive(Clone, Copy, Debug, Default)]
pub struct Model {
    pub seed: u64,
    /// The slowdown when the culprit has all the CPU that it wants, and all the disk. Each falls in
    /// proportion to its use.
    pub by_cpu: f64,
    pub by_disk: f64,
    /// Whether the service's own latency jumps up and down every minute or so, by up to threefold.
    pub slows_itself: bool,
    /// The culprit's harm ends after this long.
    pub harm_ends: Option<Duration>,
}

struct World {
    model: Model,
    random: Rng,
    now: Duration,
    /// Of the slow drift.
    phase: f64,
    own_factor: f64,
    reading: Reading,
}

impl World {
    fn new(model: Model) -> Self {
        let mut random = Rng::with_seed(model.seed);
        let (phase, reading) = (random.f64(), Reading::default());
        Self { model, random, now: Duration::ZERO, phase, own_factor: 1.0, reading }
    }

    /// Returns the true slowdown, and the share of its appetite that each job got.
    fn step(&mut self, plan: &ControlPlan) -> (f64, [f64; 2]) {
        let share = |job: &str, limit: Option<&(u64, String)>, appetite: u64| match limit {
            _ if plan.pauses.contains_key(job) => 0.0,
            Some((most, _)) => (*most as f64 / appetite as f64).min(1.0),
            None => 1.0,
        };
        let cpu = JOBS.map(|job| share(job, plan.quotas.get(job), APPETITE.0));
        let disk = share(JOBS[0], plan.disk_limits.get(JOBS[0]), APPETITE.1);
        let is_harmful = self.model.harm_ends.is_none_or(|end| self.now < end);
        let slowdown =
            f64::from(is_harmful) * (self.model.by_cpu * cpu[0] + self.model.by_disk * disk);

        self.now += STEP;
        if self.model.slows_itself && self.random.f64() < STEP.as_secs_f64() / 60.0 {
            self.own_factor = 1.0 + 2.0 * self.random.f64();
        }
        // Load swings by half over 40 s, and latency follows it. Close requests share a hiccup.
        let load = 1.0 + 0.5 * ((self.now.as_secs_f64() / 40.0 + self.phase) * TAU).sin();
        let usual = 1e6 * load.sqrt() * self.own_factor * (0.95 + 0.1 * self.random.f64());
        let requests: &mut Requests = self.reading.requests.entry(SERVICE.into()).or_default();
        for _ in 0..whole(4000.0 * load * STEP.as_secs_f64()) {
            let queued = -0.3 * (1.0 - self.random.f64()).ln();
            requests.record(whole(usual * (1.0 + queued) * (1.0 + slowdown)));
        }
        for (job, (cpu, disk)) in JOBS.into_iter().zip(cpu.into_iter().zip([disk, 0.0])) {
            *self.reading.batch.entry(job.into()).or_default() += Use {
                cpu: STEP.mul_f64(cpu * APPETITE.0 as f64 / 1e3),
                disk_bytes: whole(disk * APPETITE.1 as f64 * STEP.as_secs_f64()),
            };
        }
        self.reading.span += STEP;
        (slowdown, [cpu[0].min(disk), cpu[1]])
    }
}

fn members(options: WorkloadOptions) -> Members {
    let jobs = JOBS.into_iter().map(|job| Member::sample(job, 3));
    jobs.chain([Member { options, ..Member::sample(SERVICE, 0) }]).collect()
}

/// What `colo verify` says of the service.
pub fn verify(model: Model, length: Duration) -> Option<verify::Service> {
    let (mut world, members) = (World::new(model), members(WorkloadOptions::default()));
    let mut verification = Verification::new(length, Vec::new(), model.seed);
    while let Some(due) = verification.due() {
        if world.now >= due {
            verification.observe(world.now, &std::mem::take(&mut world.reading));
        }
        let mut plan = ControlPlan::default();
        verification.state(&members, &BTreeSet::new(), FLOORS, &mut plan);
        world.step(&plan);
    }
    verification.report(&members).services.pop()
}

/// What came of an objective, over the counted part of a run.
#[derive(Debug, Default, Serialize)]
pub struct Outcome {
    /// The mean of the true slowdown.
    pub slowdown: f64,
    /// The share of its appetite that the culprit got, and the innocent job.
    pub shares: [f64; 2],
    pub standing: Standing,
    pub events: Vec<Event>,
    /// Whether anything was ever below its floor, or an eviction was asked for.
    pub is_overstepped: bool,
}

pub fn keep(model: Model, options: WorkloadOptions, counted: std::ops::Range<Duration>) -> Outcome {
    let (mut world, members, lock_holders) = (World::new(model), members(options), BTreeSet::new());
    let node = Node {
        members: &members,
        floors: FLOORS,
        may_hold: true,
        is_busy: false,
        lock_holders: &lock_holders,
    };
    let (mut objectives, mut outcome) = (Objectives::with_seed(model.seed), Outcome::default());
    objectives.follow(&members);
    let weight = STEP.div_duration_f64(counted.end - counted.start);
    while world.now < counted.end {
        if objectives.due().map_or(world.reading.span.as_secs() >= 1, |due| world.now >= due) {
            objectives.observe(world.now, &std::mem::take(&mut world.reading), node);
        }
        let mut plan = ControlPlan::default();
        objectives.state(node, &mut plan);
        outcome.is_overstepped |= !plan.needs.is_empty()
            || plan.quotas.values().any(|(most, _)| *most < FLOORS.cpu)
            || plan.disk_limits.values().any(|(most, _)| Some(*most) < FLOORS.disk);
        let weight = weight * f64::from(counted.contains(&world.now));
        let (slowdown, shares) = world.step(&plan);
        outcome.slowdown += slowdown * weight;
        outcome.shares.iter_mut().zip(shares).for_each(|(sum, share)| *sum += share * weight);
    }
    outcome.events = objectives.take_events();
    outcome.standing =
        objectives.standings().map(|(.., standing)| standing).last().unwrap_or_default();
    outcome
}

/// A rule's options, with either objective as the config would give it.
pub fn objective(slowdown: &str, latency: &str) -> WorkloadOptions {
    WorkloadOptions {
        slowdown: slowdown.parse().ok(),
        latency: latency.parse().ok(),
        ..<_>::default()
    }
}

#[cfg(test)]
mod tests;
