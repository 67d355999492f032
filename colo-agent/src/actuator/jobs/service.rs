//! Detached jobs. Each is a transient service, which systemd retries, logs and remembers.
//!
//! Anyone can read a unit's properties, so the command and its environment are not among them. The
//! service runs `colo start-job`, which reads those from its standard input.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    fs::{self, File},
    io::Write,
    os::{
        fd::{AsFd, AsRawFd},
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
};

use anyhow::{Context, Result, ensure};
use colo_core::{
    model::{cgroup, jobs::Job},
    policy::jobs::ledger::KEPT,
};
use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    sys::memfd::{MFdFlags, memfd_create},
};
use zbus::zvariant::{Fd, Value};

use super::Launch;
use crate::{
    api::jobs::Service,
    kernel::{process::Task, systemd::Manager},
};

/// As systemd names them, in the order of the kernel's numbers.
const RLIMITS: &str = "CPU FSIZE DATA STACK CORE RSS NPROC NOFILE MEMLOCK AS LOCKS SIGPENDING MSGQUEUE NICE RTPRIO RTTIME";
const SECOND: u64 = 1_000_000;

/// Runs it as this user and group, with the resource limits and the nice value of `launch.task`.
pub(crate) fn start_service(
    launch: &Launch,
    service: &Service,
    (uid, gid): (u32, u32),
) -> Result<()> {
    let manager =
        Manager::connect().context("--detach and --retry need systemd, and its system bus")?;
    let Service { program, input, retries, pipes } = service;
    ensure!(
        program.starts_with('/') && !program.contains(char::is_control),
        "{program} cannot be a unit's command: move colo"
    );
    forget_ended_services(&manager, KEPT);
    let mut stdin = File::from(memfd_create("colo-job", MFdFlags::MFD_CLOEXEC)?);
    stdin.write_all(input.as_bytes())?;
    let pipes =
        pipes.iter().flatten().map(|fd| open_pipe(launch.task, *fd)).collect::<Result<Vec<_>>>()?;

    let command = vec![(program.as_str(), vec!["colo", "start-job"], false)];
    let own = [
        ("ExecStart", Value::from(command)),
        ("User", uid.to_string().into()),
        ("Group", gid.to_string().into()),
        ("Nice", i32::try_from(launch.task.stat.nice)?.into()),
        ("StandardInputFileDescriptor", Fd::from(stdin.as_fd()).into()),
        ("SyslogIdentifier", launch.job.unit().into()),
        ("SyslogLevelPrefix", false.into()),
        ("CPUAccounting", true.into()),
        // So that systemd keeps the exit code.
        ("RemainAfterExit", true.into()),
        ("Restart", if *retries > 0 { "on-failure" } else { "no" }.into()),
        ("FileDescriptorStoreMax", (if *retries > 0 { 3_u32 } else { 0 }).into()),
        ("NotifyAccess", if *retries > 0 { "main" } else { "none" }.into()),
        ("RestartUSec", (2 * SECOND).into()),
        ("StartLimitIntervalUSec", u64::MAX.into()),
        ("StartLimitBurst", retries.saturating_add(1).into()),
        ("TimeoutStopUSec", (10 * SECOND).into()),
    ];
    let outputs =
        ["StandardOutputFileDescriptor", "StandardErrorFileDescriptor"].into_iter().zip(&pipes);
    let outputs = outputs.map(|(name, pipe)| (name, Fd::from(pipe.as_fd()).into()));
    let mut properties: Vec<(String, Value)> = launch.properties();
    properties.extend(own.into_iter().chain(outputs).map(|(name, value)| (name.into(), value)));
    for (resource, name) in RLIMITS.split(' ').enumerate() {
        let [soft, hard] = launch.task.rlimit(resource)?;
        properties.extend([
            (format!("Limit{name}"), hard.into()),
            (format!("Limit{name}Soft"), soft.into()),
        ]);
    }
    manager.start_transient(&launch.job.unit(), properties)
}

/// Opens a pipe of the caller's own for writing. Any other kind of file could block whoever closes it.
fn open_pipe(task: &Task, fd: i32) -> Result<File> {
    let open = |path: String, flags| File::options().write(true).custom_flags(flags).open(path);
    let handle = open(format!("/proc/{}/fd/{fd}", task.stat.pid), libc::O_PATH)?;
    let path = format!("/proc/self/fd/{}", handle.as_raw_fd());
    let is_pipe = fs::read_link(&path)?.to_string_lossy().starts_with("pipe:[");
    ensure!(
        is_pipe && handle.metadata()?.uid() == task.credentials()?.uids[1],
        "the job's output is not a pipe of your own"
    );
    let pipe = open(path, libc::O_NONBLOCK)?;
    fcntl(&pipe, FcntlArg::F_SETFL(OFlag::empty()))?;
    Ok(pipe)
}

/// Stops the service, or has systemd forget one that has ended. It may be gone already.
pub(super) fn stop(manager: &Manager, unit: &str) {
    let _ = manager.stop_unit(unit);
    let _ = manager.reset_failed(unit);
}

/// Has systemd forget all but the latest `kept` of each user's jobs that have ended.
pub(crate) fn forget_ended_services(manager: &Manager, kept: usize) {
    let mut ended = manager.job_units(None).unwrap_or_default();
    ended.retain(|unit| unit.has_ended);
    ended.sort_by_key(|unit| Reverse(unit.ended));
    let mut counts = BTreeMap::<u32, usize>::new();
    for (unit, job) in ended.iter().filter_map(|unit| Some((unit, Job::at(&unit.path)?))) {
        let count = counts.entry(job.place.owner()).or_default();
        *count += 1;
        if *count > kept {
            stop(manager, cgroup::name(&unit.path));
        }
    }
}
