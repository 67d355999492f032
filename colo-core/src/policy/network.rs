//! Which devices are paced, and how.
//!
//! An uplink is followed down through VLANs, bridges and bonds to its ports: the devices where
//! packets really queue. Each port has its own clock, because a bond hashes each flow to one
//! member, and that member can be full while the bond is not. Rates set for an uplink are split
//! evenly between the members that are sending.

use std::collections::{BTreeMap, BTreeSet};

use colo_common::{
    kernel::Direction,
    units::{Rate, format_bps},
};

use crate::{
    config::{Config, Limits, Network},
    model::{Health, Overrides, State, overrides::shell_word},
    snapshot::{
        links::{Hardware, Kind, Link, Links},
        routes::Routes,
        tc::OUR_HANDLE,
    },
};

/// Drivers whose speed is whatever the hypervisor, or the driver's author, chose to say.
const VIRTUAL_DRIVERS: [&str; 13] = [
    "e1000",
    "ena",
    "gve",
    "hv_netvsc",
    "iavf",
    "ixgbevf",
    "mana",
    "netkit",
    "tun",
    "veth",
    "vif",
    "virtio_net",
    "vmxnet3",
];
/// Deeper than the kernel lets devices be stacked.
const MAX_STACK: u32 = 16;

/// A device that an uplink's packets leave by.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    pub index: u32,
    pub uplink: String,
    /// How many ports share the uplink's rates.
    pub sending: u64,
}

/// The uplinks, resolved.
#[derive(Clone, Debug, Default)]
pub struct Topology {
    pub ports: Vec<Port>,
    /// Uplinks that have no port, and why.
    pub missing: Vec<(String, Health)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rates {
    pub capacity: Option<u64>,
    pub floor: u64,
    pub ceiling: u64,
}

impl Rates {
    /// For a port that is used for something else than holding batch back in this direction.
    const UNBOUNDED: Self = Self { capacity: None, floor: 0, ceiling: Rate::MAX.bps() };

    pub fn bounded(self) -> Option<Self> {
        (self != Self::UNBOUNDED).then_some(self)
    }
}

impl std::fmt::Display for Rates {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let (floor, ceiling) = (format_bps(self.floor), format_bps(self.ceiling));
        match self.capacity {
            Some(capacity) => write!(f, "{floor} to {ceiling} of {}", format_bps(capacity)),
            None => write!(f, "up to {ceiling}"),
        }
    }
}

/// What there is to hold back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Needs {
    pub batch: bool,
    /// Whether any batch workload exists yet, and not only a rule for one.
    pub batch_exists: bool,
    /// Whether what arrives is paced too.
    pub ingress: bool,
    /// By [`Direction`]: whether any workload has a limit of its own.
    pub limits: [bool; 2],
}

impl Needs {
    pub const BATCH: Self =
        Self { batch: true, batch_exists: true, ingress: true, limits: [false; 2] };
}

/// What holds batch packets until their time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Queue {
    /// An fq that Colo sets up.
    Ours,
    /// An fq that the operator set up.
    Theirs,
    /// Nothing. Batch is held by drops and marks alone.
    Police,
    /// The same, while there is nothing to hold: the default qdisc is left until there is.
    NotYet,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PortPlan {
    pub uplink: String,
    /// `None` if it cannot be paced.
    pub rates: Option<Rates>,
    pub queue: Queue,
    /// Whether its capacity is to be learnt.
    pub learns: bool,
    pub health: Health,
    /// As `rates` and `health`, for what arrives. It needs `rates` too, to hold acknowledgements.
    pub incoming: Option<Rates>,
    pub incoming_health: Health,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    /// By interface index.
    pub ports: BTreeMap<u32, PortPlan>,
    /// Ports that are down. They are left as they are, so that a flap changes no qdisc.
    pub down: BTreeMap<u32, String>,
    /// The veths by which containers' packets enter this namespace.
    pub entries: BTreeSet<u32>,
    /// The taps of the workloads that are held back, each with its owner's cgroup id.
    pub taps: BTreeMap<u32, u64>,
    pub missing: Vec<(String, Health)>,
    /// Whether what arrives is paced, wherever it can be.
    pub ingress: bool,
}

