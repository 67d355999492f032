//! The answer to `Request::Usage`: what each class has used, at one moment.
//!
//! A total never falls while one agent runs, whoever comes and goes, so a rate is the difference of
//! two snapshots over that of their `seconds`. Totals start at the first snapshot that anyone asks
//! for. Online is all that is not batch: the kernel too, and whatever is in no workload.

use colo_core::{
    model::{ByClass, Delay},
    policy::lend::Outlook,
};
use serde::{Deserialize, Serialize};

use super::protocol::LinkReport;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    /// The agent's. Totals from different agents do not compare.
    pub pid: u32,
    /// When it was taken, on the monotonic clock. Who asks again too soon gets the same snapshot.
    pub seconds: f64,
    pub cpus: usize,
    pub memory_capacity_bytes: u64,
    /// How many there are now.
    pub workloads: ByClass<usize>,
    /// A total.
    pub cpu_seconds: ByClass<f64>,
    /// The working set now.
    pub memory_bytes: ByClass<u64>,
    /// Totals. The IO of a batch cgroup that lacks the io controller passes for online.
    pub disk_read_bytes: ByClass<u64>,
    pub disk_written_bytes: ByClass<u64>,
    /// `None` without PSI.
    pub pressure: Option<ByClass<Stalls>>,
    /// The total of all online workloads' waits for a CPU. `None` while the probe is off.
    pub delay: Option<Delay>,
    /// As in `colo net show`: capacities, and totals each way. A link's totals start again when its
    /// pacing does.
    pub links: Vec<LinkReport>,
    /// What is held of the L3 cache now. `None` unless resctrl monitors it.
    pub cache_bytes: Option<ByClass<u64>>,
    /// What can be lent. `None` while there is no forecast.
    pub outlook: Option<Outlook>,
}

/// Totals of the time in which some task waited for each resource. From one snapshot to the next
/// each grows by the stall of the class's worst-off workload, so its rate is between 0 and 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Stalls {
    pub cpu_seconds: f64,
    pub memory_seconds: f64,
    pub disk_seconds: f64,
}
