//! Colo's figures for a real service's latency, beside its client's own.
//!
//! The client takes its times from the kernel's stamps on its own packets, over loopback. That
//! leaves out its own waits for a CPU. The network's part is the time of a ping, stamped likewise.

use std::{
    io::{self, IoSliceMut, Read, Write},
    net::{SocketAddr, TcpStream},
    os::fd::AsRawFd,
    path::PathBuf,
    sync::Arc,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, ensure};
use fastrand::Rng;
use nix::sys::socket::{
    self, AddressFamily, ControlMessageOwned, MsgFlags, SockFlag, SockProtocol, SockType,
    SockaddrStorage, TimestampingFlag, recvmsg, setsockopt, sockopt,
};
use serde::{Deserialize, Serialize};
use tokio_rustls::rustls::{self, ClientConfig, ClientConnection, RootCertStore};

use super::{Layout, clients::Exchange, layout::Site, nginx, postgres, redis};
use crate::{
    fixture::{Undo, now},
    latency::{percentile, start_timing, status_of},
    net::{Network, Port},
};

pub const NAMES: [&str; 4] = ["Redis", "nginx", "nginx with TLS", "PostgreSQL"];
const LENGTH: Duration = Duration::from_secs(4);
/// The longest that a connection rests between requests.
const REST_MICROS: u64 = 10_000;

/// The requests, and the nanoseconds at p50 and p99.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Compared {
    pub client: [f64; 3],
    pub colo: [f64; 3],
    /// The nanoseconds of a ping, which are part of the client's.
    pub network: f64,
}

/// A connection, and when its last packets left and came.
struct Stamped {
    stream: TcpStream,
    sent: Duration,
    received: Duration,
}

impl Stamped {
    fn new(stream: TcpStream) -> Result<Self> {
        let flags = TimestampingFlag::SOF_TIMESTAMPING_TX_SOFTWARE
            | TimestampingFlag::SOF_TIMESTAMPING_RX_SOFTWARE
            | TimestampingFlag::SOF_TIMESTAMPING_SOFTWARE
            | TimestampingFlag::SOF_TIMESTAMPING_OPT_TSONLY;
        setsockopt(&stream, sockopt::Timestamping, &flags)?;
        Ok(Self { stream, sent: Duration::ZERO, received: Duration::ZERO })
    }

    fn round_trip(&self) -> Result<Duration> {
        ensure!(!self.sent.is_zero() && self.received > self.sent, "a packet has no stamp");
        Ok(self.received - self.sent)
    }

    fn receive(&self, buffer: &mut [u8], flags: MsgFlags) -> io::Result<(usize, Duration)> {
        let (mut parts, mut control) = ([IoSliceMut::new(buffer)], vec![0; 256]);
        let message =
            recvmsg::<()>(self.stream.as_raw_fd(), &mut parts, Some(&mut control), flags)?;
        let stamp = message.cmsgs()?.find_map(|part| match part {
            ControlMessageOwned::ScmTimestampsns(stamps) => Some(stamps.system.into()),
            _ => None,
        });
        Ok((message.bytes, stamp.unwrap_or_default()))
    }
}

impl Read for Stamped {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length;
        (length, self.received) = self.receive(buffer, MsgFlags::empty())?;
        Ok(length)
    }
}

impl Write for Stamped {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let length = self.stream.write(bytes)?;
        self.sent = Duration::ZERO;
        while let Ok((_, stamp)) = self.receive(&mut [], MsgFlags::MSG_ERRQUEUE) {
            self.sent = stamp;
        }
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Client {
    socket: Stamped,
    tls: Option<ClientConnection>,
}

impl Client {
    fn connect(service: usize, address: SocketAddr, tls: &Arc<ClientConfig>) -> Result<Self> {
        let mut stream = TcpStream::connect(address)?;
        stream.set_nodelay(true)?;
        if service == 3 {
            postgres::log_in(&mut stream)?;
        }
        let mut socket = Stamped::new(stream)?;
        let name = nginx::HOST.try_into()?;
        let mut tls =
            (service == 2).then(|| ClientConnection::new(Arc::clone(tls), name)).transpose()?;
        tls.iter_mut().try_for_each(|tls| tls.complete_io(&mut socket).map(drop))?;
        Ok(Self { socket, tls })
    }

