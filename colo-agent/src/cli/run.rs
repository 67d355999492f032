//! `colo run`: makes this process a job, and becomes the command.

mod service;
mod summary;

use std::{
    env,
    ffi::{CString, OsString},
    io::{self, ErrorKind, IsTerminal},
    os::unix::process::CommandExt,
    path::Path,
    process, thread,
    time::{Duration, Instant},
};

use anyhow::Context;
use colo_common::units::{Bytes, Level};
use colo_core::{
    config::Evict,
    model::jobs::{MAX_PROGRAM, Place, as_name},
    policy::{jobs::permission, whole},
};
use nix::unistd::{self, User};

pub(super) use self::{service::start_job, summary::sentences};
use super::{
    Failure,
    output::{self, Output},
};
use crate::{
    actuator::Launch,
    api::{
        client::{self, NoAgent},
        jobs::{MAX_RETRIES, MILLICORES, Run},
        protocol::{Request, Response},
    },
    discovery::program_of,
    kernel::{cgroup::Hierarchies, process::Task, systemd},
};

const POLL: Duration = Duration::from_secs(1);
/// How long a job that waits for room also waits for an agent that has gone, as in an upgrade.
const AGENT_TIMEOUT: Duration = Duration::from_secs(60);
/// Below this, `colo` itself could not start the command.
const MIN_MEMORY_MIB: u64 = 16;

#[derive(clap::Args)]
pub(super) struct Options {
    /// From 1 (yields first) to 5 [default: 3]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub level: Option<Level>,

    /// What to call the job [default: its program]
    #[arg(long, value_parser = name)]
    name: Option<String>,

    /// Run it as this user, with a clean environment; for root
    #[arg(long, value_parser = user)]
    user: Option<User>,

    /// The most that it may use, such as 2Gi; it starts once that much can be lent
    #[arg(long, value_name = "SIZE", value_parser = mebibytes)]
    memory: Option<u64>,

    /// The most CPUs that it may use, such as 0.5
    #[arg(long, value_name = "N", value_parser = millicores, allow_negative_numbers = true)]
    cpus: Option<u64>,

    /// When it may be killed; never is for root [default: memory]
    #[arg(long, value_name = "memory|always|never")]
    evict: Option<Evict>,

    /// Leave it to systemd, and print its id; `colo logs` has its output
    #[arg(long)]
    detach: bool,

    /// Run it again if it fails or is evicted, this many times at most
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(..=i64::from(MAX_RETRIES)))]
    retry: Option<u32>,

    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

fn name(text: &str) -> Result<String, String> {
    let is_valid = as_name(text) == text
        && !text.contains(':')
        && text.starts_with(|c: char| c.is_ascii_alphabetic());
    is_valid.then(|| text.into()).ok_or(format!("begin with a letter, and use up to {MAX_PROGRAM} letters, digits, dots, dashes and underscores"))
}

fn user(text: &str) -> Result<User, &'static str> {
    let by_number = || User::from_uid(text.parse::<u32>().ok()?.into()).ok()?;
    User::from_name(text)
        .ok()
        .flatten()
        .or_else(by_number)
        .ok_or("there is no such user; see /etc/passwd")
}

fn mebibytes(text: &str) -> Result<u64, String> {
    let mib = text.parse::<Bytes>().map_err(|error| error.to_string())?.get().div_ceil(1 << 20);
    (mib >= MIN_MEMORY_MIB).then_some(mib).ok_or(format!("give at least {MIN_MEMORY_MIB}Mi"))
}

fn millicores(text: &str) -> Result<u64, &'static str> {
    let quota = text.trim().parse::<f64>().map(|cpus| whole((cpus * 1e3).round()));
    quota
        .ok()
        .filter(|quota| MILLICORES.contains(quota))
        .ok_or("give a number from 0.01 to 8192, such as 0.5 or 4")
}

/// Without a terminal it says nothing, since cron would mail it.
fn remark(text: &str) {
    if io::stderr().is_terminal() {
        output::tell(text);
    }
}

