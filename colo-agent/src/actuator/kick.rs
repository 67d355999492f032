//! Makes the scheduler choose again when it has put batch ahead of online work.
//!
//! Batch's rank leaves it a sliver of a contested CPU, but the scheduler pays that out a whole tick
//! at a time, and the request that waits those milliseconds is the service's tail. So the probe
//! wakes a real-time thread on that CPU, which preempts batch by waking and goes back to sleep.
//! Batch gets the same share, in pieces of microseconds, and nobody's rank is changed.

use std::{
    collections::BTreeMap,
    io::{self, PipeReader, PipeWriter},
    os::fd::AsFd,
    sync::{Arc, Mutex, PoisonError},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use aya::maps::{Map, MapData, MapType, RingBuf};
use colo_core::model::Health;
use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sched::{CpuSet, sched_setaffinity},
    time::ClockId,
    unistd::{Pid, SysconfVar, sysconf},
};

use super::threads::Policy;
use crate::kernel::delay::KickRings;

pub(super) const THREAD_PREFIX: &str = "nudge/";
/// What batch may first run for before the scheduler is asked again.
const SLICE: Duration = Duration::from_micros(30);

/// The first kick of a wait only makes the scheduler choose again. Batch that is still chosen is
/// owed time, and gets it in slices that double. Each slice takes two kicks.
fn slice_after(kicks: u16) -> Duration {
    if kicks == 0 { Duration::ZERO } else { SLICE * (1 << (kicks / 2).min(4)) }
}

/// A thread may use one part in this many of its CPU, and save up to [`MAX_SAVED`] of that.
const DUTY: u32 = 20;
const MAX_SAVED: Duration = Duration::from_millis(1);

/// Bounds what a thread costs. It preempts online work too, which can set off the next kick, and on
/// a slow machine that cycle would leave the CPU no time for anything else.
#[derive(Default)]
struct Allowance {
    /// The thread's CPU time when it was last charged.
    used: Duration,
    /// When all that it has used will have been earned.
    earned_at: Duration,
}

impl Allowance {
    /// How long it must sleep now, having used this much CPU time in all.
    fn next_sleep(&mut self, now: Duration, used: Duration) -> Duration {
        self.earned_at = self.earned_at.max(now) + used.saturating_sub(self.used) * DUTY;
        self.used = used;
        (self.earned_at - now).saturating_sub(MAX_SAVED * DUTY)
    }
}

/// The threads, by CPU. They end when this is dropped.
pub(crate) struct KickThreads {
    kick_rings: Arc<Mutex<KickRings>>,
    alive: (PipeReader, PipeWriter),
    /// `None` for one that has failed, which is not tried again.
    threads: BTreeMap<u32, Option<JoinHandle<Result<()>>>>,
}

impl KickThreads {
    pub(crate) fn new(kick_rings: Arc<Mutex<KickRings>>) -> Result<Self> {
        Ok(Self { kick_rings, alive: io::pipe()?, threads: BTreeMap::new() })
    }

    /// Gives a CPU its thread. Returns whether it had none.
    pub(crate) fn cover(&mut self, cpu: u32) -> Result<bool> {
        if self.threads.contains_key(&cpu) {
            return Ok(false);
        }
        let (kick_rings, alive) = (Arc::clone(&self.kick_rings), self.alive.0.try_clone()?);
        let thread =
            thread::Builder::new().name(format!("{THREAD_PREFIX}{cpu}")).stack_size(128 << 10);
        self.threads.insert(cpu, Some(thread.spawn(move || serve(cpu, &kick_rings, &alive))?));
        Ok(true)
    }

    /// Fails once for each thread that has failed.
    pub(crate) fn check(&mut self) -> Result<()> {
        let mut ended =
            self.threads.values_mut().filter_map(|it| it.take_if(|it| it.is_finished()));
        ended.try_for_each(|thread| thread.join().ok().context("a kick thread crashed")?)
    }
}

fn serve(cpu: u32, kick_rings: &Mutex<KickRings>, alive: &PipeReader) -> Result<()> {
    let page = sysconf(SysconfVar::PAGE_SIZE)?.context("the page size is unknown")?;
    let ring = aya_obj::Map::new_from_params(MapType::RingBuf as u32, 0, 0, page.try_into()?, 0);
    let kick_ring = MapData::create(ring, "colo_kick_ring", None)?;
    // This waits for an RCU grace period, which is why the fast loop does not do it.
    kick_rings.lock().unwrap_or_else(PoisonError::into_inner).set(cpu, &kick_ring, 0)?;

    let mut kick_ring = RingBuf::try_from(Map::RingBuf(kick_ring))?;

    let mut only = CpuSet::new();
    only.set(cpu as usize)?;
    sched_setaffinity(Pid::from_raw(0), &only)
        .with_context(|| format!("the agent may not run on CPU {cpu}"))?;
    Policy::LOWEST_REAL_TIME.give(0).context("the agent may not use SCHED_FIFO")?;
    let used = || ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from);
    let (start, mut allowance) = (Instant::now(), Allowance { used: used()?, ..<_>::default() });
    loop {
        let mut read =
            || kick_ring.next().map(|it| it.first_chunk().map_or(0, |it| u16::from_ne_bytes(*it)));
        if let Some(earlier) = std::iter::from_fn(&mut read).last() {
            let sleep = allowance.next_sleep(start.elapsed(), used()?).max(slice_after(earlier));
            if !sleep.is_zero() {
                thread::sleep(sleep);
                // Waiting in `poll` makes the scheduler choose again, which answers these.
                while read().is_some() {}
            }
        }
        let mut watched =
            [kick_ring.as_fd(), alive.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        match poll(&mut watched, PollTimeout::NONE) {
            Ok(_) if watched[1].any() != Some(false) => return Ok(()),
            Ok(_) | Err(nix::errno::Errno::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
}

pub(crate) fn without_kicks(error: &anyhow::Error) -> Health {
    Health::degraded(
        format!("online work can wait a whole tick behind batch, since {error:#}"),
        "let the agent run real-time threads on every CPU, and restart it",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn however_slow_a_kick_is_the_thread_keeps_to_its_share() {
        for micros in [1, 5, 200, 5000] {
            let (cost, mut allowance) = (Duration::from_micros(micros), Allowance::default());
            let (mut now, mut used) = <(Duration, Duration)>::default();
            for round in 0..10_000 {
                (now, used) = (now + cost, used + cost);
                let sleep = allowance.next_sleep(now, used);
                assert!(sleep.is_zero() || cost * (round + 1) > MAX_SAVED, "{micros} us");
                now += sleep;
                assert!(used <= now / DUTY + MAX_SAVED + cost, "{micros} us");
            }
        }
    }
}
