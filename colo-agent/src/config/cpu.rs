//! `[cpu]`.

use serde::Serialize;

use super::{ConfigError, Section};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Cpu {
    pub enabled: bool,
}

impl Default for Cpu {
    fn default() -> Self {
        Self { enabled: true }
    }
}

impl Cpu {
    pub(super) fn read(section: &mut Section) -> Result<Self, ConfigError> {
        Ok(Self { enabled: section.enabled()? })
    }
}
