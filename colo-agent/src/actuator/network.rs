//! Brings the maps, qdiscs and programs into line with the network plan, in an order with no gap.

use std::collections::BTreeMap;

use anyhow::Result;
use colo_common::kernel::{Congestion, Direction};
use colo_core::{
    model::{Event, Health, State},
    policy::{
        limits::Tenant,
        network::{Plan, PortPlan, Queue, Rates},
    },
};
use netlink_packet_route::tc::TcHandle;

use super::{
    Enforcer,
    datapath::{Datapath, Program},
    hook, qdisc,
};
use crate::{
    api::protocol::Hook,
    kernel::{
        links::{Link, Links},
        tc::Side,
        traffic::Totals,
    },
};

const BPF_FIX: &str =
    "run as root, on Linux 6.1 or later with CONFIG_BPF_SYSCALL and CONFIG_NET_CLS_BPF";
const SOCKETS_FIX: &str = "run as root, on Linux 6.1 or later with CONFIG_CGROUP_BPF";
const FQ_FIX: &str = "install the kernel's sch_fq module, then run `colo reload`";

/// How pacing a port went.
#[derive(Clone, Debug)]
pub(crate) struct PortOutcome {
    pub hook: Option<Hook>,
    pub health: Health,
    /// For what arrives.
    pub incoming: Health,
}

impl Enforcer {
    /// Returns the outcome of each port that the plan paces.
    pub(super) fn apply_network(
        &mut self,
        plan: &Plan,
        links: &Links,
        tenants: &[Tenant],
    ) -> BTreeMap<u32, PortOutcome> {
        if let Some(datapath) = &mut self.datapath {
            datapath.retain_links(|ifindex, direction| plan.paces(ifindex, direction));
        }
        let outcomes = self.pace_all(plan, links, tenants);

        let active = !outcomes.is_empty() || !plan.down.is_empty();
        let receives = |ifindex: &u32| plan.paces(*ifindex, Direction::Ingress);
        let keep = |ifindex, side| match side {
            Side::Ingress if ifindex == hook::NO_DEVICE => links.keys().any(receives),
            Side::Ingress => receives(&ifindex) || (active && plan.enters_by(ifindex)),
            Side::Egress => plan.paces(ifindex, Direction::Egress),
        };
        for detached in hook::detach_others(&mut self.journal, links, keep) {
            let what = match self.note(detached) {
                Some((hook::NO_DEVICE, _)) => "what arrives",
                Some((ifindex, Side::Egress)) if let Some(link) = links.get(&ifindex) => &link.name,
                _ => continue,
            };
            self.log.record(Event::action(format!("stopped pacing {what}")));
        }
        self.release_qdiscs(links, |ifindex| plan.paces(ifindex, Direction::Egress));
        if !active {
            self.datapath = None;
        }
        outcomes
    }

