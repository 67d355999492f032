//! Run-queue delay: the map layouts, and the arithmetic of who kept a task waiting.

/// Each program and its tracepoint. The last is needed only for nudging.
pub const PROGRAMS: [(&str, &str); 3] = [
    ("colo_sched_switch", "sched_switch"),
    ("colo_sched_move", "sched_migrate_task"),
    ("colo_sched_wake", "sched_wakeup"),
];

/// Histogram buckets. The first ends at 1024 ns, each is twice as wide, and the last is open.
pub const BUCKETS: usize = 20;
/// How many changes of holder a CPU remembers. What a wait spans before them is not batch's fault.
pub const TURNS: u32 = 32;
/// A shorter wait behind batch is what a prompt preemption takes, and is counted but not blamed.
pub const BLAME_NS: u64 = 100_000;
/// The most nudges in a row for one wait, and how often they may start over. Each takes two turns.
const NUDGES: u16 = 6;
const ROUNDS: u16 = 3;
/// A nudge is charged to batch, and can use up all its share of a CPU that online never leaves. It
/// might hold a lock, so after this long without a turn of [`MEAL_NS`] it is let run.
const STARVED_NS: u64 = 1_000_000_000;
const MEAL_NS: u64 = 1_000_000;
/// How many cgroups' throttling each CPU keeps track of.
pub const THROTTLES_PER_CPU: u32 = 64;

/// Where the running kernel keeps what the programs read, in bytes from the start of each struct.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Offsets {
    pub task_pid: u32,
    pub task_flags: u32,
    pub task_cgroups: u32,
    pub task_cfs_rq: u32,
    pub task_run_delay: u32,
    pub task_last_queued: u32,
    pub css_set_cgroup: u32,
    pub cgroup_node: u32,
    pub cgroup_parent: u32,
    pub css_cgroup: u32,
    pub node_id: u32,
    pub cfs_rq_rq: u32,
    /// Zero on a kernel without quotas.
    pub cfs_rq_throttled: u32,
    pub rq_clock: u32,
    pub rq_cpu: u32,
    pub rq_curr: u32,
    /// Not an offset: the thread flags that ask for a reschedule.
    pub need_resched: u32,
}

/// A workload as the scheduler's programs know it: its cgroup id, and its class in the top bits.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Who(u64);

impl Who {
    /// Kernel threads, the idle task, and whatever else is in no workload.
    pub const NOBODY: Self = Self(0);
    const BATCH: u64 = 1 << 63;
    const PROTECTED: u64 = 1 << 62;

    pub const fn batch(cgroup: u64) -> Self {
        Self(cgroup | Self::BATCH)
    }

    pub const fn protected(cgroup: u64) -> Self {
        Self(cgroup | Self::PROTECTED)
    }

    /// Measured, but neither blamed nor defended.
    pub const fn bystander(cgroup: u64) -> Self {
        Self(cgroup)
    }

    #[inline(always)]
    pub const fn cgroup(self) -> u64 {
        self.0 & !(Self::BATCH | Self::PROTECTED)
    }

    #[inline(always)]
    pub const fn is_batch(self) -> bool {
        self.0 & Self::BATCH != 0
    }

    #[inline(always)]
    pub const fn is_protected(self) -> bool {
        self.0 & Self::PROTECTED != 0
    }
}

/// The waits of one cause.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Waits {
    pub total_ns: u64,
    pub histogram: [u64; BUCKETS],
}

/// One workload's waits, as one CPU saw them.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Delay {
    pub online: Waits,
    pub batch: Waits,
    pub quota: Waits,
    pub migrations: u64,
}

impl Delay {
    /// Adds a wait, of which these parts were behind batch and under a quota. The totals get each
    /// part, and the histogram of the largest gets the whole.
    #[inline(always)]
    pub fn add(&mut self, wait: u64, batch: u64, quota: u64) {
        let online = wait - batch - quota;
        self.online.total_ns += online;
        let main = if online == wait {
            &mut self.online
        } else {
            self.batch.total_ns += batch;
            self.quota.total_ns += quota;
            if quota >= batch && quota >= online {
                &mut self.quota
            } else if batch > online {
                &mut self.batch
            } else {
                &mut self.online
            }
        };
        if let Some(count) = main.histogram.get_mut(bucket(wait)) {
            *count += 1;
        }
    }
}

#[inline(always)]
#[expect(clippy::cast_possible_truncation, reason = "a bit's position is at most 64")]
const fn bucket(wait: u64) -> usize {
    // BPF has no instruction that finds the top bit.
    let (mut rest, mut bits, mut step) = (wait >> 10, 0u64, 16);
    if rest >> (BUCKETS - 2) != 0 {
        return BUCKETS - 1;
    }
    while step > 0 {
        if rest >> step != 0 {
            rest >>= step;
            bits += step;
        }
        step /= 2;
    }
    (bits + rest) as usize
}

/// The key under which a wait of online work behind batch is added up.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blame {
    pub victim: u64,
    pub culprit: u64,
    pub cpu: u64,
}

/// A stretch in which one workload held a CPU. It ends where the next starts.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Turn {
    start: u64,
    holder: Who,
}

