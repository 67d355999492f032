//! Measures fair shares, and the room that is saved for groups, under Colo's scheduler or the stock one.

use std::{
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    Case,
    team::{Stream, Team},
};
use crate::cluster::extender::{Lender, NODES, Rig};

pub const WEIGHTS: [u32; 3] = [1, 1, 2];
/// In cores: each team's share while the most is lent.
pub const QUOTAS: [usize; 3] = [12, 12, 24];
/// What each of four nodes lends, in turn.
const CORES: [usize; 5] = [10, 10, 6, 12, 8];
const PHASE: Duration = Duration::from_secs(30);
const STEP: Duration = Duration::from_millis(200);
pub const GANG_TRIALS: u64 = 5;
/// How long a gang is waited for.
pub const GANG_PATIENCE: Duration = Duration::from_secs(30);
pub const LOSSES: usize = 100;

#[derive(Serialize, Deserialize)]
pub struct Figures {
    /// Each team's part of all that was booked.
    pub shares: [f64; 3],
    /// Of what was lent.
    pub booked: f64,
    /// The most cores that each team had at once.
    pub peaks: [usize; 3],
    /// In seconds, if it was bound at all.
    pub gang_waits: Vec<Option<f64>>,
    /// Of [`LOSSES`].
    pub regained: usize,
}

pub fn measure(is_stock: bool) -> Result<Figures> {
    let rig = &if is_stock { Rig::idle()? } else { Rig::start()? };
    let _stock = is_stock.then(|| rig.start_stock_scheduler()).transpose()?;
    let team = |name| anyhow::Ok(Team { is_stock, ..Team::of(Case::open(rig, name)?) });
    let (shares, booked, peaks) = share(team("first")?)?;
    let names = Vec::from_iter((0..GANG_TRIALS).map(|seed| format!("stream-{seed}")));
    let gang_waits =
        names.iter().zip(0..).map(|(name, seed)| gang_beside_a_stream(team(name)?, seed));
    let gang_waits = gang_waits.collect::<Result<_>>()?;
    Ok(Figures {
        shares,
        booked,
        peaks,
        gang_waits,
        regained: lose_members(team("losses")?, LOSSES)?,
    })
}
crate::scenario!(measure);

/// The first phase, in which the first team has a head start, is not counted.
fn share(first: Team) -> Result<([f64; 3], f64, [usize; 3])> {
    let (rig, nodes) = (first.case.rig, [0, 1, 2, 3].map(|at| first.case.node(at)));
    rig.lend(&nodes.each_ref().map(|name| Lender::new(name, first.pool, 10)))?;
    let mut streams = Vec::new();
    for (at, team) in
        [first, first.neighbour("second")?, first.neighbour("third")?].into_iter().enumerate()
    {
        team.set_weight(WEIGHTS[at])?;
        team.set_quota(QUOTAS[at])?;
        streams.push(Stream::new(team, 10_000..30_000, at as u64));
    }
    let (mut sums, mut peaks, mut booked, mut lent) = ([0; 3], [0; 3], 0, 0);
    for (phase, cores) in CORES.into_iter().enumerate() {
        let amount = json!({"kubernetes.io/batch-cpu": (cores * 1000).to_string()});
        for node in &nodes {
            rig.patch(
                &format!("{NODES}/{node}/status"),
                &json!({"status": {"capacity": amount, "allocatable": amount}}),
            )?;
            rig.report(node, json!({}))?;
        }
        let began = Instant::now();
        while began.elapsed() < PHASE {
            let counts = streams.iter_mut().map(Stream::step).collect::<Result<Vec<_>>>()?;
            let weight = usize::from(phase > 0);
            for (at, count) in counts.iter().enumerate() {
                (sums[at], peaks[at]) = (sums[at] + count * weight, peaks[at].max(*count));
            }
            // With no agent to evict them, pods outlast a fall in capacity.
            booked += weight * counts.iter().sum::<usize>().min(cores * nodes.len());
            lent += weight * cores * nodes.len();
            thread::sleep(STEP);
        }
    }
    streams.iter().try_for_each(|stream| stream.team.clear())?;
    let all: usize = sums.iter().sum();
    Ok((sums.map(|sum| sum as f64 / all as f64), booked as f64 / lent as f64, peaks))
}

/// How long a gang that needs 6 of 8 cores waits, beside pods of one core that last up to 5 s.
pub(super) fn gang_beside_a_stream(team: Team, seed: u64) -> Result<Option<f64>> {
    team.case.rig.lend(&[0, 1].map(|at| Lender::new(&team.case.node(at), team.pool, 4)))?;
    let mut stream = Stream::new(team, 1000..5000, seed);
    team.case.wait("the stream has every core", || Ok(stream.step()? == 8))?;
    let (began, gang) = (Instant::now(), team.gang("gang", 6)?);
    let mut waited = None;
    while waited.is_none() && began.elapsed() < GANG_PATIENCE {
        stream.step()?;
        thread::sleep(STEP);
        waited = (gang.placement()?.len() == 6).then(|| began.elapsed().as_secs_f64());
    }
    team.clear().map(|()| waited)
}

/// How often a lost member's replacement gets its room, and not a filler that has waited longer.
pub(super) fn lose_members(team: Team, losses: usize) -> Result<usize> {
    let (case, node) = (team.case, team.case.node(0));
    case.rig.lend(&[Lender::new(&node, team.pool, 4)])?;
    team.gang("gang", 4)?;
    team.holds(4)?;
    let (mut member, mut regained) = ("gang-0".to_owned(), 0);
    for round in 0..losses {
        let filler = format!("filler-{round}");
        case.rig.report(&node, json!({}))?;
        case.submit([team.pod(&filler)])?;
        case.turned_down(&filler, "Insufficient")?;
        case.delete(&member)?;
        // A controller takes a moment. Every tenth time it is past the scheduler's back-off.
        thread::sleep(if round % 10 == 0 { 8 * STEP } else { STEP });
        let replacement = team.member("gang", &format!("again-{round}"));
        member = replacement.name().into();
        case.submit([replacement])?;
        team.holds(4)?;
        regained += usize::from(team.bound()?.contains(&member));
        case.delete(&filler)?;
        case.wait("the gang is whole", || Ok(team.bound()?.contains(&member)))?;
    }
    team.clear().map(|()| regained)
}
