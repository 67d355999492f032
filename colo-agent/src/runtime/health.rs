//! How each feature stands and what is amiss, and saying each of those once.

use std::collections::BTreeSet;

use colo_core::model::{Event, Feature, FeatureName, Health, State};
use sd_notify::NotifyState;

use super::{
    engine::{Engine, notify},
    kubernetes::Kubernetes,
};

impl Engine {
    /// Why a feature is to change nothing, if it is.
    pub(super) fn why_off(&self, feature: FeatureName, enabled: bool) -> Option<Health> {
        let fix = match self.kubernetes {
            Some(_) => "make the node lend: see `kubernetes`",
            None => "add a [[workload]] rule to the config, or use `colo run` or `colo class set`",
        };
        let idle =
            || (!self.armed).then(|| Health::off("nothing is batch, so nothing is changed", fix));
        self.why_switched_off(feature, enabled).or_else(idle)
    }

    pub(super) fn features(&self) -> Vec<Feature> {
        let own = [
            ("network", self.network.health()),
            ("ingress", self.network.ingress_health()),
            ("cpu", self.cpu.health.clone()),
            ("cache", self.cache.health()),
            ("io", self.report.io.iter().cloned().fold(self.io.health(), Health::or_worse)),
            ("memory", self.memory.health(self.report.memory.as_ref())),
            ("forecast", self.profiler.health()),
        ];
        let own =
            own.into_iter().chain(self.kubernetes.as_ref().map(|it| ("kubernetes", it.health())));
        let all = own
            .map(|(name, health)| Feature { name: name.into(), health })
            .chain(self.report.features.clone());
        let finish = |Feature { name, health }| {
            let health = self.unmanaged(&name).into_iter().fold(health, Health::or_worse);
            Feature { name, health: self.in_this_mode(health) }
        };
        all.map(finish).chain(self.exporter.feature()).collect()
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
            .chain(&self.inventory.warnings)
            .chain(&self.io.plan.warnings)
            .chain(&self.network.warnings);
        all.cloned()
            .chain(self.profiler.warnings())
            .chain(self.slice_warning())
            .chain(self.exporter.warning())
            .chain(self.not_undone())
            .collect()
    }

    pub(super) fn not_undone(&self) -> impl Iterator<Item = String> {
        self.problems
            .values()
            .flatten()
            .chain(&self.report.problems)
            .chain(&self.mode_problems)
            .cloned()
            .chain(self.cpu.not_lifted())
    }

    /// Logs each state, warning and, in a dry run, intention once, when it becomes true.
    pub(super) fn announce(&mut self) {
        let mut current = BTreeSet::new();
        let mut is_news =
            |text: &String| current.insert(text.clone()) && !self.announced.contains(text);
        let features = self.features();
        let states = features.iter().map(|f| format!("{} {}", f.name, f.health.state.as_str()));
        let states = states.collect::<Vec<_>>().join(", ");
        if is_news(&states) {
            notify(&[NotifyState::Status(&states)]);
        }
        for Feature { name, health } in features {
            let text = format!("{name} is {health}");
            if is_news(&text) {
                self.log.record(Event::state(text));
            }
        }
        for warning in self.warnings().into_iter().filter(&mut is_news) {
            self.log.record(Event::warning(warning));
        }
        if self.options.dry_run {
            for intention in self
                .cpu
                .intentions()
                .chain(self.network.intentions())
                .chain(self.cache.intentions())
                .chain(self.io.intentions())
                .chain(self.memory.intentions())
                .chain(self.kubernetes.iter().flat_map(Kubernetes::intentions))
            {
                if is_news(&intention.summary()) {
                    self.log.record(intention);
                }
            }
        }
        self.announced = current;
    }
}
