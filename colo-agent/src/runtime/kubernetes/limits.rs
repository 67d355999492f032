//! The limits of pods that ask for batch resources, which the kubelet knows nothing of.

use colo_common::{cluster::Amounts, units::format_bytes};
use colo_core::model::{Cgroup, Event, Health, Knob, Knobs, Member, Members, Quota, Setting};

use super::Kubernetes;
use crate::{actuator, kernel::cgroup::ReadCgroup, runtime::engine::Engine};

impl Engine {
    /// Holds in every mode. On a node that never lent, such pods are another system's.
    pub(in crate::runtime) fn reconcile_limits(&mut self, members: &Members) {
        let Some(it) = &mut self.kubernetes else { return };
        let is_ours = it.known.has_lent || it.has_batch(&self.config.kubernetes);
        let mut plan = Knobs::new();
        for (member, cgroup, limits) in members.iter().filter(|_| is_ours).flat_map(limited) {
            let mut set = |knob, value: String, amount: String| {
                let (workload, action) = (member.path.clone(), format!("limited it to {amount}"));
                let setting =
                    Setting { workload, value, action, evidence: "the pod's limits".into() };
                plan.insert((cgroup.clone(), knob), setting);
            };
            if limits.cpu > 0 {
                let cpus = format!("{:.2} CPUs", limits.cpu as f64 / 1e3);
                set(Knob::CpuLimit, Quota::NONE.at_most(limits.cpu).to_string(), cpus);
            }
            if limits.memory > 0 {
                // The kernel rounds it down to whole pages, which then meet it.
                let bytes = limits.memory;
                set(
                    Knob::MemoryLimit,
                    bytes.to_string(),
                    format!("{} of memory", format_bytes(bytes)),
                );
            }
        }
        if it.known.has_lent {
            let failed = actuator::apply_limits(&std::mem::take(&mut plan), &self.log);
            let worst = Health::of_parts(failed.iter().map(|(path, why)| (path.as_str(), why)));
            it.unlimited = worst.map(Health::into_degraded);
        } else {
            it.unlimited = None;
        }
        it.limits = plan;
    }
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

impl Kubernetes {
    pub(in crate::runtime) fn intentions(&self) -> impl Iterator<Item = Event> {
        let settings = self.limits.values();
        settings.map(|it| Event::action(format!("would have {}", it.action)).about(&it.workload))
    }
}
