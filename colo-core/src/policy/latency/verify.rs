//! `colo verify`: holds all batch back in turn for a set time, and reports what it cost each service.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use fastrand::Rng;
use serde::{Deserialize, Serialize};

use super::{
    comparison::{self, Comparison, Interval},
    windows::{self, Arms, Floors, Pair, Reading, Use},
};
use crate::{
    model::{
        Members, cgroup,
        latency::{Objective, Requests, Unmeasured},
    },
    policy::{measures::ControlPlan, whole},
};

/// With none named, the first this many to have a request are compared.
pub const MAX_SERVICES: usize = 64;
/// Fewer pairs of windows say too little of their own scatter.
const MIN_PAIRS: usize = 8;
/// The interval at p99 is of use when it reaches no further than this either way.
const USEFUL_REACH: f64 = 0.05;
/// The shares of requests at which the curve of latency is given.
const CURVE: [f64; 13] =
    [0.1, 0.3, 0.5, 0.68, 0.8, 0.9, 0.95, 0.968, 0.98, 0.99, 0.995, 0.998, 0.999];
const EVIDENCE: &str = "colo verify compares the services without it";

pub struct Verification {
    length: Duration,
    /// Whether only the services that were named are compared.
    is_selective: bool,
    services: BTreeMap<String, Comparison>,
    pair: Option<Pair>,
    random: Rng,
    began: Option<Duration>,
    elapsed: Duration,
    /// How long each kind of window has lasted, and what all batch used in it.
    batch: Arms<(Duration, Use)>,
    /// The batch workloads that were only throttled, and those that were left to finish with a lock.
    throttled: BTreeSet<String>,
    lock_holders: BTreeSet<String>,
}

impl Verification {
    /// With no `services`, it compares all that have requests.
    pub fn new(length: Duration, services: Vec<String>, seed: u64) -> Self {
        Self {
            length,
            is_selective: !services.is_empty(),
            services: services.into_iter().map(|path| (path, Comparison::default())).collect(),
            pair: None,
            random: Rng::with_seed(seed),
            began: None,
            elapsed: Duration::ZERO,
            batch: Arms::default(),
            throttled: BTreeSet::new(),
            lock_holders: BTreeSet::new(),
        }
    }

    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }

    pub fn is_over(&self) -> bool {
        self.began.is_some() && self.pair.is_none()
    }

    /// When it next needs a reading.
    pub fn due(&self) -> Option<Duration> {
        self.began.map_or(Some(Duration::ZERO), |_| self.pair.as_ref().map(|pair| pair.due))
    }

    /// Takes all that has happened since the last call.
    pub fn observe(&mut self, now: Duration, reading: &Reading) {
        if self.began.is_none() {
            (self.began, self.pair) = (Some(now), Some(Pair::begin(now)));
            return;
        }
        let Some(pair) = &mut self.pair else { return };
        self.elapsed = now.saturating_sub(self.began.unwrap_or(now));
        let Some(windows) = pair.advance(now, reading, &mut self.random) else { return };
        self.pair = (self.elapsed < self.length).then(|| Pair::begin(now));

        for path in windows.running.requests.keys().filter(|_| !self.is_selective) {
            if self.services.len() < MAX_SERVICES {
                self.services.entry(path.clone()).or_default();
            }
        }
        self.services.iter_mut().for_each(|(path, all)| all.add(windows.requests_of(path)));
        let Arms { running, held } = &mut self.batch;
        for ((span, total), window) in [(running, &windows.running), (held, &windows.held)] {
            let is_inside = |path| cgroup::ancestors(path).any(|it| window.batch.contains_key(it));
            let outermost = window.batch.iter().filter(|(path, _)| !is_inside(path));
            outermost.for_each(|(_, used)| *total += *used);
            *span += window.span;
        }
    }

    /// Online work waits for the locks of the `lock_holders`.
    pub fn state(
        &mut self,
        members: &Members,
        lock_holders: &BTreeSet<String>,
        floors: Floors,
        plan: &mut ControlPlan,
    ) {
        if !self.pair.as_ref().is_some_and(Pair::is_held) {
            return;
        }
        let online = members.online().map(|member| member.path.as_str());
        let free = online.chain(lock_holders.iter().map(String::as_str));
        // What is done to a cgroup is done to all that is inside it.
        let around: BTreeSet<_> = free.flat_map(cgroup::ancestors).collect();
        let mut paused = BTreeSet::new();
        for (job, _) in members.batch().filter(|(job, _)| !around.contains(&*job.path)) {
            if lock_holders.contains(&job.path) {
                self.lock_holders.insert(job.path.clone());
            } else if job.may_pause || !job.holds_others {
                if !cgroup::ancestors(&job.path).any(|above| paused.contains(above)) {
                    windows::hold_back(plan, &job.path, job.may_pause, floors, EVIDENCE);
                }
                paused.extend(job.may_pause.then_some(&*job.path));
                self.throttled.extend((!job.may_pause).then(|| job.path.clone()));
            }
        }
    }

    pub fn report(&self, members: &Members) -> Report {
        let gain = |of: fn(&Use) -> f64| {
            let rates = self.batch.map(|(span, used)| of(used) / span.as_secs_f64().max(1e-3));
            (rates.running - rates.held).max(0.0)
        };
        let services = self.services.iter().map(|(path, comparison)| Service {
            objective: members.get(path).and_then(|member| member.options.objective()),
            ..Service::of(path, comparison, self.elapsed)
        });
        Report {
            seconds: self.elapsed.as_secs_f64(),
            services: services.collect(),
            batch: Batch {
                cores: gain(|used| used.cpu.as_secs_f64()),
                disk_bytes_per_second: gain(|used| used.disk_bytes as f64),
                throttled: self.throttled.iter().cloned().collect(),
                lock_holders: self.lock_holders.iter().cloned().collect(),
            },
        }
    }
}