/// One CPU's recent past, by its run queue's clock and under that queue's lock.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct History {
    newest: u32,
    /// How many more times `nudged` may be nudged off for the online task that is waiting here.
    nudges: u16,
    /// How many more workloads may be, after that one.
    rounds: u16,
    nudged: Who,
    /// When batch last ended a turn that was long enough to get something done.
    fed_at: u64,
    turns: [Turn; TURNS as usize],
    /// Keeps the next CPU's off these cache lines.
    _gap: [u64; 8],
}

impl History {
    #[inline(always)]
    pub fn holder(&self) -> Who {
        self.turns[(self.newest % TURNS) as usize].holder
    }

    #[inline(always)]
    pub fn hand_to(&mut self, holder: Who, now: u64) {
        let last = self.turns[(self.newest % TURNS) as usize];
        if holder != last.holder {
            if last.holder.is_batch() && now >= last.start + MEAL_NS {
                self.fed_at = now;
            }
            self.newest = self.newest.wrapping_add(1);
            self.turns[(self.newest % TURNS) as usize] = Turn { start: now, holder };
        }
    }

    /// Notes whether online work is waiting here.
    #[inline(always)]
    pub fn set_waiting(&mut self, is_waiting: bool) {
        (self.nudges, self.rounds) = if is_waiting { (NUDGES, ROUNDS) } else { (0, 0) };
    }

    /// Whether to nudge a batch workload that has just been chosen. One that is still chosen after
    /// all its nudges is owed the CPU, but that is no reason to let the next have a whole tick.
    #[inline(always)]
    pub fn take_nudge(&mut self, who: Who, now: u64) -> bool {
        if now > self.fed_at + STARVED_NS {
            return false;
        }
        if self.nudges == 0 && self.rounds > 0 && who != self.nudged {
            (self.nudges, self.rounds) = (NUDGES, self.rounds - 1);
        }
        if self.nudges == 0 {
            return false;
        }
        (self.nudges, self.nudged) = (self.nudges - 1, who);
        true
    }

    /// How long batch held the CPU from `since` until `now`. Tells `each` of every such turn.
    #[inline(always)]
    pub fn batch_time(&self, since: u64, now: u64, mut each: impl FnMut(Who, u64)) -> u64 {
        let (mut total, mut end) = (0, now);
        for age in 0..TURNS {
            if end <= since {
                break;
            }
            let turn = &self.turns[(self.newest.wrapping_sub(age) % TURNS) as usize];
            let start = turn.start.max(since).min(end);
            if turn.holder.is_batch() {
                total += end - start;
                each(turn.holder, end - start);
            }
            end = start;
        }
        total
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_wait_is_split_in_the_totals_and_whole_in_one_histogram() {
        let mut delay = Delay::default();
        delay.add(3000, 2000, 100);
        assert_eq!(
            [delay.batch, delay.online, delay.quota].map(|it| it.total_ns),
            [2000, 900, 100]
        );
        assert_eq!(delay.batch.histogram[..3], [0, 0, 1]);
        assert_eq!(delay.online.histogram, [0; BUCKETS]);
    }

    #[test]
    fn starved_batch_is_not_nudged_until_it_has_had_a_real_turn() {
        let (mut history, job, mut now) = (History::default(), Who::batch(1), 2 * STARVED_NS);
        history.set_waiting(true);
        let nudged_after = [0, MEAL_NS - 1, MEAL_NS].map(|turn| {
            history.hand_to(job, now);
            now += turn;
            history.hand_to(Who::protected(2), now);
            history.take_nudge(job, now)
        });
        assert_eq!(nudged_after, [false, false, true]);
    }

    #[test]
    fn nudges_run_out_for_each_workload_and_in_all() {
        let mut history = History::default();
        let mut count =
            |cgroup| (0..99).filter(|_| history.take_nudge(Who::batch(cgroup), 0)).count();
        assert_eq!(count(1), 0);
        history.set_waiting(true);
        let mut count =
            |cgroup| (0..99).filter(|_| history.take_nudge(Who::batch(cgroup), 0)).count();
        assert_eq!([1, 1, 2, 1, 2, 3].map(&mut count), [6, 0, 6, 6, 6, 0]);
    }

    proptest! {
    #![proptest_config(crate::kernel::seeded())]

            #[test]
            fn a_bucket_is_the_waits_top_bit(wait in any::<u64>(), shift in 0..64u32) {
                let wait: u64 = wait >> shift;
                let bits = (wait >> 10).checked_ilog2().map_or(0, |top| top as usize + 1);
                prop_assert_eq!(bucket(wait), bits.min(BUCKETS - 1));
            }

            #[test]
            fn batch_time_is_exact_within_memory(
                turns in proptest::collection::vec((0..4u64, 1..20u64), 1..TURNS as usize),
                since in 0..300u64,
            ) {
                let (mut history, mut held) = (History::default(), Vec::new());
                for (cgroup, length) in turns {
                    let who = if cgroup < 2 { Who::batch(cgroup) } else { Who::protected(cgroup) };
                    history.hand_to(who, held.len() as u64);
                    held.extend((0..length).map(|_| who));
                }
                let want = (0..).zip(&held).filter(|(at, who)| *at >= since && who.is_batch()).count();
                let mut told = 0;
                let total = history.batch_time(since, held.len() as u64, |_, part| told += part);
                prop_assert_eq!((total, told), (want as u64, want as u64));
            }
        }
}
