//! Keeps each service's objective, and gives batch the most that does.
//!
//! A service is watched for free, and compared with batch held back only when its p99 looks high,
//! and now and then. If batch is shown to make it miss, the [incident machinery](Bisection) narrows
//! the suspects down. Their disk, or else their CPU, is then limited ([`limits`]).
//!
//! An objective only ever adds limits, so it loosens no other. It never asks for an eviction.

mod limits;
mod service;
mod verdict;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use fastrand::Rng;

use self::service::{Service, Urgency};
use super::windows::{self, Floors, HOLD, Pair, Reading};
use crate::{
    model::{
        Event, Members, cgroup,
        latency::{Objective, Standing},
    },
    policy::{
        incident::{Bisection, Suspect},
        measures::ControlPlan,
        whole,
    },
};

/// Until it is shown to do harm, batch is held back for at most this share of the time, and for a
/// few seconds more that can be saved up.
const ALLOWANCE: f64 = 0.015;
const MAX_SAVED: Duration = Duration::from_secs(4);
/// Who is busy, and who has enough requests, is judged over this long.
const CENSUS: Duration = Duration::from_secs(2);

/// What the decisions rest on, besides the readings.
#[derive(Clone, Copy)]
pub struct Node<'a> {
    pub members: &'a Members,
    pub floors: Floors,
    /// Whether batch may be held back at all, and whether another experiment is doing that now.
    pub may_hold: bool,
    pub is_busy: bool,
    /// The batch workloads whose lock online work waits for.
    pub lock_holders: &'a BTreeSet<String>,
}

impl Node<'_> {
    fn holds_lock(&self, path: &str) -> bool {
        self.lock_holders.iter().any(|holder| cgroup::is_within(holder, path))
    }
}

/// What batch has lately used.
#[derive(Default)]
struct Census {
    suspects: Vec<Suspect>,
    /// In bytes a second, by path.
    disk: BTreeMap<String, u64>,
}

/// A pair of windows, and the services for which it is run.
struct Experiment {
    pair: Pair,
    services: Vec<String>,
    stopped: Vec<Suspect>,
    /// Whether a suspect ran on for the sake of a lock, so that the windows prove nothing.
    is_spoilt: bool,
}

pub struct Objectives {
    services: BTreeMap<String, Service>,
    experiment: Option<Experiment>,
    /// What has happened while batch ran, since the last census.
    recent: Reading,
    census: Census,
    saved: Duration,
    random: Rng,
    events: Vec<Event>,
}

impl Default for Objectives {
    fn default() -> Self {
        Self::with_seed(1)
    }
}

impl Objectives {
    pub fn with_seed(seed: u64) -> Self {
        Self {
            services: BTreeMap::new(),
            experiment: None,
            recent: Reading::default(),
            census: Census::default(),
            saved: MAX_SAVED,
            random: Rng::with_seed(seed),
            events: Vec::new(),
        }
    }

    /// Takes up the workloads' objectives. One that has changed starts afresh.
    pub fn follow(&mut self, members: &Members) {
        let mut earlier = std::mem::take(&mut self.services);
        for member in members.online() {
            let Some(objective) = member.options.objective() else { continue };
            let kept =
                earlier.remove(&member.path).filter(|service| service.objective == objective);
            let mut service = kept.unwrap_or_else(|| Service::new(&member.path, objective));
            service.retain_culprits(members);
            self.services.insert(member.path.clone(), service);
        }
        let is_stale = |experiment: &mut Experiment| {
            !experiment.services.iter().any(|path| self.services.contains_key(path))
        };
        self.experiment.take_if(is_stale);
    }

    pub fn is_empty(&self) -> bool {
        self.services.is_empty()
    }

    /// When it next needs a reading, if sooner than the routine one.
    pub fn due(&self) -> Option<Duration> {
        self.experiment.as_ref().map(|experiment| experiment.pair.due)
    }

    /// Drops the pair in progress, since another experiment spoils it.
    pub fn interrupt(&mut self) {
        (self.experiment, self.recent) = <_>::default();
    }

