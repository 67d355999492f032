//! What `colo net show` shows.

use std::cmp::Reverse;

use colo_common::units::{Class, format_bps};
use colo_core::model::{State, Traffic, names};

use super::{
    page::{
        Column::{Left, Right},
        Page, or_dash, period, shorten,
    },
    views::explain,
};
use crate::api::protocol::{Hook, LinkReport, NetReport, WorkloadTraffic};

pub(super) fn view(report: &NetReport) -> Page {
    let mut page = Page::default();
    page.table(
        "Links, and what batch may send on each:",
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
    traffic(&mut page, &title("Sent, by link", report), "LINK", by_link);

    workloads(&mut page, "Sent, by workload", report, |workload| Some(workload.egress));
    ingress(&mut page, report);
    page.table(
        "Workloads with limits of their own:",
        [Left("WORKLOAD"), Right("EGRESS"), Right("INGRESS")],
        report.workloads.iter().filter_map(|workload| {
            let (egress, ingress) = (workload.egress_limit_bps, workload.ingress_limit_bps);
            egress.or(ingress).map(|_| {
                [shorten(&names::short(&workload.cgroup, None), 22), limit(egress), limit(ingress)]
            })
        }),
    );

    // The feature's state is usually that of its worst link, which need not be told twice.
    if report.links.iter().all(|link| link.health != report.health) {
        explain(&mut page, "Network pacing", &report.health);
    }
    for link in &report.links {
        explain(&mut page, &link_name(link), &link.health);
    }
    // Ingress mostly falls short for the same cause as egress.
    if report.ingress != report.health {
        explain(&mut page, "Ingress pacing", &report.ingress);
    }
    if report.links.is_empty() && report.health.state == State::Enforced {
        page.gap();
        page.line(report.health.reason.as_deref().unwrap_or("No link is paced."));
    }
    page
}

fn ingress(page: &mut Page, report: &NetReport) {
    let links = || report.links.iter().filter_map(|link| Some((link, link.ingress.as_ref()?)));
    page.table(
        "What batch may receive:",
        [Left("LINK"), Left("STATE"), Right("CAPACITY"), Right("BATCH MIN"), Right("BATCH MAX")],
        links().map(|(link, ingress)| {
            [
                link_name(link),
                ingress.health.state.as_str().to_owned(),
                limit(ingress.capacity_bps),
                limit(ingress.batch_min_bps),
                limit(ingress.batch_max_bps),
            ]
        }),
    );
    let by_link = links().flat_map(|(link, ingress)| {
        [(Class::Online, ingress.online), (Class::Batch, ingress.batch)]
            .map(|(class, received)| (link.name.clone(), class.to_string(), received))
    });
    traffic(page, &title("Received, by link", report), "LINK", by_link);
    workloads(page, "Received, by workload", report, |workload| {
        links().next().map(|_| workload.ingress)
    });
}

/// The busiest first.
fn workloads(
    page: &mut Page,
    subject: &str,
    report: &NetReport,
    of: impl Fn(&WorkloadTraffic) -> Option<Traffic>,
) {
    let rows = report.workloads.iter().filter_map(|workload| {
        let level = workload.level.map(|level| format!(" {level}")).unwrap_or_default();
        Some((
            shorten(&names::short(&workload.cgroup, None), 22),
            format!("{}{level}", workload.class),
            of(workload)?,
        ))
    });
    let mut rows: Vec<_> = rows.collect();
    rows.sort_by_key(|(cgroup, _, traffic)| (Reverse(traffic.rate_bps), cgroup.clone()));
    traffic(page, &title(subject, report), "WORKLOAD", rows.into_iter());
}

fn title(subject: &str, report: &NetReport) -> String {
    format!(
        "{subject}, since pacing began (the agent started {} ago):",
        period(report.seconds as f64)
    )
}

fn limit(bps: Option<u64>) -> String {
    or_dash(bps.map(format_bps))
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
    title: &str,
    heading: &'static str,
    rows: impl Iterator<Item = (String, String, Traffic)>,
) {
    page.table(
        title,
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
