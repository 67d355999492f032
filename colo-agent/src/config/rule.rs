//! `[[workload]]`: which cgroups are batch.

use std::fmt;

use colo_common::units::{Class, Level};
use serde::{Serialize, Serializer};

use super::{ConfigError, Pattern, Section};

const MAX_RULES: usize = 1024;

/// Cgroups that must never be batch, with every ancestor, and what each holds.
const VITAL: [(&str, &str); 10] = [
    ("", "the whole machine"),
    ("init.scope", "PID 1"),
    ("system.slice", "sshd and the agent"),
    ("system.slice/ssh.service", "sshd"),
    ("system.slice/sshd.service", "sshd"),
    ("system.slice/colo-agent.service", "the agent"),
    ("system.slice/kubelet.service", "the kubelet"),
    ("system.slice/containerd.service", "the container runtime"),
    ("system.slice/crio.service", "the container runtime"),
    ("system.slice/docker.service", "the container runtime"),
];

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub selector: Selector,
    pub class: Class,
    /// Means nothing on an online rule.
    pub level: Level,
    /// Where the rule's header stands in the file.
    pub line: usize,
}

/// Only what the rule means, so that two layouts of the same settings serialise alike.
impl Serialize for Rule {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Meaning<'a> {
            #[serde(flatten)]
            selector: &'a Selector,
            class: Class,
            #[serde(skip_serializing_if = "Option::is_none")]
            level: Option<Level>,
        }
        Meaning { selector: &self.selector, class: self.class, level: self.batch_level() }
            .serialize(serializer)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Selector {
    Cgroup(Pattern),
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cgroup(pattern) => write!(f, "cgroup = \"{pattern}\""),
        }
    }
}

pub(super) fn read_all(sections: Vec<Section>) -> Result<Vec<Rule>, ConfigError> {
    if let Some(extra) = sections.get(MAX_RULES) {
        let problem = format!("more than the limit of {MAX_RULES} rules; use globs to merge them");
        return Err(ConfigError::at(extra.line(), problem));
    }
    let mut rules = Vec::new();
    for mut section in sections {
        let rule = Rule::read(&mut section)?;
        rule.check_after(&rules).map_err(|problem| section.error("cgroup", problem))?;
        rules.push(rule);
    }
    Ok(rules)
}

impl Rule {
    /// The level, where it means something.
    pub fn batch_level(&self) -> Option<Level> {
        (self.class == Class::Batch).then_some(self.level)
    }

    fn read(section: &mut Section) -> Result<Self, ConfigError> {
        let cgroup = section.get("cgroup")?;
        let class = section.get("class")?;
        let level: Option<Level> = section.get("level")?;
        // A misspelt key explains a missing one, so it is reported first.
        section.finish()?;

        let selector = cgroup.map(Selector::Cgroup).ok_or_else(|| {
            section.error("cgroup", "the rule selects nothing; add cgroup = \"PATH\"")
        })?;
        let class = match (class, level) {
            (Some(Class::Online), Some(_)) => {
                let problem = "only batch has levels; remove the level, or set class = \"batch\"";
                return Err(section.error("level", problem));
            }
            (None, None) => {
                let problem = "the rule has no class; add class = \"batch\" or class = \"online\"";
                return Err(section.error("cgroup", problem));
            }
            (Some(class), _) => class,
            (None, Some(_)) => Class::Batch,
        };
        Ok(Self { selector, class, level: level.unwrap_or_default(), line: section.line() })
    }

    fn matches(&self, path: &str) -> bool {
        match &self.selector {
            Selector::Cgroup(pattern) => pattern.matches(path),
        }
    }

    /// Checks the rule against those above it, which take precedence.
    fn check_after(&self, earlier: &[Self]) -> Result<(), String> {
        if let Some(twin) = earlier.iter().find(|rule| rule.selector == self.selector)
            && (twin.class, twin.level) != (self.class, self.level)
        {
            let line = twin.line;
            return Err(format!("the rule at line {line} gives it other settings; keep one"));
        }
        let covered = VITAL.iter().find(|(path, _)| {
            self.class == Class::Batch
                && self.matches(path)
                && !earlier.iter().any(|rule| rule.matches(path))
        });
        covered.map_or(Ok(()), |(path, holds)| {
            Err(format!(
                "this would make /{path} batch, which holds {holds}; name the batch jobs more \
                 narrowly, or give them a slice of their own, such as batch.slice"
            ))
        })
    }
}
