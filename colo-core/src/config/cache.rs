//! `[cache]`: each level's share of the L3 cache and of memory bandwidth.

use colo_common::units::{Level, Rate, Share};
use serde::{Deserialize, Deserializer, Serialize, de::Error};

use super::de;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cache {
    pub enabled: bool,
    pub l3: ByLevel,
    pub bandwidth: ByLevel,
    /// How far a level that does harm may be tightened.
    #[serde(deserialize_with = "de::percent::<_, 1, 100>")]
    pub l3_floor: Share,
    #[serde(deserialize_with = "de::percent::<_, 1, 100>")]
    pub bandwidth_floor: Share,
    /// What the cores of one L3 can draw from memory, for where limits are not percentages.
    #[serde(deserialize_with = "bus_rate")]
    pub memory_capacity: Option<Rate>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Vec<Share>")]
pub struct ByLevel([Share; 5]);

impl ByLevel {
    pub fn of(self, level: Level) -> Share {
        self.0[usize::from(level.get() - 1)]
    }
}

impl TryFrom<Vec<Share>> for ByLevel {
    type Error = &'static str;

    fn try_from(shares: Vec<Share>) -> Result<Self, Self::Error> {
        let shares = match shares[..] {
            [all] => [all; 5],
            [a, b, c, d, e] => [a, b, c, d, e],
            _ => return Err("give one share for all levels, or five: level 1 first"),
        };
        if shares.iter().any(|share| *share < Share::percent(1)) {
            return Err("out of range; give from 1% to 100%");
        }
        if !shares.is_sorted() {
            return Err("a level may not get less than a lower one; put level 1 first");
        }
        Ok(Self(shares))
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

fn bus_rate<'de, D: Deserializer<'de>>(value: D) -> Result<Option<Rate>, D::Error> {
    let rate: Rate = de::with(value, str::parse)?;
    if rate.bps() < 8_000_000_000 {
        return Err(Error::custom("too little for a memory bus; give 1GB/s or more, like 40GB/s"));
    }
    Ok(Some(rate))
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
