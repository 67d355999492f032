//! The agent under test. Unlike the fixture, it can be killed before it is ready, and all its lives
//! share one log.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Read, Seek, SeekFrom, Write},
    os::{
        fd::{AsFd, AsRawFd},
        unix::{net::UnixStream, process::ExitStatusExt},
    },
    path::{Path, PathBuf},
    process::{Command, ExitStatus},
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use nix::{
    errno::Errno,
    sys::{
        inotify::{AddWatchFlags, InitFlags, Inotify},
        signal::Signal,
    },
};
use serde_json::Value;

use crate::{
    fixture::{Process, agent::SOCKET, wait_until},
    harness::LOG_DIR,
};

fn log() -> PathBuf {
    Path::new(LOG_DIR).join("agent")
}

pub(super) struct Subject(Process);

impl Subject {
    pub(super) fn spawn() -> Result<Self> {
        let log = File::options().create(true).append(true).open(log())?;
        Process::spawn(Command::new("colo-agent").stdout(log.try_clone()?).stderr(log)).map(Self)
    }

    pub(super) fn pid(&self) -> u32 {
        self.0.pid()
    }

    pub(super) fn signal(&self, signal: Signal) -> Result<()> {
        self.0.signal(signal)
    }

    pub(super) fn ensure_running(&mut self) -> Result<()> {
        match self.0.0.try_wait()? {
            Some(status) => bail!("the agent ended by itself, with {status}"),
            None => Ok(()),
        }
    }

    /// The agent answers only once it has made its first pass.
    pub(super) fn wait_ready(&mut self) -> Result<()> {
        wait_until("the agent is ready", || self.ensure_running().map(|()| status().is_ok()))
    }

    /// Has the kernel send SIGKILL from inside the system call by which the agent causes `event` in
    /// `directory`. A watcher that had to wake up first would be too late.
    pub(super) fn kill_on(&self, directory: &Path, event: AddWatchFlags) -> Result<Inotify> {
        const F_SETSIG: libc::c_int = 10;
        let trap = Inotify::init(InitFlags::IN_CLOEXEC)?;
        for (command, value) in [
            (libc::F_SETOWN, self.pid().cast_signed()),
            (F_SETSIG, libc::SIGKILL),
            (libc::F_SETFL, libc::O_ASYNC),
        ] {
            // SAFETY: each of these commands takes an integer.
            Errno::result(unsafe { libc::fcntl(trap.as_fd().as_raw_fd(), command, value) })?;
        }
        trap.add_watch(directory, event)?;
        Ok(trap)
    }

    /// Waits for its end, which must be by SIGKILL or a clean stop. Returns whether it was killed.
    pub(super) fn was_killed(&mut self) -> Result<bool> {
        let status: ExitStatus = self.0.exit_status()?;
        let killed = status.signal() == Some(libc::SIGKILL);
        ensure!(killed || status.success(), "the agent ended with {status}");
        Ok(killed)
    }
}

/// What `colo status` would get, without the cost of starting a process.
pub(super) fn status() -> Result<Value> {
    let mut socket = UnixStream::connect(SOCKET)?;
    socket.set_read_timeout(Some(Duration::from_secs(20)))?;
    socket.write_all(b"{\"command\":\"status\"}\n")?;
    let mut line = String::new();
    BufReader::new(socket).read_line(&mut line)?;
    Ok(serde_json::from_str::<Value>(&line)?["status"].take())
}

/// The log from some moment on.
pub(super) struct Tail {
    file: File,
    text: Vec<u8>,
}

impl Tail {
    pub(super) fn from_now() -> Result<Self> {
        let mut file = File::open(log())?;
        file.seek(SeekFrom::End(0))?;
        Ok(Self { file, text: Vec::new() })
    }

    pub(super) fn wait_for(&mut self, phrase: &str) -> Result<()> {
        wait_until(&format!("the agent says `{phrase}`"), || {
            self.file.read_to_end(&mut self.text)?;
            Ok(String::from_utf8_lossy(&self.text).contains(phrase))
        })
    }
}

/// A thread's panic need not end the agent.
pub(super) fn ensure_no_panic() -> Result<()> {
    let log = fs::read(log())?;
    match String::from_utf8_lossy(&log).split_once("panicked at") {
        Some((_, rest)) => {
            bail!("the agent panicked at{}", rest.chars().take(400).collect::<String>())
        }
        None => Ok(()),
    }
}
