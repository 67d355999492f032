//! What `colo net limit` has said of one cgroup.

use std::{fmt, str::FromStr};

use colo_common::{
    kernel::Direction,
    units::{Rate, UnitError},
};
use serde::{Deserialize, Serialize};

/// A rate, or `none`, which lifts a rule's limit too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Cap(pub Option<Rate>);

impl FromStr for Cap {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("none") {
            return Ok(Self(None));
        }
        let rate = text.parse().map_err(|error: UnitError| format!("{error} (none lifts a limit)"));
        rate.map(Some).map(Self)
    }
}

impl fmt::Display for Cap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Some(rate) => rate.fmt(f),
            None => f.pad("none"),
        }
    }
}

impl TryFrom<String> for Cap {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Cap> for String {
    fn from(cap: Cap) -> Self {
        cap.to_string()
    }
}

/// `None` is "not said", which leaves a direction to the config.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Caps {
    pub egress: Option<Cap>,
    pub ingress: Option<Cap>,
}

impl Caps {
    pub fn of(self, direction: Direction) -> Option<Cap> {
        [self.egress, self.ingress][direction as usize]
    }

    pub fn rate(self, direction: Direction) -> Option<Rate> {
        self.of(direction)?.0
    }

    pub fn or(self, earlier: Self) -> Self {
        Self { egress: self.egress.or(earlier.egress), ingress: self.ingress.or(earlier.ingress) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lifted_and_unsaid_stay_apart_when_stored() {
        for egress in ["None", "1.5 Gbit/s"] {
            let caps = Caps { egress: Some(egress.parse().unwrap()), ingress: None };
            let stored = serde_json::to_string(&caps).unwrap();
            assert_eq!(serde_json::from_str::<Caps>(&stored).unwrap(), caps);
        }
        assert!(["0", "10%", "100mb", ""].iter().all(|text| text.parse::<Cap>().is_err()));
    }
}
