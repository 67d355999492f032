//! Finds the batch jobs that online work starves, and gives them their floors in turns.

use std::{collections::BTreeMap, time::Duration};

use colo_core::{
    model::{Event, Knob, Member, Quota},
    policy::{
        inversion::{Turns, shortfall},
        whole,
    },
};

use crate::{
    controllers::Tick,
    kernel::{
        cgroup::ReadCgroup,
        pressure::{Pressure, Resource},
        threads::runnable_on,
    },
};

const REVIEW: Duration = Duration::from_millis(900);
/// With this much of a CPU in use by others, what batch lacks there is not other batch's doing.
const FULL: f64 = 0.85;
/// How long a job must not have starved before it is news again.
const QUIET: Duration = Duration::from_secs(600);

#[derive(Clone, Copy)]
struct Reading {
    used: Duration,
    /// `None` without PSI.
    waited: Option<Duration>,
}

#[derive(Default)]
pub(super) struct Floors {
    turns: Turns,
    /// When batch was last read, and by cgroup id what it showed.
    read: Option<(Duration, BTreeMap<u64, Reading>)>,
    /// By path: the CPU time that each has been granted since then.
    granted: BTreeMap<String, Duration>,
    /// The last turn, and when it began.
    turn: (Duration, Vec<(String, u64)>),
    /// By path: when it last starved.
    told: BTreeMap<String, Duration>,
}

impl Floors {
    /// `busy` has the share of each CPU that others than batch use. Returns whose turn it is, each
    /// with its millicores.
    pub(super) fn tick(
        &mut self,
        tick: &Tick,
        busy: &[f64],
        cpus: usize,
        actions: &mut Vec<Event>,
    ) -> Vec<(String, u64)> {
        let (since, turn) = std::mem::take(&mut self.turn);
        for (path, millicores) in turn {
            *self.granted.entry(path).or_default() +=
                (tick.now - since).mul_f64(millicores as f64 / 1e3);
        }
        if self.read.as_ref().is_none_or(|(at, _)| tick.now >= *at + REVIEW) {
            self.review(tick, busy, actions);
        }
        self.turn = (tick.now, self.turns.next(cpus));
        self.turn.1.clone()
    }

    fn review(&mut self, tick: &Tick, busy: &[f64], actions: &mut Vec<Event>) {
        let (earlier, granted) = (self.read.take(), std::mem::take(&mut self.granted));
        self.turns.starved.clear();
        self.told.retain(|_, at| tick.now < *at + QUIET);
        // A floor that is being served takes its part of the CPU.
        let served = earlier.as_ref().map_or(0.0, |(at, _)| {
            granted.values().sum::<Duration>().div_duration_f64(tick.now - *at)
        });
        let is_full = |cpu: usize| busy.get(cpu).is_some_and(|share| share + served >= FULL);
        if !(0..busy.len()).any(is_full) {
            return;
        }
        let jobs = || tick.input.members.batch().map(|(it, _)| it).filter(|it| !it.holds_others);
        let readings: BTreeMap<_, _> =
            jobs().filter_map(|job| Some((job.cgroup.id, read(tick, job)?))).collect();
        let lack = |job: &Member| {
            let (at, earlier) = earlier.as_ref()?;
            let (span, then, now) =
                (tick.now - *at, earlier.get(&job.cgroup.id)?, readings.get(&job.cgroup.id)?);
            if now.waited.zip(then.waited).is_some_and(|(now, then)| now < then + span / 4) {
                return None;
            }
            let granted = granted.get(&job.path).copied().unwrap_or_default();
            let got = now.used.saturating_sub(then.used + granted).div_duration_f64(span);
            let lacks = shortfall(floor(tick, job), whole(got * 1e3))?;
            job.cgroup.threads().into_iter().filter_map(runnable_on).any(is_full).then_some(lacks)
        };
        self.turns.starved = jobs().filter_map(|it| Some((it.path.clone(), lack(it)?))).collect();
        for path in self.turns.starved.keys() {
            if self.told.insert(path.clone(), tick.now).is_none() {
                let event = Event::action("boosted it to its floor of CPU time");
                let why = "online work fills its CPUs, and it may hold a lock that online needs";
                actions.push(event.about(path).because(why));
            }
        }
        self.read = Some((tick.now, readings));
    }
}

fn read(tick: &Tick, job: &Member) -> Option<Reading> {
    Some(Reading {
        used: Duration::from_micros(tick.node.cpu_usage(&job.cgroup)?),
        waited: Pressure::read(&tick.node.cgroup(&job.cgroup), Resource::Cpu).map(|it| it.some),
    })
}

/// In millicores. A job gets no more than its owner allows it.
fn floor(tick: &Tick, job: &Member) -> u64 {
    let own = tick.original_value(&job.cgroup, Knob::Quota).and_then(|it| it.parse().ok());
    let floor = tick.input.config.interference.floor.of(1000);
    own.and_then(Quota::millicores).map_or(floor, |own| own.min(floor))
}
