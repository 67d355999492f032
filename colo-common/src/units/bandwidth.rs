//! A part of a link, given as a rate or as a share of its capacity.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use super::decimal::Decimal;
use super::{Rate, Share, UnitError};

/// A rate, a share from 0 to 100%, or zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Bandwidth(Kind);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Rate(Rate),
    /// Zero is always this, however it was written.
    Share(Share),
}

impl Bandwidth {
    pub const ZERO: Self = Self(Kind::Share(Share::ZERO));
    pub const WHOLE: Self = Self(Kind::Share(Share::WHOLE));

    /// A share in whole percent; more than 100 counts as 100.
    pub const fn percent(percent: u8) -> Self {
        Self(Kind::Share(Share::percent(percent)))
    }

    /// Bits a second on a link of this capacity, rounded down. `None` if that takes a capacity
    /// and there is none.
    pub fn of(self, capacity: Option<Rate>) -> Option<u64> {
        match self.0 {
            Kind::Rate(rate) => Some(rate.bps()),
            Kind::Share(Share::ZERO) => Some(0),
            Kind::Share(share) => capacity.map(|capacity| share.of(capacity.bps())),
        }
    }

    pub fn is_whole(self) -> bool {
        self == Self::WHOLE
    }

    /// Whether this is known to be more than `other`. With no capacity, a rate and a share
    /// cannot be compared.
    pub fn exceeds(self, other: Self, capacity: Option<Rate>) -> bool {
        if let (Kind::Share(this), Kind::Share(other)) = (self.0, other.0) {
            return this > other;
        }
        self.of(capacity).zip(other.of(capacity)).is_some_and(|(this, other)| this > other)
    }
}

impl FromStr for Bandwidth {
    type Err = UnitError;

    fn from_str(text: &str) -> Result<Self, UnitError> {
        let (number, unit) = Decimal::split(text, "100Mbit")?;
        match unit {
            "" | "%" if number.is_zero() => Ok(Self::ZERO),
            "" => Err(UnitError::new(
                "a number needs a unit; write a share like 10%, or a rate like 100Mbit",
            )),
            "%" => Share::from_percent(number).map(|share| Self(Kind::Share(share))),
            _ if number.is_zero() => super::rate::bits_in(unit).map(|_| Self::ZERO),
            _ => Rate::from_parts(number, unit).map(Self::from),
        }
    }
}

/// Exact, so it parses back to the same value.
impl fmt::Display for Bandwidth {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            Kind::Rate(rate) => rate.fmt(f),
            Kind::Share(share) => share.fmt(f),
        }
    }
}

impl From<Rate> for Bandwidth {
    fn from(rate: Rate) -> Self {
        Self(Kind::Rate(rate))
    }
}

as_text!(Bandwidth);
