//! `[eviction]`.

use serde::Serialize;

use super::{ConfigError, Section};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Eviction {
    pub enabled: bool,
}

impl Default for Eviction {
    fn default() -> Self {
        Self { enabled: true }
    }
}

impl Eviction {
    pub(super) fn read(section: &mut Section) -> Result<Self, ConfigError> {
        Ok(Self { enabled: section.enabled()? })
    }
}
