//! The time base that senders, receivers and scenarios share.
//!
//! The kernel stamps received packets with `CLOCK_REALTIME`, so everything here uses that clock.
//! Nothing steps it in a guest, and both ends of a link read the same one.

use std::ops::{Add, Sub};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

/// Shorthand for the durations that scenarios are written in.
pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// An instant that means the same in every process of the guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Time(Duration);

impl Time {
    pub fn now() -> Self {
        Self(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
    }

    /// Far enough ahead to start a few flows first, beside an agent that is starting.
    /// On the virtual clock, idle time costs nothing.
    pub fn soon() -> Self {
        Self::now() + ms(800)
    }

    pub const fn from_nanos(nanos: u64) -> Self {
        Self(Duration::from_nanos(nanos))
    }

    pub fn as_nanos(self) -> u64 {
        u64::try_from(self.0.as_nanos()).unwrap_or(u64::MAX)
    }

    /// Sleeps until this instant, if it is still to come.
    pub fn wait(self) {
        std::thread::sleep(self - Self::now());
    }

    /// The window that opens at this instant and lasts `length`.
    pub fn lasting(self, length: Duration) -> Window {
        Window { start: self, end: self + length }
    }
}

impl From<Duration> for Time {
    fn from(since_epoch: Duration) -> Self {
        Self(since_epoch)
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, later: Duration) -> Self {
        Self(self.0 + later)
    }
}

impl Sub for Time {
    type Output = Duration;

    /// Zero if `earlier` is in fact later.
    fn sub(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

/// From `start` up to, but not including, `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Window {
    pub start: Time,
    pub end: Time,
}

impl Window {
    pub fn length(self) -> Duration {
        self.end - self.start
    }

    pub fn contains(self, time: Time) -> bool {
        (self.start..self.end).contains(&time)
    }

    /// This window without its first `lead`.
    pub fn skip(self, lead: Duration) -> Self {
        Self { start: (self.start + lead).min(self.end), end: self.end }
    }

    /// The whole bins of `width` that fit, in order.
    pub fn bins(self, width: Duration) -> impl Iterator<Item = Self> {
        std::iter::successors(Some(self.start.lasting(width)), move |bin| {
            Some(bin.end.lasting(width))
        })
        .take_while(move |bin| bin.end <= self.end)
    }
}
