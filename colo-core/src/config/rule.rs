//! `[[workload]]`: which cgroups are batch.

use colo_common::units::{Class, Level};
use serde::{Serialize, Serializer};

use super::{ConfigError, Section, Selector, WorkloadOptions};

pub(super) const MAX_RULES: usize = 1024;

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

/// Every service waits for these. They stay online, whatever a rule says.
pub const SYSTEM_SERVICES: [(&str, &str); 4] = [
    ("system.slice/systemd-journald.service", "journald"),
    ("system.slice/systemd-logind.service", "logind"),
    ("system.slice/dbus.service", "the system bus"),
    ("system.slice/dbus-broker.service", "the system bus"),
];

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub selector: Selector,
    pub class: Class,
    /// Means nothing on an online rule.
    pub level: Level,
    pub options: WorkloadOptions,
    /// Where the rule's header stands in the file.
    pub line: usize,
    /// The name of the drop-in that holds it, if the main file does not.
    pub file: Option<String>,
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
            #[serde(flatten)]
            options: WorkloadOptions,
        }
        Meaning {
            selector: &self.selector,
            class: self.class,
            level: self.batch_level(),
            options: self.options,
        }
        .serialize(serializer)
    }
}

/// The rules to apply, and a warning for each that is left out.
pub(super) fn read_all(sections: Vec<Section>) -> Result<(Vec<Rule>, Vec<String>), ConfigError> {
    if let Some(extra) = sections.get(MAX_RULES) {
        return Err(ConfigError::at(extra.line(), too_many()));
    }
    let (mut rules, mut warnings) = (Vec::new(), Vec::new());
    for mut section in sections {
        let rule = Rule::read(&mut section)?;
        if rule.class == Class::Batch && rule.selector.names_only_a_daemon() {
            warnings.push(format!(
                "the rule on line {} ({}) is not applied: it matches only the runtime's daemon, \
                 and the containers are not in that cgroup. Select them with container = \"NAME\" \
                 or label = \"KEY=VALUE\", or start them with --cgroup-parent=colo.slice",
                rule.line, rule.selector
            ));
            continue;
        }
        rule.check_after(&rules).map_err(|problem| section.error(rule.selector.key(), problem))?;
        warnings.extend(rule.first_to_claim(&SYSTEM_SERVICES, &rules).map(|(path, holds)| {
            format!(
                "the rule on line {} ({}) matches {path}, which holds {holds} and stays online: \
                 name the batch jobs more narrowly",
                rule.line, rule.selector
            )
        }));
        rules.push(rule);
    }
    Ok((rules, warnings))
}

/// Checks a `[[node]]` section's own rules with the general ones, which follow them.
pub(super) fn check_together(own: &[Rule], general: &[Rule]) -> Result<(), ConfigError> {
    for (count, rule) in (own.len()..).zip(general) {
        let checked = if count < MAX_RULES { rule.check_twin(own) } else { Err(too_many()) };
        checked.map_err(|problem| ConfigError::at(rule.line, problem))?;
    }
    Ok(())
}

pub(super) fn too_many() -> String {
    format!("more than the limit of {MAX_RULES} rules; use globs to merge them")
}

impl Rule {
    /// The level, where it means something.
    pub fn batch_level(&self) -> Option<Level> {
        (self.class == Class::Batch).then_some(self.level)
    }

    pub fn describe(&self) -> String {
        let file = String::from_iter(self.file.iter().map(|file| format!(" of {file}")));
        format!("the rule on line {}{file}", self.line)
    }

    fn read(section: &mut Section) -> Result<Self, ConfigError> {
        let mut selectors = Selector::read_all(section)?.into_iter();
        let class = section.get("class")?;
        let level: Option<Level> = section.get("level")?;
        let options: WorkloadOptions = section.take()?;
        // A misspelt key explains a missing one, so it is reported first.
        section.finish()?;

        let selector = selectors.next().ok_or_else(|| {
            let fix = "add cgroup = \"PATH\", or one of unit, container, label, user and cron";
            section.error("cgroup", format!("the rule selects nothing; {fix}"))
        })?;
        if let Some(second) = selectors.next() {
            let problem = format!("the rule also has {selector}; keep one, or write two rules");
            return Err(section.error(second.key(), problem));
        }
        let class = match (class, level) {
            (Some(Class::Online), Some(_)) => {
                let problem = "only batch has levels; remove the level, or set class = \"batch\"";
                return Err(section.error("level", problem));
            }
            (None, None) if options.slowdown.is_some() || options.latency.is_some() => {
                Class::Online
            }
            (None, None) => {
                let problem = "the rule has no class; add class = \"batch\" or class = \"online\"";
                return Err(section.error(selector.key(), problem));
            }
            (Some(class), _) => class,
            (None, Some(_)) => Class::Batch,
        };
        options.check(section, class)?;
        Ok(Self {
            selector,
            class,
            level: level.unwrap_or_default(),
            options,
            line: section.line(),
            file: None,
        })
    }

    fn check_twin(&self, earlier: &[Self]) -> Result<(), String> {
        if let Some(twin) = earlier.iter().find(|rule| rule.selector == self.selector)
            && (twin.class, twin.level, twin.options) != (self.class, self.level, self.options)
        {
            let line = twin.line;
            return Err(format!("the rule at line {line} gives it other settings; keep one"));
        }
        Ok(())
    }

    /// Those of `cgroups` that it makes batch, with no earlier rule for them.
    fn first_to_claim<'a>(
        &self,
        cgroups: &'a [(&'a str, &'a str)],
        earlier: &[Self],
    ) -> impl Iterator<Item = &'a (&'a str, &'a str)> {
        cgroups.iter().filter(|(path, _)| {
            self.class == Class::Batch
                && self.selector.matches(path, None)
                && !earlier.iter().any(|rule| rule.selector.matches(path, None))
        })
    }

    /// Checks the rule against those above it, which take precedence.
    fn check_after(&self, earlier: &[Self]) -> Result<(), String> {
        self.check_twin(earlier)?;
        self.first_to_claim(&VITAL, earlier).next().map_or(Ok(()), |(path, holds)| {
            Err(format!(
                "this would make /{path} batch, which holds {holds}; name the batch jobs more \
                 narrowly, or give them a slice of their own, such as batch.slice"
            ))
        })
    }
}