impl Plan {
    /// Whether a device is to have, or being down to keep, a program for `direction`.
    pub fn paces(&self, ifindex: u32, direction: Direction) -> bool {
        let (port, down) = (self.ports.get(&ifindex), self.down.contains_key(&ifindex));
        match direction {
            Direction::Egress => down || port.is_some_and(|port| port.rates.is_some()),
            Direction::Ingress => {
                (down && self.ingress) || port.is_some_and(|port| port.incoming.is_some())
            }
        }
    }

    pub fn enters_by(&self, ifindex: u32) -> bool {
        self.entries.contains(&ifindex) || self.taps.contains_key(&ifindex)
    }

    pub fn paced(&self) -> impl Iterator<Item = (u32, &PortPlan, Rates)> {
        self.ports.iter().filter_map(|(index, port)| Some((*index, port, port.rates?)))
    }
}

pub fn topology(config: &Network, links: &Links, routes: &Routes) -> Topology {
    let mut topology = Topology::default();
    let mut uplinks = Vec::new();
    if let Some(names) = &config.interfaces {
        for name in names {
            match links.values().find(|link| link.name == *name) {
                Some(link) => uplinks.push(link),
                None => topology.missing.push((
                    name.clone(),
                    Health::unsupported(
                        "there is no such interface",
                        "check `interfaces` under [network]; it is paced as soon as it appears",
                    ),
                )),
            }
        }
    } else {
        let routed = |table: &BTreeSet<u32>| -> Vec<&Link> {
            table.iter().filter_map(|index| links.get(index)).collect()
        };
        uplinks = routed(&routes.main_table);
        let leads_to = |link: &Link, is_exit: &dyn Fn(&Link) -> bool| {
            ports_of(link, links, MAX_STACK).iter().any(|(port, _)| is_exit(port))
        };
        // Other tables hold second uplinks, but also VPNs' and CNIs' own devices. A veth into
        // another namespace is an uplink where this host is itself a container.
        let is_exit =
            |it: &Link| it.kind == Kind::Nic || (it.kind == Kind::Veth && it.lower.is_none());
        uplinks
            .extend(routed(&routes.other_tables).into_iter().filter(|it| leads_to(it, &is_exit)));
        let is_nic = |it: &Link| it.kind == Kind::Nic;
        uplinks.extend(routed(&routes.any_route).into_iter().filter(|it| leads_to(it, &is_nic)));
        let mut listed = BTreeSet::new();
        uplinks.retain(|link| listed.insert(link.index));
    }
    let mut seen = BTreeSet::new();
    for uplink in uplinks {
        let ports = ports_of(uplink, links, MAX_STACK);
        if ports.is_empty() {
            let health = Health::unsupported(
                "no device was found that its packets leave the host by",
                "name that device in `interfaces` under [network]",
            );
            topology.missing.push((uplink.name.clone(), health));
        }
        let fresh = ports.into_iter().filter(|(port, _)| seen.insert(port.index));
        topology.ports.extend(fresh.map(|(port, sending)| Port {
            index: port.index,
            uplink: uplink.name.clone(),
            sending,
        }));
    }
    topology
}

/// Each port below `link`, with the number that share its load.
fn ports_of<'a>(link: &'a Link, links: &'a Links, depth: u32) -> Vec<(&'a Link, u64)> {
    let Some(depth) = depth.checked_sub(1) else { return Vec::new() };
    let members = || links.values().filter(|member| member.master == Some(link.index));
    match link.kind {
        Kind::Loopback => Vec::new(),
        Kind::Stacked if let Some(lower) = link.lower.and_then(|index| links.get(&index)) => {
            ports_of(lower, links, depth)
        }
        Kind::Bond => {
            let sending = members().filter(|member| member.running && !member.standby).count();
            members().map(|member| (member, sending.max(1) as u64)).collect()
        }
        // A bridge's other members lead to guests on this host, or to tunnels that leave by a NIC.
        Kind::Bridge => members()
            .filter(|member| matches!(member.kind, Kind::Nic | Kind::Bond | Kind::Stacked))
            .flat_map(|member| ports_of(member, links, depth))
            .collect(),
        _ => vec![(link, 1)],
    }
}

