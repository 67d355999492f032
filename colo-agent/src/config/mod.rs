//! The config file: read whole, checked whole, and refused with a line and a fix.
//!
//! A section is a struct with a `read` function that takes its keys from a [`Section`]. The keys
//! it asks for are the keys that exist, so a new one needs a field and one line.

mod cache;
mod cpu;
mod error;
mod eviction;
mod forecast;
mod ingress;
mod interference;
mod io;
mod memory;
mod network;
mod pattern;
mod reader;
mod rule;
mod selector;
mod source;
mod syntax;
mod traits;

use std::path::Path;

use serde::Serialize;

pub use cache::{ByLevel, Cache};
pub use cpu::Cpu;
pub use error::ConfigError;
pub use eviction::Eviction;
pub use forecast::Forecast;
pub(crate) use forecast::miss_rate;
pub use ingress::Ingress;
pub use interference::Interference;
pub use io::{CostModel, Io};
pub use memory::Memory;
pub use network::{Limits, Network, check_interface_name};
pub use pattern::{Pattern, cgroup_path};
use reader::Section;
pub use rule::Rule;
pub use selector::{Container, Selector, is_user_manager};
use source::Source;
pub use traits::{Evict, Traits};

pub const DEFAULT_PATH: &str = "/etc/colo/colo.toml";

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Config {
    pub network: Network,
    pub ingress: Ingress,
    pub cpu: Cpu,
    pub interference: Interference,
    pub cache: Cache,
    pub io: Io,
    pub memory: Memory,
    pub forecast: Forecast,
    pub eviction: Eviction,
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
        let ingress = root.section("ingress", |section| Ingress::read(section, &network))?;
        let cpu = root.section("cpu", Cpu::read)?;
        let interference = root.section("interference", Interference::read)?;
        let cache = root.section("cache", Cache::read)?;
        let io = root.section("io", Io::read)?;
        let memory = root.section("memory", Memory::read)?;
        let forecast = root.section("forecast", Forecast::read)?;
        let eviction = root.section("eviction", Eviction::read)?;
        let (workloads, warnings) = rule::read_all(root.sections("workload")?)?;
        root.finish()?;
        Ok(Self {
            network,
            ingress,
            cpu,
            interference,
            cache,
            memory,
            io,
            forecast,
            eviction,
            workloads,
            warnings,
        })
    }
}

#[cfg(test)]
mod tests;
