//! Two uplinks, and bursts of packets that show whether a workload is paced on them.
//!
//! Batch's ceiling is so low that most of a burst is beyond its horizon, and is dropped. So a burst
//! that arrives whole was not paced.

use std::{
    net::UdpSocket,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;

use crate::fixture::{Cgroup, Netns, Undo, sh};

pub(super) const BURST: usize = 16;
pub(super) const CEILING: &str = "24kbit";
const PACKET_BYTES: usize = 1400;
/// For a packet that is not paced, while the host keeps the guest waiting.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub(super) enum Uplink {
    Steady = 1,
    /// The one that flaps. It has two queues.
    Shaky = 2,
}

impl Uplink {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Steady => "steady",
            Self::Shaky => "shaky",
        }
    }

    /// With one address at both ends it needs no ARP, which could lose a packet.
    fn creation(self) -> String {
        let (name, number) = (self.name(), self as u8);
        let end = format!("address 02:00:00:00:00:0{number} numtxqueues {number}");
        let raise = |host| {
            format!("addr add 10.9.{number}.{host}/24 dev {name}\nlink set {name} arp off up")
        };
        format!(
            "ip -batch - <<END\nlink add {name} {end} type veth peer name {name} {end} netns far\n{}\nEND\n\
             ip -n far -batch - <<END\n{}\nEND",
            raise(1),
            raise(2)
        )
    }
}

pub(super) struct Wire {
    _links: [Undo; 2],
    far: Netns,
}

impl Wire {
    pub(super) fn new() -> Result<Self> {
        let far = Netns::new("far")?;
        let add =
            |link: Uplink| Undo::after(link.creation(), format!("ip link del {}", link.name()));
        Ok(Self { _links: [add(Uplink::Steady)?, add(Uplink::Shaky)?], far })
    }

    /// Flaps the shaky uplink, while a container's veth comes and goes.
    pub(super) fn flap(&self, deleted: bool) -> Result<()> {
        let (down, up) = match deleted {
            true => ("del shaky", Uplink::Shaky.creation()),
            false => ("set shaky down", "ip link set shaky up".into()),
        };
        sh(format!(
            "ip -batch - <<END\nlink add pod up type veth peer name pod netns far\nlink {down}\nEND\n\
             {up}\nip link del pod"
        ))
        .map(drop)
    }

    /// Call it while this process has one thread: it passes through `cgroup`.
    pub(super) fn connect(&self, cgroup: &Cgroup, link: Uplink) -> Result<Line> {
        let bind = |host| Ok(UdpSocket::bind(format!("10.9.{}.{host}:0", link as u8))?);
        let near = cgroup.within(|| bind(1))?;
        let far = self.far.enter(|| bind(2))?;
        for (socket, peer) in [(&near, &far), (&far, &near)] {
            socket.connect(peer.local_addr()?)?;
            socket.set_nonblocking(true)?;
        }
        Ok(Line { ends: [near, far], bursts: 0 })
    }
}

/// A socket of a workload's, and its peer beyond an uplink.
pub(super) struct Line {
    ends: [UdpSocket; 2],
    bursts: u64,
}

impl Line {
    /// How much of a burst each way is lost.
    pub(super) fn loss(&mut self) -> usize {
        2 * BURST - self.exchange(PATIENCE).iter().sum::<usize>()
    }

    /// Whether most of a burst is held back, each way.
    pub(super) fn is_paced(&mut self) -> bool {
        self.exchange(Duration::from_millis(10)).iter().all(|arrived| *arrived < BURST / 2)
    }

    fn exchange(&mut self, patience: Duration) -> [usize; 2] {
        self.bursts += 1;
        let mark = self.bursts.to_ne_bytes();
        let mut packet = [0; PACKET_BYTES];
        packet[..mark.len()].copy_from_slice(&mark);
        [0, 1].map(|from| {
            // A packet that cannot be sent is one that does not arrive.
            (0..BURST).for_each(|_| drop(self.ends[from].send(&packet)));
            let (sent, mut arrived, mut head) = (Instant::now(), 0, [0; 8]);
            while arrived < BURST {
                let is_late = sent.elapsed() > patience;
                match self.ends[1 - from].recv(&mut head) {
                    Ok(_) => arrived += usize::from(head == mark),
                    Err(_) if is_late => break,
                    Err(_) => thread::sleep(Duration::from_millis(2)),
                }
            }
            arrived
        })
    }
}
