//! One pass over the network, and what it leaves to report.

mod capacity;
mod entries;
mod reports;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::Result;
use colo_common::{
    kernel::Direction::{self, Egress, Ingress},
    units::{Class, Rate},
};
use colo_core::{
    config::Config,
    model::{BATCH_SLICE, Event, FeatureName, Health, Overrides, Traffic},
    policy::{
        limits::{self, Tenant},
        network::{self, Needs, Plan},
    },
};

use super::engine::Engine;
use crate::{
    actuator::Enforcer,
    api::protocol::{IngressReport, LinkReport, NetReport, WorkloadTraffic},
    kernel::{
        links::{self, Change, Hardware, Links},
        routes::Routes,
        traffic::{Meter, Subject, Totals},
        usage::Paced,
    },
};

/// How often routes are read for the changes that are not followed.
const ROUTES: Duration = Duration::from_secs(120);

#[derive(Default)]
pub(super) struct Network {
    pub routes: Routes,
    /// `None` if they have changed since.
    routes_read: Option<Instant>,
    pub tenants: Vec<Tenant>,
    /// Why no link is looked at, if none is.
    inactive: Option<Health>,
    /// Why what arrives is left alone, if it is.
    ingress_off: Option<Health>,
    /// By interface index, where there is a device. Their traffic is filled in when asked for.
    links: Vec<(Option<u32>, LinkReport)>,
    pub warnings: Vec<String>,
    intentions: Vec<Event>,
    meter: Meter,
    entries: entries::Entries,
    capacities: capacity::Capacities,
}

impl Network {
    pub(super) fn health(&self) -> Health {
        let of_links = || reports::egress_health(self.links.iter().map(|(_, link)| link));
        self.inactive.clone().unwrap_or_else(of_links).or_worse(self.unseen(Egress))
    }

    pub(super) fn ingress_health(&self) -> Health {
        let of_links = || reports::ingress_health(self.links.iter().map(|(_, link)| link));
        let off = self.inactive.as_ref().or(self.ingress_off.as_ref());
        off.cloned().unwrap_or_else(of_links).or_worse(self.unseen(Ingress))
    }

    /// Degraded if some workload's packets should be held, and cannot be told from online ones.
    fn unseen(&self, direction: Direction) -> Health {
        let held = |it: &&Tenant| it.level.is_some() || it.rate(direction).is_some();
        let unseen = self.tenants.iter().filter(held).find(|tenant| tenant.id.is_none());
        let is_on = self.inactive.is_none() && (direction == Egress || self.ingress_off.is_none());
        let elsewhere = self.entries.unseen[direction as usize].clone().filter(|_| is_on);
        unseen.map_or(elsewhere.unwrap_or(Health::ENFORCED), |Tenant { path, .. }| {
            Health::degraded(
                format!("{path} exists only on cgroup v1, so its packets pass for online"),
                "put its processes in a cgroup v2 of the same path too, or use `colo run`",
            )
        })
    }

    pub(super) fn awaits_veths(&self) -> bool {
        self.entries.is_waiting
    }

    pub(super) fn intentions(&self) -> impl Iterator<Item = Event> {
        let of_limits = self.tenants.iter().flat_map(move |tenant| {
            Direction::BOTH.into_iter().filter_map(move |direction| {
                let is_on =
                    self.inactive.is_none() && (direction == Egress || self.ingress_off.is_none());
                let rate = tenant.own_rate(direction).filter(|_| is_on)?;
                let message = format!("would set its {} limit to {rate}", limits::name(direction));
                Some(Event::action(message).about(&tenant.path))
            })
        });
        self.intentions.iter().cloned().chain(of_limits)
    }
}

impl Engine {
    /// Whether there is batch to pace, and whether any has a cgroup yet. Once a job has run, pacing
    /// stays, since each change of qdisc drops what is queued.
    pub(super) fn network_batch(&self) -> (bool, bool) {
        let exists = self.inventory.batch().any(|(it, _)| it.path != BATCH_SLICE);
        (self.armed || self.last_job.is_some(), exists)
    }

