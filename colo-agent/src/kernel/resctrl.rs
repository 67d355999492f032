//! What resctrl can do on this machine, and who uses it already.

#[cfg(test)]
pub(crate) mod model;
mod mount;
mod threads;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use colo_common::units::Level;
pub(crate) use colo_core::snapshot::resctrl::{
    Bandwidth, Resource, Schemata, Snapshot, Unit, Ways,
};

pub(crate) use self::{
    mount::{Filesystem, Mount},
    threads::{Job, Place, Tid, jobs, listed, place},
};

const GROUP_PREFIX: &str = "colo-level";
/// The folders at the top that are not groups.
const NOT_GROUPS: [&str; 3] = ["info", "mon_groups", "mon_data"];

pub(crate) fn group_name(level: Level) -> String {
    format!("{GROUP_PREFIX}{level}")
}

/// `None` if the group is not Colo's.
fn group_level(name: &str) -> Option<Level> {
    let level = name.strip_prefix(GROUP_PREFIX)?.parse().ok()?;
    (group_name(level) == name).then_some(level)
}

pub(crate) fn own_groups(fs: &dyn Filesystem) -> Result<BTreeSet<Level>> {
    Ok(folders(fs, "")?.iter().filter_map(|name| group_level(name)).collect())
}

pub(crate) fn schemata_of(fs: &dyn Filesystem, group: Level) -> Result<Schemata> {
    schemata(fs, &format!("{}/schemata", group_name(group)))
}

pub(crate) fn read(fs: &dyn Filesystem) -> Result<Snapshot> {
    let mut limits = Vec::new();
    for resource in folders(fs, "info")?.iter().filter(|name| !name.ends_with("_MON")) {
        limits.push(number(fs, &format!("info/{resource}/num_closids"), 10)?);
    }
    // Every group takes an id in each resource, also in those that Colo does not use.
    let ids = limits.into_iter().min().unwrap_or(0) as usize;
    // Hardware that only monitors has neither file.
    let (default, default_is_exclusive) = match ids {
        0 => (Schemata::default(), false),
        _ => (schemata(fs, "schemata")?, text(fs, "mode")?.trim() == "exclusive"),
    };

    let groups = folders(fs, "")?;
    let others = groups.iter().filter(|name| {
        !NOT_GROUPS.contains(&name.as_str())
            && group_level(name).is_none()
            // A locked region has given its id back.
            && !fs.read(&format!("{name}/mode")).is_ok_and(|mode| mode.trim() == "pseudo-locked")
    });
    let mut snapshot = Snapshot {
        room: ids.saturating_sub(1 + others.count()),
        own: groups.iter().filter_map(|name| group_level(name)).collect(),
        default_is_exclusive,
        ways: BTreeMap::new(),
        bandwidth: None,
        default,
    };
    for &resource in snapshot.default.0.keys() {
        let info = |file: &str, radix| number(fs, &format!("info/{resource}/{file}"), radix);
        if resource == Resource::Mb {
            let options = fs.options();
            let unit = match info("delay_linear", 10)? {
                _ if options.mba_mbps => Unit::Mebibytes,
                0 => Unit::Eighths,
                _ => Unit::Percent,
            };
            let mode = fs.read("info/MB/thread_throttle_mode").unwrap_or_default();
            snapshot.bandwidth = Some(Bandwidth {
                unit,
                least: info("min_bandwidth", 10)?,
                step: info("bandwidth_gran", 10)?.max(1),
                slows_sibling: options.smt && mode.trim() == "max",
            });
        } else {
            let ways = Ways {
                count: info("cbm_mask", 16)?.count_ones(),
                fewest: info("min_cbm_bits", 10)?,
                shareable: info("shareable_bits", 16)?,
            };
            snapshot.ways.insert(resource, ways);
        }
    }
    Ok(snapshot)
}

fn folders(fs: &dyn Filesystem, path: &str) -> Result<Vec<String>> {
    fs.folders(path).with_context(|| format!("cannot list {}/{path}", mount::ROOT))
}

fn text(fs: &dyn Filesystem, path: &str) -> Result<String> {
    fs.read(path).with_context(|| format!("cannot read {}/{path}", mount::ROOT))
}

fn number(fs: &dyn Filesystem, path: &str, radix: u32) -> Result<u32> {
    let number = u32::from_str_radix(text(fs, path)?.trim(), radix);
    number.with_context(|| format!("cannot understand {}/{path}", mount::ROOT))
}

fn schemata(fs: &dyn Filesystem, path: &str) -> Result<Schemata> {
    let schemata = Schemata::parse(&text(fs, path)?);
    schemata.with_context(|| format!("cannot understand {}/{path}", mount::ROOT))
}
