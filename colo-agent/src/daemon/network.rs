//! One pass over the network, and what it leaves to report.

use std::{collections::BTreeSet, time::Instant};

use anyhow::Result;

use super::engine::Engine;
use crate::{
    config,
    enforce::Enforcer,
    overrides::Overrides,
    policy::network::{self, Plan},
    report::{
        api::{FeatureName, Health, LinkReport, NetReport, State, Traffic, WorkloadTraffic},
        events::Event,
    },
    sense::{
        links::{self, Change, DefaultRoutes, Hardware, Links},
        traffic::{Meter, Subject},
    },
};

#[derive(Default)]
pub(super) struct Network {
    pub routes: DefaultRoutes,
    routes_are_fresh: bool,
    /// A batch workload whose packets cannot be told from online ones.
    unseen: Option<String>,
    /// Why no link is looked at, if none is.
    inactive: Option<Health>,
    /// By interface index, where there is a device. Their traffic is filled in when asked for.
    links: Vec<(Option<u32>, LinkReport)>,
    pub warnings: Vec<String>,
    intentions: Vec<Event>,
    meter: Meter,
}

impl Network {
    pub(super) fn health(&self) -> Health {
        let of_links = || summarise(self.links.iter().map(|(_, link)| link));
        let unseen = self.unseen.as_ref().map_or(Health::ENFORCED, |path| {
            Health::degraded(
                format!("{path} exists only on cgroup v1, so its packets pass for online"),
                "put its processes in a cgroup v2 of the same path too, or use `colo run`",
            )
        });
        self.inactive.clone().unwrap_or_else(of_links).or_worse(unseen)
    }

    pub(super) fn intentions(&self) -> impl Iterator<Item = Event> {
        self.intentions.iter().cloned()
    }
}

impl Engine {
    pub(super) fn reconcile_network(&mut self, change: Change) {
        let mut inactive = self.why_off(FeatureName::Network, self.config.network.enabled);
        if inactive.is_none() && self.hierarchies.unified.is_none() {
            inactive = Some(crate::doctor::no_cgroup_v2());
        }
        if change == Change::DefaultRoute {
            self.network.routes_are_fresh = false;
        }
        let surveyed = match inactive {
            Some(_) => links::read().map(|links| (links, Plan::default())),
            None => {
                let Network { routes, routes_are_fresh, .. } = &mut self.network;
                plan(&self.config.network, &self.overrides, routes, *routes_are_fresh)
                    .inspect(|_| *routes_are_fresh = true)
            }
        };
        // With no picture of the devices, what is in place stays in place.
        let (links, plan) = match surveyed {
            Ok(surveyed) => surveyed,
            Err(error) => {
                return self.network.inactive = Some(Health::failed(&error));
            }
        };
        self.network.inactive = inactive;
        let unseen = self.inventory.batch().find(|(workload, _)| workload.id.is_none());
        self.network.unseen = unseen.map(|(workload, _)| workload.path.clone());
        self.network.links = reports(&plan, &links);
        let named = self.config.network.links.keys().chain(self.overrides.links.keys());
        let named = named.filter(|_| self.network.inactive.is_none());
        self.network.warnings =
            named.filter_map(|name| unused(name, &self.network.links)).collect();
        self.network.intentions = plan
            .paced()
            .map(|(index, _, rates)| {
                Event::action(format!("would pace batch on {}: {rates}", links[&index].name))
            })
            .collect();

        let Some(enforcer) = &mut self.enforcer else { return };
        let mut outcomes = enforcer.apply_network(&plan, &links, &self.inventory.workloads);
        for (index, report) in &mut self.network.links {
            if let Some(outcome) = index.and_then(|index| outcomes.remove(&index)) {
                report.attach = outcome.hook;
                report.health = report.health.clone().or_worse(outcome.health);
            }
        }
    }

    pub(super) fn sample_traffic(&mut self) {
        let totals = self.enforcer.as_mut().map(Enforcer::traffic).unwrap_or_default();
        self.network.meter.sample(Instant::now(), totals);
    }

