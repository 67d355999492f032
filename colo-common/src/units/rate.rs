//! Bits a second.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::UnitError;
use super::decimal::{Decimal, quotient};

const PREFIXES: [(&str, u64); 5] =
    [("", 1), ("k", 1_000), ("M", 1_000_000), ("G", 1_000_000_000), ("T", 1_000_000_000_000)];
const BINARY_PREFIXES: [(&str, u64); 4] =
    [("Ki", 1 << 10), ("Mi", 1 << 20), ("Gi", 1 << 30), ("Ti", 1 << 40)];

/// A rate from 8 kbit to 10 Tbit a second.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "u64", into = "u64")]
pub struct Rate(u64);

impl Rate {
    pub const MIN: Self = Self(8_000);
    pub const MAX: Self = Self(10_000_000_000_000);

    pub const fn from_bps(bps: u64) -> Option<Self> {
        if Self::MIN.0 <= bps && bps <= Self::MAX.0 { Some(Self(bps)) } else { None }
    }

    pub const fn bps(self) -> u64 {
        self.0
    }

    pub(super) fn from_parts(number: Decimal, unit: &str) -> Result<Self, UnitError> {
        Self::try_from(number.times(bits_in(unit)?))
    }
}

/// How many bits a second one of `unit` stands for.
pub(super) fn bits_in(unit: &str) -> Result<u64, UnitError> {
    let unit: String = unit.split_whitespace().collect();
    match unit.as_str() {
        "" => return Err(UnitError::new("a rate needs a unit; write it like 100Mbit or 12MB/s")),
        "%" => return Err(UnitError::new("a share is not allowed here; give a rate, like 1Gbit")),
        _ => {}
    }
    let (prefix, scale, rest) = BINARY_PREFIXES
        .iter()
        .chain(PREFIXES.iter().rev())
        .find_map(|&(prefix, scale)| {
            let (head, rest) = unit.split_at_checked(prefix.len())?;
            head.eq_ignore_ascii_case(prefix).then_some((prefix, scale, rest))
        })
        .unwrap_or(("", 1, &unit));

    // A lone b or B tells bits from bytes only if the writer took care over letter case.
    let cased = unit.contains(char::is_uppercase) && unit.contains(char::is_lowercase);
    let lower = rest.to_ascii_lowercase();
    let per_second = ["/s", "/sec", "ps"].iter().find_map(|suffix| lower.strip_suffix(suffix));
    match per_second.unwrap_or(&lower) {
        "bit" | "bits" => Ok(scale),
        "byte" | "bytes" => Ok(scale * 8),
        "b" if cased && rest.starts_with("b/") => Ok(scale),
        "b" if cased && rest.starts_with("B/") => Ok(scale * 8),
        "b" | "" => Err(UnitError::new(format!(
            "the unit is ambiguous, as tools and people differ over it; \
             write {prefix}bit for bits a second, or {prefix}B/s for bytes a second"
        ))),
        _ => Err(UnitError::new(
            "unknown unit; use kbit, Mbit, Gbit or Tbit for bits a second, \
             or kB/s, MB/s or GB/s for bytes",
        )),
    }
}

/// The largest decimal prefix that `bps` fills.
fn prefix_for(bps: u64) -> (&'static str, u64) {
    PREFIXES.into_iter().rfind(|&(_, scale)| bps >= scale).unwrap_or(PREFIXES[0])
}

/// Any measured rate to three significant digits, such as `97.3 Mbit/s`.
pub fn format_bps(bps: u64) -> String {
    let step = 10_u64.pow(bps.max(1).ilog10().saturating_sub(2));
    let rounded = bps.saturating_add(step / 2) / step * step;
    let (prefix, scale) = prefix_for(rounded);
    format!("{} {prefix}bit/s", quotient(rounded, scale))
}

impl FromStr for Rate {
    type Err = UnitError;

    fn from_str(text: &str) -> Result<Self, UnitError> {
        let (number, unit) = Decimal::split(text, "100Mbit")?;
        Self::from_parts(number, unit)
    }
}

/// Exact, so it parses back to the same rate.
impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (prefix, scale) = prefix_for(self.0);
        f.pad(&format!("{}{prefix}bit", quotient(self.0, scale)))
    }
}

impl TryFrom<u64> for Rate {
    type Error = UnitError;

    fn try_from(bps: u64) -> Result<Self, UnitError> {
        Self::from_bps(bps).ok_or_else(|| {
            UnitError::new(format!("out of range; give a rate from {} to {}", Self::MIN, Self::MAX))
        })
    }
}

impl From<Rate> for u64 {
    fn from(rate: Rate) -> Self {
        rate.0
    }
}
