//! What goes where, at any size. Colour only repeats what words and shapes say.

use std::{
    collections::{HashMap, VecDeque},
    time::{Duration, Instant},
};

use colo_common::units::{format_bps, format_bytes};
use colo_core::{
    model::{ByClass, Event, Kind, State, cgroup, jobs::job_program},
    policy::whole,
    text::plain,
};
use jiff::{Timestamp, tz::TimeZone};
use ratatui::{
    style::Style,
    text::{Line, Span},
};
use unicode_width::UnicodeWidthStr;

use super::{
    grid::{self, Column, Table, text},
    model::{Model, Resource, Unit, Wait},
};
use crate::{
    api::{
        events::Entry,
        protocol::{Mode, Status},
    },
    cli::{
        latencies,
        page::{BARS, or_dash, shorten},
    },
};

const PLAIN: Style = Style::new();
const QUIET: Style = Style::new().dim();
const ONLINE: Style = Style::new().cyan();
const BATCH: Style = Style::new().magenta();
const WARNING: Style = Style::new().yellow();
const ALARM: Style = Style::new().red().bold();

/// After this long without a sample, the figures are marked as old.
const STALE_AFTER: Duration = Duration::from_secs(5);
const RESTART_SHOWN: Duration = Duration::from_secs(60);
/// From this share of the time on, a wait of online work stands out.
const NOTABLE: f64 = 0.02;

/// `now` is `None` for a frame that will not be redrawn.
pub(super) fn lines(
    model: &Model,
    (width, height): (usize, usize),
    now: Option<Instant>,
) -> Vec<Line<'static>> {
    let (status, report) = (&model.latest.status, model.report());
    let silence = now.and_then(|now| silence(model, now));
    let is_stale = silence.is_some();
    let mut lines = vec![title(model, width, now.is_some())];
    lines.extend(silence.or_else(|| restart(model, now?)));
    lines.extend(troubles(status));

    let names = Names::of(status);
    let mut tables = vec![
        resources(report.as_ref().map_or(&[][..], |it| &it.resources[..]), model, width),
        requests(status, &names, width),
        waits(report.as_ref().map(|it| it.waits.as_deref()), &names, width),
        measures(status, &names, width),
        events(model, &names, width),
    ];
    if is_stale {
        let cells = tables.iter_mut().flat_map(|table| table.rows.iter_mut().flatten());
        cells.flat_map(|cell| &mut cell.spans).for_each(|span| span.style = QUIET);
    }
    lines.extend(grid::stack(tables, (width, height.saturating_sub(lines.len()))));
    lines.into_iter().take(height).map(|line| grid::clip(line, width)).collect()
}

fn local(time: Timestamp, format: &str) -> String {
    time.to_zoned_datetime(TimeZone::system()).strftime(format).to_string()
}

fn title(model: &Model, width: usize, is_live: bool) -> Line<'static> {
    let (status, count) = (&model.latest.status, model.latest.usage.workloads);
    let mut line = text("colo top", PLAIN.bold());
    line.push_span(format!("  {}  ", local(model.latest.time, "%T")));
    let activity = crate::cli::status::activity(status);
    line.push_span(Span::styled(
        activity,
        if ["off", "dry run"].contains(&activity) { WARNING } else { PLAIN },
    ));
    let hint = if is_live { "  q quits" } else { "" };
    let workloads = format!("  workloads: {} online, {} batch", count.online, count.batch);
    if line.width() + workloads.len() + hint.len() <= width {
        line.push_span(workloads);
    }
    if let Some(spare) = width.checked_sub(line.width()).filter(|spare| *spare >= hint.len()) {
        line.push_span(Span::styled(format!("{hint:>spare$}"), QUIET));
    }
    line
}

