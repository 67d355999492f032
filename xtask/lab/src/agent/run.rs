//! `colo run` makes a command batch, and is otherwise invisible to it.

use std::{os::unix::process::ExitStatusExt, path::Path, process::Command};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;

use super::{Host, NETWORK, has_fq, start_job};
use crate::{
    fixture::{Agent, Cgroup, Machine, Output, Process, colo, sh, wait_until},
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

fn without_an_agent_the_command_runs_and_the_next_agent_adopts_it() -> Result<()> {
    let host = Host::new()?;
    let mut job = Process::spawn(Command::new("colo").args(["run", "--", "sleep", "900"]))?;
    wait_until("it is a job", || Ok(Cgroup::of_process(job.pid()).is_ok()))?;
    let cgroup = Cgroup::of_process(job.pid())?;
    for flag in ["--detach", "--retry 1", "--user nobody"] {
        colo(&format!("run {flag} -- touch /tmp/ran"))?.exits(1, &["needs systemd"])?;
    }
    ensure!(!Path::new("/tmp/ran").exists(), "a refused command ran");
    let agent = Agent::start(NETWORK)?;
    host.assert_yields(&cgroup)?;
    let limits = "cd /sys/fs/cgroup/$(cut -d/ -f2- /proc/self/cgroup); cat memory.max cpu.max";
    let limits = sh(format!("colo run --memory 64Mi --cpus 0.5 -- sh -c '{limits}'"))?;
    ensure!(limits == "67108864\n50000 100000\n", "{limits}");

    agent.cli(&format!("stop {}", job.pid()))?;
    ensure!(job.exit_status()?.signal() == Some(libc::SIGTERM));
    wait_until("the agent removes the empty cgroup", || Ok(!cgroup.path().exists()))
}
test!(without_an_agent_the_command_runs_and_the_next_agent_adopts_it, kernels(NEWEST));
