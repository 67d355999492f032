//! Which sockets a process listens on, and whether it has connections.

use std::{collections::HashMap, fs, os::unix::fs::MetadataExt};

use procfs::{
    net::{TcpState, UdpState},
    process::{FDTarget, Process},
};

/// From here up, an unconnected UDP socket is taken for a client's.
const EPHEMERAL_PORTS: u16 = 32_768;
/// `__SO_ACCEPTCON`, as `/proc/net/unix` prints it.
const ACCEPTS: &str = "00010000";

#[derive(Clone)]
pub(crate) enum Socket {
    Listening(String),
    Connected,
}

/// By network namespace, and then by inode. Each namespace is read once.
#[derive(Default)]
pub(crate) struct Sockets(HashMap<u64, HashMap<u64, Socket>>);

impl Sockets {
    pub(crate) fn of(&mut self, pid: i32) -> Vec<Socket> {
        let mut read = || {
            let process = Process::new(pid).ok()?;
            let inodes = process.fd().ok()?.flatten().filter_map(|fd| match fd.target {
                FDTarget::Socket(inode) => Some(inode),
                _ => None,
            });
            let namespace = fs::metadata(format!("/proc/{pid}/ns/net")).ok()?.ino();
            let known = self.0.entry(namespace).or_insert_with(|| in_namespace(&process));
            Some(inodes.filter_map(|inode| known.get(&inode).cloned()).collect())
        };
        read().unwrap_or_default()
    }
}

fn in_namespace(process: &Process) -> HashMap<u64, Socket> {
    let tcp = [process.tcp(), process.tcp6()].into_iter().flatten().flatten().map(|entry| {
        match entry.state {
            TcpState::Listen => {
                (entry.inode, Socket::Listening(format!("TCP port {}", entry.local_address.port())))
            }
            _ => (entry.inode, Socket::Connected),
        }
    });
    let udp = [process.udp(), process.udp6()].into_iter().flatten().flatten();
    let udp = udp.filter(|entry| {
        entry.state == UdpState::Close && entry.local_address.port() < EPHEMERAL_PORTS
    });
    let udp = udp.map(|entry| {
        (entry.inode, Socket::Listening(format!("UDP port {}", entry.local_address.port())))
    });
    // procfs leaves out the flags, which alone tell a listener.
    let unix = fs::read(format!("/proc/{}/net/unix", process.pid)).unwrap_or_default();
    let unix = String::from_utf8_lossy(&unix);
    let unix = unix.lines().filter_map(|line| match Vec::from_iter(line.split_whitespace())[..] {
        [_, _, _, ACCEPTS, _, _, inode, ref path @ ..] => {
            Some((inode.parse().ok()?, Socket::Listening(path.join(" "))))
        }
        _ => None,
    });
    tcp.chain(udp).chain(unix).collect()
}

#[test]
fn listeners_of_each_kind_are_found() {
    let dir = tempfile::tempdir().unwrap();
    let (tcp, path) =
        (std::net::TcpListener::bind("127.0.0.1:0").unwrap(), dir.path().join("socket"));
    let _unix = std::os::unix::net::UnixListener::bind(&path).unwrap();
    let found = Sockets::default().of(std::process::id().cast_signed());
    for name in
        [format!("TCP port {}", tcp.local_addr().unwrap().port()), path.display().to_string()]
    {
        assert!(
            found.iter().any(|socket| matches!(socket, Socket::Listening(own) if *own == name)),
            "{name}"
        );
    }
}
