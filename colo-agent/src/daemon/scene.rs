//! What the engine tells the control loop.

use super::{control::Scene, engine::Engine};
use crate::{
    cgroup::{self, Cgroup},
    report::api::{FeatureName, Health},
};

impl Engine {
    pub(super) fn scene(&self) -> Scene {
        let root = self.hierarchies.unified.as_deref();
        let members = self.members.clone();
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
        Scene {
            config: self.config.clone(),
            own: own_cgroup().and_then(|own| {
                let holders = members.iter().filter(|it| cgroup::is_within(&own, &it.path));
                Some(holders.last()?.path.clone())
            }),
            members,
            io: self.io.watched.clone(),
            is_kubernetes: self.kubernetes.is_some(),
            kubepods: self.kubernetes.as_ref().zip(root).and_then(|(it, root)| it.kubepods(root)),
            off: off.collect(),
            boost_off: self.why_switched_off(FeatureName::Cpu, self.config.cpu.enabled),
            root: root.and_then(|root| Cgroup::at(root.into())),
            hybrid: self.hierarchies.cpu_v1.is_some(),
        }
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

fn own_cgroup() -> Option<String> {
    let membership = std::fs::read_to_string("/proc/self/cgroup").ok()?;
    membership.lines().find_map(|line| line.strip_prefix("0::/")).map(Into::into)
}
