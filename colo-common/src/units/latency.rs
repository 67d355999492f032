//! What a service may be promised about its requests.

use std::{fmt, str::FromStr, time::Duration};

use serde::{Deserialize, Serialize};

use super::{
    Share, UnitError,
    decimal::{Decimal, quotient},
};

/// A request's latency, from 10 µs to 5 s, in whole microseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Latency(u64);

impl Latency {
    pub const fn get(self) -> Duration {
        Duration::from_micros(self.0)
    }
}

impl FromStr for Latency {
    type Err = UnitError;

    fn from_str(text: &str) -> Result<Self, UnitError> {
        let (number, unit) = Decimal::split(text, "20ms")?;
        let micros = match &*unit.to_lowercase() {
            "us" | "\u{b5}s" | "\u{3bc}s" | "usec" => 1,
            "ms" | "msec" => 1000,
            "s" | "sec" | "second" | "seconds" => 1_000_000,
            _ => return Err(UnitError::new("a latency needs one unit: us, ms or s, as in 20ms")),
        };
        if !(10..=5_000_000).contains(&number.times(micros)) {
            Err(UnitError::new("out of range; give a latency from 10us to 5s"))
        } else if !number.is_exact_times(micros) {
            Err(UnitError::new("too fine a latency; give whole microseconds"))
        } else {
            Ok(Self(number.times(micros)))
        }
    }
}

/// Exact, so it parses back to the same value.
impl fmt::Display for Latency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}ms", quotient(self.0, 1000)))
    }
}

as_text!(Latency);

/// How much batch may raise a service's p99.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Slowdown {
    /// From 1 to 100%.
    AtMost(Share),
    /// The work need not be protected.
    Any,
}

impl FromStr for Slowdown {
    type Err = UnitError;

    fn from_str(text: &str) -> Result<Self, UnitError> {
        if text.trim().eq_ignore_ascii_case("any") {
            return Ok(Self::Any);
        }
        let share = text.parse().ok().filter(|share| *share >= Share::percent(1));
        share.map(Self::AtMost).ok_or_else(|| {
            UnitError::new("give a share from 1% to 100%, such as 5%, or the word any")
        })
    }
}

impl fmt::Display for Slowdown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::AtMost(share) => share.fmt(f),
            Self::Any => f.pad("any"),
        }
    }
}

as_text!(Slowdown);

/// With three significant figures, which is as fine as latency is measured.
pub fn format_latency(nanoseconds: u64) -> String {
    let (value, unit) = match nanoseconds as f64 {
        0.0 => return "0 s".into(),
        ns @ ..999.5e3 => (ns / 1e3, "us"),
        ns @ ..999.5e6 => (ns / 1e6, "ms"),
        ns => (ns / 1e9, "s"),
    };
    let places = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.places$} {unit}")
}

#[test]
fn latencies_are_read_as_people_write_them_and_shown_to_three_figures() {
    for text in ["500us", "500 µs", "0.5MS", "0,5 ms", "0.0005s"] {
        assert_eq!(text.parse().map(Latency::get), Ok(Duration::from_micros(500)), "{text}");
    }
    for text in ["20", "5%", "9us", "6s", "1m", "10.5us"] {
        assert!(text.parse::<Latency>().is_err(), "{text}");
    }
    assert!(["0%", "5", "101%", ""].iter().all(|text| text.parse::<Slowdown>().is_err()));
    let shown = [1234, 99_960, 999_600, 20_000_000, 4_200_000_000].map(format_latency);
    assert_eq!(shown, ["1.23 us", "100 us", "1.00 ms", "20.0 ms", "4.20 s"]);
}
