//! The run-queue probe, against the kernel's own count.

use std::{fs, thread, time::Duration};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Layout, start_hog, start_measuring, work};
use crate::{
    agent::workload,
    fixture::{Actor, Cgroup, colo, wait_until},
};

/// What the service is made to wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Cause {
    Batch,
    Online,
    /// Batch runs while it is throttled, and must not be blamed.
    Quota,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Reading {
    pub cause: Cause,
    pub schedstat_ns: u64,
    pub probe_ns: u64,
    /// How much of that the probe put down to the cause.
    pub cause_ns: u64,
}

impl Reading {
    pub fn error(&self) -> f64 {
        self.probe_ns as f64 / self.schedstat_ns as f64 - 1.0
    }
}

/// The agent is in a dry run, so nothing but the cause decides who waits.
pub fn compare(millis: u64) -> Result<Vec<Reading>> {
    let tree = Layout::Sibling.build()?;
    let other = Cgroup::with_weight("other", 100)?;
    let _agent = start_measuring(&tree.batch.batch_rule(), &["--dry-run"], &tree.service)?;
    let read = |cause| {
        let rival = if cause == Cause::Online { &other } else { &tree.batch };
        let is_quota = cause == Cause::Quota;
        let _hogs = (start_hog(rival, None)?, start_hog(rival, None)?, start_hog(rival, None)?);
        let mut service = Actor::spawn(work::pulse, &(None, 20), &tree.service)?;
        service.wait_ready()?;
        let (schedstat_before, before) = counts(&tree.service, service.pid())?;
        tree.batch.write("cpu.idle", u8::from(is_quota))?;
        tree.service.write("cpu.max", if is_quota { "10000 100000" } else { "max" })?;
        thread::sleep(Duration::from_millis(millis));
        let (schedstat_after, after) = counts(&tree.service, service.pid())?;

        let gain = |cause: &str| Ok(total(&after, cause)? - total(&before, cause)?);
        Ok(Reading {
            cause,
            schedstat_ns: schedstat_after - schedstat_before,
            probe_ns: ["batch", "online", "quota"].into_iter().map(gain).sum::<Result<u64>>()?,
            cause_ns: gain(&format!("{cause:?}").to_lowercase())?,
        })
    };
    let readings = [Cause::Batch, Cause::Online, Cause::Quota].into_iter().map(read);
    let readings = readings.collect::<Result<_>>()?;
    colo("status --verbose")?.exits(0, &["waits for a CPU", "service"])?;
    Ok(readings)
}
crate::scenario!(compare);

/// The kernel's count and the probe's. The service is frozen meanwhile, so they are of one moment.
fn counts(service: &Cgroup, pid: u32) -> Result<(u64, Value)> {
    service.write("cgroup.freeze", 1)?;
    wait_until("it is frozen", || Ok(service.stat("cgroup.events", "frozen")? == 1))?;
    let counts = (schedstat(pid)?, workload(service)?["delay"].clone());
    service.write("cgroup.freeze", 0)?;
    Ok(counts)
}

pub(super) fn total(delay: &Value, cause: &str) -> Result<u64> {
    delay[cause]["total_ns"].as_u64().with_context(|| format!("no {cause} in {delay}"))
}

/// How long all of a process's threads have waited.
fn schedstat(pid: u32) -> Result<u64> {
    let threads = crate::fixture::children(format!("/proc/{pid}/task").as_ref())?;
    let waited = |thread: &std::path::PathBuf| {
        let fields = fs::read_to_string(thread.join("schedstat"))?;
        Ok(fields.split(' ').nth(1).context("schedstat is too short")?.parse::<u64>()?)
    };
    threads.iter().map(waited).sum()
}

fn delay_is_measured_and_put_down_to_its_cause() -> Result<()> {
    for reading in compare(500)? {
        ensure!(reading.schedstat_ns > 20_000_000, "the service hardly waited: {reading:?}");
        ensure!(reading.error().abs() < 0.2, "the probe disagrees with the kernel: {reading:?}");
        ensure!(reading.cause_ns > reading.probe_ns / 10 * 7, "the wrong cause: {reading:?}");
    }
    Ok(())
}
crate::test!(delay_is_measured_and_put_down_to_its_cause, virtual_clock());
