//! One service's objective: when to experiment for it, and what follows from each verdict.

use std::time::Duration;

use super::{
    Census, Node,
    limits::Limits,
    verdict::{P99, Verdict},
};
use crate::{
    model::{
        Event, Members,
        latency::{Objective, Requests, Standing},
    },
    policy::{
        incident::{self, Bisection, Stage},
        latency::{
            comparison::{self, Comparison},
            windows::Arms,
        },
        measures::ControlPlan,
    },
};

/// With fewer requests a second, an experiment would keep batch waiting for many minutes.
const MIN_RATE: f64 = 50.0;
/// How long the limits outlast such a lack of requests, or of busy batch.
const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
/// After this many pairs with enough requests, a limit is judged by the best guess.
const TRIAL_PAIRS: usize = 5;
/// After this many, batch that has not been convicted is acquitted.
const ACCUSATION_PAIRS: usize = 12;
/// A test has recovered the service if it shows this much of the harm that was first found.
const RECOVERED: f64 = 0.55;
/// A miss of up to this, as a logarithm, is answered by one step, and a worse one by a new search.
const SLIGHT: f64 = 0.1;
/// The p99 looks high when slow requests outnumber their due by this many standard deviations.
const ALARM: f64 = 4.0;
/// A p99 that is above its latency in this many requests is so without such a sign.
const MAX_WATCHED: u64 = 20_000;
/// How long a service that misses without batch goes before its next experiment. It doubles.
const EXCUSED: (Duration, Duration) = (Duration::from_secs(60), Duration::from_secs(960));

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Urgency {
    Routine,
    Suspicious,
    /// Batch is known to do harm, so experiments are not rationed.
    Proven,
}

pub(super) struct Service {
    path: String,
    pub objective: Objective,
    pub standing: Standing,
    limits: Limits,
    /// Who is suspected, and the log of the slowdown that they all cause.
    accusation: Option<(Bisection, f64)>,
    /// The paths of all who were last accused, and of those of them who were convicted.
    accused: Vec<String>,
    culprits: Vec<String>,
    last_busy: Duration,
    comparison: Comparison,
    /// How many of its pairs have come since it had enough requests.
    looks: usize,
    /// The requests since the p99 was last looked at for free.
    watched: Requests,
    /// The last p99 that is known without batch, in nanoseconds.
    baseline: Option<f64>,
    is_suspicious: bool,
    has_requests: bool,
    last_served: Duration,
    /// Until when there is no experiment, and how long that wait was.
    excused: (Duration, Duration),
}

impl Service {
    pub(super) fn new(path: &str, objective: Objective) -> Self {
        Self {
            path: path.into(),
            objective,
            standing: Standing::Measuring,
            limits: Limits::default(),
            accusation: None,
            accused: Vec::new(),
            culprits: Vec::new(),
            last_busy: Duration::ZERO,
            comparison: Comparison::default(),
            looks: 0,
            watched: <_>::default(),
            baseline: None,
            is_suspicious: false,
            has_requests: false,
            last_served: Duration::ZERO,
            excused: <_>::default(),
        }
    }

    pub(super) fn stand_down(&mut self, standing: Standing) {
        *self = Self { standing, ..Self::new(&self.path, self.objective) };
    }

    pub(super) fn retain_culprits(&mut self, members: &Members) {
        self.limits.retain(|path| members.is_batch(path));
        // A limit on a disk is on the outermost workload, which can outlive the culprits in it.
        let has_ended = |path: &mut String| !members.is_batch(path);
        if self.culprits.extract_if(.., has_ended).count() > 0 && self.culprits.is_empty() {
            self.stand_down(Standing::Measuring);
        }
    }

    pub(super) fn bisection(&self) -> Option<&Bisection> {
        self.accusation.as_ref().map(|(bisection, _)| bisection)
    }

