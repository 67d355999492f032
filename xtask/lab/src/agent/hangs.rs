//! An agent that is stopped, dead or crowded out must not keep batch held, or the operator out.

use std::{
    io::{BufRead, BufReader, Write},
    os::unix::net::UnixStream,
    path::Path,
    thread,
    time::Duration,
};

use anyhow::{Result, ensure};
use nix::{sys::signal::Signal, unistd::seteuid};

use super::{Host, feature, is_idle};
use crate::{
    fixture::{Actor, Agent, Cgroup, Machine, agent::SOCKET, children, colo, sh, wait_until},
    harness::NEWEST,
    memory::work::grow,
    test,
};

const OFF: &[u8] = b"{\"command\": \"off\"}\n";
const STATUS: &[u8] = b"{\"command\": \"status\"}\n";

/// An agent that holds a growing job under a cap.
fn capping(job: &Cgroup) -> Result<(Agent, Actor<Duration>)> {
    let config = format!("[memory]\nheadroom = '50%'\nevict_below = '1%'\n{}", job.batch_rule());
    let (agent, hungry) = (Agent::start(&config)?, Actor::spawn(grow, &(800, 50), job)?);
    wait_until("it is capped", || is_capped(job))?;
    Ok((agent, hungry))
}

fn is_capped(job: &Cgroup) -> Result<bool> {
    Ok(job.read("memory.high")? != "max")
}

fn the_guard_lifts_a_stopped_agents_measures_and_an_abandoned_call_does_nothing() -> Result<()> {
    let job = Cgroup::new("job")?;
    let (agent, _hungry) = capping(&job)?;
    agent.signal(Signal::SIGSTOP)?;
    thread::sleep(Duration::from_secs(2));
    let was_capped = is_capped(&job)?;
    UnixStream::connect(SOCKET)?.write_all(OFF)?;
    let lifted = wait_until("the guard lifts the cap", || Ok(!is_capped(&job)?));
    agent.signal(Signal::SIGCONT)?;
    lifted?;
    ensure!(was_capped, "the cap went before the deadline");
    thread::sleep(Duration::from_secs(1));
    ensure!(is_idle(&job), "a call took effect after its caller had gone");

    // The control: the same call, from a caller that waits.
    let mut caller = UnixStream::connect(SOCKET)?;
    caller.write_all(OFF)?;
    // `memory.high` goes with the controller, if the agent enabled that.
    wait_until("it is off", || Ok(!is_idle(&job) && !is_capped(&job).unwrap_or(false)))
}
test!(
    the_guard_lifts_a_stopped_agents_measures_and_an_abandoned_call_does_nothing,
    virtual_clock(),
    kernels(NEWEST)
);

fn nothing_is_forgotten_while_the_agent_is_out_of_descriptors() -> Result<()> {
    let job = Cgroup::with_weight("job", 250)?;
    let before = Machine::snapshot()?;
    let (agent, hungry) = capping(&job)?;
    let limit = |soft: u32| sh(format!("prlimit --pid {} --nofile={soft}:", agent.pid()));
    limit(3)?;
    thread::sleep(Duration::from_secs(7));
    limit(1024)?;
    agent.stop()?;
    drop(hungry);
    before.assert_unchanged()
}
test!(nothing_is_forgotten_while_the_agent_is_out_of_descriptors, virtual_clock(), kernels(NEWEST));

fn idle_clients_neither_use_up_descriptors_nor_keep_root_out() -> Result<()> {
    let agent = Agent::start("")?;
    sh(format!("prlimit --pid {} --nofile=4096", std::process::id()))?;
    let _idle = (0..1100).map(|_| UnixStream::connect(SOCKET)).collect::<Result<Vec<_>, _>>()?;
    agent.cli("off")?;
    let open = children(Path::new(&format!("/proc/{}/fd", agent.pid())))?.len();
    ensure!(open < 300, "the agent has {open} descriptors");
    Ok(())
}
test!(idle_clients_neither_use_up_descriptors_nor_keep_root_out, virtual_clock(), kernels(NEWEST));

fn one_user_keeps_no_other_out_and_all_users_do_not_keep_root_out() -> Result<()> {
    let _agent = Agent::start("")?;
    let connect = |uid: u32| {
        seteuid(uid.into())?;
        let stream = UnixStream::connect(SOCKET);
        seteuid(0.into())?;
        anyhow::Ok(stream?)
    };
    let crowd = |uid| (0..20).map(|_| connect(uid)).collect::<Result<Vec<_>>>();
    let is_refused = |uid| {
        let (mut stream, mut answer) = (connect(uid)?, String::new());
        // A caller that is refused may find the socket closed already.
        let _ = stream.write_all(STATUS);
        BufReader::new(stream).read_line(&mut answer)?;
        let is_busy = answer.trim() == "\"busy\"";
        ensure!(is_busy || answer.contains("features"), "{answer}");
        Ok(is_busy)
    };
    let _first = crowd(1001)?;
    ensure!(is_refused(1001)?, "one user has more than 8 calls");
    ensure!(!is_refused(1002)?, "one user keeps another out");
    let _others = (crowd(1002)?, crowd(1003)?);
    ensure!(is_refused(1004)?, "users have more than 16 calls in all");
    ensure!(!is_refused(0)?, "users keep root out");
    Ok(())
}
test!(
    one_user_keeps_no_other_out_and_all_users_do_not_keep_root_out,
    virtual_clock(),
    kernels(NEWEST)
);

fn off_works_with_no_agent_and_holds_for_the_next() -> Result<()> {
    let host = Host::new()?;
    let before = Machine::snapshot()?;
    host.enforce()?.kill()?;
    colo("off")?.exits(0, &["no agent is running"])?;
    before.assert_unchanged()?;
    let agent = Agent::start(&host.config())?;
    ensure!(feature(&agent, "cpu")?["state"] == "off");
    before.assert_unchanged()
}
test!(off_works_with_no_agent_and_holds_for_the_next, kernels(NEWEST));