/// What `colo verify --json` prints.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub seconds: f64,
    pub services: Vec<Service>,
    pub batch: Batch,
}

/// What batch got while it ran, beyond what it got while it was held back.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Batch {
    pub cores: f64,
    pub disk_bytes_per_second: f64,
    /// The workloads that were only throttled to the floor, since they may not be paused.
    pub throttled: Vec<String>,
    /// Those that at times ran on, since online work waited for their lock.
    pub lock_holders: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Service {
    pub cgroup: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub objective: Option<Objective>,
    pub requests: Arms<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub p50: Option<Percentile>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub p99: Option<Percentile>,
    /// How long a run would give the p99, or give it to within 5%. Left out if this one did, or if
    /// there were no requests.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seconds_needed: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub not_measured: Option<Unmeasured>,
    /// Shares of the requests, each with the nanoseconds within which they were answered.
    pub curve: Vec<(f64, Arms<u64>)>,
    /// The p99 of each stretch of the run, in nanoseconds.
    pub timeline: Vec<Arms<Option<u64>>>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Percentile {
    pub latency_ns: Arms<u64>,
    /// 0.05 is 5% slower with batch than without.
    pub slowdown: Interval,
}

impl Service {
    fn of(path: &str, comparison: &Comparison, elapsed: Duration) -> Self {
        let pooled = comparison.pooled();
        let (requests, not_measured) = (
            pooled.map(Requests::timed),
            Requests::sum([&pooled.running, &pooled.held]).why_unmeasured(),
        );
        let service = Self { cgroup: path.into(), requests, not_measured, ..Self::default() };
        if not_measured.is_some() || requests.running + requests.held == 0 {
            return service;
        }
        let percentile = |share| {
            let estimate =
                comparison.estimate(share).filter(|_| comparison.pairs() >= MIN_PAIRS)?;
            Some(Percentile {
                latency_ns: estimate.latency.map(|latency| whole(latency.estimate.exp())),
                slowdown: estimate.ratio.map(f64::exp_m1),
            })
        };
        let (p99, fewest) = (percentile(0.99), requests.running.min(requests.held).max(1) as f64);
        // An interval narrows as the square root of the time.
        let times_as_long = match p99 {
            Some(Percentile { slowdown, .. }) => {
                ((slowdown.high.ln_1p() - slowdown.low.ln_1p()) / 2.0 / USEFUL_REACH).powi(2)
            }
            None => {
                let of_pairs = MIN_PAIRS as f64 / comparison.pairs().max(1) as f64;
                1.2 * (comparison::needed(0.99) / fewest).max(of_pairs).max(1.0)
            }
        };
        let curve = CURVE.into_iter().filter(|share| comparison::needed(*share) <= fewest);
        let at = |share: f64, requests: &Requests| requests.quantile(share).map(whole);
        Self {
            p50: percentile(0.5),
            p99,
            seconds_needed: (times_as_long > 1.0)
                .then(|| whole((elapsed.as_secs_f64() * times_as_long).ceil())),
            curve: curve
                .map(|share| (share, pooled.map(|all| at(share, all).unwrap_or(0))))
                .collect(),
            timeline: comparison
                .blocks()
                .iter()
                .map(|block| block.map(|all| at(0.99, all)))
                .collect(),
            ..service
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Member;

    #[test]
    fn a_hold_spares_online_work_and_lock_holders_and_pauses_only_the_willing() {
        let levels =
            [("slice", 1), ("slice/a", 1), ("slice/holder", 1), ("whole", 1), ("whole/in", 1)];
        let members = levels.into_iter().chain([("mixed", 1), ("mixed/web", 0)]);
        let members = members.map(|(path, level)| Member::sample(path, level));
        let members =
            members.chain([Member { may_pause: false, ..Member::sample("steady", 1) }]).collect();
        let mut verification = Verification::new(Duration::from_secs(1), Vec::new(), 1);
        let (mut held, mut now) = (Duration::ZERO, Duration::ZERO);
        while let Some(due) = verification.due() {
            let mut plan = ControlPlan::default();
            verification.state(
                &members,
                &["slice/holder".into()].into(),
                Floors { cpu: 100, disk: Some(1) },
                &mut plan,
            );
            if !plan.pauses.is_empty() {
                assert_eq!(Vec::from_iter(plan.pauses.keys()), ["slice/a", "whole"]);
                assert_eq!(Vec::from_iter(plan.quotas.keys()), ["steady"]);
                assert_eq!(Vec::from_iter(plan.disk_limits.keys()), ["slice/a", "steady", "whole"]);
                held += due - now;
            }
            now = due;
            verification.observe(now, &Reading::default());
        }
        assert!(verification.is_over() && (0.3..0.6).contains(&held.div_duration_f64(now)));
        let Batch { throttled, lock_holders, .. } = verification.report(&members).batch;
        assert_eq!([throttled, lock_holders], [["steady"], ["slice/holder"]]);
    }
}
