//! `colo run --detach` and `--retry`, and the `colo start-job` with which their service begins.

use std::{
    env,
    ffi::OsString,
    fs::File,
    io::{self, IsTerminal, PipeReader, Read, Seek, Write},
    os::{
        fd::{AsFd, AsRawFd, FromRawFd, OwnedFd},
        unix::ffi::OsStringExt,
    },
    path::{Path, PathBuf},
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::Context;
use colo_core::model::jobs::{Job, Place};
use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        signal::{SigSet, Signal},
        signalfd::SignalFd,
        stat::{Mode, fstat, umask},
    },
    unistd::{self, User},
};
use sd_notify::NotifyState;
use serde::{Deserialize, Serialize};

use super::{ask_until_started, environment_of, exec, remark, summary, to_command};
use crate::{
    actuator::{self, Launch},
    api::{
        client,
        jobs::{Run, Service},
        protocol::{self, Response},
    },
    cli::{
        Failure, jobs,
        output::{self, Output},
        refusal,
    },
    kernel::{cgroup::Hierarchies, process::Task},
};

const POLL: Duration = Duration::from_millis(500);

pub(super) struct Request {
    pub run: Run,
    pub command: Vec<OsString>,
    pub user: Option<User>,
    pub retries: u32,
    pub is_detached: bool,
}

/// What `colo start-job` reads.
#[derive(Serialize, Deserialize)]
struct Input {
    socket: PathBuf,
    command: Vec<Word>,
    environment: Vec<(Word, Word)>,
    directory: Word,
    umask: u32,
    /// Whether its errors go to something that may mail them.
    is_quiet: bool,
}

/// Any bytes, in few when they are text.
#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Word {
    Text(String),
    Bytes(Vec<u8>),
}

impl From<OsString> for Word {
    fn from(word: OsString) -> Self {
        word.into_string().map_or_else(|word| Self::Bytes(word.into_vec()), Self::Text)
    }
}

impl From<Word> for OsString {
    fn from(word: Word) -> Self {
        match word {
            Word::Text(text) => text.into(),
            Word::Bytes(bytes) => Self::from_vec(bytes),
        }
    }
}

pub(super) fn run(
    socket: &Path,
    request: Request,
    task: &Task,
    output: Output,
) -> Result<(), Failure> {
    if request.is_detached {
        let job = start(socket, request, task, None)?;
        remark(&format!(
            "started; follow it with `colo logs --follow {0}` or `colo wait {0}`",
            job.pid
        ));
        return output.value(
            &serde_json::json!({ "id": job.pid, "cgroup": job.path() }),
            &job.pid.to_string(),
        );
    }
    let prepare = || {
        let interrupts = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP]);
        interrupts.thread_block()?;
        anyhow::Ok((SignalFd::new(&interrupts)?, io::pipe()?, io::pipe()?))
    };
    // The ends for writing stay open here too, so a read never sees the end.
    let (interrupts, (out, to_out), (errors, to_errors)) = prepare()?;
    let path =
        start(socket, request, task, Some([to_out.as_raw_fd(), to_errors.as_raw_fd()]))?.path();
    let (mut pipes, mut asked) = ([out, errors], Instant::now());
    loop {
        let is_relayed = relay(&mut pipes, POLL);
        if is_relayed.is_err() || is_readable(&interrupts, Duration::ZERO) {
            jobs::stop(socket, &path)?;
        } else if asked.elapsed() < POLL {
            continue;
        }
        let job = jobs::status_of(socket, &path)?;
        if job.state.has_ended() {
            let deadline = Instant::now() + POLL;
            while relay(&mut pipes, Duration::ZERO).unwrap_or(false) && Instant::now() < deadline {}
            remark(&summary::sentences(&job));
            return jobs::exit_as(&job);
        }
        asked = Instant::now();
    }
}

fn start(
    socket: &Path,
    request: Request,
    task: &Task,
    pipes: Option<[i32; 2]>,
) -> Result<Job, Failure> {
    let Request { mut run, command, user, retries, .. } = request;
    let environment = user.as_ref().map_or_else(|| env::vars_os().collect(), environment_of);
    let mask = umask(Mode::empty());
    umask(mask);
    let input = Input {
        socket: std::path::absolute(socket).context("cannot find the socket")?,
        command: command.into_iter().map(Into::into).collect(),
        environment: environment
            .into_iter()
            .map(|(name, value)| (name.into(), value.into()))
            .collect(),
        directory: env::current_dir()
            .context("cannot find the working directory")?
            .into_os_string()
            .into(),
        umask: mask.bits(),
        is_quiet: pipes.is_some() && !io::stderr().is_terminal(),
    };
    let program =
        env::current_exe().context("cannot find colo itself")?.to_string_lossy().into_owned();
    let service = Service {
        program,
        input: serde_json::to_string(&input).map_err(Failure::failed)?,
        retries,
        pipes,
    };
    run.service = Some(service.clone());
    if !unistd::geteuid().is_root() {
        return match client::call(socket, &protocol::Request::Run(run.into()))? {
            Response::Started { cgroup: Some(path), .. } => {
                Ok(Job::at(&path).context("the agent named no job")?)
            }
            other => Err(refusal(other)),
        };
    }
    let job = run.job(Place::BatchSlice, task);
    let launch =
        Launch { hierarchies: &Hierarchies::find()?, job: &job, millicores: run.millicores, task };
    let (uid, gid) =
        user.map_or((unistd::geteuid(), unistd::getegid()), |user| (user.uid, user.gid));
    actuator::start_service(&launch, &service, (uid.as_raw(), gid.as_raw()))?;
    Ok(job)
}

