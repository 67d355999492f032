//! `colo status`: a verdict, and then only what needs a look, unless all is asked for.

use colo_common::units::Class;
use colo_core::model::{BATCH_SLICE, Feature, State, Throttled, latency::Standing, names};

use super::{
    page::{
        Column::{Left, Right},
        Page, or_dash, period, shorten,
    },
    views::{explain, features},
};
use crate::api::protocol::{Mode, Status, WorkloadStatus};

/// How many batch workloads, and how many measures, the short form lists.
const FEW: usize = 10;
/// The features that watch, and restrain nothing by themselves.
const OBSERVERS: [&str; 4] = ["forecast", "metrics", "latency", "kubernetes"];

/// What the agent does, in a word or two.
pub(super) fn activity(status: &Status) -> &'static str {
    let is_enforcing = |feature: &Feature| {
        feature.health.state <= State::Degraded && !OBSERVERS.contains(&feature.name.as_str())
    };
    if status.mode == Mode::DryRun {
        "dry run"
    } else if status.overrides.iter().any(|command| command == "colo off") {
        "off"
    } else if status.features.iter().any(is_enforcing) {
        "enforcing"
    } else {
        "only watching"
    }
}

pub(super) fn short_name(workload: &WorkloadStatus) -> String {
    shorten(&names::short(&workload.cgroup, workload.name.as_deref()), 26)
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The batch slice is a workload too, but no work.
fn batch(status: &Status) -> Vec<&WorkloadStatus> {
    status
        .workloads
        .iter()
        .filter(|workload| workload.class == Class::Batch && workload.cgroup != BATCH_SLICE)
        .collect()
}

fn verdict(page: &mut Page, status: &Status) {
    let (batch, online) =
        (batch(status), status.workloads.iter().filter(|workload| workload.class == Class::Online));
    let workloads =
        format!("{} batch, {}", batch.len(), count(online.clone().count(), "online workload"));
    page.line(&match activity(status) {
        "off" => "Colo is off, and protects nothing until `colo on`.".into(),
        "dry run" => format!("Colo is in a dry run, and changes nothing: {workloads}."),
        activity => format!("Colo is {activity}: {workloads}."),
    });
    let is_missed = |workload: &&WorkloadStatus| {
        workload.objective.is_some_and(|objective| {
            matches!(objective.state, Standing::Searching | Standing::AtFloor | Standing::NotBatch)
        })
    };
    let names = |workloads: Vec<&WorkloadStatus>| {
        let more = workloads
            .len()
            .checked_sub(3)
            .filter(|more| *more > 0)
            .map(|more| format!("{more} more"));
        Vec::from_iter(workloads.into_iter().take(3).map(short_name).chain(more)).join(", ")
    };
    let degraded = status.features.iter().filter(|feature| feature.health.state == State::Degraded);
    let troubles = [
        ("Missing an objective", names(online.clone().filter(is_missed).collect())),
        (
            "Waiting behind batch now",
            names(online.filter(|workload| !workload.behind.is_empty()).collect()),
        ),
        ("Degraded", Vec::from_iter(degraded.map(|feature| feature.name.as_str())).join(", ")),
        (
            "Warnings",
            String::from_iter(
                (!status.warnings.is_empty()).then(|| format!("{}, below", status.warnings.len())),
            ),
        ),
    ];
    let troubles = Vec::from_iter(troubles.iter().filter(|(_, which)| !which.is_empty()));
    troubles.iter().for_each(|(what, which)| page.line(&format!("{what}: {which}.")));
    if troubles.is_empty() && activity(status) == "enforcing" {
        page.line("Nothing needs attention.");
    }
    if batch.is_empty() && activity(status) != "off" {
        page.line("No batch is running. Try `sudo colo suggest`, or `colo run -- COMMAND`.");
    }
}

fn features_in_short(page: &mut Page, status: &Status) {
    let of = |state| status.features.iter().filter(move |feature| feature.health.state == state);
    of(State::Degraded).for_each(|feature| explain(page, &feature.name, &feature.health));
    let states =
        [State::Enforced, State::Unsupported, State::Off].into_iter().filter_map(|state| {
            let names = Vec::from_iter(of(state).map(|feature| feature.name.as_str()));
            (!names.is_empty()).then(|| format!("{}: {}", state.as_str(), names.join(", ")))
        });
    page.list("Features (`colo status --verbose` has reasons and fixes):", &Vec::from_iter(states));
}

pub(super) fn view(status: &Status, is_verbose: bool) -> Page {
    let (mut page, most) = (Page::default(), if is_verbose { usize::MAX } else { FEW });
    verdict(&mut page, status);
    page.list("Warnings:", &status.warnings);
    if is_verbose {
        features(
            &mut page,
            &format!("Features of colo-agent {}, pid {}:", status.version, status.pid),
            &status.features,
            State::as_str,
        );
    } else {
        features_in_short(&mut page, status);
    }
    let batch = batch(status);
    let rows = batch.iter().take(most).map(|workload| {
        let cpu = or_dash(workload.cpu.as_ref().map(|cpu| cpu.state.as_str()));
        [short_name(workload), or_dash(workload.level), cpu, or_dash(workload.source.as_ref())]
    });
    page.table(
        "Batch workloads:",
        [Left("NAME"), Right("LEVEL"), Left("CPU"), Left("MADE BATCH BY")],
        rows,
    );
    if batch.len() > most {
        page.line(&format!("{} more are in `colo status --verbose`.", batch.len() - most));
    }
    let measures = status.workloads.iter().filter(|workload| !workload.measures.is_empty());
    let measures = measures
        .map(|workload| format!("{}: {}", short_name(workload), workload.measures.join("; ")));
    let title =
        if status.mode == Mode::DryRun { "Colo would have:" } else { "For the moment, Colo has:" };
    page.list(title, &Vec::from_iter(measures.take(most)));
    super::latencies::table(&mut page, status);
    super::delays::table(&mut page, status, is_verbose);
    page.list("Run-time changes, which outrank the config:", &status.overrides);
    if is_verbose {
        details(&mut page, status);
    }
    page
}

fn details(page: &mut Page, status: &Status) {
    for (workload, cpu) in
        batch(status).into_iter().filter_map(|workload| Some((workload, workload.cpu.as_ref()?)))
    {
        explain(page, &format!("CPU priority of {}", short_name(workload)), cpu);
    }
    let throttled = status.workloads.iter().filter_map(|workload| {
        let Throttled { periods, total_ns } = workload.throttled?;
        Some(format!(
            "{}: {}, in {periods} periods",
            short_name(workload),
            period(total_ns as f64 / 1e9)
        ))
    });
    page.list(
        "Throttled by a CPU quota, since the scheduler was loaded:",
        &Vec::from_iter(throttled),
    );
    let rows = status.workloads.iter().map(|workload| {
        [short_name(workload), workload.class.to_string(), workload.cgroup.clone()]
    });
    page.table("All workloads:", [Left("NAME"), Left("CLASS"), Left("CGROUP")], rows);
}
