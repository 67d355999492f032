//! The two calls that Colo makes to a container runtime, in Docker's API, which Podman also serves.

use std::{
    collections::BTreeMap,
    io::{ErrorKind, Read, Write},
    os::{fd::AsRawFd, unix::net::UnixStream},
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use colo_core::config::Container;
use nix::sys::{
    signal::Signal,
    socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket},
};
use serde::Deserialize;
use serde_json::Value;

/// With `all`, since a container has its cgroup before it counts as running.
const LIST: &str = "/containers/json?all=1";
const MAX_BYTES: usize = 32 << 20;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Listed {
    id: String,
    names: Option<Vec<String>>,
    labels: Option<BTreeMap<String, String>>,
}

/// Every container by its id. `timeout` covers the whole exchange.
pub(super) fn list(path: &Path, timeout: Duration) -> Result<BTreeMap<String, Container>> {
    let listed: Vec<Listed> = serde_json::from_slice(&get(path, LIST, timeout)?)
        .context("its answer is no list of containers")?;
    let containers = listed.into_iter().map(|Listed { id, names, labels }| {
        // Each `--link` adds a name of the form /other/alias.
        let mut names = names.iter().flatten().map(|name| name.trim_start_matches('/'));
        let name = names.find(|name| !name.contains('/')).unwrap_or(&id).to_owned();
        (id, Container { name, labels: labels.unwrap_or_default() })
    });
    Ok(containers.collect())
}

/// `None` if the container names none.
pub(super) fn stop_signal(path: &Path, id: &str, timeout: Duration) -> Option<i32> {
    let answer = get(path, &format!("/containers/{id}/json"), timeout).ok()?;
    match &serde_json::from_slice::<Value>(&answer).ok()?["Config"]["StopSignal"] {
        Value::String(name) => signal_named(name),
        number => number.as_i64()?.try_into().ok(),
    }
    .filter(|number| (1..=64).contains(number))
}

fn signal_named(name: &str) -> Option<i32> {
    /// As runtimes count, whichever C library the agent has.
    const RTMIN: i32 = 34;
    let name = name.to_ascii_uppercase();
    let name = name.trim_start_matches("SIG");
    if let Some(offset) = name.strip_prefix("RTMIN") {
        return RTMIN.checked_add(if offset.is_empty() { 0 } else { offset.parse().ok()? });
    }
    name.parse().ok().or_else(|| Some(format!("SIG{name}").parse::<Signal>().ok()? as i32))
}

/// The body of the answer. HTTP/1.0 rules out chunks, and has the server close when it is done.
fn get(path: &Path, resource: &str, timeout: Duration) -> Result<Vec<u8>> {
    let request = format!("GET {resource} HTTP/1.0\r\nHost: localhost\r\n\r\n");
    let mut answer = exchange(path, &request, timeout)?;
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut response = httparse::Response::new(&mut headers);
    let Ok(httparse::Status::Complete(start)) = response.parse(&answer) else {
        bail!("its answer is not HTTP");
    };
    let code = response.code.unwrap_or_default();
    ensure!(code == 200, "it answers with HTTP status {code}");
    answer.drain(..start);
    Ok(answer)
}

fn exchange(path: &Path, request: &str, timeout: Duration) -> Result<Vec<u8>> {
    let deadline = Instant::now() + timeout;
    let unconnected = socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    let mut stream = UnixStream::from(unconnected);
    // The send timeout also bounds `connect`, which blocks while the listener's backlog is full.
    stream.set_write_timeout(Some(timeout))?;
    connect(stream.as_raw_fd(), &UnixAddr::new(path)?).map_err(std::io::Error::from)?;
    stream.write_all(request.as_bytes())?;

    let (mut answer, mut chunk) = (Vec::new(), [0; 16 << 10]);
    loop {
        let left = deadline.saturating_duration_since(Instant::now());
        ensure!(!left.is_zero(), "no answer within {timeout:?}");
        stream.set_read_timeout(Some(left))?;
        match stream.read(&mut chunk) {
            Ok(0) => return Ok(answer),
            Ok(length) => answer.extend_from_slice(&chunk[..length]),
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            Err(error) => return Err(error.into()),
        }
        ensure!(answer.len() <= MAX_BYTES, "its list is over the limit of 32 MiB");
    }
}

#[test]
fn a_signal_is_read_however_it_is_spelt() {
    let names = ["SIGQUIT", "int", "15", "SIGRTMIN+3", "RTMIN", "SIGNOTHING", ""];
    assert_eq!(
        names.map(signal_named),
        [Some(3), Some(2), Some(15), Some(37), Some(34), None, None]
    );
}
