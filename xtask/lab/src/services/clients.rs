//! Open-loop clients: a request's latency counts from when it was due, whenever it was sent.

use std::{
    collections::VecDeque,
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    os::fd::AsFd,
    time::Duration,
};

use anyhow::Result;
use fastrand::Rng;
use nix::poll::{PollFd, PollFlags, ppoll};
use serde::{Deserialize, Serialize};

use super::{nginx, redis, run_first};
use crate::{
    cpu::work::poisson,
    fixture::actor,
    net::{Time, Window},
};

/// A request that fails, or takes longer, counts as taking this long.
const TIMEOUT: Duration = Duration::from_secs(1);
/// To each service. A request waits if all are in use.
const CONNECTIONS: usize = 100;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Exchange {
    pub request: Vec<u8>,
    /// For HTTP, only the body.
    pub answer: Vec<u8>,
    pub is_http: bool,
}

impl Exchange {
    /// Whether the answer is right. `None` while there is more to come.
    fn judge(&self, received: &[u8]) -> Option<bool> {
        let body = if self.is_http { nginx::body(received)? } else { received };
        let is_ok = !self.is_http || received.starts_with(b"HTTP/1.1 200 ");
        let is_right = is_ok && self.answer.starts_with(body);
        (!is_right || body.len() == self.answer.len()).then_some(is_right)
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Plan {
    pub seed: u64,
    pub servers: [SocketAddr; 2],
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
        server: SocketAddr,
        window: Window,
        arrivals: impl Iterator<Item = Duration>,
        mut choose: impl FnMut() -> Exchange,
    ) -> Result<Self> {
        let dues = arrivals.map(|at| window.start + at).take_while(|&due| due < window.end);
        let connect = |_| {
            let stream = TcpStream::connect(server)?;
            stream.set_nodelay(true)?;
            Ok(Connection { stream, request: 0, received: Vec::new() })
        };
        Ok(Self {
            requests: dues.map(|due| Request { due, exchange: choose(), took: None }).collect(),
            sent: 0,
            idle: (0..CONNECTIONS).map(connect).collect::<Result<_>>()?,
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

    /// Takes a flag from `readable` for each busy connection. One that fails is not used again.
    fn receive(&mut self, readable: &mut impl Iterator<Item = bool>, now: Time, buffer: &mut [u8]) {
        for is_readable in readable.take(self.busy.len()) {
            let Some(mut connection) = self.busy.pop_front() else { return };
            if !is_readable {
                self.busy.push_back(connection);
                continue;
            }
            let Ok(length @ 1..) = connection.stream.read(buffer) else { continue };
            connection.received.extend_from_slice(&buffer[..length]);
            let request = &mut self.requests[connection.request];
            match request.exchange.judge(&connection.received) {
                None => self.busy.push_back(connection),
                Some(true) => {
                    request.took = Some(now - request.due);
                    self.idle.push(connection);
                }
                Some(false) => {}
            }
        }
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

pub(super) fn run(Plan { seed, servers, files, whole, counted }: Plan) -> Result<[Served; 2]> {
    let mut random = Rng::with_seed(seed);
    let arrivals = [redis::MEAN_GAP, nginx::MEAN_GAP].map(|gap| poisson(random.u64(..), gap));
    let [of_redis, of_nginx] = arrivals;
    let mut clients = [
        Client::new(servers[0], whole, of_redis, || redis::exchange(&mut random))?,
        Client::new(servers[1], whole, of_nginx, || files[random.usize(..files.len())].clone())?,
    ];
    run_first()?;
    actor::ready();
    drive(&mut clients, whole.end + TIMEOUT)?;
    Ok(clients.map(|client| client.served(counted)))
}
crate::role!(run);

fn drive(clients: &mut [Client], deadline: Time) -> Result<()> {
    let mut buffer = vec![0; 64 << 10];
    loop {
        let next = clients.iter().filter_map(Client::next_due).min();
        let busy = clients.iter().flat_map(|client| &client.busy);
        let mut polled: Vec<_> =
            busy.map(|it| PollFd::new(it.stream.as_fd(), PollFlags::POLLIN)).collect();
        let now = Time::now();
        if now >= deadline || next.is_none() && polled.is_empty() {
            return Ok(());
        }
        ppoll(&mut polled, Some((next.unwrap_or(deadline) - now).into()), None)?;
        let readable: Vec<_> = polled.iter().map(|fd| fd.any().unwrap_or(true)).collect();
        let (mut readable, now) = (readable.into_iter(), Time::now());
        for client in &mut *clients {
            client.receive(&mut readable, now, &mut buffer);
            client.send(now);
        }
    }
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