    pub(super) fn net_report(&mut self) -> NetReport {
        let totals = self.enforcer.as_mut().map(Enforcer::traffic).unwrap_or_default();
        let totals = self.network.meter.rates(Instant::now(), totals);
        let of = |subject: Option<Subject>| {
            subject.and_then(|subject| totals.get(&subject).copied()).unwrap_or_default()
        };
        let links = self.network.links.iter().map(|(index, report)| LinkReport {
            health: self.in_this_mode(report.health.clone()),
            online: of(index.map(Subject::LinkOnline)),
            batch: of(index.map(Subject::LinkBatch)),
            ..report.clone()
        });
        let workloads = self.inventory.workloads.iter().map(|workload| WorkloadTraffic {
            cgroup: workload.path.clone(),
            class: workload.class(),
            level: workload.level,
            egress: of(workload.id.map(Subject::Workload)),
        });
        NetReport {
            health: self.in_this_mode(self.network.health()),
            links: links.collect(),
            workloads: workloads
                .filter(|row| row.level.is_some() || row.egress.packets > 0)
                .collect(),
        }
    }
}

/// What would be paced under `config`, and how well. Changes nothing.
pub(crate) fn survey(
    config: &config::Network,
    overrides: &Overrides,
) -> Result<(Health, Vec<LinkReport>)> {
    let (links, plan) = plan(config, overrides, &mut DefaultRoutes::default(), false)?;
    let reports: Vec<_> = reports(&plan, &links).into_iter().map(|(_, report)| report).collect();
    Ok((summarise(reports.iter()), reports))
}

fn plan(
    config: &config::Network,
    overrides: &Overrides,
    routes: &mut DefaultRoutes,
    routes_are_fresh: bool,
) -> Result<(Links, Plan)> {
    let links = links::read()?;
    if !routes_are_fresh && config.interfaces.is_none() {
        routes.refresh(&links)?;
    }
    let topology = network::topology(config, &links, routes);
    let hardware = topology
        .ports
        .iter()
        .map(|port| (port.index, Hardware::read(&links[&port.index])))
        .collect();
    let plan = network::plan(config, overrides, &links, topology, &hardware);
    Ok((links, plan))
}

fn reports(plan: &Plan, links: &Links) -> Vec<(Option<u32>, LinkReport)> {
    let report = |name: &str, uplink: &str, health: &Health| LinkReport {
        name: name.into(),
        uplink: uplink.into(),
        health: health.clone(),
        attach: None,
        capacity_bps: None,
        batch_min_bps: None,
        batch_max_bps: None,
        online: Traffic::default(),
        batch: Traffic::default(),
    };
    let ports = plan.ports.iter().map(|(index, port)| {
        let report = LinkReport {
            capacity_bps: port.rates.and_then(|rates| rates.capacity),
            batch_min_bps: port.rates.map(|rates| rates.floor),
            batch_max_bps: port.rates.map(|rates| rates.ceiling),
            ..report(&links[index].name, &port.uplink, &port.health)
        };
        (Some(*index), report)
    });
    let down = Health::off("it is down", "none is needed: it is paced as soon as it is up");
    let down = plan
        .down
        .iter()
        .map(|(index, uplink)| (Some(*index), report(&links[index].name, uplink, &down)));
    let missing = plan.missing.iter().map(|(name, health)| (None, report(name, name, health)));
    ports.chain(down).chain(missing).collect()
}

/// The warning for limits that are set for `name`, if no port takes its limits from that name.
fn unused(name: &str, links: &[(Option<u32>, LinkReport)]) -> Option<String> {
    let uplinks: BTreeSet<_> = links.iter().map(|(_, link)| link.uplink.as_str()).collect();
    (!uplinks.contains(name)).then(|| {
        format!(
            "the limits for {name} are not in use: set them for an uplink ({}), or name {name} \
             first in `interfaces` under [network]",
            Vec::from_iter(uplinks).join(", ")
        )
    })
}

fn summarise<'a>(links: impl Iterator<Item = &'a LinkReport>) -> Health {
    let (down, up): (Vec<_>, Vec<_>) = links.partition(|link| link.health.state == State::Off);
    if !up.is_empty() {
        let names: Vec<_> = up.iter().map(|link| link.name.as_str()).collect();
        Health::of_parts(up.iter().map(|link| (link.name.as_str(), &link.health)))
            .unwrap_or_else(|| Health::enforced(format!("on {}", names.join(", "))))
    } else if down.is_empty() {
        Health::unsupported(
            "no interface carries a default route",
            "name the uplink in `interfaces` under [network]",
        )
    } else {
        Health::off("every uplink is down", "none is needed: each is paced as soon as it is up")
    }
}
