//! The cgroup files that Colo sets for a while and then gives back to their owners.

mod io;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use self::io::{IoLimit, NO_MODEL, NO_QOS};
use crate::model::{Cgroup, Device, Quota};

/// Values are text, exactly as the kernel shows them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Knob {
    Freeze,
    Cpus,
    Quota,
    Burst,
    IoWeight,
    IoMax(Device, IoLimit),
    /// These two are the root's. The model sorts first, and so is set before it is used.
    CostModel(Device),
    CostQos(Device),
    Low,
    High,
    /// `cpu.max` and `memory.max`, as a pod's own limits. They are ceilings: a lower value stands.
    CpuLimit,
    MemoryLimit,
    /// The weight of a batch workload's parent.
    Weight,
    /// On cgroup v1, the same and a throttle.
    Shares,
    CfsQuota,
}

impl Knob {
    pub fn file(self) -> &'static str {
        match self {
            Self::Freeze => "cgroup.freeze",
            Self::Cpus => "cpuset.cpus",
            Self::Quota | Self::CpuLimit => "cpu.max",
            Self::Burst => "cpu.max.burst",
            Self::IoWeight => "io.weight",
            Self::IoMax(..) => "io.max",
            Self::CostModel(_) => "io.cost.model",
            Self::CostQos(_) => "io.cost.qos",
            Self::Low => "memory.low",
            Self::High => "memory.high",
            Self::MemoryLimit => "memory.max",
            Self::Weight => "cpu.weight",
            Self::Shares => "cpu.shares",
            Self::CfsQuota => "cpu.cfs_quota_us",
        }
    }

    pub fn controller(self) -> &'static str {
        self.file().split('.').next().unwrap_or_default()
    }

    pub fn is_limit(self) -> bool {
        matches!(self, Self::CpuLimit | Self::MemoryLimit)
    }

    /// Whether a file that holds `current` need not be written to give `wanted`. So a throttle,
    /// which lowers the same file as a limit, is left in force.
    pub fn is_met(self, current: &str, wanted: &str) -> bool {
        let amount = |text: &str| match self {
            Self::CpuLimit => text.parse::<Quota>().ok()?.millicores(),
            Self::MemoryLimit => text.parse().ok(),
            _ => None,
        };
        current == wanted || amount(current).zip(amount(wanted)).is_some_and(|(a, b)| a <= b)
    }

    /// Whether it moves every few seconds while it is held. Only its start and end are then events.
    pub fn is_restless(self) -> bool {
        matches!(self, Self::IoMax(..) | Self::High)
    }
}

/// What some policy wants a knob to be.
#[derive(Clone, Debug, PartialEq)]
pub struct Setting {
    pub workload: String,
    pub value: String,
    /// The change in words, such as "confined it to CPUs 0-3".
    pub action: String,
    pub evidence: String,
}

/// One setting a file, so each file has one writer.
pub type Knobs = BTreeMap<(Cgroup, Knob), Setting>;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_is_met_by_anything_lower_and_other_knobs_only_by_their_value() {
        for (current, is_met) in [("max 100000", false), ("1000 100000", true), ("900 1000", false)]
        {
            assert_eq!(Knob::CpuLimit.is_met(current, "50000 100000"), is_met, "{current}");
            assert!(!Knob::Quota.is_met(current, "50000 100000"));
        }
        assert!(
            Knob::MemoryLimit.is_met("4096", "8192") && !Knob::MemoryLimit.is_met("max", "8192")
        );
    }

    #[test]
    fn a_quota_is_only_ever_lowered_and_never_below_the_kernels_least() {
        let lowered = |text: &str, millicores| text.parse::<Quota>().unwrap().at_most(millicores);
        assert_eq!(lowered("max 100000", 250).to_string(), "25000 100000");
        assert_eq!(lowered("10000 100000", 250).to_string(), "10000 100000");
        assert_eq!(lowered("max 5000", 10).to_string(), "1000 5000");
    }
}
