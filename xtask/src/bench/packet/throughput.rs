//! Online throughput from a container, through a routing host, to a receiver.
//!
//! One thread both sends and receives, and a veth delivers within the call that sends. So the rate
//! is that of one CPU doing all the work, with no wake-up to blur it. The uplink has no qdisc in
//! either case: this is the cost of the programs, not of fq.

use std::{
    io::{self, ErrorKind, Read, Write},
    net::{TcpListener, TcpStream, UdpSocket},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use aya::programs::TcAttachType;
use nix::net::if_::if_nametoindex;
use serde::Serialize;

use super::{
    programs::{ON_UPLINK, ON_VETH, Programs},
    sandbox::{Cgroups, Netns},
};

pub const ROUNDS: usize = 31;
const RUN: Duration = Duration::from_millis(50);
const LINK_GBIT: u64 = 100;
const RECEIVER: (&str, u16) = ("10.0.2.2", 9);

#[derive(Serialize)]
pub struct Throughput {
    pub label: &'static str,
    pub unit: &'static str,
    /// Without the programs, and with them.
    pub pairs: Vec<[f64; 2]>,
}

pub fn measure(programs: &mut Programs, cgroups: &Cgroups) -> Result<Vec<Throughput>> {
    let (pod, host, receiver) = (Netns::new()?, Netns::new()?, Netns::new()?);
    for (subnet, link, peer) in [(1, "pod", &pod), (2, "uplink", &receiver)] {
        host.sh(&format!(
            "ip link add {link} type veth peer name eth0 netns {}
             ip addr add 10.0.{subnet}.1/24 dev {link}; ip link set {link} up",
            peer.path()
        ))?;
        peer.sh(&format!(
            "ip addr add 10.0.{subnet}.2/24 dev eth0; ip link set eth0 up
             ip route add default via 10.0.{subnet}.1"
        ))?;
    }
    host.sh("echo 1 > /proc/sys/net/ipv4/ip_forward
             # For kernels without tcx. An empty clsact costs nothing.
             tc qdisc add dev pod clsact; tc qdisc add dev uplink clsact")?;
    programs.pace(if_nametoindex("uplink")?, LINK_GBIT)?;

    receiver.enter()?;
    let (listener, inbox) = (TcpListener::bind(RECEIVER)?, UdpSocket::bind(RECEIVER)?);
    inbox.set_read_timeout(Some(Duration::from_secs(5)))?;
    pod.enter()?;
    let (mut near, outbox) = cgroups
        .within(false, || Ok((TcpStream::connect(RECEIVER)?, UdpSocket::bind("0.0.0.0:0")?)))?;
    outbox.connect(RECEIVER)?;
    let mut far = listener.accept()?.0;
    near.set_nonblocking(true)?;
    far.set_nonblocking(true)?;

    host.enter()?;
    let mut buffer = vec![0; 256 << 10];
    let tcp = compare(programs, || {
        unless_blocked(near.write(&buffer))?;
        Ok(unless_blocked(far.read(&mut buffer))? as f64 * 8e-9)
    })?;
    let udp = compare(programs, || {
        outbox.send(&buffer[..64])?;
        inbox.recv(&mut buffer).map(|_| 1e-3)
    })?;
    Ok(vec![
        Throughput { label: "one TCP flow", unit: "Gbit/s", pairs: tcp },
        Throughput { label: "64-byte datagrams", unit: "k/s", pairs: udp },
    ])
}

fn unless_blocked(outcome: io::Result<usize>) -> io::Result<usize> {
    outcome.or_else(|error| if error.kind() == ErrorKind::WouldBlock { Ok(0) } else { Err(error) })
}

/// `step` moves some traffic, and returns how much.
fn compare(
    programs: &mut Programs,
    mut step: impl FnMut() -> io::Result<f64>,
) -> Result<Vec<[f64; 2]>> {
    let mut pairs = vec![[0.0; 2]; ROUNDS];
    for (round, pair) in pairs.iter_mut().enumerate() {
        // Each case goes first in half of the rounds.
        for attached in [round % 2 == 0, round % 2 == 1] {
            let mut links = Vec::new();
            if attached {
                for (name, link, side) in [
                    (ON_VETH, "pod", TcAttachType::Ingress),
                    (ON_UPLINK, "uplink", TcAttachType::Egress),
                ] {
                    let program = programs.get(name)?;
                    let id = program.attach(link, side)?;
                    links.push(program.take_link(id)?);
                }
            }
            let before = programs.passed(false)?[0];
            pair[usize::from(attached)] = rate(&mut step)?;
            let seen = programs.passed(false)?[0] - before;
            ensure!((seen > 0) == attached, "attached: {attached}, but {seen} packets were seen");
        }
    }
    Ok(pairs)
}

fn rate(mut step: impl FnMut() -> io::Result<f64>) -> io::Result<f64> {
    let (start, mut total) = (Instant::now(), 0.0);
    while start.elapsed() < RUN {
        for _ in 0..16 {
            total += step()?;
        }
    }
    Ok(total / start.elapsed().as_secs_f64())
}
