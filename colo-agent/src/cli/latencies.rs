//! The table of request latency in `colo status`.

use std::cmp::Reverse;

use colo_common::units::format_latency;
use colo_core::model::{State, latency::Latency};

use super::page::{
    Column::{Left, Right},
    Page, or_dash,
};
use super::status::short_name;
use crate::api::protocol::{Status, WorkloadStatus};

const MAX_ROWS: usize = 20;

/// The workloads that have requests or an objective: those with one first, and then the busiest.
pub(super) fn services(status: &Status) -> Vec<(&WorkloadStatus, Latency)> {
    let all =
        status.workloads.iter().map(|workload| (workload, workload.latency.unwrap_or_default()));
    let mut services: Vec<_> = all
        .filter(|(it, latency)| it.objective.is_some() || latency.requests + latency.untimed > 0)
        .collect();
    services.sort_by_key(|(it, latency)| (it.objective.is_none(), Reverse(latency.requests)));
    services
}

/// Requests a second, p50 and p99, and a remark.
pub(super) fn cells(workload: &WorkloadStatus, latency: Latency) -> [String; 4] {
    let remark = match (latency.not_measured, workload.objective) {
        (Some(why), _) => format!("not measured: {why}"),
        (None, Some(objective)) => format!("objective {}", objective.state),
        (None, None) => String::new(),
    };
    let rate = workload.latency.map(|latency| format!("{:.1}", latency.per_second()));
    let [p50, p99] = [latency.p50_ns, latency.p99_ns].map(|ns| or_dash(ns.map(format_latency)));
    [or_dash(rate), p50, p99, remark]
}

pub(super) fn table(page: &mut Page, status: &Status) {
    let services = services(status);
    let rows = services.iter().take(MAX_ROWS).map(|(workload, latency)| {
        let [rate, p50, p99, remark] = cells(workload, *latency);
        [short_name(workload), rate, p50, p99, remark]
    });
    page.table(
        "Requests, in the last minute:",
        [Left("SERVICE"), Right("A SECOND"), Right("P50"), Right("P99"), Left("")],
        rows,
    );
    if services.len() > MAX_ROWS {
        page.line(&format!("{} more are in `colo status --json`.", services.len() - MAX_ROWS));
    }
    if status.hides_latency
        && status
            .features
            .iter()
            .any(|feature| feature.name == "latency" && feature.health.state <= State::Degraded)
    {
        page.gap();
        page.line("Request latency is shown only to root and the group colo.");
    }
}
