//! What `colo off`, `colo class` and `colo net` have changed. It outranks the config, and is stored.

mod caps;

use std::collections::{BTreeMap, BTreeSet};

use clap::ValueEnum;
use colo_common::units::Level;
use serde::{Deserialize, Serialize};

pub use self::caps::{Cap, Caps};
use crate::{
    config::{CostModel, Limits, Network},
    model::FeatureName,
};

pub const MAX_CLASSES: usize = 1024;
pub const MAX_CAPS: usize = 1024;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Overrides {
    /// By cgroup path: a batch level, or `None` for online.
    pub classes: BTreeMap<String, Option<Level>>,
    pub all_links: Limits,
    pub links: BTreeMap<String, Limits>,
    /// By cgroup path.
    pub caps: BTreeMap<String, Caps>,
    /// By disk name, each with the identity of the disk that was measured.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub models: BTreeMap<String, (CostModel, String)>,
    /// Covers features that a later version adds, too.
    all_off: bool,
    off: BTreeSet<FeatureName>,
}

impl Overrides {
    /// The limits in force on an uplink: run time before config, and the particular before the general.
    pub fn limits(&self, config: &Network, uplink: &str) -> Limits {
        let own = |links: &BTreeMap<String, Limits>| links.get(uplink).copied().unwrap_or_default();
        own(&self.links).or(self.all_links).or(own(&config.links)).or(config.limits)
    }

    pub fn is_off(&self, feature: FeatureName) -> bool {
        self.all_off || self.off.contains(&feature)
    }

    /// Whether the stored file has this feature's name.
    pub fn names(&self, feature: FeatureName) -> bool {
        self.off.contains(&feature)
    }

    pub fn is_any_off(&self) -> bool {
        self.all_off || !self.off.is_empty()
    }

    /// With no feature, switches them all.
    pub fn switch(&mut self, feature: Option<FeatureName>, off: bool) {
        match feature {
            None => (self.all_off, self.off) = (off, BTreeSet::new()),
            Some(feature) if off => self.off.extend((!self.all_off).then_some(feature)),
            Some(feature) => {
                let others =
                    FeatureName::value_variants().iter().filter(|other| **other != feature);
                self.off = others.copied().filter(|other| self.is_off(*other)).collect();
                self.all_off = false;
            }
        }
    }

    /// Each override, as the command that makes it.
    pub fn describe(&self) -> Vec<String> {
        let classes = self.classes.iter().map(|(cgroup, level)| class_command(cgroup, *level));
        let links = self.links.iter().map(|(name, limits)| (Some(name.as_str()), limits));
        let links = [(None, &self.all_links)].into_iter().chain(links);
        let links = links.filter(|(_, limits)| **limits != Limits::default());
        let off = self.off.iter().map(|feature| format!("colo off {feature}"));
        let off = self.all_off.then(|| "colo off".into()).into_iter().chain(off);
        let links = links.map(|(name, limits)| net_command(name, limits));
        let caps = self.caps.iter().map(|(cgroup, caps)| limit_command(cgroup, *caps));
        let models = self.models.iter().map(|(disk, (model, _))| model_command(disk, *model));
        off.chain(classes).chain(links).chain(caps).chain(models).collect()
    }
}

pub fn class_command(cgroup: &str, level: Option<Level>) -> String {
    let cgroup = shell_word(cgroup);
    match level {
        Some(level) => format!("colo class set {cgroup} batch --level {level}"),
        None => format!("colo class set {cgroup} online"),
    }
}

pub fn net_command(interface: Option<&str>, limits: &Limits) -> String {
    let words = [
        Some("colo net set".into()),
        interface.map(shell_word),
        limits.capacity.map(|rate| format!("--capacity {}", shell_word(&rate.to_string()))),
        limits.batch_min.map(|rate| format!("--batch-min {}", shell_word(&rate.to_string()))),
        limits.batch_max.map(|rate| format!("--batch-max {}", shell_word(&rate.to_string()))),
    ];
    words.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

pub fn limit_command(cgroup: &str, caps: Caps) -> String {
    let flag =
        |name, cap: Option<Cap>| cap.map(|cap| format!(" --{name} {cap}")).unwrap_or_default();
    let (egress, ingress) = (flag("egress", caps.egress), flag("ingress", caps.ingress));
    format!("colo net limit {}{egress}{ingress}", shell_word(cgroup))
}

pub fn model_command(disk: &str, model: CostModel) -> String {
    format!("colo io measure --write # {} {model}", shell_word(disk))
}

/// Quotes a name, so that a command that holds it is safe to paste.
pub fn shell_word(word: &str) -> String {
    let safe = |c: char| c.is_ascii_alphanumeric() || "/._-@%:".contains(c);
    if !word.is_empty() && word.chars().all(safe) {
        word.into()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    #[test]
    fn run_time_outranks_config_key_by_key() {
        let text = "[network]\ncapacity = '1Gbit'\nbatch_min = '5%'\n\
                    [network.link.eth1]\ncapacity = '2Gbit'\nbatch_max = '50%'";
        let config = Config::parse(text).unwrap().network;
        let all_links = Limits { batch_max: "40%".parse().ok(), ..Limits::default() };
        let overrides = Overrides { all_links, ..Overrides::default() };
        let want = Limits {
            capacity: "2Gbit".parse().ok(),
            batch_min: "5%".parse().ok(),
            batch_max: "40%".parse().ok(),
        };
        assert_eq!(overrides.limits(&config, "eth1"), want);
        assert_eq!(overrides.limits(&config, "eth0").capacity, "1Gbit".parse().ok());
    }

    #[test]
    fn one_feature_can_be_turned_on_after_all_were_turned_off() {
        let mut overrides = Overrides::default();
        overrides.switch(None, true);
        assert_eq!(overrides.describe(), ["colo off"]);
        overrides.switch(Some(FeatureName::Cpu), false);
        assert!(overrides.is_off(FeatureName::Network) && !overrides.is_off(FeatureName::Cpu));
        overrides.switch(None, false);
        assert_eq!(overrides, Overrides::default());
    }

    #[test]
    fn a_name_stays_text_in_a_command() {
        assert_eq!(class_command("a; rm 'b'", None), r"colo class set 'a; rm '\''b'\''' online");
    }
}