    pub(super) fn urgency(&self, now: Duration) -> Option<Urgency> {
        if !self.has_requests || now < self.excused.0 {
            None
        } else if self.accusation.is_some() || self.limits.is_searching() {
            Some(Urgency::Proven)
        } else if self.is_suspicious {
            Some(Urgency::Suspicious)
        } else {
            // A latency can be checked with batch running. A slowdown cannot.
            self.objective.slowdown.map(|_| Urgency::Routine)
        }
    }

    /// Takes the requests that came while batch ran.
    pub(super) fn watch(
        &mut self,
        now: Duration,
        span: Duration,
        served: &Requests,
        census: &Census,
    ) -> Option<Event> {
        let unjudged = match served.why_unmeasured() {
            Some(_) => Some(Standing::NotMeasured),
            None => (served.timed() as f64 / span.as_secs_f64() < MIN_RATE)
                .then_some(Standing::TooFewRequests),
        };
        self.has_requests = unjudged.is_none();
        if let Some(standing) = unjudged {
            if self.standing != standing
                && (now >= self.last_served + IDLE_TIMEOUT || self.last_served.is_zero())
            {
                self.stand_down(standing);
            }
            return None;
        }
        self.last_served = now;
        if matches!(
            self.standing,
            Standing::NotMeasured | Standing::TooFewRequests | Standing::NotEnforced
        ) {
            self.standing = Standing::Measuring;
        }
        self.watched += served;
        if (self.watched.timed() as f64) < comparison::needed(P99) {
            return None;
        }
        let is_above = self.most_ns().is_some_and(|most| self.watched.quantile(P99) > Some(most));
        let is_late = self.most_ns().is_some_and(|most| looks_above(&self.watched, most))
            || (is_above && self.watched.timed() >= MAX_WATCHED);
        if is_above && self.standing == Standing::Kept {
            self.standing = Standing::Measuring;
        }
        if is_above && !is_late {
            return None;
        }
        let requests = std::mem::take(&mut self.watched);
        if census.suspects.is_empty() {
            return self.without_batch(now, is_late);
        }
        self.last_busy = now;
        self.review(now, &requests, is_late);
        None
    }

    /// While no batch is busy there is nothing to experiment with.
    fn without_batch(&mut self, now: Duration, is_late: bool) -> Option<Event> {
        if now >= self.last_busy + IDLE_TIMEOUT {
            self.limits = Limits::default();
        }
        // With no baseline, batch is tried as soon as it is back.
        (self.baseline, self.accusation, self.is_suspicious) = (None, None, false);
        self.start_again();
        let standing = if is_late { Standing::NotBatch } else { Standing::Kept };
        let was = std::mem::replace(&mut self.standing, standing);
        (is_late && was != standing).then(|| self.not_batch("no batch is busy".into()))
    }

    fn most_ns(&self) -> Option<f64> {
        self.objective.latency.map(|most| most.get().as_nanos() as f64)
    }

    fn review(&mut self, now: Duration, requests: &Requests, is_late: bool) {
        if self.accusation.is_some() || self.limits.is_searching() {
            return;
        }
        let is_slowed = self.objective.slowdown.is_some_and(|share| {
            self.baseline
                .is_none_or(|alone| looks_above(requests, alone * (1.0 + share.fraction())))
        });
        if (is_late || is_slowed) && !self.is_suspicious && !self.limits.is_spent {
            if is_late {
                self.start_again();
            }
            self.is_suspicious = true;
            // A rise above the baseline is as likely to be the service's own.
            if self.baseline.is_none() && self.standing == Standing::Kept {
                self.standing = Standing::Measuring;
            }
        }
        if !is_late && self.objective.slowdown.is_none() {
            (self.standing, self.is_suspicious, self.excused) =
                (Standing::Kept, false, <_>::default());
            self.limits.is_spent = false;
        }
        if !self.is_suspicious && !self.limits.is_spent {
            self.limits.raise(now);
            if self.limits.is_searching() {
                self.start_again();
            }
        }
    }

