//! A seeded node with a daily peak and no swap, under the real forecaster, lender and policy.

use std::time::Duration;

use colo_common::units::Level;
use colo_core::{
    policy::{
        ahead::{Ahead, Claim},
        lend::{Lender, Supply},
    },
    profile::forecast::{Forecaster, STEP},
};
use fastrand::Rng;
use serde::Serialize;

/// Sizes are in bytes, and times in minutes.
const GIB: f64 = 1_073_741_824.0;
const CAPACITY: f64 = 64.0 * GIB;
const DAY: u32 = 1440;
const WARM_UP: u32 = 3 * DAY;
/// The default lines of memory escalation.
const HEADROOM: f64 = 0.15 * CAPACITY;
const EVICT_BELOW: f64 = 0.08 * CAPACITY;
/// How long a job takes to reach its size, and what it has at its start.
const FILLS_IN: f64 = 5.0;
const AT_START: f64 = 0.05 * GIB;

#[derive(Clone, Copy, PartialEq)]
enum Case {
    /// Jobs start whenever they fit in what is idle now.
    Nothing,
    /// The same, and Colo acts ahead.
    Ahead,
    /// As that, and jobs start only where they fit in what is lendable.
    Lending,
}

struct Job {
    path: String,
    level: Level,
    size: f64,
    used: f64,
    length: u32,
    done: u32,
}

#[derive(Debug, Default, Serialize)]
pub struct Outcome {
    pub evictions: u32,
    /// GiB-minutes of the jobs that finished.
    pub work: f64,
}

/// A fifth of the node, and for three hours each evening about two thirds.
fn online(seed: u64, days: u32) -> Vec<f64> {
    let mut random = Rng::with_seed(seed);
    let day = |_| {
        let (start, height) = (1080 + random.u32(..20), 0.4 + 0.1 * random.f64());
        let minute = |minute: u32| {
            let ramp =
                minute.saturating_sub(start).min((start + 220).saturating_sub(minute)).min(20);
            CAPACITY * (0.2 + 0.01 * random.f64() + height * f64::from(ramp) / 20.0)
        };
        (0..DAY).map(minute).collect::<Vec<_>>()
    };
    (0..days).flat_map(day).collect()
}

fn simulate(case: Case, seed: u64, days: u32) -> Outcome {
    let (online, mut random) = (online(seed, days), Rng::with_seed(!seed));
    let (mut forecaster, mut lender, mut ahead) =
        (Forecaster::new(0.01), Lender::default(), Ahead::of_memory());
    let (mut jobs, mut outcome) = (Vec::<Job>::new(), Outcome::default());
    let mut forecast = forecaster.observe(0, online[0], CAPACITY);
    let sum = |jobs: &[Job], of: fn(&Job) -> f64| jobs.iter().map(of).sum::<f64>();
    for minute in 1..days * DAY {
        let (at, now) = (minute as usize, Duration::from_secs(u64::from(minute) * 60));
        if minute % 5 == 0 {
            let peak = online[at - 4..=at].iter().copied().fold(0.0, f64::max);
            forecast = forecaster.observe(i64::from(minute / 5) * STEP, peak, CAPACITY);
        }
        let batch = sum(&jobs, |it| it.used);
        let supply = Supply { capacity: CAPACITY, online: online[at], batch, forecast };
        let offer = lender.update(now, &<_>::default(), supply, supply).memory;

        let room =
            if case == Case::Lending { offer.allowance } else { CAPACITY - HEADROOM - online[at] };
        let (size, length) = ((1.0 + 3.0 * random.f64()) * GIB, random.u32(15..=60));
        let level = Level::new(random.u8(1..=5)).expect("levels run from 1 to 5");
        if sum(&jobs, |it| it.size) + size <= room {
            jobs.push(Job {
                path: minute.to_string(),
                level,
                size,
                used: AT_START,
                length,
                done: 0,
            });
        }
        if case != Case::Nothing {
            ahead.observe(now, &offer);
            let claims = jobs.iter().map(|it| Claim {
                path: &it.path,
                level: it.level,
                used: it.used,
                least: it.used,
            });
            ahead.review(&offer, claims.collect());
        }
        let counts = f64::from(minute >= WARM_UP);
        jobs.retain_mut(|job| {
            // A job that cannot have the memory for its next minute waits.
            let needs = job.size * (f64::from(job.done + 1) / FILLS_IN).min(1.0);
            job.used = needs.min(*ahead.limits().get(&job.path).unwrap_or(&needs));
            job.done += u32::from(job.used >= needs);
            outcome.work +=
                counts * f64::from(job.done == job.length) * job.size / GIB * f64::from(job.length);
            job.done < job.length
        });
        jobs.sort_by(|a, b| b.level.cmp(&a.level).then(a.used.total_cmp(&b.used)));
        while CAPACITY - online[at] - sum(&jobs, |it| it.used) < EVICT_BELOW && jobs.pop().is_some()
        {
            outcome.evictions += u32::from(minute >= WARM_UP);
        }
    }
    outcome
}

/// Two weeks of one node: with nothing, acting ahead, and also starting only what is lendable.
pub fn node(seed: u64) -> [Outcome; 3] {
    [Case::Nothing, Case::Ahead, Case::Lending].map(|case| simulate(case, seed, 14))
}

#[test]
fn acting_ahead_avoids_evictions_at_little_cost_in_work() {
    let [nothing, ahead, _] = node(1);
    assert!(nothing.evictions >= 10 && ahead.evictions * 2 <= nothing.evictions);
    assert!(ahead.work > 0.85 * nothing.work);
}
