//! Measures that must not outlast the agent: pauses, throttles and boosts.
//!
//! They have a journal of their own, in memory-backed `/run`, so that taking one never waits for a
//! disk. While any is in force a guard process waits on a pipe from the agent, and lifts them all
//! the moment that the pipe closes, or once it has been silent for too long.

use std::{
    fs::File,
    io::{self, Write},
    os::{
        fd::AsFd,
        unix::{fs::OpenOptionsExt, process::CommandExt},
    },
    path::Path,
    process::{Child, Command, Stdio},
};

use anyhow::{Context, Result};
use colo_core::{model::Knobs, policy::measures::HostPlan};
use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::signal::{SigSet, Signal},
    unistd,
};

use super::{Enforcer, journal::Journal, rt_boost};
use crate::{api::events::Log, paths, store::LoadError};

/// The hidden flag of `colo-agent` that makes it the guard.
pub(crate) const GUARD_FLAG: &str = "guard";
/// An agent that has sent no heartbeat for this many milliseconds is stopped, or hangs.
const DEADLINE_MS: u16 = 5000;

/// The enforcer of transient measures. Dropping it leaves the guard to lift what is left.
pub(crate) struct Transient {
    pub enforcer: Enforcer,
    /// The guard shares it, so the next agent waits until this one's measures are lifted.
    lock: File,
    guard: Option<Child>,
}

impl Transient {
    /// Holds whatever an earlier agent left, until the first plan.
    pub(super) fn open(log: Log) -> Result<Self> {
        let path = Path::new(paths::RUN_DIR).join("transient.lock");
        let lock = File::options().create(true).append(true).mode(0o600).open(&path);
        let lock = lock.and_then(|file| file.lock().map(|()| file));
        let lock = lock.with_context(|| format!("cannot lock {}", path.display()))?;
        rt_boost::undo()?;
        Ok(Self { enforcer: enforcer(log)?, lock, guard: None })
    }

    /// Makes sure that the guard runs. No measure may be taken unless this succeeds.
    pub(super) fn post_guard(&mut self) -> Result<()> {
        if self.guard.as_mut().is_some_and(|guard| matches!(guard.try_wait(), Ok(None))) {
            return Ok(());
        }
        let mut command = Command::new("/proc/self/exe");
        command.arg0("colo-agent").arg(format!("--{GUARD_FLAG}")).process_group(0);
        command.stdin(Stdio::piped()).stdout(self.lock.try_clone()?);
        let guard = self.guard.insert(command.spawn().context("cannot start the guard process")?);
        // A guard that is stopped must not stop the agent.
        fcntl(guard.stdin.as_ref().context("no pipe")?, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Ok(())
    }

    /// Tells the guard that the measures are still being looked after.
    pub(super) fn heartbeat(&mut self) {
        if let Some(pipe) = self.guard.as_mut().and_then(|guard| guard.stdin.as_mut()) {
            let _ = pipe.write(&[0]);
        }
    }

    /// Lifts everything, and returns what could not be lifted.
    pub(super) fn lift(mut self) -> Vec<String> {
        let problems = lift(&mut self.enforcer);
        // `wait` closes its input first.
        let _ = self.guard.as_mut().map(Child::wait);
        problems
    }
}

/// The guard's whole life. Returns what could not be lifted.
pub(crate) fn guard() -> Result<Vec<String>> {
    // Whatever stops the agent must not stop this first.
    SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]).thread_block()?;
    super::stay_resident();
    let (pipe, mut timeout) = (io::stdin(), PollTimeout::from(DEADLINE_MS));
    loop {
        if poll(&mut [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)], timeout)? == 0 {
            tracing::warn!("the agent is stopped or hangs, so its transient measures are lifted");
            if lift_for_silent_agent() {
                timeout = PollTimeout::NONE;
            }
        } else if unistd::read(&pipe, &mut [0; 4096])? == 0 {
            return Ok(lift(&mut enforcer(Log::default())?));
        } else {
            timeout = DEADLINE_MS.into();
        }
    }
}

/// Returns whether all were lifted. The journal's files are left as they are, since an agent that
/// resumes takes its measures again and relies on them.
fn lift_for_silent_agent() -> bool {
    enforcer(Log::default()).is_ok_and(|mut enforcer| {
        enforcer.note(rt_boost::undo());
        enforcer.apply_knobs(&Knobs::new());
        enforcer.apply_host(&HostPlan::new());
        enforcer.problems.is_empty()
    })
}

fn enforcer(log: Log) -> Result<Enforcer> {
    let dir = Path::new(paths::RUN_DIR);
    let journal = Journal::open(dir).or_else(|error| match error.downcast_ref() {
        Some(LoadError::Damaged { .. }) => {
            let kept = Journal::set_aside(dir)?;
            tracing::warn!("{error}; it is now {}, and its measures stay", kept.display());
            Journal::open(dir)
        }
        _ => Err(error),
    })?;
    Ok(Enforcer::with(journal, log))
}

fn lift(enforcer: &mut Enforcer) -> Vec<String> {
    enforcer.note(rt_boost::undo());
    enforcer.apply_knobs(&Knobs::new());
    enforcer.apply_host(&HostPlan::new());
    enforcer.finish_pass()
}