    fn start_again(&mut self) {
        (self.comparison, self.looks) = <_>::default();
    }

    fn not_batch(&self, evidence: String) -> Event {
        let message =
            format!("it misses its objective ({}), and batch is not the cause", self.objective);
        Event::warning(message).about(&self.path).because(evidence)
    }

    /// Takes a pair of windows that was run for it.
    pub(super) fn compare(
        &mut self,
        now: Duration,
        pair: Arms<Requests>,
        census: &Census,
        node: Node,
    ) -> Option<Event> {
        // One pair gives no verdict, but can show that more are worth their cost.
        if let Some((share, alone)) = self.objective.slowdown.zip(pair.held.quantile(P99)) {
            let has_changed = match self.limits.is_spent {
                true => !looks_above(&pair.running, alone * (1.0 + share.fraction())),
                false => looks_above(&pair.running, alone * (1.0 + SLIGHT + share.fraction())),
            };
            self.is_suspicious |= has_changed;
            let is_watching = self.accusation.is_none() && !self.limits.is_searching();
            if has_changed && is_watching && self.standing == Standing::Kept {
                // Earlier pairs are from before the change.
                self.start_again();
                self.standing = Standing::Measuring;
            }
        }
        self.comparison.add(pair);
        let verdict = Verdict::of(&self.comparison, self.objective)?;
        self.looks += 1;
        if self.accusation.is_some() {
            self.narrow(verdict, census, node)
        } else if self.limits.is_searching()
            && !(verdict.misses_alone && self.objective.slowdown.is_none())
        {
            self.tune(now, verdict)
        } else {
            self.check(now, verdict, census)
        }
    }

    /// Whether batch makes it miss, under whatever limits there are.
    fn check(&mut self, now: Duration, verdict: Verdict, census: &Census) -> Option<Event> {
        // Batch that is at its floor gets the benefit of the doubt.
        let worst =
            if self.limits.is_spent { verdict.excess.estimate } else { verdict.excess.high };
        if !verdict.convicts && worst > 0.0 && self.looks < ACCUSATION_PAIRS {
            // What is probably no miss is left to the routine pairs.
            self.is_suspicious &= verdict.excess.estimate > 0.0;
            if verdict.excess.estimate <= 0.0
                && self.standing == Standing::Measuring
                && !verdict.misses_alone
            {
                self.standing = Standing::Kept;
            }
            self.baseline = Some(verdict.estimate.latency.held.estimate.exp());
            return None;
        }
        self.start_again();
        self.baseline = Some(verdict.estimate.latency.held.estimate.exp());
        self.is_suspicious = false;
        if verdict.convicts {
            let is_new = |suspect: &incident::Suspect| !self.accused.contains(&suspect.path);
            if self.limits.is_spent && !census.suspects.iter().any(is_new) {
                self.standing = Standing::AtFloor;
                return None;
            }
            self.standing = Standing::Measuring;
            let needs_search = verdict.excess.estimate > SLIGHT || !self.limits.lower(now);
            if needs_search && !census.suspects.is_empty() {
                self.accused = census.suspects.iter().map(|it| it.path.clone()).collect();
                let mut bisection = Bisection::of(census.suspects.clone());
                bisection.narrow(true);
                self.accusation = Some((bisection, verdict.ratio().estimate));
                self.standing = Standing::Searching;
            }
            return None;
        }
        self.limits.is_spent = false;
        if !verdict.misses_alone {
            // Scatter can hide a miss, so a guess above the objective is not called kept.
            let is_kept = verdict.excess.estimate <= 0.0;
            self.standing = if is_kept { Standing::Kept } else { Standing::Measuring };
            if is_kept {
                self.limits.raise(now);
            }
            return None;
        }
        if self.objective.slowdown.is_none() {
            let wait = (self.excused.1 * 2).clamp(EXCUSED.0, EXCUSED.1);
            (self.excused, self.limits) = ((now + wait, wait), Limits::default());
        }
        let was = std::mem::replace(&mut self.standing, Standing::NotBatch);
        (was != Standing::NotBatch)
            .then(|| self.not_batch("it misses with batch held back too".into()))
    }

