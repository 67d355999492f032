//! `[jobs]`: what users other than root may run.

use serde::{Deserialize, Deserializer, Serialize};

use super::de;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Jobs {
    /// How many each may have at once, running or waiting.
    #[serde(deserialize_with = "count")]
    pub per_user: usize,
}

impl Default for Jobs {
    fn default() -> Self {
        Self { per_user: 16 }
    }
}

fn count<'de, D: Deserializer<'de>>(value: D) -> Result<usize, D::Error> {
    let usage = "expected a whole number from 0 to 256";
    de::with(value, |text| text.parse().ok().filter(|count| *count <= 256).ok_or(usage))
}
