//! Online reads beside batch writes, by fio, on a virtual disk that has a limit.

mod tests;

use std::{
    fs,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::fixture::{Agent, Cgroup, Output, Place, Process, Undo, now, wait_until};

const NAME: &str = "nullb0";
pub(crate) const PATH: &str = "/dev/nullb0";
const VOLUME: &str = "/dev/dm-0";
const DISK_BYTES_A_SECOND: f64 = 100.0 * 1024.0 * 1024.0;
/// The rate-limited disk, as a measurement of it would give.
const MODEL: &str = "[io.models]\nnullb0 = \"rbps=104857600 rseqiops=25600 rrandiops=25600 \
                     wbps=104857600 wseqiops=25600 wrandiops=25600\"\n";
const CHANNELS_MODEL: &str = "[io.models]\nnullb0 = \"rbps=524288000 rseqiops=128000 rrandiops=8000 \
                              wbps=524288000 wseqiops=128000 wrandiops=8000\"\n";
/// How long Colo is given to notice, where a figure leaves that out.
pub const ONSET: Duration = Duration::from_secs(2);

/// How long the disk takes over a request that does not have to wait.
const LATENCY: Duration = Duration::from_micros(500);

/// What holds a disk back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Limit {
    /// 100 MiB/s, as a cloud volume has a rate.
    Rate,
    /// It serves two requests of up to 32 KiB at a time.
    Queue,
    /// It serves 32 requests of up to 64 KiB at a time, as an SSD's channels do. Each takes 4 ms,
    /// so that an emulated CPU can keep up.
    Channels,
}

/// What batch does, in requests of 1 MiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Bulk {
    DirectWrites,
    BufferedWrites,
    /// Online then reads with blocking calls, and otherwise with asynchronous ones.
    Reads,
}

/// The kernel's null_blk, which keeps no data.
pub(crate) struct Disk {
    _removal: Undo,
}

impl Disk {
    pub(crate) fn new(limit: Limit) -> Result<Self> {
        match limit {
            Limit::Rate => Self::with("echo 100 > mbps", LATENCY),
            Limit::Queue => Self::with("echo 2 > hw_queue_depth; echo 64 > max_sectors", LATENCY),
            Limit::Channels => {
                Self::with("echo 32 > hw_queue_depth; echo 128 > max_sectors", 8 * LATENCY)
            }
        }
    }

    /// One of [`Limit::Rate`] that keeps its data, for a file system.
    fn backed() -> Result<Self> {
        Self::with("echo 100 > mbps; echo 1 > memory_backed", LATENCY)
    }

    fn with(limit: &str, latency: Duration) -> Result<Self> {
        let (dir, nanos) = (format!("/sys/kernel/config/nullb/{NAME}"), latency.as_nanos());
        let removal = Undo::after(
            format!(
                "modprobe null_blk nr_devices=0; mount -t configfs none /sys/kernel/config
                 mkdir {dir}; cd {dir}; {limit}
                 echo 4096 > size; echo 2 > irqmode; echo {nanos} > completion_nsec; echo 1 > power
                 echo none > /sys/block/{NAME}/queue/scheduler"
            ),
            format!("echo 0 > {dir}/power; rmdir {dir}; umount /sys/kernel/config; rmmod null_blk"),
        )?;
        Ok(Self { _removal: removal })
    }

    /// Stacks a RAID 1 on it, and on that the volume [`VOLUME`], as LVM would.
    fn stack_volume(&self) -> Result<Undo> {
        let (md, device) = ("/sys/block/md0/md", self.read("dev")?);
        Undo::after(
            format!(
                "modprobe -a raid1 dm_mod; echo md0 > /sys/module/md_mod/parameters/new_array; cd {md}
                 echo raid1 > level; echo 1 > raid_disks; echo {device} > new_dev
                 echo 0 > dev-{NAME}/slot; echo 3145728 > dev-{NAME}/size
                 echo 3145728 > component_size; echo none > resync_start; echo active > array_state
                 dmsetup create lab --noudevsync --table '0 6291456 linear /dev/md0 0'"
            ),
            format!("dmsetup remove --noudevsync --retry lab; echo clear > {md}/array_state"),
        )
    }

    pub(crate) fn read(&self, file: &str) -> Result<String> {
        Ok(fs::read_to_string(format!("/sys/block/{NAME}/{file}"))?.trim().to_owned())
    }

    /// The bytes that it has written.
    pub(crate) fn written(&self) -> Result<f64> {
        self.bytes(6)
    }

    pub(crate) fn moved(&self) -> Result<f64> {
        Ok(self.bytes(2)? + self.written()?)
    }

    fn bytes(&self, field: usize) -> Result<f64> {
        let stat = self.read("stat")?;
        Ok(stat.split_whitespace().nth(field).context("a short stat")?.parse::<f64>()? * 512.0)
    }

    fn write_rate(&self, seconds: u64) -> Result<f64> {
        rate_over(seconds, || self.written())
    }

