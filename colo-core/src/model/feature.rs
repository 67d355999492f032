//! The parts of Colo that an operator can switch, and that `status` reports on.

use serde::{Deserialize, Serialize};

use super::Health;
use crate::config::Config;

/// What can be turned off by itself. Each has a config section of the same name.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum FeatureName {
    Network,
    Ingress,
    Cpu,
    Interference,
    Cache,
    Eviction,
    Memory,
    Io,
    Forecast,
    Latency,
}

impl FeatureName {
    pub fn is_enabled_in(self, config: &Config) -> bool {
        match self {
            Self::Network => config.network.enabled,
            Self::Ingress => config.ingress.enabled,
            Self::Cpu => config.cpu.enabled,
            Self::Interference => config.interference.enabled,
            Self::Cache => config.cache.enabled,
            Self::Eviction => config.eviction.enabled,
            Self::Memory => config.memory.enabled,
            Self::Io => config.io.enabled,
            Self::Forecast => config.forecast.enabled,
            Self::Latency => config.latency.enabled,
        }
    }
}

impl std::fmt::Display for FeatureName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// A feature in `status`, or a check in `doctor`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Feature {
    pub name: String,
    #[serde(flatten)]
    pub health: Health,
}

impl Feature {
    pub fn new(name: impl Into<String>, health: Health) -> Self {
        Self { name: name.into(), health }
    }
}
