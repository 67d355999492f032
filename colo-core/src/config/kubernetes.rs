//! `[kubernetes]`: the watermarks, what a node offers, and which dialects mark a pod as batch.

use std::{collections::BTreeSet, path::PathBuf};

use colo_common::units::{Room, Share, Span};
use serde::{Deserialize, Serialize};

use super::{ConfigError, Section, de};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Kubernetes {
    pub enabled: bool,
    pub cpu_scheduling_mark: Share,
    pub cpu_eviction_mark: Share,
    pub memory_scheduling_mark: Share,
    pub memory_eviction_mark: Share,
    /// How far under a mark the load must fall to clear it.
    #[serde(deserialize_with = "de::percent::<_, 0, 25>")]
    pub hysteresis: Share,
    /// How long the load must be over the eviction mark before a pod goes.
    #[serde(deserialize_with = "de::seconds::<_, 0, 3600>")]
    pub hold: Span,
    /// Fixed amounts to offer, in place of the forecast's.
    pub batch_cpu: Option<Share>,
    pub batch_memory: Option<Room>,
    pub peers: BTreeSet<Peer>,
    pub bandwidth_annotations: bool,
    #[serde(deserialize_with = "de::absolute")]
    pub nri_socket: PathBuf,
}

impl Default for Kubernetes {
    fn default() -> Self {
        Self {
            enabled: true,
            cpu_scheduling_mark: Share::percent(65),
            cpu_eviction_mark: Share::percent(80),
            memory_scheduling_mark: Share::percent(80),
            memory_eviction_mark: Share::percent(90),
            hysteresis: Share::percent(5),
            hold: Span::seconds(10),
            batch_cpu: None,
            batch_memory: None,
            peers: BTreeSet::new(),
            bandwidth_annotations: false,
            nri_socket: "/run/nri/nri.sock".into(),
        }
    }
}

/// Another system, whose mark of a batch pod may be honoured.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", try_from = "String")]
pub enum Peer {
    Koordinator,
    Volcano,
    Rubik,
    Katalyst,
}

impl Peer {
    pub const ALL: [Self; 4] = [Self::Koordinator, Self::Volcano, Self::Rubik, Self::Katalyst];

    /// The key and value of its label or annotation.
    pub fn mark(self) -> (&'static str, &'static str) {
        match self {
            Self::Koordinator => ("koordinator.sh/qosClass", "BE"),
            Self::Volcano => ("volcano.sh/qos-level", "BE"),
            Self::Rubik => ("volcano.sh/preemptable", "true"),
            Self::Katalyst => ("katalyst.kubewharf.io/qos_level", "reclaimed_cores"),
        }
    }
}

impl TryFrom<String> for Peer {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let named = Self::ALL.into_iter().find(|it| text.eq_ignore_ascii_case(&format!("{it:?}")));
        named.ok_or("expected a list of koordinator, volcano, rubik and katalyst")
    }
}

impl Kubernetes {
    pub(super) fn read(section: &mut Section) -> Result<Self, ConfigError> {
        let read: Self = section.take()?;
        let hysteresis = read.hysteresis;
        let check = |keys: [&'static str; 2], [low, high]: [Share; 2]| {
            if low > high {
                let problem = format!(
                    "the scheduling mark ({low}) is over the eviction mark ({high}), so pods would \
                     be placed only to be evicted; move one of them"
                );
                return Err(section.error(keys[usize::from(section.has(keys[1]))], problem));
            }
            if low <= hysteresis {
                let problem =
                    format!("it would never clear; put it over the hysteresis ({hysteresis})");
                return Err(section.error(keys[0], problem));
            }
            Ok(())
        };
        let cpu = [read.cpu_scheduling_mark, read.cpu_eviction_mark];
        check(["cpu_scheduling_mark", "cpu_eviction_mark"], cpu)?;
        let memory = [read.memory_scheduling_mark, read.memory_eviction_mark];
        check(["memory_scheduling_mark", "memory_eviction_mark"], memory)?;
        Ok(read)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    #[test]
    fn marks_must_be_in_order_and_able_to_clear() {
        let read = |keys: &str| Config::parse(&format!("[kubernetes]\n{keys}"));
        let peers = read("peers = ['Rubik', 'volcano']").unwrap().kubernetes.peers;
        assert_eq!(peers, [Peer::Volcano, Peer::Rubik].into());
        for (keys, advice) in [
            ("cpu_eviction_mark = '60%'", "line 2: kubernetes.cpu_eviction_mark"),
            ("memory_scheduling_mark = '95%'", "(95%) is over the eviction mark (90%)"),
            ("cpu_scheduling_mark = '5%'", "never clear"),
            ("cpu_scheduling_mark = 0.65", "percent sign"),
            ("peers = ['yarn']", "a list of koordinator"),
            ("nri_socket = 'nri.sock'", "starts with /"),
        ] {
            let error = read(keys).unwrap_err().to_string();
            assert!(error.contains(advice), "{error}");
        }
    }
}
