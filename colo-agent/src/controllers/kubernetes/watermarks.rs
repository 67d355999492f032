//! Samples a Kubernetes node's load, and asks for evictions while it is over a mark.

use std::{collections::BTreeMap, time::Duration};

use colo_core::{
    model::{CpuSet, Feature, FeatureName},
    policy::{
        eviction::Need,
        lend::CPU_MEAN,
        watermark::{KubeletThreshold, Loads, Sample, WorkingSets},
        whole,
    },
};

use crate::{
    actuator::{FastOutcome, TransientPlan},
    controllers::{Controller, Fast, FastReport, Status, Survey, Tick},
    kernel::{cgroup::ReadCgroup, shared_pool, usage::CpuTime},
};

/// With a tick's delay, an eviction still begins within a second of the end of the hold time.
const SAMPLE: Duration = Duration::from_millis(500);
/// How long interference is reported after the last measure against it.
const HARM_LINGERS: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(in crate::controllers) struct Watermarks {
    loads: Loads,
    sampled: Option<(Duration, CpuTime)>,
    /// By cgroup id: the CPU time that it had used at the last sample, in microseconds.
    cpu_times: BTreeMap<u64, u64>,
    harm: Option<(Duration, String)>,
    /// The CPUs that batch may use, and how long the others had been idle at the last sample.
    pool: Option<(CpuSet, f64)>,
    /// Online's mean use of those others, and of all CPUs, in millicores.
    online_means: [f64; 2],
    kubelet: KubeletThreshold,
    kubelet_need: Option<Need>,
}

impl Controller<Fast> for Watermarks {
    const FEATURES: &[&str] = &[];
    const SWITCH: Option<FeatureName> = None;
    const NEEDS_BATCH: bool = false;

    fn probe(_: &Survey) -> Vec<Feature> {
        Vec::new()
    }

    fn plan(&mut self, tick: &mut Tick, plan: &mut TransientPlan) {
        let (now, config) = (tick.now, &tick.input.config.kubernetes);
        if tick.input.kubernetes.is_none() {
            return;
        }
        self.harm.take_if(|(at, _)| now >= *at + HARM_LINGERS);
        let throttled = plan.interference_quotas.values().next().map(|(_, evidence)| evidence);
        if let Some(evidence) = plan.harm.as_ref().or(throttled) {
            self.harm = Some((now, evidence.clone()));
        }
        if self.sampled.is_none_or(|(at, _)| now >= at + SAMPLE) {
            self.sample_cpu(tick);
            self.sample_memory(tick);
        }
        plan.needs.extend(self.loads.needs(now, config));
        // Once a sample: a need that is repeated would outlast the victim that met it.
        plan.needs.extend(self.kubelet_need.take());
    }

    fn report(&mut self, _: &FastOutcome, report: &mut FastReport) -> Status {
        let [pinned, all] = self.online_means;
        report.pinned = if all > 0.0 { (pinned / all).min(1.0) } else { 0.0 };
        report.loads = self.loads.latest();
        report.interference = self.harm.as_ref().map(|(_, evidence)| evidence.clone());
        Status::default()
    }
}

impl Watermarks {
    fn sample_cpu(&mut self, tick: &Tick) {
        let Some(time) = tick.node.cpu_time() else { return };
        let (last, earlier) =
            (self.sampled.replace((tick.now, time)), std::mem::take(&mut self.cpu_times));
        let capacity = time.cpus as u64 * 1000;
        let span = last.map(|(at, _)| tick.now - at).unwrap_or(SAMPLE);
        let batch = tick.input.members.outermost_batch().filter_map(|member| {
            let micros = tick.node.cpu_usage(&member.cgroup)?;
            self.cpu_times.insert(member.cgroup.id, micros);
            // One that is new here is most likely new altogether.
            let spent = micros.saturating_sub(*earlier.get(&member.cgroup.id).unwrap_or(&0));
            Some((member, whole(spent as f64 / 1e3 / span.as_secs_f64()).min(capacity)))
        });
        let batch: Vec<_> = batch.collect();
        let pinned = self.sample_pinned(tick, span);
        let Some(used) = last.and_then(|(_, last)| time.used_since(&last, span)) else { return };
        let Some((pinned_cpus, pinned_use)) = pinned else { return };
        let online = used * 1e3 - batch.iter().map(|(_, used)| *used as f64).sum::<f64>();
        let weight = span.div_duration_f64(CPU_MEAN).min(1.0);
        for (mean, now) in self.online_means.iter_mut().zip([pinned_use * 1e3, online.max(0.0)]) {
            *mean += (now - *mean) * weight;
        }
        let capacity = capacity.saturating_sub(pinned_cpus as u64 * 1000);
        let (since, used) = (tick.now - span, whole((used - pinned_use) * 1e3).min(capacity));
        self.loads.take_cpu(&Sample { since, capacity, used, batch });
    }

    /// How many CPUs batch may not use, and their use in cores. `None` just after they have changed.
    fn sample_pinned(&mut self, tick: &Tick, span: Duration) -> Option<(usize, f64)> {
        let earlier = self.pool.take();
        let Some(pool) = shared_pool::read(&tick.input.members) else { return Some((0, 0.0)) };
        let (count, idle) = shared_pool::idle_outside(&pool)?;
        self.pool = Some((pool.clone(), idle));
        let (_, idle_before) = earlier.filter(|(before, _)| *before == pool)?;
        let cores = count as f64;
        Some((count, (cores - (idle - idle_before) / span.as_secs_f64()).clamp(0.0, cores)))
    }

    fn sample_memory(&mut self, tick: &Tick) {
        let Some(node) = tick.node.memory_within(tick.input.kubepods()) else { return };
        let batch = tick.input.members.outermost_batch();
        let batch: Vec<_> =
            batch.filter_map(|it| Some((it, tick.node.memory_usage(&it.cgroup)?))).collect();
        let working = batch.iter().map(|(it, usage)| (it.path.clone(), usage.working_set()));
        self.kubelet_need = working_sets(tick)
            .and_then(|sets| self.kubelet.sample(tick.now, &sets, working.collect()));
        let batch =
            batch.iter().map(|(it, usage)| (*it, usage.charged.saturating_sub(usage.cache)));
        let (capacity, used) = (node.total, node.total.saturating_sub(node.available));
        self.loads.take_memory(&Sample { since: tick.now, capacity, used, batch: batch.collect() });
    }
}

/// `None` while there is no batch.
fn working_sets(tick: &Tick) -> Option<WorkingSets> {
    let input = tick.input;
    let kubepods = input.kubepods().filter(|_| input.members.batch().next().is_some())?;
    let node = tick.node.memory()?;
    Some(WorkingSets {
        total: node.total,
        node: node.committed + node.active_cache,
        pods: tick.node.memory_usage(kubepods)?.working_set(),
        pod_limit: tick.node.cgroup(kubepods).read("memory.max")?.parse().ok()?,
        allocatable: input.kubernetes.as_ref()?.pod_memory?,
    })
}
