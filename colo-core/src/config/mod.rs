//! The config file: read whole, checked whole, and refused with a line and a fix.
//!
//! A section is a struct that derives `Deserialize`, so a new key is a field and its default.
//! `de` has the attributes for ranges. A section has a `read` function only to check keys against
//! each other, or for tables whose keys are the user's own names.

mod cache;
mod cpu;
mod de;
mod drop_ins;
mod error;
mod eviction;
mod forecast;
mod ingress;
mod interference;
mod io;
mod jobs;
mod kubernetes;
mod latency;
mod memory;
mod metrics;
mod network;
mod nodes;
mod pattern;
mod reader;
mod rule;
mod selector;
mod source;
mod syntax;
mod workload_options;

use reader::Section;
use serde::Serialize;
use source::Source;
use toml::de::DeTable;

pub use cache::{ByLevel, Cache};
pub use cpu::{Cpu, Scheduler};
pub use drop_ins::File;
pub use error::ConfigError;
pub use eviction::Eviction;
pub use forecast::Forecast;
pub use forecast::miss_rate;
pub use ingress::Ingress;
pub use interference::Interference;
pub use io::{CostModel, Io};
pub use jobs::Jobs;
pub use kubernetes::{Kubernetes, Peer};
pub use latency::Latency;
pub use memory::Memory;
pub use metrics::Metrics;
pub use metrics::listen_address;
pub use network::{Limits, Network, check_interface_name};
pub use nodes::{Labels, NodeSelector};
pub use pattern::{Pattern, cgroup_path};
pub use rule::Rule;
pub use rule::SYSTEM_SERVICES;
pub use selector::{Container, Selector, is_user_manager};
pub use source::MAX_BYTES;
pub use workload_options::{Evict, WorkloadOptions};

pub const DEFAULT_PATH: &str = "/etc/colo/colo.toml";

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Config {
    pub network: Network,
    pub ingress: Ingress,
    pub cpu: Cpu,
    pub interference: Interference,
    pub latency: Latency,
    pub cache: Cache,
    pub io: Io,
    pub memory: Memory,
    pub forecast: Forecast,
    pub eviction: Eviction,
    pub jobs: Jobs,
    pub kubernetes: Kubernetes,
    pub metrics: Metrics,
    /// The selector of each `[[node]]` section.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<NodeSelector>,
    /// In the file's order: the first rule that matches a cgroup wins.
    pub workloads: Vec<Rule>,
    /// What the file asks for that is not applied, each with the fix.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

impl Config {
    /// Bytes that do not decode become U+FFFD: harmless in a comment, and refused in a value.
    pub fn decode(bytes: &[u8], labels: Option<&Labels>) -> Result<Self, ConfigError> {
        source::check_size(bytes.len())?;
        Self::parse_for(&encoding_rs::UTF_8.decode(bytes).0, labels)
    }

    pub fn parse(text: &str) -> Result<Self, ConfigError> {
        Self::parse_for(text, None)
    }

    /// Every override is checked, so that a file is good on all nodes or on none.
    pub fn parse_for(text: &str, labels: Option<&Labels>) -> Result<Self, ConfigError> {
        let source = Source::new(text)?;
        let document = syntax::parse(&source)?;
        let base = document.get_ref();
        let overrides = nodes::read_all(&mut Section::root(&source, base))?;
        let general = nodes::without(base, "node");
        // Rules are slow to read, so the general ones are not read again for each override.
        let (keys, config) = (nodes::without(&general, "workload"), Self::read(&source, &general)?);
        let mut own = None;
        for (selector, settings) in &overrides {
            let mut alone = keys.clone();
            nodes::apply(&mut alone, settings);
            rule::check_together(&Self::read(&source, &alone)?.workloads, &config.workloads)?;
            if labels.is_some_and(|labels| selector.matches(labels)) {
                nodes::apply(own.get_or_insert_with(|| general.clone()), settings);
            }
        }
        let config = own.map_or(Ok(config), |own| Self::read(&source, &own))?;
        let nodes = overrides.into_iter().map(|(selector, _)| selector).collect();
        Ok(Self { nodes, ..config })
    }

    fn read<'a>(source: &'a Source, table: &'a DeTable<'a>) -> Result<Self, ConfigError> {
        let mut root = Section::root(source, table);
        let network = root.section("network", Network::read)?;
        let ingress = root.section("ingress", |section| Ingress::read(section, &network))?;
        let mut config = Self {
            network,
            ingress,
            cpu: root.section("cpu", Section::take)?,
            interference: root.section("interference", Section::take)?,
            latency: root.section("latency", Latency::read)?,
            cache: root.section("cache", Section::take)?,
            io: root.section("io", Io::read)?,
            memory: root.section("memory", Memory::read)?,
            forecast: root.section("forecast", Section::take)?,
            eviction: root.section("eviction", Section::take)?,
            jobs: root.section("jobs", Section::take)?,
            kubernetes: root.section("kubernetes", Kubernetes::read)?,
            metrics: root.section("metrics", Section::take)?,
            ..Self::default()
        };
        (config.workloads, config.warnings) = rule::read_all(root.sections("workload")?)?;
        // Only so that a misspelling is told of it.
        root.value("node")?;
        root.finish()?;
        Ok(config)
    }
}

#[cfg(test)]
mod tests;
