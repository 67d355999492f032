//! How much of one disk batch may have, from the latency that online work sees there.
//!
//! Nothing is limited unless online is using the disk. Normal latency is learned while batch is
//! calm; if it never is, batch is held at its floor for a moment to find out. Latency above normal
//! halves batch's rate. The rate then climbs: quickly, and slowly near where it last did harm.
//!
//! Rates are in bytes a second, and a request counts as [`MIN_REQUEST`] bytes at least, so that one
//! figure limits both bandwidth and IOPS. They lie on a ladder, whose rung 0 is the floor.

use std::{collections::VecDeque, time::Duration};

use crate::{
    config,
    sense::io::{Flow, Flows},
};

pub(crate) const MIN_REQUEST: u64 = 32 << 10;
const RUNGS_TO_DOUBLE: u32 = 6;
const TOP_RUNG: u32 = 24 * RUNGS_TO_DOUBLE;
const STRIDE: u32 = RUNGS_TO_DOUBLE / 2;
/// How long a rate must be harmless before a stride, and before a single rung.
const BEFORE_STRIDE: Duration = Duration::from_millis(400);
const BEFORE_RUNG: Duration = Duration::from_secs(4);
/// The longest that what batch has queued is waited for.
const DRAIN: Duration = Duration::from_secs(3);

/// Online is using a disk after IO in this many samples, and until a gap of this length.
const SAMPLES_OF_USE: u32 = 3;
const GAP: Duration = Duration::from_secs(2);
/// So many reads in one sample are use at once. Writes in a burst are mostly writeback, for which
/// nobody waits.
const READS_OF_USE: u64 = 16;
/// Latency is averaged until there is this much to go on. The kernel counts whole milliseconds.
const ENOUGH: Flow = Flow { ios: 16, bytes: 0, millis: 10 };
const LONGEST_WINDOW: Duration = Duration::from_secs(1);
/// How many calm windows tell what is normal, and for how long.
const FEWEST_CALM: usize = 4;
const MOST_CALM: usize = 16;
const STALE: Duration = Duration::from_secs(120);

/// What happened on the disk since the last sample.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sample {
    pub length: Duration,
    /// Completed, by anyone.
    pub disk: Flows,
    /// Sent.
    pub online: Flows,
    pub batch: Flows,
    /// The most that any one batch workload sent, scaled up from its part of the rate to the whole.
    pub demand: u64,
}

