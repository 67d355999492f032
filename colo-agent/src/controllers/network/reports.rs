//! What a plan comes to for each link, and for the features as wholes.

use std::collections::BTreeSet;

use colo_core::{
    model::{Health, State, Traffic},
    policy::network::{Plan, Rates},
};

use crate::{
    api::protocol::{IngressReport, LinkReport},
    kernel::links::Links,
};

/// Each with its interface index, where there is a device.
pub(super) fn of_links(plan: &Plan, links: &Links) -> Vec<(Option<u32>, LinkReport)> {
    let incoming = |rates: Option<Rates>, health: &Health| {
        let rates = rates.and_then(Rates::bounded);
        IngressReport {
            health: health.clone(),
            capacity_bps: rates.and_then(|rates| rates.capacity),
            batch_min_bps: rates.map(|rates| rates.floor),
            batch_max_bps: rates.map(|rates| rates.ceiling),
            online: Traffic::default(),
            batch: Traffic::default(),
        }
    };
    let report = |name: &str, uplink: &str, health: &Health| LinkReport {
        name: name.into(),
        uplink: uplink.into(),
        health: health.clone(),
        attach: None,
        replaced_qdisc: None,
        capacity_bps: None,
        batch_min_bps: None,
        batch_max_bps: None,
        online: Traffic::default(),
        batch: Traffic::default(),
        ingress: plan.ingress.then(|| incoming(None, health)),
    };
    let ports = plan.ports.iter().map(|(index, port)| {
        let rates = port.rates.and_then(Rates::bounded);
        let report = LinkReport {
            capacity_bps: rates.and_then(|rates| rates.capacity),
            batch_min_bps: rates.map(|rates| rates.floor),
            batch_max_bps: rates.map(|rates| rates.ceiling),
            ingress: plan.ingress.then(|| incoming(port.incoming, &port.incoming_health)),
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
pub(super) fn unused(name: &str, links: &[(Option<u32>, LinkReport)]) -> Option<String> {
    let uplinks: BTreeSet<_> = links.iter().map(|(_, link)| link.uplink.as_str()).collect();
    (!uplinks.contains(name)).then(|| {
        format!(
            "the limits for {name} are not in use: set them for an uplink ({}), or name {name} \
             first in `interfaces` under [network]",
            Vec::from_iter(uplinks).join(", ")
        )
    })
}

pub(super) fn egress_health<'a>(links: impl Iterator<Item = &'a LinkReport>) -> Health {
    let links: Vec<_> = links.collect();
    let mut health = summarise(links.iter().map(|link| (link.name.as_str(), &link.health)));
    let replaced: BTreeSet<_> =
        links.iter().filter_map(|it| it.replaced_qdisc.as_deref()).collect();
    if let Some(reason) = health.reason.as_mut().filter(|_| !replaced.is_empty()) {
        *reason += &format!("; fq has replaced {}", Vec::from_iter(replaced).join(" and "));
    }
    health
}

pub(super) fn ingress_health<'a>(links: impl Iterator<Item = &'a LinkReport>) -> Health {
    summarise(links.filter_map(|link| Some((link.name.as_str(), &link.ingress.as_ref()?.health))))
}

fn summarise<'a>(links: impl Iterator<Item = (&'a str, &'a Health)>) -> Health {
    let (down, up): (Vec<_>, Vec<_>) = links.partition(|(_, health)| health.state == State::Off);
    if !up.is_empty() {
        let names: Vec<_> = up.iter().map(|(name, _)| *name).collect();
        Health::of_parts(up.into_iter())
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
