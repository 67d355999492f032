//! A node's load from its samples, and the evictions that it needs while it is over a mark.

use std::time::Duration;

use colo_common::{
    cluster::{Load, Watermark},
    units::format_bytes,
};

use super::{Gauge, Marks, cpu_owed};
use crate::{
    config::Kubernetes,
    model::Member,
    policy::eviction::{Cause, Need},
};

/// Of one resource, in millicores or bytes.
pub struct Sample<'a> {
    /// When it began.
    pub since: Duration,
    pub capacity: u64,
    /// By the whole node.
    pub used: u64,
    /// The outermost batch workloads, each with its use.
    pub batch: Vec<(&'a Member, u64)>,
}

#[derive(Default)]
struct Resource {
    gauge: Gauge,
    load: Load,
    /// When the sample that gave the load began.
    since: Duration,
    /// By path: how much of what is owed each batch pod's end would free.
    owing: Vec<(String, u64)>,
}

impl Resource {
    /// `most` is how much of a workload's use can be owed.
    fn take(&mut self, sample: &Sample, owed: u64, most: fn(&Member) -> u64) {
        let batch: u64 = sample.batch.iter().map(|(_, used)| used).sum();
        let online = sample.used.saturating_sub(batch);
        self.since = sample.since;
        self.load = Load { capacity: sample.capacity, online, batch, owed, ..self.load };
        let pods = sample.batch.iter().filter(|(member, _)| member.pod.is_some());
        // A pod that online work has starved uses nothing, and still goes before a higher level does.
        self.owing = pods.map(|(it, used)| (it.path.clone(), most(it).min(*used).max(1))).collect();
    }

    fn need(
        &mut self,
        now: Duration,
        marks: &Marks,
        (name, show): (&str, fn(u64) -> String),
    ) -> Option<Need> {
        let Load { owed, online, capacity, .. } = self.load;
        self.load.watermark = self.gauge.update(&(self.since..now), owed, marks);
        (self.load.watermark == Watermark::Eviction && !self.owing.is_empty()).then(|| Need {
            cause: Cause::Load,
            amount: owed.saturating_sub(marks.relief()),
            candidates: self.owing.clone(),
            within: None,
            evidence: format!(
                "the node passed its {name} eviction mark of {}, and owes {} of {}, {} of it to online work",
                show(marks.eviction),
                show(owed),
                show(capacity),
                show(online.min(owed)),
            ),
        })
    }
}

#[derive(Default)]
pub struct Loads {
    cpu: Resource,
    memory: Resource,
}

impl Loads {
    pub fn take_cpu(&mut self, sample: &Sample) {
        let request = |member: &Member| member.pod.as_ref().map_or(0, |pod| pod.cpu_request);
        let batch = sample.batch.iter().map(|(member, used)| (*used, request(member)));
        self.cpu.take(sample, cpu_owed(sample.used, batch), request);
    }

    /// The sample leaves out what can be reclaimed.
    pub fn take_memory(&mut self, sample: &Sample) {
        self.memory.take(sample, sample.used, |_| u64::MAX);
    }

    /// Also moves the watermarks, by the latest samples.
    pub fn needs(&mut self, now: Duration, config: &Kubernetes) -> Vec<Need> {
        let marks = Marks::of_cpu(config, self.cpu.load.capacity);
        let show = |millicores| format!("{:.2} CPUs", millicores as f64 / 1e3);
        let cpu = self.cpu.need(now, &marks, ("CPU", show));
        let marks = Marks::of_memory(config, self.memory.load.capacity);
        cpu.into_iter().chain(self.memory.need(now, &marks, ("memory", format_bytes))).collect()
    }

    /// Of CPU and of memory, once both have been sampled.
    pub fn latest(&self) -> Option<[Load; 2]> {
        Some([self.cpu.load, self.memory.load]).filter(|all| all.iter().all(|it| it.capacity > 0))
    }
}
