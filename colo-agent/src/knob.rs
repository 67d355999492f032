//! The cgroup files that Colo sets for a while and then gives back to their owners.

mod io;

use std::{collections::BTreeMap, fmt, str::FromStr};

use serde::{Deserialize, Serialize};

pub(crate) use self::io::{IoLimit, NO_MODEL, NO_QOS};
use crate::{cgroup::Cgroup, sense::disks::Device};

/// Values are text, exactly as the kernel shows them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Knob {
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
}

impl Knob {
    pub(crate) fn file(self) -> &'static str {
        match self {
            Self::Freeze => "cgroup.freeze",
            Self::Cpus => "cpuset.cpus",
            Self::Quota => "cpu.max",
            Self::Burst => "cpu.max.burst",
            Self::IoWeight => "io.weight",
            Self::IoMax(..) => "io.max",
            Self::CostModel(_) => "io.cost.model",
            Self::CostQos(_) => "io.cost.qos",
            Self::Low => "memory.low",
            Self::High => "memory.high",
        }
    }

    pub(crate) fn controller(self) -> &'static str {
        self.file().split('.').next().unwrap_or_default()
    }

    /// `None` if the cgroup is gone, or lacks the controller.
    pub(crate) fn read(self, cgroup: &Cgroup) -> Option<String> {
        cgroup.read(self.file()).filter(|_| cgroup.exists()).map(|text| self.value_in(text))
    }
}

/// What some policy wants a knob to be.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Setting {
    pub workload: String,
    pub value: String,
    /// The change in words, such as "confined it to CPUs 0-3".
    pub action: String,
    pub evidence: String,
}

/// One setting a file, so each file has one writer.
pub(crate) type Knobs = BTreeMap<(Cgroup, Knob), Setting>;

/// The content of `cpu.max`, in microseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Quota {
    /// `None` is unlimited.
    pub micros: Option<u64>,
    pub period: u64,
}

impl Quota {
    /// The least that the kernel takes.
    const MIN_MICROS: u64 = 1000;

    /// This quota, lowered to `millicores` unless it is lower already.
    pub(crate) fn at_most(self, millicores: u64) -> Self {
        let micros = (self.period * millicores / 1000).max(Self::MIN_MICROS);
        Self { micros: Some(self.micros.map_or(micros, |own| own.min(micros))), ..self }
    }
}

impl FromStr for Quota {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (micros, period) = text.split_once(' ').unwrap_or((text, ""));
        let micros = (micros != "max").then(|| micros.parse()).transpose()?;
        Ok(Self { micros, period: period.parse()? })
    }
}

impl fmt::Display for Quota {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.micros {
            Some(micros) => write!(f, "{micros} {}", self.period),
            None => write!(f, "max {}", self.period),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quota_is_only_ever_lowered_and_never_below_the_kernels_least() {
        let lowered = |text: &str, millicores| text.parse::<Quota>().unwrap().at_most(millicores);
        assert_eq!(lowered("max 100000", 250).to_string(), "25000 100000");
        assert_eq!(lowered("10000 100000", 250).to_string(), "10000 100000");
        assert_eq!(lowered("max 5000", 10).to_string(), "1000 5000");
    }
}
