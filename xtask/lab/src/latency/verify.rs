//! `colo verify` on a service whose slowdown is known.

use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::work::{ADDRESS, Load, Work, start_server};
use crate::fixture::{Actor, Agent, Cgroup};

/// A service that batch slows by a set amount, and its clients.
pub(super) struct Site {
    pub clients: Actor<Vec<(Duration, Duration)>>,
    _server: Actor<()>,
    pub online: Cgroup,
    pub batch: Cgroup,
    pub elsewhere: Cgroup,
}

impl Site {
    pub(super) fn new(slowdown: f64, load: Load) -> Result<Self> {
        let [online, batch, elsewhere] =
            ["web.service", "job", "clients"].map(|name| Cgroup::with_weight(name, 100));
        let (online, batch, elsewhere) = (online?, batch?, elsewhere?);
        let _server =
            start_server(&online, ADDRESS, Work::Sleep { batch: batch.path(), slowdown })?;
        Ok(Self { clients: load.start(&elsewhere)?, _server, online, batch, elsewhere })
    }
}

/// The estimate and the interval of a slowdown.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Interval {
    pub estimate: f64,
    pub low: f64,
    pub high: f64,
}

/// At p50 and at p99.
pub fn measure((seed, slowdown, seconds): (u64, f64, u32)) -> Result<[Interval; 2]> {
    let site = Site::new(slowdown, Load { seed, per_second: 600, drift: 0.3, ..Load::STEADY })?;
    let agent = Agent::start_settled(&site.batch.batch_rule())?;
    let report = agent.json(&format!("verify --for {seconds}s web"))?;
    let at =
        |percentile: &str| Interval::deserialize(&report["services"][0][percentile]["slowdown"]);
    Ok([at("p50")?, at("p99")?])
}
crate::scenario!(measure);
