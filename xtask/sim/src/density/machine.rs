//! The model of a node and its batch jobs.
//!
//! Online gets all the CPU that it wants. Batch shares the rest in proportion to its wants, and a job
//! that gets less takes longer.

use std::{collections::BTreeMap, time::Duration};

use colo_common::cluster::Amounts;
use colo_core::{
    config::Kubernetes,
    model::{Member, Pod},
    policy::whole,
};
use fastrand::Rng;

use super::TICK;

/// From a pod's binding to its first instruction.
const START: Duration = Duration::from_secs(10);

pub struct Job {
    pub name: String,
    pub request: Amounts,
    /// What it uses while nothing holds it back.
    wants: Amounts,
    /// How many seconds it then has left to run.
    left: f64,
}

pub(super) struct Jobs {
    random: Rng,
    drawn: usize,
}

impl Jobs {
    pub(super) fn new(seed: u64) -> Self {
        Self { random: Rng::with_seed(seed), drawn: 0 }
    }

    /// It asks for 1, 2 or 4 cores with 2 GiB each, and runs for 10 minutes to 2 hours. Some wait
    /// for I/O and some run over their request of CPU, but none can pass that of memory.
    pub(super) fn draw(&mut self) -> Job {
        self.drawn += 1;
        let cores = 1_u64 << self.random.u32(0..3);
        let request = Amounts { cpu: cores * 1000, memory: cores << 31 };
        let wants = Amounts {
            cpu: request.cpu * self.random.u64(60..=120) / 100,
            memory: request.memory * self.random.u64(70..=100) / 100,
        };
        let left = 600.0 * 12_f64.powf(self.random.f64());
        Job { name: format!("job-{}", self.drawn), request, wants, left }
    }
}

pub(super) struct Running {
    pub member: Member,
    pub used: Amounts,
    job: Job,
    starts_at: Duration,
    killed_at: Duration,
}

pub(super) struct Machine {
    pub capacity: Amounts,
    pub online: Amounts,
    pub pods: Vec<Running>,
    /// Whether any use has changed since this was last cleared.
    pub has_changed: bool,
}

impl Machine {
    pub(super) fn new(capacity: Amounts) -> Self {
        Self { capacity, online: Amounts::default(), pods: Vec::new(), has_changed: true }
    }

    pub(super) fn set_online(&mut self, used: Amounts) {
        (self.online, self.has_changed) = (used, true);
    }

    pub(super) fn start(&mut self, now: Duration, job: Job, pod: Pod) {
        let (config, sample) = (Kubernetes::default(), Member::sample(&job.name, 0));
        let (level, options) = (pod.batch_level(&config), pod.options(&config));
        self.pods.push(Running {
            member: Member { level, options, pod: Some(pod.into()), ..sample },
            used: Amounts::default(),
            job,
            starts_at: now + START,
            killed_at: Duration::MAX,
        });
    }

    pub(super) fn kill_at(&mut self, path: &str, time: Duration) {
        self.pods.iter_mut().filter(|it| it.member.path == path).for_each(|it| it.killed_at = time);
    }

    /// Runs the tick that ends `now`, with `quotas` in cores by path. Returns the pods that ended.
    pub(super) fn run(&mut self, now: Duration, quotas: &BTreeMap<String, f64>) -> Vec<Pod> {
        let want = |it: &Running| {
            let quota = quotas.get(&it.member.path).map_or(u64::MAX, |cores| whole(cores * 1e3));
            let wants = Amounts { cpu: it.job.wants.cpu.min(quota), ..it.job.wants };
            if now > it.starts_at { wants } else { Amounts::default() }
        };
        let wanted: u64 = self.pods.iter().map(|it| want(it).cpu).sum();
        let given = wanted.min(self.capacity.cpu - self.online.cpu);
        for pod in &mut self.pods {
            let wants = want(pod);
            let used = Amounts { cpu: wants.cpu * given / wanted.max(1), ..wants };
            self.has_changed |= used != pod.used;
            pod.used = used;
            pod.job.left -= TICK.as_secs_f64() * used.cpu as f64 / pod.job.wants.cpu as f64;
        }
        let ended = self.pods.extract_if(.., |it| it.job.left <= 0.0 || now >= it.killed_at);
        let ended: Vec<_> = ended.filter_map(|it| it.member.pod.as_deref().cloned()).collect();
        self.has_changed |= !ended.is_empty();
        ended
    }

    /// What batch uses.
    pub(super) fn batch(&self) -> Amounts {
        self.pods.iter().map(|it| it.used).sum()
    }

    /// The batch resources of all its pods, as admission has left them.
    pub(super) fn booked(&self) -> Amounts {
        self.pods.iter().filter_map(|it| it.member.pod.as_ref()).map(|pod| pod.booked).sum()
    }

    /// The CPU requests of the batch pods that are getting some.
    pub(super) fn requested(&self) -> u64 {
        self.pods.iter().filter(|it| it.used.cpu > 0).map(|it| it.job.request.cpu).sum()
    }
}
