//! `colo verify`: has the agent run the experiment, waits for it, and says what it found.

mod html;

use std::{
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use colo_common::units::{Span, format_bytes, format_latency};
use colo_core::policy::{
    latency::{
        comparison::Interval,
        verify::{Percentile, Report, Service},
    },
    whole,
};

use super::{
    Failure,
    files::Target,
    output::{self, Output},
    page::{
        Column::{Left, Right},
        Page,
    },
};
use crate::api::{
    client,
    protocol::{Progress, Request, Response, VERIFY_LENGTHS},
};

const POLL: Duration = Duration::from_millis(500);
/// Without a terminal, progress is told this many times.
const STEPS: f64 = 4.0;

#[derive(clap::Args)]
pub(super) struct Options {
    /// How long to run, from 10s to 2h
    #[arg(long = "for", value_name = "TIME", default_value = "60s", value_parser = length)]
    length: Span,

    /// Also write the result to this file, as one HTML page with plots
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    /// The services to compare [default: all that have requests]
    workload: Vec<String>,
}

fn length(text: &str) -> Result<Span, String> {
    let (length, (least, most)) = (text.parse::<Span>(), VERIFY_LENGTHS.into_inner());
    let length = length.map_err(|error| error.to_string())?;
    VERIFY_LENGTHS.contains(&length).then_some(length).ok_or(format!("give from {least} to {most}"))
}

pub(super) fn run(socket: &Path, options: Options, output: Output) -> Result<(), Failure> {
    let Options { length, html, workload: workloads } = options;
    let target = html.map(|path| Target::new(&path, &[])).transpose().map_err(Failure::invalid)?;
    super::present(
        client::call(socket, &Request::Verify { length, workloads })?,
        Output { json: false },
    )?;
    let report = wait(socket, length)?;
    output.report(&report, view)?;
    if let Some(target) = target {
        let page = html::page(&report)?;
        target.draft(|out| out.write_all(page.as_bytes()))?.publish()?;
    }
    Ok(())
}

fn wait(socket: &Path, length: Span) -> Result<Report, Failure> {
    let (progress, all) = (output::Progress::new(), length.get().as_secs_f64());
    let mut told = None;
    loop {
        match client::call(socket, &Request::VerifyProgress)? {
            Response::Verify(Progress::Done(report)) => return Ok(*report),
            Response::Verify(Progress::Running { seconds }) => {
                let text =
                    format!("holding batch back in turns: {:.0} of {all:.0} s", seconds.min(all));
                let step = Some(whole((seconds / all * STEPS).min(STEPS - 1.0)));
                if progress.is_shown() {
                    progress.show(&text);
                } else if std::mem::replace(&mut told, step) != step {
                    output::tell(&text);
                }
            }
            other => return Err(super::refusal(other)),
        }
        thread::sleep(POLL);
    }
}

fn name(service: &Service) -> &str {
    service.name.as_deref().unwrap_or(&service.cgroup)
}

/// The latency without batch and with it, the slowdown, and its interval.
fn cells(Percentile { latency_ns, slowdown }: Percentile) -> [String; 4] {
    let Interval { estimate, low, high } = slowdown.map(|share| share * 100.0);
    [
        format_latency(latency_ns.held),
        format_latency(latency_ns.running),
        format!("{estimate:+.1}%"),
        format!("{low:+.1} to {high:+.1}%"),
    ]
}

fn percentiles(service: &Service) -> impl Iterator<Item = (&'static str, Percentile)> {
    [("p50", service.p50), ("p99", service.p99)].into_iter().filter_map(|(at, it)| Some((at, it?)))
}

/// Rounded up, as `--for` takes it.
fn advice(seconds: u64) -> String {
    match seconds {
        ..=90 => format!("run it with --for {}s", seconds.next_multiple_of(10)),
        _ if seconds > VERIFY_LENGTHS.end().get().as_secs() => {
            "even the longest run would not do, so try at a busier time".into()
        }
        _ => format!("run it with --for {}m", seconds.div_ceil(60)),
    }
}

/// What the figures of one service come to.
fn finding(service: &Service) -> String {
    let (name, requests) = (name(service), service.requests.running + service.requests.held);
    let advice = service.seconds_needed.map(advice);
    let Some(Percentile { slowdown, latency_ns }) = service.p99 else {
        return match (service.not_measured, advice) {
            (Some(why), _) => format!("{name} is not measured, since {why}."),
            (None, Some(advice)) => {
                format!("{name} had {requests} requests, too few for a p99: {advice}.")
            }
            (None, None) => format!("{name} had no requests on a TCP connection that it accepted."),
        };
    };
    let mut text = match slowdown {
        Interval { low, estimate, .. } if low > 0.0 => {
            format!("Batch slows the p99 of {name} by {:.0}%.", estimate * 100.0)
        }
        Interval { high, .. } => {
            format!("Batch is not shown to slow {name}: by {:.0}% at most.", high.max(0.0) * 100.0)
        }
    };
    if let Some(objective) = service.objective {
        let allowed = objective.slowdown.map_or(f64::INFINITY, |share| share.fraction());
        let is_late = objective
            .latency
            .is_some_and(|most| Duration::from_nanos(latency_ns.running) > most.get());
        let standing = match slowdown {
            _ if is_late || slowdown.low > allowed => "is missed",
            _ if slowdown.high <= allowed => "is kept",
            _ => "is within the interval",
        };
        text += &format!(" Its objective ({objective}) {standing}.");
    }
    text + &advice.map(|advice| format!(" To know it within 5%, {advice}.")).unwrap_or_default()
}

/// What batch gained, and what was not held back in full.
fn of_batch(Report { batch, .. }: &Report) -> Vec<String> {
    let disk = whole(batch.disk_bytes_per_second);
    let disk = (disk > 0).then(|| format!(" and {}/s of disk", format_bytes(disk)));
    let gained = format!("Batch gained {:.2} cores{}.", batch.cores, disk.unwrap_or_default());
    let throttled = batch.throttled.iter().map(|path| {
        format!(
            "{path} may not be paused, and was only throttled: it may cost more than this shows."
        )
    });
    let holders = batch.lock_holders.iter().map(|path| {
        format!(
            "{path} ran on while a service waited for its lock: it may cost more than this shows."
        )
    });
    [gained].into_iter().chain(throttled).chain(holders).collect()
}

const NO_SERVICE: &str = "No online workload had requests on a TCP connection that it accepted.";

fn view(report: &Report) -> Page {
    let mut page = Page::default();
    page.line(&format!("Batch ran and was held back in turns, for {:.0} s.", report.seconds));
    let rows = report.services.iter().flat_map(|service| {
        percentiles(service).map(|(at, percentile)| {
            let [held, running, slowdown, interval] = cells(percentile);
            let first = if at == "p50" || service.p50.is_none() { name(service) } else { "" };
            [super::page::shorten(first, 22), at.into(), held, running, slowdown, interval]
        })
    });
    let columns = [
        Left("SERVICE"),
        Left("AT"),
        Right("NO BATCH"),
        Right("BATCH"),
        Right("SLOWDOWN"),
        Right("95% INTERVAL"),
    ];
    page.table("Request latency, without batch and with it:", columns, rows);
    page.gap();
    report.services.iter().for_each(|service| page.line(&finding(service)));
    if report.services.is_empty() {
        page.line(NO_SERVICE);
    }
    of_batch(report).iter().for_each(|sentence| page.line(sentence));
    page
}

#[cfg(test)]
mod tests {
    use colo_core::{model::latency::Objective, policy::latency::windows::Arms};

    use super::*;

    #[test]
    fn a_finding_claims_no_more_than_its_interval_and_a_name_stays_text() {
        let service = |low, high| Service {
            cgroup: "<b>\u{1b}web".into(),
            objective: Some(Objective { slowdown: "5%".parse().ok(), latency: None }),
            p99: Some(Percentile {
                latency_ns: Arms { running: 2000, held: 1000 },
                slowdown: Interval { estimate: (low + high) / 2.0, low, high },
            }),
            curve: vec![
                (0.5, Arms { running: 900, held: 800 }),
                (0.99, Arms { running: 2000, held: 1000 }),
            ],
            timeline: vec![Arms { running: Some(2000), held: None }; 3],
            ..Service::default()
        };
        for (low, high, claims) in [
            (-0.02, 0.03, ["not shown", "is kept"]),
            (0.01, 0.09, ["by 5%.", "within the interval"]),
            (0.4, 0.6, ["by 50%.", "is missed"]),
        ] {
            let text = finding(&service(low, high));
            assert!(claims.iter().all(|claim| text.contains(claim)), "{text}");
        }
        let few = Service { p99: None, seconds_needed: Some(200), ..service(0.0, 0.0) };
        assert!(finding(&few).ends_with("too few for a p99: run it with --for 4m."));

        let report = Report { services: vec![service(0.4, 0.6), few], ..Report::default() };
        let (page, text) = (html::page(&report).unwrap(), view(&report).into_text(Some(80)));
        assert!(page.contains("&lt;b&gt;") && !page.contains("<b>") && page.contains("<svg"));
        assert!(!page.contains('\u{1b}') && !text.contains('\u{1b}'));
        assert!(text.lines().all(|line| line.len() <= 80), "{text}");
    }
}
