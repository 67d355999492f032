//! Open-loop clients: a request's latency counts from when it was due, whenever it was sent.
//!
//! It ends at the kernel's stamp on the answer's last packet. So the clients wake only to send.

use std::{
    collections::VecDeque,
    io::{self, IoSliceMut, Read, Write},
    net::{SocketAddr, TcpStream},
    os::fd::{AsFd, AsRawFd},
    time::Duration,
};

use anyhow::{Result, ensure};
use fastrand::Rng;
use nix::{
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::{
        socket::{ControlMessageOwned, MsgFlags, recvmsg, setsockopt, sockopt},
        time::TimeSpec,
    },
};
use serde::{Deserialize, Serialize};

use super::{nginx, postgres, redis, run_remotely};
use crate::{
    cpu::work::poisson,
    fixture::actor,
    net::{Time, Window},
};

/// A request that fails, or takes longer, counts as taking this long.
const TIMEOUT: Duration = Duration::from_secs(1);
/// To Redis, and to nginx. A request waits if all are in use.
const CONNECTIONS: usize = 100;
/// Between one service's requests.
pub const MEAN_GAP: Duration = Duration::from_micros(1500);
/// While there is nothing to send, or nothing to send it on.
const COLLECT_EVERY: Duration = Duration::from_millis(1);

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Exchange {
    pub request: Vec<u8>,
    /// For HTTP, only the body.
    pub answer: Vec<u8>,
    pub is_http: bool,
}

impl Exchange {
    /// Sends the request, and waits for the right answer.
    pub(super) fn make(&self, stream: &mut (impl Read + Write), buffer: &mut [u8]) -> Result<()> {
        stream.write_all(&self.request)?;
        let mut length = 0;
        while self.judge(&buffer[..length]).is_none() {
            let read = stream.read(&mut buffer[length..])?;
            ensure!(read > 0, "the server hung up");
            length += read;
        }
        ensure!(self.judge(&buffer[..length]) == Some(true), "a wrong answer");
        Ok(())
    }

