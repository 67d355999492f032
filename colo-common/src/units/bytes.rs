//! An amount of memory.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::{Share, UnitError, decimal::Decimal};

const BINARY: [(&str, u64); 4] =
    [("Ki", 1 << 10), ("Mi", 1 << 20), ("Gi", 1 << 30), ("Ti", 1 << 40)];
const DECIMAL: [(&str, u64); 4] =
    [("k", 1_000), ("M", 1_000_000), ("G", 1_000_000_000), ("T", 1_000_000_000_000)];

/// Up to 1 PiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Bytes(u64);

impl Bytes {
    const MAX: u64 = 1 << 50;

    pub const fn get(self) -> u64 {
        self.0
    }

    fn from_parts(number: Decimal, unit: &str) -> Result<Self, UnitError> {
        let prefix = unit.strip_suffix(['b', 'B']).unwrap_or(unit);
        let is = |(name, _): &(&str, u64)| prefix.eq_ignore_ascii_case(name);
        let scale = match (BINARY.into_iter().find(is), DECIMAL.into_iter().find(is)) {
            (Some((_, scale)), _) => scale,
            (_, Some((_, scale))) if prefix != unit => scale,
            // Powers of 1,024 to systemd, of 1,000 to Kubernetes, for which `m` is a thousandth.
            (_, Some((name, _))) => {
                return Err(UnitError::new(format!(
                    "the unit is ambiguous, as tools differ over it; write {}i for powers of \
                     1024, or {name}B for powers of 1000",
                    name.to_uppercase()
                )));
            }
            _ if unit.is_empty() && !number.is_zero() => {
                return Err(UnitError::new("a size needs a unit; write it like 512Mi or 2Gi"));
            }
            _ if prefix.is_empty() => 1,
            _ => return Err(UnitError::new("unknown unit; use Ki, Mi, Gi or Ti, or kB, MB, GB")),
        };
        let bytes = Some(number.times(scale)).filter(|bytes| *bytes <= Self::MAX);
        bytes.map(Self).ok_or_else(|| UnitError::new("out of range; give at most 1024Ti"))
    }
}

impl FromStr for Bytes {
    type Err = UnitError;

    fn from_str(text: &str) -> Result<Self, UnitError> {
        let (number, unit) = Decimal::split(text, "512Mi")?;
        Self::from_parts(number, unit)
    }
}

/// Exact, so it parses back to the same value.
impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fits = |(_, scale): &(&str, u64)| self.0 > 0 && self.0.is_multiple_of(*scale);
        let (unit, scale) = BINARY.into_iter().rfind(fits).unwrap_or(("B", 1));
        f.pad(&format!("{}{unit}", self.0 / scale))
    }
}

as_text!(Bytes);

/// Any measured size to about three significant digits, such as `1.46 GiB`.
pub fn format_bytes(bytes: u64) -> String {
    let Some((unit, scale)) = BINARY.into_iter().rfind(|(_, scale)| bytes >= *scale) else {
        return format!("{bytes} B");
    };
    let number = bytes as f64 / scale as f64;
    let places = usize::from(number < 99.95) + usize::from(number < 9.995);
    format!("{number:.places$} {unit}B")
}

/// A size, or a share of the machine's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Room {
    Bytes(Bytes),
    Share(Share),
}

impl Room {
    /// In bytes, and never more than `total`.
    pub fn of(self, total: u64) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.0.min(total),
            Self::Share(share) => share.of(total),
        }
    }
}

impl FromStr for Room {
    type Err = UnitError;

    fn from_str(text: &str) -> Result<Self, UnitError> {
        match Decimal::split(text, "10% or 512Mi")? {
            (number, "%") => Share::from_percent(number).map(Self::Share),
            (number, unit) => Bytes::from_parts(number, unit).map(Self::Bytes),
        }
    }
}

impl fmt::Display for Room {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bytes(bytes) => bytes.fmt(f),
            Self::Share(share) => share.fmt(f),
        }
    }
}

as_text!(Room);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_reads_in_any_case_unless_tools_differ_over_it() {
        let read = |text: &str| text.parse::<Bytes>().map(Bytes::get).map_err(|it| it.to_string());
        for text in ["512Mi", "512 MiB", "512mib", "0.5Gi", "0,5 GI", "536870912B"] {
            assert_eq!(read(text), Ok(512 << 20), "{text}");
        }
        assert_eq!(
            [read("2GB"), read("2gb"), read("0")],
            [2_000_000_000, 2_000_000_000, 0].map(Ok)
        );
        for (text, fix) in [("512M", "Mi"), ("512m", "MB"), ("512", "unit"), ("2000Ti", "range")] {
            assert!(read(text).unwrap_err().contains(fix), "{text}");
        }
        assert_eq!("10%".parse::<Room>().unwrap().of(1000), 100);
        assert_eq!("1Gi".parse::<Room>().unwrap().of(1000), 1000);
    }

    #[test]
    fn every_size_is_written_so_that_it_reads_back() {
        let sizes = (0..50).flat_map(|power| [0, 1, 3, 1000].map(|it: u64| it << power));
        for size in sizes.filter(|size| *size <= Bytes::MAX).map(Bytes) {
            assert_eq!(size.to_string().parse(), Ok(size));
        }
        let shown = [512, 1536, 150 << 20, 1500 << 20].map(format_bytes);
        assert_eq!(shown, ["512 B", "1.50 KiB", "150 MiB", "1.46 GiB"]);
    }
}
