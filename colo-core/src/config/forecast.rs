//! `[forecast]`: how safely the node lends.

use colo_common::units::{Room, Share};
use serde::{Deserialize, Deserializer, Serialize};

use super::de;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Forecast {
    pub enabled: bool,
    /// How often online's peak within the hour may pass its bound.
    #[serde(deserialize_with = "read_miss_rate")]
    pub miss_rate: Share,
    /// What is never lent.
    pub cpu_reserve: Share,
    pub memory_reserve: Room,
    /// Whether batch is shrunk before a forecast peak.
    pub act_ahead: bool,
}

impl Default for Forecast {
    fn default() -> Self {
        Self {
            enabled: true,
            miss_rate: Share::percent(1),
            cpu_reserve: Share::percent(5),
            memory_reserve: Room::Share(Share::percent(10)),
            act_ahead: true,
        }
    }
}

fn read_miss_rate<'de, D: Deserializer<'de>>(value: D) -> Result<Share, D::Error> {
    de::with(value, miss_rate)
}

/// Two weeks of history cannot vouch for a rarer miss.
pub fn miss_rate(text: &str) -> Result<Share, String> {
    let rate = text.parse::<Share>().map_err(|error| error.to_string())?;
    let is_in_range = (1..=200).contains(&rate.of(1000)) && rate <= Share::percent(20);
    if is_in_range { Ok(rate) } else { Err("out of range; give from 0.1% to 20%".into()) }
}

#[cfg(test)]
mod tests {
    use crate::config::Config;

    #[test]
    fn the_miss_rate_has_limits() {
        let read = |rate| Config::parse(&format!("[forecast]\nmiss_rate = '{rate}'"));
        assert_eq!(read("0.1%").unwrap().forecast.miss_rate.of(1000), 1);
        for (rate, advice) in [("0.09%", "0.1% to"), ("20.01%", "to 20%"), ("0.01", "percent sign")]
        {
            assert!(read(rate).unwrap_err().to_string().contains(advice), "{rate}");
        }
    }
}
