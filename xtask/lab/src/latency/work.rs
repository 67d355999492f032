//! A server with a thread for each connection, and its clients.

use std::{
    f64::consts::TAU,
    fs::{self, File},
    hint::black_box,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::PathBuf,
    thread,
    time::Duration,
};

use anyhow::{Result, anyhow};
use fastrand::Rng;
use serde::{Deserialize, Serialize};

use crate::{
    cpu::work::{pin, poisson},
    fixture::{Actor, Cgroup, actor, now},
};

pub(super) const ADDRESS: &str = "127.0.0.1:7000";
const CONNECTIONS: u32 = 16;
const PAGE: usize = 4096;
/// More than a core's own caches hold, and less than the shared one does.
const TABLE_BYTES: usize = 6 << 20;
const LOOKUPS: usize = 4000;
const SWEPT_BYTES: usize = 256 << 20;

/// What the server does for a request.
#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Work {
    /// It sleeps for as long as it is asked to, and `slowdown` longer if this cgroup may use a
    /// whole CPU. So the true slowdown is known.
    Sleep { batch: PathBuf, slowdown: f64 },
    /// It reads a page of this disk.
    Read(PathBuf),
    /// It follows pointers through a table, on the first CPU.
    LookUp,
    /// It never stops answering.
    Stream,
}

#[repr(align(4096))]
struct Page([u8; PAGE]);

/// How much of a CPU a cgroup may use now.
fn share_of(cgroup: &std::path::Path) -> Result<f64> {
    if fs::read(cgroup.join("cgroup.freeze"))? == b"1\n" {
        return Ok(0.0);
    }
    let max = fs::read_to_string(cgroup.join("cpu.max"))?;
    let numbers: Vec<f64> = max.split_whitespace().flat_map(str::parse).collect();
    Ok(if let [quota, period] = numbers[..] { (quota / period).min(1.0) } else { 1.0 })
}

fn serve((address, work): (String, Work)) -> Result<()> {
    let (listener, mut table) = (TcpListener::bind(address)?, Vec::new());
    if matches!(work, Work::LookUp) {
        pin(Some(0))?;
        // Sattolo's shuffle leaves one cycle through all of it.
        table = (0..TABLE_BYTES / 8).collect();
        (1..table.len()).rev().for_each(|index| table.swap(index, fastrand::usize(..index)));
    }
    let converse = |mut stream: TcpStream| -> Result<()> {
        stream.set_nodelay(true)?;
        let (mut request, mut page) = ([0; 4], Box::new(Page([0; PAGE])));
        let open = |path| File::options().read(true).custom_flags(libc::O_DIRECT).open(path);
        let disk = if let Work::Read(path) = &work { Some(open(path)?) } else { None };
        while stream.read_exact(&mut request).is_ok() {
            let asked = Duration::from_micros(u32::from_le_bytes(request).into());
            match (&work, &disk) {
                (Work::Sleep { batch, slowdown }, _) => {
                    let end = now() + asked;
                    let extra = if *slowdown > 0.0 { slowdown * share_of(batch)? } else { 0.0 };
                    thread::sleep((end + asked.mul_f64(extra)).saturating_sub(now()));
                }
                (_, Some(disk)) => {
                    disk.read_exact_at(&mut page.0, fastrand::u64(..1 << 18) << 12)?
                }
                (Work::Stream, _) => loop {
                    stream.write_all(&[0; 200])?;
                    thread::sleep(Duration::from_millis(50));
                },
                _ => {
                    _ = black_box(
                        (0..LOOKUPS).fold(fastrand::usize(..table.len()), |at, _| table[at]),
                    )
                }
            }
            stream.write_all(&request)?;
        }
        Ok(())
    };
    actor::ready();
    thread::scope(|scope| {
        for stream in listener.incoming() {
            let stream = stream?;
            scope.spawn(|| converse(stream));
        }
        Ok(())
    })
}
crate::role!(serve);

pub(super) fn start_server(cgroup: &Cgroup, address: &str, work: Work) -> Result<Actor<()>> {
    let mut server = Actor::spawn(serve, &(address.into(), work), cgroup)?;
    server.wait_ready().map(|()| server)
}

/// Fills the shared cache and the memory bus, from the second CPU.
pub(super) fn sweep((): ()) -> Result<()> {
    pin(Some(1))?;
    let mut memory = vec![1_u64; SWEPT_BYTES / 8];
    actor::ready();
    loop {
        black_box(&mut memory).iter_mut().step_by(8).for_each(|word| *word += 1);
    }
}
crate::role!(sweep);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Load {
    pub seed: u64,
    pub per_second: u32,
    /// Each request asks for this long, and for a random part of this more.
    pub least: Duration,
    pub spread: Duration,
    /// By how much the rate and those times swing, over half a minute.
    pub drift: f64,
    /// The CPU that the clients keep to.
    pub cpu: Option<usize>,
}

impl Load {
    pub(super) const STEADY: Self = Self {
        seed: 1,
        per_second: 1000,
        least: Duration::from_millis(4),
        spread: Duration::from_millis(1),
        drift: 0.0,
        cpu: None,
    };

    pub(super) fn start(self, cgroup: &Cgroup) -> Result<Actor<Vec<(Duration, Duration)>>> {
        let mut clients = Actor::spawn(ask, &self, cgroup)?;
        clients.wait_ready().map(|()| clients)
    }
}

/// Until it is told to stop. Returns when each request was sent, and how long it took.
fn ask(load: Load) -> Result<Vec<(Duration, Duration)>> {
    pin(load.cpu)?;
    let mut seeds = Rng::with_seed(load.seed);
    let (start, phase) = (now(), seeds.f64());
    let converse = |mut stream: TcpStream, seed| {
        stream.set_nodelay(true)?;
        let (mut random, mut times) = (Rng::with_seed(seed), Vec::new());
        let gap = Duration::from_secs(1) * CONNECTIONS / load.per_second;
        for due in poisson(!seed, gap.div_f64(1.0 + load.drift)).take_while(|_| !actor::stopping())
        {
            let swing = 1.0 + load.drift * ((due.as_secs_f64() / 30.0 + phase) * TAU).sin();
            if random.f64() * (1.0 + load.drift) > swing {
                continue;
            }
            thread::sleep((start + due).saturating_sub(now()));
            let asked =
                (load.least + load.spread.mul_f64(-(1.0 - random.f64()).ln())).mul_f64(swing);
            let (mut request, sent) = (u32::try_from(asked.as_micros())?.to_le_bytes(), now());
            stream.write_all(&request)?;
            stream.read_exact(&mut request)?;
            times.push((sent, now() - sent));
        }
        anyhow::Ok(times)
    };
    let streams = (0..CONNECTIONS).map(|_| Ok((TcpStream::connect(ADDRESS)?, seeds.u64(..))));
    let streams = streams.collect::<Result<Vec<_>>>()?;
    actor::ready();
    thread::scope(|scope| {
        let spawn = |(stream, seed)| scope.spawn(move || converse(stream, seed));
        let threads: Vec<_> = streams.into_iter().map(spawn).collect();
        let times =
            threads.into_iter().map(|thread| thread.join().map_err(|_| anyhow!("a panic"))?);
        Ok(times.collect::<Result<Vec<_>>>()?.concat())
    })
}
crate::role!(ask);

/// Of the requests that were sent in this span, in order.
pub(super) fn latencies(
    times: &[(Duration, Duration)],
    span: std::ops::Range<Duration>,
) -> Vec<Duration> {
    let mut within: Vec<_> =
        times.iter().filter(|(sent, _)| span.contains(sent)).map(|it| it.1).collect();
    within.sort();
    within
}
