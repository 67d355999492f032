//! The alerts and the dashboard, against what a real agent and extender serve. The story of a real
//! node lends them its cluster.

mod prometheus;

use std::{fs, thread, time::Duration};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

pub(super) use self::prometheus::Prometheus;
use self::prometheus::{lint, promtool};
use super::{root, wait_for};
use crate::fixture::http;

const ALERTS: &str = "deploy/prometheus/alerts.yaml";
const ALERT_TESTS: &str = "deploy/prometheus/alerts.test.yaml";
const DASHBOARD: &str = "deploy/grafana/colo.json";

fn each_alert_fires_on_bad_data_and_not_on_healthy_data() -> Result<()> {
    promtool(&["check", "rules", ALERTS])?.success()?;
    promtool(&["test", "rules", ALERT_TESTS])?.success()?;
    let (rules, tests, manual) = (read(ALERTS)?, read(ALERT_TESTS)?, read("docs/metrics.md")?);
    let names: Vec<_> =
        rules.lines().filter_map(|it| it.trim().strip_prefix("- alert: ")).collect();
    for name in &names {
        for case in ["fires", "is quiet"] {
            ensure!(tests.contains(&format!("{name} {case}\n")), "no test that {name} {case}");
        }
        ensure!(manual.contains(&format!("| `{name}` |")), "the manual lacks {name}");
    }
    ensure!(manual.matches("| `Colo").count() == names.len(), "the manual has other alerts");
    Ok(())
}
crate::cluster_test!(each_alert_fires_on_bad_data_and_not_on_healthy_data);

fn read(path: &str) -> Result<String> {
    fs::read_to_string(root().join(path)).with_context(|| format!("cannot read {path}"))
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

pub(super) fn page_is_well_formed(address: &str) -> Result<()> {
    lint(&http::get(address, "/metrics")?)?.success().map(drop)
}

/// `stir` is to give the extender something to answer, and online work something to do.
pub(super) fn dashboard_has_data(
    prometheus: &Prometheus,
    agent: &str,
    stir: impl Fn() -> Result<()>,
) -> Result<()> {
    let dashboard: Value = serde_json::from_str(&read(DASHBOARD)?)?;
    let mut empty = Vec::new();
    for target in list(&dashboard["panels"]).flat_map(|panel| list(&panel["targets"])) {
        let query = target["expr"].as_str().context("a panel has no query")?;
        empty.push(query.replace("$__rate_interval", "1m").replace("$instance", agent));
    }
    ensure!(!empty.is_empty(), "the dashboard has no queries");
    ensure!(prometheus.query("colo_no_such_metric")?.is_empty(), "anything has data");
    let waited = wait_for("every query has data", 30, || {
        stir()?;
        thread::sleep(Duration::from_millis(500));
        empty.retain(|query| !prometheus.query(query).is_ok_and(|it| !it.is_empty()));
        Ok(empty.is_empty())
    });
    waited.with_context(|| format!("these have none:\n{}", empty.join("\n")))
}

/// Each of their selectors, with its labels, finds a series, and each rule can be evaluated.
pub(super) fn alerts_have_data(prometheus: &Prometheus) -> Result<()> {
    let loaded = prometheus.api("rules")?;
    let rules: Vec<_> = list(&loaded["groups"]).flat_map(|it| list(&it["rules"])).collect();
    ensure!(!rules.is_empty(), "no rules are loaded");
    for rule in rules {
        let query = rule["query"].as_str().context("a rule has no query")?;
        prometheus.query(query)?;
        ensure!(selectors(query).next().is_some(), "{query} is not about Colo");
        for selector in selectors(query) {
            ensure!(!prometheus.query(selector)?.is_empty(), "{} lacks {selector}", rule["name"]);
        }
    }
    Ok(())
}

fn selectors(query: &str) -> impl Iterator<Item = &str> {
    query.match_indices("colo_").map(|(start, _)| {
        let rest = &query[start..];
        let name =
            rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(rest.len());
        let labels = rest.find('}').filter(|_| rest[name..].starts_with('{'));
        &rest[..labels.map_or(name, |end| end + 1)]
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_selector_keeps_its_own_labels() {
        let found: Vec<_> =
            super::selectors("rate(colo_a[5m]) > colo_b{c=\"d\"} + colo_e").collect();
        assert_eq!(found, ["colo_a", "colo_b{c=\"d\"}", "colo_e"]);
    }
}
