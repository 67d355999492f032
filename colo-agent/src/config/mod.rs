//! The config file: read whole, checked whole, and refused with a line and a fix.
//!
//! A section is a struct with a `read` function that takes its keys from a [`Section`]. The keys
//! it asks for are the keys that exist, so a new one needs a field and one line.

mod error;
mod network;
mod pattern;
mod reader;
mod rule;
mod selector;
mod source;
mod syntax;

use std::path::Path;

use serde::Serialize;

pub use error::ConfigError;
pub use network::{Limits, Network, check_interface_name};
pub use pattern::{Pattern, cgroup_path};
use reader::Section;
pub use rule::Rule;
pub use selector::{Container, Selector, is_user_manager};
use source::Source;

pub const DEFAULT_PATH: &str = "/etc/colo/colo.toml";

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Config {
    pub network: Network,
    pub cpu: Cpu,
    /// In the file's order: the first rule that matches a cgroup wins.
    pub workloads: Vec<Rule>,
    /// What the file asks for that is not applied, each with the fix.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

impl Config {
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        source::read(path).and_then(|text| Self::parse(&text)).map_err(|error| error.in_file(path))
    }

    pub fn parse(text: &str) -> Result<Self, ConfigError> {
        let source = Source::new(text)?;
        let document = syntax::parse(&source)?;
        let mut root = Section::root(&source, document.get_ref());
        let network = root.section("network", Network::read)?;
        let cpu = root.section("cpu", Cpu::read)?;
        let (workloads, warnings) = rule::read_all(root.sections("workload")?)?;
        root.finish()?;
        Ok(Self { network, cpu, workloads, warnings })
    }
}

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
    fn read(section: &mut Section) -> Result<Self, ConfigError> {
        Ok(Self { enabled: section.enabled()? })
    }
}

#[cfg(test)]
mod tests;
