//! `[network]` and `[network.link.NAME]`.

use std::collections::BTreeMap;

use colo_common::units::{Bandwidth, Rate};
use serde::{Deserialize, Serialize};

use super::{
    ConfigError,
    reader::{Section, Value},
};
use crate::text::is_invisible;

/// The size of an interface name in the kernel, with its final NUL.
const IFNAMSIZ: usize = 16;
pub const MAX_INTERFACES: usize = 32;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Network {
    pub enabled: bool,
    /// `None` means those that carry a default route.
    #[serde(skip_deserializing)]
    pub interfaces: Option<Vec<String>>,
    #[serde(flatten, skip_deserializing)]
    pub limits: Limits,
    /// As written: what a link leaves out comes from `limits`.
    #[serde(skip_deserializing)]
    pub links: BTreeMap<String, Limits>,
}

impl Default for Network {
    fn default() -> Self {
        Self { enabled: true, interfaces: None, limits: Limits::default(), links: BTreeMap::new() }
    }
}

impl Network {
    pub(super) fn read(section: &mut Section) -> Result<Self, ConfigError> {
        let mut network: Self = section.take()?;
        network.interfaces =
            section.value("interfaces")?.as_ref().map(read_interfaces).transpose()?;
        network.limits = Limits::read(section, Limits::default())?;
        network.links = network.read_links(section, "network", network.limits)?;
        Ok(network)
    }

    /// The `link` subsections of the section `parent`, whose own limits are `shared`.
    pub(super) fn read_links(
        &self,
        section: &mut Section,
        parent: &str,
        shared: Limits,
    ) -> Result<BTreeMap<String, Limits>, ConfigError> {
        let mut links = BTreeMap::new();
        if let Some(sections) = section.value("link")? {
            for (name, value) in sections.section()?.entries() {
                check_interface_name(name).map_err(|problem| value.error(problem))?;
                if links.len() == MAX_INTERFACES {
                    return Err(too_many(&value));
                }
                links.insert(name.to_owned(), self.read_link(parent, name, &value, shared)?);
            }
        }
        Ok(links)
    }

    fn read_link(
        &self,
        parent: &str,
        name: &str,
        value: &Value,
        shared: Limits,
    ) -> Result<Limits, ConfigError> {
        let mut section = value.section().map_err(|_| {
            value.error(format!("expected a section for an interface: [{parent}.link.NAME]"))
        })?;
        if let Some((vlan, value)) = section.entries().find(|(key, _)| key.parse::<u16>().is_ok()) {
            let fix = format!("a name with a dot needs quotes: [{parent}.link.\"{name}.{vlan}\"]");
            return Err(value.error(fix));
        }
        if self.interfaces.as_ref().is_some_and(|names| !names.iter().any(|n| n == name)) {
            return Err(value.error("this would have no effect; add it to network.interfaces"));
        }
        let limits = Limits::read(&mut section, shared)?;
        section.finish()?;
        Ok(limits)
    }
}

fn read_interfaces(list: &Value) -> Result<Vec<String>, ConfigError> {
    let mut names = Vec::new();
    for item in list.items() {
        let name = item.convert(|name| check_interface_name(name).map(|()| name.to_owned()))?;
        if !names.contains(&name) {
            names.push(name);
        }
        if names.len() > MAX_INTERFACES {
            return Err(too_many(&item));
        }
    }
    if names.is_empty() {
        return Err(list.error(
            "the list is empty; remove the key to follow the default route, or set enabled = false",
        ));
    }
    Ok(names)
}

fn too_many(value: &Value) -> ConfigError {
    value.error(format!("more than the limit of {MAX_INTERFACES} interfaces; name only uplinks"))
}

/// Refuses what the kernel would not take as a name, and lists or globs posing as one.
pub fn check_interface_name(name: &str) -> Result<(), String> {
    let problem = if name.contains([',', ';', ' ', '*', '?']) {
        "not one interface's name; name each in full and by itself, as `ip link` shows it"
    } else if matches!(name, "" | "." | "..")
        || name
            .contains(|c| matches!(c, '/' | ':' | char::REPLACEMENT_CHARACTER) || is_invisible(c))
    {
        "not an interface name; write it as `ip link` shows it, such as eth0"
    } else if name.len() >= IFNAMSIZ {
        "an interface name has at most 15 bytes; use the one that `ip link` shows first"
    } else if name == "lo" {
        "loopback traffic is never paced; name an uplink"
    } else {
        return Ok(());
    };
    Err(problem.to_owned())
}

/// What batch may take of a link. `None` defers to the next, less specific source.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub capacity: Option<Rate>,
    pub batch_min: Option<Bandwidth>,
    pub batch_max: Option<Bandwidth>,
}

impl Limits {
    #[must_use]
    pub fn or(self, fallback: Self) -> Self {
        Self {
            capacity: self.capacity.or(fallback.capacity),
            batch_min: self.batch_min.or(fallback.batch_min),
            batch_max: self.batch_max.or(fallback.batch_max),
        }
    }

    pub fn floor(&self) -> Bandwidth {
        self.batch_min.unwrap_or(Bandwidth::percent(10))
    }

    pub fn ceiling(&self) -> Bandwidth {
        self.batch_max.unwrap_or(Bandwidth::WHOLE)
    }

    /// Refuses settings that contradict each other. The default floor contradicts nothing: it
    /// gives way to a lower ceiling.
    pub fn validate(&self) -> Result<(), String> {
        self.conflict().map_or(Ok(()), |(_, problem)| Err(problem))
    }

    /// The first contradiction, and the key to blame for it.
    fn conflict(&self) -> Option<(&'static str, String)> {
        let ceiling = self.ceiling();
        if ceiling.of(self.capacity) == Some(0) {
            let fix = "give it some bandwidth, such as 1%";
            return Some(("batch_max", format!("a batch_max of {ceiling} cuts batch off; {fix}")));
        }
        let floor = self.batch_min?;
        let (name, bound) = match self.capacity {
            Some(capacity) if floor.exceeds(capacity.into(), self.capacity) => {
                ("capacity", capacity.into())
            }
            _ if floor.exceeds(ceiling, self.capacity) => ("batch_max", ceiling),
            _ => return None,
        };
        let fix = format!("lower batch_min or raise {name}");
        Some(("batch_min", format!("batch_min ({floor}) is above {name} ({bound}); {fix}")))
    }

    /// Not derived: `Deserialize` is the stored form, in which a capacity is a bare number.
    pub(super) fn read(section: &mut Section, inherited: Self) -> Result<Self, ConfigError> {
        let limits = Self {
            capacity: section.get("capacity")?,
            batch_min: section.get("batch_min")?,
            batch_max: section.get("batch_max")?,
        };
        match limits.or(inherited).conflict() {
            Some((key, problem)) => Err(section.error(key, problem)),
            None => Ok(limits),
        }
    }
}