    fn pace_all(
        &mut self,
        plan: &Plan,
        links: &Links,
        tenants: &[Tenant],
    ) -> BTreeMap<u32, PortOutcome> {
        if plan.paced().next().is_none() {
            return BTreeMap::new();
        }
        let in_use = self.datapath.is_some();
        let mut datapath = match self.datapath.take().map_or_else(Datapath::load, Ok) {
            Ok(datapath) => datapath,
            Err(error) => {
                let health = without_bpf(&error);
                let outcome = PortOutcome { hook: None, incoming: health.clone(), health };
                return plan.paced().map(|(index, ..)| (index, outcome.clone())).collect();
            }
        };
        let receives = plan.paced().any(|(_, port, _)| port.incoming.is_some());
        // Before any swap, since loading takes a while.
        let loaded = if receives { datapath.load_ingress() } else { Ok(()) };
        let prepared = plan.paced().map(|(index, port, rates)| {
            (index, self.prepare(&mut datapath, &links[&index], port, rates))
        });
        let prepared: Vec<_> = prepared.collect();
        // Entries before ports: a new egress program must find its flow table already filled. And
        // only if it can follow, since an earlier agent's depends on that agent's entries.
        let mut classifying = Health::ENFORCED;
        let any_ready = prepared.iter().any(|(_, health)| health.is_ok());
        if any_ready && let Err(error) = self.classify(&mut datapath, plan, links, tenants) {
            classifying = Health { state: State::Degraded, ..Health::failed(&error) };
        }
        // The same goes for sockets, whose table the ingress programs read.
        let noting = match loaded {
            Ok(()) if receives && any_ready => datapath
                .on_sockets()
                .and_then(|program| hook::attach_to_sockets(&mut self.journal, program))
                .map_err(|error| Health::failed(&error)),
            loaded => loaded.map_err(|error| without_sockets(&error)),
        };
        let outcomes = prepared.into_iter().map(|(index, health)| {
            let mut attach = |which| self.attach(&mut datapath, which, &links[&index]);
            let attached = health.and_then(|health| Ok(health.or_worse(attach(Program::Egress)?)));
            let hook = attached.is_ok().then(hook::available);
            let health = attached.unwrap_or_else(|error| Health::failed(&error));
            let health = health.or_worse(classifying.clone());
            let incoming = match &noting {
                Ok(()) if hook.is_some() && plan.paces(index, Direction::Ingress) => {
                    attach(Program::Ingress).unwrap_or_else(|error| Health::failed(&error))
                }
                Ok(()) => Health::ENFORCED,
                Err(health) => health.clone(),
            };
            (index, PortOutcome { hook, incoming: incoming.or_worse(health.clone()), health })
        });
        let outcomes = outcomes.collect();
        self.datapath = (in_use || any_ready).then_some(datapath);
        outcomes
    }

    /// Sets up a port's qdisc and its entry in the maps.
    fn prepare(
        &mut self,
        datapath: &mut Datapath,
        link: &Link,
        port: &PortPlan,
        rates: Rates,
    ) -> Result<Health> {
        let mut health = Health::ENFORCED;
        let mut stamps = matches!(port.queue, Queue::Ours | Queue::Theirs);
        let mut inherits = false;
        if port.queue == Queue::Ours {
            match qdisc::set_up(&mut self.journal, &mut self.fq_refused, link) {
                Ok(false) => inherits = true,
                Ok(true) if link.qdiscs.root_is_ours() => inherits = true,
                Ok(true) => self.log.record(
                    Event::action(format!("set up fq on {}", link.name))
                        .because("batch packets wait there for their turn"),
                ),
                Err(error) if self.fq_refused.contains_key(&link.index) => {
                    stamps = false;
                    health = without_fq(&error.to_string());
                }
                Err(error) => return Err(error),
            }
        }
        let how = if stamps || port.queue == Queue::NotYet { "pacing" } else { "policing" };
        for (direction, what, rates) in [
            (Direction::Egress, "batch", Some(rates)),
            (Direction::Ingress, "what batch receives", port.incoming),
        ] {
            if let Some(rates) = rates
                && datapath.set_link(link.index, direction, rates, stamps, inherits)?
                && rates.bounded().is_some()
            {
                self.log.record(Event::action(format!("{how} {what} on {}: {rates}", link.name)));
            }
        }
        Ok(health)
    }

    /// Goes on past a veth that fails, and returns the first failure.
    fn classify(
        &mut self,
        datapath: &mut Datapath,
        plan: &Plan,
        links: &Links,
        tenants: &[Tenant],
    ) -> Result<()> {
        let mut outcome = datapath.set_tenants(tenants, &self.log);
        outcome = outcome.and(datapath.set_tap_owners(&plan.taps));
        let veths = plan.entries.iter().map(|index| (&links[index], Program::Classify));
        for (link, program) in veths.chain(plan.taps.keys().map(|it| (&links[it], Program::Tap))) {
            // A container that has just ended is no problem.
            let attached =
                hook::attach(&mut self.journal, datapath, program, link).and_then(|it| {
                    anyhow::ensure!(
                        it.first,
                        "another's tc filter runs first there, and may take it"
                    );
                    Ok(())
                });
            if let Err(error) = attached
                && nix::net::if_::if_nametoindex(link.name.as_str()).is_ok()
            {
                outcome = outcome.and(Err(
                    error.context(format!("cannot classify what enters by {}", link.name))
                ));
            }
        }
        outcome
    }

