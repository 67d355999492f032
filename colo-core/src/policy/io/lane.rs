//! One measure of online's latency on a disk: what is normal, and whether batch has raised it.

use std::{collections::VecDeque, time::Duration};

use crate::config;

/// A lane is in use after this many signs of it, and until a gap of this length.
pub(super) const SIGNS_OF_USE: u32 = 3;
const GAP: Duration = Duration::from_secs(2);
/// Latency is averaged until there is this much to go on. The kernel counts whole milliseconds.
const ENOUGH_REQUESTS: u64 = 16;
const ENOUGH_MILLIS: u64 = 10;
const LONGEST_WINDOW: Duration = Duration::from_secs(1);
/// How many calm windows tell what is normal, and for how long.
const FEWEST_CALM: usize = 4;
const MOST_CALM: usize = 16;
const STALE: Duration = Duration::from_secs(120);
/// A large request is slow by itself, so each such part of batch's is allowed a normal latency.
const LARGE: u64 = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Verdict {
    /// Batch is busy, and nothing is known to compare with.
    Unknown,
    /// In milliseconds.
    Harm {
        latency: f64,
        normal: f64,
    },
    Fine,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Window {
    pub length: Duration,
    /// The requests that were timed, and the sum of their latencies.
    pub requests: u64,
    pub millis: u64,
    /// The bytes of those that were not online's.
    pub bulk: u64,
    /// What batch's IO on the whole disk counts as, in bytes.
    pub load: u64,
}

#[derive(Debug, Default)]
pub(super) struct Lane {
    /// The signs of use since the last gap, and when the latest was.
    used: (u32, Duration),
    window: Window,
    was_busy: bool,
    /// Whether each of the last two windows was slow.
    was_slow: [bool; 2],
    /// The mean latencies of the latest calm windows, and when the last of them ended.
    calm: VecDeque<f64>,
    calm_at: Duration,
}

impl Lane {
    pub(super) fn is_used(&self) -> bool {
        self.used.0 >= SIGNS_OF_USE
    }

    pub(super) fn knows_normal(&self) -> bool {
        self.calm.len() >= FEWEST_CALM
    }

    pub(super) fn add(&mut self, now: Duration, signs: u32, more: Window) {
        if signs > 0 {
            self.used = (self.used.0.saturating_add(signs), now);
        } else if now > self.used.1 + GAP {
            (self.used.0, self.window) = <_>::default();
        }
        if now > self.calm_at + STALE {
            self.calm.clear();
        }
        if self.is_used() {
            let Window { length, requests, millis, bulk, load } = self.window;
            self.window = Window {
                length: length + more.length,
                requests: requests.saturating_add(more.requests),
                millis: millis.saturating_add(more.millis),
                bulk: bulk.saturating_add(more.bulk),
                load: load.saturating_add(more.load),
            };
        }
    }

    /// `None` while there is nothing to say. If `is_held_down`, batch is as calm as it can be made.
    pub(super) fn judge(
        &mut self,
        now: Duration,
        config: &config::Io,
        is_held_down: bool,
    ) -> Option<Verdict> {
        let Window { length, requests, millis, bulk, load } = self.window;
        let is_enough = requests >= ENOUGH_REQUESTS && millis >= ENOUGH_MILLIS;
        let is_busy = per_second(load, length) > 2.0 * config.floor() as f64;
        if requests == 0 || !(is_enough || length >= LONGEST_WINDOW) {
            return (is_busy && !self.knows_normal()).then_some(Verdict::Unknown);
        }
        self.window = Window::default();
        let parts = requests.saturating_add(bulk / LARGE) as f64;
        let latency = millis as f64 / parts;
        let is_calm = !(std::mem::replace(&mut self.was_busy, is_busy) || is_busy);
        if is_calm || is_held_down {
            self.calm.truncate(MOST_CALM - 1);
            self.calm.push_front(latency);
            self.calm_at = now;
        }
        if !self.knows_normal() {
            return is_busy.then_some(Verdict::Unknown);
        }
        let normal = median(self.calm.iter().copied());
        let scatter = median(self.calm.iter().map(|it| (it - normal).abs()));
        let most = normal * (1.0 + config.tolerance.fraction()) + 4.0 * scatter + 1.0 / parts;
        let is_slow = latency > most;
        let earlier = self.was_slow;
        self.was_slow = [is_slow, earlier[0]];
        if !is_slow {
            return Some(Verdict::Fine);
        }
        // Every disk has a slow moment now and then.
        let is_proven = latency > 2.0 * most || earlier.contains(&true);
        let latency = millis as f64 / requests as f64;
        (is_proven && !is_calm).then_some(Verdict::Harm { latency, normal })
    }
}

pub(super) fn per_second(amount: u64, length: Duration) -> f64 {
    amount as f64 / length.as_secs_f64().max(1e-3)
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or_default()
}
