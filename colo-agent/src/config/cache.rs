//! `[cache]`.

use serde::Serialize;

use super::{ConfigError, Section};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Cache {
    pub enabled: bool,
}

impl Default for Cache {
    fn default() -> Self {
        Self { enabled: true }
    }
}

impl Cache {
    pub(super) fn read(section: &mut Section) -> Result<Self, ConfigError> {
        Ok(Self { enabled: section.enabled()? })
    }
}
