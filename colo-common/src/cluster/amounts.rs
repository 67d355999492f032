//! CPU and memory, as Kubernetes writes and adds them.

use std::{
    collections::BTreeMap,
    iter::Sum,
    ops::{Add, Sub},
};

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use serde::{Deserialize, Serialize};

use super::names::{BATCH_CPU, BATCH_MEMORY};

/// Millicores and bytes. Arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Amounts {
    pub cpu: u64,
    pub memory: u64,
}

impl Amounts {
    pub fn is_zero(self) -> bool {
        self == Self::default()
    }

    /// Whether it has more of either than `other`.
    pub fn exceeds(self, other: Self) -> bool {
        self.cpu > other.cpu || self.memory > other.memory
    }

    /// Each resource on its own.
    pub fn zip(self, other: Self, merge: impl Fn(u64, u64) -> u64) -> Self {
        Self { cpu: merge(self.cpu, other.cpu), memory: merge(self.memory, other.memory) }
    }
}

impl Add for Amounts {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.zip(other, u64::saturating_add)
    }
}

impl Sub for Amounts {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.zip(other, u64::saturating_sub)
    }
}

impl Sum for Amounts {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), Add::add)
    }
}

/// A `ResourceList`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
pub struct Quantities(pub BTreeMap<String, Quantity>);

impl Quantities {
    /// `cpu` and `memory`. What is absent is 0.
    pub fn ordinary(&self) -> Amounts {
        Amounts { cpu: self.get("cpu", 3), memory: self.get("memory", 0) }
    }

    /// The batch resources. What is absent is 0.
    pub fn batch(&self) -> Amounts {
        Amounts { cpu: self.get(BATCH_CPU, 0), memory: self.get(BATCH_MEMORY, 0) }
    }

    fn get(&self, name: &str, scale: i32) -> u64 {
        self.0.get(name).and_then(|it| parse_quantity(&it.0, scale)).unwrap_or(0)
    }
}

/// The quantity times 10^`scale`, rounded up as Kubernetes does, and at most `i64::MAX`.
/// `None` if it is negative, or not a quantity.
pub fn parse_quantity(text: &str, scale: i32) -> Option<u64> {
    const MAX: u64 = u64::MAX >> 1;
    let text = text.strip_prefix('+').unwrap_or(text);
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, suffix) = text.split_at(end);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let decimal = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
    let binary = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
    let (tens, twos) = if let Some((_, at)) = decimal.iter().zip(-3..).find(|it| *it.0 == suffix) {
        (at * 3, 0)
    } else if let Some((_, at)) = binary.iter().zip(1..).find(|it| *it.0 == suffix) {
        (0, at * 10)
    } else {
        (suffix.strip_prefix(['e', 'E'])?.parse::<i16>().ok()?.into(), 0)
    };
    let tens: i32 = tens + scale - i32::try_from(fraction.len()).ok()?;
    let (value, power) =
        (digits.saturating_mul(1 << twos), 10_u128.saturating_pow(tens.unsigned_abs()));
    let value = if tens < 0 { value.div_ceil(power) } else { value.saturating_mul(power) };
    Some(u64::try_from(value).map_or(MAX, |value| value.min(MAX)))
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn quantities_read_as_kubernetes_reads_them() {
        let cases = [
            ("500m", 3, Some(500)),
            ("1.5", 3, Some(1500)),
            (".5", 3, Some(500)),
            ("100u", 3, Some(1)),
            ("2k", 0, Some(2000)),
            ("1.5Gi", 0, Some(3 << 29)),
            ("129e6", 0, Some(129_000_000)),
            ("1E", 0, Some(10_u64.pow(18))),
            ("1E3", 0, Some(1000)),
            ("1100m", 0, Some(2)),
            ("0e999", 0, Some(0)),
            ("9Ei", 0, Some(u64::MAX >> 1)),
            ("1e999", 3, Some(u64::MAX >> 1)),
        ];
        for (text, scale, value) in cases {
            assert_eq!(parse_quantity(text, scale), value, "{text}");
        }
        for text in ["", ".", "-1", "1K", "1mi", "1.2.3", "Gi", "1 Gi", "1e"] {
            assert_eq!(parse_quantity(text, 0), None, "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..<_>::default()
        })]

        #[test]
        fn every_spelling_of_an_amount_agrees(milli in 0..1_u64 << 40, junk in "[0-9.eEKMim+-]{0,50}") {
            let decimal = format!("{}.{:03}", milli / 1000, milli % 1000);
            for text in [format!("{milli}m"), format!("{milli}e-3"), decimal] {
                prop_assert_eq!(parse_quantity(&text, 3), Some(milli));
                prop_assert_eq!(parse_quantity(&text, 0), Some(milli.div_ceil(1000)));
            }
            prop_assert!(parse_quantity(&junk, 3) >= parse_quantity(&junk, 0));
        }
    }
}
