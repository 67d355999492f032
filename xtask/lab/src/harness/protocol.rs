//! What xtask and a guest tell each other, through two files in a shared directory.

use std::{fmt, fs::File, io::Write, path::Path, time::Duration};

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{name_of, registry};

/// Where the guest's init mounts the shared directory.
pub(super) const SHARE: &str = "/run/share";
/// A JSON list of [`Job`]s, written by xtask before the boot.
pub const JOBS_FILE: &str = "jobs.json";
/// One JSON [`Event`] a line, appended by the guest.
pub const EVENTS_FILE: &str = "events.jsonl";

/// One call of a registered function.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub name: String,
    pub params: Value,
    /// On the guest's clock.
    pub timeout: Duration,
}

impl Job {
    pub(super) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(90);

    pub fn new<P: Serialize, R>(scenario: impl Fn(P) -> Result<R>, params: &P) -> Result<Self> {
        Ok(Self {
            name: name_of(&scenario).to_owned(),
            params: serde_json::to_value(params)?,
            timeout: Self::DEFAULT_TIMEOUT,
        })
    }

    pub fn timeout(self, seconds: u64) -> Self {
        Self { timeout: Duration::from_secs(seconds), ..self }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Outcome {
    Passed(Value),
    Skipped(String),
    /// The error, then the job's output and the agents' logs.
    Failed(String),
}

impl Outcome {
    /// Runs the job in this process.
    pub(crate) fn of(job: Job) -> Self {
        match registry::call(&job.name, job.params) {
            Ok(value) => Self::Passed(value),
            Err(error) => match error.downcast::<Skip>() {
                Ok(Skip(reason)) => Self::Skipped(reason),
                Err(error) => Self::Failed(format!("{error:#}")),
            },
        }
    }

    /// The scenario's result; anything else is an error.
    pub fn output<R: DeserializeOwned>(self) -> Result<R> {
        match self {
            Self::Passed(value) => Ok(serde_json::from_value(value)?),
            Self::Skipped(reason) => bail!("the scenario was skipped: {reason}"),
            Self::Failed(report) => bail!("the scenario failed: {report}"),
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Event {
    Progress(String),
    /// Jobs finish in the order given.
    Finished(Outcome),
    /// The last job left the machine changed, so this guest runs no more.
    Retired,
}

impl Event {
    pub(super) fn send(&self) -> Result<()> {
        let line = serde_json::to_string(self)? + "\n";
        let mut events = File::options().append(true).open(Path::new(SHARE).join(EVENTS_FILE))?;
        Ok(events.write_all(line.as_bytes())?)
    }
}

/// Shows a line to whoever started the guest. It costs guest time, so call it between measurements.
pub fn progress(text: impl Into<String>) -> Result<()> {
    Event::Progress(text.into()).send()
}

/// The error by which a test says that it cannot run here: `bail!(Skip("no PMU".into()))`.
#[derive(Debug)]
pub struct Skip(pub String);

impl fmt::Display for Skip {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
