//! `colo events`: streams the record from disk, so it needs no agent and little memory.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, Write},
    path::Path,
};

use colo_core::{
    config::cgroup_path,
    model::{Event, cgroup, names},
    text::plain,
};
use jiff::{Timestamp, ZonedDateTime, tz::TimeZone};

use super::{
    Failure,
    output::{self, Output},
    when,
};
use crate::api::{
    client,
    events::{Entry, Reader},
    protocol::{Request, Response, WorkloadStatus},
};

#[derive(clap::Args)]
pub(super) struct Filter {
    /// From this time on: 2h, 03:00, 2026-01-31, "2026-01-31 03:00", RFC 3339 or Unix seconds
    #[arg(long, value_name = "TIME", value_parser = moment, allow_hyphen_values = true)]
    since: Option<Timestamp>,

    /// Up to this time, in the same forms; a date is its first moment
    #[arg(long, value_name = "TIME", value_parser = moment, allow_hyphen_values = true)]
    until: Option<Timestamp>,

    /// Only events about this workload or for its sake: its name, its cgroup, or a cgroup above it
    #[arg(long, value_name = "NAME", value_parser = cgroup_path)]
    workload: Option<String>,
}

pub(super) fn moment(text: &str) -> Result<Timestamp, String> {
    when::parse(text, &ZonedDateTime::now())
}

impl Filter {
    /// `paths` are those of the workloads that have the wanted name.
    fn admits(&self, entry: &Entry, paths: &BTreeSet<String>) -> bool {
        let (first, last) = entry.span();
        let is_about = |wanted: &String| {
            subjects(&entry.event).any(|it| is_wanted(it, wanted) || paths.contains(it.0))
        };
        self.since.is_none_or(|since| last >= since)
            && self.until.is_none_or(|until| first <= until)
            && self.workload.as_ref().is_none_or(is_about)
    }
}

/// The path and any other name of the workload that an event is about, and of its victims.
pub(super) fn subjects(event: &Event) -> impl Iterator<Item = (&str, Option<&str>)> {
    let own = event.workload.as_deref().map(|path| (path, event.name.as_deref()));
    own.into_iter().chain(event.victims.iter().map(|path| (path.as_str(), None)))
}

fn is_wanted((path, name): (&str, Option<&str>), wanted: &str) -> bool {
    cgroup::is_within(path, wanted) || names::is_named(path, name, wanted)
}

/// Workloads on the record, by path, from which to suggest a name.
#[derive(Default)]
pub(super) struct Known(BTreeMap<String, Option<String>>);

impl Known {
    const MOST: usize = 8192;

