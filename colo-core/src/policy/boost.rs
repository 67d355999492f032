//! Burst and turbo, for online cgroups that their own quota throttles. Times are in microseconds.
//!
//! A throttled cgroup gets a burst, for as long as it uses it, and a higher quota, out of the room
//! that the node has below its safe load. When its owner changes the limit, it loses both.

#[cfg(test)]
mod tests;
mod turbo;

use std::time::Duration;

pub use self::turbo::Turbo;
use crate::{
    config::Cpu,
    model::{Health, Knob, Quota},
    snapshot::{cpu::Controller, quota::Throttling},
};

/// How long an unused burst stays. It is short, since an owner cannot lower a quota below it.
const BURST_HOLD: Duration = Duration::from_secs(60);
/// How long a raised quota outlasts the last throttling. Only giving it up shows if it is needed.
const TURBO_HOLD: Duration = Duration::from_secs(300);
/// How long a limit that its owner has just changed stands exactly as written.
const OWNERS_TURN: Duration = Duration::from_secs(30);
/// A smaller burst is not an owner's choice: on some kernels a write to `cpu.max` divides the
/// burst by 1,000.
const MIN_BURST: u64 = 1000;

pub fn support(controller: Controller) -> Health {
    match controller {
        Controller::V2 => Health::ENFORCED,
        Controller::V1 => Health::unsupported(
            "the cpu controller is on cgroup v1",
            "boot with systemd.unified_cgroup_hierarchy=1",
        ),
        Controller::Missing => super::cpu::support(controller),
    }
}

/// A limit as its owner set it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Own {
    pub quota: u64,
    pub period: u64,
    pub burst: u64,
}

impl Own {
    fn cpus(self, micros: u64) -> f64 {
        micros as f64 / self.period as f64
    }
}

/// One file's value, and what to say of it.
#[derive(Clone, Debug, PartialEq)]
pub struct Boost {
    micros: u64,
    pub action: String,
    pub evidence: String,
}

/// One cgroup that has a quota.
pub struct Limit {
    own: Own,
    /// The counters when they were last read.
    seen: Option<(Duration, Throttling)>,
    rest_until: Duration,
    burst_until: Duration,
    turbo_until: Duration,
    burst: Option<Boost>,
    raise: Option<Boost>,
}

impl Limit {
    pub fn new(own: Own) -> Self {
        let never = Duration::ZERO;
        let (rest_until, burst_until, turbo_until) = (never, never, never);
        Self { own, seen: None, rest_until, burst_until, turbo_until, burst: None, raise: None }
    }

    pub fn own(&self) -> Own {
        self.own
    }

    pub fn is_boosted(&self) -> bool {
        self.burst.is_some() || self.is_raised()
    }

    pub fn is_raised(&self) -> bool {
        self.raise.is_some()
    }

    /// Whether nothing has happened or is held, so that what its owner wants does not matter yet.
    pub fn is_quiet(&self, counters: Throttling) -> bool {
        !self.is_boosted() && self.seen.is_some_and(|(_, seen)| seen == counters)
    }

    /// Whether the node's load matters to it.
    pub fn wants_turbo(&self, now: Duration) -> bool {
        now < self.turbo_until
    }

    /// Each knob to hold, with its value.
    pub fn boosts(&self) -> impl Iterator<Item = (Knob, String, &Boost)> {
        let quota = |micros| Quota { micros: Some(micros), period: self.own.period }.to_string();
        let raise = self.raise.iter().map(move |it| (Knob::Quota, quota(it.micros), it));
        raise.chain(self.burst.iter().map(|it| (Knob::Burst, it.micros.to_string(), it)))
    }

    /// Takes note of what the owner wants now.
    pub fn follow(&mut self, now: Duration, own: Own) {
        let own = Own { burst: if own.burst < MIN_BURST { 0 } else { own.burst }, ..own };
        if own != self.own {
            let rest_until = if self.is_boosted() { now + OWNERS_TURN } else { self.rest_until };
            *self = Self { rest_until, ..Self::new(own) };
        }
    }

    pub fn take_back(&mut self) {
        self.raise = None;
    }

    /// Takes in the counters. Returns the evidence, if it was throttled and may be helped.
    pub fn observe(&mut self, now: Duration, counters: Throttling) -> Option<String> {
        let (then, before) = self.seen.replace((now, counters))?;
        let periods = counters.periods.saturating_sub(before.periods);
        let is_throttled = periods > 0 && now >= self.rest_until;
        if is_throttled {
            self.turbo_until = now + TURBO_HOLD;
        }
        if is_throttled || counters.bursts > before.bursts {
            self.burst_until = now + BURST_HOLD;
        }
        self.burst.take_if(|_| now >= self.burst_until);
        self.raise.take_if(|_| now >= self.turbo_until);
        is_throttled.then(|| {
            format!(
                "its limit of {:.2} CPUs throttled it in {periods} of its periods, for {} ms, in {:.1} s",
                self.own.cpus(self.own.quota),
                counters.micros.saturating_sub(before.micros) / 1000,
                (now - then).as_secs_f64(),
            )
        })
    }

    /// Answers throttling. Each write refills the quota, so a value changes seldom.
    pub fn help(&mut self, now: Duration, config: &Cpu, turbo: &mut Turbo, evidence: &str) {
        let own = self.own;
        // Never above the owner's quota, which can so be put back at any moment.
        let micros = odd(config.burst.of(own.quota));
        if self.burst.is_none() && own.burst == 0 && micros > 0 {
            let action = format!("let it burst by {:.1} ms", micros as f64 / 1e3);
            self.burst = Some(Boost { micros, action, evidence: evidence.into() });
        }

        let Some((room, load)) = turbo.room(now, config) else { return };
        let held = self.raise.as_ref().map_or(own.quota, |raise| raise.micros);
        let most = odd(scale(own.quota, config.turbo));
        let micros = odd(held.saturating_add(scale(own.period, room))).min(most);
        if micros > held && (micros == most || micros - held >= own.quota / 10) {
            turbo.promise(now, own.cpus(micros - held));
            self.raise = Some(Boost {
                micros,
                action: format!("raised its quota to {:.2} CPUs", own.cpus(micros)),
                evidence: format!("{evidence}; the node's load is {:.0}%", load * 100.0),
            });
        }
    }
}

/// The nearest odd number that is no greater. Owners write round ones, so an owner who doubles a
/// quota that Colo has doubled can still be told from Colo.
fn odd(micros: u64) -> u64 {
    micros.saturating_sub(1 - micros % 2)
}

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the cast saturates")]
fn scale(micros: u64, factor: f64) -> u64 {
    (micros as f64 * factor) as u64
}