    fn time(&mut self, exchange: &Exchange, buffer: &mut [u8]) -> Result<Duration> {
        match &mut self.tls {
            Some(tls) => exchange.make(&mut rustls::Stream::new(tls, &mut self.socket), buffer)?,
            None => exchange.make(&mut self.socket, buffer)?,
        }
        self.socket.round_trip()
    }
}

/// The median round trip to this address, in nanoseconds.
fn ping(address: SocketAddr) -> Result<f64> {
    const ECHO: [u8; 8] = [8, 0, 0, 0, 0, 0, 0, 0];
    let range = "/proc/sys/net/ipv4/ping_group_range";
    let _allowed = Undo::after(format!("echo 0 0 > {range}"), format!("echo 1 0 > {range}"))?;
    let icmp = socket::socket(
        AddressFamily::Inet,
        SockType::Datagram,
        SockFlag::empty(),
        SockProtocol::Icmp,
    )?;
    socket::connect(icmp.as_raw_fd(), &SockaddrStorage::from(address))?;
    let mut socket = Stamped::new(icmp.into())?;
    // The kernel turns stamping on a moment later.
    thread::sleep(Duration::from_millis(100));
    let once = |_| {
        socket.write_all(&ECHO)?;
        socket.read_exact(&mut [0; ECHO.len()])?;
        Ok(socket.round_trip()?.as_nanos() as f64)
    };
    let mut times = (0..101).map(once).collect::<Result<Vec<_>>>()?;
    times.sort_by(f64::total_cmp);
    Ok(percentile(&times, 50))
}

/// In the order of [`NAMES`].
pub fn measure(packages: PathBuf) -> Result<Vec<Compared>> {
    let network = Network::new(Port::default())?;
    let site = Site::new(Layout::Systemd, &network)?;
    let (_redis, of_redis) = redis::start(&packages, &site.redis, &network)?;
    let (_nginx, of_nginx) = nginx::start(&packages, &site.nginx, &network)?;
    let (_postgres, of_postgres) = postgres::start(&packages, &site.postgres, &network)?;
    let (files, mut roots) = (&nginx::exchanges(of_nginx)?, RootCertStore::empty());
    roots.add(std::fs::read(nginx::CERTIFICATE)?.into())?;
    #[expect(deprecated, reason = "it is the provider that the workspace links")]
    let tls = ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    let tls = Arc::new(
        tls.with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth(),
    );
    let secure = SocketAddr::new(of_nginx.ip(), nginx::TLS_PORT);

    let homes = [&site.redis, &site.nginx, &site.nginx, &site.postgres];
    let services = [of_redis, of_nginx, secure, of_postgres].into_iter().zip(homes).enumerate();
    let compare = |(service, (address, home)): (usize, (SocketAddr, &super::layout::Home))| {
        let clients = (0..postgres::CONNECTIONS).map(|_| Client::connect(service, address, &tls));
        let (clients, agent) = (clients.collect::<Result<Vec<_>>>()?, start_timing()?);
        let end = now() + LENGTH;
        let converse = |seed, mut client: Client| {
            let (mut random, mut buffer, mut times) =
                (Rng::with_seed(seed), vec![0; 64 << 10], Vec::new());
            while now() < end {
                thread::sleep(Duration::from_micros(random.u64(..REST_MICROS)));
                let exchange = match service {
                    0 => redis::exchange(&mut random),
                    3 => postgres::exchange(&mut random),
                    _ => nginx::choose(files, &mut random),
                };
                times.push(client.time(&exchange, &mut buffer)?.as_nanos() as f64);
            }
            anyhow::Ok(times)
        };
        let mut times = thread::scope(|scope| {
            let spawn = |(seed, client)| scope.spawn(move || converse(seed, client));
            let threads: Vec<_> = (0..).zip(clients).map(spawn).collect();
            let times =
                threads.into_iter().map(|thread| thread.join().map_err(|_| anyhow!("a panic"))?);
            times.collect::<Result<Vec<_>>>().map(|times| times.concat())
        })?;
        times.sort_by(f64::total_cmp);
        thread::sleep(Duration::from_secs(2));
        let latency = status_of(&agent, &home.workload)?["latency"].take();
        let of =
            |key: &str| latency[key].as_f64().with_context(|| format!("no {key} in {latency}"));
        Ok(Compared {
            network: ping(address)?,
            client: [times.len() as f64, percentile(&times, 50), percentile(&times, 99)],
            colo: [of("requests")?, of("p50_ns")?, of("p99_ns")?],
        })
    };
    services.map(compare).collect()
}
crate::scenario!(measure);
