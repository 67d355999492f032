//! How fast available memory is falling.

use std::{collections::VecDeque, time::Duration};

const LONG: Duration = Duration::from_millis(300);
const SHORT: Duration = Duration::from_millis(80);

/// Readings of the recent past, the oldest first.
#[derive(Default)]
pub(super) struct Trend(VecDeque<(Duration, u64)>);

impl Trend {
    pub(super) fn observe(&mut self, now: Duration, available: u64) {
        self.0.push_back((now, available));
        while self.0.get(1).is_some_and(|(at, _)| *at + LONG <= now) {
            self.0.pop_front();
        }
    }

    /// In bytes a second. It is the lesser of a long and a short slope, so one large allocation
    /// does not pass for a steady fall, and a fall that has stopped is over at once.
    pub(super) fn fall(&self) -> f64 {
        let Some(&(now, available)) = self.0.back() else { return 0.0 };
        let over = |span| {
            let (at, then) = self.0.iter().rfind(|(at, _)| *at + span <= now)?;
            Some(then.saturating_sub(available) as f64 / (now - *at).as_secs_f64())
        };
        over(LONG).zip(over(SHORT)).map_or(0.0, |(long, short)| long.min(short))
    }
}
