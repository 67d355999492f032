//! A part of a whole.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::UnitError;
use super::decimal::{Decimal, quotient};

/// Shares are kept in millionths.
const PERCENT: u64 = 10_000;
const WHOLE: u64 = 100 * PERCENT;

/// From 0 to 100%.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Share(u64);

impl Share {
    pub const ZERO: Self = Self(0);
    pub const WHOLE: Self = Self(WHOLE);

    /// More than 100 counts as 100.
    pub const fn percent(percent: u8) -> Self {
        if percent < 100 { Self(percent as u64 * PERCENT) } else { Self::WHOLE }
    }

    /// This share of `whole`, rounded down.
    pub const fn of(self, whole: u64) -> u64 {
        whole / WHOLE * self.0 + whole % WHOLE * self.0 / WHOLE
    }

    pub const fn fraction(self) -> f64 {
        self.0 as f64 / WHOLE as f64
    }

    pub(super) fn from_percent(number: Decimal) -> Result<Self, UnitError> {
        if number.times(PERCENT) > WHOLE {
            Err(UnitError::new("out of range; give a share from 0% to 100%"))
        } else if !number.is_exact_times(PERCENT) {
            Err(UnitError::new("too fine a share; use at most four decimal places"))
        } else {
            Ok(Self(number.times(PERCENT)))
        }
    }
}

impl FromStr for Share {
    type Err = UnitError;

    fn from_str(text: &str) -> Result<Self, UnitError> {
        match Decimal::split(text, "10%")? {
            (number, "%") => Self::from_percent(number),
            (number, "") if number.is_zero() => Ok(Self::ZERO),
            _ => Err(UnitError::new("a share needs a percent sign; write it like 10%")),
        }
    }
}

/// Exact, so it parses back to the same value.
impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}%", quotient(self.0, PERCENT)))
    }
}

as_text!(Share);