/// The bytes that IO counts as, in its busier direction.
pub(crate) fn weight(flows: Flows) -> u64 {
    let [reads, writes] = flows.map(|it| it.bytes.max(it.ios.saturating_mul(MIN_REQUEST)));
    reads.max(writes)
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Verdict {
    /// Batch is busy, and nothing is known to compare with.
    Unknown,
    /// In milliseconds.
    Harm {
        latency: f64,
        normal: f64,
    },
    Fine,
}

/// Reads or writes.
#[derive(Debug, Default)]
struct Lane {
    /// In how many samples online has had IO since its last gap, and when it last had.
    used: (u32, Duration),
    window: Flow,
    length: Duration,
    /// The weight of the IO that batch had in this window, and whether it was busy in the last.
    load: u64,
    was_busy: bool,
    /// The mean latencies of the latest calm windows, and when the last of them ended.
    calm: VecDeque<f64>,
    calm_at: Duration,
}

impl Lane {
    fn is_used(&self) -> bool {
        self.used.0 >= SAMPLES_OF_USE
    }

    fn note_use(&mut self, now: Duration, samples: u32) {
        if samples > 0 {
            self.used = (self.used.0.saturating_add(samples), now);
        } else if now > self.used.1 + GAP {
            (self.used.0, self.window, self.length, self.load) = <_>::default();
        }
        if now > self.calm_at + STALE {
            self.calm.clear();
        }
    }

    /// `None` while the window is open. If `is_held_down`, batch is as calm as it can be made.
    fn judge(&mut self, now: Duration, config: &config::Io, is_held_down: bool) -> Option<Verdict> {
        let Flow { ios, millis, .. } = self.window;
        let is_enough = ios >= ENOUGH.ios && millis >= ENOUGH.millis;
        let is_busy = per_second(self.load, self.length) > 2.0 * floor(config);
        if ios == 0 || !(is_enough || self.length >= LONGEST_WINDOW) {
            return (is_busy && self.calm.len() < FEWEST_CALM).then_some(Verdict::Unknown);
        }
        (self.window, self.length, self.load) = <_>::default();
        let latency = millis as f64 / ios as f64;
        let is_calm = !(std::mem::replace(&mut self.was_busy, is_busy) || is_busy);
        if is_calm || is_held_down {
            self.calm.truncate(MOST_CALM - 1);
            self.calm.push_front(latency);
            self.calm_at = now;
        }
        if self.calm.len() < FEWEST_CALM {
            return is_busy.then_some(Verdict::Unknown);
        }
        let normal = median(self.calm.iter().copied());
        let scatter = median(self.calm.iter().map(|it| (it - normal).abs()));
        let most = normal * (1.0 + config.tolerance.fraction()) + 4.0 * scatter + 1.0 / ios as f64;
        if latency <= most {
            Some(Verdict::Fine)
        } else {
            (!is_calm).then_some(Verdict::Harm { latency, normal })
        }
    }
}

#[derive(Debug)]
struct Hold {
    rung: u32,
    /// The rung at which harm was last seen.
    harmful: Option<u32>,
    since: Duration,
    /// Whether the disk is still working off what batch queued before the last cut.
    is_draining: bool,
    /// Since the rung was taken.
    demand: u64,
    /// It stays as it was at first, so that the record of a long hold folds into a few entries.
    evidence: String,
}

impl Hold {
    fn step(&mut self, now: Duration, rung: u32) {
        self.is_draining = rung <= self.rung;
        (self.rung, self.since, self.demand) = (rung.min(TOP_RUNG), now, 0);
    }
}

#[derive(Debug, Default)]
pub(crate) struct Limiter {
    lanes: [Lane; 2],
    hold: Option<Hold>,
}

impl Limiter {
    /// Batch's rate, and the reason for it.
    pub(crate) fn limit(&self, config: &config::Io) -> Option<(u64, &str)> {
        self.hold.as_ref().map(|hold| (rate(config, hold.rung), &*hold.evidence))
    }

    pub(crate) fn observe(&mut self, now: Duration, sample: &Sample, config: &config::Io) {
        let total = |flows: Flows| flows[0].bytes.saturating_add(flows[1].bytes);
        // What batch sent earlier shows only here. The margin is for online's requests in flight.
        let others = total(sample.disk).saturating_sub(total(sample.online).saturating_mul(5) / 4);
        let is_held_down =
            self.hold.as_ref().is_some_and(|hold| hold.rung == 0 && now > hold.since + DRAIN);
        let mut verdicts = [None; 2];
        for (direction, lane) in self.lanes.iter_mut().enumerate() {
            let ios = sample.online[direction].ios;
            let is_plain = direction == 0 && ios >= READS_OF_USE;
            lane.note_use(now, if is_plain { SAMPLES_OF_USE } else { u32::from(ios > 0) });
            if lane.is_used() {
                lane.window = lane.window.merge(sample.disk[direction], u64::saturating_add);
                lane.length += sample.length;
                lane.load = lane.load.saturating_add(weight(sample.batch).max(others));
                verdicts[direction] = lane.judge(now, config, is_held_down);
            }
        }
        if !self.lanes.iter().any(Lane::is_used) {
            self.hold = None;
            return;
        }

        let mut named = verdicts.into_iter().zip(["reads", "writes"]);
        let trouble =
            named.find_map(|(it, name)| Some((it.filter(|it| *it != Verdict::Fine)?, name)));
        let Some(hold) = &mut self.hold else {
            // The disk may be busy with work that is not batch's, such as a RAID's resync.
            let trouble = trouble.filter(|_| weight(sample.batch) > 0);
            self.hold = trouble.map(|(verdict, name)| Hold {
                rung: 0,
                harmful: None,
                since: now,
                is_draining: true,
                demand: 0,
                evidence: evidence(verdict, name),
            });
            return;
        };
        let (held, allowed) = (now.saturating_sub(hold.since), rate(config, hold.rung) as f64);
        hold.demand = hold.demand.saturating_add(sample.demand);
        if hold.is_draining {
            hold.is_draining = held < DRAIN && per_second(others, sample.length) > 2.0 * allowed;
            return;
        }
        match trouble {
            Some(_) if hold.rung == 0 => {}
            Some((Verdict::Unknown, _)) => hold.step(now, 0),
            Some(_) if hold.demand == 0 => {}
            Some(_) => {
                hold.harmful = Some(hold.rung);
                hold.step(now, hold.rung.saturating_sub(RUNGS_TO_DOUBLE));
            }
            None => {
                let is_known = |lane: &Lane| !lane.is_used() || lane.calm.len() >= FEWEST_CALM;
                let is_fine = verdicts.contains(&Some(Verdict::Fine));
                let is_near = |harmful: u32| hold.rung.abs_diff(harmful) <= STRIDE;
                let (rungs, wait) = match hold.harmful {
                    Some(harmful) if is_near(harmful) => (1, BEFORE_RUNG),
                    _ => (STRIDE, BEFORE_STRIDE),
                };
                if is_fine && held >= wait && self.lanes.iter().all(is_known) {
                    if per_second(hold.demand, held) >= allowed / 2.0 {
                        hold.step(now, hold.rung + rungs);
                    } else if held > 2 * BEFORE_RUNG {
                        // A rate that batch does not use is unproven. Judge its demand afresh.
                        (hold.since, hold.demand) = (now, 0);
                    }
                }
            }
        }
    }
}

fn evidence(verdict: Verdict, direction: &str) -> String {
    match verdict {
        Verdict::Harm { latency, normal } => format!(
            "online is using the disk, and {direction} took {latency:.2} ms, against {normal:.2} \
             ms without batch"
        ),
        _ => format!("online is using the disk, and its {direction} must be timed without batch"),
    }
}

fn floor(config: &config::Io) -> f64 {
    rate(config, 0) as f64
}

fn rate(config: &config::Io, rung: u32) -> u64 {
    /// The sixth roots of 2, in thousandths.
    const STEPS: [u64; RUNGS_TO_DOUBLE as usize] = [1000, 1122, 1260, 1414, 1587, 1782];
    let within = config.batch_min.bps() / 8 * STEPS[(rung % RUNGS_TO_DOUBLE) as usize] / 1000;
    within.saturating_mul(1 << (rung / RUNGS_TO_DOUBLE))
}

fn per_second(amount: u64, length: Duration) -> f64 {
    amount as f64 / length.as_secs_f64().max(1e-3)
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or_default()
}

#[cfg(test)]
mod tests;
