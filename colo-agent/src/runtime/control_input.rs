//! What the engine tells the control loop.

use colo_core::model::{FeatureName, Health, cgroup};

use super::{control::ControlInput, engine::Engine};
use crate::kernel::file;

impl Engine {
    pub(super) fn control_input(&self) -> ControlInput {
        let root = self.hierarchies.unified.as_deref();
        let switches = [
            (FeatureName::Cpu, self.config.cpu.enabled),
            (FeatureName::Interference, self.config.interference.enabled),
            (FeatureName::Io, self.config.io.enabled),
            (FeatureName::Eviction, self.config.eviction.enabled),
            (FeatureName::Memory, self.config.memory.enabled),
            (FeatureName::Forecast, self.config.forecast.enabled),
        ];
        let off = switches
            .into_iter()
            .filter_map(|(feature, enabled)| Some((feature, self.why_off(feature, enabled)?)));
        ControlInput {
            config: self.config.clone(),
            own: self.own_workload(),
            members: self.members.clone(),
            io: self.io.watched.clone(),
            is_kubernetes: self.kubernetes.is_some(),
            kubepods: self.kubernetes.as_ref().zip(root).and_then(|(it, root)| it.kubepods(root)),
            pod_memory: self.kubernetes.as_ref().and_then(|it| it.pod_memory()),
            off: off.collect(),
            boost_off: self.why_switched_off(FeatureName::Cpu, self.config.cpu.enabled),
            root: self.hierarchies.root(),
            cpu_v1: self.hierarchies.cpu_v1.clone(),
            cpuset_v1: self.hierarchies.cpuset_v1.clone(),
        }
    }

    /// The path of the workload that holds the agent.
    pub(super) fn own_workload(&self) -> Option<String> {
        let membership = file::read("/proc/self/cgroup")?;
        let own = file::lines_after(&membership, "0::/").next()?;
        let mut around = [own].into_iter().chain(cgroup::ancestors(own));
        around.find(|path| self.members.get(path).is_some()).map(Into::into)
    }

    /// Why the operator wants a feature to change nothing, if so.
    pub(super) fn why_switched_off(&self, feature: FeatureName, enabled: bool) -> Option<Health> {
        if self.overrides.is_off(feature) {
            Some(Health::off("turned off by `colo off`", format!("run `colo on {feature}`")))
        } else if self.kubernetes.as_ref().is_some_and(|it| it.is_off()) {
            Some(Health::off("the node is labelled colo.dev/mode=off", "remove that label"))
        } else {
            let fix = format!("set `enabled = true` under [{feature}]");
            (!enabled).then(|| Health::off("the config disables it", fix))
        }
    }
}
