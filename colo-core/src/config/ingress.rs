//! `[ingress]` and `[ingress.link.NAME]`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{ConfigError, Limits, Network, Section};

/// What batch may receive by the uplinks of `[network]`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ingress {
    pub enabled: bool,
    /// With no capacity here, a link has the one that it sends at.
    #[serde(flatten, skip_deserializing)]
    pub limits: Limits,
    /// As written: what a link leaves out comes from `limits`.
    #[serde(skip_deserializing)]
    pub links: BTreeMap<String, Limits>,
}

impl Default for Ingress {
    fn default() -> Self {
        Self { enabled: true, limits: Limits::default(), links: BTreeMap::new() }
    }
}

impl Ingress {
    pub(super) fn read(section: &mut Section, network: &Network) -> Result<Self, ConfigError> {
        let mut ingress: Self = section.take()?;
        ingress.limits = Limits::read(section, Limits::default())?;
        ingress.links = network.read_links(section, "ingress", ingress.limits)?;
        Ok(ingress)
    }

    /// The limits on an uplink that sends under `egress`.
    pub fn limits(&self, uplink: &str, egress: Limits) -> Limits {
        let own = self.links.get(uplink).copied().unwrap_or_default();
        own.or(self.limits).or(Limits { capacity: egress.capacity, ..Limits::default() })
    }
}
