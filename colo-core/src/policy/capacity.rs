//! Learns what a virtual link really carries.
//!
//! While nothing holds it, batch's TCP settles at the rate of the narrowest point on its way. If that
//! is more than the link has lately been seen to carry with ease, it is taken for the link's ceiling.
//! Behind a policer, which drops and does not queue, TCP gets far less than that. So there the
//! ceiling is then raised for as long as batch fills it.
//!
//! A wrong guess holds back only batch, and each is tested again after a while.

use std::time::Duration;

use super::whole;

/// How long a new ceiling stands before it is measured again. That doubles each time that it is
/// confirmed, up to the second, which is also how long a peak is remembered.
const FIRST_TRUST: Duration = Duration::from_secs(60);
const TRUST: Duration = Duration::from_secs(900);
/// How long online is left unprotected for a measurement that comes to nothing.
const MAX_TRIAL: Duration = Duration::from_secs(5);
/// With this share of the sampled packets on congested connections, the path is full.
const CONGESTED: f64 = 0.25;
/// In bits a second. No link is sold that is so slow.
const LEAST: u64 = 5_000_000;
/// What was sent includes what filled the queue, and what was lost.
const MARGIN: f64 = 0.98;
/// A search for a policer's rate takes the first kind of step, and then the second.
const STEPS: [f64; 2] = [1.25, 1.05];
/// With this share of a ceiling, batch has all that the clock lets through.
const FILLED: f64 = 0.93;
/// A ceiling a little over a policer's rate is filled too.
const POLICER_MARGIN: f64 = 0.96;

/// What happened on a link since the last sample.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sample {
    /// In bits a second.
    pub online: u64,
    pub batch: u64,
    /// Shares of batch's sampled packets, and of its segments.
    pub congested: f64,
    pub queued: f64,
    pub retransmitted: f64,
    /// Whether Colo itself may be what slows batch.
    pub is_held: bool,
}

#[derive(Debug, Default)]
pub struct Learner {
    state: State,
    trust: Duration,
    /// Half of the highest recent rate, since a burst may only have filled a queue, and its time.
    peak: (u64, Duration),
    /// The rate of the last sample, if that was congested.
    plateau: Option<u64>,
    /// Whether the last sample fell short in a search. One timeout of TCP's can do that.
    is_unfilled: bool,
}

#[derive(Clone, Copy, Debug, Default)]
enum State {
    #[default]
    Unknown,
    /// `filled` is the highest ceiling that batch has filled, and `step` is an index in [`STEPS`].
    Searching {
        ceiling: u64,
        filled: u64,
        step: usize,
    },
    Known {
        ceiling: u64,
        since: Duration,
    },
    /// Batch is let go, to measure again.
    Testing {
        earlier: u64,
        since: Duration,
    },
}

impl Learner {
    pub fn ceiling(&self) -> Option<u64> {
        match self.state {
            State::Searching { ceiling, .. } | State::Known { ceiling, .. } => Some(ceiling),
            State::Unknown | State::Testing { .. } => None,
        }
    }

    pub fn observe(&mut self, now: Duration, sample: Sample) {
        let rate = sample.online + sample.batch;
        if rate / 2 >= self.peak.0 || now >= self.peak.1 + TRUST {
            self.peak = (rate / 2, now);
        }
        let (measured, was_unfilled) =
            (self.measure(now, sample), std::mem::take(&mut self.is_unfilled));
        self.state = match (self.state, measured) {
            (State::Searching { ceiling, filled, step }, _) => {
                if rate as f64 >= ceiling as f64 * FILLED {
                    search(now, ceiling, step)
                } else if sample.retransmitted > 0.0 && was_unfilled {
                    search(now, filled, step + 1)
                } else {
                    self.is_unfilled = true;
                    self.state
                }
            }
            (State::Known { ceiling, .. }, _) if sample.online > ceiling / 5 * 6 => State::Unknown,
            (State::Known { ceiling, since }, _) => {
                let is_full = rate >= ceiling / 5 * 4 || sample.congested >= CONGESTED;
                if now < since + self.trust || !is_full || sample.batch < rate / 2 {
                    return;
                }
                self.plateau = None;
                State::Testing { earlier: ceiling, since: now }
            }
            (State::Testing { earlier, .. }, Some(new)) => {
                let agrees = match new {
                    State::Known { ceiling, .. } => ceiling.abs_diff(earlier) <= earlier / 8,
                    _ => true,
                };
                self.trust = if agrees { TRUST.min(self.trust * 2) } else { FIRST_TRUST };
                new
            }
            (State::Testing { earlier, since }, None) if now >= since + MAX_TRIAL => {
                if rate > earlier / 5 * 6 {
                    State::Unknown
                } else {
                    self.trust = TRUST.min(self.trust * 2);
                    State::Known { ceiling: earlier, since: now }
                }
            }
            (State::Unknown, Some(new)) => {
                self.trust = FIRST_TRUST;
                new
            }
            (same, None) => same,
        };
    }

