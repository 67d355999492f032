//! A seeded model of one service beside batch, which obeys the real policy's measures.

use std::{collections::BTreeMap, f64::consts::TAU, time::Duration};

use colo_core::{
    model::Event,
    policy::{
        incident::{Incidents, Settings, SignalReader, Suspect},
        measures::ControlPlan,
    },
    profile::signal::{Sample, Signal, Source},
};
use fastrand::Rng;

const SECOND: Duration = Duration::from_secs(1);
/// A turn of the control loop comes up to this late.
const MAX_JITTER_MILLIS: u64 = 40;
/// The time constant, in seconds, with which harm comes and goes as caches refill.
const LAG: f64 = 0.02;

#[derive(Clone, Default)]
pub(super) struct Job {
    /// What it would use, in millicores.
    pub demand: u64,
    /// What it adds to the victim's signal at full speed, in units of the healthy level.
    pub harm: f64,
    pub refuses_pauses: bool,
    pub quota: Option<u64>,
    pub paused_at: Option<Duration>,
    pub pauses: u32,
    pub was_blamed: bool,
    pub was_condemned: bool,
}

impl Job {
    fn speed(&self) -> u64 {
        if self.paused_at.is_some() { 0 } else { self.demand.min(self.quota.unwrap_or(u64::MAX)) }
    }
}

/// The integral of the signal since it was last read.
#[derive(Default)]
struct Meter {
    sum: f64,
    seconds: f64,
}

pub(super) struct Machine {
    pub random: Rng,
    pub jobs: BTreeMap<String, Job>,
    /// The signal with no batch. It is 1 when healthy.
    pub own: f64,
    /// The standard deviation of a reading of one second, as a share of its value.
    pub noise: f64,
    pub is_victim_idle: bool,
    harm: f64,
    routine: Meter,
    experiment: Meter,
}

impl Machine {
    pub(super) fn between(&mut self, low: f64, high: f64) -> f64 {
        low + (high - low) * self.random.f64()
    }

    fn normal(&mut self) -> f64 {
        (-2.0 * (1.0 - self.random.f64()).ln()).sqrt() * (TAU * self.random.f64()).cos()
    }

    fn advance(&mut self, seconds: f64) {
        let share = |job: &Job| job.speed() as f64 / job.demand.max(1) as f64;
        let target: f64 = self.jobs.values().map(|job| job.harm * share(job)).sum();
        let caught_up = (self.harm - target) * (1.0 - (-seconds / LAG).exp());
        let sum = (self.own + target) * seconds + caught_up * LAG;
        self.harm -= caught_up;
        for meter in [&mut self.routine, &mut self.experiment] {
            (meter.sum, meter.seconds) = (meter.sum + sum, meter.seconds + seconds);
        }
    }

    /// A shorter reading is noisier.
    fn read(&mut self, Meter { sum, seconds }: Meter) -> Option<f64> {
        let error = self.noise * self.normal() / seconds.sqrt();
        (!self.is_victim_idle).then_some(sum / seconds * (1.0 + error))
    }
}

impl SignalReader for Machine {
    fn reading(&mut self, _: &Source) -> Option<f64> {
        let meter = std::mem::take(&mut self.experiment);
        self.read(meter)
    }

    fn suspects(&mut self) -> Vec<Suspect> {
        let busy = self.jobs.iter().filter(|(_, job)| job.speed() > 0);
        let suspects = busy.map(|(path, job)| Suspect {
            path: path.clone(),
            millicores: job.speed(),
            may_pause: !job.refuses_pauses,
        });
        suspects.collect()
    }
}

pub(super) struct World {
    pub machine: Machine,
    pub policy: Incidents,
    pub settings: Settings,
    pub source: Source,
    pub now: Duration,
    pub events: Vec<Event>,
    pub longest_pause: Duration,
    pub wants_eviction: bool,
    /// How often the policy began to ask for one.
    pub evictions: u32,
}

impl World {
    /// Four busy jobs, `a` to `d`, that each cost the victim half a percent.
    pub(super) fn new(seed: u64) -> Self {
        let job = Job { demand: 2000, harm: 0.005, ..Job::default() };
        let machine = Machine {
            random: Rng::with_seed(seed),
            jobs: ["a", "b", "c", "d"].map(|path| (path.into(), job.clone())).into(),
            own: 1.0,
            noise: 0.02,
            is_victim_idle: false,
            harm: 0.0,
            routine: Meter::default(),
            experiment: Meter::default(),
        };
        Self {
            machine,
            policy: Incidents::default(),
            settings: Settings { floor: 100, learn: 600 * SECOND, dry_run: false },
            source: Source { workload: "web".into(), signal: Signal::Cpi },
            now: Duration::ZERO,
            events: Vec::new(),
            longest_pause: Duration::ZERO,
            wants_eviction: false,
            evictions: 0,
        }
    }

