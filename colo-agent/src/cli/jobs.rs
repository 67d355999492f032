//! `colo jobs`, `wait`, `logs`, `stop` and `level`. The agent knows a job's use, and systemd knows
//! how a detached one has ended.

use std::{
    io::{self, IsTerminal},
    path::Path,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use colo_common::units::{Level, format_bytes};
use colo_core::{
    config::Config,
    model::{
        cgroup,
        jobs::{Job, JobState, cron_job},
        names,
    },
    policy::jobs::ledger::{Ledger, Record},
};
use jiff::Timestamp;
use nix::unistd::{User, geteuid};
use serde::Serialize;

use super::{
    Failure,
    output::{self, Output},
    page::{
        Column::{Left, Right},
        Page, period, shorten,
    },
    present, refusal, run,
};
use crate::{
    actuator,
    api::{
        client::{self, NoAgent},
        jobs::JobStatus,
        protocol::{Request, Response},
    },
    kernel::{
        self,
        cgroup::Hierarchies,
        systemd::{JobUnit, Manager},
    },
};

const POLL: Duration = Duration::from_millis(500);
/// From SIGTERM to SIGKILL.
const GRACE: Duration = Duration::from_secs(10);
/// The exit code of `colo wait` where the job's own is not known.
const UNKNOWN: u8 = 125;

#[derive(Serialize)]
struct Jobs {
    jobs: Vec<JobStatus>,
}

pub(super) fn from_agent(socket: &Path) -> Result<Vec<JobStatus>> {
    match client::call(socket, &Request::Jobs)? {
        Response::Jobs(jobs) => Ok(jobs),
        other => Err(anyhow::Error::msg(refusal(other).message)),
    }
}

fn without_agent() -> Result<Vec<JobStatus>> {
    let (hierarchies, mut ledger) = (Hierarchies::find()?, Ledger::default());
    let found = kernel::jobs::find(&hierarchies, Config::default().jobs.per_user);
    kernel::jobs::observe(&hierarchies, &found, &mut ledger);
    Ok(ledger.jobs.iter().filter_map(|(path, record)| JobStatus::of(path, record)).collect())
}

/// The caller's own, or for root all, the oldest first. With a path, systemd is asked only of that.
fn read(socket: &Path, only: Option<&str>) -> Result<Vec<JobStatus>> {
    let mut jobs = from_agent(socket)
        .or_else(|error| if error.is::<NoAgent>() { without_agent() } else { Err(error) })?;
    let manager =
        only.is_none_or(|path| path.ends_with(".service")).then(Manager::connect).flatten();
    let units = manager.map(|manager| manager.job_units(only.map(cgroup::name))).transpose()?;
    for unit in units.unwrap_or_default() {
        let known = jobs.extract_if(.., |job| job.cgroup == unit.path).next();
        // What its command has left in the background is still the job.
        let has_ended = unit.has_ended && known.as_ref().is_none_or(|job| job.state.has_ended());
        let unit = JobUnit { has_ended, ..unit };
        let started =
            Some(unit.started).filter(|at| *at > 0).unwrap_or(Timestamp::now().as_second());
        let job = known.or_else(|| JobStatus::of(&unit.path, &Record::started_at(started)));
        jobs.extend(job.map(|job| with_unit(job, &unit)));
    }
    jobs.retain(|job| geteuid().is_root() || job.uid == geteuid().as_raw());
    jobs.sort_by_key(|job| (job.started, job.id));
    Ok(jobs)
}

fn with_unit(mut job: JobStatus, unit: &JobUnit) -> JobStatus {
    job.retries = unit.retries;
    job.usage.cpu_seconds = job.usage.cpu_seconds.max(unit.cpu_seconds.unwrap_or(0.0));
    job.exit_code = unit.has_ended.then_some(unit.exit_code);
    job.ended = Timestamp::from_second(unit.ended).ok().filter(|_| unit.has_ended);
    job.state = match job.state {
        _ if unit.is_retrying => JobState::Retrying,
        state if !unit.has_ended => {
            if state.has_ended() {
                JobState::Running
            } else {
                state
            }
        }
        _ if unit.exit_code == 0 => JobState::Done,
        _ if job.evictions > 0 && job.reason.is_some() => JobState::Evicted,
        _ => JobState::Failed,
    };
    if job.state == JobState::Failed && unit.was_killed {
        job.reason = Some("it was killed for lack of memory".into());
    }
    job
}

/// Of several jobs of one name, the one that has not ended, or else the latest.
fn find(jobs: Vec<JobStatus>, wanted: &str) -> Result<JobStatus, Failure> {
    let named =
        Vec::from_iter(jobs.iter().filter(|job| names::is_named(&job.cgroup, None, wanted)));
    let running = Vec::from_iter(named.iter().copied().filter(|job| !job.state.has_ended()));
    match (&running[..], named.last()) {
        ([first, second, ..], _) => Err(Failure::invalid(format!(
            "{} jobs are called {wanted}: give an id, such as {} or {}",
            running.len(),
            first.id,
            second.id
        ))),
        ([job], _) | (_, Some(job)) => Ok((*job).clone()),
        _ => Err(Failure::invalid(format!(
            "you have no job called {wanted}: `colo jobs` lists them"
        ))),
    }
}

/// A service that has been stopped while no agent ran has left no trace.
pub(super) fn status_of(socket: &Path, path: &str) -> Result<JobStatus, Failure> {
    let known = read(socket, Some(path))?.into_iter().find(|job| job.cgroup == path);
    let gone = || {
        Some(JobStatus {
            state: JobState::Ended,
            ..JobStatus::of(path, &Record::started_at(Timestamp::now().as_second()))?
        })
    };
    known.or_else(gone).ok_or_else(|| Failure::failed(format!("{path} is not a job")))
}

pub(super) fn list(socket: &Path, output: Output) -> Result<(), Failure> {
    output.report(&Jobs { jobs: read(socket, None)? }, view)
}

fn view(Jobs { jobs }: &Jobs) -> Page {
    let mut page = Page::default();
    let row = |job: &JobStatus| {
        let uid = cron_job(&job.cgroup).and_then(|(uid, _)| uid.parse().ok()).unwrap_or(job.uid);
        let user =
            User::from_uid(uid.into()).ok().flatten().map_or(uid.to_string(), |user| user.name);
        let code =
            job.exit_code.filter(|_| job.state == JobState::Failed).map(|code| format!(" {code}"));
        let memory = if job.state.has_ended() {
            job.usage.peak_memory_bytes
        } else {
            job.usage.memory_bytes
        };
        [
            job.id.to_string(),
            shorten(&job.name, 16),
            shorten(&user, 8),
            format!("{}{}", job.state, code.unwrap_or_default()),
            job.level.to_string(),
            period(job.usage.cpu_seconds),
            format_bytes(memory),
            period(job.held_back_seconds),
        ]
    };
    let columns = [
        Right("ID"),
        Left("JOB"),
        Left("USER"),
        Left("STATE"),
        Right("LEVEL"),
        Right("CPU"),
        Right("MEMORY"),
        Right("HELD"),
    ];
    page.table(
        "Jobs, with their CPU time and the time held back since each began:",
        columns,
        jobs.iter().map(row),
    );
    let reasons = jobs.iter().filter_map(|job| {
        let reason = job.reason.as_ref()?;
        Some(match job.state {
            JobState::Waiting | JobState::Failed => format!("{} ({}): {reason}", job.name, job.id),
            _ => format!("{} ({}): it was evicted {reason}", job.name, job.id),
        })
    });
    page.list("Why:", &Vec::from_iter(reasons));
    if jobs.is_empty() {
        page.line("No jobs. Start one with `colo run -- COMMAND`.");
    }
    page
}

pub(super) fn wait(socket: &Path, name: &str, output: Output) -> Result<(), Failure> {
    let mut job = find(read(socket, None)?, name)?;
    while !job.state.has_ended() {
        thread::sleep(POLL);
        job = status_of(socket, &job.cgroup)?;
    }
    if job.state == JobState::Ended {
        // Its parent may not have reaped it yet.
        thread::sleep(POLL);
        job = status_of(socket, &job.cgroup)?;
    }
    if output.json {
        output.value(&job, "")?;
    } else if io::stderr().is_terminal() || job.state == JobState::Evicted {
        output::tell(&run::sentences(&job));
    }
    exit_as(&job)
}

pub(super) fn exit_as(job: &JobStatus) -> Result<(), Failure> {
    let by_signal =
        matches!(job.state, JobState::Stopped | JobState::Evicted).then_some(128 + libc::SIGTERM);
    match job.exit_code.filter(|code| *code != 0).or(by_signal).or(job.exit_code) {
        Some(0) => Ok(()),
        Some(code) => {
            Err(Failure { code: code.try_into().unwrap_or(u8::MAX), message: String::new() })
        }
        None => {
            let message = format!(
                "{} has ended, and its exit code is not known: start it with --detach to have that kept",
                job.name
            );
            Err(Failure { code: UNKNOWN, message })
        }
    }
}

pub(super) fn logs(socket: &Path, name: &str, follow: bool, output: Output) -> Result<(), Failure> {
    let job = find(read(socket, None)?, name)?;
    if !job.detached {
        return Err(Failure::failed(format!(
            "{name} writes to wherever it was started: only a job run with --detach has a log"
        )));
    }
    let mut journal = Command::new("journalctl");
    journal.args([
        "--quiet",
        "--all",
        "--no-pager",
        "--no-tail",
        "--output",
        if output.json { "json" } else { "cat" },
    ]);
    // journald does not know the unit of a process that has ended before it is asked.
    journal
        .args(["_TRANSPORT=stdout", &format!("SYSLOG_IDENTIFIER={}", cgroup::name(&job.cgroup))]);
    if !follow || job.state.has_ended() {
        return Err(run::exec(journal));
    }
    let mut follower = journal
        .arg("--follow")
        .spawn()
        .map_err(|error| Failure::failed(format!("cannot run journalctl: {error}")))?;
    while matches!(follower.try_wait(), Ok(None))
        && status_of(socket, &job.cgroup).is_ok_and(|job| !job.state.has_ended())
    {
        thread::sleep(POLL);
    }
    // Its last lines may still be on their way.
    thread::sleep(2 * POLL);
    follower.kill().and_then(|()| follower.wait()).map(drop).map_err(Failure::failed)
}

pub(super) fn stop_named(socket: &Path, name: &str, output: Output) -> Result<(), Failure> {
    let job = find(read(socket, None)?, name)?;
    if job.state.has_ended() {
        return output.done(&[format!("{name} had ended already")]);
    }
    stop(socket, &job.cgroup)?;
    output.done(&[])
}

/// Returns once the job has ended.
pub(super) fn stop(socket: &Path, path: &str) -> Result<(), Failure> {
    for is_forced in [false, true] {
        match client::call(socket, &Request::StopJob { cgroup: path.into(), is_forced }) {
            Err(error) if error.is::<NoAgent>() => {
                let job =
                    Job::at(path).ok_or_else(|| Failure::failed(format!("{path} is not a job")))?;
                actuator::stop_job(&Hierarchies::find()?, &job, [path].into_iter(), is_forced)?;
            }
            answer => present(answer?, Output { json: false })?,
        }
        let deadline = Instant::now() + GRACE;
        while Instant::now() < deadline {
            thread::sleep(POLL / 2);
            if status_of(socket, path)?.state.has_ended() {
                return Ok(());
            }
        }
    }
    Err(Failure::failed("it has outlived a kill: look for its processes in state D"))
}

/// Root may name any batch workload.
pub(super) fn set_level(
    socket: &Path,
    name: String,
    level: Level,
    output: Output,
) -> Result<(), Failure> {
    let mut jobs = read(socket, None)?;
    jobs.retain(|job| !job.state.has_ended() && names::is_named(&job.cgroup, None, &name));
    let workload = if jobs.is_empty() { name } else { find(jobs, &name)?.cgroup };
    present(client::call(socket, &Request::Level { workload, level })?, output)
}
