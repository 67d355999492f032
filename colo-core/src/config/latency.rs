//! `[latency]`: when requests are timed, and whose annotations may set an objective.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{ConfigError, Section};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Latency {
    pub enabled: bool,
    /// Whether requests are timed even with no batch and no objective.
    pub always: bool,
    /// The Kubernetes namespaces in which a pod's annotations count.
    pub namespaces: BTreeSet<String>,
}

impl Default for Latency {
    fn default() -> Self {
        Self { enabled: true, always: false, namespaces: BTreeSet::new() }
    }
}

impl Latency {
    pub(super) fn read(section: &mut Section) -> Result<Self, ConfigError> {
        let latency: Self = section.take()?;
        let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
        let is_name =
            |name: &String| (1..=63).contains(&name.len()) && name.chars().all(is_allowed);
        if !latency.namespaces.iter().all(is_name) {
            let fix = "list each namespace as kubectl shows it, in lower case and with no glob";
            return Err(section.error("namespaces", fix));
        }
        Ok(latency)
    }
}
