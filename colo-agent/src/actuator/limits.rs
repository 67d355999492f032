//! Gives pods the limits that their authors asked for.
//!
//! A limit is the pod's own, as if the kubelet had set it. So it is not journalled, it is never
//! lifted, and it ends with the pod's cgroup.

use std::collections::BTreeMap;

use colo_core::model::{Event, Health};

use crate::{
    actuator::{PodLimits, cgroup::WriteCgroup},
    api::events::Log,
    kernel::{cgroup::ReadCgroup, knob_reader::Reader},
};

/// Lowers each file that is above its limit. Returns, by workload, what failed.
pub(super) fn apply_limits(limits: &PodLimits, log: &Log) -> BTreeMap<String, Health> {
    let mut failed = BTreeMap::new();
    for ((cgroup, knob), setting) in limits.knobs.iter().filter(|_| limits.are_binding) {
        let lower = || {
            let current = Reader::default().try_read(cgroup, *knob)?;
            if !current.is_some_and(|current| knob.is_met(&current, &setting.value)) {
                cgroup.set(*knob, &setting.value)?;
                let event = Event::action(&setting.action).because(&setting.evidence);
                log.record(event.about(&setting.workload));
            }
            anyhow::Ok(())
        };
        if let Err(error) = lower()
            && cgroup.exists()
        {
            failed.entry(setting.workload.clone()).or_insert(Health::failed(&error));
        }
    }
    failed
}
