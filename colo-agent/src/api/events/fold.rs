//! Folds repeats, so that one fight with a cgroup's owner cannot push the week out of the record.
//!
//! An event is written when first seen. Its repeats in the next minute are counted, and written as
//! one entry when the minute ends. While it goes on repeating, that window doubles, up to an hour.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use jiff::Timestamp;

use super::{Entry, Event, Kind, Repeats};

const FIRST_WINDOW: Duration = Duration::from_secs(60);
const LAST_WINDOW: Duration = Duration::from_secs(3600);
/// Beyond this many different events at once, the rest are written as they come.
const MAX_TRACKED: usize = 4096;

struct Window {
    start: Instant,
    length: Duration,
    repeats: Option<Repeats>,
}

#[derive(Default)]
pub(super) struct Folder(BTreeMap<Event, Window>);

impl Folder {
    /// What to write, now that `entry` has happened.
    pub(super) fn admit(&mut self, entry: Entry, now: Instant) -> Vec<Entry> {
        let Entry { time, event, .. } = &entry;
        let mut due = Vec::new();
        if event.kind == Kind::Command {
            // What follows from a command is news, even if it was also done a moment ago.
            due = self.close(*time, |old| event.workload.is_none() || old == &event.workload);
        } else if let Some(window) = self.0.get_mut(event) {
            let none_yet = Repeats { times: 0, first: *time, last: *time };
            let repeats = window.repeats.get_or_insert(none_yet);
            repeats.times += 1;
            repeats.last = *time;
            return due;
        } else if self.0.len() < MAX_TRACKED {
            self.0
                .insert(event.clone(), Window { start: now, length: FIRST_WINDOW, repeats: None });
        }
        due.push(entry);
        due
    }

    /// The repeats of the windows that have ended.
    pub(super) fn expire(&mut self, time: Timestamp, now: Instant) -> Vec<Entry> {
        let mut due = Vec::new();
        self.0.retain(|event, window| {
            if now < window.start + window.length {
                return true;
            }
            let Some(repeats) = window.repeats.take() else { return false };
            due.push((event.clone(), repeats));
            (window.start, window.length) = (now, LAST_WINDOW.min(window.length * 2));
            true
        });
        entries(due, time)
    }

    /// Ends the windows of the chosen workloads early, and gives their repeats.
    pub(super) fn close(
        &mut self,
        time: Timestamp,
        chosen: impl Fn(&Option<String>) -> bool,
    ) -> Vec<Entry> {
        let closed = self.0.extract_if(.., |event, _| chosen(&event.workload));
        entries(closed.filter_map(|(event, window)| Some((event, window.repeats?))).collect(), time)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// In the order of their last repeats, so that a state that flapped ends as it really did.
fn entries(mut folded: Vec<(Event, Repeats)>, time: Timestamp) -> Vec<Entry> {
    folded.sort_by_key(|(_, repeats)| repeats.last);
    let entry = |(event, repeats)| Entry { time, event, repeats: Some(repeats) };
    folded.into_iter().map(entry).collect()
}
