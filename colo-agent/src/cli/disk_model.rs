//! `colo io measure`: times a disk through a scratch file, for a model that `io.cost` can use.

use std::{
    fs::{self, File},
    os::unix::fs::{FileExt, MetadataExt},
    path::Path,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use colo_core::{
    config::CostModel,
    model::{Device, Knob},
};
use nix::{
    fcntl::{FcntlArg, OFlag, fcntl},
    sys::statvfs::statvfs,
};
use serde::Serialize;

use super::{Failure, Output, page::Page, present};
use crate::{
    api::{client, protocol::Request},
    kernel::{
        cgroup::{Hierarchies, ReadCgroup},
        disks::{self, Disk},
        io::{Counters, Flows},
    },
};

const LARGE: u64 = 1 << 20;
const SMALL: u64 = 4 << 10;
const FILE_SIZE: u64 = 256 << 20;
/// Between two bursts nothing is in flight, so others' IO can be counted.
const BURST: Duration = Duration::from_millis(200);
const BURSTS: u32 = 5;
/// The most that one burst moves. With the file, at most 4 GiB are written in all.
const BURST_BYTES: u64 = 256 << 20;
/// In bytes read and written: what the file system may add to a burst by itself.
const ALLOWANCE: [u64; 2] = [16 << 10, 512 << 10];

#[derive(Serialize)]
struct Measured {
    disk: String,
    model: CostModel,
}

#[derive(Clone, Copy)]
struct Pattern {
    size: u64,
    is_write: bool,
    is_random: bool,
}

pub(super) fn run(socket: &Path, dir: &Path, write: bool, output: Output) -> Result<(), Failure> {
    let disk = disk_under(dir).map_err(|error| Failure::invalid(format!("{error:#}")))?;
    if write {
        // A missing agent shows before the disk is loaded.
        client::call(socket, &Request::Status)?;
    }
    let measured = Measured { model: Scratch::new(dir, disk.device)?.measure()?, disk: disk.name };
    output.report(&measured, |Measured { disk, model }| {
        let mut page = Page::default();
        page.line("[io.models]");
        page.line(&format!("{disk} = \"{model}\""));
        page
    })?;
    let Measured { disk, model } = measured;
    if write {
        present(client::call(socket, &Request::IoModel { disk, model })?, Output { json: false })?;
    }
    Ok(())
}

fn disk_under(dir: &Path) -> Result<Disk> {
    let shown = dir.display();
    let metadata = fs::metadata(dir).with_context(|| format!("cannot read {shown}"))?;
    ensure!(metadata.is_dir(), "{shown} is not a directory: name one on the disk");
    let device = Device(libc::major(metadata.dev()), libc::minor(metadata.dev()));
    match &disks::under(device)[..] {
        [disk] if !disk.is_timed => anyhow::bail!(
            "the kernel does not count the IO of {}, so others' could not be seen: see `colo doctor`",
            disk.name
        ),
        [disk] if has_cost(disk) => anyhow::bail!(
            "io.cost holds {} to its present model: run `colo off io` first, and `colo on io` after",
            disk.name
        ),
        [disk] => Ok(disk.clone()),
        [] => anyhow::bail!("{shown} is not directly on a disk: name a directory on ext4 or XFS"),
        _ => anyhow::bail!("{shown} spans several disks: name a directory that is on one"),
    }
}

fn has_cost(disk: &Disk) -> bool {
    let root = Hierarchies::find().ok().and_then(|it| it.root());
    root.and_then(|root| root.knob(Knob::CostQos(disk.device)))
        .is_some_and(|it| it.starts_with("enable=1"))
}

/// It has no name, so nothing is left however the command ends.
struct Scratch {
    file: File,
    device: Device,
    size: u64,
    /// Where the next sequential request goes.
    cursor: AtomicU64,
}

impl Scratch {
    fn new(dir: &Path, device: Device) -> Result<Self> {
        let room = statvfs(dir)?;
        let room = room.blocks_available() * room.fragment_size();
        ensure!(room >= 4 * FILE_SIZE, "{} has under 1 GiB free: make room", dir.display());
        let file = tempfile::tempfile_in(dir).context("cannot make a scratch file")?;
        fcntl(&file, FcntlArg::F_SETFL(OFlag::O_DIRECT))
            .context("the file system has no direct IO")?;
        Ok(Self { file, device, size: FILE_SIZE, cursor: AtomicU64::new(0) })
    }

    fn measure(mut self) -> Result<CostModel> {
        let before = self.counters()?;
        thread::sleep(Duration::from_secs(1));
        self.ensure_unused(before, [0; 2])?;

        // Holes would be read from memory.
        let (fill, mut written) = (Pattern { size: LARGE, is_write: true, is_random: false }, 0);
        for _ in 0..3 * BURSTS {
            if written < FILE_SIZE {
                written += self.burst(fill, FILE_SIZE - written, false)?.0;
            }
        }
        self.size = written.min(FILE_SIZE);
        self.file.sync_all()?;

        let mut figures = [0; 6];
        let patterns = [false, true].into_iter().flat_map(|is_write| {
            [(LARGE, false), (SMALL, false), (SMALL, true)].map(|(size, is_random)| Pattern {
                size,
                is_write,
                is_random,
            })
        });
        for (figure, pattern) in figures.iter_mut().zip(patterns) {
            self.cursor.store(0, Relaxed);
            let (mut bytes, mut took) = (0, Duration::ZERO);
            for _ in 0..BURSTS {
                let burst = self.burst(pattern, BURST_BYTES, true)?;
                (bytes, took) = (bytes + burst.0, took + burst.1);
            }
            let amount = if pattern.size == LARGE { bytes } else { bytes / SMALL };
            *figure = colo_core::policy::whole(amount as f64 / took.as_secs_f64()).max(1);
        }
        Ok(CostModel::Linear(figures))
    }

    /// Returns the bytes that it moved, and how long that took.
    fn burst(&self, pattern: Pattern, most: u64, is_timed: bool) -> Result<(u64, Duration)> {
        let (before, start, moved) = (self.counters()?, Instant::now(), AtomicU64::new(0));
        let work = || {
            let size = usize::try_from(pattern.size)?;
            // Some disks compress, or skip zeroes.
            let mut buffer = vec![0; size + 4096];
            let aligned = buffer.as_ptr().align_offset(4096);
            let buffer = &mut buffer[aligned..][..size];
            if pattern.is_write {
                fastrand::fill(&mut buffer[..4096]);
                (4096..size).step_by(4096).for_each(|at| buffer.copy_within(..4096, at));
            }
            let reserve = |sum| (sum < most).then_some(sum + pattern.size);
            while start.elapsed() < BURST && moved.fetch_update(Relaxed, Relaxed, reserve).is_ok() {
                let at = match pattern.is_random {
                    true => fastrand::u64(..self.size / pattern.size) * pattern.size,
                    false => self.cursor.fetch_add(pattern.size, Relaxed) % self.size,
                };
                match pattern.is_write {
                    true => self.file.write_all_at(buffer, at),
                    false => self.file.read_exact_at(buffer, at),
                }
                .context("IO on the scratch file failed")?;
            }
            anyhow::Ok(())
        };
        let depth = if pattern.size == LARGE { 8 } else { 64 };
        thread::scope(|scope| {
            let threads: Vec<_> =
                (0..if is_timed { depth } else { 2 }).map(|_| scope.spawn(work)).collect();
            threads.into_iter().try_for_each(|it| it.join().ok().context("a thread crashed")?)
        })?;
        let (took, moved) = (start.elapsed(), moved.into_inner());
        // Growing the file makes the file system read and write its own records.
        if is_timed {
            self.ensure_unused(before, if pattern.is_write { [0, moved] } else { [moved, 0] })?;
        }
        Ok((moved, took))
    }

    fn counters(&self) -> Result<Flows> {
        Ok(Counters::of_disks().context("cannot read /proc/diskstats")?.get(self.device))
    }

    fn ensure_unused(&self, before: Flows, own: [u64; 2]) -> Result<()> {
        let after = self.counters()?;
        let has_reached = |it: usize| after[it].bytes >= before[it].bytes + own[it] / 2;
        ensure!(has_reached(0) && has_reached(1), "the file system caches direct IO: use another");
        let is_ours = |it: usize| after[it].bytes <= before[it].bytes + own[it] + ALLOWANCE[it];
        ensure!(
            is_ours(0) && is_ours(1),
            "other work is using the disk, so the measurement has stopped: try at a quieter time"
        );
        Ok(())
    }
}
