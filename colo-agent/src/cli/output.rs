//! The only place where the CLI writes to its standard streams.

use std::{
    io::{self, BufWriter, ErrorKind, IsTerminal, StdoutLock, Write},
    os::fd::AsFd,
    sync::Mutex,
    time::{Duration, Instant},
};

use colo_core::text::{is_invisible, plain};
use serde::Serialize;

use super::{
    Failure,
    page::{Page, wrap},
};

type Stream = BufWriter<StdoutLock<'static>>;

#[derive(Clone, Copy)]
pub(super) struct Output {
    pub json: bool,
}

impl Output {
    pub(super) fn report<T: Serialize>(
        self,
        report: &T,
        view: impl FnOnce(&T) -> Page,
    ) -> Result<(), Failure> {
        print(&if self.json {
            json(report)?
        } else {
            view(report).into_text(width_of(&io::stdout()))
        })
    }

    /// For a script to read.
    pub(super) fn value(self, report: &impl Serialize, text: &str) -> Result<(), Failure> {
        print(&if self.json { json(report)? } else { format!("{}\n", plain(text)) })
    }

    /// A change that went through is silent, but for the agent's notes on it.
    pub(super) fn done(self, notes: &[String]) -> Result<(), Failure> {
        if self.json {
            return print(&json(&serde_json::json!({ "notes": notes }))?);
        }
        notes.iter().for_each(|note| tell(&format!("note: {note}")));
        Ok(())
    }
}

/// Writes a line to standard error. If that fails there is nowhere left to say so.
pub(super) fn tell(message: &str) {
    let text = format!("colo: {}", plain(message));
    let wrapped = width_of(&io::stderr()).map(|width| wrap(&text, width, 2));
    let _ = writeln!(io::stderr(), "{}", wrapped.unwrap_or(text));
}

/// `None` if it is not a terminal, or one that does not know.
pub(super) fn width_of(stream: &impl AsFd) -> Option<usize> {
    let columns = rustix::termios::tcgetwinsize(stream).ok()?.ws_col;
    (columns >= 20).then_some(columns.into())
}

/// A line on standard error that rewrites itself, if that is a terminal, and goes when dropped.
pub(super) struct Progress {
    /// When it may next be written.
    due: Option<Mutex<Instant>>,
}

impl Progress {
    const CLEAR: &str = "\r\x1b[K";

    pub(super) fn new() -> Self {
        Self { due: io::stderr().is_terminal().then(|| Mutex::new(Instant::now())) }
    }

    pub(super) fn is_shown(&self) -> bool {
        self.due.is_some()
    }

    pub(super) fn show(&self, text: &str) {
        if let Some(Ok(mut due)) = self.due.as_ref().map(Mutex::lock)
            && Instant::now() >= *due
        {
            *due = Instant::now() + Duration::from_millis(100);
            let _ = write!(io::stderr(), "{}{}", Self::CLEAR, plain(text));
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.due.is_some() {
            let _ = write!(io::stderr(), "{}", Self::CLEAR);
        }
    }
}

fn print(text: &str) -> Result<(), Failure> {
    stream(|out| out.write_all(text.as_bytes()))
}

/// For output too long to hold. What `write` writes must already be escaped.
pub(super) fn stream(write: impl FnOnce(&mut Stream) -> io::Result<()>) -> Result<(), Failure> {
    let mut stdout = BufWriter::new(io::stdout().lock());
    match write(&mut stdout).and_then(|()| stdout.flush()) {
        // A reader such as `head` leaves once it has seen enough.
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            Err(Failure::failed(format!("cannot write the output: {error}")))
        }
        _ => Ok(()),
    }
}

pub(super) fn json(report: &impl Serialize) -> Result<String, Failure> {
    Ok(escape_json(&serde_json::to_string_pretty(report).map_err(Failure::failed)?) + "\n")
}

/// Makes JSON safe on a terminal too: serde_json escapes only the C0 controls.
pub(super) fn escape_json(json: &str) -> String {
    let mut text = String::new();
    for c in json.chars() {
        if c != '\n' && is_invisible(c) {
            text.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
        } else {
            text.push(c);
        }
    }
    text
}
