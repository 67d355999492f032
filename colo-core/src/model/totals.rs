//! Totals that the agent reads from the kernel, and reports. Their field names are shown in JSON.

use std::ops::AddAssign;

use colo_common::kernel::delay::{self, BUCKETS};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ByClass<T> {
    pub online: T,
    pub batch: T,
}

/// How long a workload's threads have waited for a CPU since the agent began to measure, by what
/// kept them waiting.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Delay {
    pub batch: Waits,
    pub online: Waits,
    pub quota: Waits,
    pub migrations: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Waits {
    pub total_ns: u64,
    /// Each wait is counted once, under its main cause. Entry `i` counts those shorter than
    /// 1024 * 2^i ns that no earlier entry does, and the last counts the rest.
    pub histogram: [u64; BUCKETS],
}

impl AddAssign<delay::Waits> for Waits {
    fn add_assign(&mut self, one_cpu: delay::Waits) {
        self.total_ns += one_cpu.total_ns;
        self.histogram.iter_mut().zip(one_cpu.histogram).for_each(|(sum, count)| *sum += count);
    }
}

/// Totals since this agent began to count, and the rate over the last second or two.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Traffic {
    pub bytes: u64,
    pub packets: u64,
    pub marks: u64,
    pub drops: u64,
    pub rate_bps: u64,
}

impl AddAssign<colo_common::kernel::Counters> for Traffic {
    fn add_assign(&mut self, one_cpu: colo_common::kernel::Counters) {
        self.bytes += one_cpu.bytes;
        self.packets += one_cpu.packets;
        self.marks += one_cpu.marks;
        self.drops += one_cpu.drops;
    }
}

/// How often quotas have stopped a workload under Colo's scheduler, and for how long.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Throttled {
    pub periods: u64,
    pub total_ns: u64,
}
