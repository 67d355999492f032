//! What a rule selects: cgroups by path, systemd units by name, containers by name or label,
//! a user's logins, and cron's jobs.

use std::{collections::BTreeMap, fmt, str::FromStr};

use serde::{Serialize, Serializer};

use super::{ConfigError, Pattern, Section};
use crate::{
    model::{
        cgroup,
        jobs::{Place, USERS, cron_job},
    },
    text::is_invisible,
};

/// The unit types that have a cgroup.
const UNIT_TYPES: [&str; 6] = ["service", "scope", "slice", "socket", "mount", "swap"];
const TYPES_WITHOUT_CGROUP: [&str; 5] = ["timer", "target", "path", "device", "automount"];
const RUNTIME_DAEMONS: [&str; 4] = ["docker", "containerd", "podman", "crio"];
const MAX_LABEL_BYTES: usize = 4096;

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Selector {
    Cgroup(Pattern),
    Unit(Pattern),
    Container(Pattern),
    Label(Label),
    User(User),
    /// By the program that a job of cron's runs.
    Cron(Pattern),
}

/// A user's name or number.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(transparent)]
pub struct User {
    pub name: String,
    /// `None` until whoever read the config has looked the name up, or if there is no such user.
    #[serde(skip)]
    pub uid: Option<u32>,
}

/// What a container's runtime says of it.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Container {
    pub name: String,
    pub labels: BTreeMap<String, String>,
}

impl Selector {
    /// Every selector that the section gives, of which a rule needs exactly one.
    pub(super) fn read_all(section: &mut Section) -> Result<Vec<Self>, ConfigError> {
        let cgroup = section.get("cgroup")?.map(Self::Cgroup);
        let unit = section.value("unit")?.map(|value| value.convert(unit)).transpose()?;
        let named =
            section.value("container")?.map(|value| value.convert(container)).transpose()?;
        let label = section.get("label")?.map(Self::Label);
        let user = section.value("user")?.map(|value| value.convert(user)).transpose()?;
        let cron = section.value("cron")?.map(|value| value.convert(cron)).transpose()?;
        Ok([cgroup, unit, named, label, user, cron].into_iter().flatten().collect())
    }

    pub(super) fn key(&self) -> &'static str {
        match self {
            Self::Cgroup(_) => "cgroup",
            Self::Unit(_) => "unit",
            Self::Container(_) => "container",
            Self::Label(_) => "label",
            Self::User(_) => "user",
            Self::Cron(_) => "cron",
        }
    }

    pub fn needs_containers(&self) -> bool {
        matches!(self, Self::Container(_) | Self::Label(_))
    }

    /// Whether it can match a job that cron has started, once that is in a cgroup of its own.
    pub fn takes_cron_jobs(&self) -> bool {
        matches!(self, Self::User(_) | Self::Cron(_))
    }

    /// `container` is the one whose own cgroup `path` is, if any.
    pub fn matches(&self, path: &str, container: Option<&Container>) -> bool {
        match self {
            Self::Cgroup(pattern) => pattern.matches(path),
            Self::Unit(pattern) => unit_at(path).is_some_and(|unit| pattern.matches(unit)),
            Self::Container(pattern) => container.is_some_and(|it| pattern.matches(&it.name)),
            Self::Label(label) => container.is_some_and(|it| label.is_among(&it.labels)),
            Self::User(User { uid, .. }) => uid.is_some_and(|uid| {
                path == Place::UserSlice(uid).path()
                    || cron_job(path).is_some_and(|(user, _)| user.parse() == Ok(uid))
            }),
            Self::Cron(pattern) => {
                cron_job(path).is_some_and(|(_, program)| pattern.matches(program))
            }
        }
    }

    /// Whether a walk must go on below `path`, other than in search of containers.
    pub fn may_match_below(&self, path: &str) -> bool {
        match self {
            Self::Cgroup(pattern) => pattern.may_match_below(path),
            Self::Unit(_) => holds_units(path),
            Self::User(_) => path == USERS,
            Self::Container(_) | Self::Label(_) | Self::Cron(_) => false,
        }
    }

    /// Whether it names a container runtime's own unit, and nothing else.
    pub(super) fn names_only_a_daemon(&self) -> bool {
        let (Self::Cgroup(pattern) | Self::Unit(pattern)) = self else { return false };
        let text = pattern.to_string();
        let unit = text.strip_prefix("system.slice/").unwrap_or(&text);
        matches!(unit.split_once('.'), Some((stem, "service" | "socket")) if RUNTIME_DAEMONS.contains(&stem))
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value: &dyn fmt::Display = match self {
            Self::Cgroup(pattern)
            | Self::Unit(pattern)
            | Self::Container(pattern)
            | Self::Cron(pattern) => pattern,
            Self::User(user) => &user.name,
            Self::Label(label) => label,
        };
        write!(f, "{} = \"{value}\"", self.key())
    }
}

