//! How well a feature works, with the reason and the fix.

use std::{collections::BTreeMap, io};

use serde::{Deserialize, Serialize};

/// How well a feature works. Later variants are worse, but for `Off`, which is by choice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Enforced,
    Degraded,
    Unsupported,
    Off,
}

impl State {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Enforced => "enforced",
            Self::Degraded => "degraded",
            Self::Unsupported => "unsupported",
            Self::Off => "off",
        }
    }
}

/// A state with its reason. Anything but `Enforced` can only be made with a fix.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Health {
    pub state: State,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fix: Option<String>,
}

impl Health {
    pub const ENFORCED: Self = Self { state: State::Enforced, reason: None, fix: None };

    pub fn enforced(how: impl Into<String>) -> Self {
        Self { reason: Some(how.into()), ..Self::ENFORCED }
    }

    pub fn degraded(reason: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { state: State::Degraded, reason: Some(reason.into()), fix: Some(fix.into()) }
    }

    pub fn unsupported(reason: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { state: State::Unsupported, ..Self::degraded(reason, fix) }
    }

    pub fn off(reason: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { state: State::Off, ..Self::degraded(reason, fix) }
    }

    /// For a change that the kernel or the disk refused.
    pub fn failed(error: &anyhow::Error) -> Self {
        let full = error
            .chain()
            .filter_map(|cause| cause.downcast_ref::<io::Error>())
            .any(|cause| cause.kind() == io::ErrorKind::StorageFull);
        let fix = if full { "free some space there" } else { "remove that cause" };
        Self::unsupported(
            format!("{error:#}"),
            format!("{fix}; it is tried again every few seconds"),
        )
    }

    /// The health of a whole, from its named parts. `None` if they are all enforced.
    pub fn of_parts<'a>(parts: impl Iterator<Item = (&'a str, &'a Self)>) -> Option<Self> {
        let parts: Vec<_> = parts.collect();
        let short: Vec<_> =
            parts.iter().filter(|(_, part)| part.state != State::Enforced).collect();
        let (name, worst) = short.iter().rev().max_by_key(|(_, part)| part.state)?;
        let others = if short.len() > 1 {
            format!(" (and {} more)", short.len() - 1)
        } else {
            String::new()
        };
        let any_works = parts.iter().any(|(_, part)| part.state <= State::Degraded);
        Some(Self {
            state: if any_works { State::Degraded } else { worst.state },
            reason: Some(format!(
                "{name}{others}: {}",
                worst.reason.as_deref().unwrap_or_default()
            )),
            fix: worst.fix.clone(),
        })
    }

    /// As [`Self::of_parts`], for parts that are kept by path.
    pub fn of_paths(parts: &BTreeMap<String, Self>) -> Option<Self> {
        Self::of_parts(parts.iter().map(|(path, health)| (path.as_str(), health)))
    }

    /// The same reason and fix, for a part whose failure only weakens the whole.
    pub fn into_degraded(self) -> Self {
        Self { state: State::Degraded, ..self }
    }

    /// Keeps whichever is worse; of two equals, the first.
    pub fn or_worse(self, other: Self) -> Self {
        if other.state > self.state { other } else { self }
    }
}

impl std::fmt::Display for Health {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.state.as_str())?;
        self.reason.iter().try_for_each(|reason| write!(f, ": {reason}"))?;
        self.fix.iter().try_for_each(|fix| write!(f, ". Fix: {fix}"))
    }
}
