//! What `colo profile` shows, in 100 columns.

mod cells;
#[cfg(test)]
mod tests;

use colo_common::cluster::Kind;
use colo_core::{
    policy::lend::Offer,
    profile::{
        forecast::{Forecast, Method, STEP},
        signal::Signal,
        usage::Resource::{self, Cpu, Disk, Memory, Network},
    },
};

use self::cells::{amount, figure, label, name, span, sparkline};
use super::{
    page::{
        Column::{Left, Right},
        Page, or_dash,
    },
    views::explain,
};
use crate::api::profile::{POINTS, Profile, Profiles, Use};

const MAX_ROWS: usize = 30;
/// The width of a sparkline in the list of applications.
const SHORT: usize = 8;

pub(super) fn all(report: &Profiles) -> Page {
    let mut page = Page::default();
    node(&mut page, report);
    let shown = || report.applications.iter().take(MAX_ROWS);
    page.table(
        "Each application's use, lately and now:",
        [
            Left("APPLICATION"),
            Right("CPU, CORES"),
            Right("MEMORY, B"),
            Right("DISK, B/S"),
            Right("NETWORK, BIT/S"),
        ],
        shown().map(|profile| {
            let [cpu, memory, disk, network] = Resource::ALL.map(|resource| {
                let usage = &profile.usage[resource];
                format!(
                    "{} {:>7}",
                    sparkline(resource, &usage.history, SHORT),
                    figure(resource, usage)
                )
            });
            [name(profile), cpu, memory, disk, network]
        }),
    );
    page.table(
        "Each application's intensity over its last day of running, and its forecast:",
        [
            Left("INTENSITY"),
            Left("KIND"),
            Right("CPU"),
            Right("MEMORY"),
            Right("DISK"),
            Right("NETWORK"),
            Right("NEXT HOUR: CPU"),
            Right("MEMORY"),
            Right("CPI"),
        ],
        shown().map(|profile| {
            let cpi = profile.baselines.iter().find(|it| it.signal == Signal::Cpi);
            let bound =
                |resource, it: Option<Forecast>| or_dash(it.map(|it| amount(resource, it.bound)));
            [
                name(profile),
                kind(profile.dominant).into(),
                coefficient(profile, Cpu),
                coefficient(profile, Memory),
                coefficient(profile, Disk),
                coefficient(profile, Network),
                bound(Cpu, profile.cpu_forecast),
                bound(Memory, profile.memory_forecast),
                or_dash(cpi.map(|cpi| Signal::Cpi.show(cpi.mean))),
            ]
        }),
    );
    page.gap();
    match report.applications.len() {
        0 => page
            .line("No application has a profile yet. Each gets one once it has run for a second."),
        1..=MAX_ROWS => {}
        all => page.line(&format!("{} more are in `colo profile --json`.", all - MAX_ROWS)),
    }
    footnotes(&mut page, report);
    page
}

fn node(page: &mut Page, Profiles { node, outlook, .. }: &Profiles) {
    page.table(
        "The node's use, lately and now:",
        [
            Left("NODE"),
            Right("WHOLE"),
            Right("BATCH"),
            Right("ONLINE"),
            Left("ONLINE'S HISTORY"),
            Right("PEAK"),
        ],
        Resource::ALL.map(|it| {
            let [whole, batch, online] =
                [&node.whole, &node.batch, &node.online].map(|class| figure(it, &class[it]));
            let history = sparkline(it, &node.online[it].history, POINTS);
            [label(it).into(), whole, batch, online, history, peak(it, &node.online[it])]
        }),
    );
    let offers = outlook.iter().flat_map(|it| [(Cpu, it.cpu), (Memory, it.memory)]);
    page.table(
        "What the node can lend:",
        [
            Left("NEXT HOUR"),
            Right("CAPACITY"),
            Right("RESERVE"),
            Right("ONLINE'S PEAK"),
            Left("METHOD"),
            Right("FOR BATCH"),
            Right("BATCH HOLDS"),
            Right("LENDABLE"),
        ],
        offers.map(|(resource, Offer { supply, reserve, allowance, lendable })| {
            let show = |value| amount(resource, value);
            [
                label(resource).into(),
                show(supply.capacity),
                show(reserve),
                format!("<= {}", show(supply.forecast.bound)),
                method(supply.forecast.method).into(),
                show(allowance),
                show(supply.batch),
                show(lendable),
            ]
        }),
    );
}

