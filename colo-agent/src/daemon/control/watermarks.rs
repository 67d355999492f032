//! Samples a Kubernetes node's load, and asks for evictions while it is over a mark.

use std::{collections::BTreeMap, time::Duration};

use colo_common::cluster::Load;

use super::Tick;
use crate::{
    policy::{
        measures::Measures,
        watermark::{Loads, Sample},
        whole,
    },
    sense::{
        memory::{self, Usage},
        usage::CpuTime,
    },
};

/// With a tick's delay, an eviction still begins within a second of the end of the hold time.
const SAMPLE: Duration = Duration::from_millis(500);
/// How long interference is reported after the last measure against it.
const HARM_LINGERS: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Watermarks {
    loads: Loads,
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
        measures.needs.extend(self.loads.needs(now, config));
    }

    /// Of CPU and of memory, once both have been sampled.
    pub(super) fn loads(&self) -> Option<[Load; 2]> {
        self.loads.latest()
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
        let (since, used) = (tick.now - span, whole(used * 1e3));
        self.loads.take_cpu(&Sample { since, capacity, used, batch });
    }

    fn sample_memory(&mut self, tick: &Tick) {
        let Some(node) = memory::Node::read_within(tick.scene.kubepods.as_ref()) else { return };
        let batch = tick.scene.members.outermost_batch().filter_map(|member| {
            Usage::read(&member.cgroup)
                .map(|usage| (member, usage.charged.saturating_sub(usage.cache)))
        });
        let (capacity, used) = (node.total, node.total.saturating_sub(node.available));
        self.loads.take_memory(&Sample { since: tick.now, capacity, used, batch: batch.collect() });
    }
}
