//! How much of one disk batch may have, from the latency that online work sees there.
//!
//! Nothing is limited unless online is using the disk. Normal latency is learned while batch is
//! calm; if it never is, batch is held at its floor for a moment to find out. Latency above normal
//! halves batch's rate. The rate then climbs: quickly, and slowly near where it last did harm.
//!
//! The kernel times each disk's reads and writes, whoever sent them, and how long online's threads
//! were blocked, which misses asynchronous IO. Each of the three can show harm.
//!
//! Rates are in bytes a second, and a request counts as [`MIN_REQUEST`] bytes at least, so that one
//! figure limits both bandwidth and IOPS. They lie on a scale, whose step 0 is the floor.

use std::time::Duration;

use super::lane::{Lane, SIGNS_OF_USE, Verdict, Window, per_second};
use crate::{config, snapshot::io::Flows};

pub const MIN_REQUEST: u64 = 32 << 10;
const RUNGS_TO_DOUBLE: u32 = 6;
const TOP_RUNG: u32 = 24 * RUNGS_TO_DOUBLE;
const STRIDE: u32 = RUNGS_TO_DOUBLE / 2;
/// The kernel lets a cgroup run up to 100 ms ahead of its limit, and takes that back at the next
/// one. Straight from 500 MB/s to the floor, batch could so do no IO at all for 50 s.
const DEEPEST_CUT: u32 = 4 * RUNGS_TO_DOUBLE;
/// How long a rate must be harmless before a stride, and before a single step.
const BEFORE_STRIDE: Duration = Duration::from_millis(400);
const BEFORE_RUNG: Duration = Duration::from_secs(4);
/// The longest that what batch has queued is waited for.
const DRAIN: Duration = Duration::from_secs(3);

/// So many reads in one sample are use at once.
const MANY_READS: u64 = 16;
/// Fewer writes in a sample than this are mostly logs. If a thread waits for them, that shows.
const SOME_WRITES: u64 = 4;
const LANES: [&str; 3] = ["reads", "writes", "waits for IO"];

/// What happened on the disk since the last sample.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sample {
    pub length: Duration,
    /// Completed, by anyone.
    pub disk: Flows,
    /// Sent.
    pub online: Flows,
    pub batch: Flows,
    /// For how many milliseconds the online cgroups that sent any were blocked on IO.
    pub blocked: u64,
    /// The most that any one batch workload sent, scaled up from its part of the rate to the whole.
    pub demand: u64,
}

/// The bytes that IO counts as, in its busier direction.
pub fn weight(flows: Flows) -> u64 {
    let [reads, writes] = flows.map(|it| it.bytes.max(it.ios.saturating_mul(MIN_REQUEST)));
    reads.max(writes)
}

impl Sample {
    /// The bytes that the disk completed for all but online. What batch sent earlier shows only
    /// here. The margin is for online's requests in flight.
    fn others(&self, direction: usize) -> u64 {
        self.disk[direction]
            .bytes
            .saturating_sub(self.online[direction].bytes.saturating_mul(5) / 4)
    }

    fn all_others(&self) -> u64 {
        self.others(0).saturating_add(self.others(1))
    }

    /// In the order of [`LANES`]: the signs that online uses each, and what was timed.
    fn lanes(&self) -> [(u32, Window); 3] {
        let (length, load) = (self.length, weight(self.batch).max(self.all_others()));
        let timed = |direction: usize| {
            let (requests, millis) = (self.disk[direction].ios, self.disk[direction].millis);
            Window { length, load, requests, millis, bulk: self.others(direction) }
        };
        // What was sent to a volume may have gone to another of its disks or paths. Then there is
        // nothing to time here, and a lane that waited to learn its normal would wait for ever.
        let [reads, writes] =
            [0, 1].map(|it| if self.disk[it].ios > 0 { self.online[it].ios } else { 0 });
        let requests = self.online[0].ios.saturating_add(self.online[1].ios);
        [
            (if reads >= MANY_READS { SIGNS_OF_USE } else { u32::from(reads > 0) }, timed(0)),
            (u32::from(writes >= SOME_WRITES), timed(1)),
            (
                u32::from(self.blocked > 0 && (reads > 0 || writes > 0)),
                Window { length, load, requests, millis: self.blocked, bulk: 0 },
            ),
        ]
    }
}