pub(super) fn one(report: &Profiles) -> Page {
    let mut page = Page::default();
    for profile in &report.applications {
        page.line(&profile.name);
        page.line(&format!(
            "Kind: {}. Instances running: {}. History: {}.",
            kind(profile.dominant),
            profile.instances,
            span(profile.steps as u64 * STEP.unsigned_abs())
        ));
        page.table(
            "Its use, lately and now:",
            [Left("AN INSTANCE"), Right("INTENSITY"), Right("NOW"), Left("HISTORY"), Right("PEAK")],
            Resource::ALL.map(|it| {
                let usage = &profile.usage[it];
                let history = sparkline(it, &usage.history, POINTS);
                [
                    label(it).into(),
                    coefficient(profile, it),
                    figure(it, usage),
                    history,
                    peak(it, usage),
                ]
            }),
        );
        let forecasts = [(Cpu, profile.cpu_forecast), (Memory, profile.memory_forecast)];
        page.table(
            "Its forecast:",
            [Left("NEXT HOUR'S PEAK"), Right("EXPECTED"), Right("AT MOST"), Left("METHOD")],
            forecasts.into_iter().filter_map(|(it, forecast)| {
                let Forecast { bound, expected, method: how } = forecast?;
                Some([
                    label(it).into(),
                    amount(it, expected),
                    amount(it, bound),
                    method(how).into(),
                ])
            }),
        );
        page.table(
            "What is normal for it:",
            [Left("BASELINE"), Right("MEAN"), Right("HARMED ABOVE"), Right("LEARNT FOR")],
            profile.baselines.iter().map(|it| {
                let (mean, line) = (it.signal.show(it.mean), it.signal.show(it.line));
                [it.signal.name().into(), mean, line, span(it.learnt_seconds)]
            }),
        );
        if profile.baselines.iter().all(|it| it.signal != Signal::Cpi) {
            page.gap();
            page.line("It has no CPI baseline. Online work gets one while `cpi` works: see `colo status`.");
        }
        page.list("Workloads:", &profile.workloads);
    }
    page.gap();
    footnotes(&mut page, report);
    page
}

fn footnotes(page: &mut Page, report: &Profiles) {
    let reach = span(report.seconds_per_point.saturating_mul(POINTS as u64));
    page.line(&format!("Sparklines span {reach}. ~ marks an estimate, and - what is not known."));
    explain(page, "The forecast", &report.forecast);
    page.list("Warnings:", &report.warnings);
}

fn peak(resource: Resource, usage: &Use) -> String {
    let peak = usage.history.iter().flatten().copied().reduce(f64::max);
    or_dash(peak.map(|peak| amount(resource, peak)))
}

fn coefficient(profile: &Profile, resource: Resource) -> String {
    or_dash(profile.intensity.0[resource].map(|coefficient| amount(Cpu, coefficient)))
}

fn kind(kind: Option<Kind>) -> &'static str {
    match kind {
        Some(Kind::Cpu) => "cpu",
        Some(Kind::Memory) => "memory",
        Some(Kind::Disk) => "disk",
        Some(Kind::Network) => "network",
        Some(Kind::Idle) => "idle",
        None => "-",
    }
}

fn method(method: Method) -> &'static str {
    match method {
        Method::Cold => "cold",
        Method::Simple => "simple",
        Method::Trees => "trees",
    }
}
