//! The extender goes away and comes back; an agent falls silent.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use serde_json::json;

use super::{Lender, PROMPTLY, Pod, Rig};

pub fn spares_online(rig: &mut Rig) -> Result<()> {
    rig.lend(&[Lender::new("outage", "outage", 8)])?;
    rig.stop_extender();
    rig.submit(
        [Pod::batch("during", 100), Pod::online("web", 100)].map(|it| it.in_pool("outage")),
    )?;
    rig.bound("web", PROMPTLY)?;
    rig.rejected("during", "connection refused")?;
    rig.start_extender()?;
    rig.bound("during", PROMPTLY).map(drop)
}

/// Only a starting extender goes by a heartbeat's own time, which saves three minutes' wait.
pub fn stale_report(rig: &mut Rig) -> Result<()> {
    let aged = |name: &str, seconds| {
        let heartbeat = Timestamp::now() - Duration::from_secs(seconds);
        Lender::new(name, name, 8).reporting("heartbeat", json!(heartbeat))
    };
    rig.stop_extender();
    rig.lend(&[aged("late", 120), aged("silent", 179)])?;
    rig.start_extender()?;
    rig.submit([Pod::batch("late", 100).in_pool("late")])?;
    rig.bound("late", PROMPTLY)?;

    let reason = "NodeReport is stale";
    rig.closed("silent", reason)?;
    rig.submit([Pod::batch("silent", 100).in_pool("silent")])?;
    rig.rejected("silent", reason)?;
    rig.event("silent", reason)?;

    // The process that wakes the pod need not be the one that rejected it.
    rig.start_extender()?;
    rig.report("silent", json!({}))?;
    rig.bound("silent", PROMPTLY).map(drop)
}