#[derive(Debug)]
struct Hold {
    step: u32,
    /// The step at which harm was last seen.
    harmful: Option<u32>,
    since: Duration,
    /// Whether the disk is still working off what batch queued before the last cut.
    is_draining: bool,
    /// Since the step was taken.
    demand: u64,
    /// It stays as it was at first, so that the record of a long hold folds into a few entries.
    evidence: String,
}

impl Hold {
    fn step(&mut self, now: Duration, step: u32) {
        self.is_draining = step <= self.step;
        (self.step, self.since, self.demand) = (step.min(TOP_RUNG), now, 0);
    }
}

#[derive(Debug, Default)]
pub struct Limiter {
    lanes: [Lane; 3],
    hold: Option<Hold>,
}

impl Limiter {
    /// Batch's rate, and the reason for it.
    pub fn limit(&self, config: &config::Io) -> Option<(u64, &str)> {
        self.hold.as_ref().map(|hold| (rate(config, hold.step), &*hold.evidence))
    }

    pub fn observe(&mut self, now: Duration, sample: &Sample, config: &config::Io) {
        let is_held_down =
            self.hold.as_ref().is_some_and(|hold| hold.step == 0 && now > hold.since + DRAIN);
        let mut verdicts = Vec::new();
        for (lane, (signs, window)) in self.lanes.iter_mut().zip(sample.lanes()) {
            lane.add(now, signs, window);
            verdicts.push(lane.judge(now, config, is_held_down));
        }
        if !self.lanes.iter().any(Lane::is_used) {
            self.hold = None;
            return;
        }

        let mut named = verdicts.iter().zip(LANES);
        let trouble =
            named.find_map(|(it, name)| Some((it.filter(|it| *it != Verdict::Fine)?, name)));
        let Some(hold) = &mut self.hold else {
            // The disk may be busy with work that is not batch's, such as a RAID's resync.
            let trouble = trouble.filter(|_| weight(sample.batch) > 0);
            self.hold = trouble.map(|(verdict, name)| Hold {
                step: 0,
                harmful: None,
                since: now,
                is_draining: true,
                demand: 0,
                evidence: evidence(verdict, name),
            });
            return;
        };
        let (held, allowed) = (now.saturating_sub(hold.since), rate(config, hold.step) as f64);
        hold.demand = hold.demand.saturating_add(sample.demand);
        if hold.is_draining {
            hold.is_draining =
                held < DRAIN && per_second(sample.all_others(), sample.length) > 2.0 * allowed;
            return;
        }
        match trouble {
            Some(_) if hold.step == 0 || hold.demand == 0 => {}
            Some((Verdict::Unknown, _)) => hold.step(now, hold.step.saturating_sub(DEEPEST_CUT)),
            Some(_) => {
                hold.harmful = Some(hold.step);
                hold.step(now, hold.step.saturating_sub(RUNGS_TO_DOUBLE));
            }
            None => {
                let is_known = |lane: &Lane| !lane.is_used() || lane.knows_normal();
                let is_fine = verdicts.contains(&Some(Verdict::Fine));
                let is_near = |harmful: u32| hold.step.abs_diff(harmful) <= STRIDE;
                let (steps, wait) = match hold.harmful {
                    Some(harmful) if is_near(harmful) => (1, BEFORE_RUNG),
                    _ => (STRIDE, BEFORE_STRIDE),
                };
                if is_fine && held >= wait && self.lanes.iter().all(is_known) {
                    if per_second(hold.demand, held) >= allowed / 2.0 {
                        hold.step(now, hold.step + steps);
                    } else if held > 2 * BEFORE_RUNG {
                        // A rate that batch does not use is unproven. Judge its demand afresh.
                        (hold.since, hold.demand) = (now, 0);
                    }
                }
            }
        }
    }
}

fn evidence(verdict: Verdict, lane: &str) -> String {
    match verdict {
        Verdict::Harm { latency, normal } => format!(
            "online is using the disk, and {lane} took {latency:.2} ms, against {normal:.2} \
             ms without batch"
        ),
        _ => format!("online is using the disk, and its {lane} must be timed without batch"),
    }
}

fn rate(config: &config::Io, step: u32) -> u64 {
    /// The sixth roots of 2, in thousandths.
    const STEPS: [u64; RUNGS_TO_DOUBLE as usize] = [1000, 1122, 1260, 1414, 1587, 1782];
    let within = config.floor() * STEPS[(step % RUNGS_TO_DOUBLE) as usize] / 1000;
    within.saturating_mul(1 << (step / RUNGS_TO_DOUBLE))
}

#[cfg(test)]
mod tests;
