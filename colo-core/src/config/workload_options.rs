//! What a rule says of a workload beyond its class.

use std::{fmt, str::FromStr};

use colo_common::{
    kernel::Direction,
    units::{Class, Latency, Rate, Share, Slowdown},
};
use serde::{Deserialize, Serialize};

use super::{ConfigError, Section, de};
use crate::model::latency::Objective;

/// When a batch workload may be killed. A later variant allows more.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Evict {
    Never,
    /// Only when memory is running out.
    #[default]
    Memory,
    /// For interference too.
    Always,
}

impl FromStr for Evict {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let all = [Self::Never, Self::Memory, Self::Always];
        all.into_iter().find(|evict| text.eq_ignore_ascii_case(&evict.to_string())).ok_or(
            "expected memory (only when memory is running out), always (for interference too) \
             or never",
        )
    }
}

impl fmt::Display for Evict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// `None` is "not said", which takes the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct WorkloadOptions {
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "de::optional")]
    pub evict: Option<Evict>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub whole_cores: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "de::optional")]
    pub egress: Option<Rate>,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "de::optional")]
    pub ingress: Option<Rate>,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "de::optional")]
    pub slowdown: Option<Slowdown>,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "de::optional")]
    pub latency: Option<Latency>,
}

impl WorkloadOptions {
    pub fn evict(&self) -> Evict {
        self.evict.unwrap_or_default()
    }

    /// Whether this batch workload may be frozen.
    pub fn may_pause(&self) -> bool {
        self.pause.unwrap_or(true)
    }

    /// Whether this online workload wants the SMT siblings of its CPUs free of batch.
    pub fn wants_whole_cores(&self) -> bool {
        self.whole_cores.unwrap_or(false)
    }

    /// What this online workload's p99 is to be kept within.
    pub fn objective(&self) -> Option<Objective> {
        let slowdown = match self.slowdown {
            Some(Slowdown::AtMost(share)) => Some(share),
            Some(Slowdown::Any) | None => None,
        };
        (slowdown.is_some() || self.latency.is_some())
            .then_some(Objective { slowdown, latency: self.latency })
    }

    /// Whether batch answers for what it makes this online workload wait.
    pub fn is_protected(&self) -> bool {
        self.slowdown != Some(Slowdown::Any)
    }

    /// Whether this online workload's requests are timed.
    pub fn is_timed(&self) -> bool {
        self.is_protected() || self.latency.is_some()
    }

    /// How long this online workload may wait behind batch. The default tolerance of 2% is meant for
    /// a slowdown of 5%, and a looser objective raises it in proportion.
    pub fn tolerance(&self, general: Share) -> Share {
        let own = self.objective().and_then(|objective| objective.slowdown?.of(40).try_into().ok());
        own.map_or(general, |percent| general.max(Share::percent(percent)))
    }

    /// The most that this workload may send or receive.
    pub fn limit(&self, direction: Direction) -> Option<Rate> {
        [self.egress, self.ingress][direction as usize]
    }

    /// Takes what these leave unsaid from the workload around this one.
    pub fn or(self, outer: Self) -> Self {
        Self { evict: self.evict.or(outer.evict), pause: self.pause.or(outer.pause), ..self }
    }

    /// Refuses a key that would do nothing in a rule of this class.
    pub(super) fn check(&self, section: &Section, class: Class) -> Result<(), ConfigError> {
        let keys = [
            ("evict", self.evict.is_some(), Class::Batch),
            ("pause", self.pause.is_some(), Class::Batch),
            ("whole_cores", self.whole_cores.is_some(), Class::Online),
            ("slowdown", self.slowdown.is_some(), Class::Online),
            ("latency", self.latency.is_some(), Class::Online),
        ];
        keys.into_iter().filter(|(_, given, of)| *given && *of != class).try_for_each(
            |(key, _, of)| {
                Err(section.error(
                    key,
                    format!("it is only for {of} workloads; remove it, or set class = \"{of}\""),
                ))
            },
        )
    }
}
