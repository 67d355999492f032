//! How each feature stands and what is amiss, and saying each of those once.

use std::collections::{BTreeMap, BTreeSet};

use colo_core::model::{Event, Feature, Health, State};
use sd_notify::NotifyState;

use super::{
    engine::{Engine, notify},
    kubernetes::Kubernetes,
};
use crate::controllers::Summary;

impl Engine {
    /// Of all the controllers, and of the runtime's own parts.
    fn summary(&self) -> Summary {
        let (mut summary, fast) = (Summary::of(&self.controllers), &self.report.summary);
        summary.add("memory", self.residence.clone());
        summary.add("forecast", self.profiler.health());
        fast.features.iter().for_each(|Feature { name, health }| summary.add(name, health.clone()));
        let limits = summary.features.extract_if(.., |feature| feature.name == "kubernetes").next();
        if let Some(kubernetes) = &self.kubernetes {
            summary.add("kubernetes", kubernetes.health(limits.map(|feature| feature.health)));
        }
        summary.warnings.extend_from_slice(&fast.warnings);
        summary.not_undone.extend_from_slice(&fast.not_undone);
        summary
    }

    pub(super) fn health_of(&self, name: &str) -> Health {
        let feature = self.features().into_iter().find(|feature| feature.name == name);
        feature.map_or(Health::ENFORCED, |feature| feature.health)
    }

    /// How well one batch workload yields the CPU.
    pub(super) fn rank_health(&self, workload: &str) -> Health {
        let own = self.slow.ranks.get(workload).map(|health| self.in_this_mode(health.clone()));
        own.unwrap_or_else(|| self.health_of("cpu"))
    }

    pub(super) fn features(&self) -> Vec<Feature> {
        let finish = |Feature { name, health }| {
            let health = self.unmanaged(&name).into_iter().fold(health, Health::or_worse);
            Feature { name, health: self.in_this_mode(health) }
        };
        self.summary().features.into_iter().map(finish).chain(self.exporter.feature()).collect()
    }

    /// Why a feature does not cover all the work on the node.
    fn unmanaged(&self, feature: &str) -> Option<Health> {
        let unnamed = self.tree.unmanaged.as_ref().map(|why| Health::degraded(why, "rename it"));
        let in_root = || {
            let service = self.service_in_root.as_ref()?;
            Some(Health::degraded(
                format!("{service} is in the root cgroup, where it cannot be protected"),
                "move it into a cgroup of its own",
            ))
        };
        match feature {
            "cpu" => unnamed,
            "interference" | "memory" => unnamed.or_else(in_root),
            _ => None,
        }
    }

    /// In a dry run nothing is enforced, and no report may say that it is.
    pub(super) fn in_this_mode(&self, health: Health) -> Health {
        if !self.options.dry_run || health.state > State::Degraded {
            return health;
        }
        let fix = self.kubernetes.as_ref().and_then(Kubernetes::dry_run_fix);
        let reason = health.reason.map(|reason| format!(": {reason}")).unwrap_or_default();
        Health::off(
            format!("this is a dry run; it would be {}{reason}", health.state.as_str()),
            health.fix.unwrap_or(fix.unwrap_or("start the agent without --dry-run").into()),
        )
    }

    pub(super) fn warnings(&self) -> Vec<String> {
        let refused =
            self.inventory.refused.iter().chain(&self.inventory.split).map(|(_, why)| why);
        let all = self
            .bad_config
            .iter()
            .chain(&self.config.warnings)
            .chain(refused)
            .chain(&self.inventory.warnings);
        all.cloned()
            .chain(self.summary().warnings)
            .chain(self.profiler.warnings())
            .chain(self.exporter.warning())
            .chain(self.not_undone())
            .collect()
    }

    pub(super) fn not_undone(&self) -> impl Iterator<Item = String> {
        self.actuator.problems().chain(&self.mode_problem).cloned().chain(self.summary().not_undone)
    }

    /// The features by state, in one line.
    pub(super) fn states(&self) -> String {
        let mut by_state = BTreeMap::<_, Vec<_>>::new();
        self.features().into_iter().for_each(|feature| {
            by_state.entry(feature.health.state).or_default().push(feature.name)
        });
        Vec::from_iter(
            by_state
                .iter()
                .map(|(state, names)| format!("{}: {}", state.as_str(), names.join(", "))),
        )
        .join("; ")
    }

    /// Logs each state and warning once, when it becomes true. The first states are logged as one line.
    pub(super) fn announce(&mut self) {
        let mut current = BTreeSet::new();
        let mut is_news =
            |text: &String| current.insert(text.clone()) && !self.announced.contains(text);
        let (features, states) = (self.features(), self.states());
        if is_news(&states) {
            notify(&[NotifyState::Status(&states)]);
        }
        for Feature { name, health } in features {
            let text = format!("{name} is {health}");
            match is_news(&text) {
                true if self.announced.is_empty() => self.log.record_quietly(Event::state(text)),
                true => self.log.record(Event::state(text)),
                false => {}
            }
        }
        for warning in self.warnings().into_iter().filter(&mut is_news) {
            self.log.record(Event::warning(warning));
        }
        self.announced = current;
    }
}
