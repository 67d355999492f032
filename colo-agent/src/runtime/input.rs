//! What the engine tells the controllers and the profiler.

use clap::ValueEnum;
use colo_core::{
    config::Scheduler,
    model::{FeatureName, Health},
    profile::application,
};

use super::engine::Engine;
use crate::{
    history::{ProfilerInput, Subject},
    input::Input,
    kernel::threads::workload_of,
};

impl Engine {
    pub(super) fn input(&self) -> Input {
        let features = FeatureName::value_variants().iter();
        let fix = match self.kubernetes {
            Some(_) => "make the node lend: see `kubernetes`",
            None => "add a [[workload]] rule to the config, or use `colo run` or `colo class set`",
        };
        let (config, mount) = (&self.config.kubernetes, self.hierarchies.unified.as_deref());
        Input {
            config: self.config.clone(),
            members: self.members.clone(),
            hierarchies: self.hierarchies.clone(),
            root: self.hierarchies.root(),
            switched_off: features
                .filter_map(|&feature| Some((feature, self.why_switched_off(feature)?)))
                .collect(),
            no_batch: (!self.armed)
                .then(|| Health::off("nothing is batch, so nothing is changed", fix)),
            is_any_off: self.overrides.is_any_off(),
            own: self.own_workload(),
            scheduler: self.slow.scheduler.clone(),
            awaits_scheduler: self.config.cpu.scheduler == Scheduler::Colo && !self.slow.has_run,
            io: self.slow.io.clone(),
            kubernetes: self.kubernetes.as_ref().map(|kubernetes| kubernetes.input(config, mount)),
        }
    }

    pub(super) fn profiler_input(&self) -> ProfilerInput {
        let (config, catalog) = (self.config.forecast.clone(), self.containers.current());
        let subjects = self.inventory.workloads.iter().map(|workload| {
            let container = catalog.name_of(&workload.path);
            Subject {
                path: workload.path.clone(),
                id: workload.id,
                application: workload.pod.as_deref().map_or_else(
                    || application::name(&workload.path, container),
                    application::of_pod,
                ),
                container: container.map(Into::into).or(workload.pod.as_ref().map(|it| it.title())),
                is_batch: workload.level.is_some(),
            }
        });
        ProfilerInput {
            off: self.why_switched_off(FeatureName::Forecast),
            subjects: subjects.collect(),
            config,
        }
    }

    /// The path of the workload that holds the agent.
    pub(super) fn own_workload(&self) -> Option<String> {
        workload_of("self", &self.members)
    }

    /// Why the operator wants a feature to change nothing, if so.
    pub(super) fn why_switched_off(&self, feature: FeatureName) -> Option<Health> {
        if self.overrides.is_off(feature) {
            Some(Health::off("turned off by `colo off`", format!("run `colo on {feature}`")))
        } else if self.kubernetes.as_ref().is_some_and(|it| it.is_off()) {
            Some(Health::off("the node is labelled colo.dev/mode=off", "remove that label"))
        } else {
            let fix = format!("set `enabled = true` under [{feature}]");
            (!feature.is_enabled_in(&self.config))
                .then(|| Health::off("the config disables it", fix))
        }
    }
}
