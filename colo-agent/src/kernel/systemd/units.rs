//! What systemd knows of detached jobs, and of timers.

use std::collections::HashMap;

use anyhow::Result;
use colo_core::model::jobs::SERVICES;
use zbus::zvariant::{OwnedObjectPath, OwnedValue};

use super::{MANAGER, Manager, SERVICE, UNIT};

/// A job that systemd runs, or has run.
pub(crate) struct JobUnit {
    pub path: String,
    pub has_ended: bool,
    pub is_retrying: bool,
    /// Of its latest try, as a shell would give it.
    pub exit_code: i32,
    /// Whether the kernel or Colo killed that try for lack of memory, or evicted it.
    pub was_killed: bool,
    pub retries: u32,
    pub cpu_seconds: Option<f64>,
    /// In Unix seconds.
    pub started: i64,
    pub ended: i64,
}

/// A timer, and the service that it starts.
pub(crate) struct Timer {
    pub name: String,
    pub service: String,
    pub slice: String,
    /// From its last run, or else from now, to its next.
    pub period_seconds: Option<u64>,
    /// Whether the service's file is the operator's own, and not a package's.
    pub is_local: bool,
    pub nice: i32,
    pub has_idle_io: bool,
    pub has_batch_policy: bool,
    /// The words of its commands.
    pub words: Vec<String>,
}

struct Properties(HashMap<String, OwnedValue>);

impl Properties {
    fn get<T: TryFrom<OwnedValue> + Default>(&self, name: &str) -> T {
        self.0
            .get(name)
            .and_then(|value| value.try_clone().ok()?.try_into().ok())
            .unwrap_or_default()
    }

    fn seconds(&self, name: &str) -> i64 {
        (self.get::<u64>(name) / 1_000_000).cast_signed()
    }
}

/// A row of `ListUnitsByPatterns`.
type Listed =
    (String, String, String, String, String, String, OwnedObjectPath, u32, String, OwnedObjectPath);
/// A command of `ExecStart`.
type Exec = (String, Vec<String>, bool, u64, u64, u64, u64, u32, i32, i32);

impl Manager {
    fn list(&self, pattern: &str) -> Result<Vec<Listed>> {
        self.call(MANAGER, "ListUnitsByPatterns", &(Vec::<&str>::new(), vec![pattern]))
    }

    fn properties(&self, object: &str, kind: &str) -> Result<Properties> {
        self.call(
            (object, "org.freedesktop.DBus.Properties"),
            "GetAll",
            &format!("{SERVICE}.{kind}"),
        )
        .map(Properties)
    }

    /// With a name, only that unit.
    pub(crate) fn job_units(&self, name: Option<&str>) -> Result<Vec<JobUnit>> {
        let read = |(name, _, _, active, sub, _, object, queued, ..): Listed| {
            let service = self.properties(&object, "Service").ok()?;
            let (slice, status) =
                (service.get::<String>("Slice"), service.get::<i32>("ExecMainStatus"));
            let users = if slice.starts_with("user-") { "user.slice/" } else { "" };
            let result = service.get::<String>("Result");
            let code = if service.get::<i32>("ExecMainCode") > libc::CLD_EXITED {
                128 + status
            } else {
                status
            };
            let nanoseconds =
                Some(service.get::<u64>("CPUUsageNSec")).filter(|used| *used != u64::MAX);
            // The refused try after the last is counted too.
            let most = u32::try_from(self.get((&object, UNIT), "StartLimitBurst").ok()?)
                .ok()?
                .saturating_sub(1);
            Some(JobUnit {
                path: format!("{users}{slice}/{name}"),
                has_ended: queued == 0 && (active == "failed" || sub == "exited"),
                is_retrying: sub.contains("auto-restart"),
                exit_code: if code == 0 && result != "success" { 1 } else { code },
                was_killed: result == "oom-kill",
                retries: service.get::<u32>("NRestarts").min(most),
                cpu_seconds: nanoseconds.map(|used| used as f64 / 1e9),
                started: service.seconds("ExecMainStartTimestamp"),
                ended: service.seconds("ExecMainExitTimestamp"),
            })
        };
        Ok(self.list(name.unwrap_or(SERVICES))?.into_iter().filter_map(read).collect())
    }

    pub(crate) fn timers(&self) -> Result<Vec<Timer>> {
        let now = jiff::Timestamp::now().as_second();
        let uptime = nix::time::ClockId::CLOCK_MONOTONIC.now()?.tv_sec();
        let read = |(name, _, _, _, _, _, object, ..): Listed| {
            let timer = self.properties(&object, "Timer").ok()?;
            let unit =
                Some(timer.get::<String>("Unit")).filter(|unit| unit.ends_with(".service"))?;
            let object: OwnedObjectPath = self.call(MANAGER, "LoadUnit", &unit).ok()?;
            let service = self.properties(&object, "Service").ok()?;
            let file = self.properties(&object, "Unit").ok()?.get::<String>("FragmentPath");
            let clocks = [
                ("NextElapseUSecRealtime", "LastTriggerUSec", now),
                ("NextElapseUSecMonotonic", "LastTriggerUSecMonotonic", uptime),
            ];
            let periods = clocks.into_iter().filter_map(|(next, last, now)| {
                let last = Some(timer.seconds(last)).filter(|last| *last > 0).unwrap_or(now);
                (![0, u64::MAX].contains(&timer.get(next)))
                    .then(|| (timer.seconds(next) - last).max(0).cast_unsigned())
            });
            Some(Timer {
                name,
                service: unit,
                slice: service.get("Slice"),
                period_seconds: periods.min(),
                is_local: ["/etc/", "/run/", "/usr/local/"].iter().any(|top| file.starts_with(top)),
                nice: service.get("Nice"),
                has_idle_io: service.get::<i32>("IOSchedulingClass") == 3,
                has_batch_policy: [libc::SCHED_BATCH, libc::SCHED_IDLE]
                    .contains(&service.get("CPUSchedulingPolicy")),
                words: service
                    .get::<Vec<Exec>>("ExecStart")
                    .into_iter()
                    .flat_map(|command| command.1)
                    .collect(),
            })
        };
        Ok(self
            .list("*.timer")?
            .into_iter()
            .filter(|listed| listed.3 == "active")
            .filter_map(read)
            .collect())
    }
}