fn silence(model: &Model, now: Instant) -> Option<Line<'static>> {
    let age = now.saturating_duration_since(model.latest.at);
    let why =
        model.failure.as_deref().or((age > STALE_AFTER).then_some("the agent is not answering"))?;
    Some(text(format!("Stale for {} s: {why}", age.as_secs()), ALARM))
}

fn restart(model: &Model, now: Instant) -> Option<Line<'static>> {
    let (_, time) = model.restart.filter(|(at, _)| now < *at + RESTART_SHOWN)?;
    Some(text(format!("The agent restarted at {}.", local(time, "%T")), WARNING))
}

/// What `colo status` would explain, if anything.
fn troubles(status: &Status) -> Option<Line<'static>> {
    let states = [(State::Degraded, WARNING), (State::Off, PLAIN), (State::Unsupported, QUIET)];
    // In a dry run all that would work is off, which the title already says.
    let is_news = |state: State| state != State::Off || status.mode == Mode::Enforcing;
    let features =
        states.into_iter().filter(|(state, _)| is_news(*state)).filter_map(|(state, style)| {
            let alike = status.features.iter().filter(|it| it.health.state == state);
            let names: Vec<_> = alike.map(|it| it.name.as_str()).collect();
            (!names.is_empty())
                .then(|| (format!("{}: {}", state.as_str(), names.join(", ")), style))
        });
    let count = status.warnings.len();
    let warnings = (count > 0).then(|| (format!("warnings: {count}"), WARNING));
    let parts = warnings.into_iter().chain(features);
    let mut spans: Vec<_> = parts.flat_map(|(part, style)| text(part + "  ", style)).collect();
    spans.push((!spans.is_empty()).then(|| Span::styled("(see `colo status`)", QUIET))?);
    Some(spans.into())
}

/// Containers' and pods' names, by cgroup.
struct Names<'a>(HashMap<&'a str, &'a str>);

impl<'a> Names<'a> {
    fn of(status: &'a Status) -> Self {
        let all = status.workloads.iter();
        Self(all.filter_map(|it| Some((it.cgroup.as_str(), it.name.as_deref()?))).collect())
    }

    /// Its name, a job's program, or else as much of its path as fits.
    fn fit(&self, path: &str, width: usize) -> String {
        let last = cgroup::name(path);
        let name = self.0.get(path).map(|name| (*name).to_owned());
        let name = name.or_else(|| job_program(last).map(|program| format!("run:{program}")));
        let path = if plain(path).width() <= width { path } else { last };
        shorten(name.as_deref().unwrap_or(path), width)
    }
}

/// `wanted` on a screen of at least `least` columns, and otherwise nothing.
fn from(least: usize, width: usize, wanted: usize) -> usize {
    if width >= least { wanted } else { 0 }
}

/// What columns of these widths leave for one more.
fn rest(width: usize, others: &[usize]) -> usize {
    let taken = others.iter().filter(|it| **it > 0).map(|it| it + grid::gap(width));
    width.saturating_sub(taken.sum())
}

fn amount(unit: Unit, value: f64) -> String {
    match unit {
        Unit::Cores => format!("{value:.places$} cores", places = if value < 99.0 { 2 } else { 0 }),
        Unit::Bytes => format_bytes(whole(value)),
        Unit::BytesPerSecond => format_bytes(whole(value)) + "/s",
        Unit::BitsPerSecond => format_bps(whole(value)),
    }
}

fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}

