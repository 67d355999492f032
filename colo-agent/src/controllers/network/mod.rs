//! Paces what batch sends and receives, and holds workloads to their own limits.

mod capacity;
mod entries;
mod reports;
mod tenants;

pub(super) use self::tenants::Tenants;

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::Result;
use colo_common::kernel::Direction::{self, Egress, Ingress};
use colo_core::{
    config::Config,
    model::{BATCH_SLICE, Event, Feature, FeatureName, Health, Overrides, State},
    policy::{
        limits::{self, Tenant},
        network::{self, Needs, Plan},
    },
};

use super::{NetworkReport, SlowNews};
use crate::{
    actuator::{Kind, Lasting, LastingPlan, Pacing, SlowOutcome, probe_network},
    api::protocol::LinkReport,
    controllers::{Controller, Slow, SlowReport, Status, Survey, Tick},
    input::Input,
    kernel::{
        links::{self, Change, Hardware, Links},
        routes::Routes,
    },
};

/// How often routes are read for the changes that are not followed.
const ROUTES: Duration = Duration::from_secs(120);

#[derive(Default)]
pub(super) struct Network {
    routes: Routes,
    /// When they were read. `None` if they have changed since.
    routes_read: Option<Instant>,
    /// As of the last plan: the count of configs, and what there was to hold back.
    reloads: u64,
    needs: Option<Needs>,
    /// Why no link is looked at, if none is.
    inactive: Option<Health>,
    /// Why what arrives is left alone, if it is.
    ingress_off: Option<Health>,
    /// The links of a plan that is being applied.
    planned: Option<Vec<(Option<u32>, LinkReport)>>,
    /// By direction: why some traffic that should be held passes for online.
    unseen: Vec<Health>,
    warnings: Vec<String>,
    entries: entries::Entries,
    capacities: capacity::Capacities,
}

impl Controller<Slow> for Network {
    const FEATURES: &[&str] = &["network", "ingress"];
    const SWITCH: Option<FeatureName> = Some(FeatureName::Network);
    const NEEDS_BATCH: bool = false;

    fn probe(survey: &Survey) -> Vec<Feature> {
        let [programs, ingress, fq] = match nix::unistd::geteuid().is_root() {
            true => probe_network(),
            false => [(); 3].map(|()| Survey::untried()),
        };
        let has_v2 = survey.hierarchies.unified.is_some();
        let [programs, ingress] =
            [programs, ingress].map(|health| if has_v2 { health } else { network::no_cgroup_v2() });
        let ([of_links, of_arrivals], links) = self::survey(&survey.config, &survey.overrides)
            .unwrap_or_else(|error| {
                let health = Health::unsupported(format!("{error:#}"), "allow netlink sockets");
                ([health.clone(), health], Vec::new())
            });
        let mut checks = vec![
            Feature::new("network", of_links.or_worse(programs.clone()).or_worse(fq.clone())),
            Feature::new("network: bpf", programs),
            Feature::new("network: fq", fq.clone()),
        ];
        for link in links {
            let capacity = link.capacity_bps.filter(|_| link.health.state == State::Enforced);
            let health = capacity
                .map_or(link.health, |bps| Health::enforced(colo_common::units::format_bps(bps)));
            checks.push(Feature::new(format!("network: {}", link.name), health));
        }
        checks.push(Feature::new("ingress", of_arrivals.or_worse(ingress).or_worse(fq)));
        checks
    }

    /// Most ticks find nothing new, and then read nothing.
    fn is_due(&self, _: &Tick<Slow>) -> bool {
        true
    }