    pub(super) fn add(&mut self, event: &Event) {
        for (path, name) in subjects(event).take(Self::MOST.saturating_sub(self.0.len())) {
            let known = self.0.entry(path.into()).or_default();
            *known = name.map(Into::into).or(known.take());
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&str, Option<&str>)> + Clone {
        self.0.iter().map(|(path, name)| (path.as_str(), name.as_deref()))
    }
}

fn unreadable(state_dir: &Path, error: io::Error) -> Failure {
    let dir = state_dir.display();
    Failure::failed(format!("cannot read the record in {dir}: {error}; check it, as root"))
}

pub(super) fn for_each(state_dir: &Path, mut take: impl FnMut(Entry)) -> Result<(), Failure> {
    let mut read = || {
        let Some(mut reader) = Reader::open(state_dir)? else { return Ok(()) };
        while let Some(entry) = reader.next_entry()? {
            take(entry);
        }
        Ok(())
    };
    read().map_err(|error| unreadable(state_dir, error))
}

/// The paths of the workloads of this name, whether they are there now or on the record. Most events
/// give only a path. It is an error if there is none.
fn paths_of(wanted: &str, socket: &Path, state_dir: &Path) -> Result<BTreeSet<String>, Failure> {
    let (mut known, mut paths, mut is_found) = (Known::default(), BTreeSet::new(), false);
    let mut note = |(path, name): (&str, Option<&str>)| {
        is_found |= is_wanted((path, name), wanted);
        if name.is_some_and(|name| names::is_named("", Some(name), wanted)) {
            paths.insert(path.to_owned());
        }
    };
    for_each(state_dir, |entry| {
        subjects(&entry.event).for_each(&mut note);
        known.add(&entry.event);
    })?;
    if let Ok(Response::Status(status)) = client::call(socket, &Request::Status) {
        for WorkloadStatus { cgroup, name, .. } in status.workloads {
            note((&cgroup, name.as_deref()));
            known.0.insert(cgroup, name);
        }
    }
    is_found.then_some(paths).ok_or_else(|| Failure::invalid(names::unknown(wanted, known.iter())))
}

pub(super) fn show(
    (socket, state_dir): (&Path, &Path),
    filter: &Filter,
    output: Output,
) -> Result<(), Failure> {
    let zone = TimeZone::system();
    if let Some((since, until)) = filter.since.zip(filter.until)
        && since > until
    {
        let [since, until] = [since, until].map(|time| local(time, &zone));
        return Err(Failure::invalid(format!(
            "--since ({since}) is after --until ({until}); swap them, or add the dates"
        )));
    }
    let paths = filter.workload.as_ref().map(|wanted| paths_of(wanted, socket, state_dir));
    let paths = paths.transpose()?.unwrap_or_default();
    let unreadable = |error| unreadable(state_dir, error);
    let mut reader = Reader::open(state_dir).map_err(unreadable)?;
    let mut notes = Vec::new();
    let (mut shown, mut stopped) = (0_u64, Ok(()));
    output::stream(|out| {
        if output.json {
            write!(out, "{{\"events\": [")?;
        }
        while let Some(next) = reader.as_mut().and_then(|reader| reader.next_entry().transpose()) {
            match next {
                Ok(entry) if filter.admits(&entry, &paths) => {
                    if output.json {
                        let json = output::escape_json(&serde_json::to_string(&entry)?);
                        write!(out, "{}\n  {json}", if shown == 0 { "" } else { "," })?;
                    } else {
                        writeln!(out, "{}", line(&entry, &zone))?;
                    }
                    shown += 1;
                }
                Ok(_) => {}
                Err(error) => {
                    stopped = Err(error);
                    break;
                }
            }
        }
        match &reader {
            Some(reader) => notes = reader.notes(),
            None => notes.push(format!(
                "there is no record in {}: no agent has run, or it had another --state-dir",
                state_dir.display()
            )),
        }
        match (output.json, shown) {
            (true, _) => writeln!(out, "\n]}}"),
            (false, 0) => writeln!(out, "No events."),
            (false, _) => Ok(()),
        }
    })?;
    if let Some(since) = filter.since.filter(|since| *since > Timestamp::now()) {
        notes.push(format!("--since ({}) is in the future; add the date", local(since, &zone)));
    }
    notes.iter().for_each(|note| output::tell(&format!("note: {note}")));
    stopped.map_err(unreadable)
}

pub(super) fn local(time: Timestamp, zone: &TimeZone) -> String {
    time.to_zoned_datetime(zone.clone()).strftime("%F %T %:z").to_string()
}

pub(super) fn line(entry: &Entry, zone: &TimeZone) -> String {
    let repeats = entry.repeats.map(|repeats| {
        let [first, last] = [repeats.first, repeats.last].map(|time| local(time, zone));
        match repeats.times {
            1 => format!(" [again at {last}]"),
            times => format!(" [{times} more times, from {first} to {last}]"),
        }
    });
    let (time, kind) = (local(entry.time, zone), entry.event.kind.as_str());
    format!("{time}  {kind:7}  {}{}", plain(&entry.event.summary()), repeats.unwrap_or_default())
}
