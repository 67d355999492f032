//! How fast available memory is falling, and whether online work keeps growing.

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

/// The least time between readings, at each of the scales on which growth is looked for.
const STEPS: [Duration; 3] = [SHORT, Duration::from_secs(1), Duration::from_secs(10)];
/// How many rises in a row make a trend.
const RISES: usize = 3;

/// At each scale, the last readings of the memory that is not batch's.
#[derive(Default)]
pub(super) struct Growth([VecDeque<(Duration, u64)>; STEPS.len()]);

impl Growth {
    pub(super) fn observe(&mut self, now: Duration, held: u64) {
        for (readings, step) in self.0.iter_mut().zip(STEPS) {
            if readings.front().is_none_or(|(at, _)| now >= *at + step) {
                readings.push_front((now, held));
                readings.truncate(RISES + 1);
            }
        }
    }

    /// Whether it has risen by `amount` at some scale, and by a part of that in every step.
    pub(super) fn has_reached(&self, amount: u64) -> bool {
        self.0.iter().filter(|readings| readings.len() > RISES).any(|readings| {
            let rises = (0..RISES).map(|it| readings[it].1.saturating_sub(readings[it + 1].1));
            rises.clone().all(|rise| rise > amount / 10) && rises.sum::<u64>() >= amount
        })
    }
}