    fn attach(&mut self, datapath: &mut Datapath, which: Program, link: &Link) -> Result<Health> {
        let attached = hook::attach(&mut self.journal, datapath, which, link)?;
        if attached.changed {
            let side = if which.side() == Side::Egress { "egress" } else { "ingress" };
            self.log.record(Event::action(format!("attached the {side} program to {}", link.name)));
        }
        if attached.first {
            return Ok(Health::ENFORCED);
        }
        let reason = "a tc filter of another kind runs before Colo's, and may end the chain";
        Ok(Health::degraded(reason, "give that filter a priority above 1"))
    }

    fn release_qdiscs(&mut self, links: &Links, paces: impl Fn(u32) -> bool) {
        let mut stuck = Vec::new();
        for link in links.values().filter(|link| link.qdiscs.root_is_ours() && !paces(link.index)) {
            let outcome = qdisc::put_back(&mut self.journal, link);
            if self.note(outcome).is_some() {
                self.log
                    .record(Event::action(format!("put the default qdisc back on {}", link.name)));
            } else {
                stuck.push(link.index);
            }
        }
        let returned = qdisc::return_default(&mut self.journal);
        self.note(returned);
        let needed = |ifindex: &u32| paces(*ifindex) || stuck.contains(ifindex);
        if !self.journal.originals().qdiscs.keys().all(needed) {
            self.journal.forget(|originals| originals.qdiscs.retain(|ifindex, _| needed(ifindex)));
        }
        self.fq_refused.retain(|ifindex, _| paces(*ifindex));
    }

    /// Tells the packet path of new workloads without looking at the devices.
    pub(super) fn set_tenants(&mut self, tenants: &[Tenant]) -> Result<()> {
        self.datapath.as_mut().map_or(Ok(()), |datapath| datapath.set_tenants(tenants, &self.log))
    }

    pub(super) fn replaced_qdisc(&self, ifindex: u32) -> Option<String> {
        qdisc::replaced(&self.journal, ifindex).map(Into::into)
    }

    pub(super) fn traffic(&mut self) -> Totals {
        self.datapath.as_mut().map_or_else(Totals::new, |datapath| {
            datapath.flush_log();
            datapath.totals()
        })
    }

    pub(super) fn congestion(&self) -> Congestion {
        self.datapath.as_ref().map(Datapath::congestion).unwrap_or_default()
    }

    pub(super) fn link_traffic(&self) -> Totals {
        self.datapath.as_ref().map(Datapath::link_totals).unwrap_or_default()
    }
}

/// Whether a program on a device takes the place that its `ingress` qdisc would need.
pub(crate) fn needs_clsact() -> bool {
    hook::available() == Hook::Clsact
}

fn without_bpf(error: &anyhow::Error) -> Health {
    Health::unsupported(format!("{error:#}"), BPF_FIX)
}

fn without_fq(cause: &str) -> Health {
    Health::degraded(format!("{cause}, so batch is policed by drops"), FQ_FIX)
}

fn without_sockets(error: &anyhow::Error) -> Health {
    Health::unsupported(format!("{error:#}"), SOCKETS_FIX)
}

/// Whether the programs for egress load, those for ingress, and whether fq exists. Tried for real,
/// in a namespace of its own.
pub(crate) fn probe_network() -> [Health; 3] {
    let mut datapath = Datapath::load();
    let programs = match (&datapath, hook::available()) {
        (Ok(_), Hook::Tcx) => Health::enforced("the programs load, and attach by tcx"),
        (Ok(_), Hook::Clsact) => Health::enforced("the programs load, and attach by clsact"),
        (Err(error), _) => without_bpf(error),
    };
    let ingress = match datapath.as_mut().map(Datapath::load_ingress) {
        Ok(Err(error)) => without_sockets(&error),
        _ => programs.clone(),
    };
    // A namespace belongs to a thread, and ends with it.
    let fq = std::thread::spawn(|| {
        const LOOPBACK: u32 = 1;
        if let Err(error) = nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNET) {
            let reason = format!("cannot make a network namespace to try it in: {error}");
            return Health::degraded(reason, "run this as root");
        }
        qdisc::add_fq(LOOPBACK, TcHandle::ROOT, 0, false)
            .map_or_else(|error| without_fq(&qdisc::explain(&error)), |()| Health::ENFORCED)
    });
    [programs, ingress, fq.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))]
}
