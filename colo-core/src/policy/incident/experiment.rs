//! The experiment: does the victim recover while the suspects are stopped?
//!
//! A round reads the signal just before a pause, and again during it, so drift cancels out. A test
//! repeats rounds until the mean drop is clearly more, or clearly less, than it needs to be.

use std::{fmt, time::Duration};

use super::{
    Settings, SignalReader,
    bisection::{self, Bisection, Stage, Suspect},
};
use crate::{
    policy::{
        latency::windows::{Floors, hold_back},
        measures::ControlPlan,
    },
    profile::{baseline::Line, signal::Source},
};

/// The promise is 200 ms. The rest is for a turn that comes late.
const PAUSE: Duration = Duration::from_millis(140);
/// The start of a pause is not read: caches refill and queues drain.
const SETTLE: Duration = Duration::from_millis(30);
const MIN_READING: Duration = Duration::from_millis(50);
const READING: Duration = Duration::from_millis(200);
/// How long the suspects' use is measured.
const CENSUS: Duration = Duration::from_millis(500);

const MIN_ROUNDS: usize = 4;
const MAX_ROUNDS: usize = 16;
/// Rounds in a row that may yield no reading.
const MAX_LOST: u32 = 8;
/// A drop counts when it is this many standard errors from none.
const CERTAINTY: f64 = 4.0;

pub(super) struct Hypothesis {
    pub source: Source,
    pub level: f64,
    pub line: Line,
    /// What the signal has stayed above.
    pub bar: f64,
    /// Nothing has risen: the question is whether the baseline itself is batch's doing.
    pub is_audit: bool,
}

impl Hypothesis {
    pub(super) fn gravity(&self) -> f64 {
        if self.is_audit { 0.0 } else { self.level / self.bar }
    }
}

impl fmt::Display for Hypothesis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Source { workload, signal } = &self.source;
        let [level, mean, bar] = [self.level, self.line.mean, self.bar].map(|it| signal.show(it));
        let name = signal.name();
        if self.is_audit {
            write!(f, "the usual {name} of {workload}, {mean}, was learnt while batch could run")
        } else {
            write!(f, "the {name} of {workload} is {level}, against a line of {bar}")
        }
    }
}

pub(super) struct Proof {
    pub culprits: Vec<Suspect>,
    /// The signal with every suspect stopped.
    pub without_batch: f64,
    /// The standard error of a test's readings.
    pub error: f64,
    pub evidence: String,
}

pub(super) enum Verdict {
    Guilty(Proof),
    Innocent { level: f64, evidence: String },
    Unproven(String),
}

#[derive(Clone, Copy)]
enum Phase {
    Census,
    Resting,
    Reading,
    Settling { running: f64, ends: Duration },
    Paused { running: f64 },
}

#[derive(Clone, Copy, Default)]
struct Round {
    running: f64,
    stopped: f64,
}

impl Round {
    fn relief(self) -> f64 {
        self.running - self.stopped
    }
}

pub(super) struct Experiment {
    pub hypothesis: Hypothesis,
    pub began: Duration,
    /// When the present phase ends.
    pub due: Duration,
    phase: Phase,
    bisection: Bisection,
    /// Those of the present test.
    rounds: Vec<Round>,
    /// The outcome of the first test.
    everyone: Round,
    /// Whether some suspect cannot be tried.
    is_partial: bool,
    lost: u32,
    rests: u32,
}

impl Experiment {
    pub(super) fn open(
        now: Duration,
        hypothesis: Hypothesis,
        signal_reader: &mut impl SignalReader,
    ) -> Self {
        signal_reader.suspects();
        Self {
            hypothesis,
            began: now,
            due: now + CENSUS,
            phase: Phase::Census,
            bisection: Bisection::default(),
            rounds: Vec::new(),
            everyone: Round::default(),
            is_partial: false,
            lost: 0,
            rests: 0,
        }
    }

    pub(super) fn step(
        &mut self,
        now: Duration,
        settings: &Settings,
        signal_reader: &mut impl SignalReader,
    ) -> Option<Verdict> {
        if now < self.due {
            return None;
        }
        let mut read =
            || signal_reader.reading(&self.hypothesis.source).filter(|it| it.is_finite());
        (self.phase, self.due) = match self.phase {
            Phase::Census => return self.line_up(now, settings, signal_reader.suspects()),
            Phase::Resting => {
                read();
                (Phase::Reading, now + READING)
            }
            Phase::Reading => match read() {
                Some(running) => (Phase::Settling { running, ends: now + PAUSE }, now + SETTLE),
                None => return self.end_round(now, None),
            },
            Phase::Settling { running, ends } if now + MIN_READING <= ends => {
                read();
                (Phase::Paused { running }, ends)
            }
            Phase::Settling { .. } => return self.end_round(now, None),
            Phase::Paused { running } => {
                let round = read().map(|stopped| Round { running, stopped });
                return self.end_round(now, round);
            }
        };
        None
    }

    pub(super) fn state(&self, settings: &Settings, measures: &mut ControlPlan) {
        if !matches!(self.phase, Phase::Settling { .. } | Phase::Paused { .. }) {
            return;
        }
        let evidence = format!("an experiment: {}", self.hypothesis);
        for Suspect { path, may_pause, .. } in &self.bisection.stopped {
            hold_back(
                measures,
                path,
                *may_pause,
                Floors { cpu: settings.floor, disk: None },
                &evidence,
            );
            measures.blame(path, &self.hypothesis.source.workload);
        }
    }

