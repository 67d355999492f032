//! The limits of pods that ask for batch resources, which the kubelet knows nothing of.

use colo_common::{cluster::Amounts, units::format_bytes};

use super::Kubernetes;
use crate::{
    cgroup::Cgroup,
    daemon::engine::Engine,
    knob::{Knob, Knobs, Quota, Setting},
    report::{
        api::{FeatureName, Health},
        events::Event,
    },
    workload::{Member, Members},
};

/// The kernel keeps a memory limit in pages, and none is larger than this.
const PAGE: u64 = 64 << 10;

impl Engine {
    pub(in crate::daemon) fn reconcile_limits(&mut self, members: &Members) {
        let is_on = |feature| self.why_switched_off(feature, true).is_none();
        let mut plan = Knobs::new();
        for (member, cgroup, limits) in members.batch().flat_map(|(member, _)| limited(member)) {
            let mut set = |knob, value: String, amount: String| {
                let (workload, action) = (member.path.clone(), format!("limited it to {amount}"));
                let setting =
                    Setting { workload, value, action, evidence: "the pod's limits".into() };
                plan.insert((cgroup.clone(), knob), setting);
            };
            if limits.cpu > 0 && is_on(FeatureName::Cpu) {
                let cpus = format!("{:.2} CPUs", limits.cpu as f64 / 1e3);
                set(Knob::CpuLimit, Quota::NONE.at_most(limits.cpu).to_string(), cpus);
            }
            if limits.memory > 0 && is_on(FeatureName::Memory) {
                let bytes = limits.memory.next_multiple_of(PAGE);
                set(
                    Knob::MemoryLimit,
                    bytes.to_string(),
                    format!("{} of memory", format_bytes(bytes)),
                );
            }
        }
        let failed = self.enforcer.as_mut().map(|it| it.apply_limits(&plan)).unwrap_or_default();
        if let Some(it) = &mut self.kubernetes {
            let worst = Health::of_parts(failed.iter().map(|(path, why)| (path.as_str(), why)));
            (it.limits, it.unlimited) = (plan, worst.map(Health::into_degraded));
        }
    }
}

/// A pod's cgroup, and those of its containers that have limits of their own.
fn limited(member: &Member) -> Vec<(&Member, Cgroup, Amounts)> {
    let Some(pod) = &member.pod else { return Vec::new() };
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
    pub(in crate::daemon) fn intentions(&self) -> impl Iterator<Item = Event> {
        let settings = self.limits.values();
        settings.map(|it| Event::action(format!("would have {}", it.action)).about(&it.workload))
    }
}
