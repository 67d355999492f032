//! Qdiscs and tc filters.

use std::{collections::BTreeMap, io};

pub(crate) use colo_core::snapshot::tc::{OUR_HANDLE, Qdisc, Qdiscs};
use netlink_packet_core::{Nla, NlasIterator};
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    tc::{TcAttribute, TcFilterBpfOption, TcHandle, TcMessage, TcOption},
};

use crate::kernel::netlink::{self, Wanted};

/// The size of `struct tcmsg`.
const FIXED: usize = 20;
const TCA_FQ_FLOW_PLIMIT: u16 = 2;
const TCA_FQ_RATE_ENABLE: u16 = 5;

/// By interface index.
pub(crate) fn qdiscs() -> io::Result<BTreeMap<u32, Qdiscs>> {
    let request = Message::GetQueueDiscipline(TcMessage::default());
    let wanted = Wanted { fixed: FIXED, attributes: &[libc::TCA_KIND, libc::TCA_OPTIONS] };
    let all = netlink::dump(&request, &wanted, |message| {
        let Message::NewQueueDiscipline(message) = message else { return None };
        let options = [TCA_FQ_FLOW_PLIMIT, TCA_FQ_RATE_ENABLE].map(|it| fq_option(&message, it));
        Some((kind(&message)?.to_owned(), options, message.header))
    })?;
    let mut devices = BTreeMap::<u32, Qdiscs>::new();
    // The kernel lists a root before its descendants.
    for (kind, [flow_limit, rate_enable], header) in all {
        let device = devices.entry(header.index.cast_unsigned()).or_default();
        let qdisc = Qdisc {
            kind,
            handle: header.handle.major,
            queue: header.parent.minor,
            flow_limit,
            paces_sockets: rate_enable == Some(1),
        };
        if header.parent == TcHandle::ROOT {
            device.root = Some(qdisc);
        } else if header.parent == TcHandle::CLSACT {
            device.filter_hook = Some(qdisc.kind);
        } else if device.root.as_ref().is_some_and(|root| root.handle == header.parent.major) {
            device.children.push(qdisc);
        }
    }
    Ok(devices)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Side {
    Ingress,
    Egress,
}

impl Side {
    pub(crate) const BOTH: [Self; 2] = [Self::Ingress, Self::Egress];

    /// A message about the filters on this side of a device.
    pub(crate) fn message(self, ifindex: u32) -> TcMessage {
        let minor = match self {
            Self::Ingress => TcHandle::MIN_INGRESS,
            Self::Egress => TcHandle::MIN_EGRESS,
        };
        let mut message = TcMessage::with_index(ifindex.cast_signed());
        message.header.parent = TcHandle { major: u16::MAX, minor };
        message
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Filter {
    pub priority: u16,
    pub handle: u32,
    /// The name and id of its program, if it is a BPF filter.
    pub program: Option<(String, u32)>,
    /// Whether a BPF filter for all protocols can share its priority.
    pub shares_priority: bool,
}

/// The filters of chain 0 on one side of a device's clsact, in the order in which they run.
pub(crate) fn filters(ifindex: u32, side: Side) -> io::Result<Vec<Filter>> {
    const TCA_CHAIN: u16 = 11;
    let wanted =
        Wanted { fixed: FIXED, attributes: &[libc::TCA_KIND, libc::TCA_OPTIONS, TCA_CHAIN] };
    netlink::dump(&Message::GetTrafficFilter(side.message(ifindex)), &wanted, |message| {
        let Message::NewTrafficFilter(message) = message else { return None };
        let handle = u32::from(message.header.handle);
        let (mut name, mut id) = (None, None);
        for attribute in &message.attributes {
            match attribute {
                TcAttribute::Chain(1..) => return None,
                TcAttribute::Options(options) => {
                    for option in options {
                        match option {
                            TcOption::Bpf(TcFilterBpfOption::ProgName(n)) => name = Some(n.clone()),
                            TcOption::Bpf(TcFilterBpfOption::ProgId(n)) => id = Some(*n),
                            _ => {}
                        }
                    }
                }
                _ => {}
            }
        }
        let priority = (message.header.info >> 16) as u16;
        let shares_priority =
            kind(&message) == Some("bpf") && message.header.info == filter_info(priority);
        // Each priority is also listed once by itself, with no handle.
        (handle != 0).then(|| Filter { priority, handle, program: name.zip(id), shares_priority })
    })
}

/// The `tcm_info` of a filter for all protocols.
pub(crate) fn filter_info(priority: u16) -> u32 {
    const ETH_P_ALL: u16 = 3;
    (u32::from(priority) << 16) | u32::from(ETH_P_ALL.to_be())
}

fn fq_option(message: &TcMessage, wanted: u16) -> Option<u32> {
    let mut attributes = message.attributes.iter().filter(|_| kind(message) == Some("fq"));
    let options = attributes.find(|attribute| matches!(attribute, TcAttribute::Options(_)))?;
    let TcAttribute::Options(options) = options else { return None };
    // The decoder knows no fq, so it hands over all the options as one opaque value.
    let options = options.first()?;
    let mut bytes = vec![0; options.value_len()];
    options.emit_value(&mut bytes);
    let mut options = NlasIterator::new(&bytes).map_while(Result::ok);
    options
        .find(|option| option.kind() == wanted)?
        .value()
        .first_chunk()
        .copied()
        .map(u32::from_ne_bytes)
}

fn kind(message: &TcMessage) -> Option<&str> {
    message.attributes.iter().find_map(|attribute| match attribute {
        TcAttribute::Kind(kind) => Some(kind.as_str()),
        _ => None,
    })
}