fn is_readable(file: &impl AsFd, within: Duration) -> bool {
    let timeout = PollTimeout::try_from(within).unwrap_or(PollTimeout::MAX);
    poll(&mut [PollFd::new(file.as_fd(), PollFlags::POLLIN)], timeout) == Ok(1)
}

/// Passes on what the job has written, and says whether there was any.
fn relay(pipes: &mut [PipeReader; 2], within: Duration) -> io::Result<bool> {
    let mut polled = pipes.each_ref().map(|pipe| PollFd::new(pipe.as_fd(), PollFlags::POLLIN));
    poll(&mut polled, PollTimeout::try_from(within).unwrap_or(PollTimeout::MAX))?;
    let are_ready = polled.map(|pipe| pipe.any() == Some(true));
    let mut buffer = [0; 1 << 16];
    let streams: [&mut dyn Write; 2] = [&mut io::stdout(), &mut io::stderr()];
    for ((pipe, stream), _) in
        pipes.iter_mut().zip(streams).zip(are_ready).filter(|(_, is_ready)| *is_ready)
    {
        let count = pipe.read(&mut buffer)?;
        stream.write_all(&buffer[..count]).and_then(|()| stream.flush())?;
    }
    Ok(are_ready.contains(&true))
}

/// Before version 254, systemd gives the descriptors of a unit's standard streams only to its first
/// try. So that try puts them in the unit's descriptor store, and each later one takes them back.
fn keep_streams() -> anyhow::Result<()> {
    let stored = Vec::from_iter(sd_notify::listen_fds_with_names()?);
    if stored.is_empty() {
        return store_streams();
    }
    for (fd, name) in stored {
        // SAFETY: systemd passed `fd` to this process, and nothing else owns it.
        let file = unsafe { OwnedFd::from_raw_fd(fd) };
        match name.as_str() {
            "stdin" => unistd::dup2_stdin(file),
            "stdout" => unistd::dup2_stdout(file),
            _ => unistd::dup2_stderr(file),
        }?;
    }
    Ok(())
}

fn store_streams() -> anyhow::Result<()> {
    let (input, out, errors) = (io::stdin(), io::stdout(), io::stderr());
    let streams = [("stdin", input.as_fd()), ("stdout", out.as_fd()), ("stderr", errors.as_fd())];
    for (name, fd) in streams {
        // Each try gets a new socket to the journal.
        if fstat(fd)?.st_mode & libc::S_IFMT != libc::S_IFSOCK {
            sd_notify::notify_with_fds(&[NotifyState::FdStore, NotifyState::FdName(name)], &[fd])?;
        }
    }
    Ok(())
}

/// Waits for room, and becomes the command. Returns only if either fails.
pub(in crate::cli) fn start_job() -> Result<(), Failure> {
    let read = || {
        keep_streams()?;
        let mut file = File::from(io::stdin().as_fd().try_clone_to_owned()?);
        // Every try has the same file.
        file.rewind()?;
        anyhow::Ok(serde_json::from_reader::<_, Input>(io::BufReader::new(file))?)
    };
    let Input { socket, command, environment, directory, umask: mask, is_quiet } =
        read().context("only systemd runs this, for `colo run --detach`")?;
    ask_until_started(
        &socket,
        &protocol::Request::StartJob,
        if is_quiet { |_| {} } else { output::tell },
    )?;
    let directory = OsString::from(directory);
    env::set_current_dir(&directory).with_context(|| {
        format!(
            "cannot enter {}: run the job from a directory that its user may enter",
            directory.display()
        )
    })?;
    umask(Mode::from_bits_truncate(mask));
    let mut command = to_command(&Vec::from_iter(command.into_iter().map(Into::into)))?;
    let environment =
        environment.into_iter().map(|(name, value)| (OsString::from(name), OsString::from(value)));
    command.env_clear().envs(environment).stdin(Stdio::null());
    Err(exec(command))
}
