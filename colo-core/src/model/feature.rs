//! The parts of Colo that an operator can switch, and that `status` reports on.

use serde::{Deserialize, Serialize};

use super::Health;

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
