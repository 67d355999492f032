//! Runs a simulation of a policy. Policies are private to the agent, so each is one of its unit tests.

use std::{path::PathBuf, process::Stdio};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::host;

/// Builds the agent's unit tests, for a simulation that must run where cargo cannot.
pub fn program() -> Result<PathBuf> {
    let mut cargo = host::cargo();
    cargo.args(["test", "--workspace", "--lib", "--no-run"]).stderr(Stdio::inherit());
    let text = host::output(cargo.arg("--message-format=json-render-diagnostics"))?;
    let messages = text.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let mut agents = messages.filter(|it| it["target"]["name"] == "colo_agent");
    let program = agents.find_map(|it| it["executable"].as_str().map(PathBuf::from));
    program.context("cargo has built no unit tests of the agent")
}

/// Returns the figures of each seed.
pub fn run<T: DeserializeOwned>(test: &str, seeds: usize) -> Result<Vec<T>> {
    let mut cargo = host::cargo();
    cargo.args(["test", "--workspace", "--lib", "--quiet", test, "--", "--nocapture"]);
    // It prints its figures even when it then fails, and the table shows the miss.
    let output = cargo.env("COLO_SEEDS", seeds.to_string()).stderr(Stdio::inherit()).output()?;
    let text = String::from_utf8_lossy(&output.stdout);
    let json = text.lines().find_map(|line| line.strip_prefix("figures: "));
    Ok(serde_json::from_str(json.with_context(|| format!("{test} printed no figures:\n{text}"))?)?)
}
