//! A batch pod that stalls an online one through a disk, beside one that does no harm.

use std::{thread, time::Duration};

use anyhow::{Result, ensure};

use super::{
    HIGH,
    pods::{Batch, PEER},
    site::Site,
    work,
};
use crate::{cluster::wait_for, cpu::work::pulse};

pub const CULPRIT: Batch = Batch { has_devices: true, ..Batch::new("culprit", 5) };
const SETTINGS: [(&str, &str); 3] = [
    // Disk priority, or a low quota, would cure the stall without an eviction.
    ("io.enabled", "false"),
    ("interference.floor", "'100%'"),
    // So that it is not the cool-down that spares the innocent.
    ("eviction.cool_down", "'1s'"),
];

pub fn evicts(site: &Site) -> Result<()> {
    let (victim, culprit, innocent) =
        (site.pod(PEER)?, site.pod(CULPRIT.name)?, site.pod(HIGH.name)?);
    let latency = |seconds| {
        let reader = victim.remote.start(work::read_lightly, &())?.ready()?;
        thread::sleep(Duration::from_secs(seconds));
        reader.stop()
    };
    site.with_config(&SETTINGS, || {
        let _work = innocent.remote.start(pulse, &(None, 1))?.ready()?;
        let alone = latency(1)?;
        let _flood = culprit.remote.start(work::flood, &())?.ready()?;
        let harmed = latency(2)?;
        ensure!(harmed > 3 * alone, "the control shows no harm: {harmed:?}, and {alone:?} alone");
        let reader = victim.remote.start(work::read_lightly, &())?.ready()?;
        wait_for("the culprit is evicted", 120, || {
            ensure!(!innocent.has_left(&site.plane)?, "the innocent pod was evicted");
            culprit.has_left(&site.plane)
        })?;
        reader.stop()?;
        let evidence = culprit.await_event(&site.plane, "ColoEvicted")?;
        ensure!(evidence.contains("IO stall"), "the Event says: {evidence}");

        // Longer than the cool-down, and than it takes to raise another incident.
        let relieved = latency(7)?;
        ensure!(relieved < (alone + harmed) / 2, "a read still takes {relieved:?}");
        ensure!(!innocent.has_left(&site.plane)?, "evictions went on after the victim recovered");
        Ok(())
    })
}
