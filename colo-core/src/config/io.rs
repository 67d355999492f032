//! `[io]`.

use std::{collections::BTreeMap, fmt, str::FromStr};

use colo_common::units::{Rate, Share};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{ConfigError, Section, de};

const MAX_MODELS: usize = 256;
/// The kernel's `DISK_NAME_LEN`, less the terminator.
const MAX_NAME: usize = 31;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Io {
    pub enabled: bool,
    /// How far batch may raise the latency of a disk that online work is using.
    #[serde(deserialize_with = "de::percent::<_, 1, 100>")]
    pub tolerance: Share,
    /// What batch keeps of each disk, in each direction.
    #[serde(deserialize_with = "floor")]
    pub batch_min: Rate,
    /// By disk name: the cost model with which to turn `io.cost` on.
    #[serde(skip_deserializing)]
    pub models: BTreeMap<String, CostModel>,
}

impl Default for Io {
    fn default() -> Self {
        Self {
            enabled: true,
            tolerance: Share::percent(10),
            batch_min: bytes_a_second(1_000_000),
            models: BTreeMap::new(),
        }
    }
}

fn bytes_a_second(bytes: u64) -> Rate {
    Rate::from_bps(bytes * 8).unwrap_or(Rate::MIN)
}

/// A starved task can hold a lock that online work needs.
fn floor<'de, D: Deserializer<'de>>(value: D) -> Result<Rate, D::Error> {
    de::within(value, bytes_a_second(100_000)..=Rate::MAX)
}

impl Io {
    /// `batch_min`, in bytes a second.
    pub fn floor(&self) -> u64 {
        self.batch_min.bps() / 8
    }

    pub(super) fn read(section: &mut Section) -> Result<Self, ConfigError> {
        let mut io: Self = section.take()?;
        let Some(models) = section.value("models")? else { return Ok(io) };
        for (name, value) in models.section()?.entries() {
            let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_!".contains(c);
            if !(1..=MAX_NAME).contains(&name.len()) || !name.chars().all(is_plain) {
                return Err(value.error("name a disk as /sys/block does, such as sda or nvme0n1"));
            }
            if io.models.len() == MAX_MODELS {
                return Err(value.error(format!("too many disks; give at most {MAX_MODELS}")));
            }
            io.models.insert(name.to_owned(), value.convert(str::parse)?);
        }
        Ok(io)
    }
}

/// What each kind of IO costs a disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CostModel {
    /// The kernel's guess, from the kind of disk.
    Builtin,
    /// In the order of [`Self::KEYS`].
    Linear([u64; 6]),
}

impl CostModel {
    const KEYS: [&str; 6] = ["rbps", "rseqiops", "rrandiops", "wbps", "wseqiops", "wrandiops"];
    const MAX: u64 = 1_000_000_000_000;
}

impl FromStr for CostModel {
    type Err = String;

    /// Takes a line as the kernel's tools print it. Its device number may not last, so is ignored.
    fn from_str(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("builtin") {
            return Ok(Self::Builtin);
        }
        let usage = || format!("expected \"builtin\", or \"{}=N\"", Self::KEYS.join("=N "));
        let mut figures = [0; 6];
        for word in text.split_whitespace() {
            if ["ctrl=user", "model=linear"].contains(&word)
                || word.parse::<crate::model::Device>().is_ok()
            {
                continue;
            }
            let (key, figure) = word.split_once('=').ok_or_else(usage)?;
            let index = Self::KEYS.iter().position(|known| *known == key).ok_or_else(usage)?;
            if figures[index] != 0 {
                return Err(format!("{key} is given twice; keep one"));
            }
            let figure = figure.parse().ok().filter(|it| (1..=Self::MAX).contains(it));
            figures[index] = figure
                .ok_or_else(|| format!("{key} must be a whole number from 1 to {}", Self::MAX))?;
        }
        match figures.iter().position(|figure| *figure == 0) {
            Some(index) => Err(format!("{} is missing; {}", Self::KEYS[index], usage())),
            None => Ok(Self::Linear(figures)),
        }
    }
}

impl fmt::Display for CostModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self::Linear(figures) = self else { return f.write_str("builtin") };
        let words = Self::KEYS.iter().zip(figures).map(|(key, figure)| format!("{key}={figure}"));
        f.write_str(&words.collect::<Vec<_>>().join(" "))
    }
}

impl Serialize for CostModel {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for CostModel {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::config::Config;

    #[test]
    fn mistakes_are_refused_with_the_fix() {
        for (keys, advice) in [
            ("tolerance = '0%'", "from 1% to 100%"),
            ("batch_min = '10kB/s'", "out of range"),
            ("batch_min = '10%'", "give a rate"),
            ("models = 'builtin'", "expected a section"),
            ("models.'/dev/sda' = 'builtin'", "as /sys/block does"),
            ("models.sda = 'fast'", "rbps=N rseqiops=N"),
            ("models.sda = 'rbps=1'", "rseqiops is missing"),
            ("models.sda = 'rbps=0'", "from 1 to"),
            ("models.sda = 'rbps=1 rbps=2'", "given twice"),
        ] {
            let error = Config::parse(&format!("[io]\n{keys}")).unwrap_err().to_string();
            assert!(error.contains(advice), "{error}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_model_reads_back_as_the_kernel_shows_it(
            figures in proptest::array::uniform6(1..=CostModel::MAX),
        ) {
            let model = CostModel::Linear(figures);
            let text = format!("[io.models]\nsda = '8:0 ctrl=user model=linear {model}'");
            prop_assert_eq!(Config::parse(&text).unwrap().io.models["sda"], model);
        }
    }
}
