//! Workloads' own limits: who has one, and `colo net limit`.

use std::collections::BTreeMap;

use colo_common::kernel::Direction;
use colo_core::{
    config,
    model::{
        Event, State, cgroup,
        overrides::{self, Caps, MAX_CAPS, shell_word},
    },
    policy::limits,
};

use super::{commands::Outcome, engine::Engine};
use crate::api::server::Caller;

impl Engine {
    pub(super) fn find_tenants(&mut self) {
        let mut listed = BTreeMap::new();
        let find = |path: &str| {
            let parent = cgroup::parent(path);
            let children =
                listed.entry(parent.to_owned()).or_insert_with(|| self.tree.list(parent));
            children.get(cgroup::name(path)).copied()
        };
        let found = limits::tenants(&self.inventory.workloads, &self.overrides.caps, find);
        self.are_tenants_new |= std::mem::replace(&mut self.tenants, found) != self.tenants;
    }

    pub(super) fn set_caps(&mut self, workload: &str, caps: Caps, caller: Caller) -> Outcome {
        let stored = config::cgroup_path(workload)
            .ok()
            .filter(|path| self.overrides.caps.contains_key(path));
        let path = stored.map_or_else(|| self.find_workload(workload), Ok)?;
        let mut overrides = self.overrides.clone();
        let own = overrides.caps.entry(path.clone()).or_default();
        *own = caps.or(*own);
        if overrides.caps.len() > MAX_CAPS {
            return Err(format!(
                "{MAX_CAPS} cgroups already have limits set at run time: drop some with `colo net \
                 reset --workload`, or use a rule with a glob"
            )
            .into());
        }
        let event = Event::command(overrides::limit_command(&path, caps)).about(&path);
        self.commit(overrides, event, caller)?;
        let features = [(Direction::Egress, "network"), (Direction::Ingress, "ingress")];
        let notes = features.into_iter().filter_map(|(direction, name)| {
            let health = caps.rate(direction).map(|_| self.health_of(name))?;
            (health.state != State::Enforced).then(|| format!("{name} is {health}"))
        });
        Ok(notes.collect())
    }

    pub(super) fn reset_caps(&mut self, workload: &str, caller: Caller) -> Outcome {
        let path = self.find_stored(workload, self.overrides.caps.keys())?;
        let mut overrides = self.overrides.clone();
        if overrides.caps.remove(&path).is_none() {
            return Ok(vec![format!("{path} had no limit set at run time")]);
        }
        let command = format!("colo net reset --workload {}", shell_word(&path));
        self.commit(overrides, Event::command(command).about(&path), caller)?;
        Ok(Vec::new())
    }
}
