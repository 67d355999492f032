//! A length of time.

use std::{fmt, str::FromStr, time::Duration};

use serde::{Deserialize, Serialize};

use super::UnitError;
use super::decimal::Decimal;

/// Each unit's milliseconds and its spellings, longest unit first.
const UNITS: [(u64, &[&str]); 5] = [
    (86_400_000, &["d", "day", "days"]),
    (3_600_000, &["h", "hr", "hour", "hours"]),
    (60_000, &["m", "min", "mins", "minute", "minutes"]),
    (1000, &["s", "sec", "secs", "second", "seconds"]),
    (1, &["ms", "msec"]),
];
const MAX_MILLIS: u64 = 30 * 86_400_000;

/// From nothing to 30 days, in whole milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Span(u64);

impl Span {
    pub const fn seconds(seconds: u16) -> Self {
        Self(seconds as u64 * 1000)
    }

    pub const fn get(self) -> Duration {
        Duration::from_millis(self.0)
    }
}

impl FromStr for Span {
    type Err = UnitError;

    fn from_str(text: &str) -> Result<Self, UnitError> {
        let (number, unit) = Decimal::split(text, "30s")?;
        if unit.is_empty() && number.is_zero() {
            return Ok(Self(0));
        }
        let unit = unit.to_ascii_lowercase();
        let Some(&(millis, _)) = UNITS.iter().find(|(_, names)| names.contains(&&*unit)) else {
            return Err(UnitError::new("a time needs one unit: ms, s, m, h or d, as in 90s"));
        };
        if number.times(millis) > MAX_MILLIS {
            Err(UnitError::new("too long; give at most 30d"))
        } else if !number.is_exact_times(millis) {
            Err(UnitError::new("too fine a time; give whole milliseconds"))
        } else {
            Ok(Self(number.times(millis)))
        }
    }
}

/// Exact, so it parses back to the same value.
impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit = UNITS.iter().find(|(millis, _)| self.0 > 0 && self.0.is_multiple_of(*millis));
        f.pad(
            &unit.map_or("0s".into(), |(millis, names)| format!("{}{}", self.0 / millis, names[0])),
        )
    }
}

as_text!(Span);
