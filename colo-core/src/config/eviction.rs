//! `[eviction]`: how gently, and how often, batch may be killed.

use colo_common::units::Span;
use serde::Serialize;

use super::{ConfigError, Section};

const HOUR: Span = Span::seconds(3600);

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Eviction {
    pub enabled: bool,
    /// From SIGTERM to the kill.
    pub grace: Span,
    /// The most of its own grace period that a pod keeps, when its eviction is not urgent.
    pub max_pod_grace: Span,
    /// From the end of one eviction to the start of the next.
    pub cool_down: Span,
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

impl Eviction {
    pub(super) fn read(section: &mut Section) -> Result<Self, ConfigError> {
        let default = Self::default();
        Ok(Self {
            enabled: section.enabled()?,
            grace: section.within("grace", Span::seconds(0)..=HOUR)?.unwrap_or(default.grace),
            max_pod_grace: section
                .within("max_pod_grace", Span::seconds(0)..=HOUR)?
                .unwrap_or(default.max_pod_grace),
            // The effect of one eviction must be measured before the next.
            cool_down: section
                .within("cool_down", Span::seconds(1)..=HOUR)?
                .unwrap_or(default.cool_down),
            max_per_hour: section
                .value("max_per_hour")?
                .map_or(Ok(default.max_per_hour), |it| it.convert(count))?,
        })
    }
}

fn count(text: &str) -> Result<usize, &'static str> {
    let count = text.parse().ok().filter(|count| (1..=3600).contains(count));
    count.ok_or("expected a whole number from 1 to 3600; for none at all, set `enabled = false`")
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
