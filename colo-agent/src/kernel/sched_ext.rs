//! Which sched_ext scheduler runs, and what Colo's own has counted.

use std::{
    collections::BTreeMap,
    ffi::CStr,
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use aya::maps::{Array, HashMap, MapData};
use colo_common::kernel::sched_ext::{Exit, Group, MAX_GROUPS, NAME, SCX_EXIT_UNREG};
use colo_core::{model::Throttled, snapshot::quota::Throttling};

use crate::kernel::file;

pub(crate) fn is_in_kernel() -> bool {
    file::read("/sys/kernel/sched_ext/state").is_some()
}

/// The name of the scheduler that has replaced the kernel's own, unless that is Colo's.
pub(crate) fn foreign_scheduler() -> Option<String> {
    file::read("/sys/kernel/sched_ext/state").filter(|state| state.trim() == "enabled")?;
    let name = file::read("/sys/kernel/sched_ext/root/ops").unwrap_or_default();
    (name.trim() != NAME).then(|| name.trim().into())
}

/// Why the kernel has unloaded the scheduler. `None` while it runs, or if Colo unloaded it.
pub(crate) fn ejection(exit: &Array<MapData, Exit>) -> Option<String> {
    let exit = exit.get(&0, 0).ok().filter(|exit| ![0, SCX_EXIT_UNREG].contains(&exit.kind))?;
    let texts = [&exit.reason[..], &exit.message]
        .map(|text| CStr::from_bytes_until_nul(text).unwrap_or_default().to_string_lossy());
    Some(texts.into_iter().filter(|text| !text.is_empty()).collect::<Vec<_>>().join(": "))
}

pub(crate) struct Maps {
    pub exit: Array<MapData, Exit>,
    pub groups: HashMap<MapData, u64, Group>,
}

/// One load of Colo's scheduler. A copy is cheap, and equals only the copies of the same load.
#[derive(Clone)]
pub(crate) struct Scheduler(Arc<Mutex<Maps>>);

impl PartialEq for Scheduler {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl fmt::Debug for Scheduler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Scheduler")
    }
}

impl Scheduler {
    pub(crate) fn new(maps: Maps) -> Self {
        Self(Arc::new(maps.into()))
    }

    pub(crate) fn maps(&self) -> MutexGuard<'_, Maps> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn is_running(&self) -> bool {
        self.maps().exit.get(&0, 0).is_ok_and(|exit| exit.kind == 0)
    }

    /// What `cpu.stat` would have counted of a cgroup's own quota, had the kernel enforced it.
    pub(crate) fn throttling(&self, cgroup: u64) -> Throttling {
        let runtime = self.maps().groups.get(&cgroup, 0).unwrap_or_default().runtime;
        Throttling {
            periods: runtime.throttles,
            micros: runtime.throttled_ns / 1000,
            bursts: runtime.bursts,
        }
    }

    /// By workload's cgroup id, for all the quotas that have held it.
    pub(crate) fn throttled(&self) -> BTreeMap<u64, Throttled> {
        let (mut all, maps) = (BTreeMap::<_, Throttled>::new(), self.maps());
        for (_, Group { runtime, workload, .. }) in
            maps.groups.iter().map_while(Result::ok).take(MAX_GROUPS)
        {
            if runtime.throttles > 0 {
                let sum = all.entry(workload).or_default();
                (sum.periods, sum.total_ns) =
                    (sum.periods + runtime.throttles, sum.total_ns + runtime.throttled_ns);
            }
        }
        all
    }
}