/// `hardware` has an entry for each port of `topology`.
pub fn plan(
    config: &Config,
    overrides: &Overrides,
    needs: Needs,
    links: &Links,
    topology: Topology,
    hardware: &BTreeMap<u32, Hardware>,
) -> Plan {
    let mut plan = Plan { missing: topology.missing, ingress: needs.ingress, ..Plan::default() };
    for port in topology.ports {
        let link = &links[&port.index];
        if !link.running {
            plan.down.insert(port.index, port.uplink);
            continue;
        }
        let limits = overrides.limits(&config.network, &port.uplink);
        let hardware = &hardware[&port.index];
        let learns = needs.batch
            && limits.capacity.is_none()
            && VIRTUAL_DRIVERS.contains(&hardware.driver.as_str());
        let clock = |limits, direction: Direction| {
            let for_batch = needs.batch.then(|| rates(&limits, &port, hardware));
            with_limits(for_batch, needs.limits[direction as usize])
        };
        let learnt =
            hardware.learnt.filter(|_| learns).and_then(|it| Rate::from_bps(it * port.sending));
        let (rates, of_rates) = match clock(
            Limits { capacity: limits.capacity.or(learnt), ..limits },
            Direction::Egress,
        ) {
            // Its traffic must be counted, to learn from.
            (None, health) if learns => (Some(Rates::UNBOUNDED), health.into_degraded()),
            (rates, health) if learnt.is_some() && health == Health::ENFORCED => {
                (rates, Health::enforced("its capacity is learnt from batch's TCP"))
            }
            other => other,
        };
        let (incoming, of_incoming) =
            clock(config.ingress.limits(&port.uplink, limits), Direction::Ingress);
        let incoming = incoming.filter(|_| needs.ingress);
        let rates = rates.or(incoming.map(|_| Rates::UNBOUNDED));
        let (queue, of_queue) =
            queue(link, rates.and_then(Rates::bounded).map_or(0, |r| r.ceiling));
        let is_needed =
            needs.batch_exists || needs.limits != [false; 2] || link.qdiscs.root_is_ours();
        let queue = if queue == Queue::Ours && !is_needed { Queue::NotYet } else { queue };
        let mut of_device = Health::ENFORCED;
        if config.network.interfaces.is_none()
            && matches!(link.kind, Kind::Tap | Kind::OpenVswitch | Kind::Other)
        {
            of_device = Health::degraded(
                "it carries the default route but is no NIC, so the NIC below it is not paced",
                "name that NIC in `interfaces` under [network], or this device if it is the limit",
            );
        }
        // Any fq has room for acknowledgements.
        let of_acks = if queue == Queue::Police { of_queue.clone() } else { Health::ENFORCED };
        let incoming_health = of_incoming.or_worse(of_acks).or_worse(of_device.clone());
        let health = of_rates.or_worse(of_queue).or_worse(of_device);
        let planned = PortPlan {
            uplink: port.uplink,
            rates,
            queue,
            learns,
            health,
            incoming,
            incoming_health,
        };
        plan.ports.insert(port.index, planned);
    }
    let is_port = |index: &u32| plan.ports.contains_key(index) || plan.down.contains_key(index);
    let veths = links.values().filter(|link| link.kind == Kind::Veth);
    plan.entries = veths.map(|link| link.index).filter(|index| !is_port(index)).collect();
    plan
}

