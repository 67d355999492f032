//! The network devices of this namespace, how they are stacked, and which carry a default route.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    os::fd::{AsRawFd, RawFd},
};

use anyhow::{Context, Result};
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage as Message,
    link::{
        BondPortState, InfoBondPort, InfoKind, InfoPortData, LinkAttribute, LinkFlags, LinkInfo,
        LinkMessage,
    },
    route::{RouteAttribute, RouteHeader, RouteMessage, RouteType},
};
use netlink_sys::{Socket, protocols::NETLINK_ROUTE};

use super::{ethtool, tc};
use crate::netlink::{self, Wanted};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Hardware, or a paravirtual NIC.
    #[default]
    Nic,
    Loopback,
    /// One end of a pair, the other usually in a container.
    Veth,
    Bond,
    Bridge,
    /// Sends through one device below it: a VLAN, macvlan or the like.
    Stacked,
    Other,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Link {
    pub index: u32,
    pub name: String,
    pub kind: Kind,
    /// Up, with a carrier and a qdisc.
    pub running: bool,
    pub tx_queues: u32,
    /// The device below it, if that is in this namespace.
    pub lower: Option<u32>,
    /// The bond or bridge that it is a member of.
    pub master: Option<u32>,
    /// A bond member that is not sending now.
    pub standby: bool,
    pub qdiscs: tc::Qdiscs,
}

/// What the driver says of a device.
#[derive(Clone, Debug, Default)]
pub(crate) struct Hardware {
    pub speed: Option<u64>,
    pub driver: String,
}

impl Hardware {
    /// Some drivers ask their firmware, so this is read only for devices that are paced.
    pub(crate) fn read(link: &Link) -> Self {
        let driver = ethtool::driver(&link.name).unwrap_or_default();
        Self { speed: ethtool::speed(&link.name), driver }
    }
}

/// By interface index.
pub(crate) type Links = BTreeMap<u32, Link>;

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
    let mut lower_is_elsewhere = false;
    for attribute in message.attributes {
        match attribute {
            LinkAttribute::IfName(name) => link.name = name,
            LinkAttribute::Link(index) => link.lower = Some(index),
            LinkAttribute::LinkNetNsId(_) => lower_is_elsewhere = true,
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
    link.lower = link.lower.filter(|_| !lower_is_elsewhere);
    link
}

fn kind(name: &InfoKind) -> Kind {
    match name {
        InfoKind::Veth => Kind::Veth,
        InfoKind::Bond | InfoKind::Team => Kind::Bond,
        InfoKind::Bridge => Kind::Bridge,
        InfoKind::Vlan | InfoKind::MacVlan | InfoKind::IpVlan | InfoKind::MacSec => Kind::Stacked,
        _ => Kind::Other,
    }
}

/// The devices that carry a default route.
#[derive(Clone, Debug, Default)]
pub(crate) struct DefaultRoutes {
    pub main_table: BTreeSet<u32>,
    pub other_tables: BTreeSet<u32>,
}

impl DefaultRoutes {
    /// Reads the routes again. A device stays listed for as long as it exists, so that a route
    /// that is gone for a moment, as at a DHCP renewal, leaves pacing in place.
    pub(crate) fn refresh(&mut self, links: &Links) -> Result<()> {
        let now = Self::read()?;
        self.main_table.extend(now.main_table);
        self.other_tables.extend(now.other_tables);
        for table in [&mut self.main_table, &mut self.other_tables] {
            table.retain(|index| links.contains_key(index));
        }
        if self.main_table.is_empty() {
            let paced = links.values().filter(|link| link.qdiscs.root_is_ours());
            self.other_tables.extend(paced.map(|link| link.index));
        }
        Ok(())
    }

    /// The kernel has no filter for these, so on a router this reads a long table.
    fn read() -> Result<Self> {
        const WANTED: Wanted =
            Wanted { fixed: 12, attributes: &[libc::RTA_OIF, libc::RTA_MULTIPATH] };
        let mut found = Self::default();
        for family in [AddressFamily::Inet, AddressFamily::Inet6] {
            let mut request = RouteMessage::default();
            request.header.address_family = family;
            let routes = netlink::dump(&Message::GetRoute(request), &WANTED, |message| {
                let Message::NewRoute(route) = message else { return None };
                let header = &route.header;
                (header.destination_prefix_length == 0 && header.kind == RouteType::Unicast)
                    .then_some(route)
            });
            for route in routes.context("cannot list the routes")? {
                let in_main = route.header.table == RouteHeader::RT_TABLE_MAIN;
                let table = if in_main { &mut found.main_table } else { &mut found.other_tables };
                for attribute in route.attributes {
                    match attribute {
                        RouteAttribute::Oif(index) => table.extend([index]),
                        RouteAttribute::MultiPath(hops) => {
                            table.extend(hops.iter().map(|hop| hop.interface_index));
                        }
                        _ => {}
                    }
                }
            }
        }
        Ok(found)
    }
}

/// What a [`Monitor`] heard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Change {
    /// A device, qdisc or filter.
    Device,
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
        ] {
            socket.add_membership(group)?;
        }
        Ok(Self(socket))
    }

    /// Reads one datagram.
    pub(crate) fn read(&self) -> io::Result<Option<Change>> {
        /// Where `rtm_dst_len` is in a route message.
        const PREFIX_LENGTH: usize = 17;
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
                (bytes.get(PREFIX_LENGTH) == Some(&0)).then_some(Change::DefaultRoute)
            }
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
