//! `colo top`: asks the agent once a second, and shows what changed in between.

mod grid;
mod model;
mod screen;
mod terminal;

use std::{
    env,
    io::{self, IsTerminal},
    path::Path,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, bail};
use colo_core::model::Kind;
use jiff::Timestamp;

use self::model::{Model, Sample};
use super::{Failure, output::Output, page::Page};
use crate::api::{
    client,
    events::{Entry, Reader},
    protocol::{Request, Response},
};

const PAUSE: Duration = Duration::from_secs(1);
/// The columns and the most rows of the one frame that a pipe gets.
const PLAIN_SIZE: (usize, usize) = (120, 50);
/// How much of the record's end is read each time.
const RECENT_BYTES: u64 = 64 << 10;
const MAX_EVENTS: usize = 50;

pub(super) fn run(socket: &Path, state_dir: &Path, output: Output) -> Result<(), Failure> {
    let (socket, state_dir) = (socket.to_owned(), state_dir.to_owned());
    let take = move || sample(&socket, &state_dir);
    let mut model = Model::new(take()?);
    let is_dumb = env::var_os("TERM").is_some_and(|name| name == "dumb");
    if !output.json && !is_dumb && io::stdin().is_terminal() && io::stdout().is_terminal() {
        return terminal::watch(model, take).map_err(|error| {
            Failure::failed(format!("cannot use this terminal: {error}; try `colo top | cat`"))
        });
    }
    loop {
        thread::sleep(PAUSE);
        model.add(take()?);
        if let Some(report) = model.report() {
            return output.report(&report, |_| plain_frame(&model));
        }
    }
}

fn plain_frame(model: &Model) -> Page {
    let mut page = Page::default();
    let lines = screen::lines(model, PLAIN_SIZE, None);
    lines.iter().for_each(|line| page.line(&line.to_string()));
    page
}

fn sample(socket: &Path, state_dir: &Path) -> Result<Sample> {
    let ask = |request| match client::call(socket, &request)? {
        Response::Failed { message } => Err(anyhow!(message)),
        response => Ok(response),
    };
    let (Response::Usage(usage), Response::Status(status)) =
        (ask(Request::Usage)?, ask(Request::Status)?)
    else {
        bail!("the agent is older than this colo: restart it, or use `colo status`");
    };
    let place = state_dir.display();
    let events = match recent_events(state_dir) {
        Ok(Some(events)) => Ok(events),
        Ok(None) => Err(format!("There is no record in {place}: give the agent's --state-dir.")),
        Err(error) => Err(format!("Cannot read the record in {place}: {error}.")),
    };
    Ok(Sample { at: Instant::now(), time: Timestamp::now(), usage: *usage, status, events })
}

/// Newest first. Features' changes of state are left out, since their present state is shown.
fn recent_events(state_dir: &Path) -> io::Result<Option<Vec<Entry>>> {
    let Some(mut reader) = Reader::open(state_dir)? else { return Ok(None) };
    reader.skip_to_last(RECENT_BYTES)?;
    let mut entries = Vec::new();
    while let Some(entry) = reader.next_entry()? {
        if entry.event.kind != Kind::State || entry.event.workload.is_some() {
            entries.push(entry);
        }
    }
    Ok(Some(entries.into_iter().rev().take(MAX_EVENTS).collect()))
}

#[cfg(test)]
mod tests;
