//! When the kernel is to keep searching for an idle CPU, however busy the machine looks.
//!
//! `SIS_UTIL` ends a waking task's search once the CPUs that share a cache are 85% busy, and batch
//! counts towards that. Online then queues behind online while other CPUs run only batch. Where
//! online itself fills the machine the search would find nothing, so the kernel's limit is put back.

use std::time::Duration;

/// The shares of the machine, used by all but batch, at which it becomes full and stops being so.
const FULL: f64 = 0.85;
const ROOMY: f64 = 0.75;
/// Each change patches the kernel's code on every CPU, so the load must have lasted this long.
const DWELL: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub struct IdleSearch {
    is_full: bool,
    /// When the load last agreed with `is_full`.
    agreed_at: Duration,
}

impl IdleSearch {
    /// `used` is the share of the machine that all but batch used in the last tick.
    pub fn observe(&mut self, used: f64, now: Duration) {
        let is_full = used >= if self.is_full { ROOMY } else { FULL };
        if is_full == self.is_full || now >= self.agreed_at + DWELL {
            (self.is_full, self.agreed_at) = (is_full, now);
        }
    }

    pub fn is_machine_full(&self) -> bool {
        self.is_full
    }
}

#[test]
fn the_machine_is_full_only_after_a_lasting_load_and_until_it_has_room_again() {
    let (mut search, mut now) = (IdleSearch::default(), Duration::ZERO);
    let states = [(0.3, 20), (1.0, 9), (0.3, 1), (1.0, 10), (0.8, 50), (0.5, 9), (0.5, 1)];
    let states = states.map(|(used, ticks)| {
        for _ in 0..ticks {
            now += Duration::from_millis(100);
            search.observe(used, now);
        }
        search.is_machine_full()
    });
    assert_eq!(states, [false, false, false, true, true, true, false]);
}