    fn plan(&mut self, tick: &mut Tick<Slow>, plan: &mut LastingPlan) {
        let (input, news) = (tick.input, &tick.news);
        let (needs, inactive, ingress_off) = needs(input, news);
        if std::mem::replace(&mut self.reloads, news.reloads) != news.reloads {
            self.routes = Routes::default();
        }
        let learnt = self.capacities.learnt();
        if let Some((rates, congestion)) = news.traffic {
            let is_limited = news
                .tenants
                .iter()
                .any(|tenant| tenant.level.is_some() && tenant.rate(Egress).is_some());
            self.capacities.observe(rates, *congestion, is_limited);
        }
        let is_new_need =
            self.needs.replace(needs) != Some(needs) || tick.actuator.has_untold_tenants;
        if is_new_need || news.network == Some(Change::DefaultRoute) {
            self.routes_read = None;
        }
        let is_new = is_new_need
            || news.network.is_some()
            || inactive.is_some() && inactive != self.inactive;
        plan.push(if is_new || self.entries.is_waiting || self.capacities.learnt() != learnt {
            (self.inactive, self.ingress_off) = (inactive, ingress_off);
            // With no picture of the devices, what is in place stays in place.
            self.pacing(tick, needs).map_or_else(
                |error| {
                    self.inactive = Some(Health::failed(&error));
                    Lasting::Unchanged(Kind::Pacing)
                },
                Lasting::Pacing,
            )
        } else if news.are_tenants_new {
            Lasting::Unchanged(Kind::Pacing)
        } else {
            return plan.push(Lasting::Unchanged(Kind::Pacing));
        });
        self.unseen = Direction::BOTH.map(|direction| self.unseen(news.tenants, direction)).into();
    }

    fn stand_down(&mut self, _: &mut Tick<Slow>, _: &mut LastingPlan) {
        let routes = std::mem::take(&mut self.routes);
        *self =
            Self { routes, reloads: self.reloads, planned: Some(Vec::new()), ..Self::default() };
    }

    fn report(&mut self, outcome: &SlowOutcome, report: &mut SlowReport) -> Status {
        if let Some(mut links) = self.planned.take() {
            for (index, link) in &mut links {
                let Some((port, replaced)) =
                    index.and_then(|index| outcome.ports.get(&index)).cloned()
                else {
                    continue;
                };
                (link.attach, link.replaced_qdisc) = (port.hook, replaced);
                link.health = link.health.clone().or_worse(port.health);
                if let Some(ingress) = &mut link.ingress {
                    ingress.health = ingress.health.clone().or_worse(port.incoming);
                }
            }
            report.network = NetworkReport { links, is_learning: self.capacities.is_learning() };
        }
        let links = || report.network.links.iter().map(|(_, link)| link);
        let egress = self.inactive.clone().unwrap_or_else(|| reports::egress_health(links()));
        let ingress_off = self.inactive.clone().or(self.ingress_off.clone());
        let ingress = ingress_off.unwrap_or_else(|| reports::ingress_health(links()));
        let unseen = self.unseen.iter().cloned().chain(std::iter::repeat(Health::ENFORCED));
        let health =
            [egress, ingress].into_iter().zip(unseen).map(|(own, unseen)| own.or_worse(unseen));
        Status { health: health.collect(), warnings: self.warnings.clone(), ..Status::default() }
    }
}

impl Network {
    fn pacing(&mut self, tick: &Tick<Slow>, needs: Needs) -> Result<Pacing> {
        let (Input { config, hierarchies, .. }, SlowNews { overrides, tenants, .. }) =
            (tick.input, tick.news);
        let (links, mut plan) = if self.inactive.is_some() {
            (links::read()?, Plan::default())
        } else {
            self.routes_read.take_if(|at| at.elapsed() > ROUTES);
            let routes = (&mut self.routes, self.routes_read.is_some());
            let surveyed =
                survey_and_plan(config, overrides, needs, routes, &self.capacities.learnt())?;
            self.routes_read.get_or_insert_with(Instant::now);
            surveyed
        };
        if let Some(root) = &hierarchies.unified {
            self.entries.complete(&mut plan, &links, tenants, root);
        }
        self.capacities.follow(&plan);
        let reports = self.planned.insert(reports::of_links(&plan, &links));
        let named = [&config.network.links, &config.ingress.links, &overrides.links];
        let named =
            named.into_iter().flat_map(|links| links.keys()).filter(|_| self.inactive.is_none());
        self.warnings = named.filter_map(|name| reports::unused(name, reports)).collect();
        let directions = Direction::BOTH.into_iter().filter(|direction| self.is_on(*direction));
        let limits = directions.flat_map(|direction| {
            tenants.iter().filter_map(move |tenant| {
                let (name, rate) = (limits::name(direction), tenant.own_rate(direction)?);
                Some(
                    Event::action(format!("would set its {name} limit to {rate}"))
                        .about(&tenant.path),
                )
            })
        });
        Ok(Pacing { plan, links, tenants: tenants.to_vec(), limits: limits.collect() })
    }

