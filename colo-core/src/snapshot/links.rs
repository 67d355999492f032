//! Network devices, and how they are stacked.

use std::collections::BTreeMap;

use super::tc;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    /// Hardware, or a paravirtual NIC.
    #[default]
    Nic,
    Loopback,
    /// One end of a veth or netkit pair, the other usually in a container.
    Veth,
    /// A tap or tun, which a process such as a virtual machine writes to.
    Tap,
    OpenVswitch,
    Bond,
    Bridge,
    /// Sends through one device below it: a VLAN, macvlan or the like.
    Stacked,
    Other,
}

#[derive(Clone, Debug, Default)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub kind: Kind,
    /// Up, with a carrier and a qdisc.
    pub running: bool,
    pub tx_queues: u32,
    /// The device below it, if that is in this namespace.
    pub lower: Option<u32>,
    /// The id of the namespace that its peer or lower device is in, if that is another.
    pub namespace: Option<i32>,
    /// The bond or bridge that it is a member of.
    pub master: Option<u32>,
    /// A bond member that is not sending now.
    pub standby: bool,
    pub qdiscs: tc::Qdiscs,
}

/// What the driver says of a device.
#[derive(Clone, Debug, Default)]
pub struct Hardware {
    pub speed: Option<u64>,
    pub driver: String,
    /// What it has been seen to carry out at most, in bits a second. No driver says this.
    pub learnt: Option<u64>,
}

/// By interface index.
pub type Links = BTreeMap<u32, Link>;
