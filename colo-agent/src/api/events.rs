//! What the agent did, and why: told to the log, and kept for `colo events`.

mod fold;
mod segments;
mod writer;

use std::{
    fs,
    path::{Path, PathBuf},
    sync::{
        Arc, Mutex, PoisonError,
        mpsc::{self, SyncSender},
    },
    thread::{self, JoinHandle},
};

use colo_core::{
    model::{Event, Kind},
    policy::measures::Victims,
    text::plain,
};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub(crate) use self::segments::{Reader, dir};
use self::writer::Writer;
use super::tally::Tally;

/// The most that the record keeps of each of an event's texts.
const MAX_TEXT_BYTES: usize = 4096;
const MAX_VICTIMS: usize = 16;
/// Past this many, events that wait for standard error are kept in the record alone.
const MAX_UNTOLD: usize = 256;

fn running_file(state_dir: &Path) -> PathBuf {
    dir(state_dir).join("running")
}

/// Writes the event to standard error.
fn tell(event: &Event) {
    match event.kind {
        Kind::Warning => tracing::warn!("{}", plain(&event.summary())),
        _ => tracing::info!("{}", plain(&event.summary())),
    }
}

/// An event as the record holds it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub time: Timestamp,
    #[serde(flatten)]
    pub event: Event,
    /// Set if this stands for repeats of an earlier entry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repeats: Option<Repeats>,
}

impl Entry {
    /// When it first and last happened.
    pub(crate) fn span(&self) -> (Timestamp, Timestamp) {
        self.repeats.map_or((self.time, self.time), |repeats| (repeats.first, repeats.last))
    }

    fn now(event: Event) -> Self {
        Self { time: Timestamp::now(), event, repeats: None }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Repeats {
    pub times: u64,
    pub first: Timestamp,
    pub last: Timestamp,
}

/// The default only logs. Dropping the last clone writes out what is pending.
#[derive(Clone, Default)]
pub(crate) struct Log {
    writer: Option<Arc<Writer>>,
    collected: Option<Arc<Mutex<Vec<Event>>>>,
    /// Where events go on their way to standard error, if not straight there.
    echo: Option<SyncSender<Event>>,
    tally: Arc<Mutex<Tally>>,
    /// Those of the present plan and of the last, whose measures are being lifted.
    victims: Arc<Mutex<[Victims; 2]>>,
}

impl Log {
    /// A log that also appends to the record. Hold the node lock. Trouble with the disk costs
    /// events, which are counted, and is never an error.
    pub(crate) fn open(state_dir: &Path) -> Self {
        let writer = Writer::start(segments::dir(state_dir))
            .inspect_err(|error| tracing::warn!("no events will be kept: {error}"));
        let log = Self { writer: writer.ok().map(Arc::new), ..Self::default() };
        if let Ok(agent) = fs::read_to_string(running_file(state_dir)) {
            let event =
                Event::warning(format!("colo-agent crashed, or was killed: {}", agent.trim()));
            log.record(event.because("it left no record of stopping, as after a power cut too"));
            Self::set_running(state_dir, false);
        }
        log
    }

    /// Leaves a file while an agent runs, by which whoever next opens the record knows of a crash.
    pub(crate) fn set_running(state_dir: &Path, is_running: bool) {
        let (file, pid) = (running_file(state_dir), std::process::id());
        let _ = match is_running {
            true => fs::create_dir_all(dir(state_dir))
                .and_then(|()| fs::write(file, format!("pid {pid}"))),
            false => fs::remove_file(file),
        };
    }

    /// From now on, an action on one of these batch workloads names those for whose sake it is.
    pub(crate) fn set_victims(&self, victims: Victims) {
        let mut both = self.victims.lock().unwrap_or_else(PoisonError::into_inner);
        both[1] = std::mem::replace(&mut both[0], victims);
    }

    /// As [`Self::open`], and keeps its events for [`Self::collected`].
    pub(crate) fn collecting(state_dir: &Path) -> Self {
        Self { collected: Some(Arc::default()), ..Self::open(state_dir) }
    }

    /// A log that never waits for standard error either. The thread ends after its last clone.
    pub(crate) fn detached(&self) -> std::io::Result<(Self, JoinHandle<()>)> {
        let (echo, events) = mpsc::sync_channel::<Event>(MAX_UNTOLD);
        let thread = thread::Builder::new().name("log".into());
        let thread = thread.spawn(move || events.iter().for_each(|event| tell(&event)))?;
        Ok((Self { echo: Some(echo), ..self.clone() }, thread))
    }

    /// For the record alone.
    pub(crate) fn record_quietly(&self, event: Event) {
        Self { echo: Some(mpsc::sync_channel(0).0), ..self.clone() }.record(event);
    }

    /// Never waits for the record's disk.
    pub(crate) fn record(&self, mut event: Event) {
        if let Some(job) = event
            .workload
            .as_ref()
            .filter(|_| event.kind == Kind::Action && event.victims.is_empty())
        {
            let both = self.victims.lock().unwrap_or_else(PoisonError::into_inner);
            let victims = both.iter().find_map(|victims| victims.get(job));
            // The job may be under another measure too, whose evidence is not about them.
            let is_cited =
                |victim: &&String| event.evidence.as_ref().is_none_or(|it| it.contains(*victim));
            let victims = victims.into_iter().flatten().filter(is_cited);
            event.victims = victims.take(MAX_VICTIMS).cloned().collect();
        }
        self.count(|tally| tally.events[event.kind as usize] += 1);
        match &self.echo {
            Some(echo) => drop(echo.try_send(event.clone())),
            None => tell(&event),
        }
        if let Some(events) = &self.collected {
            events.lock().unwrap_or_else(PoisonError::into_inner).push(event.clone());
        }
        if let Some(writer) = &self.writer {
            let Event { workload, name, message, evidence, by, .. } = &mut event;
            for text in workload.iter_mut().chain(name).chain([message]).chain(evidence).chain(by) {
                text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
            }
            writer.submit(Entry::now(event));
        }
    }

    /// The fast loop shares the tally, so `with` must not wait, nor record an event.
    pub(crate) fn count<T>(&self, with: impl FnOnce(&mut Tally) -> T) -> T {
        with(&mut self.tally.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Waits until `colo events` would show what has been recorded, or half a second.
    pub(crate) fn flush(&self) {
        if let Some(writer) = &self.writer {
            writer.flush(false);
        }
    }

    pub(crate) fn collected(&self) -> Vec<Event> {
        let events = self.collected.iter();
        events
            .flat_map(|events| events.lock().unwrap_or_else(PoisonError::into_inner).clone())
            .collect()
    }
}

#[cfg(test)]
mod tests;
