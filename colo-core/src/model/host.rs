//! Host-wide settings.

use serde::{Deserialize, Serialize};

/// The names are keys of the journal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum HostKnob {
    /// The scheduler feature: `SIS_UTIL` or `NO_SIS_UTIL`.
    SisUtil,
    /// These two are lists of CPUs.
    WritebackCpus,
    KhugepagedCpus,
}

impl HostKnob {
    pub fn name(self) -> &'static str {
        match self {
            Self::SisUtil => "the scheduler feature SIS_UTIL",
            Self::WritebackCpus => "the CPUs of the writeback workqueue",
            Self::KhugepagedCpus => "the CPUs of khugepaged",
        }
    }
}