    pub(super) fn reconcile_network(&mut self, change: Change) {
        let limits = Direction::BOTH.map(|direction| self.has_limits(direction));
        let (batch, batch_exists) = self.network_batch();
        let why_off = |feature, enabled, limited| match limited || batch {
            true => self.why_switched_off(feature, enabled),
            false => self.why_off(feature, enabled),
        };
        let ingress_off =
            why_off(FeatureName::Ingress, self.config.ingress.enabled, limits[Ingress as usize]);
        let needs = Needs { batch, batch_exists, ingress: ingress_off.is_none(), limits };
        let limited = limits[Egress as usize] || needs.ingress;
        let mut inactive = why_off(FeatureName::Network, self.config.network.enabled, limited);
        if inactive.is_none() && self.hierarchies.unified.is_none() {
            inactive = Some(colo_core::policy::network::no_cgroup_v2());
        }
        if change == Change::DefaultRoute {
            self.network.routes_read = None;
        }
        let surveyed = match inactive {
            Some(_) => links::read().map(|links| (links, Plan::default())),
            None => {
                let Network { routes, routes_read, capacities, .. } = &mut self.network;
                routes_read.take_if(|at| at.elapsed() > ROUTES);
                plan(
                    &self.config,
                    &self.overrides,
                    needs,
                    (routes, routes_read.is_some()),
                    &capacities.learnt(),
                )
                .inspect(|_| _ = routes_read.get_or_insert_with(Instant::now))
            }
        };
        // With no picture of the devices, what is in place stays in place.
        let (links, mut plan) = match surveyed {
            Ok(surveyed) => surveyed,
            Err(error) => {
                return self.network.inactive = Some(Health::failed(&error));
            }
        };
        (self.network.inactive, self.network.ingress_off) = (inactive, ingress_off);
        if let Some(root) = &self.hierarchies.unified {
            self.network.entries.complete(&mut plan, &links, &self.network.tenants, root);
        }
        self.network.capacities.follow(&plan);
        self.network.links = reports::of_links(&plan, &links);
        let named = [&self.config.network.links, &self.config.ingress.links, &self.overrides.links];
        let named = named.into_iter().flat_map(|links| links.keys());
        let named = named.filter(|_| self.network.inactive.is_none());
        self.network.warnings =
            named.filter_map(|name| reports::unused(name, &self.network.links)).collect();
        self.network.intentions = intentions(&plan, &links);

        let Some(enforcer) = &mut self.enforcer else { return };
        let mut outcomes = enforcer.apply_network(&plan, &links, &self.network.tenants);
        for (index, report) in &mut self.network.links {
            if let Some(outcome) = index.and_then(|index| outcomes.remove(&index)) {
                report.attach = outcome.hook;
                report.replaced_qdisc = index.and_then(|index| enforcer.replaced_qdisc(index));
                report.health = report.health.clone().or_worse(outcome.health);
                if let Some(ingress) = &mut report.ingress {
                    ingress.health = ingress.health.clone().or_worse(outcome.incoming);
                }
            }
        }
    }

    pub(super) fn sample_traffic(&mut self) {
        let totals = self.enforcer.as_mut().map(Enforcer::traffic).unwrap_or_default();
        self.profiler.set_traffic(Paced::of(&totals, Instant::now()));
        let Network { capacities, meter, tenants, .. } = &mut self.network;
        let before = capacities.learnt();
        if let Some(enforcer) = self.enforcer.as_ref().filter(|_| capacities.is_learning()) {
            let is_limited =
                tenants.iter().any(|it| it.level.is_some() && it.rate(Egress).is_some());
            let rates = meter.rates(Instant::now(), enforcer.link_traffic());
            capacities.observe(&rates, enforcer.congestion(), is_limited);
        }
        meter.sample(Instant::now(), totals);
        if capacities.learnt() != before {
            self.reconcile_network(Change::Device);
        }
    }

    pub(super) fn link_reports(&self) -> Vec<LinkReport> {
        let totals = self.enforcer.as_ref().map(Enforcer::link_traffic).unwrap_or_default();
        self.links_with(&self.network.meter.rates(Instant::now(), totals))
    }

