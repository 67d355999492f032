//! Shares of the L3 cache and of memory bandwidth.
//!
//! Each level that has threads gets a resctrl group. Where groups are short, neighbouring levels
//! share one, which gets the least that any of them would. A group is only ever given a part of
//! what the default group has, so it keeps clear of whatever others have set aside.

mod steps;
mod values;

use std::collections::BTreeMap;

use colo_common::units::{Level, Share};

use self::steps::STEPS;
pub use self::steps::Steps;
use crate::{
    config,
    model::Health,
    snapshot::resctrl::{Resource, Schemata, Snapshot, Unit},
};

/// Shares are reckoned in millionths.
const WHOLE: u64 = 1_000_000;

#[derive(Debug)]
pub struct Plan {
    /// By the lowest level that each is for.
    pub groups: BTreeMap<Level, Group>,
    pub health: Health,
}

#[derive(Debug)]
pub struct Group {
    pub levels: Vec<Level>,
    pub schemata: Schemata,
    /// What it has when it is not tightened.
    pub base: Schemata,
    pub reason: String,
}

impl Plan {
    pub fn group_for(&self, level: Level) -> Option<Level> {
        self.groups.iter().find(|(_, group)| group.levels.contains(&level)).map(|(key, _)| *key)
    }
}

pub fn plan(config: &config::Cache, snapshot: &Snapshot, steps: &Steps) -> Plan {
    if let Some(health) = obstacle(snapshot) {
        return Plan { groups: BTreeMap::new(), health };
    }
    let levels = steps.levels(snapshot.room);
    let count = levels.len().min(snapshot.room);
    let bands =
        (0..count).map(|i| &levels[i * levels.len() / count..(i + 1) * levels.len() / count]);
    let groups = bands.map(|band| (band[0], group(config, snapshot, steps, band))).collect();
    let crowded = (count < levels.len()).then(|| {
        Health::degraded(
            format!(
                "{} levels share the {count} resctrl groups that are left, and each gets the \
                 least of those that it shares with",
                levels.len()
            ),
            "use fewer levels, remove other groups, or mount resctrl without `cdp`",
        )
    });
    let health = crowded.or_else(|| shortfall(config, snapshot)).unwrap_or(Health::ENFORCED);
    Plan { groups, health }
}

/// How it would go with work at every level.
pub fn support(config: &config::Cache, snapshot: &Snapshot) -> Health {
    let mut steps = Steps::default();
    steps.advance(<_>::default(), (1..=5).filter_map(Level::new), &BTreeMap::new());
    plan(config, snapshot, &steps).health
}

fn obstacle(snapshot: &Snapshot) -> Option<Health> {
    let (reason, fix) = if snapshot.ways.is_empty()
        && snapshot.bandwidth.is_none_or(|bandwidth| bandwidth.slows_sibling)
    {
        (
            "resctrl can limit neither L3 nor one thread's memory bandwidth here",
            "use a CPU that can; on some, boot with rdt=l3cat,mba",
        )
    } else if snapshot.default_is_exclusive {
        (
            "resctrl's default group is exclusive, so batch can have no part of it",
            "write `shareable` to /sys/fs/resctrl/mode",
        )
    } else if snapshot.room == 0 {
        ("others have taken every resctrl group", "remove one from /sys/fs/resctrl")
    } else {
        return None;
    };
    Some(Health::unsupported(reason, fix))
}

/// What the config asks for, and this machine cannot do in full.
fn shortfall(config: &config::Cache, snapshot: &Snapshot) -> Option<Health> {
    let asks = |shares: config::ByLevel, floor: Share| {
        (1..=5).filter_map(Level::new).any(|level| shares.of(level).min(floor) < Share::WHOLE)
    };
    if snapshot.ways.is_empty() && asks(config.l3, config.l3_floor) {
        return Some(Health::degraded(
            "only memory bandwidth is limited: resctrl offers no L3 allocation here",
            "boot with rdt=l3cat if the CPU has it, or set l3 and l3_floor to 100% under [cache]",
        ));
    }
    if !asks(config.bandwidth, config.bandwidth_floor) {
        return None;
    }
    let forgo = "or set bandwidth and bandwidth_floor to 100% under [cache]";
    match snapshot.bandwidth {
        None => Some(Health::degraded(
            "only L3 is limited: resctrl offers no memory bandwidth allocation here",
            format!("boot with rdt=mba if the CPU has it, {forgo}"),
        )),
        Some(bandwidth) if bandwidth.slows_sibling => Some(Health::degraded(
            "only L3 is limited: on this CPU a bandwidth limit would slow online work on the same \
             core",
            format!("turn SMT off, {forgo}"),
        )),
        Some(bandwidth) if bandwidth.unit != Unit::Percent && config.memory_capacity.is_none() => {
            Some(Health::degraded(
                format!(
                    "bandwidth limits are absolute here, and are shares of a guess: {}GB/s for \
                     each L3",
                    values::guessed_capacity(bandwidth.unit) / 1_000_000_000
                ),
                "set memory_capacity under [cache] to what the cores of one L3 can draw",
            ))
        }
        Some(_) => None,
    }
}

fn group(config: &config::Cache, snapshot: &Snapshot, steps: &Steps, levels: &[Level]) -> Group {
    let least = |shares: config::ByLevel, floor: Share, tightened: bool| {
        let shares = levels.iter().map(|&level| {
            let base = shares.of(level).of(WHOLE);
            let taken = if tightened { steps.taken(level).0 } else { 0 };
            base - base.saturating_sub(floor.of(WHOLE)) * taken / STEPS
        });
        shares.min().unwrap_or(WHOLE)
    };
    let [base, now] = [false, true].map(|tightened| {
        let l3 = least(config.l3, config.l3_floor, tightened);
        (l3, least(config.bandwidth, config.bandwidth_floor, tightened))
    });
    let names: Vec<_> = levels.iter().map(Level::to_string).collect();
    let mut reason = format!(
        "level {} may have {}% of L3 and {}% of memory bandwidth",
        names.join(" and "),
        now.0 * 100 / WHOLE,
        now.1 * 100 / WHOLE
    );
    if let Some((taken @ 1.., culprit)) = levels.iter().map(|&level| steps.taken(level)).max() {
        let cause = if culprit.is_empty() { "a forecast peak" } else { "harm done by " };
        reason += &format!(": step {taken} of {STEPS} to the floor, for {cause}{culprit}");
    }
    let [base, schemata] = [base, now].map(|shares| schemata(config, snapshot, shares));
    Group { levels: levels.into(), schemata, base, reason }
}

fn schemata(config: &config::Cache, snapshot: &Snapshot, (l3, share): (u64, u64)) -> Schemata {
    let capacity = config.memory_capacity.map(|rate| rate.bps() / 8);
    let mut schemata = snapshot.default.clone();
    for (resource, values) in &mut schemata.0 {
        for value in values.values_mut() {
            if let Some(ways) = snapshot.ways.get(resource) {
                *value = values::mask(*ways, *value, l3);
            } else if let (Resource::Mb, Some(bandwidth)) = (resource, snapshot.bandwidth) {
                let share = if bandwidth.slows_sibling { WHOLE } else { share };
                *value = values::limit(bandwidth, capacity, *value, share);
            }
        }
    }
    schemata
}