    pub(super) fn job(&mut self, path: &str) -> &mut Job {
        self.machine.jobs.get_mut(path).expect("the jobs are a to d")
    }

    /// Those that have been throttled as culprits.
    pub(super) fn blamed(&self) -> Vec<&str> {
        let blamed = self.machine.jobs.iter().filter(|(_, job)| job.was_blamed);
        blamed.map(|(path, _)| &**path).collect()
    }

    /// The most that any one job has been paused.
    pub(super) fn pauses(&self) -> u32 {
        self.machine.jobs.values().map(|job| job.pauses).max().unwrap_or_default()
    }

    pub(super) fn run(&mut self, seconds: u32) {
        for _ in 0..seconds {
            let end = self.now + SECOND;
            while let Some(due) = self.policy.due().filter(|due| *due < end) {
                let late = Duration::from_millis(self.machine.random.u64(1..=MAX_JITTER_MILLIS));
                self.advance_to(end.min(due.max(self.now) + late));
                self.turn();
            }
            self.advance_to(end);
            let meter = std::mem::take(&mut self.machine.routine);
            if let Some(value) = self.machine.read(meter) {
                let sample = Sample { value, span: SECOND };
                self.policy.observe(end, &self.source, sample, &self.settings);
            }
            self.turn();
        }
    }

    fn advance_to(&mut self, time: Duration) {
        self.machine.advance((time - self.now).as_secs_f64());
        self.now = time;
    }

    fn turn(&mut self) {
        let mut measures = ControlPlan::default();
        self.policy.step(self.now, &self.settings, &mut self.machine);
        self.policy.state(&self.settings, &mut measures);
        self.events.extend(self.policy.take_events());
        for (path, job) in &mut self.machine.jobs {
            job.quota = measures.quotas.get(path).map(|(millicores, _)| *millicores);
            assert!(job.quota.is_none_or(|quota| quota >= self.settings.floor));
            job.was_blamed |= self.policy.culprits().any(|it| it == *path);
            let mut candidates = measures.needs.iter().flat_map(|need| &need.candidates);
            job.was_condemned |= candidates.any(|(candidate, _)| candidate == path);
            if measures.pauses.contains_key(path) {
                job.pauses += u32::from(job.paused_at.is_none());
                job.paused_at.get_or_insert(self.now);
            } else if let Some(start) = job.paused_at.take() {
                self.longest_pause = self.longest_pause.max(self.now - start);
            }
        }
        let wants_eviction = !measures.needs.is_empty();
        self.evictions += u32::from(wants_eviction && !self.wants_eviction);
        self.wants_eviction = wants_eviction;
    }
}

/// All that moves a healthy service's CPI, none of which is batch's doing.
#[derive(Default)]
pub(super) struct Weather {
    wander: f64,
    load: f64,
    /// What each adds, and the seconds that it has left.
    spike: (f64, u32),
    episode: (f64, u32),
}

impl Weather {
    /// Runs the world for one second.
    pub(super) fn pass(&mut self, world: &mut World) {
        let machine = &mut world.machine;
        // A daily swing of 10% each way, and a wander of 2% that takes minutes.
        let day = 0.1 * (TAU * world.now.as_secs_f64() / 86_400.0).sin();
        self.wander += -self.wander / 300.0 + 0.0016 * machine.normal();
        // The load changes every two hours on average, for good.
        if machine.random.u32(..7200) == 0 {
            self.load = machine.between(-0.15, 0.3);
        }
        // Spikes come every five minutes. Longer slowdowns of its own making come every four hours.
        let mut extra = 0.0;
        for (bout, gap, lengths) in
            [(&mut self.spike, 300, 1..4), (&mut self.episode, 14_400, 10..120)]
        {
            if machine.random.u32(..gap) == 0 {
                *bout = (machine.between(0.2, 1.5), machine.random.u32(lengths));
            }
            if let Some(left) = bout.1.checked_sub(1) {
                (extra, bout.1) = (extra + bout.0, left);
            }
        }
        machine.own = (1.0 + day + self.wander + self.load) * (1.0 + extra);
        world.run(1);
    }
}
