//! The agent's reports, laid out for people.

use colo_common::units::Class;
use colo_core::model::{Feature, Health, State, Throttled};

use super::page::{
    Column::{Left, Right},
    Page, or_dash,
};
use crate::api::protocol::{Diagnosis, Mode, Restored, Status, WorkloadStatus};

pub(super) fn status(status: &Status) -> Page {
    let mut page = Page::default();
    let mode = match status.mode {
        Mode::Enforcing => "enforcing",
        Mode::DryRun => "dry-run (nothing is changed)",
    };
    page.line(&format!("colo-agent {}, pid {}, {mode}", status.version, status.pid));
    features(&mut page, "FEATURE", &status.features, State::as_str);

    let (batch, online): (Vec<_>, Vec<_>) =
        status.workloads.iter().partition(|workload| workload.class == Class::Batch);
    page.table(
        [Left("BATCH WORKLOAD"), Right("LEVEL"), Left("CPU"), Left("SOURCE")],
        batch.iter().map(|workload| {
            [
                workload_name(workload),
                or_dash(workload.level),
                or_dash(workload.cpu.as_ref().map(|cpu| cpu.state.as_str())),
                or_dash(workload.source.as_ref()),
            ]
        }),
    );
    page.gap();
    page.line(&format!("Workloads: {} batch, {} online.", batch.len(), online.len()));
    if batch.is_empty() {
        page.line(
            "To add one, use `colo run -- COMMAND`, `colo class set` or a [[workload]] rule.",
        );
    }
    for workload in batch {
        if let Some(cpu) = &workload.cpu {
            explain(&mut page, &format!("CPU priority of {}", workload_name(workload)), cpu);
        }
    }
    let measures = status.workloads.iter().flat_map(|workload| {
        workload.measures.iter().map(|measure| format!("{}: {measure}", workload.cgroup))
    });
    let title =
        if status.mode == Mode::DryRun { "Colo would have:" } else { "For the moment, Colo has:" };
    page.list(title, &measures.collect::<Vec<_>>());
    let throttled = status.workloads.iter().filter_map(|workload| {
        let Throttled { periods, total_ns } = workload.throttled?;
        Some(format!(
            "{}: {:.1} s, in {periods} periods",
            workload_name(workload),
            total_ns as f64 / 1e9
        ))
    });
    page.list(
        "Throttled by a CPU quota, since the scheduler was loaded:",
        &throttled.collect::<Vec<_>>(),
    );
    super::latencies::table(&mut page, status);
    super::delays::table(&mut page, &status.workloads);
    page.list("Run-time changes, which outrank the config:", &status.overrides);
    page.list("Warnings:", &status.warnings);
    page
}

/// A container's cgroup is named after its id, which tells a person nothing.
fn workload_name(WorkloadStatus { name, cgroup, .. }: &WorkloadStatus) -> String {
    name.as_ref().map_or_else(|| cgroup.clone(), |name| format!("{name} ({cgroup})"))
}

pub(super) fn diagnosis(diagnosis: &Diagnosis) -> Page {
    let mut page = Page::default();
    // The doctor enforces nothing: it says what would work.
    let word = |state: State| if state == State::Enforced { "ok" } else { state.as_str() };
    features(&mut page, "CHECK", &diagnosis.checks, word);
    page
}

fn features(
    page: &mut Page,
    heading: &'static str,
    features: &[Feature],
    word: fn(State) -> &'static str,
) {
    let rows = features.iter().flat_map(|Feature { name, health }| {
        let reason = health.reason.clone().unwrap_or_default();
        let fix =
            health.fix.iter().map(|fix| [String::new(), String::new(), format!("fix: {fix}")]);
        std::iter::once([name.clone(), word(health.state).to_owned(), reason]).chain(fix)
    });
    page.table([Left(heading), Left("STATE"), Left("DETAIL")], rows);
}

/// Says why `subject` is not enforced and what to do, if it is not.
pub(super) fn explain(page: &mut Page, subject: &str, health: &Health) {
    if health.state != State::Enforced {
        let fix = health.fix.iter().map(|fix| format!("fix: {fix}"));
        let lines: Vec<_> = health.reason.iter().cloned().chain(fix).collect();
        page.list(&format!("{subject} is {}:", health.state.as_str()), &lines);
    }
}

pub(super) fn restored(restored: &Restored) -> Page {
    let mut page = Page::default();
    if restored.undone.is_empty() && restored.problems.is_empty() {
        page.line("Nothing to restore.");
    }
    page.list("Undone:", &restored.undone);
    page.list("Problems:", &restored.problems);
    page
}
