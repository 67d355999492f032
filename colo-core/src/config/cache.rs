//! `[cache]`: each level's share of the L3 cache and of memory bandwidth.

use colo_common::units::{Level, Rate, Share};
use serde::Serialize;

use super::{ConfigError, Section};

const LEAST: Share = Share::percent(1);

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Cache {
    pub enabled: bool,
    pub l3: ByLevel,
    pub bandwidth: ByLevel,
    /// How far a level that does harm may be tightened.
    pub l3_floor: Share,
    pub bandwidth_floor: Share,
    /// What the cores of one L3 can draw from memory, for where limits are not percentages.
    pub memory_capacity: Option<Rate>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct ByLevel([Share; 5]);

impl ByLevel {
    pub fn of(self, level: Level) -> Share {
        self.0[usize::from(level.get() - 1)]
    }

    fn read(section: &mut Section, key: &'static str) -> Result<Option<Self>, ConfigError> {
        let Some(value) = section.value(key)? else { return Ok(None) };
        let shares = value.items().into_iter().map(|item| item.convert(str::parse));
        let shares = match shares.collect::<Result<Vec<Share>, _>>()?[..] {
            [all] => [all; 5],
            [a, b, c, d, e] => [a, b, c, d, e],
            _ => return Err(value.error("give one share for all levels, or five: level 1 first")),
        };
        if shares.iter().any(|share| *share < LEAST) {
            return Err(value.error(format!("out of range; give from {LEAST} to 100%")));
        }
        if !shares.is_sorted() {
            return Err(value.error("a level may not get less than a lower one; put level 1 first"));
        }
        Ok(Some(Self(shares)))
    }
}

impl Default for Cache {
    fn default() -> Self {
        Self {
            enabled: true,
            l3: ByLevel([20, 30, 40, 50, 60].map(Share::percent)),
            bandwidth: ByLevel([60, 70, 80, 90, 100].map(Share::percent)),
            l3_floor: Share::percent(10),
            bandwidth_floor: Share::percent(10),
            memory_capacity: None,
        }
    }
}

impl Cache {
    pub(super) fn read(section: &mut Section) -> Result<Self, ConfigError> {
        let default = Self::default();
        let cache = Self {
            enabled: section.enabled()?,
            l3: ByLevel::read(section, "l3")?.unwrap_or(default.l3),
            bandwidth: ByLevel::read(section, "bandwidth")?.unwrap_or(default.bandwidth),
            l3_floor: section.within("l3_floor", LEAST..=Share::WHOLE)?.unwrap_or(default.l3_floor),
            bandwidth_floor: section
                .within("bandwidth_floor", LEAST..=Share::WHOLE)?
                .unwrap_or(default.bandwidth_floor),
            memory_capacity: section.get("memory_capacity")?,
        };
        if cache.memory_capacity.is_some_and(|rate| rate.bps() < 8_000_000_000) {
            let problem = "too little for a memory bus; give 1GB/s or more, like 40GB/s";
            return Err(section.error("memory_capacity", problem));
        }
        Ok(cache)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    fn parse(keys: &str) -> Result<Cache, String> {
        let config = Config::parse(&format!("[cache]\n{keys}\n"));
        config.map(|config| config.cache).map_err(|error| error.to_string())
    }

    #[test]
    fn a_share_is_one_value_or_five() {
        let cache = parse("l3 = '25%'\nbandwidth = ['1%', '2%', '3%', '4%', '5%']").unwrap();
        assert_eq!(cache.l3, ByLevel([Share::percent(25); 5]));
        assert_eq!(cache.bandwidth.of(Level::new(2).unwrap()), Share::percent(2));
    }

    #[test]
    fn a_mistake_is_refused_with_its_line_and_the_fix() {
        for (keys, fix) in [
            ("l3 = ['10%', '20%']", "or five"),
            ("l3 = []", "or five"),
            ("l3 = 30", "percent sign"),
            ("l3 = '0%'", "from 1% to 100%"),
            ("bandwidth = ['5%', '4%', '3%', '2%', '1%']", "level 1 first"),
            ("bandwidth_floor = '0%'", "from 1% to 100%"),
            ("memory_capacity = '40MB/s'", "1GB/s or more"),
        ] {
            let error = parse(keys).unwrap_err();
            assert!(error.contains(fix) && error.contains("line 2"), "{keys}: {error}");
        }
    }
}
