//! Ranks systemd's units through systemd, so that a reload keeps the rank and no write of its fails.

use std::{collections::BTreeMap, fs, path::PathBuf};

use anyhow::{Context, Result, ensure};
use colo_core::{
    model::{Cgroup, Event, Health, Rank},
    policy::cpu::UnitRanking,
};

use super::{
    Enforcer,
    journal::{Originals, SavedProperty},
};
use crate::kernel::{
    cgroup::ReadCgroup,
    file::ignore_gone,
    systemd::{self, Manager},
};

/// How systemd's bus spells `CPUWeight=idle`.
const IDLE: u64 = 0;

impl Enforcer {
    /// Returns, by path, why each unit that lacks its rank does.
    pub(super) fn rank_units(
        &mut self,
        plan: &BTreeMap<String, UnitRanking>,
    ) -> BTreeMap<String, Health> {
        let saved = self.journal.originals().units.keys();
        let unwanted = saved.filter(|unit| !plan.values().any(|ranking| ranking.unit == **unit));
        let unwanted: Vec<_> = unwanted.cloned().collect();
        let wrong = |ranking: &UnitRanking| {
            current(ranking) != Some(ranking.rank) && ranking.unified.exists()
        };
        let changes: Vec<_> = plan.iter().filter(|(_, ranking)| wrong(ranking)).collect();
        if unwanted.is_empty() && changes.is_empty() {
            return BTreeMap::new();
        }

        let manager = Manager::connect();
        let manager = || manager.as_ref().context("cannot reach systemd on the system bus");
        for unit in unwanted {
            let released = manager().and_then(|manager| self.release_unit(manager, &unit));
            self.note(released.with_context(|| format!("cannot put back the CPU rank of {unit}")));
        }
        let failures = changes.into_iter().filter_map(|(path, ranking)| {
            let error =
                manager().and_then(|manager| self.rank_unit(manager, path, ranking)).err()?;
            wrong(ranking).then(|| (path.clone(), Health::failed(&error)))
        });
        failures.collect()
    }

    fn rank_unit(&mut self, manager: &Manager, path: &str, ranking: &UnitRanking) -> Result<()> {
        let (UnitRanking { unit, weight, rank, .. }, property) = (ranking, "CPUWeight");
        let applied = match weight {
            Rank::Idle => IDLE,
            Rank::Weight(weight) => *weight,
        };
        let before = manager.property(unit, property)?.context("systemd does not know the unit")?;
        let (original, had_drop_in) =
            original_value(self.journal.originals().units.get(unit), unit, property, before);
        let saved = SavedProperty { name: property.into(), original, had_drop_in, applied, before };
        let edit =
            |originals: &mut Originals| _ = originals.units.insert(unit.clone(), saved.clone());
        match self.journal.record(edit) {
            // The disk may be the incident. The original is saved once there is room.
            Err(_) if ranking.lifts => self.journal.forget(edit),
            recorded => recorded?,
        }
        let outranked = outrank_drop_ins(manager, unit, property, applied);
        self.note(outranked.with_context(|| format!("a reload will undo the CPU rank of {unit}")));
        manager.set_property(unit, property, applied)?;
        ensure!(
            current(ranking) == Some(*rank),
            "systemd took {property} for {unit}, but its cgroup does not show it"
        );
        let message = format!("had systemd make its CPU rank {rank}");
        self.log.record(Event::action(message).about(path).because(&ranking.reason));
        Ok(())
    }

    fn release_unit(&mut self, manager: &Manager, unit: &str) -> Result<()> {
        let saved = self.journal.originals().units[unit].clone();
        let last = last_drop_in(unit);
        ignore_gone(fs::remove_file(&last))
            .with_context(|| format!("cannot remove {}", last.display()))?;
        // This fails while it holds anything else.
        let _ = last.parent().map(fs::remove_dir);

        let mut keep_drop_in = saved.had_drop_in;
        if let Some(current) = manager.property(unit, &saved.name)? {
            let original;
            (original, keep_drop_in) = original_value(Some(&saved), unit, &saved.name, current);
            if current != original {
                manager.set_property(unit, &saved.name, original)?;
                self.log.record(Event::action(format!(
                    "had systemd put back the {} of {unit}",
                    saved.name
                )));
            }
        }
        // Left there, it would outrank later edits of the unit file.
        for file in drop_ins(unit, &saved.name).filter(|_| !keep_drop_in) {
            ignore_gone(fs::remove_file(&file))
                .with_context(|| format!("cannot remove {}", file.display()))?;
            // These fail while they hold anything else.
            let dirs = file.ancestors().skip(1).take(2).filter(|dir| !dir.ends_with("transient"));
            dirs.for_each(|dir| _ = fs::remove_dir(dir));
        }
        self.journal.forget(|originals| _ = originals.units.remove(unit));
        Ok(())
    }
}

fn current(ranking: &UnitRanking) -> Option<Rank> {
    Cgroup::at(ranking.dir.clone())?.rank()
}

/// The value that the unit's owner wants, and whether a run-time drop-in of the owner's sets it.
fn original_value(
    saved: Option<&SavedProperty>,
    unit: &str,
    property: &str,
    current: u64,
) -> (u64, bool) {
    if let Some(saved) = saved.filter(|saved| [saved.applied, saved.before].contains(&current)) {
        return (saved.original, saved.had_drop_in);
    }
    let sets_it = |text: String| text.lines().any(|line| line == setting(property, current));
    (current, drop_ins(unit, property).any(|file| fs::read_to_string(file).is_ok_and(sets_it)))
}

/// A line of a unit file.
fn setting(property: &str, value: u64) -> String {
    match value {
        IDLE => format!("{property}=idle"),
        u64::MAX => format!("{property}="),
        weight => format!("{property}={weight}"),
    }
}

/// At a reload, an operator's drop-in can mask or follow the one that systemd writes for Colo. One
/// that sorts last is added only then, since it makes `systemctl` ask for a reload.
fn outrank_drop_ins(manager: &Manager, unit: &str, property: &str, value: u64) -> Result<()> {
    let sets_it = |text: String| text.lines().any(|line| line.trim_start().starts_with(property));
    let mut others = manager.drop_ins(unit)?.into_iter().map(PathBuf::from);
    let file = last_drop_in(unit);
    let is_rival = |other: PathBuf| {
        drop_ins(unit, property).all(|ours| ours != other)
            && fs::read_to_string(other).is_ok_and(sets_it)
    };
    if !file.exists() && !others.any(is_rival) {
        return Ok(());
    }
    let (section, setting) = (systemd::type_of(unit)?, setting(property, value));
    let text = format!("# Written by colo-agent, which removes it.\n[{section}]\n{setting}\n");
    let written = file.parent().map_or(Ok(()), fs::create_dir_all);
    written
        .and_then(|()| fs::write(&file, text))
        .with_context(|| format!("cannot write {}", file.display()))
}

fn last_drop_in(unit: &str) -> PathBuf {
    format!("/run/systemd/system/{unit}.d/zz-colo.conf").into()
}

/// Where systemd records a property that was set at run time: for ordinary and for transient units.
fn drop_ins(unit: &str, property: &str) -> impl Iterator<Item = PathBuf> {
    ["system.control", "transient"]
        .into_iter()
        .map(move |dir| format!("/run/systemd/{dir}/{unit}.d/50-{property}.conf").into())
}