/// Whether a cgroup's name is that of a user's own systemd.
pub fn is_user_manager(name: &str) -> bool {
    name.starts_with("user@") && name.ends_with(".service")
}

/// Units sit in slices, or under a user's manager. What looks like one elsewhere is a container's.
fn holds_units(path: &str) -> bool {
    path.split('/').all(|name| name.is_empty() || name.ends_with(".slice") || is_user_manager(name))
}

fn unit_at(path: &str) -> Option<&str> {
    let name = cgroup::name(path);
    let is_unit = UNIT_TYPES.contains(&name.rsplit_once('.')?.1);
    // systemd puts `_` before a name that could clash with a kernel file, such as cpu.service.
    (is_unit && holds_units(cgroup::parent(path))).then(|| name.strip_prefix('_').unwrap_or(name))
}

fn unit(text: &str) -> Result<Selector, String> {
    let name = match text.rsplit_once('.') {
        _ if text.is_empty() || text.contains(['/', ' ']) => {
            return Err(
                "expected one unit's name, such as backup.service; a path goes in `cgroup`".into(),
            );
        }
        Some(("-", "slice")) => return Err("that is the whole machine; name a unit in it".into()),
        Some((stem, kind)) if TYPES_WITHOUT_CGROUP.contains(&kind) => {
            return Err(format!(
                "a {kind} runs nothing itself; name what it starts, such as {stem}.service"
            ));
        }
        Some((_, kind)) if UNIT_TYPES.contains(&kind) || kind.starts_with('{') => text.to_owned(),
        _ if text.ends_with('*') => text.to_owned(),
        _ => format!("{text}.service"),
    };
    // A template stands for all its instances.
    name.replace("@.", "@*.").parse().map(Selector::Unit)
}

fn container(text: &str) -> Result<Selector, String> {
    // `docker inspect` prints names with a leading slash.
    let name = text.strip_prefix('/').unwrap_or(text);
    if name.is_empty() || name.starts_with('.') || name.contains(['/', ':', '=', ' ']) {
        return Err("expected one container's name, as under NAMES in `docker ps`, not an image; \
                    a label goes in `label`"
            .into());
    }
    name.parse().map(Selector::Container)
}

fn user(text: &str) -> Result<Selector, String> {
    let is_allowed = |c: char| !is_invisible(c) && !" */:,".contains(c);
    if ["root", "0"].contains(&text) {
        Err("root's logins must never be slowed; start the work with `colo run`, or use `cron`"
            .into())
    } else if (1..=256).contains(&text.len()) && text.chars().all(is_allowed) {
        Ok(Selector::User(User { name: text.into(), uid: text.parse().ok() }))
    } else {
        Err("expected one user's name or number, with no glob; for all users, write cgroup = \"user.slice\"".into())
    }
}

fn cron(text: &str) -> Result<Selector, String> {
    if text.is_empty() || !text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.*?{},".contains(c))
    {
        return Err("expected the file name of the program or script, such as backup.sh, with no \
                    directory or arguments; \"*\" is every job"
            .into());
    }
    text.parse().map(Selector::Cron)
}

/// `key=value`, or `key` for any value.
#[derive(Clone, Debug, PartialEq)]
pub struct Label {
    key: String,
    value: Option<String>,
}

impl Label {
    fn is_among(&self, labels: &BTreeMap<String, String>) -> bool {
        let found = labels.get(&self.key);
        found.is_some_and(|found| self.value.as_ref().is_none_or(|value| value == found))
    }
}

impl FromStr for Label {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (key, value) = text.split_once('=').map_or((text, None), |(k, v)| (k, Some(v.trim())));
        let key = key.trim();
        if key.is_empty() || key.contains([' ', '*']) {
            Err("expected \"key=value\", or \"key\" for any value, with no glob")
        } else if value == Some("*") {
            Err("a label takes no glob; for any value, give the key alone")
        } else if text.contains(is_invisible) {
            Err("it holds an invisible character; retype it")
        } else if text.len() > MAX_LABEL_BYTES {
            Err("longer than the limit of 4096 bytes; use a shorter label")
        } else {
            Ok(Self { key: key.into(), value: value.map(Into::into) })
        }
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.key)?;
        self.value.iter().try_for_each(|value| write!(f, "={value}"))
    }
}

impl Serialize for Label {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
