//! `colo run` makes a command batch, and is otherwise invisible to it.

use std::{os::unix::process::ExitStatusExt, path::Path, process::Command};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;

use super::{Host, NETWORK, has_fq, start_job};
use crate::{
    fixture::{Agent, Machine, Output, colo, sh, wait_until},
    harness::NEWEST,
    test,
};

fn the_command_is_batch_and_gets_its_signals() -> Result<()> {
    let host = Host::new()?;
    let _agent = Agent::start(NETWORK)?;
    let (mut job, cgroup) = start_job(1)?;
    ensure!(has_fq()?, "the uplink is not paced");
    host.assert_yields(&cgroup)?;

    job.signal(Signal::SIGTERM)?;
    ensure!(job.exit_status()?.signal() == Some(libc::SIGTERM));
    wait_until("the agent removes the empty cgroup", || Ok(!cgroup.path().exists()))
}
test!(the_command_is_batch_and_gets_its_signals, long_on_oldest());

fn input_output_arguments_and_the_exit_code_pass_through() -> Result<()> {
    let _host = Host::new()?;
    let before = Machine::snapshot()?;
    let agent = Agent::start(NETWORK)?;

    ensure!(sh("echo 'a b' | colo run -- tr ' ' '$'")? == "a$b\n");
    let script = ["run", "--", "sh", "-c", "echo complaint >&2; exit 42"];
    Output::of(Command::new("colo").args(script))?.exits(42, &["complaint"])?;
    colo("run -- no-such-program")?.exits(127, &["no-such-program"])?;

    // Rust ignores SIGPIPE, and an ignored signal would outlive the exec.
    let ignored = "grep SigIgn /proc/self/status";
    ensure!(sh(format!("colo run -- {ignored}"))? == sh(ignored)?);

    agent.stop()?;
    before.assert_unchanged()
}
test!(input_output_arguments_and_the_exit_code_pass_through, kernels(NEWEST));

fn without_an_agent_the_command_does_not_run() -> Result<()> {
    colo("run -- touch /tmp/ran")?.exits(1, &["agent"])?;
    ensure!(!Path::new("/tmp/ran").exists(), "the command ran, as online work");
    Ok(())
}
test!(without_an_agent_the_command_does_not_run, kernels(NEWEST));
