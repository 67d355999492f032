//! The one call that Colo makes to a container runtime, in Docker's API, which Podman also serves.

use std::{
    collections::BTreeMap,
    io::{ErrorKind, Read, Write},
    os::{fd::AsRawFd, unix::net::UnixStream},
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket};
use serde::Deserialize;

use crate::config::Container;

/// With `all`, since a container has its cgroup before it counts as running. HTTP/1.0 rules out
/// chunks, and has the server close when it is done.
const REQUEST: &[u8] = b"GET /containers/json?all=1 HTTP/1.0\r\nHost: localhost\r\n\r\n";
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
    let answer = exchange(path, timeout)?;
    let mut headers = [httparse::EMPTY_HEADER; 64];
    let mut response = httparse::Response::new(&mut headers);
    let Ok(httparse::Status::Complete(start)) = response.parse(&answer) else {
        bail!("its answer is not HTTP");
    };
    let code = response.code.unwrap_or_default();
    ensure!(code == 200, "it answers with HTTP status {code}");
    let listed: Vec<Listed> =
        serde_json::from_slice(&answer[start..]).context("its answer is no list of containers")?;
    let containers = listed.into_iter().map(|Listed { id, names, labels }| {
        // Each `--link` adds a name of the form /other/alias.
        let mut names = names.iter().flatten().map(|name| name.trim_start_matches('/'));
        let name = names.find(|name| !name.contains('/')).unwrap_or(&id).to_owned();
        (id, Container { name, labels: labels.unwrap_or_default() })
    });
    Ok(containers.collect())
}

fn exchange(path: &Path, timeout: Duration) -> Result<Vec<u8>> {
    let deadline = Instant::now() + timeout;
    let unconnected = socket(AddressFamily::Unix, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    let mut stream = UnixStream::from(unconnected);
    // The send timeout also bounds `connect`, which blocks while the listener's backlog is full.
    stream.set_write_timeout(Some(timeout))?;
    connect(stream.as_raw_fd(), &UnixAddr::new(path)?).map_err(std::io::Error::from)?;
    stream.write_all(REQUEST)?;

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
