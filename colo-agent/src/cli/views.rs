//! The agent's reports, laid out for people.

use std::cmp::Reverse;

use colo_common::units::{Class, format_bps};

use super::page::Column::{Left, Right};
use super::page::{Page, or_dash};
use crate::report::api::{
    Diagnosis, Feature, Health, Hook, LinkReport, Mode, NetReport, Restored, State, Status,
    Traffic, WorkloadStatus,
};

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
fn explain(page: &mut Page, subject: &str, health: &Health) {
    if health.state != State::Enforced {
        let fix = health.fix.iter().map(|fix| format!("fix: {fix}"));
        let lines: Vec<_> = health.reason.iter().cloned().chain(fix).collect();
        page.list(&format!("{subject} is {}:", health.state.as_str()), &lines);
    }
}

pub(super) fn net(report: &NetReport) -> Page {
    let mut page = Page::default();
    let limit = |bps: Option<u64>| or_dash(bps.map(format_bps));
    page.table(
        [
            Left("LINK"),
            Left("STATE"),
            Left("HOOK"),
            Right("CAPACITY"),
            Right("BATCH MIN"),
            Right("BATCH MAX"),
        ],
        report.links.iter().map(|link| {
            [
                link_name(link),
                link.health.state.as_str().to_owned(),
                or_dash(link.attach.map(|hook| match hook {
                    Hook::Tcx => "tcx",
                    Hook::Clsact => "clsact",
                })),
                limit(link.capacity_bps),
                limit(link.batch_min_bps),
                limit(link.batch_max_bps),
            ]
        }),
    );

    let by_link = report.links.iter().flat_map(|link| {
        [(Class::Online, link.online), (Class::Batch, link.batch)]
            .map(|(class, sent)| (link.name.clone(), class.to_string(), sent))
    });
    traffic(&mut page, "LINK", by_link);

    let mut workloads: Vec<_> = report.workloads.iter().collect();
    workloads.sort_by_key(|workload| (Reverse(workload.egress.rate_bps), &workload.cgroup));
    let by_workload = workloads.into_iter().map(|workload| {
        let level = workload.level.map(|level| format!(" {level}")).unwrap_or_default();
        (workload.cgroup.clone(), format!("{}{level}", workload.class), workload.egress)
    });
    traffic(&mut page, "WORKLOAD", by_workload);

    // The feature's state is usually that of its worst link, which need not be told twice.
    if report.links.iter().all(|link| link.health != report.health) {
        explain(&mut page, "Network pacing", &report.health);
    }
    for link in &report.links {
        explain(&mut page, &link_name(link), &link.health);
    }
    if report.links.is_empty() && report.health.state == State::Enforced {
        page.gap();
        page.line(report.health.reason.as_deref().unwrap_or("No link is paced."));
    }
    page
}

fn link_name(link: &LinkReport) -> String {
    if link.name == link.uplink {
        link.name.clone()
    } else {
        format!("{} (under {})", link.name, link.uplink)
    }
}

fn traffic(
    page: &mut Page,
    heading: &'static str,
    rows: impl Iterator<Item = (String, String, Traffic)>,
) {
    page.table(
        [
            Left(heading),
            Left("CLASS"),
            Right("RATE"),
            Right("BYTES"),
            Right("PACKETS"),
            Right("MARKS"),
            Right("DROPS"),
        ],
        rows.map(|(name, class, sent)| {
            let [bytes, packets, marks, drops] =
                [sent.bytes, sent.packets, sent.marks, sent.drops].map(|count| count.to_string());
            [name, class, format_bps(sent.rate_bps), bytes, packets, marks, drops]
        }),
    );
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