    /// Takes all that has happened since the last call.
    pub fn observe(&mut self, now: Duration, reading: &Reading, node: Node) {
        self.saved = MAX_SAVED.min(self.saved + reading.span.mul_f64(ALLOWANCE));
        if !node.may_hold {
            self.experiment = None;
            return self.services.values_mut().for_each(|it| it.stand_down(Standing::NotEnforced));
        }
        if !self.experiment.as_ref().is_some_and(|experiment| experiment.pair.is_held()) {
            self.recent += reading;
        }
        if self.recent.span >= CENSUS {
            self.take_census(now, node);
        }
        if let Some(experiment) = &mut self.experiment {
            let Some(windows) = experiment.pair.advance(now, reading, &mut self.random) else {
                return;
            };
            for path in experiment.services.iter().filter(|_| !experiment.is_spoilt) {
                if let Some(service) = self.services.get_mut(path) {
                    let pair = windows.requests_of(path);
                    self.events.extend(service.compare(now, pair, &self.census, node));
                }
            }
        }
        self.experiment = if node.is_busy { None } else { self.next_experiment(now, node) };
    }

    fn take_census(&mut self, now: Duration, node: Node) {
        let Reading { span, mut requests, batch } = std::mem::take(&mut self.recent);
        let rates = |of: fn(&windows::Use) -> f64| {
            let rate = |used| whole(of(used) / span.as_secs_f64());
            batch.iter().map(|(path, used)| (path.clone(), rate(used))).collect()
        };
        let disk: BTreeMap<_, _> = rates(|used| used.disk_bytes as f64);
        let mut millicores: BTreeMap<_, _> = rates(|used| used.cpu.as_secs_f64() * 1e3);
        // A job can fill a disk with next to no CPU time, and may be limited to the floor just now.
        for (path, used) in &mut millicores {
            let is_busy = node.floors.disk.is_some_and(|floor| disk[path] > floor / 10);
            *used = (*used).max(if is_busy { Suspect::BUSY } else { 0 });
        }
        self.census = Census { suspects: Suspect::among(node.members, &millicores), disk };
        for (path, service) in &mut self.services {
            let served = requests.remove(path).unwrap_or_default();
            self.events.extend(service.watch(now, span, &served, &self.census));
        }
    }

    /// The most urgent service has the next pair, and shares it with any that would stop the same.
    fn next_experiment(&mut self, now: Duration, node: Node) -> Option<Experiment> {
        let needed = |urgency: &Urgency| match urgency {
            Urgency::Routine => MAX_SAVED,
            Urgency::Suspicious => HOLD,
            Urgency::Proven => Duration::ZERO,
        };
        let wishes = self.services.iter().filter_map(|(path, service)| {
            let stopped =
                service.bisection().map_or(&self.census.suspects, |it: &Bisection| &it.stopped);
            let can_hold =
                !stopped.is_empty() && !stopped.iter().any(|it| node.holds_lock(&it.path));
            Some((service.urgency(now)?, path, stopped)).filter(|_| can_hold)
        });
        let (urgency, _, stopped) = wishes.clone().max_by_key(|(urgency, ..)| *urgency)?;
        if self.saved < needed(&urgency) {
            return None;
        }
        let services =
            wishes.filter(|(.., other)| *other == stopped).map(|(_, path, _)| path.clone());
        let (services, stopped) = (services.collect(), stopped.clone());
        self.saved = self.saved.saturating_sub(needed(&urgency).min(HOLD));
        Some(Experiment { pair: Pair::begin(now), services, stopped, is_spoilt: false })
    }

    /// States all that is wanted now.
    pub fn state(&mut self, node: Node, plan: &mut ControlPlan) {
        self.services.values().for_each(|service| service.state(node, plan));
        let held = self.experiment.as_mut().filter(|experiment| experiment.pair.is_held());
        let Some(Experiment { services, stopped, is_spoilt, .. }) = held else { return };
        let evidence = format!("an experiment for the objective of {}", services.join(", "));
        for Suspect { path, may_pause, .. } in &*stopped {
            if node.holds_lock(path) {
                *is_spoilt = true;
                continue;
            }
            windows::hold_back(plan, path, *may_pause, node.floors, &evidence);
            // A limit on its disk may be on a workload around it.
            let mut around =
                cgroup::ancestors(path).filter(|above| plan.disk_limits.contains_key(*above));
            if let Some((above, floor)) = around.next().zip(node.floors.disk) {
                plan.limit_disk(above, floor, &evidence);
            }
            services.iter().for_each(|victim| plan.blame(path, victim));
        }
    }

    /// By path.
    pub fn standings(&self) -> impl Iterator<Item = (&String, Objective, Standing)> {
        self.services.iter().map(|(path, service)| (path, service.objective, service.standing))
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }
}