    /// Whether holding back some of the suspects recovers the service as holding them all did.
    fn narrow(&mut self, verdict: Verdict, census: &Census, node: Node) -> Option<Event> {
        let (bisection, harm) = self.accusation.as_mut()?;
        let (ratio, needed) = (verdict.ratio(), *harm * RECOVERED);
        let is_confirming = bisection.stage == Stage::Confirming;
        let (is_recovered, patience) = match is_confirming {
            true => (verdict.is_slowed && verdict.excess.estimate > 0.0, ACCUSATION_PAIRS),
            false => (verdict.is_slowed && ratio.estimate >= needed, TRIAL_PAIRS),
        };
        if !is_recovered && ratio.high >= needed && self.looks < patience {
            return None;
        }
        let culprits = bisection.stopped.clone();
        if !is_confirming {
            bisection.narrow(ratio.estimate >= needed);
            self.start_again();
            return None;
        }
        self.accusation = None;
        self.start_again();
        if !is_recovered {
            self.standing = Standing::Measuring;
            return None;
        }
        self.culprits.extend(culprits.iter().map(|culprit| culprit.path.clone()));
        self.culprits.sort();
        self.culprits.dedup();
        self.limits.impose(&culprits, ratio.estimate, census, node);
        self.standing = if self.limits.is_spent { Standing::AtFloor } else { Standing::Searching };
        let names = incident::names(&culprits);
        let message = format!("it misses its objective ({}) because of {names}", self.objective);
        Some(Event::warning(message).about(&self.path).because(verdict.evidence()))
    }

    /// Whether the limit on trial keeps the objective.
    fn tune(&mut self, now: Duration, verdict: Verdict) -> Option<Event> {
        let above = verdict.above_aim;
        if above.low <= 0.0 && above.high > 0.0 && self.comparison.pairs() < TRIAL_PAIRS {
            return None;
        }
        self.start_again();
        self.baseline = Some(verdict.estimate.latency.held.estimate.exp());
        let was_raising = self.limits.is_raising();
        self.limits.conclude(now, above.estimate <= 0.0, verdict.ratio().estimate);
        // It is not looked at again until something seems to have changed.
        self.is_suspicious = false;
        let standing = match () {
            () if self.limits.is_spent => Standing::AtFloor,
            () if self.limits.is_searching() && !was_raising => self.standing,
            () if verdict.misses_alone => Standing::NotBatch,
            () => Standing::Kept,
        };
        let was = std::mem::replace(&mut self.standing, standing);
        let event = match standing {
            Standing::Kept if self.limits.is_empty() => {
                Event::state("its objective no longer needs a limit on batch")
            }
            _ if standing == was => return None,
            Standing::AtFloor => {
                Event::warning("it misses its objective even with batch at its floor")
                    .because(verdict.evidence())
            }
            Standing::NotBatch => self.not_batch("it misses with batch held back too".into()),
            _ => Event::state("its objective is kept, by a limit on batch"),
        };
        Some(event.about(&self.path))
    }

    pub(super) fn state(&self, node: Node, plan: &mut ControlPlan) {
        if !self.limits.is_empty() {
            let evidence = format!("it made {} miss its objective: {}", self.path, self.objective);
            self.limits.state(&self.path, &evidence, node, plan);
        }
    }
}

/// Whether clearly more than one request in a hundred took longer than this.
fn looks_above(requests: &Requests, nanoseconds: f64) -> bool {
    let due = requests.timed() as f64 * (1.0 - P99);
    requests.slower_than(nanoseconds) > due + ALARM * due.sqrt()
}