    /// Returns once its IO reaches the disk. That goes to the second GiB of `device`.
    pub(crate) fn start_bulk(&self, cgroup: &Cgroup, device: &str, bulk: Bulk) -> Result<Process> {
        let how = match bulk {
            Bulk::DirectWrites => "--rw=write --ioengine=libaio --direct=1",
            Bulk::BufferedWrites => "--rw=write --ioengine=psync",
            Bulk::Reads => "--rw=read --ioengine=libaio --direct=1",
        };
        let job = format!("--bs=1M --iodepth=16 --offset=1G --runtime=1h {how}");
        let before = self.moved()?;
        let process = Process::spawn(&mut fio(cgroup, device, &job)?)?;
        wait_until("batch is using the disk", || Ok(self.moved()? > before + 2e7))?;
        Ok(process)
    }
}

fn rate_over(seconds: u64, counter: impl Fn() -> Result<f64>) -> Result<f64> {
    let (start, before) = (now(), counter()?);
    thread::sleep(Duration::from_secs(seconds));
    Ok((counter()? - before) / (now() - start).as_secs_f64())
}

/// Suppression on batch's CPU would slow its writes too, and hide what `[io]` does.
fn config(io: &str, batch: &Cgroup) -> String {
    format!("[interference]\nenabled = false\n{io}{}", batch.batch_rule())
}

fn fio(cgroup: &Cgroup, device: &str, job: &str) -> Result<Command> {
    let mut command = Command::new("fio");
    command.args(["--name=job", "--thread", "--time_based", "--size=1G", "--invalidate=0"]);
    command.args(["--clocksource=clock_gettime", &format!("--filename={device}")]);
    command.args(job.split(' ')).stdout(Stdio::null());
    Place::from(cgroup).apply(&mut command)?;
    Ok(command)
}

/// Five hundred reads a second, at random times and places.
fn reader(cgroup: &Cgroup, beside: Bulk, seconds: u64) -> Result<Command> {
    let engine = if beside == Bulk::Reads { "psync" } else { "libaio" };
    let job = format!(
        "--rw=randread --bs=4k --direct=1 --ioengine={engine} --iodepth=32 --rate_iops=500 \
         --rate_process=poisson --norandommap --runtime={seconds} --write_lat_log=/tmp/reads"
    );
    fio(cgroup, PATH, &job)
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Reads {
    pub p99: Duration,
    /// Of those after the [`ONSET`].
    pub settled_p99: Duration,
    pub count: usize,
}

fn read(cgroup: &Cgroup, beside: Bulk, seconds: u64) -> Result<Reads> {
    Output::of(&mut reader(cgroup, beside, seconds)?)?.success()?;
    let mut reads = Vec::new();
    for line in fs::read_to_string("/tmp/reads_lat.1.log")?.lines() {
        let mut fields = line.split(", ");
        let mut next = || anyhow::Ok(fields.next().context("a short line in fio's log")?.parse()?);
        reads.push((Duration::from_millis(next()?), Duration::from_nanos(next()?)));
    }
    reads.sort_by_key(|(_, latency)| *latency);
    let p99 = |from: Duration| {
        let later: Vec<_> = reads.iter().filter(|(at, _)| *at >= from).collect();
        ensure!(!later.is_empty(), "fio completed no read");
        Ok(later[later.len() * 99 / 100].1)
    };
    Ok(Reads { p99: p99(Duration::ZERO)?, settled_p99: p99(ONSET)?, count: reads.len() })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Case {
    Alone,
    Nothing,
    /// `io.cost` on the kernel's own model, and weights, with no agent left to limit batch.
    BuiltinCost,
    Colo,
    /// With the disk's cost model in the config.
    ColoWithModel,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Params {
    pub case: Case,
    pub limit: Limit,
    pub bulk: Bulk,
    pub seconds: u64,
}

/// Rates are batch's, in bytes a second.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Run {
    pub reads: Reads,
    pub before: f64,
    pub beside: f64,
    /// From three seconds after the last read.
    pub after: f64,
}

/// Batch has filled the disk by the time that online starts. Needs the virtual clock.
pub fn measure(Params { case, limit, bulk, seconds }: Params) -> Result<Run> {
    let disk = Disk::new(limit)?;
    let (batch, online) = (Cgroup::new("batch")?, Cgroup::new("online")?);
    let start = |io: &str| Agent::start(&config(io, &batch));
    let _agent = match case {
        Case::Alone | Case::Nothing => None,
        Case::BuiltinCost => {
            start("[io.models]\nnullb0 = \"builtin\"\n")?.kill()?;
            None
        }
        Case::Colo => Some(start("")?),
        Case::ColoWithModel if limit == Limit::Channels => Some(start(CHANNELS_MODEL)?),
        Case::ColoWithModel => Some(start(MODEL)?),
    };
    let job = (case != Case::Alone).then(|| disk.start_bulk(&batch, PATH, bulk));
    let _job = job.transpose()?;
    let before = rate_over(2, || disk.moved())?;
    let (start, moved) = (now(), disk.moved()?);
    let reads = read(&online, bulk, seconds)?;
    let batchs = disk.moved()? - moved - reads.count as f64 * 4096.0;
    let beside = batchs / (now() - start).as_secs_f64();
    thread::sleep(Duration::from_secs(3));
    Ok(Run { reads, before, beside, after: rate_over(2, || disk.moved())? })
}
crate::scenario!(measure);
