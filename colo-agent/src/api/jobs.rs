//! What `colo run` asks for, and what `colo jobs` is told. The latter's field names are a promise.

use colo_common::units::Level;
use colo_core::{
    config::Evict,
    model::jobs::{Job, JobState, Place, Usage},
    policy::jobs::ledger::Record,
};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::kernel::process::Task;

pub(crate) const MAX_RETRIES: u32 = 100;
pub(crate) const MILLICORES: std::ops::RangeInclusive<u64> = 10..=8_192_000;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Run {
    pub level: Option<Level>,
    /// What it is to be known by.
    pub program: Option<String>,
    pub evict: Option<Evict>,
    pub memory_mib: Option<u64>,
    pub millicores: Option<u64>,
    /// A running process to make batch, in place of the caller.
    pub pid: Option<i32>,
    /// Set if systemd is to run the job.
    pub service: Option<Service>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Service {
    /// The path of `colo`.
    pub program: String,
    /// What `colo start-job` is to read.
    pub input: String,
    pub retries: u32,
    /// The caller's descriptors for the job's output and errors. Without them, the journal has both.
    pub pipes: Option<[i32; 2]>,
}

impl Run {
    /// The job that `task` would begin.
    pub(crate) fn job(&self, place: Place, task: &Task) -> Job {
        Job {
            place,
            level: self.level.unwrap_or_default(),
            evict: self.evict,
            memory_mib: self.memory_mib,
            pid: task.stat.pid,
            start_ticks: task.stat.starttime,
            program: self.program.clone(),
            is_service: self.service.is_some(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct JobStatus {
    /// The pid of the process that began it.
    pub id: i32,
    pub name: String,
    pub cgroup: String,
    /// Its owner.
    pub uid: u32,
    pub level: Level,
    pub detached: bool,
    pub state: JobState,
    /// Why it waits, or why it was evicted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
    pub started: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ended: Option<Timestamp>,
    #[serde(flatten)]
    pub usage: Usage,
    pub held_back_seconds: f64,
    pub evictions: u32,
    pub retries: u32,
    /// The login sessions that it has opened, by cgroup.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sessions: Vec<String>,
}

impl JobStatus {
    /// `None` if `path` is no job's.
    pub(crate) fn of(path: &str, record: &Record) -> Option<Self> {
        let (job, time) =
            (Job::at(path)?, |seconds| Timestamp::from_second(seconds).unwrap_or_default());
        Some(Self {
            id: job.pid,
            name: job.program.unwrap_or_else(|| job.pid.to_string()),
            cgroup: path.into(),
            uid: job.place.owner(),
            level: job.level,
            detached: job.is_service,
            state: record.state(),
            reason: record.evicted.clone(),
            exit_code: record.exit_code,
            started: time(record.started),
            ended: record.ended.map(time),
            usage: record.usage(),
            held_back_seconds: record.held_back_seconds,
            evictions: record.evictions,
            retries: 0,
            sessions: Vec::new(),
        })
    }
}
