//! CPU quotas.

use std::{fmt, str::FromStr};

/// The content of `cpu.max`, in microseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quota {
    /// `None` is unlimited.
    pub micros: Option<u64>,
    pub period: u64,
}

impl Quota {
    /// The least that the kernel takes.
    const MIN_MICROS: u64 = 1000;
    /// What a new cgroup has.
    pub const NONE: Self = Self { micros: None, period: 100_000 };

    pub fn millicores(self) -> Option<u64> {
        self.micros?.saturating_mul(1000).checked_div(self.period)
    }

    /// This quota, lowered to `millicores` unless it is lower already.
    pub fn at_most(self, millicores: u64) -> Self {
        let micros = (self.period.saturating_mul(millicores) / 1000).max(Self::MIN_MICROS);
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
