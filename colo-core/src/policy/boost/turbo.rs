//! How much room the node has for raised quotas.
//!
//! Load is the CPU time of all but batch over the last second, as a share of the node. Quotas are
//! raised until load would be a little short of safe. If it passes safe they are all taken back,
//! and turbo rests, for twice as long each time.

use std::{collections::VecDeque, time::Duration};

use crate::{config::Cpu, snapshot::quota::Use};

const WINDOW: Duration = Duration::from_secs(1);
/// The part of the safe load that raised quotas may fill.
const AIM: f64 = 0.9;
const FIRST_REST: Duration = Duration::from_secs(5);
const LAST_REST: Duration = Duration::from_secs(160);

#[derive(Default)]
pub struct Turbo {
    /// Each with when it ended, newest last.
    uses: VecDeque<(Duration, Use)>,
    /// CPUs that were given out too lately to show in the load, and until when.
    promised: (f64, Duration),
    rest: Duration,
    rest_until: Duration,
}

impl Turbo {
    pub fn observe(&mut self, now: Duration, used: Use) {
        self.uses.retain(|(ended, _)| now < *ended + WINDOW);
        self.uses.push_back((now, used));
    }

    /// For when load is no longer being read.
    pub fn forget_load(&mut self) {
        self.uses.clear();
    }

    /// The load and the number of CPUs, once there is enough to go by.
    fn load(&self) -> Option<(f64, f64)> {
        let cpus = self.uses.back()?.1.cpus as f64;
        let sum = |part: fn(&Use) -> Duration| self.uses.iter().map(|(_, it)| part(it)).sum();
        let (span, busy): (Duration, Duration) = (sum(|it| it.span), sum(|it| it.all));
        let online = busy.saturating_sub(sum(|it| it.batch));
        (span >= WINDOW / 2 && cpus > 0.0).then(|| (online.div_duration_f64(span) / cpus, cpus))
    }

    /// The CPUs that may be given out, and the load.
    pub(super) fn room(&self, now: Duration, config: &Cpu) -> Option<(f64, f64)> {
        let (load, cpus) = self.load().filter(|_| now >= self.rest_until)?;
        let room = (config.safe_load.fraction() * AIM - load) * cpus - self.promised(now);
        (room > 0.0).then_some((room, load))
    }

    pub(super) fn promise(&mut self, now: Duration, cpus: f64) {
        self.promised = (self.promised(now) + cpus, now + WINDOW * 2);
    }

    fn promised(&self, now: Duration) -> f64 {
        if now < self.promised.1 { self.promised.0 } else { 0.0 }
    }

    /// For while some quota is raised. Returns the evidence, if all must be taken back.
    pub fn overload(&mut self, now: Duration, config: &Cpu) -> Option<String> {
        let evidence = match self.load() {
            Some((load, _)) if load < config.safe_load.fraction() => return None,
            Some((load, _)) => {
                format!("the node's load is {:.0}%, and {} is safe", load * 100.0, config.safe_load)
            }
            None => "the node's load is not known".into(),
        };
        let rest = if now < self.rest_until + LAST_REST { self.rest * 2 } else { FIRST_REST };
        self.rest = rest.clamp(FIRST_REST, LAST_REST);
        self.rest_until = now + self.rest;
        Some(evidence)
    }
}