    fn links_with(&self, totals: &Totals) -> Vec<LinkReport> {
        let of = |subject| traffic_of(totals, subject);
        let links = self.network.links.iter().map(|(index, report)| {
            let online = |direction| of(index.map(|index| Subject::LinkOnline(index, direction)));
            let batch = |direction| of(index.map(|index| Subject::LinkBatch(index, direction)));
            LinkReport {
                health: self.in_this_mode(report.health.clone()),
                online: online(Egress),
                batch: batch(Egress),
                ingress: report.ingress.clone().map(|ingress| IngressReport {
                    health: self.in_this_mode(ingress.health),
                    online: online(Ingress),
                    batch: batch(Ingress),
                    ..ingress
                }),
                ..report.clone()
            }
        });
        links.collect()
    }

    pub(super) fn net_report(&mut self) -> NetReport {
        let totals = self.enforcer.as_mut().map(Enforcer::traffic).unwrap_or_default();
        let totals = self.network.meter.rates(Instant::now(), totals);
        let of = |subject| traffic_of(&totals, subject);
        let workloads = self.network.tenants.iter().filter_map(|tenant| {
            let [egress, ingress] = Direction::BOTH
                .map(|direction| of(tenant.id.map(|id| Subject::Workload(id, direction))));
            (tenant.is_held() || egress.packets + ingress.packets > 0).then(|| WorkloadTraffic {
                cgroup: tenant.path.clone(),
                class: if tenant.level.is_some() { Class::Batch } else { Class::Online },
                level: tenant.level,
                egress,
                ingress,
                egress_limit_bps: tenant.rate(Egress).map(Rate::bps),
                ingress_limit_bps: tenant.rate(Ingress).map(Rate::bps),
            })
        });
        NetReport {
            health: self.in_this_mode(self.network.health()),
            ingress: self.in_this_mode(self.network.ingress_health()),
            links: self.links_with(&totals),
            workloads: workloads.collect(),
        }
    }
}

fn traffic_of(totals: &Totals, subject: Option<Subject>) -> Traffic {
    subject.and_then(|subject| totals.get(&subject).copied()).unwrap_or_default()
}

/// How well batch would be paced, by [`Direction`], and on which links. Changes nothing.
pub(crate) fn survey(
    config: &Config,
    overrides: &Overrides,
) -> Result<([Health; 2], Vec<LinkReport>)> {
    let (links, plan) =
        plan(config, overrides, Needs::BATCH, (&mut <_>::default(), false), &BTreeMap::new())?;
    let all: Vec<_> = reports::of_links(&plan, &links).into_iter().map(|(_, it)| it).collect();
    Ok(([reports::egress_health(all.iter()), reports::ingress_health(all.iter())], all))
}

fn plan(
    config: &Config,
    overrides: &Overrides,
    needs: Needs,
    (routes, routes_are_fresh): (&mut Routes, bool),
    learnt: &BTreeMap<u32, u64>,
) -> Result<(Links, Plan)> {
    let links = links::read()?;
    if !routes_are_fresh && config.network.interfaces.is_none() {
        crate::kernel::routes::refresh(routes, &links)?;
    }
    let topology = network::topology(&config.network, &links, routes);
    let hardware = topology
        .ports
        .iter()
        .map(|port| {
            (
                port.index,
                Hardware {
                    learnt: learnt.get(&port.index).copied(),
                    ..links::hardware(&links[&port.index])
                },
            )
        })
        .collect();
    let plan = network::plan(config, overrides, needs, &links, topology, &hardware);
    Ok((links, plan))
}

fn intentions(plan: &Plan, links: &Links) -> Vec<Event> {
    let each = plan.ports.iter().flat_map(|(index, port)| {
        let ways = [("batch", port.rates), ("what batch receives", port.incoming)];
        ways.into_iter().filter_map(|(what, rates)| {
            let rates = rates?.bounded()?;
            Some(Event::action(format!("would pace {what} on {}: {rates}", links[index].name)))
        })
    });
    each.collect()
}