    fn is_on(&self, direction: Direction) -> bool {
        self.inactive.is_none() && (direction == Egress || self.ingress_off.is_none())
    }

    /// Degraded if some workload's packets should be held, and cannot be told from online ones.
    fn unseen(&self, tenants: &[Tenant], direction: Direction) -> Health {
        let held = |it: &&Tenant| it.level.is_some() || it.rate(direction).is_some();
        let unseen = tenants.iter().filter(held).find(|tenant| tenant.id.is_none());
        let elsewhere =
            self.entries.unseen[direction as usize].clone().filter(|_| self.is_on(direction));
        unseen.map_or(elsewhere.unwrap_or(Health::ENFORCED), |Tenant { path, .. }| {
            Health::degraded(
                format!("{path} exists only on cgroup v1, so its packets pass for online"),
                "put its processes in a cgroup v2 of the same path too, or use `colo run`",
            )
        })
    }
}

/// What there is to hold back, why no link is to be looked at, and why what arrives is left alone.
/// Once a job has run, pacing stays, since each change of qdisc drops what is queued.
fn needs(input: &Input, news: &SlowNews) -> (Needs, Option<Health>, Option<Health>) {
    let batch = input.no_batch.is_none() || news.has_run_jobs;
    let batch_exists = news.inventory.batch().any(|(workload, _)| workload.path != BATCH_SLICE);
    let limits = Direction::BOTH.map(|direction| has_limits(&input.config, news, direction));
    let unneeded = |is_limited: bool| input.no_batch.clone().filter(|_| !batch && !is_limited);
    let ingress_off = input
        .switched_off
        .get(&FeatureName::Ingress)
        .cloned()
        .or(unneeded(limits[Ingress as usize]));
    let needs = Needs { batch, batch_exists, ingress: ingress_off.is_none(), limits };
    let no_v2 = input.hierarchies.unified.is_none().then(network::no_cgroup_v2);
    (needs, unneeded(limits[Egress as usize] || needs.ingress).or(no_v2), ingress_off)
}

/// Whether any limit is asked for, even if its cgroup is yet to come.
fn has_limits(config: &Config, news: &SlowNews, direction: Direction) -> bool {
    let of_workloads = news.inventory.workloads.iter().map(|workload| workload.options);
    let mut options = config.workloads.iter().map(|rule| rule.options).chain(of_workloads);
    options.any(|options| options.limit(direction).is_some())
        || news.overrides.caps.values().any(|caps| caps.rate(direction).is_some())
}

/// How well batch would be paced, by [`Direction`], and on which links. Changes nothing.
pub(crate) fn survey(
    config: &Config,
    overrides: &Overrides,
) -> Result<([Health; 2], Vec<LinkReport>)> {
    let (links, plan) = survey_and_plan(
        config,
        overrides,
        Needs::BATCH,
        (&mut <_>::default(), false),
        &BTreeMap::new(),
    )?;
    let all: Vec<_> = reports::of_links(&plan, &links).into_iter().map(|(_, it)| it).collect();
    Ok(([reports::egress_health(all.iter()), reports::ingress_health(all.iter())], all))
}

fn survey_and_plan(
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
