//! The limits of pods that ask for batch resources, which the kubelet knows nothing of.
//!
//! Each file belongs to one loop. `cpu.max` is the fast loop's, which also throttles through it.
//! `memory.max` is the slow loop's, since lowering it can block.

use std::time::Duration;

use colo_common::{cluster::Amounts, units::format_bytes};
use colo_core::model::{Cgroup, Feature, FeatureName, Health, Knob, Member, Quota, Setting};

use crate::{
    actuator::{self, FastOutcome, Lasting, LastingPlan, SlowOutcome, TransientPlan},
    controllers::{Controller, Fast, FastReport, Slow, SlowReport, Status, Survey, Tick},
    input::Input,
    kernel::cgroup::ReadCgroup,
};

const RECHECK: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(in crate::controllers) struct PodLimits {
    checked_at: Option<Duration>,
}

impl Controller<Fast> for PodLimits {
    const FEATURES: &[&str] = &["kubernetes"];
    const SWITCH: Option<FeatureName> = None;
    const NEEDS_BATCH: bool = false;

    fn probe(_: &Survey) -> Vec<Feature> {
        Vec::new()
    }

    fn plan(&mut self, tick: &mut Tick, plan: &mut TransientPlan) {
        let period = tick.input.members.stretch(RECHECK);
        if tick.news.is_new_input || self.checked_at.is_none_or(|at| tick.now >= at + period) {
            self.checked_at = Some(tick.now);
            plan.pod_limits = limits(tick.input, Knob::CpuLimit, |limits| {
                let cpus = format!("{:.2} CPUs", limits.cpu as f64 / 1e3);
                (limits.cpu > 0).then(|| (Quota::NONE.at_most(limits.cpu).to_string(), cpus))
            });
        }
    }

    fn report(&mut self, outcome: &FastOutcome, _: &mut FastReport) -> Status {
        Health::of_paths(&outcome.pod_limits).map(Health::into_degraded).into()
    }
}

impl Controller<Slow> for PodLimits {
    const FEATURES: &[&str] = &["kubernetes"];
    const SWITCH: Option<FeatureName> = None;
    const NEEDS_BATCH: bool = false;

    fn probe(_: &Survey) -> Vec<Feature> {
        Vec::new()
    }

    fn plan(&mut self, tick: &mut Tick<Slow>, plan: &mut LastingPlan) {
        // The kernel rounds it down to whole pages, which then meet it.
        let limits = limits(tick.input, Knob::MemoryLimit, |Amounts { memory, .. }| {
            (memory > 0)
                .then(|| (memory.to_string(), format!("{} of memory", format_bytes(memory))))
        });
        plan.extend(limits.map(Lasting::PodLimits));
    }

    fn report(&mut self, outcome: &SlowOutcome, _: &mut SlowReport) -> Status {
        Health::of_paths(&outcome.failed).map(Health::into_degraded).into()
    }
}

/// `value` gives the file's text, and that amount in words.
fn limits(
    input: &Input,
    knob: Knob,
    value: impl Fn(Amounts) -> Option<(String, String)>,
) -> Option<actuator::PodLimits> {
    let kubernetes = input.kubernetes.as_ref()?;
    let limited = input.members.iter().filter(|_| kubernetes.has_batch_pods).flat_map(limited);
    let knobs = limited.filter_map(|(member, cgroup, limits)| {
        let (value, amount) = value(limits)?;
        let (workload, action) = (member.path.clone(), format!("limited it to {amount}"));
        Some((
            (cgroup, knob),
            Setting { workload, value, action, evidence: "the pod's limits".into() },
        ))
    });
    Some(actuator::PodLimits { knobs: knobs.collect(), are_binding: kubernetes.has_lent })
}

/// A pod's cgroup, and those of its containers that have limits of their own.
fn limited(member: &Member) -> Vec<(&Member, Cgroup, Amounts)> {
    let Some(pod) = member.pod.as_ref().filter(|pod| pod.is_batch) else { return Vec::new() };
    let mut all = vec![(member, member.cgroup.clone(), pod.limits)];
    if !pod.container_limits.is_empty() {
        all.extend(member.cgroup.children().into_iter().filter_map(|child| {
            // CRI-O's monitor has a cgroup with the same id in its name.
            let name = child.dir.file_name()?.to_str().filter(|it| !it.contains("conmon"))?;
            let (_, limits) = pod.container_limits.iter().find(|(id, _)| name.contains(*id))?;
            Some((member, child, *limits))
        }));
    }
    all
}
