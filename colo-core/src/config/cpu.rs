//! `[cpu]`.

use colo_common::units::Share;
use serde::{Deserialize, Deserializer, Serialize};

use super::de;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cpu {
    pub enabled: bool,
    pub scheduler: Scheduler,
    /// How much unused quota a throttled online workload may save up, as a share of that quota.
    pub burst: Share,
    /// The most by which its quota may be multiplied.
    #[serde(deserialize_with = "factor")]
    pub turbo: f64,
    /// The share of the node's CPUs, used by all but batch, at which raised quotas are taken back.
    #[serde(deserialize_with = "de::percent::<_, 10, 95>")]
    pub safe_load: Share,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scheduler {
    /// The kernel's own.
    Stock,
    /// Colo's, through sched_ext.
    Colo,
}

impl Default for Cpu {
    fn default() -> Self {
        Self {
            enabled: true,
            scheduler: Scheduler::Stock,
            burst: Share::ZERO,
            turbo: 1.0,
            safe_load: Share::percent(60),
        }
    }
}

impl Cpu {
    pub fn has_burst(&self) -> bool {
        self.burst > Share::ZERO
    }

    pub fn has_turbo(&self) -> bool {
        self.turbo > 1.0
    }
}

fn factor<'de, D: Deserializer<'de>>(value: D) -> Result<f64, D::Error> {
    de::with(value, |text| {
        let factor = text.strip_suffix(['x', 'X']).unwrap_or(text).parse().ok();
        let factor = factor.filter(|factor| (1.0..=10.0).contains(factor));
        factor.ok_or("expected a factor from 1 (off) to 10, such as 1.5")
    })
}

#[cfg(test)]
mod tests {
    use crate::config::Config;

    #[test]
    fn boosts_are_off_until_configured_and_have_limits() {
        let read = |keys: &str| Config::parse(&format!("[cpu]\n{keys}")).map(|config| config.cpu);
        assert!(read("").is_ok_and(|cpu| !cpu.has_burst() && !cpu.has_turbo()));
        assert_eq!(read("turbo = '1.5x'").unwrap(), read("turbo = 1.5").unwrap());
        for (keys, advice) in [
            ("scheduler = 'bpf'", "colo"),
            ("turbo = true", "a factor from 1"),
            ("turbo = 0.5", "a factor from 1"),
            ("turbo = nan", "a factor from 1"),
            ("turbo = 11", "to 10"),
            ("burst = '150%'", "to 100%"),
            ("safe_load = '100%'", "from 10% to 95%"),
        ] {
            let error = read(keys).unwrap_err().to_string();
            assert!(error.contains(advice), "{error}");
        }
    }
}
