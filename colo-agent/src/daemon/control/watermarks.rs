//! Samples a Kubernetes node's load, and asks for evictions while it is over a mark.

use std::{collections::BTreeMap, time::Duration};

use colo_common::{
    cluster::{Load, Watermark},
    units::format_bytes,
};

use super::Tick;
use crate::{
    policy::{
        eviction::{Cause, Need},
        measures::Measures,
        watermark::{Gauge, Marks, cpu_owed},
        whole,
    },
    sense::{
        memory::{self, Usage},
        usage::CpuTime,
    },
    workload::Member,
};

/// With a tick's delay, an eviction still begins within a second of the end of the hold time.
const SAMPLE: Duration = Duration::from_millis(500);
/// How long interference is reported after the last measure against it.
const HARM_LINGERS: Duration = Duration::from_secs(10);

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
pub(super) struct Watermarks {
    cpu: Resource,
    memory: Resource,
    sampled: Option<(Duration, CpuTime)>,
    /// By cgroup id: the CPU time that it had used at the last sample, in microseconds.
    cpu_times: BTreeMap<u64, u64>,
    harm: Option<(Duration, String)>,
}

impl Watermarks {
    /// Runs after the parts that answer interference, and before any other has made a wish.
    pub(super) fn tick(&mut self, tick: &Tick, measures: &mut Measures) {
        let (now, config) = (tick.now, &tick.scene.config.kubernetes);
        if !tick.scene.is_kubernetes {
            return;
        }
        self.harm.take_if(|(at, _)| now >= *at + HARM_LINGERS);
        let throttled = measures.quotas.values().next().map(|(_, evidence)| evidence);
        if let Some(evidence) = measures.harm.as_ref().or(throttled) {
            self.harm = Some((now, evidence.clone()));
        }
        if self.sampled.is_none_or(|(at, _)| now >= at + SAMPLE) {
            self.sample_cpu(tick);
            self.sample_memory(tick);
        }
        let marks = Marks::of_cpu(config, self.cpu.load.capacity);
        let show = |millicores| format!("{:.2} CPUs", millicores as f64 / 1e3);
        measures.needs.extend(self.cpu.need(now, &marks, ("CPU", show)));
        let marks = Marks::of_memory(config, self.memory.load.capacity);
        measures.needs.extend(self.memory.need(now, &marks, ("memory", format_bytes)));
    }

    /// Of CPU and of memory, once both have been sampled.
    pub(super) fn loads(&self) -> Option<[Load; 2]> {
        Some([self.cpu.load, self.memory.load]).filter(|all| all.iter().all(|it| it.capacity > 0))
    }

    pub(super) fn interference(&self) -> Option<String> {
        self.harm.as_ref().map(|(_, evidence)| evidence.clone())
    }

    fn sample_cpu(&mut self, tick: &Tick) {
        let Some(time) = CpuTime::read() else { return };
        let (last, earlier) =
            (self.sampled.replace((tick.now, time)), std::mem::take(&mut self.cpu_times));
        let capacity = time.cpus as u64 * 1000;
        let span = last.map(|(at, _)| tick.now - at).unwrap_or(SAMPLE);
        let batch = tick.scene.members.outermost_batch().filter_map(|member| {
            let micros = member.cgroup.stat("cpu.stat", "usage_usec")?;
            self.cpu_times.insert(member.cgroup.id, micros);
            // One that is new here is most likely new altogether.
            let spent = micros.saturating_sub(*earlier.get(&member.cgroup.id).unwrap_or(&0));
            Some((member, whole(spent as f64 / 1e3 / span.as_secs_f64()).min(capacity)))
        });
        let batch: Vec<_> = batch.collect();
        let Some(used) = last.and_then(|(_, last)| time.used_since(&last, span)) else { return };
        let request = |member: &Member| member.pod.as_ref().map_or(0, |pod| pod.cpu_request);
        let used = whole(used * 1e3);
        let owed = cpu_owed(used, batch.iter().map(|(member, used)| (*used, request(member))));
        let of_batch: u64 = batch.iter().map(|(_, used)| used).sum();
        self.cpu.since = tick.now - span;
        self.cpu.load = Load {
            capacity,
            online: used.saturating_sub(of_batch),
            batch: of_batch,
            owed,
            ..self.cpu.load
        };
        self.cpu.owing = owing(batch.into_iter().map(|(it, used)| (it, used.min(request(it)))));
    }

    fn sample_memory(&mut self, tick: &Tick) {
        let Some(node) = memory::Node::read_within(tick.scene.kubepods.as_ref()) else { return };
        let batch = tick.scene.members.outermost_batch().filter_map(|member| {
            Usage::read(&member.cgroup)
                .map(|usage| (member, usage.charged.saturating_sub(usage.cache)))
        });
        let batch: Vec<_> = batch.collect();
        let (owed, of_batch) =
            (node.total.saturating_sub(node.available), batch.iter().map(|it| it.1).sum());
        let online = owed.saturating_sub(of_batch);
        self.memory.since = tick.now;
        self.memory.load =
            Load { capacity: node.total, online, batch: of_batch, owed, ..self.memory.load };
        self.memory.owing = owing(batch.into_iter());
    }
}

/// A pod that online work has starved uses nothing, and still goes before a higher level does.
fn owing<'a>(batch: impl Iterator<Item = (&'a Member, u64)>) -> Vec<(String, u64)> {
    let pods = batch.filter(|(member, _)| member.pod.is_some());
    pods.map(|(member, amount)| (member.path.clone(), amount.max(1))).collect()
}