    /// Whether the answer is right. `None` while there is more to come.
    pub(super) fn judge(&self, received: &[u8]) -> Option<bool> {
        let body = if self.is_http { nginx::body(received)? } else { received };
        let is_ok = !self.is_http || received.starts_with(b"HTTP/1.1 200 ");
        let is_right = is_ok && self.answer.starts_with(body);
        (!is_right || body.len() == self.answer.len()).then_some(is_right)
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Plan {
    pub seed: u64,
    pub servers: [SocketAddr; 3],
    /// What nginx may be asked for.
    pub files: Vec<Exchange>,
    pub whole: Window,
    pub counted: Window,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Served {
    /// In the order in which the requests were due.
    pub latencies_ns: Vec<u32>,
    /// Wrong answers, broken connections and timeouts.
    pub failed: usize,
}

struct Request {
    due: Time,
    exchange: Exchange,
    took: Option<Duration>,
}

struct Connection {
    stream: TcpStream,
    request: usize,
    received: Vec<u8>,
}

impl Connection {
    /// Returns when the last of what it read arrived, or `None` if the connection is broken.
    fn read(&mut self, buffer: &mut [u8]) -> Option<Time> {
        let (mut parts, mut control) = ([IoSliceMut::new(buffer)], nix::cmsg_space!(TimeSpec));
        let socket = self.stream.as_raw_fd();
        let message =
            recvmsg::<()>(socket, &mut parts, Some(&mut control), MsgFlags::empty()).ok()?;
        let (length, stamp) = (message.bytes, message.cmsgs().ok()?.next()?);
        let ControlMessageOwned::ScmTimestampns(arrived) = stamp else { return None };
        self.received.extend_from_slice(&buffer[..length]);
        Some(Duration::from(arrived).into())
    }
}

/// One service's client.
struct Client {
    requests: Vec<Request>,
    sent: usize,
    /// The last to be used is the next, as in most pools.
    idle: Vec<Connection>,
    busy: VecDeque<Connection>,
}

impl Client {
    fn new(
        streams: Vec<TcpStream>,
        window: Window,
        arrivals: impl Iterator<Item = Duration>,
        mut choose: impl FnMut() -> Exchange,
    ) -> Result<Self> {
        let dues = arrivals.map(|at| window.start + at).take_while(|&due| due < window.end);
        let connect = |stream: TcpStream| {
            stream.set_nodelay(true)?;
            setsockopt(&stream, sockopt::ReceiveTimestampns, &true)?;
            Ok(Connection { stream, request: 0, received: Vec::new() })
        };
        Ok(Self {
            requests: dues.map(|due| Request { due, exchange: choose(), took: None }).collect(),
            sent: 0,
            idle: streams.into_iter().map(connect).collect::<Result<_>>()?,
            busy: VecDeque::new(),
        })
    }

    /// When it next has something to send, and a connection to send it on.
    fn next_due(&self) -> Option<Time> {
        self.requests.get(self.sent).filter(|_| !self.idle.is_empty()).map(|request| request.due)
    }

    fn send(&mut self, now: Time) {
        while self.next_due().is_some_and(|due| due <= now)
            && let Some(mut connection) = self.idle.pop()
        {
            connection.request = self.sent;
            connection.received.clear();
            if connection.stream.write_all(&self.requests[self.sent].exchange.request).is_ok() {
                self.busy.push_back(connection);
            }
            self.sent += 1;
        }
    }

    /// A connection that fails is not used again.
    fn collect(&mut self, buffer: &mut [u8]) -> Result<()> {
        let mut polled: Vec<_> =
            self.busy.iter().map(|it| PollFd::new(it.stream.as_fd(), PollFlags::POLLIN)).collect();
        if polled.is_empty() || poll(&mut polled, PollTimeout::ZERO)? == 0 {
            return Ok(());
        }
        let readable: Vec<_> = polled.iter().map(|fd| fd.any().unwrap_or(true)).collect();
        for is_readable in readable {
            let Some(mut connection) = self.busy.pop_front() else { break };
            if !is_readable {
                self.busy.push_back(connection);
                continue;
            }
            let Some(arrived) = connection.read(buffer) else { continue };
            let request = &mut self.requests[connection.request];
            match request.exchange.judge(&connection.received) {
                None => self.busy.push_back(connection),
                Some(true) => {
                    ensure!(arrived > request.due, "an answer is stamped before its request");
                    request.took = Some(arrived - request.due);
                    self.idle.push(connection);
                }
                Some(false) => {}
            }
        }
        Ok(())
    }

    fn served(self, counted: Window) -> Served {
        let mut served = Served::default();
        for request in self.requests.iter().filter(|request| counted.contains(request.due)) {
            let took = request.took.unwrap_or(TIMEOUT).min(TIMEOUT);
            served.failed += usize::from(took == TIMEOUT);
            served.latencies_ns.push(took.as_nanos().try_into().unwrap_or(u32::MAX));
        }
        served
    }
}

pub(super) fn run(Plan { seed, servers, files, whole, counted }: Plan) -> Result<[Served; 3]> {
    let mut random = Rng::with_seed(seed);
    let [of_redis, of_nginx, of_postgres] = [(); 3].map(|()| poisson(random.u64(..), MEAN_GAP));
    let connect = |server: usize, count| {
        (0..count).map(|_| TcpStream::connect(servers[server])).collect::<io::Result<Vec<_>>>()
    };
    let mut sessions = connect(2, postgres::CONNECTIONS)?;
    sessions.iter_mut().try_for_each(postgres::log_in)?;
    let mut clients = [
        Client::new(connect(0, CONNECTIONS)?, whole, of_redis, || redis::exchange(&mut random))?,
        Client::new(connect(1, CONNECTIONS)?, whole, of_nginx, || {
            nginx::choose(&files, &mut random)
        })?,
        Client::new(sessions, whole, of_postgres, || postgres::exchange(&mut random))?,
    ];
    run_remotely()?;
    actor::ready();
    drive(&mut clients, whole.end + TIMEOUT)?;
    Ok(clients.map(|client| client.served(counted)))
}
crate::role!(run);

fn drive(clients: &mut [Client], deadline: Time) -> Result<()> {
    let mut buffer = vec![0; 64 << 10];
    while Time::now() < deadline {
        let next = clients.iter().filter_map(Client::next_due).min();
        if next.is_none() && clients.iter().all(|client| client.busy.is_empty()) {
            break;
        }
        next.unwrap_or_else(|| Time::now() + COLLECT_EVERY).wait();
        for client in &mut *clients {
            client.collect(&mut buffer)?;
            client.send(Time::now());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_is_right_only_when_it_is_whole_and_exact() {
        let page = Exchange { request: Vec::new(), answer: "page".into(), is_http: true };
        let judge =
            |status: &str, rest: &str| page.judge(format!("HTTP/1.1 {status}{rest}").as_ref());
        assert_eq!(judge("200 OK", "\r\n"), None);
        assert_eq!(judge("200 OK", "\r\n\r\npag"), None);
        assert_eq!(judge("200 OK", "\r\n\r\npage"), Some(true));
        assert_eq!(judge("200 OK", "\r\n\r\npages"), Some(false));
        assert_eq!(judge("200 OK", "\r\n\r\npi"), Some(false));
        assert_eq!(judge("404 Not Found", "\r\n\r\npage"), Some(false));
    }

    #[test]
    fn a_request_without_a_timely_answer_counts_as_slow() {
        let (due, exchange) = (Time::now(), redis::exchange(&mut Rng::with_seed(1)));
        let requests = [Some(TIMEOUT / 4), Some(TIMEOUT * 2), None].map(|took| Request {
            due,
            exchange: exchange.clone(),
            took,
        });
        let client =
            Client { requests: requests.into(), sent: 3, idle: Vec::new(), busy: VecDeque::new() };
        let served = client.served(due.lasting(TIMEOUT));
        assert_eq!(served.latencies_ns, [250_000_000, 1_000_000_000, 1_000_000_000]);
        assert_eq!(served.failed, 2);
    }
}