    fn line_up(
        &mut self,
        now: Duration,
        settings: &Settings,
        mut suspects: Vec<Suspect>,
    ) -> Option<Verdict> {
        if suspects.is_empty() {
            let evidence = format!("{}; no batch is busy", self.hypothesis);
            return Some(Verdict::Innocent { level: self.hypothesis.level, evidence });
        }
        // A throttle to the floor does nothing to one that uses no more than that.
        let all = suspects.len();
        suspects.retain(|it| it.may_pause || it.millicores > 2 * settings.floor);
        self.is_partial = suspects.len() < all;
        if suspects.is_empty() {
            return Some(Verdict::Unproven("no suspect can be paused or throttled".into()));
        }
        if settings.dry_run {
            return Some(Verdict::Unproven(format!(
                "would have tried {}",
                bisection::names(&suspects)
            )));
        }
        self.bisection = Bisection::of(suspects);
        (self.phase, self.due) = (Phase::Resting, now);
        None
    }

    fn end_round(&mut self, now: Duration, round: Option<Round>) -> Option<Verdict> {
        // Rests are uneven, so that pauses cannot fall in step with a rhythm of the victim's own.
        self.rests += 1;
        let rest = Duration::from_millis((120 + self.rests * 157 % 254).into());
        (self.phase, self.due) = (Phase::Resting, now + rest);
        let Some(round) = round else {
            self.lost += 1;
            return (self.lost >= MAX_LOST).then(|| Verdict::Unproven("it cannot be read".into()));
        };
        self.lost = 0;
        self.rounds.push(round);
        if self.rounds.len() < MIN_ROUNDS { None } else { self.judge() }
    }

    fn judge(&mut self) -> Option<Verdict> {
        let Hypothesis { source, line, bar, is_audit, .. } = &self.hypothesis;
        let (mean, error) = summarise(&self.rounds);
        if !is_audit && mean.running < bar - line.reach / 2.0 {
            return Some(Verdict::Unproven("it passed by itself".into()));
        }
        let needed = match self.bisection.stage {
            // Well under the fifth of the mean by which it has risen when it comes into doubt.
            Stage::Everyone if *is_audit => line.reach.max(line.mean / 8.0),
            Stage::Everyone => (line.reach / 2.0).max((mean.running - line.mean) / 4.0),
            Stage::Narrowing | Stage::Confirming => self.everyone.relief() * 0.55,
        };
        // Doubt lets a suspect go: if that was the guilty one, the last test fails.
        let is_lenient =
            self.bisection.stage == Stage::Narrowing && self.rounds.len() >= MAX_ROUNDS;
        let recovered =
            mean.relief() >= needed && (is_lenient || mean.relief() >= CERTAINTY * error);
        // Keeping an innocent one in costs more than a few rounds do.
        let doubt = if self.bisection.stage == Stage::Narrowing { CERTAINTY } else { 2.0 } * error;
        if !recovered && mean.relief() + doubt >= needed && self.rounds.len() < MAX_ROUNDS {
            return None;
        }
        let evidence = format!(
            "{}; over {} rounds it was {} with {} running, and {} without",
            self.hypothesis,
            self.rounds.len(),
            source.signal.show(mean.running),
            bisection::names(&self.bisection.stopped),
            source.signal.show(mean.stopped),
        );
        match (self.bisection.stage, recovered) {
            (Stage::Everyone, false) if self.is_partial => {
                return Some(Verdict::Unproven("a suspect that cannot be stopped is left".into()));
            }
            (Stage::Everyone, false) => {
                return Some(Verdict::Innocent { level: mean.running, evidence });
            }
            (Stage::Confirming, false) => {
                return Some(Verdict::Unproven("its recovery could not be repeated".into()));
            }
            (Stage::Confirming, true) => {
                let (culprits, without_batch) =
                    (self.bisection.stopped.clone(), self.everyone.stopped);
                return Some(Verdict::Guilty(Proof { culprits, without_batch, error, evidence }));
            }
            (Stage::Everyone, true) => self.everyone = mean,
            (Stage::Narrowing, _) => {}
        }
        self.rounds.clear();
        self.bisection.narrow(recovered);
        None
    }
}

/// The mean round, and the standard error of its drop. Once there are rounds to spare, the extremes
/// are left out, since one spike would otherwise hide any drop.
fn summarise(rounds: &[Round]) -> (Round, f64) {
    let mut sorted = rounds.to_vec();
    sorted.sort_by(|a, b| a.relief().total_cmp(&b.relief()));
    let trim = sorted.len() / 7;
    let kept = &sorted[trim..sorted.len() - trim];
    let count = kept.len() as f64;
    let mean = Round {
        running: kept.iter().map(|round| round.running).sum::<f64>() / count,
        stopped: kept.iter().map(|round| round.stopped).sum::<f64>() / count,
    };
    // As in Yuen's test, each that was left out counts as the nearest that was kept.
    let ends = [kept[0], kept[kept.len() - 1]].repeat(trim);
    let squares = kept.iter().chain(&ends).map(|round| (round.relief() - mean.relief()).powi(2));
    (mean, (squares.sum::<f64>() / (count * (count - 1.0))).sqrt())
}
