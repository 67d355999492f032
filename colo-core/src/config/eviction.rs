//! `[eviction]`: how gently, and how often, batch may be killed.

use colo_common::units::Span;
use serde::{Deserialize, Deserializer, Serialize};

use super::de;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Eviction {
    pub enabled: bool,
    /// From SIGTERM to the kill.
    #[serde(deserialize_with = "de::seconds::<_, 0, 3600>")]
    pub grace: Span,
    /// The most of its own grace period that a pod keeps, when its eviction is not urgent.
    #[serde(deserialize_with = "de::seconds::<_, 0, 3600>")]
    pub max_pod_grace: Span,
    /// From the end of one eviction to the start of the next. Its effect must be measured first.
    #[serde(deserialize_with = "de::seconds::<_, 1, 3600>")]
    pub cool_down: Span,
    #[serde(deserialize_with = "count")]
    pub max_per_hour: usize,
}

impl Default for Eviction {
    fn default() -> Self {
        Self {
            enabled: true,
            grace: Span::seconds(10),
            max_pod_grace: Span::seconds(300),
            cool_down: Span::seconds(30),
            max_per_hour: 10,
        }
    }
}

fn count<'de, D: Deserializer<'de>>(value: D) -> Result<usize, D::Error> {
    let usage = "expected a whole number from 1 to 3600; for none at all, set `enabled = false`";
    de::with(value, |text| text.parse().ok().filter(|it| (1..=3600).contains(it)).ok_or(usage))
}

#[cfg(test)]
mod tests {
    use crate::config::Config;

    #[test]
    fn every_key_has_limits() {
        let read = |keys: &str| Config::parse(&format!("[eviction]\n{keys}"));
        let eviction = read("grace = 0\ncool_down = '2m'\nmax_per_hour = 3").unwrap().eviction;
        let (grace, cool_down) = (eviction.grace.get(), eviction.cool_down.get());
        assert_eq!((grace.as_secs(), cool_down.as_secs(), eviction.max_per_hour), (0, 120, 3));
        for (keys, advice) in [
            ("grace = '2h'", "from 0s to 1h"),
            ("max_pod_grace = '2h'", "from 0s to 1h"),
            ("cool_down = 0", "from 1s to 1h"),
            ("max_per_hour = 0", "enabled = false"),
            ("max_per_hour = 'many'", "a whole number"),
        ] {
            let error = read(keys).unwrap_err().to_string();
            assert!(error.contains(advice), "{error}");
        }
    }
}
