//! Tells a terminal what a job used, and what yielding cost it.
//!
//! `colo run` becomes the command, so a process that it leaves outside the job does the telling.

use std::{
    env,
    fs::{self, File},
    io::{self, IsTerminal, PipeReader, PipeWriter, Read, Write},
    iter,
    os::{fd::AsFd, unix::fs::OpenOptionsExt},
    path::Path,
    time::{Duration, Instant},
};

use colo_common::units::format_bytes;
use colo_core::{
    model::jobs::{JobState, Usage},
    policy::jobs::ledger::Record,
    text::plain,
};
use nix::{
    sys::wait::waitpid,
    unistd::{self, ForkResult},
};

use crate::{
    api::jobs::JobStatus,
    cli::{jobs, output, page::period},
    kernel::{
        self,
        cgroup::Hierarchies,
        process::{self, Task},
    },
};

const SAMPLE_PERIOD: Duration = Duration::from_millis(250);
/// A job that was shorter than this is told of only if it was evicted.
const NOTABLE: Duration = Duration::from_millis(100);

pub(super) struct Printer(PipeWriter);

impl Printer {
    /// `None` without a terminal. Call it while this process has one thread.
    pub(super) fn fork(socket: &Path, job: &Task) -> Option<Self> {
        let terminal = terminal(job)?;
        let (reader, writer) = io::pipe().ok()?;
        // SAFETY: there is no other thread.
        if let ForkResult::Parent { child } = unsafe { unistd::fork() }.ok()? {
            return waitpid(child, None).ok().map(|_| Self(writer));
        }
        // The second fork keeps it out of the command's children, and its session out of Ctrl-C's reach.
        // SAFETY: there is no other thread.
        if unistd::setsid().is_ok() && matches!(unsafe { unistd::fork() }, Ok(ForkResult::Child)) {
            drop(writer);
            let _ = tell(socket, job, reader, terminal);
        }
        // SAFETY: it only ends this copy of the process.
        unsafe { libc::_exit(0) }
    }

    pub(super) fn watch(mut self, cgroup: &str) {
        let _ = self.0.write_all(cgroup.as_bytes());
    }
}

/// sudo gives the command a terminal of its own, which closes as the command ends.
fn terminal(job: &Task) -> Option<File> {
    io::stderr().is_terminal().then_some(())?;
    let parents = iter::successors(process::stat(job.stat.ppid), |child| process::stat(child.ppid));
    let outer = parents.take_while(|parent| parent.comm == "sudo").last().and_then(|sudo| {
        let path = fs::read_link(format!("/proc/{}/fd/2", sudo.pid))
            .ok()
            .filter(|path| path.starts_with("/dev/pts"))?;
        File::options().write(true).custom_flags(libc::O_NOCTTY).open(path).ok()
    });
    outer.or_else(|| Some(io::stderr().as_fd().try_clone_to_owned().ok()?.into()))
}

fn tell(
    socket: &Path,
    task: &Task,
    mut reader: PipeReader,
    mut terminal: File,
) -> anyhow::Result<()> {
    // A reader of the job's output is not to wait for this process.
    let null = File::open("/dev/null")?;
    unistd::dup2_stdin(&null).and(unistd::dup2_stdout(&null)).and(unistd::dup2_stderr(&null))?;
    let mut path = String::new();
    reader.read_to_string(&mut path)?;
    let (hierarchies, begun) = (Hierarchies::find()?, Instant::now());
    let (mut used, mut has_ended) = (Usage::default(), path.is_empty());
    while !has_ended {
        has_ended = task.ends_within(SAMPLE_PERIOD);
        used = kernel::jobs::usage(&hierarchies, &path).map_or(used, |(_, now)| highest(used, now));
    }
    let (elapsed, ended) = (begun.elapsed(), jiff::Timestamp::now());
    let known = jobs::from_agent(socket).ok().into_iter().flatten().find(|job| job.cgroup == path);
    let Some(job) = known.or_else(|| JobStatus::of(&path, &Record::default())) else {
        return Ok(());
    };
    let state = if job.evictions > 0 { JobState::Evicted } else { JobState::Ended };
    if elapsed < NOTABLE && state != JobState::Evicted {
        return Ok(());
    }
    let job = JobStatus {
        state,
        started: ended - elapsed,
        ended: Some(ended),
        usage: highest(used, job.usage),
        ..job
    };
    let width = output::width_of(&terminal).unwrap_or(80);
    let text = plain(&format!("colo: {}", sentences(&job))).into_owned();
    let lines = textwrap::wrap(
        &text,
        textwrap::Options::new(usize::max(width, 20) - 1).subsequent_indent("  "),
    );
    let (count, text) = (lines.len(), lines.join("\r\n"));
    // The shell may have printed its prompt by now, so the lines are inserted above the cursor's.
    let text = match env::var("TERM").unwrap_or_default().as_str() {
        "" | "dumb" => text + "\r\n",
        _ => format!(
            "{}\x1b[{count}A\x1b7\r\x1b[{count}L{text}\x1b8\x1b[{count}B",
            "\x1bD".repeat(count)
        ),
    };
    Ok(terminal.write_all(text.as_bytes())?)
}

fn highest(one: Usage, other: Usage) -> Usage {
    Usage {
        cpu_seconds: one.cpu_seconds.max(other.cpu_seconds),
        memory_bytes: other.memory_bytes,
        peak_memory_bytes: one.peak_memory_bytes.max(other.peak_memory_bytes),
        waited_seconds: one.waited_seconds.max(other.waited_seconds),
    }
}

/// Of a job that has ended.
pub(in crate::cli) fn sentences(job: &JobStatus) -> String {
    let JobStatus { name, usage, held_back_seconds, .. } = job;
    let took =
        period(job.ended.map_or(0.0, |ended| ended.duration_since(job.started).as_secs_f64()));
    let end = match (job.state, &job.reason) {
        (JobState::Evicted, Some(why)) => {
            format!("{name} was evicted after {took}, {why}. It used")
        }
        (JobState::Stopped, _) => format!("{name} was stopped after {took}. It used"),
        _ => format!("{name} took {took}, and used"),
    };
    let memory = (usage.peak_memory_bytes > 0)
        .then(|| format!(" and {} of memory", format_bytes(usage.peak_memory_bytes)));
    let held = (*held_back_seconds > 0.0)
        .then(|| format!(", and Colo held it back for {}", period(*held_back_seconds)));
    let retried = (job.retries > 0).then(|| format!(" It was tried {} times.", job.retries + 1));
    let [memory, held, retried] = [memory, held, retried].map(Option::unwrap_or_default);
    let (cpu, waited) = (period(usage.cpu_seconds), period(usage.waited_seconds));
    format!("{end} {cpu} of CPU{memory}. It waited {waited} for a CPU{held}.{retried}")
}
