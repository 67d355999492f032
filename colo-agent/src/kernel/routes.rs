//! Which devices have routes, in any table, directly or through a nexthop object.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
pub(crate) use colo_core::snapshot::routes::Routes;
use netlink_packet_core::NlasIterator;
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage as Message,
    route::{RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteType},
};

use super::links::Links;
use crate::kernel::netlink::{self, Wanted};

const RTA_NH_ID: u16 = 30;

/// By id: the devices of each nexthop object or group.
fn nexthops() -> std::io::Result<BTreeMap<u32, Vec<u32>>> {
    const RTM_GETNEXTHOP: u16 = 106;
    const NHA_ID: u16 = 1;
    const NHA_GROUP: u16 = 2;
    const NHA_OIF: u16 = 5;
    /// The sizes of `struct nhmsg`, and of `struct nexthop_grp`, which starts with an id.
    const FIXED: usize = 8;
    const MEMBER: usize = 8;
    let word = |bytes: &[u8]| bytes.first_chunk().copied().map(u32::from_ne_bytes);
    let (mut devices, mut members) = (BTreeMap::new(), BTreeMap::new());
    for attributes in netlink::dump_raw(RTM_GETNEXTHOP, FIXED)? {
        let all: Vec<_> = NlasIterator::new(&attributes).map_while(Result::ok).collect();
        let value = |kind| all.iter().find(|it| it.kind() == kind).map(|it| it.value());
        let Some(id) = value(NHA_ID).and_then(word) else { continue };
        devices.extend(value(NHA_OIF).and_then(word).map(|index| (id, index)));
        let group = value(NHA_GROUP).map(|it| it.chunks(MEMBER).filter_map(word).collect());
        members.insert(id, group.unwrap_or(vec![id]));
    }
    let resolve = |ids: Vec<u32>| ids.iter().filter_map(|id| devices.get(id).copied()).collect();
    Ok(members.into_iter().map(|(id, ids)| (id, resolve(ids))).collect())
}

/// Reads the routes again. A device stays listed for as long as it exists, so that a route
/// that is gone for a moment, as at a DHCP renewal, leaves pacing in place.
pub(crate) fn refresh(routes: &mut Routes, links: &Links) -> Result<()> {
    read(routes)?;
    for table in [&mut routes.main_table, &mut routes.other_tables, &mut routes.any_route] {
        table.retain(|index| links.contains_key(index));
    }
    if routes.main_table.is_empty() {
        let paced = links.values().filter(|link| link.qdiscs.root_is_ours());
        routes.other_tables.extend(paced.map(|link| link.index));
    }
    Ok(())
}

/// On a router this reads a long table, so no route is kept.
fn read(routes: &mut Routes) -> Result<()> {
    const WANTED: Wanted = Wanted {
        fixed: 12,
        attributes: &[libc::RTA_DST, libc::RTA_OIF, libc::RTA_MULTIPATH, RTA_NH_ID],
    };
    let nexthops = nexthops().context("cannot list the nexthops")?;
    for family in [AddressFamily::Inet, AddressFamily::Inet6] {
        let mut request = RouteMessage::default();
        request.header.address_family = family;
        let on_message = |message| {
            if let Message::NewRoute(route) = message {
                note(routes, &route, &nexthops);
            }
            None::<()>
        };
        netlink::dump(&Message::GetRoute(request), &WANTED, on_message)
            .context("cannot list the routes")?;
    }
    Ok(())
}

fn note(routes: &mut Routes, route: &RouteMessage, nexthops: &BTreeMap<u32, Vec<u32>>) {
    let mut devices = Vec::new();
    for attribute in &route.attributes {
        match attribute {
            RouteAttribute::Destination(RouteAddress::Inet6(to)) if to.is_unicast_link_local() => {
                return;
            }
            RouteAttribute::Destination(RouteAddress::Inet(to)) if to.is_link_local() => return,
            RouteAttribute::Oif(index) => devices.push(*index),
            RouteAttribute::MultiPath(hops) => {
                devices.extend(hops.iter().map(|it| it.interface_index))
            }
            RouteAttribute::NhId(id) => devices.extend(nexthops.get(id).into_iter().flatten()),
            _ => {}
        }
    }
    let header = &route.header;
    let list = match (header.kind, header.destination_prefix_length, header.table) {
        (RouteType::Unicast, 0, RouteHeader::RT_TABLE_MAIN) => &mut routes.main_table,
        (RouteType::Unicast, 0, _) => &mut routes.other_tables,
        (RouteType::Unicast, ..) => &mut routes.any_route,
        _ => return,
    };
    list.extend(devices);
}
