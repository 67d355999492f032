//! Traffic generators. Each sends for a fixed window and sleeps whenever it is not sending.

use std::io::{ErrorKind, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, UdpSocket};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use nix::sys::socket::{setsockopt, sockopt};
use serde::{Deserialize, Serialize};

use super::time::{Time, Window, ms};
use crate::fixture::actor;

/// A datagram opens with its sequence number and its send time, each a little-endian `u64`.
pub(super) const HEADER: usize = 16;

/// The payload of a full datagram. It fits an MTU of 1,500 over IPv6 too.
const FULL: usize = 1440;

/// The ECN field's value for "this transport understands marks".
const ECT_0: u8 = 0b10;

/// What a sender offers the network.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Load {
    /// Connections that each send as fast as TCP lets them.
    Tcp { flows: usize },
    /// Datagrams at a steady rate, which take no notice of loss.
    Udp(Pace),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Pace {
    payload: usize,
    /// Between datagrams, on average.
    interval: Duration,
    /// How many are sent back to back.
    train: u64,
    ecn: bool,
}

impl Pace {
    const fn full(mbit: u64) -> Self {
        let interval = Duration::from_nanos(FULL as u64 * 8000 / mbit);
        Self { payload: FULL, interval, train: 1, ecn: false }
    }
}

impl Load {
    /// A small datagram every 2 ms: too light to matter, and enough for a 99th percentile.
    pub const PROBES: Self = Self::Udp(Pace { payload: 64, interval: ms(2), train: 1, ecn: false });

    /// 150 Mbit/s of full datagrams.
    pub const FLOOD: Self = Self::trains(150);

    /// Like [`Self::udp`], but in fours, as waking up is dear under emulation.
    pub const fn trains(mbit: u64) -> Self {
        Self::Udp(Pace { train: 4, ..Pace::full(mbit) })
    }

    /// Evenly spaced full datagrams that carry `mbit` Mbit/s of payload.
    pub const fn udp(mbit: u64) -> Self {
        Self::Udp(Pace::full(mbit))
    }

    /// The same datagrams, declared ECN-capable. TCP negotiates that for itself.
    pub const fn ecn_capable(self) -> Self {
        match self {
            Self::Udp(pace) => Self::Udp(Pace { ecn: true, ..pace }),
            tcp => tcp,
        }
    }
}

/// One sender's orders.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Orders {
    pub load: Load,
    pub to: SocketAddr,
    pub window: Window,
}

/// Sends as ordered, and returns the number of datagrams offered. A broken connection is an error.
pub(crate) fn send(Orders { load, to, window }: Orders) -> Result<u64> {
    actor::ready();
    match load {
        Load::Tcp { flows } => std::thread::scope(|scope| {
            let flows: Vec<_> = (0..flows).map(|_| scope.spawn(|| greedy(to, window))).collect();
            for flow in flows {
                flow.join().map_err(|_| anyhow!("a TCP sender panicked"))??;
            }
            Ok(0)
        }),
        Load::Udp(pace) => paced(&connect(to, pace.ecn)?, pace, window),
    }
}
crate::role!(send);

fn greedy(to: SocketAddr, window: Window) -> Result<()> {
    window.start.wait();
    let mut stream = TcpStream::connect_timeout(&to, window.length())
        .with_context(|| format!("connect to {to}"))?;
    // Closing resets the connection, so that the socket's backlog does not outlast the window.
    setsockopt(&stream, sockopt::Linger, &libc::linger { l_onoff: 1, l_linger: 0 })?;
    let chunk = vec![0; 64 << 10];
    loop {
        let left = window.end - Time::now();
        if left.is_zero() {
            return Ok(());
        }
        stream.set_write_timeout(Some(left))?;
        match stream.write(&chunk) {
            Err(error) if error.kind() != ErrorKind::WouldBlock => {
                return Err(error).with_context(|| format!("the connection to {to} broke"));
            }
            _ => {}
        }
    }
}

fn connect(to: SocketAddr, ecn: bool) -> Result<UdpSocket> {
    let class = if ecn { ECT_0.into() } else { 0 };
    let socket;
    if to.is_ipv4() {
        socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
        setsockopt(&socket, sockopt::Ipv4Tos, &class)?;
    } else {
        socket = UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0))?;
        setsockopt(&socket, sockopt::Ipv6TClass, &class)?;
    }
    socket.connect(to).with_context(|| format!("connect to {to}"))?;
    // Open loop: a full socket buffer loses the datagram, and does not slow the sender.
    socket.set_nonblocking(true)?;
    Ok(socket)
}

fn paced(socket: &UdpSocket, pace: Pace, window: Window) -> Result<u64> {
    // The default slack of 50 µs would send datagrams in pairs.
    nix::sys::prctl::set_timerslack(1)?;
    let mut datagram = vec![0; pace.payload];
    // A sender that starts late does not make up for it with a burst.
    let mut due = window.start.max(Time::now());
    let mut sequence = 0u64;
    while due < window.end {
        if sequence.is_multiple_of(pace.train) {
            due.wait();
        }
        datagram[..8].copy_from_slice(&sequence.to_le_bytes());
        datagram[8..HEADER].copy_from_slice(&Time::now().as_nanos().to_le_bytes());
        if let Err(error) = socket.send(&datagram) {
            let dropped = matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::ENOBUFS));
            if !dropped {
                return Err(error).context("send a datagram");
            }
        }
        sequence += 1;
        due = due + pace.interval;
    }
    Ok(sequence)
}