fn resources(all: &[Resource], model: &Model, width: usize) -> Table {
    let longest = all.iter().map(|it| plain(&it.name).width()).max().unwrap_or(0);
    let (figure, used) = (11, from(40, width, 4));
    let name = longest.max(11).min(rest(width, &[figure, figure, used]).max(6));
    let (capacity, stall) = (from(100, width, figure), from(76, width, 12));
    let past = from(140, width, (width / 7).min(120));
    let bar = rest(width, &[name, figure, figure, capacity, used, stall, past, past]);
    let bar = from(8, bar, bar);
    let row = |it: &Resource| {
        let total = it.used.online + it.used.batch;
        let capacity = it.capacity.filter(|capacity| *capacity > 0.0);
        let history = model.history.get(&it.name).filter(|_| past > 0);
        let [online, batch] = history.map(|all| sparklines(all, it.unit, past)).unwrap_or_default();
        let stall = it.stall.map(|stall| stall.online);
        let stands_out = stall.is_some_and(|stall| stall >= NOTABLE);
        vec![
            text(&it.name, PLAIN),
            text(amount(it.unit, it.used.online), ONLINE),
            text(amount(it.unit, it.used.batch), BATCH),
            text(or_dash(capacity.map(|capacity| amount(it.unit, capacity))), PLAIN),
            text(or_dash(capacity.map(|capacity| percent((total / capacity).min(1.0)))), PLAIN),
            capacity.map(|capacity| gauge(it.used, capacity, bar)).unwrap_or_default(),
            text(or_dash(stall.map(percent)), if stands_out { WARNING } else { PLAIN }),
            text(online, ONLINE),
            text(batch, BATCH),
        ]
    };
    let columns = vec![
        Column::left("RESOURCE", name),
        Column::right("ONLINE", figure),
        Column::right("BATCH", figure),
        Column::right("CAPACITY", capacity),
        Column::right("USED", used),
        Column::left(if bar >= 16 { "█ online ▒ batch" } else { "" }, bar),
        Column::right("ONLINE STALL", stall),
        Column::right("ONLINE, LATELY", past),
        Column::right("BATCH, LATELY", past),
    ];
    let rows = all.iter().map(row).collect();
    Table { columns, rows, or_else: "Measuring…".into(), counts_rest: true }
}

fn gauge(used: ByClass<f64>, capacity: f64, width: usize) -> Line<'static> {
    let cells = |amount: f64| {
        (0..width).filter(|cell| (*cell as f64 + 0.5) * capacity < amount * width as f64).count()
    };
    let (online, both) = (cells(used.online), cells(used.online + used.batch));
    Line::from(vec![
        Span::styled("█".repeat(online), ONLINE),
        Span::styled("▒".repeat(both - online), BATCH),
        Span::styled("·".repeat(width - both), QUIET),
    ])
}

/// Of online and of batch, on one scale: up to their peak. Next to nothing stays at the bottom.
fn sparklines(history: &VecDeque<ByClass<f64>>, unit: Unit, width: usize) -> [String; 2] {
    let points = history.iter().skip(history.len().saturating_sub(width));
    let least = if matches!(unit, Unit::Cores) { 0.5 } else { 1e6 };
    let top = points.clone().map(|it| it.online.max(it.batch)).fold(least, f64::max);
    // The full block is not used, since it would run into the row above.
    let bar = |value: f64| BARS[(1..7).filter(|i| value / top * 7.0 > f64::from(*i)).count()];
    [points.clone().map(|it| bar(it.online)).collect(), points.map(|it| bar(it.batch)).collect()]
}

fn name_width(width: usize) -> usize {
    (width * 3 / 10).clamp(15, 44)
}

fn wait_time(share: f64) -> String {
    match share * 1000.0 {
        ..0.05 => "0".into(),
        ms @ ..99.95 => format!("{ms:.1} ms/s"),
        ms @ ..9999.5 => format!("{ms:.0} ms/s"),
        _ => format!("{share:.0} s/s"),
    }
}

