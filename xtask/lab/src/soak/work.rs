//! The processes of the soak. They give every policy of the agent something to act on.

use std::{
    fs::File,
    hint::black_box,
    os::unix::fs::{FileExt, OpenOptionsExt},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::{
    cpu::{burn, work::pin},
    fixture::actor,
    io, role,
};

/// All work starts on one CPU, so that online waits behind batch and the agent has the other.
const SHARED_CPU: usize = 1;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Duty {
    pub busy_ms: u64,
    pub rest_ms: u64,
    /// Whether it writes to the disk in each round, or reads.
    pub writes: bool,
}

#[repr(align(4096))]
struct Aligned([u8; 64 << 10]);

pub(super) fn toil(Duty { busy_ms, rest_ms, writes }: Duty) -> Result<()> {
    pin(Some(SHARED_CPU))?;
    let disk =
        File::options().read(true).write(true).custom_flags(libc::O_DIRECT).open(io::PATH)?;
    let mut block = Box::new(Aligned([0; _]));
    actor::ready();
    while !actor::stopping() {
        let start = Instant::now();
        while start.elapsed() < Duration::from_millis(busy_ms) {
            burn(20);
        }
        match writes {
            true => disk.write_all_at(&block.0, 0)?,
            false => disk.read_exact_at(&mut block.0[..4096], 0)?,
        }
        thread::sleep(Duration::from_millis(rest_ms));
    }
    Ok(())
}
role!(toil);

/// Takes so many MiB, is ready, and holds them.
pub(crate) fn hold(mib: u64) -> Result<()> {
    let mut held = vec![0_u8; usize::try_from(mib << 20)?];
    held.iter_mut().step_by(4096).for_each(|byte| *byte = 1);
    actor::ready();
    while !actor::stopping() {
        thread::sleep(Duration::from_millis(50));
    }
    black_box(held);
    Ok(())
}
role!(hold);