    /// What follows if this sample and the last show the rate at which the path is full.
    fn measure(&mut self, now: Duration, sample: Sample) -> Option<State> {
        let (rate, earlier) = (sample.online + sample.batch, self.plateau.take());
        let is_evidence =
            sample.congested >= CONGESTED && !sample.is_held && sample.batch >= rate / 2;
        if !is_evidence || rate < LEAST.max(self.peak.0) {
            return None;
        }
        self.plateau = Some(rate);
        let ceiling = whole(rate as f64 * (1.0 - sample.retransmitted.min(0.5)) * MARGIN);
        if sample.queued < CONGESTED {
            return earlier.map(|_| State::Searching { ceiling, filled: ceiling, step: 0 });
        }
        (earlier?.abs_diff(rate) <= rate / 8).then_some(State::Known { ceiling, since: now })
    }
}

fn search(now: Duration, filled: u64, step: usize) -> State {
    match STEPS.get(step) {
        Some(factor) => State::Searching { ceiling: whole(filled as f64 * factor), filled, step },
        None => State::Known { ceiling: whole(filled as f64 * POLICER_MARGIN), since: now },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MBIT: u64 = 1_000_000;

    /// Each is a second, online's and batch's Mbit/s, and whether batch is congested.
    fn learnt(samples: &[(u64, u64, u64, bool)]) -> Option<u64> {
        let mut learner = Learner::default();
        for &(second, online, batch, is_congested) in samples {
            let (online, batch, congested) = (online * MBIT, batch * MBIT, is_congested.into());
            let sample =
                Sample { online, batch, congested, queued: congested, ..Sample::default() };
            learner.observe(Duration::from_secs(second), sample);
        }
        learner.ceiling().map(|rate| rate / MBIT)
    }

    #[test]
    fn a_congested_plateau_is_the_ceiling_until_it_is_disproved_or_old() {
        let plateau = [(1, 10, 90, true), (2, 10, 90, true)];
        let then = |sample| learnt(&[plateau[0], plateau[1], sample]);
        assert_eq!([learnt(&plateau[..1]), learnt(&plateau)], [None, Some(98)]);
        assert_eq!([then((3, 0, 95, true)), then((3, 200, 9, false))], [Some(98), None]);
        assert_eq!([then((999, 0, 5, false)), then((999, 0, 95, false))], [Some(98), None]);
    }

    #[test]
    fn a_ceiling_follows_a_link_that_slows_and_is_kept_while_online_needs_it() {
        let first = [(1, 0, 5000, true), (2, 0, 5000, true)];
        let then = |later: &[_]| learnt(&[&first, later].concat());
        assert_eq!(
            then(&[(999, 0, 750, true), (1000, 0, 750, true), (1001, 0, 750, true)]),
            Some(735)
        );
        assert_eq!(then(&[(999, 4000, 800, true)]), Some(4900));
        assert_eq!(then(&[(99, 0, 4800, true), (104, 4000, 900, true)]), Some(4900));
    }

    #[test]
    fn behind_a_policer_the_ceiling_climbs_to_just_under_its_rate() {
        let mut learner = Learner::default();
        for second in 0..30 {
            let paced = learner.ceiling().map(|it| it / 100 * 96).filter(|it| *it <= 100 * MBIT);
            let batch = paced.unwrap_or(35 * MBIT);
            let sample = Sample { batch, congested: 1.0, retransmitted: 0.1, ..Sample::default() };
            learner.observe(Duration::from_secs(second), sample);
        }
        assert!(
            learner.ceiling().is_some_and(|it| (92..=100).contains(&(it / MBIT))),
            "{learner:?}"
        );
    }

    #[test]
    fn a_slow_destination_is_no_ceiling_for_a_link_that_has_carried_more() {
        assert_eq!(learnt(&[(1, 900, 0, false), (2, 0, 50, true), (3, 0, 50, true)]), None);
        assert_eq!(learnt(&[(1, 0, 50, false), (2, 0, 50, false)]), None);
    }
}
