//! `colo events`: streams the record from disk, so it needs no agent and little memory.

use std::{
    io::{self, Write},
    path::Path,
};

use colo_core::{config::cgroup_path, model::cgroup, text::plain};
use jiff::{Timestamp, ZonedDateTime, tz::TimeZone};

use super::{
    Failure,
    output::{self, Output},
    when,
};
use crate::api::events::{Entry, Reader};

#[derive(clap::Args)]
pub(super) struct Filter {
    /// From this time on: 2h, 03:00, 2026-01-31, "2026-01-31 03:00", RFC 3339 or Unix seconds
    #[arg(long, value_name = "TIME", value_parser = moment, allow_hyphen_values = true)]
    since: Option<Timestamp>,

    /// Up to this time, in the same forms; a date is its first moment
    #[arg(long, value_name = "TIME", value_parser = moment, allow_hyphen_values = true)]
    until: Option<Timestamp>,

    /// Only this workload: its cgroup, a cgroup above it, its last component, or a container's name
    #[arg(long, value_name = "CGROUP", value_parser = cgroup_path)]
    workload: Option<String>,
}

fn moment(text: &str) -> Result<Timestamp, String> {
    when::parse(text, &ZonedDateTime::now())
}

impl Filter {
    fn admits(&self, entry: &Entry) -> bool {
        let (first, last) = entry.repeats.map_or((entry.time, entry.time), |r| (r.first, r.last));
        let is_about = |wanted: &String| {
            let path = entry.event.workload.as_deref();
            entry.event.name.as_ref() == Some(wanted)
                || path.is_some_and(|path| {
                    cgroup::is_within(path, wanted) || cgroup::name(path) == wanted
                })
        };
        self.since.is_none_or(|since| last >= since)
            && self.until.is_none_or(|until| first <= until)
            && self.workload.as_ref().is_none_or(is_about)
    }
}

pub(super) fn show(state_dir: &Path, filter: &Filter, output: Output) -> Result<(), Failure> {
    let zone = TimeZone::system();
    if let Some((since, until)) = filter.since.zip(filter.until)
        && since > until
    {
        let [since, until] = [since, until].map(|time| local(time, &zone));
        return Err(Failure::invalid(format!(
            "--since ({since}) is after --until ({until}); swap them, or add the dates"
        )));
    }
    let unreadable = |error: io::Error| {
        let dir = state_dir.display();
        Failure::failed(format!("cannot read the record in {dir}: {error}; check it, as root"))
    };
    let mut reader = Reader::open(state_dir).map_err(unreadable)?;
    let mut notes = Vec::new();
    let (mut shown, mut stopped) = (0_u64, Ok(()));
    output::stream(|out| {
        if output.json {
            write!(out, "{{\"events\": [")?;
        }
        while let Some(next) = reader.as_mut().and_then(|reader| reader.next_entry().transpose()) {
            match next {
                Ok(entry) if filter.admits(&entry) => {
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

fn local(time: Timestamp, zone: &TimeZone) -> String {
    time.to_zoned_datetime(zone.clone()).strftime("%F %T %:z").to_string()
}

fn line(entry: &Entry, zone: &TimeZone) -> String {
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
