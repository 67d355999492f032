//! Turns a seed into the faults of a run. The seed fixes their order and delays, but not what the
//! agent is doing at that instant.

use std::time::Duration;

use fastrand::Rng;
use serde::{Deserialize, Serialize};

const CGROUPS: u32 = 10_000;
const KILLS: u32 = 200;
/// More workloads than any map has room for.
pub(super) const FLOOD: u32 = 4200;
/// A flood cannot be scaled down, so a smaller run than this has none.
const LEAST_SCALE_WITH_FLOOD: u32 = 10;
const DAY: i64 = 24 * 60 * 60;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Params {
    pub seed: u64,
    /// In percent of the full run.
    pub scale: u32,
    /// Whether Colo's scheduler runs, and is ejected, while a CPU comes and goes.
    pub scheduler: bool,
}

impl Params {
    fn scaled(self, full: u32) -> u32 {
        (full * self.scale).div_ceil(100)
    }

    pub fn kills(self) -> u32 {
        self.scaled(KILLS)
    }

    pub fn floods(self) -> bool {
        self.scale >= LEAST_SCALE_WITH_FLOOD
    }

    /// How many cgroups are made and removed, the flood's included.
    pub fn cgroups(self) -> u32 {
        self.churned() + if self.floods() { FLOOD } else { 0 }
    }

    fn churned(self) -> u32 {
        self.scaled(CGROUPS - FLOOD)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fault {
    /// A new config, in which a workload changes class.
    Reload,
    BadReload,
    /// An uplink goes down and up, or is deleted and made again.
    Flap {
        deleted: bool,
    },
    FullDisk,
    /// The wall clock is set this many seconds from the true time.
    ClockJump(i64),
    /// `colo off`, then `colo on`.
    Off,
    /// Online work grows until batch must be evicted.
    Squeeze,
    /// SIGSTOP, until the guard has acted.
    Hang,
    NoDescriptors,
    LockWait,
    /// The kernel unloads the scheduler, and `colo reload` loads it again.
    Ejection,
    Hotplug,
    Kill(Volley),
}

/// One kill of an agent that was at work, and any of its successors as they start.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Volley {
    pub moment: Moment,
    /// How far into that moment, from 0 to 1.
    pub delay: f64,
    pub then: Then,
    /// How far into their starts the next agents are killed too.
    pub at_start: [Option<f64>; 3],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Moment {
    Start,
    Work,
    Reload,
    /// The journal's draft has just been made.
    Drafting,
    /// One copy of the journal has just been replaced.
    BetweenCopies,
    /// A cgroup's file has just been written.
    Changing,
    FullDisk,
    /// It is putting the machine back, after SIGTERM.
    Stop,
}

impl Moment {
    const OF_A_RUNNING_AGENT: [Self; 7] = [
        Self::Drafting,
        Self::Reload,
        Self::Work,
        Self::BetweenCopies,
        Self::Changing,
        Self::Stop,
        Self::FullDisk,
    ];
}

/// What follows a kill.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Then {
    /// The next agent races the guard.
    Restart,
    /// The guard must lift what is transient by itself.
    Wait,
    /// `colo restore` must be exact.
    Restore,
}

pub(super) struct Plan {
    /// Until the baseline is taken.
    pub warm_up: Vec<Fault>,
    /// For one agent to live through, since a kill hides a leak.
    pub calm: Vec<Fault>,
    pub storm: Vec<Fault>,
    /// How many cgroups are made during each fault.
    pub churn: u32,
}

impl Plan {
    pub(super) fn new(params: Params) -> Self {
        let random = &mut Rng::with_seed(params.seed);
        let warm_up =
            [rare(random, params.scale / 100), common(random, params.scale / 50)].concat();
        // `colo off` replaces the maps, which would hide what had leaked in them.
        let of_scheduler = [Fault::Ejection, Fault::Hotplug].repeat(if params.scheduler {
            params.scaled(8) as usize
        } else {
            0
        });
        let calm = [
            rare(random, params.scaled(2)),
            of_scheduler.clone(),
            common(random, params.scaled(8)),
        ]
        .concat();
        let mut storm =
            [common(random, params.scale / 50), of_scheduler, volleys(random, params.kills())]
                .concat();
        random.shuffle(&mut storm);
        let faults = u32::try_from(warm_up.len() + calm.len() + storm.len()).unwrap_or(u32::MAX);
        Self { warm_up, calm, storm, churn: params.churned().div_ceil(faults) }
    }
}

fn rare(random: &mut Rng, rounds: u32) -> Vec<Fault> {
    let mut faults =
        [Fault::Off, Fault::Squeeze, Fault::Hang, Fault::NoDescriptors, Fault::LockWait]
            .repeat(rounds as usize);
    random.shuffle(&mut faults);
    faults
}

fn common(random: &mut Rng, rounds: u32) -> Vec<Fault> {
    let mut faults = Vec::new();
    for _ in 0..rounds {
        let reach = [600, 2 * DAY, 400 * DAY, 50 * 365 * DAY][random.usize(..4)];
        let offset = random.i64(reach / 2..reach) * if random.bool() { 1 } else { -1 };
        faults.extend([Fault::Reload, Fault::BadReload, Fault::FullDisk, Fault::ClockJump(offset)]);
        faults.extend([false, true].map(|deleted| Fault::Flap { deleted }));
    }
    random.shuffle(&mut faults);
    faults
}

fn volleys(random: &mut Rng, mut kills: u32) -> Vec<Fault> {
    let mut volleys = Vec::new();
    let mut moments = Moment::OF_A_RUNNING_AGENT.into_iter().cycle();
    while let Some(moment) = moments.next().filter(|_| kills > 0) {
        kills -= 1;
        let successors = random.u32(1..=3).min(kills);
        kills -= successors;
        let at_start = [0, 1, 2].map(|index| (index < successors).then(|| random.f64()));
        let then = match random.u8(..12) {
            0 => Then::Restore,
            1..5 => Then::Wait,
            _ => Then::Restart,
        };
        volleys.push(Fault::Kill(Volley { moment, delay: random.f64(), then, at_start }));
    }
    volleys
}

/// A part of `whole`, where small parts are as likely as large ones are.
pub(super) fn early_in(whole: Duration, delay: f64) -> Duration {
    whole.mul_f64(delay * delay)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plan_follows_its_seed_and_has_the_promised_numbers() {
        let plan = |seed| Plan::new(Params { seed, scale: 100, scheduler: seed % 2 == 0 });
        assert_eq!(plan(1).storm, plan(1).storm);
        assert_ne!(plan(1).storm, plan(2).storm);
        for Plan { warm_up, calm, storm, churn } in (0..50).map(plan) {
            let kills = |fault: &Fault| match fault {
                Fault::Kill(volley) => 1 + volley.at_start.iter().flatten().count(),
                _ => 0,
            };
            assert_eq!(storm.iter().map(kills).sum::<usize>(), 200);
            assert_eq!(warm_up.iter().chain(&calm).map(kills).sum::<usize>(), 0);
            let faults = warm_up.len() + calm.len() + storm.len();
            assert!(faults * churn as usize + FLOOD as usize >= 10_000);
        }
    }
}
