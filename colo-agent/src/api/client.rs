//! The CLI's end of the control socket.

use std::{
    io::{BufRead, BufReader, ErrorKind, Read, Write},
    os::unix::net::UnixStream,
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail};

use super::protocol::{Request, Response};

const TIMEOUT: Duration = Duration::from_secs(30);
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_RESPONSE: u64 = 64 << 20;

#[derive(Debug, thiserror::Error)]
#[error("no agent is running at {0}: start colo-agent, or name its socket with --socket")]
pub(crate) struct NoAgent(String);

/// Sends one request and waits for its answer.
pub(crate) fn call(socket: &Path, request: &Request) -> Result<Response> {
    let deadline = Instant::now() + BUSY_TIMEOUT;
    loop {
        match call_once(socket, request)? {
            Response::Busy if Instant::now() < deadline => {
                thread::sleep(Duration::from_millis(fastrand::u64(50..300)))
            }
            Response::Busy => {
                bail!("too many calls from users other than root: try again in a moment")
            }
            response => return Ok(response),
        }
    }
}

fn call_once(socket: &Path, request: &Request) -> Result<Response> {
    let shown = socket.display();
    let mut stream = UnixStream::connect(socket).map_err(|error| match error.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => NoAgent(shown.to_string()).into(),
        ErrorKind::PermissionDenied => anyhow!("may not open {shown}: run this as root"),
        _ => anyhow!("cannot reach the agent at {shown}: {error}"),
    })?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    stream.set_write_timeout(Some(TIMEOUT))?;

    let mut line = serde_json::to_string(request)? + "\n";
    // The agent may refuse, and close, before reading: its answer says more than this error would.
    let sent = stream.write_all(line.as_bytes());
    line.clear();
    let received = BufReader::new(stream.take(MAX_RESPONSE)).read_line(&mut line);
    if line.is_empty() {
        let cause = received.err().or(sent.err());
        let cause = cause.map_or("it closed the connection".into(), |error| error.to_string());
        return Err(anyhow!("the agent at {shown} did not answer ({cause}): see its log"));
    }
    serde_json::from_str(&line)
        .context("cannot read the agent's answer: use the colo that came with the running agent")
}
