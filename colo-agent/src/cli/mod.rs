//! `colo`: turns a command line into a request, and the answer into text or JSON.

mod args;
mod delays;
mod disk_model;
mod events;
mod explain;
mod files;
#[cfg(test)]
mod fuzz;
mod jobs;
mod latencies;
mod manual;
mod net;
mod off;
mod output;
mod page;
mod profile;
mod replay;
mod run;
mod settings;
mod status;
mod suggest;
mod top;
mod verify;
mod views;
mod when;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use args::{Args, ClassCommand, Command, IoCommand, NetCommand};
use clap::Parser;
use colo_common::units::Class;
use colo_core::{
    config::{DEFAULT_PATH, Limits},
    model::{State, overrides::Caps},
};
use output::Output;

use crate::{
    api::{
        client,
        jobs::Run,
        protocol::{Request, Response},
    },
    config_file,
};

pub fn main() -> ExitCode {
    match execute(Args::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            if !failure.message.is_empty() {
                output::tell(&failure.message);
            }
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
        Command::Check { file } => return check(file, output),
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
        Command::Run(options) => return run::run(&args.socket, options, output),
        Command::StartJob => return run::start_job(),
        Command::Jobs => return jobs::list(&args.socket, output),
        Command::Wait { job } => return jobs::wait(&args.socket, &job, output),
        Command::Logs { job, follow } => return jobs::logs(&args.socket, &job, follow, output),
        Command::Stop { job } => return jobs::stop_named(&args.socket, &job, output),
        Command::Level { job, level } => return jobs::set_level(&args.socket, job, level, output),
        Command::Suggest(options) => return suggest::run(&args.socket, &options, output),
        Command::Profile { application } => return profile(&args.socket, application, output),
        Command::Completions { shell } => return manual::completions(shell),
        Command::Manual { dir } => return manual::write_pages(&dir),
        Command::Status { verbose } => {
            return match client::call(&args.socket, &Request::Status)? {
                Response::Status(report) => {
                    output.report(&report, |report| status::view(report, verbose))
                }
                other => Err(refusal(other)),
            };
        }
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
        ClassCommand::Set { class: Some(Class::Online), level: Some(_), .. } => {
            Err(Failure::invalid("only batch has levels; leave out --level"))
        }
        ClassCommand::Set { workload: Some(cgroup), class: Some(class), level, .. } => {
            Ok(Request::ClassSet { cgroup, class, level })
        }
        // With --pid, a lone word is the class.
        ClassCommand::Set { workload, pid, level, .. } => {
            match workload.map_or(Ok(Class::Batch), |word| word.parse()) {
                Ok(Class::Batch) => Ok(Request::Run(Run { pid, level, ..Run::default() }.into())),
                _ => Err(Failure::invalid(
                    "--pid only makes a process batch: write `colo class set --pid PID batch`",
                )),
            }
        }
        ClassCommand::Reset { workload } => Ok(Request::ClassReset { cgroup: workload }),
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
        Response::Net(report) => output.report(&report, net::view),
        Response::Profiles(report) => output.report(&*report, profile::all),
        Response::Done { notes } | Response::Started { notes, .. } => output.done(&notes),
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

fn check(file: Option<PathBuf>, output: Output) -> Result<(), Failure> {
    let config = file
        .as_ref()
        .map_or_else(|| config_file::load_default(None), |file| config_file::load(file, None));
    let config = settings::with_defaults(config.map_err(Failure::invalid)?);
    let file = file.unwrap_or(DEFAULT_PATH.into());
    let verdict = match (file.exists(), config_file::drop_ins(&file).map_or(0, |files| files.len()))
    {
        (true, 0) => format!("{} is valid.", file.display()),
        (true, _) => format!("{} is valid, and so is conf.d.", file.display()),
        (false, 0) => format!("There is no {}, so the defaults apply.", file.display()),
        (false, _) => format!("There is no {}, and conf.d is valid.", file.display()),
    };
    output.report(&config, |config| settings::view(&verdict, config))
}

fn restore(state_dir: &Path, transient: bool, output: Output) -> Result<(), Failure> {
    let restored = crate::actuator::restore(state_dir, transient)?;
    output.report(&restored, views::restored)?;
    if !restored.problems.is_empty() {
        return Err(Failure::failed("not everything was restored; see the problems listed"));
    }
    Ok(())
}

#[cfg(test)]
mod tests;
