//! Who is protected, who borrows, and in which order borrowers yield.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::UnitError;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Class {
    /// Protected: never slowed or evicted.
    Online,
    /// Borrows what online leaves idle.
    Batch,
}

impl FromStr for Class {
    type Err = UnitError;

    fn from_str(text: &str) -> Result<Self, UnitError> {
        match text.trim().to_ascii_lowercase().as_str() {
            "online" => Ok(Self::Online),
            "batch" => Ok(Self::Batch),
            _ => Err(UnitError::new("unknown class; use batch (borrows) or online (is protected)")),
        }
    }
}

impl fmt::Display for Class {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Online => "online",
            Self::Batch => "batch",
        })
    }
}

/// A batch workload's rank, 1 to 5. Level 1 yields first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "u8", into = "u8")]
pub struct Level(u8);

impl Level {
    pub const fn new(level: u8) -> Option<Self> {
        if matches!(level, 1..=5) { Some(Self(level)) } else { None }
    }

    pub const fn get(self) -> u8 {
        self.0
    }
}

impl Default for Level {
    fn default() -> Self {
        Self(3)
    }
}

fn not_a_level() -> UnitError {
    UnitError::new("not a level; use a whole number from 1 (yields first) to 5")
}

impl FromStr for Level {
    type Err = UnitError;

    fn from_str(text: &str) -> Result<Self, UnitError> {
        let text = text.trim();
        text.strip_suffix(".0")
            .unwrap_or(text)
            .parse()
            .ok()
            .and_then(Self::new)
            .ok_or_else(not_a_level)
    }
}

impl fmt::Display for Level {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl TryFrom<u8> for Level {
    type Error = UnitError;

    fn try_from(level: u8) -> Result<Self, UnitError> {
        Self::new(level).ok_or_else(not_a_level)
    }
}

impl From<Level> for u8 {
    fn from(level: Level) -> Self {
        level.0
    }
}
