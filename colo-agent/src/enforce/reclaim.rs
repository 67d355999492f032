//! The writes that make the kernel reclaim. They block for as long as that takes, so each has a thread.

use std::{io, sync::mpsc, thread, time::Duration};

use anyhow::{Context, Result};

use super::{Enforcer, Errand};
use crate::{cgroup::Cgroup, knob::Knob, sense::memory};

/// A write in progress holds up the removal of its cgroup, so none is long.
const CHUNK: u64 = 16 << 20;
const LOOK_EVERY: Duration = Duration::from_micros(500);
const MAX_LOOKS: usize = 100;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Reclaimed {
    pub bytes: u64,
    /// Whether the kernel found next to nothing.
    pub is_short: bool,
}

impl Enforcer {
    /// Drops a cgroup's cache and swaps its memory out, the coldest first.
    pub(crate) fn reclaim(&self, cgroup: &Cgroup, bytes: u64) -> Errand<Reclaimed> {
        Errand::start("reclaim", cgroup, move |cgroup, wanted| {
            let mut done = 0;
            while done < bytes && wanted.strong_count() > 0 && cgroup.exists() {
                let (chunk, before) = (CHUNK.min(bytes - done), memory::charged(cgroup));
                let Err(error) = cgroup.write("memory.reclaim", &chunk.to_string()) else {
                    done += chunk;
                    continue;
                };
                let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
                if kind != Some(io::ErrorKind::WouldBlock) && cgroup.exists() {
                    return Err(error);
                }
                let fall = before.zip(memory::charged(cgroup)).map(|(a, b)| a.saturating_sub(b));
                let bytes = done + fall.unwrap_or(0);
                return Ok(Reclaimed { bytes, is_short: bytes < chunk / 4 });
            }
            Ok(Reclaimed { bytes: done, is_short: false })
        })
    }
}

/// The kernel sets `memory.high` and then reclaims down to it. This waits only for the first.
pub(super) fn set_high(cgroup: &Cgroup, value: &str) -> Result<()> {
    let (report, outcome) = mpsc::sync_channel(0);
    let (target, text) = (cgroup.clone(), value.to_owned());
    let write = move || {
        let _ = report.send(Ok(()));
        let _ = report.send(target.write(Knob::High.file(), &text));
    };
    thread::Builder::new().name("reclaim".into()).spawn(write).context("cannot start a thread")?;
    // Once the thread runs, its write cannot land after a later one.
    outcome.recv()??;
    for _ in 0..MAX_LOOKS {
        match outcome.recv_timeout(LOOK_EVERY) {
            Ok(outcome) => return outcome,
            Err(_) if Knob::High.read(cgroup).is_none_or(|now| now == value) => break,
            Err(_) => {}
        }
    }
    Ok(())
}