pub(super) fn run(socket: &Path, options: Options, output: Output) -> Result<(), Failure> {
    let Options { level, name, mut user, memory, cpus, evict, detach, retry, command } = options;
    let uid = unistd::geteuid();
    user.take_if(|user| user.uid == uid);
    if !uid.is_root() {
        permission::check_users_evict(evict).map_err(Failure::failed)?;
        if user.is_some() {
            return Err(Failure::failed("only root may run a job as another user: use sudo"));
        }
    }
    let retries = retry.unwrap_or(0);
    let flags = [("--detach", detach), ("--retry", retries > 0), ("--user", user.is_some())];
    if let Some((flag, _)) =
        flags.into_iter().find(|(_, is_given)| *is_given && !systemd::is_booted())
    {
        let fix = "leave it out, and use nohup, a loop or runuser";
        return Err(Failure::failed(format!(
            "{flag} needs systemd, which this machine does not run: {fix}"
        )));
    }
    let program = name.or_else(|| Some(program_of(&command)));
    let request =
        Run { level, program, evict, memory_mib: memory, millicores: cpus, ..Run::default() };
    let task = Task::open(process::id().cast_signed())?;
    if detach || retries > 0 {
        let service =
            service::Request { run: request, command, user, retries, is_detached: detach };
        return service::run(socket, service, &task, output);
    }

    let summary = summary::Printer::fork(socket, &task);
    let cgroup = match ask_until_started(socket, &Request::Run(request.clone().into()), remark)? {
        Some(cgroup) => cgroup,
        None => Some(start_without_agent(&request, &task)?),
    };
    summary.zip(cgroup).into_iter().for_each(|(printer, cgroup)| printer.watch(&cgroup));
    let mut command = to_command(&command)?;
    if let Some(user) = user {
        become_user(&user).with_context(|| format!("cannot become {}", user.name))?;
        command.env_clear().envs(environment_of(&user));
    }
    Err(exec(command))
}

/// `None` if no agent runs. Otherwise the job's cgroup, if it has made one.
fn ask_until_started(
    socket: &Path,
    request: &Request,
    say: fn(&str),
) -> Result<Option<Option<String>>, Failure> {
    let mut told_to_wait = None::<Instant>;
    loop {
        match client::call(socket, request) {
            Ok(Response::Started { cgroup, notes }) => {
                notes.iter().for_each(|note| remark(&format!("note: {note}")));
                return Ok(Some(cgroup));
            }
            Ok(Response::Waiting { reason }) => {
                if told_to_wait.replace(Instant::now()).is_none() {
                    say(&format!("waiting for room: {reason}"));
                }
            }
            Ok(Response::Invalid { message }) => return Err(Failure::invalid(message)),
            _ if told_to_wait.is_some_and(|at| at.elapsed() < AGENT_TIMEOUT) => {}
            Err(error) if error.is::<NoAgent>() => return Ok(None),
            other => return Err(super::refusal(other?)),
        }
        thread::sleep(POLL);
    }
}

fn start_without_agent(request: &Run, task: &Task) -> anyhow::Result<String> {
    let uid = unistd::geteuid();
    let job = request.job(
        if uid.is_root() { Place::BatchSlice } else { Place::UserManager(uid.as_raw()) },
        task,
    );
    let launch = Launch {
        hierarchies: &Hierarchies::find()?,
        job: &job,
        millicores: request.millicores,
        task,
    };
    launch.start_without_agent()?;
    remark(
        "note: no agent is running, so services are not protected from this job until one starts",
    );
    Ok(job.path())
}

fn become_user(user: &User) -> anyhow::Result<()> {
    unistd::initgroups(&CString::new(user.name.as_str())?, user.gid)?;
    unistd::setgid(user.gid)?;
    Ok(unistd::setuid(user.uid)?)
}

/// Root's own may hold secrets, and paths that the user cannot read.
fn environment_of(user: &User) -> Vec<(OsString, OsString)> {
    let is_harmless =
        |name: &str| ["PATH", "TERM", "LANG", "TZ"].contains(&name) || name.starts_with("LC_");
    let kept = env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_harmless));
    let own = [
        ("HOME", user.dir.as_os_str()),
        ("SHELL", user.shell.as_os_str()),
        ("USER", user.name.as_ref()),
        ("LOGNAME", user.name.as_ref()),
    ];
    kept.chain(own.map(|(name, value)| (name.into(), value.into()))).collect()
}

fn to_command(words: &[OsString]) -> Result<process::Command, Failure> {
    let (program, arguments) =
        words.split_first().ok_or_else(|| Failure::invalid("name a command to run"))?;
    let mut command = process::Command::new(program);
    command.args(arguments);
    Ok(command)
}

/// Returns only if that fails.
pub(super) fn exec(mut command: process::Command) -> Failure {
    let error = command.exec();
    let (code, fix) = match error.kind() {
        ErrorKind::NotFound => (127, "check its name and PATH"),
        _ => (126, "check that it is an executable program"),
    };
    Failure {
        code,
        message: format!("cannot run {}: {error}; {fix}", command.get_program().display()),
    }
}

#[test]
fn a_flags_value_is_in_range_or_refused() {
    assert_eq!(["0.5", "4", "0.01"].map(millicores), [500, 4000, 10].map(Ok));
    assert!(["0", "-1", "nan", "inf", "1e9", "two"].iter().all(|text| millicores(text).is_err()));
    assert_eq!([mebibytes("2Gi"), mebibytes("100MB")], [Ok(2048), Ok(96)]);
    assert!(["", "7", "a b", "cron:0:x", &"a".repeat(65)].iter().all(|text| name(text).is_err()));
}
