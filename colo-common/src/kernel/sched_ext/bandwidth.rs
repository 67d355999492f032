//! `cpu.max` and `cpu.max.burst`, which the kernel does not enforce under sched_ext.
//!
//! A group's runtime is refilled when it is next looked at, so no timer runs for it. A task is
//! stopped only at a tick, and what it has overrun is repaid from later periods.

/// In nanoseconds.
#[derive(Clone, Copy, Debug)]
pub struct Bandwidth {
    pub quota: u64,
    pub period: u64,
    pub burst: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Runtime {
    /// When the present period began.
    refilled_at: u64,
    left: i64,
    /// When `left` ran out.
    throttled_at: u64,
    /// As `nr_throttled`, `throttled_usec` and `nr_bursts` would count, but in nanoseconds.
    pub throttles: u64,
    pub throttled_ns: u64,
    pub bursts: u64,
    /// What has been used in the present period.
    used: u64,
}

impl Runtime {
    /// The whole periods that have passed, and the runtime that they leave.
    #[inline(always)]
    fn refill(&self, now: u64, Bandwidth { quota, period, burst }: Bandwidth) -> (u64, i64) {
        let periods = now.saturating_sub(self.refilled_at) / period.max(1);
        // The kernel keeps a quota under 2^54 ns. One of over 2^40 needs no second period.
        let earned = periods.min(1 << 20) * quota.min(1 << 40);
        (periods, (self.left + earned.cast_signed()).min((quota + burst).cast_signed()))
    }

    /// When its tasks may run again, or 0 if they may now.
    #[inline(always)]
    pub fn throttled_until(&self, now: u64, limit: Bandwidth) -> u64 {
        if self.refill(now, limit).1 > 0 { 0 } else { self.repaid_at(limit) }
    }

    #[inline(always)]
    fn repaid_at(&self, limit: Bandwidth) -> u64 {
        self.refilled_at + (1 + self.left.min(0).unsigned_abs() / limit.quota.max(1)) * limit.period
    }

    #[inline(always)]
    pub fn charge(&mut self, now: u64, limit: Bandwidth, ns: u64) {
        let (periods, left) = self.refill(now, limit);
        if self.throttled_at != 0 && left > 0 {
            self.throttled_ns += self.repaid_at(limit).min(now).saturating_sub(self.throttled_at);
            self.throttled_at = 0;
        }
        let used = if periods > 0 { 0 } else { self.used };
        self.bursts += u64::from(limit.burst > 0 && used <= limit.quota && used + ns > limit.quota);
        self.refilled_at += periods * limit.period;
        (self.left, self.used) = (left - ns.cast_signed(), used + ns);
        if self.left <= 0 && self.throttled_at == 0 {
            (self.throttled_at, self.throttles) = (now, self.throttles + 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const MS: u64 = 1_000_000;
    const TICK: u64 = 4 * MS;

    /// Threads that each run a tick at a time while they may. Returns what they used.
    fn run(
        runtime: &mut Runtime,
        limit: Bandwidth,
        threads: u64,
        span: core::ops::Range<u64>,
    ) -> u64 {
        let (mut now, mut used) = (span.start, 0);
        while now < span.end {
            now = now.max(runtime.throttled_until(now, limit));
            assert_eq!(runtime.throttled_until(now, limit), 0, "it was released too early");
            now += TICK;
            (0..threads).for_each(|_| runtime.charge(now, limit, TICK));
            used += threads * TICK;
        }
        used
    }

    #[test]
    fn unused_quota_is_saved_only_up_to_the_burst() {
        for (burst, expected) in [(0, 40), (20, 60)] {
            let limit = Bandwidth { quota: 40 * MS, period: 1000 * MS, burst: burst * MS };
            let (mut runtime, mut now) = (Runtime::default(), 10_000 * MS);
            while runtime.throttled_until(now, limit) == 0 {
                now += MS;
                runtime.charge(now, limit, MS);
            }
            assert_eq!(
                (now / MS - 10_000, runtime.throttles, runtime.bursts),
                (expected, 1, burst.min(1))
            );
        }
    }

    proptest! {
        #![proptest_config(crate::kernel::seeded())]

        #[test]
        fn hogs_get_their_quota_and_the_rest_is_reported_as_throttled(
            quota in 5..80u64,
            threads in 1..16u64,
            start in 1 << 30..1u64 << 55,
        ) {
            let (limit, span) = (Bandwidth { quota: quota * MS, period: 100 * MS, burst: 0 }, 100_000 * MS);
            let mut runtime = Runtime::default();
            let used = run(&mut runtime, limit, threads, start..start + span);
            prop_assert!(used.abs_diff(1000 * limit.quota) < 50 * limit.quota, "{used}");
            prop_assert!((runtime.throttled_ns + used / threads).abs_diff(span) < span / 20, "{runtime:?}");
        }
    }
}
