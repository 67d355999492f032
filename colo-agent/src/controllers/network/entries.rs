//! The devices by which workloads' packets enter this namespace, and what cannot be told apart.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    time::{Duration, Instant},
};

use colo_core::{
    model::{Cgroup, Health},
    policy::{limits::Tenant, network::Plan},
};

use crate::{
    actuator,
    kernel::{
        links::{Kind, Links},
        senders,
    },
};

/// Longer than a chain of CNI plugins takes over a new veth.
const CNI_TIME: Duration = Duration::from_secs(60);
/// Reading descriptors is slow, and links can change often.
const RESCAN: Duration = Duration::from_secs(4);

#[derive(Default)]
pub(super) struct Entries {
    /// By interface index: when each veth may get a clsact. `None` before the first look.
    due: Option<BTreeMap<u32, Instant>>,
    /// By cgroup id, with when that was read.
    open: BTreeMap<u64, (Instant, senders::OpenDevices)>,
    /// Whether some veth has yet to get its program.
    pub is_waiting: bool,
    /// By direction: why some traffic that should be held passes for online.
    pub unseen: [Option<Health>; 2],
}

impl Entries {
    /// `root` is where cgroup v2 is mounted.
    pub(super) fn complete(
        &mut self,
        plan: &mut Plan,
        links: &Links,
        tenants: &[Tenant],
        root: &Path,
    ) {
        let cgroup = |it: &Tenant| Some(Cgroup { dir: root.join(&it.path), id: it.id? });
        let held = tenants.iter().filter(|it| it.is_held() && !plan.ports.is_empty());
        let held: Vec<_> = held.filter_map(|it| Some((it.path.as_str(), cgroup(it)?))).collect();
        if actuator::needs_clsact() {
            self.leave_new_veths(plan, links, &held);
        }
        self.unseen = [None, None];
        let has = |kind| links.values().any(|link| link.kind == kind);
        if has(Kind::OpenVswitch) && !held.is_empty() && !plan.entries.is_empty() {
            self.unseen[0] = Some(Health::degraded(
                "Open vSwitch can clear a packet's flow hash, and a container's then passes for online",
                "run batch in the host's network, or off Open vSwitch",
            ));
        }
        let mut earlier = std::mem::take(&mut self.open);
        if !has(Kind::Tap) && !senders::has_bypass() {
            return;
        }
        // Parents come first, so the innermost workload ends as the owner.
        for (path, cgroup) in held {
            let known = earlier.remove(&cgroup.id).filter(|(at, _)| at.elapsed() < RESCAN);
            let fresh = || (Instant::now(), senders::open_devices(&cgroup));
            let (_, open) = self.open.entry(cgroup.id).or_insert(known.unwrap_or_else(fresh));
            let taps =
                links.values().filter(|it| it.kind == Kind::Tap && open.taps.contains(&it.name));
            for tap in taps.filter(|it| !plan.ports.contains_key(&it.index)) {
                plan.taps.insert(tap.index, cgroup.id);
                self.unseen[1] = Some(Health::degraded(
                    format!("what {path} receives through {} passes for online", tap.name),
                    "limit that at the tap, with tc",
                ));
            }
            if let Some(device) = open.bypass {
                let why = format!("{path} uses {device}, and that traffic cannot be told apart");
                let health = Health::degraded(why, "give it a veth or a tap, or a NIC of its own");
                self.unseen = [Some(health.clone()), Some(health)];
            }
        }
    }

    /// Before Linux 6.6 a clsact would make the CNI bandwidth plugin fail to add its `ingress`
    /// qdisc, and with it the pod. A namespace that has a process is past its plugins.
    fn leave_new_veths(&mut self, plan: &mut Plan, links: &Links, held: &[(&str, Cgroup)]) {
        let now = Instant::now();
        let wait = if self.due.is_some() { CNI_TIME } else { Duration::ZERO };
        let due = self.due.get_or_insert_default();
        due.retain(|index, _| links.contains_key(index));
        let veths = links.values().filter(|link| link.kind == Kind::Veth);
        let mut new: Vec<_> = veths
            .filter(|it| now < *due.entry(it.index).or_insert(now + wait))
            .filter(|it| {
                it.qdiscs.filter_hook.as_deref() != Some("clsact")
                    && plan.entries.contains(&it.index)
            })
            .collect();
        if !new.is_empty() {
            let used: BTreeSet<_> =
                held.iter().flat_map(|(_, it)| senders::namespaces(it)).collect();
            new.retain(|link| link.namespace.is_none_or(|id| !used.contains(&id)));
        }
        self.is_waiting = !new.is_empty();
        new.iter().for_each(|link| _ = plan.entries.remove(&link.index));
    }
}
