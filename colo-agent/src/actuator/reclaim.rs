//! The writes that make the kernel reclaim. They block for as long as that takes, so each has a
//! thread.

use std::{collections::BTreeMap, io, thread, time::Duration};

use anyhow::{Result, ensure};
use colo_core::model::{Cgroup, Knob};

use super::{BlockingTask, Enforcer};
use crate::{
    actuator::cgroup::WriteCgroup,
    kernel::{cgroup::ReadCgroup, memory},
};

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
    pub(super) fn reclaim(&self, cgroup: &Cgroup, bytes: u64) -> BlockingTask<Reclaimed> {
        BlockingTask::start("reclaim", cgroup, move |cgroup, wanted| {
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

/// The kernel sets `memory.high`, and then reclaims down to it. So a write has landed long before it
/// returns. These are the ones that have been seen to do neither, each with its value.
#[derive(Default)]
pub(super) struct HighWrites(BTreeMap<Cgroup, (BlockingTask, String)>);

impl HighWrites {
    /// Waits a moment for it to land.
    pub(super) fn start(&mut self, cgroup: &Cgroup, value: &str) -> Result<()> {
        let text = value.to_owned();
        let write = BlockingTask::start("reclaim", cgroup, move |it, _| it.set(Knob::High, &text));
        for _ in 0..MAX_LOOKS {
            thread::sleep(LOOK_EVERY);
            if let Some(outcome) = landed(&write, cgroup, value) {
                return outcome;
            }
        }
        self.0.insert(cgroup.clone(), (write, value.into()));
        Ok(())
    }

    /// Until this succeeds, a later write could be overtaken by an earlier one.
    pub(super) fn check_landed(&mut self, cgroup: &Cgroup) -> Result<()> {
        self.0.retain(|cgroup, (write, value)| landed(write, cgroup, value).is_none());
        ensure!(!self.0.contains_key(cgroup), "a write to its memory.high has yet to land");
        Ok(())
    }
}

fn landed(write: &BlockingTask, cgroup: &Cgroup, value: &str) -> Option<Result<()>> {
    write.poll().or_else(|| (cgroup.knob(Knob::High)? == value).then_some(Ok(())))
}

#[test]
fn memory_high_is_not_written_again_until_a_slow_write_has_landed() {
    let dir = tempfile::tempdir().unwrap();
    let (cgroup, file) = (Cgroup::at(dir.path().into()).unwrap(), dir.path().join("memory.high"));
    std::fs::write(&file, "max").unwrap();
    let (_open_gate, gate) = std::sync::mpsc::channel::<()>();
    let slow = BlockingTask::start("test", &cgroup, move |_, _| Ok(gate.recv()?));
    let mut writes = HighWrites([(cgroup.clone(), (slow, "4096".into()))].into());
    assert!(writes.check_landed(&cgroup).is_err());
    std::fs::write(&file, "4096").unwrap();
    assert!(writes.check_landed(&cgroup).is_ok());
}