/// A workload's own limit needs no capacity, so it holds where batch has no clock.
fn with_limits(
    for_batch: Option<(Option<Rates>, Health)>,
    limits: bool,
) -> (Option<Rates>, Health) {
    match for_batch {
        None => (limits.then_some(Rates::UNBOUNDED), Health::ENFORCED),
        Some((None, health)) if limits => {
            let reason = "its capacity is unknown, so workloads keep to their own limits but batch \
                          does not yield";
            let health = Health { state: State::Degraded, reason: Some(reason.into()), ..health };
            (Some(Rates::UNBOUNDED), health)
        }
        Some(for_batch) => for_batch,
    }
}

fn rates(limits: &Limits, port: &Port, hardware: &Hardware) -> (Option<Rates>, Health) {
    let reported = hardware.speed.and_then(|speed| Rate::from_bps(speed * port.sending));
    let capacity = limits.capacity.or(reported);
    let set_capacity = format!(
        "set `capacity` under [network] to what the link really carries, or run \
         `colo net set {} --capacity RATE`",
        shell_word(&port.uplink)
    );
    let Some(ceiling) = limits.ceiling().of(capacity) else {
        return (None, Health::unsupported("its capacity is unknown", set_capacity));
    };
    let floor = limits.floor().of(capacity).unwrap_or(0);
    let health = if capacity.is_none() {
        let reason = "its capacity is unknown, so batch keeps to batch_max but does not yield";
        Health::degraded(reason, set_capacity)
    } else if limits.capacity.is_none() && VIRTUAL_DRIVERS.contains(&hardware.driver.as_str()) {
        let speed = format_bps(hardware.speed.unwrap_or(0));
        let reason =
            format!("it is virtual ({}), so its speed of {speed} may be fiction", hardware.driver);
        Health::degraded(reason, set_capacity)
    } else if limits.batch_min.is_some() && floor > ceiling {
        Health::degraded(
            format!("batch_min comes to {}, above batch_max, which wins", format_bps(floor)),
            "lower batch_min, or raise batch_max",
        )
    } else {
        Health::ENFORCED
    };
    let rates = Rates {
        capacity: capacity.map(|capacity| capacity.bps() / port.sending),
        floor: floor.min(ceiling) / port.sending,
        ceiling: ceiling / port.sending,
    };
    (Some(rates), health)
}

fn queue(link: &Link, ceiling: u64) -> (Queue, Health) {
    let qdiscs = &link.qdiscs;
    let leaves = qdiscs.leaves();
    let all_fq = !leaves.is_empty() && leaves.iter().all(|leaf| leaf.kind == "fq");
    // Only the kernel's defaults have no handle. Anything else, someone chose.
    let mut chosen = leaves.iter().filter(|leaf| leaf.kind != "fq").chain(&qdiscs.root);
    match chosen.find(|qdisc| ![0, OUR_HANDLE].contains(&qdisc.handle)) {
        None => (Queue::Ours, Health::ENFORCED),
        Some(_) if all_fq => {
            // Full-size packets in the longest horizon, of 8 ms.
            let needed = ceiling / (1500 * 8) / 125;
            let limit = leaves.iter().filter_map(|leaf| leaf.flow_limit).min();
            let health = limit.filter(|limit| u64::from(*limit) < needed).map(|limit| {
                Health::degraded(
                    format!(
                        "its own fq holds {limit} packets a flow, and drops batch's beyond that"
                    ),
                    format!("give that fq `flow_limit {needed} orphan_mask 16777215`"),
                )
            });
            (Queue::Theirs, health.unwrap_or(Health::ENFORCED))
        }
        Some(theirs) => {
            let reason = format!(
                "it has its own {} qdisc, which ignores departure times, so batch is policed by \
                 drops",
                theirs.kind
            );
            let name = shell_word(&link.name);
            let fix = format!("use fq there, or let Colo set it up: tc qdisc del dev {name} root");
            (Queue::Police, Health::degraded(reason, fix))
        }
    }
}

pub fn no_cgroup_v2() -> Health {
    Health::unsupported(
        "cgroup v2 is not mounted, and packets are classified by it",
        "boot with systemd.unified_cgroup_hierarchy=1, or mount cgroup2 at /sys/fs/cgroup/unified",
    )
}

#[cfg(test)]
mod tests;
