//! Weights through the cgroup hierarchy, flattened to one figure a task.
//!
//! A task has its weight's part of its group's load, that group has its own part of its parent's,
//! and so on up. The product is the task's weight against all others, and virtual time runs in
//! inverse proportion to it. The root's load is common to all tasks, so nobody needs to keep it.

/// The weight of nice 0, and of a `cpu.weight` of 100.
pub const NICE_0: u64 = 1024;
/// Loads halve every 134 ms.
const HALF_LIFE_BITS: u64 = 27;
const HALF_LIFE: u64 = 1 << HALF_LIFE_BITS;
/// No more than this counts of one wait or run, so that nothing overflows.
const MAX_NS: u64 = 1 << 30;

/// Each step of nice is a factor of 1.25. `static_prio` is 120 for nice 0.
#[inline(always)]
pub const fn nice_weight(static_prio: u32) -> u64 {
    // 1.25 to the power of each bit of the distance from nice 19, in 1/1024.
    const POWERS: [u64; 6] = [1280, 1600, 2500, 6104, 36_380, 1_292_470];
    let steps = 139u32.saturating_sub(static_prio);
    let (mut weight, mut bit) = (15_112, 0);
    while bit < POWERS.len() {
        if steps >> bit & 1 == 1 {
            weight = (weight * POWERS[bit]) >> 10;
        }
        bit += 1;
    }
    (weight + 512) >> 10
}

/// Virtual times wrap.
#[inline(always)]
pub const fn is_before(one: u64, other: u64) -> bool {
    one.wrapping_sub(other).cast_signed() < 0
}

/// How much a group's children have lately wanted to run.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    epoch: u64,
    /// The time in which any child was runnable, and the sum of each one's time by its weight.
    time: u64,
    weighted: u64,
}

/// What the decayed sum is of something that is always runnable.
#[inline(always)]
const fn span(now: u64) -> u64 {
    HALF_LIFE + now % HALF_LIFE
}

impl Load {
    #[inline(always)]
    const fn halvings(&self, now: u64) -> u64 {
        let epochs = (now >> HALF_LIFE_BITS).saturating_sub(self.epoch);
        if epochs < 63 { epochs } else { 63 }
    }

    /// The sum of the children's weights, each by the share of the time that it is runnable. In 1/256.
    #[inline(always)]
    pub const fn weight(&self, now: u64) -> u64 {
        (self.weighted >> self.halvings(now)) / (span(now) >> 8)
    }

    /// Notes that a child was runnable for `ns`. Returns for how long that makes the group so.
    #[inline(always)]
    pub fn add(&mut self, now: u64, weight: u64, ns: u64) -> u64 {
        let (halvings, ns) = (self.halvings(now), ns.min(MAX_NS));
        let time = self.time >> halvings;
        let own = ns.min(span(now).saturating_sub(time));
        self.epoch = self.epoch.max(now >> HALF_LIFE_BITS);
        (self.time, self.weighted) = (time + own, (self.weighted >> halvings) + weight * ns);
        own
    }
}

/// How fast a task's virtual time runs. It is 65,536 for a weight of [`NICE_0`].
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scale(u64);

impl Scale {
    #[inline(always)]
    pub fn of(weight: u64) -> Self {
        Self((NICE_0 << 16) / weight.max(1))
    }

    /// For a child of this weight inside a group. `load` is from [`Load::weight`].
    #[inline(always)]
    pub fn within(self, child: u64, load: u64, group: u64) -> Self {
        let load = load.max(child << 8).min(1 << 33);
        Self(((self.0 * load / group.max(1)) >> 8).clamp(16, 1 << 30))
    }

    #[inline(always)]
    pub fn vtime(self, ns: u64) -> u64 {
        (ns.min(MAX_NS) * self.0) >> 16
    }

    /// Keeps `vtime` no more than `behind` and `ahead` nanoseconds of its own from `now`.
    #[inline(always)]
    pub fn bound(self, vtime: u64, now: u64, [behind, ahead]: [u64; 2]) -> u64 {
        let (least, most) =
            (now.wrapping_sub(self.vtime(behind)), now.wrapping_add(self.vtime(ahead)));
        if is_before(vtime, least) {
            least
        } else if is_before(most, vtime) {
            most
        } else {
            vtime
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const STEP: u64 = 1_000_000;

    #[test]
    fn nice_weights_are_within_2_percent_of_the_kernels() {
        for (nice, kernels) in
            [(-20, 88_761), (-10, 9548), (-1, 1277), (0, 1024), (5, 335), (10, 110), (19, 15)]
        {
            let weight = nice_weight(120u32.strict_add_signed(nice));
            assert!(weight.abs_diff(kernels) * 50 <= kernels, "nice {nice}: {weight}");
        }
    }

    proptest! {
        #![proptest_config(crate::kernel::seeded())]

        #[test]
        fn a_groups_tasks_weigh_as_much_together_as_the_group(
            tasks in prop::collection::vec(15..4000u64, 1..20),
            group in 100..10_000u64,
            start in 0..1u64 << 50,
            steps in 1500..1700u64,
        ) {
            let (mut load, mut own, end) = (Load::default(), 0, start + steps * STEP);
            for step in 1..=steps {
                let added: u64 = tasks.iter().map(|task| load.add(start + step * STEP, *task, STEP)).sum();
                own += if step > steps - 1000 { added } else { 0 };
            }
            let weight = |task: &u64| {
                let scale = Scale::of(*task).within(*task, load.weight(end), group);
                (NICE_0 * STEP) as f64 / scale.vtime(STEP) as f64
            };
            let together: f64 = tasks.iter().map(weight).sum();
            prop_assert!((together / group as f64 - 1.0).abs() < 0.02, "{together}");
            prop_assert!(own.abs_diff(1000 * STEP) <= 10 * STEP, "the group was runnable for {own} ns");
        }

        #[test]
        fn a_bounded_time_is_near_and_one_that_is_near_stays(now in any::<u64>(), vtime in any::<u64>(), weight in 2..262_144u64) {
            let scale = Scale::of(weight).within(weight, u64::MAX, 2);
            let bounded = scale.bound(vtime, now, [STEP; 2]);
            prop_assert!(bounded.wrapping_sub(now).cast_signed().unsigned_abs() <= scale.vtime(STEP));
            prop_assert_eq!(scale.bound(bounded, now, [STEP; 2]), bounded);
        }
    }
}
