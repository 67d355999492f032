//! The processes of the CPU scenarios: a service that answers requests, and a hog.

use std::{arch::asm, thread, time::Duration};

use anyhow::Result;
use nix::{
    sched::{CpuSet, sched_setaffinity},
    unistd::Pid,
};
use serde::{Deserialize, Serialize};

use crate::fixture::{actor, now};

/// A request's work: 0.9 ms on the virtual clock.
const REQUEST_KILO_INSTRUCTIONS: u32 = 900;
/// With that work, the service uses 30% of a CPU.
const MEAN_GAP: Duration = Duration::from_millis(3);

/// Does a fixed amount of work. The virtual clock charges a `nop` like any other instruction,
/// while the emulator translates it to nothing, so seconds of this pass in a blink.
fn burn(kilo_instructions: u32) {
    for _ in 0..kilo_instructions * 2 {
        // SAFETY: `nop` touches nothing.
        unsafe { asm!(".rept 498", "nop", ".endr", options(nomem, nostack, preserves_flags)) };
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Requests {
    pub seed: u64,
    pub count: usize,
}

impl Requests {
    /// When each request arrives, from the start: a Poisson process.
    fn arrivals(self) -> impl Iterator<Item = Duration> {
        let mut random = fastrand::Rng::with_seed(self.seed);
        (0..self.count).scan(Duration::ZERO, move |time, _| {
            *time += MEAN_GAP.mul_f64(-(1.0 - random.f64()).ln());
            Some(*time)
        })
    }
}

/// Serves the requests in order, and returns their 99th percentile of latency. The loop is open:
/// latency counts from when a request was due, however late the service got to it.
pub fn service(requests: Requests) -> Result<Duration> {
    let mut latencies = Vec::with_capacity(requests.count);
    let start = now();
    let mut time = start;
    for due in requests.arrivals().map(|arrival| start + arrival) {
        thread::sleep(due.saturating_sub(time));
        burn(REQUEST_KILO_INSTRUCTIONS);
        time = now();
        latencies.push(time - due);
    }
    latencies.sort();
    Ok(latencies[latencies.len() * 99 / 100])
}
crate::role!(service);

/// Uses all that it can get of one CPU, until it is stopped.
pub fn hog(cpu: usize) -> Result<()> {
    let mut only = CpuSet::new();
    only.set(cpu)?;
    sched_setaffinity(Pid::from_raw(0), &only)?;
    actor::ready();
    while !actor::stopping() {
        burn(1000);
    }
    Ok(())
}
crate::role!(hog);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arrivals_are_repeatable_with_exponential_gaps() {
        let arrivals = |seed| Requests { seed, count: 20_000 }.arrivals().collect::<Vec<_>>();
        let times = arrivals(1);
        assert_eq!(times, arrivals(1));
        assert_ne!(times, arrivals(2));

        // The mean gap is 3 ms, and 1/e of the gaps are longer.
        assert!((58.0..62.0).contains(&times[19_999].as_secs_f64()));
        let long = times.windows(2).filter(|pair| pair[1] - pair[0] > MEAN_GAP).count();
        assert!((7_100..7_600).contains(&long), "{long}");
    }
}
