//! The processes of the incident scenarios: victims that time their requests, and their neighbours.

use std::{
    fs::{self, File},
    hint::black_box,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::{
    cpu::work::{burn, pin},
    fixture::{actor, now},
};

pub(super) const DISK: &str = "/dev/nullb0";
/// While this file exists, the modelled victim is slow for reasons of its own.
pub(super) const SULK: &str = "/run/lab/sulk";
const DISK_THREADS: usize = 8;
/// More than a core's own caches hold, and less than the shared one does.
const CHASED_BYTES: usize = 4 << 20;
const STREAMED_BYTES: usize = 256 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Victim {
    /// Reads a block of [`DISK`].
    Reader,
    /// Takes one page fault, and more time the more that the cgroup in this directory has just run.
    /// That is what a shared cache does to it, which an emulator lacks.
    Model(PathBuf),
    /// Chases pointers through the shared cache, on CPU 0.
    Chaser,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Neighbour {
    /// Computes, and touches no memory.
    Spinner,
    /// Keeps [`DISK`]'s queue long.
    Flooder,
    /// Sweeps the shared cache.
    Streamer,
}

/// When each request began, and how long it took.
pub(super) type Requests = Vec<(Duration, Duration)>;

pub(super) fn victim(victim: Victim) -> Result<Requests> {
    match victim {
        Victim::Reader => {
            let disk = open_disk()?;
            serve(|| read_block(&disk))
        }
        Victim::Model(rival) => {
            let mut before = cpu_micros(&rival)?;
            serve(|| {
                let used = cpu_micros(&rival)?;
                let evicted = (used - std::mem::replace(&mut before, used)).min(10_000) / 2;
                burn(
                    1000 + u32::try_from(evicted)? + if Path::new(SULK).exists() { 500 } else { 0 },
                );
                // The allocator maps and unmaps a block this large, and touches one page of it.
                black_box(Vec::<u8>::with_capacity(64 << 20));
                Ok(())
            })
        }
        Victim::Chaser => {
            pin(Some(0))?;
            let mut order: Vec<_> = (0..CHASED_BYTES / size_of::<usize>()).collect();
            fastrand::Rng::with_seed(1).shuffle(&mut order);
            let mut next = vec![0; order.len()];
            order.iter().zip(order.iter().cycle().skip(1)).for_each(|(&at, &to)| next[at] = to);
            let mut at = 0;
            serve(|| {
                at = black_box((0..500_000).fold(at, |at, _| next[at]));
                Ok(())
            })
        }
    }
}
crate::role!(victim);

/// Runs on the last CPU.
pub(super) fn neighbour(neighbour: Neighbour) -> Result<()> {
    pin(Some(thread::available_parallelism()?.get() - 1))?;
    actor::ready();
    match neighbour {
        Neighbour::Spinner => repeat(|| {
            burn(1000);
            Ok(())
        }),
        Neighbour::Flooder => {
            let disk = open_disk()?;
            let flood = || {
                repeat(|| {
                    burn(200);
                    read_block(&disk)
                })
            };
            thread::scope(|scope| {
                let threads: Vec<_> = (0..DISK_THREADS).map(|_| scope.spawn(flood)).collect();
                threads
                    .into_iter()
                    .try_for_each(|it| it.join().ok().context("a thread panicked")?)
            })
        }
        Neighbour::Streamer => {
            let mut memory = vec![0u8; STREAMED_BYTES];
            repeat(|| {
                memory.iter_mut().step_by(64).for_each(|byte| *byte = byte.wrapping_add(1));
                black_box(&memory);
                Ok(())
            })
        }
    }
}
crate::role!(neighbour);

fn serve(mut request: impl FnMut() -> Result<()>) -> Result<Requests> {
    let mut requests = Requests::new();
    actor::ready();
    repeat(|| {
        thread::sleep(Duration::from_millis(12));
        let start = now();
        request()?;
        requests.push((start, now() - start));
        Ok(())
    })?;
    Ok(requests)
}

fn repeat(mut work: impl FnMut() -> Result<()>) -> Result<()> {
    while !actor::stopping() {
        work()?;
    }
    Ok(())
}

fn cpu_micros(cgroup: &Path) -> Result<u64> {
    let text = fs::read_to_string(cgroup.join("cpu.stat"))?;
    let micros = text.lines().find_map(|line| line.strip_prefix("usage_usec "));
    Ok(micros.context("cpu.stat has no usage")?.parse()?)
}

pub(crate) fn open_disk() -> Result<File> {
    Ok(File::options().read(true).custom_flags(libc::O_DIRECT).open(DISK)?)
}

pub(crate) fn read_block(disk: &File) -> Result<()> {
    #[repr(align(4096))]
    struct Block([u8; 4096]);
    Ok(disk.read_exact_at(&mut Block([0; 4096]).0, 0)?)
}
