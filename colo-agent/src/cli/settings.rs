//! What `colo check` shows: a config file as the agent understands it.

use std::collections::BTreeMap;

use colo_core::config::{Config, Limits, WorkloadOptions};

use super::page::{
    Column::{Left, Right},
    Page, or_dash,
};

/// Spells out what each link inherits and every default that does not depend on the machine.
pub(super) fn with_defaults(mut config: Config) -> Config {
    spell_out(&mut config.network.limits, &mut config.network.links);
    spell_out(&mut config.ingress.limits, &mut config.ingress.links);
    config
}

fn spell_out(general: &mut Limits, links: &mut BTreeMap<String, Limits>) {
    let shared = *general;
    for limits in links.values_mut().chain([general]) {
        let merged = limits.or(shared);
        let (floor, ceiling) = (merged.floor(), merged.ceiling());
        let floor = if floor.exceeds(ceiling, merged.capacity) { ceiling } else { floor };
        *limits = Limits { batch_min: Some(floor), batch_max: Some(ceiling), ..merged };
    }
}

/// `verdict` says which files were read.
pub(super) fn view(verdict: &str, config: &Config) -> Page {
    let Config { network, workloads, warnings, .. } = config;
    let switch = |enabled| if enabled { "enabled" } else { "off" };
    let interfaces = match &network.interfaces {
        Some(names) => names.join(", "),
        None => "those that carry a default route".to_owned(),
    };

    let mut page = Page::default();
    page.line(verdict);
    page.gap();

    page.line(&format!("network:     {}", switch(network.enabled)));
    page.line(&format!("interfaces:  {interfaces}"));

    let rest = if network.links.is_empty() { "(all)" } else { "(others)" };
    let links = network.links.iter().map(|(name, limits)| (name.as_str(), limits));
    page.table(
        "Limits on each link:",
        [Left("LINK"), Right("CAPACITY"), Right("BATCH MIN"), Right("BATCH MAX")],
        links.chain([(rest, &network.limits)]).map(|(name, limits)| {
            [
                name.to_owned(),
                limits.capacity.map_or_else(|| "link speed".to_owned(), |rate| rate.to_string()),
                limits.floor().to_string(),
                limits.ceiling().to_string(),
            ]
        }),
    );
    let sections = serde_json::to_value(config).unwrap_or_default();
    let sections = sections.as_object().into_iter().flatten();
    page.table(
        "Other settings:",
        [Left("SECTION"), Left("SETTINGS")],
        sections
            .filter(|(name, keys)| *name != "network" && keys.is_object())
            .map(|(name, keys)| [name.clone(), assignments(keys)]),
    );
    page.table(
        "Rules, of which the first that matches wins:",
        [Right("LINE"), Left("RULE"), Left("CLASS"), Right("LEVEL"), Left("OTHER KEYS")],
        workloads.iter().map(|rule| {
            [
                format!(
                    "{}{}",
                    String::from_iter(rule.file.iter().map(|file| format!("{file}:"))),
                    rule.line
                ),
                rule.selector.to_string(),
                rule.class.to_string(),
                or_dash(rule.batch_level()),
                other_keys(rule.options),
            ]
        }),
    );
    if workloads.is_empty() {
        page.gap();
        page.line("No [[workload]] rules. Batch is what runs in colo.slice, what `colo class set` names, and batch pods.");
    }
    let selectors: Vec<_> = config.nodes.iter().map(ToString::to_string).collect();
    page.list("Kubernetes nodes with settings of their own:", &selectors);
    page.list("Warnings:", warnings);
    page
}

/// In JSON a rate is a bare number, which the file would refuse.
fn other_keys(options: WorkloadOptions) -> String {
    let mut keys = serde_json::to_value(options).unwrap_or_default();
    for (key, rate) in [("egress", options.egress), ("ingress", options.ingress)] {
        keys[key] = rate.map(|rate| rate.to_string()).into();
    }
    assignments(&keys)
}

fn assignments(keys: &serde_json::Value) -> String {
    let keys = keys.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    keys.map(|(key, value)| format!("{key} = {value}")).collect::<Vec<_>>().join(", ")
}

#[test]
fn a_rules_rate_is_shown_with_its_unit() {
    let options = WorkloadOptions {
        egress: "2Mbit".parse().ok(),
        pause: Some(false),
        ..WorkloadOptions::default()
    };
    let shown = other_keys(options);
    let rule =
        format!("[[workload]]\nunit = 'a.service'\nlevel = 1\n{}", shown.replace(", ", "\n"));
    assert_eq!(Config::parse_for(&rule, None).unwrap().workloads[0].options, options, "{shown}");
}
