//! Drops what `colo class set` and `colo net limit` stored for a transient unit, once it has ended.

use std::collections::BTreeSet;

use colo_core::model::{Cgroup, Event, cgroup, jobs::Job};

use super::engine::Engine;
use crate::{
    kernel::{cgroup::ReadCgroup, systemd},
    overrides_file,
};

impl Engine {
    pub(super) fn drop_overrides_of_ended_units(&mut self) {
        let paths = self.overrides.classes.keys().chain(self.overrides.caps.keys());
        let (mut running, mut ended) = (BTreeSet::new(), BTreeSet::new());
        for path in paths {
            let exists = || self.hierarchies.roots().any(|it| Cgroup::at(it.join(path)).is_some());
            if let Some(record) = self
                .jobs
                .ledger
                .jobs
                .get(path)
                .filter(|_| !systemd::is_transient(cgroup::name(path)))
            {
                if record.ended.is_none() { &mut running } else { &mut ended }.insert(path.clone());
            } else if systemd::is_transient(cgroup::name(path)) {
                running.insert(path.clone());
            } else if self.transient_units.contains(path)
                || systemd::is_scope(path)
                || Job::at(path).is_some()
            {
                // The cgroup can outlast the unit's file by a moment.
                if exists() { &mut running } else { &mut ended }.insert(path.clone());
            }
        }
        self.transient_units = running;
        if ended.is_empty() {
            return;
        }
        self.overrides.classes.retain(|path, _| !ended.contains(path));
        self.overrides.caps.retain(|path, _| !ended.contains(path));
        if let Err(error) = overrides_file::save(&self.overrides, &self.options.state_dir) {
            tracing::warn!("{error:#}");
        }
        for path in ended {
            let event = Event::state("dropped what was set for it at run time").about(&path);
            self.log.record(event.because("it was a transient unit, and has ended"));
        }
    }
}
