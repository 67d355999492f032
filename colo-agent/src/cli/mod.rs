//! `colo`: turns a command line into a request, and the answer into text or JSON.

mod args;
mod delays;
mod disk_model;
mod events;
mod explain;
mod files;
#[cfg(test)]
mod fuzz;
mod latencies;
mod manual;
mod net;
mod off;
mod output;
mod page;
mod profile;
mod replay;
mod settings;
mod top;
mod verify;
mod views;
mod when;

use std::{
    ffi::OsString,
    io::ErrorKind,
    os::unix::process::CommandExt,
    path::Path,
    process::{self, ExitCode},
};

use args::{Args, ClassCommand, Command, IoCommand, NetCommand};
use clap::Parser;
use colo_common::units::{Class, Level};
use colo_core::{
    config::Limits,
    model::{State, overrides::Caps},
};
use output::Output;

use crate::{
    api::{
        client,
        protocol::{Request, Response},
    },
    config_file,
};

pub fn main() -> ExitCode {
    match execute(Args::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            output::tell(&failure.message);
            ExitCode::from(failure.code)
        }
    }
}

struct Failure {
    code: u8,
    message: String,
}

impl Failure {
    fn failed(message: impl ToString) -> Self {
        Self { code: 1, message: message.to_string() }
    }

    fn invalid(message: impl ToString) -> Self {
        Self { code: 2, message: message.to_string() }
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self::failed(format!("{error:#}"))
    }
}

fn execute(args: Args) -> Result<(), Failure> {
    let output = Output { json: args.json };
    let request = match args.command {
        Command::Doctor => return doctor(output),
        Command::Check { file } => return check(&file, output),
        Command::Events(filter) => {
            return events::show((&args.socket, &args.state_dir), &filter, output);
        }
        Command::Explain(options) => {
            return explain::run((&args.socket, &args.state_dir), options, output);
        }
        Command::Verify(options) => return verify::run(&args.socket, options, output),
        Command::Top => return top::run(&args.socket, &args.state_dir, output),
        Command::Replay(options) => return replay::run(&options, output),
        Command::Restore { transient } => return restore(&args.state_dir, transient, output),
        Command::Run { level, command } => return run(&args.socket, level, &command),
        Command::Profile { application } => return profile(&args.socket, application, output),
        Command::Completions { shell } => return manual::completions(shell),
        Command::Manual { dir } => return manual::write_pages(&dir),
        Command::Status => Request::Status,
        Command::Off { feature, evict_batch } => {
            return off::run((&args.socket, &args.state_dir), feature, evict_batch, output);
        }
        Command::On { feature } => Request::On { feature },
        Command::Reload => Request::Reload,
        Command::Class(command) => class_request(command)?,
        Command::Io(IoCommand::Measure { dir, write }) => {
            return disk_model::run(&args.socket, &dir, write, output);
        }
        Command::Io(IoCommand::Reset) => Request::IoReset,
        Command::Net(command) => net_request(command)?,
    };
    present(client::call(&args.socket, &request)?, output)
}

fn class_request(command: ClassCommand) -> Result<Request, Failure> {
    match command {
        ClassCommand::Set { class: Class::Online, level: Some(_), .. } => {
            Err(Failure::invalid("only batch has levels; leave out --level"))
        }
        ClassCommand::Set { cgroup, class, level } => {
            Ok(Request::ClassSet { cgroup, class, level })
        }
        ClassCommand::Reset { cgroup } => Ok(Request::ClassReset { cgroup }),
    }
}

fn net_request(command: NetCommand) -> Result<Request, Failure> {
    Ok(match command {
        NetCommand::Show => Request::NetShow,
        NetCommand::Set { interface, capacity, batch_min, batch_max } => {
            let limits = Limits { capacity, batch_min, batch_max };
            limits.validate().map_err(Failure::invalid)?;
            Request::NetSet { interface, limits }
        }
        NetCommand::Limit { workload, egress, ingress } => {
            Request::NetLimit { workload, caps: Caps { egress, ingress } }
        }
        NetCommand::Reset { workload: Some(workload), .. } => Request::NetLimitReset { workload },
        NetCommand::Reset { interface, workload: None } => Request::NetReset { interface },
    })
}

fn present(response: Response, output: Output) -> Result<(), Failure> {
    match response {
        Response::Status(status) => output.report(&status, views::status),
        Response::Net(report) => output.report(&report, net::view),
        Response::Profiles(report) => output.report(&*report, profile::all),
        Response::Done { notes } => output.done(&notes),
        other => Err(refusal(other)),
    }
}

/// For any answer but the one that was expected.
fn refusal(response: Response) -> Failure {
    match response {
        Response::Invalid { message } => Failure::invalid(message),
        Response::Failed { message } => Failure::failed(message),
        _ => Failure::failed("the agent answered another request"),
    }
}

fn profile(socket: &Path, application: Option<String>, output: Output) -> Result<(), Failure> {
    let is_of_one = application.is_some();
    match client::call(socket, &Request::Profile { application })? {
        Response::Profiles(report) if is_of_one => output.report(&*report, profile::one),
        other => present(other, output),
    }
}

fn doctor(output: Output) -> Result<(), Failure> {
    let diagnosis = crate::doctor::examine();
    output.report(&diagnosis, views::diagnosis)?;
    if diagnosis.checks.iter().all(|check| check.health.state == State::Unsupported) {
        return Err(Failure::failed("nothing is supported here; apply the fixes listed"));
    }
    Ok(())
}

fn check(file: &Path, output: Output) -> Result<(), Failure> {
    let config = settings::with_defaults(config_file::load(file, None).map_err(Failure::invalid)?);
    output.report(&config, |config| settings::view(file, config))
}

fn restore(state_dir: &Path, transient: bool, output: Output) -> Result<(), Failure> {
    let restored = crate::actuator::restore(state_dir, transient)?;
    output.report(&restored, views::restored)?;
    if !restored.problems.is_empty() {
        return Err(Failure::failed("not everything was restored; see the problems listed"));
    }
    Ok(())
}

/// Becomes the command once this process is batch. Returns only if either step fails.
fn run(socket: &Path, level: Level, command: &[OsString]) -> Result<(), Failure> {
    let (program, arguments) =
        command.split_first().ok_or_else(|| Failure::invalid("name a command to run"))?;
    let request = Request::Run { level, program: Some(crate::discovery::program_of(command)) };
    // Standard output belongs to the command, with or without --json.
    present(client::call(socket, &request)?, Output { json: false })?;

    let error = process::Command::new(program).args(arguments).exec();
    let (code, fix) = match error.kind() {
        ErrorKind::NotFound => (127, "check its name and PATH"),
        _ => (126, "check that it is an executable program"),
    };
    Err(Failure { code, message: format!("cannot run {}: {error}; {fix}", program.display()) })
}

#[cfg(test)]
mod tests;
