//! A real Prometheus, with the shipped rules, on the sandbox's loopback.

use std::{fs::File, process::Command};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::ALERTS;
use crate::{
    cluster::{Daemon, root, scratch, wait_for, write},
    fixture::{Output, http},
};

const LISTEN: &str = "127.0.0.1:9090";

pub struct Prometheus {
    _daemon: Daemon,
}

impl Prometheus {
    /// Returns once every target has been scraped.
    pub fn start(targets: &[&str], token: &str) -> Result<Self> {
        let config = json!({
            "global": {"scrape_interval": "2s", "evaluation_interval": "2s"},
            "rule_files": [root().join(ALERTS)],
            "scrape_configs": [{"job_name": "any", "authorization": {"credentials": token}, "static_configs": [{"targets": targets}]}],
        });
        let mut command = Command::new("prometheus");
        command.arg("--config.file").arg(write("prometheus.yaml", &config.to_string())?);
        command.arg("--storage.tsdb.path").arg(scratch("prometheus"));
        let daemon = Daemon::start("prometheus", command.args(["--web.listen-address", LISTEN]))?;
        wait_for("Prometheus is ready", 30, || {
            daemon.check().map(|()| http::get(LISTEN, "/-/ready").is_ok())
        })?;
        let prometheus = Self { _daemon: daemon };
        wait_for("every target is up", 30, || {
            Ok(prometheus.query("up == 1")?.len() == targets.len())
        })?;
        Ok(prometheus)
    }

    pub fn api(&self, path: &str) -> Result<Value> {
        let answer = http::get(LISTEN, &format!("/api/v1/{path}"))?;
        Ok(serde_json::from_str::<Value>(&answer)?["data"].take())
    }

    /// The values that a graph could draw.
    pub fn query(&self, query: &str) -> Result<Vec<f64>> {
        let escaped = query.bytes().map(|byte| format!("%{byte:02x}")).collect::<Vec<_>>().concat();
        let data = self.api(&format!("query?query={escaped}")).context(query.to_owned())?;
        let series = data["result"].as_array().into_iter().flatten();
        let values = series.filter_map(|it| it["value"][1].as_str()?.parse::<f64>().ok());
        Ok(values.filter(|it| it.is_finite()).collect())
    }
}

pub fn promtool(args: &[&str]) -> Result<Output> {
    Output::of(Command::new("promtool").args(args).current_dir(root()))
}

pub fn lint(page: &str) -> Result<Output> {
    let page = File::open(write("metrics.txt", page)?)?;
    Output::of(Command::new("promtool").args(["check", "metrics"]).stdin(page))
}
