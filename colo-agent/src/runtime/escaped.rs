//! Takes `SCHED_IDLE` and batch's OOM score from the processes that were forked out of batch.

use colo_core::model::Members;

use super::engine::Engine;

impl Engine {
    /// Runs before a workload that has ended is forgotten, as its originals are needed.
    pub(super) fn release_escaped(&mut self, members: &Members) {
        let earlier = std::mem::replace(&mut self.ranked, members.clone());
        let Some((escaped, enforcer)) = self.report.escaped.as_ref().zip(self.enforcer.as_ref())
        else {
            return;
        };
        escaped.for_each(|pid, origin| {
            let mut batch = earlier.batch().chain(members.batch());
            let origin = batch.find(|(it, _)| it.cgroup.id == origin);
            origin.is_none_or(|(it, _)| enforcer.release_escaped(pid, &it.path).is_ok())
        });
    }
}
