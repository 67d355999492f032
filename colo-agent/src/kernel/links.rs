//! The network devices of this namespace, and how they are stacked.

use std::{
    io,
    os::fd::{AsRawFd, RawFd},
};

use anyhow::{Context, Result};
pub(crate) use colo_core::snapshot::links::{Hardware, Kind, Link, Links};
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    link::{
        BondPortState, InfoBondPort, InfoKind, InfoPortData, LinkAttribute, LinkFlags, LinkInfo,
        LinkMessage,
    },
};
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};

use super::{ethtool, tc};
use crate::kernel::netlink::{self, Wanted};

pub(crate) fn read() -> Result<Links> {
    const WANTED: Wanted = Wanted {
        fixed: 16,
        attributes: &[
            libc::IFLA_IFNAME,
            libc::IFLA_LINK,
            libc::IFLA_LINK_NETNSID,
            libc::IFLA_LINKINFO,
            libc::IFLA_MASTER,
            libc::IFLA_NUM_TX_QUEUES,
        ],
    };
    let links = netlink::dump(&Message::GetLink(LinkMessage::default()), &WANTED, |message| {
        if let Message::NewLink(message) = message { Some(link(message)) } else { None }
    });
    let links = links.context("cannot list the network devices")?;
    let read_qdiscs = || tc::qdiscs().context("cannot list the qdiscs");
    let mut qdiscs = read_qdiscs()?;
    // A device that goes away in mid-dump makes the kernel skip another, and not say so.
    if links.iter().any(|link| link.running && !qdiscs.contains_key(&link.index)) {
        qdiscs.extend(read_qdiscs()?);
    }
    let links = links.into_iter().map(|link| {
        let qdiscs = qdiscs.remove(&link.index).unwrap_or_default();
        (link.index, Link { running: link.running && qdiscs.root.is_some(), qdiscs, ..link })
    });
    Ok(links.collect())
}

fn link(message: LinkMessage) -> Link {
    let flags = message.header.flags;
    let mut link = Link {
        index: message.header.index,
        running: flags.contains(LinkFlags::Up | LinkFlags::LowerUp),
        kind: if flags.contains(LinkFlags::Loopback) { Kind::Loopback } else { Kind::Nic },
        ..Link::default()
    };
    for attribute in message.attributes {
        match attribute {
            LinkAttribute::IfName(name) => link.name = name,
            LinkAttribute::Link(index) => link.lower = Some(index),
            LinkAttribute::LinkNetNsId(id) => link.namespace = Some(id),
            LinkAttribute::Controller(index) => link.master = Some(index),
            LinkAttribute::NumTxQueues(queues) => link.tx_queues = queues,
            LinkAttribute::LinkInfo(infos) => {
                for info in infos {
                    match info {
                        LinkInfo::Kind(name) => link.kind = kind(&name),
                        LinkInfo::PortData(InfoPortData::BondPort(port)) => {
                            link.standby =
                                port.contains(&InfoBondPort::BondPortState(BondPortState::Backup));
                        }
                        _ => {}
                    }
                }
            }
            _ => {}
        }
    }
    link.lower = link.lower.filter(|_| link.namespace.is_none());
    link
}

fn kind(name: &InfoKind) -> Kind {
    match name {
        InfoKind::Veth | InfoKind::Netkit => Kind::Veth,
        InfoKind::Tun => Kind::Tap,
        InfoKind::Other(name) if name == "openvswitch" => Kind::OpenVswitch,
        InfoKind::Bond | InfoKind::Team => Kind::Bond,
        InfoKind::Bridge => Kind::Bridge,
        InfoKind::Vlan | InfoKind::MacVlan | InfoKind::IpVlan | InfoKind::MacSec => Kind::Stacked,
        _ => Kind::Other,
    }
}

/// What a [`Monitor`] heard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Change {
    /// A device, qdisc or filter.
    Device,
    /// A default route, an address's own route, or a nexthop object.
    DefaultRoute,
}

/// Becomes readable when a device, qdisc or route changes.
pub(crate) struct Monitor(Socket);

impl Monitor {
    pub(crate) fn new() -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind_auto()?;
        socket.set_non_blocking(true)?;
        for group in [
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_TC,
            libc::RTNLGRP_IPV4_ROUTE,
            libc::RTNLGRP_IPV6_ROUTE,
            libc::RTNLGRP_NEXTHOP,
        ] {
            socket.add_membership(group)?;
        }
        Ok(Self(socket))
    }

    /// Reads one datagram.
    pub(crate) fn read(&self) -> io::Result<Option<Change>> {
        /// Where `rtm_family`, `rtm_dst_len` and `rtm_protocol` are in a route message.
        const FAMILY: usize = 16;
        const PREFIX_LENGTH: usize = 17;
        const PROTOCOL: usize = 21;
        const RTM_NEWNEXTHOP: u16 = 104;
        let datagram = match self.0.recv_from_full() {
            Ok((datagram, _)) => datagram,
            // Messages were lost, so assume the worst.
            Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {
                return Ok(Some(Change::DefaultRoute));
            }
            Err(error) => return Err(error),
        };
        let changes = netlink::messages(&datagram).filter_map(|(kind, _, bytes)| match kind {
            libc::RTM_NEWROUTE | libc::RTM_DELROUTE => {
                // A routing daemon's churn is no reason to read all its routes again.
                let is_own = kind == libc::RTM_NEWROUTE
                    && bytes.get(PROTOCOL) == Some(&libc::RTPROT_KERNEL)
                    && bytes.get(FAMILY).is_some_and(|it| i32::from(*it) == libc::AF_INET);
                (is_own || bytes.get(PREFIX_LENGTH) == Some(&0)).then_some(Change::DefaultRoute)
            }
            RTM_NEWNEXTHOP => Some(Change::DefaultRoute),
            _ => Some(Change::Device),
        });
        Ok(changes.max())
    }
}

impl AsRawFd for Monitor {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

/// Some drivers ask their firmware, so this is read only for devices that are paced.
pub(crate) fn hardware(link: &Link) -> Hardware {
    let driver = ethtool::driver(&link.name).unwrap_or_default();
    Hardware { speed: ethtool::speed(&link.name), driver, learnt: None }
}
