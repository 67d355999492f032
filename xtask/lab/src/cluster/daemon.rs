//! A server that a test runs.

use std::{
    fs::{self, File},
    path::PathBuf,
    process::{Command, Stdio},
    sync::{Mutex, PoisonError},
};

use anyhow::{Result, bail};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

use super::sandbox;
use crate::{fixture::Process, harness::tail};

/// A process whose output is among the test's logs. Killed when dropped.
pub struct Daemon {
    name: String,
    pid: u32,
    process: Mutex<Process>,
    log: PathBuf,
}

impl Daemon {
    /// Each start under one name gets a log of its own.
    pub fn start(name: &str, command: &mut Command) -> Result<Self> {
        let logs = &sandbox::get().logs;
        let mut log = logs.join(format!("{name}.log"));
        for start in 2.. {
            if !log.exists() {
                break;
            }
            log = logs.join(format!("{name}-{start}.log"));
        }
        let file = File::create(&log)?;
        let process =
            Process::spawn(command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file))?;
        Ok(Self { name: name.into(), pid: process.pid(), process: Mutex::new(process), log })
    }

    pub fn pid(&self) -> u32 {
        self.pid
    }

    pub fn log(&self) -> Result<String> {
        Ok(String::from_utf8_lossy(&fs::read(&self.log)?).into_owned())
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(Pid::from_raw(self.pid.try_into()?), signal)?)
    }

    /// Fails if the process has ended.
    pub fn check(&self) -> Result<()> {
        let mut process = self.process.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(status) = process.0.try_wait()? {
            bail!("{} ended with {status}:\n{}", self.name, tail(self.log()?.as_bytes(), 10));
        }
        Ok(())
    }
}
