//! Receivers. They run as threads of the scenario, and record every arrival.

use std::io::IoSliceMut;
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recv, recvmsg, setsockopt, sockopt};
use nix::sys::time::TimeSpec;

use super::load::{HEADER, Load};
use super::time::{Time, ms};
use super::trace::{Arrival, Datagram};

/// Datagrams carry the kernel's receive time, so they can be collected at leisure. That saves a
/// wake-up for each, which is most of what a receiver costs under emulation.
const COLLECT_EVERY: Duration = ms(4);

/// How soon an idle TCP receiver notices that it should stop, in milliseconds.
const STOP_CHECK: u8 = 20;

/// The ECN field's value for Congestion Experienced, and so also its mask.
const CE: u8 = 0b11;

/// A listening socket and the thread that drains it.
pub(super) struct Sink {
    pub address: SocketAddr,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<Result<Vec<Arrival>>>>,
}

impl Sink {
    /// Listens for `load` on a free port of `ip`, in the calling thread's network namespace.
    pub fn open(ip: IpAddr, load: Load) -> Result<Self> {
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = Arc::clone(&stop);
        let listening = || format!("listen on {ip}");
        let (address, thread) = match load {
            Load::Tcp { .. } => {
                let listener = TcpListener::bind((ip, 0)).with_context(listening)?;
                (listener.local_addr()?, std::thread::spawn(move || streams(&listener, &stopped)))
            }
            Load::Udp(_) => {
                let socket = bind_udp(ip).with_context(listening)?;
                (socket.local_addr()?, std::thread::spawn(move || datagrams(&socket, &stopped)))
            }
        };
        Ok(Self { address, stop, thread: Some(thread) })
    }

    pub fn close(mut self) -> Result<Vec<Arrival>> {
        self.join()
    }

    fn join(&mut self) -> Result<Vec<Arrival>> {
        self.stop.store(true, Ordering::Relaxed);
        let Some(thread) = self.thread.take() else { return Ok(Vec::new()) };
        thread.join().map_err(|_| anyhow!("the receiver on {} panicked", self.address))?
    }
}

impl Drop for Sink {
    fn drop(&mut self) {
        let _ = self.join();
    }
}

fn bind_udp(ip: IpAddr) -> Result<UdpSocket> {
    let socket = UdpSocket::bind((ip, 0))?;
    // Large enough that a loss is never the receiver's own.
    setsockopt(&socket, sockopt::RcvBufForce, &(32 << 20))?;
    setsockopt(&socket, sockopt::ReceiveTimestampns, &true)?;
    match ip {
        IpAddr::V4(_) => setsockopt(&socket, sockopt::IpRecvTos, &true)?,
        IpAddr::V6(_) => setsockopt(&socket, sockopt::Ipv6RecvTClass, &true)?,
    }
    Ok(socket)
}

fn datagrams(socket: &UdpSocket, stop: &AtomicBool) -> Result<Vec<Arrival>> {
    let mut arrivals = Vec::new();
    let mut control = nix::cmsg_space!(TimeSpec, libc::c_int);
    loop {
        let last_round = stop.load(Ordering::Relaxed);
        while let Some(arrival) = next_datagram(socket, &mut control)? {
            arrivals.push(arrival);
        }
        if last_round {
            return Ok(arrivals);
        }
        std::thread::sleep(COLLECT_EVERY);
    }
}

fn next_datagram(socket: &UdpSocket, control: &mut [u8]) -> Result<Option<Arrival>> {
    let mut header = [[0; HEADER / 2]; 2];
    let mut buffers = [IoSliceMut::new(header.as_flattened_mut())];
    // With MSG_TRUNC the kernel copies only the header, and still reports the whole length.
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_TRUNC;
    let message = match recvmsg::<()>(socket.as_raw_fd(), &mut buffers, Some(control), flags) {
        Err(Errno::EAGAIN) => return Ok(None),
        other => other.context("receive a datagram")?,
    };
    let (mut at, mut class) = (None, 0);
    for item in message.cmsgs()? {
        match item {
            ControlMessageOwned::ScmTimestampns(time) => at = Some(Duration::from(time).into()),
            ControlMessageOwned::Ipv4Tos(tos) => class = tos,
            ControlMessageOwned::Ipv6TClass(tclass) => class = u8::try_from(tclass)?,
            _ => {}
        }
    }
    let bytes = message.bytes;
    let [sequence, sent] = header.map(u64::from_le_bytes);
    Ok(Some(Arrival {
        at: at.context("a datagram came without the kernel's timestamp")?,
        bytes,
        datagram: Some(Datagram {
            sequence,
            sent: Time::from_nanos(sent),
            marked: class & CE == CE,
        }),
    }))
}

fn streams(listener: &TcpListener, stop: &AtomicBool) -> Result<Vec<Arrival>> {
    let mut arrivals = Vec::new();
    let mut open: Vec<TcpStream> = Vec::new();
    let mut discard = vec![0; 4 << 20];
    while !stop.load(Ordering::Relaxed) {
        let sockets = std::iter::once(listener.as_fd()).chain(open.iter().map(AsFd::as_fd));
        let mut polled: Vec<_> = sockets.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        poll(&mut polled, STOP_CHECK).context("wait for TCP data")?;
        let ready: Vec<_> = polled.iter().map(|fd| fd.any().unwrap_or(true)).collect();
        let mut readable = ready[1..].iter();
        open.retain(|stream| {
            if readable.next() != Some(&true) {
                return true;
            }
            // On TCP, MSG_TRUNC discards the data without copying it.
            match recv(stream.as_raw_fd(), &mut discard, MsgFlags::MSG_TRUNC) {
                // Senders end with a reset, and themselves report one that comes early.
                Ok(0) | Err(_) => false,
                Ok(bytes) => {
                    arrivals.push(Arrival { at: Time::now(), bytes, datagram: None });
                    true
                }
            }
        });
        if ready[0] {
            open.push(listener.accept().context("accept a connection")?.0);
        }
    }
    Ok(arrivals)
}
