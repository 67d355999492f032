//! The signs that a workload is being harmed. For each of them, higher is worse.

use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Signal {
    /// Cycles per instruction.
    Cpi,
    /// The share of the time in which some task was stalled, as are the next two.
    MemoryStall,
    IoStall,
    CpuStall,
}

impl Signal {
    /// The least rise that matters, however steady the application is.
    pub fn margin(self, mean: f64) -> f64 {
        match self {
            Self::Cpi => mean * 0.05,
            Self::MemoryStall | Self::IoStall | Self::CpuStall => 0.05,
        }
    }

    /// What to take as healthy until something has been learnt, if anything can be.
    pub fn presumed(self) -> Option<f64> {
        (self != Self::Cpi).then_some(0.0)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Cpi => "CPI",
            Self::MemoryStall => "memory stall",
            Self::IoStall => "IO stall",
            Self::CpuStall => "CPU stall",
        }
    }

    pub fn show(self, value: f64) -> String {
        if self == Self::Cpi { format!("{value:.2}") } else { format!("{:.1}%", value * 100.0) }
    }
}

/// One signal of one workload.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Source {
    pub workload: String,
    pub signal: Signal,
}

/// A signal's mean over the `span` that has just ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sample {
    pub value: f64,
    pub span: Duration,
}