/// The outer `None` is before the first rates, and the inner one without the probe.
fn waits(all: Option<Option<&[Wait]>>, names: &Names, width: usize) -> Table {
    let (name, figure) = (name_width(width), 9);
    let (other, p99) = (from(70, width, figure), from(100, width, 10));
    let behind = rest(width, &[name, figure, other, other, p99]);
    let row = |it: &Wait| {
        let each = (behind / it.behind.len().clamp(1, 3)).max(behind.min(20));
        let culprits: Vec<_> = it.behind.iter().map(|path| names.fit(path, each)).collect();
        vec![
            text(names.fit(it.cgroup, name), PLAIN),
            text(or_dash(it.p99.as_ref()), PLAIN),
            text(wait_time(it.online), PLAIN),
            text(wait_time(it.quota), PLAIN),
            text(wait_time(it.batch), if it.batch >= NOTABLE { ALARM } else { PLAIN }),
            text(culprits.join(", "), BATCH),
        ]
    };
    let columns = vec![
        Column::left(if name < 20 { "CPU WAITS" } else { "WAITS FOR A CPU" }, name),
        Column::right("P99", p99),
        Column::right("ON ONLINE", other),
        Column::right("ON QUOTA", other),
        Column::right("ON BATCH", figure),
        Column::left("BEHIND", behind),
    ];
    let or_else = match all {
        None => "Measuring…",
        Some(None) => "Not measured: see `interference` in `colo status`.",
        Some(Some(_)) => "No online workload has waited.",
    };
    let rows = all.flatten().unwrap_or_default().iter().map(row).collect();
    Table { columns, rows, or_else: or_else.into(), counts_rest: true }
}

fn requests(status: &Status, names: &Names, width: usize) -> Table {
    let (name, figure) = (name_width(width), 9);
    let other = from(60, width, figure);
    let rows = latencies::services(status).into_iter().map(|(workload, latency)| {
        let cells = [names.fit(&workload.cgroup, name)]
            .into_iter()
            .chain(latencies::cells(workload, latency));
        cells.map(|cell| text(cell, PLAIN)).collect()
    });
    let columns = vec![
        Column::left(if name < 22 { "REQUESTS" } else { "REQUESTS, LAST MINUTE" }, name),
        Column::right("A SECOND", other),
        Column::right("P50", other),
        Column::right("P99", figure),
        Column::left("", rest(width, &[name, other, other, figure])),
    ];
    Table { columns, rows: rows.collect(), or_else: String::new(), counts_rest: true }
}

fn measures(status: &Status, names: &Names, width: usize) -> Table {
    let name = name_width(width);
    let rows = status.workloads.iter().flat_map(|workload| {
        let row = |what| vec![text(names.fit(&workload.cgroup, name), PLAIN), text(what, PLAIN)];
        workload.measures.iter().map(row)
    });
    let heading = if status.mode == Mode::DryRun { "COLO WOULD HAVE" } else { "COLO HAS" };
    let columns =
        vec![Column::left("IN FORCE ON", name), Column::left(heading, rest(width, &[name]))];
    Table { columns, rows: rows.collect(), or_else: String::new(), counts_rest: true }
}

fn events(model: &Model, names: &Names, width: usize) -> Table {
    let today = local(model.latest.time, "%F");
    let row = |Entry { time, event, repeats }: &Entry| {
        let time = repeats.map_or(*time, |it| it.last);
        let time = local(time, if local(time, "%F") == today { "%T" } else { "%b %d" });
        let room = name_width(width);
        let name = event.name.as_ref().map(|name| shorten(name, room));
        let workload = name.or_else(|| Some(names.fit(event.workload.as_ref()?, room)));
        let times = repeats.map(|it| format!("[{} more] ", it.times)).unwrap_or_default();
        let summary = times + &Event { workload, ..event.clone() }.summary();
        let style = if event.kind == Kind::Warning { WARNING } else { PLAIN };
        vec![text(time, QUIET), text(summary, style)]
    };
    let columns = vec![Column::left("TIME", 8), Column::left("RECENT ACTIONS", rest(width, &[8]))];
    let (rows, or_else) = match &model.latest.events {
        Ok(entries) => (entries.iter().map(row).collect(), "None.".into()),
        Err(why) => (Vec::new(), why.clone()),
    };
    Table { columns, rows, or_else, counts_rest: false }
}
