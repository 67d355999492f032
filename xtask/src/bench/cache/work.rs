//! The service and the hog.

use std::{
    env,
    hint::{black_box, spin_loop},
    io::{self, BufRead, BufReader, Write},
    process::{ChildStdin, ChildStdout, Command, Stdio},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use colo_lab::fixture::Process;
use serde::Serialize;

use super::cores::{Cores, stay_on};

/// A new mask evicts nothing, so it takes effect only as the cache turns over.
const WARM_UP: Duration = Duration::from_secs(2);
const MEASURED: Duration = Duration::from_secs(4);
const LOADS: usize = 5000;
const PAUSE: Duration = Duration::from_micros(200);
const LINE: usize = 64;
const MIB: usize = 1 << 20;

#[derive(Serialize)]
pub struct Latency {
    pub median_us: f64,
    pub p99_us: f64,
}

/// One cache line, which names the next.
#[repr(align(64))]
struct Link(usize);

/// Each request follows links in an order that no prefetcher can guess.
pub struct Service {
    ring: Vec<Link>,
    at: usize,
}

impl Service {
    /// Pins the calling thread, which is to be the one that measures.
    pub fn new(cpu: usize, bytes: usize) -> Result<Self> {
        // First, so that its memory is on that CPU's node.
        stay_on(cpu)?;
        Ok(Self { ring: ring(bytes / LINE), at: 0 })
    }

    pub fn measure(&mut self) -> Latency {
        let (start, mut times) = (Instant::now(), Vec::new());
        while times.is_empty() || start.elapsed() < WARM_UP + MEASURED {
            let began = Instant::now();
            self.at = black_box((0..LOADS).fold(self.at, |at, _| self.ring[at].0));
            let ended = Instant::now();
            if began - start >= WARM_UP {
                times.push((ended - began).as_secs_f64() * 1e6);
            }
            // Sleeping would measure the wake-up too.
            while ended.elapsed() < PAUSE {
                spin_loop();
            }
        }
        times.sort_by(f64::total_cmp);
        Latency { median_us: times[times.len() / 2], p99_us: times[times.len() * 99 / 100] }
    }
}

/// Sattolo's shuffle, which leaves a single cycle.
fn ring(links: usize) -> Vec<Link> {
    let mut random = fastrand::Rng::with_seed(1);
    let mut ring: Vec<_> = (0..links).map(Link).collect();
    (1..links).rev().for_each(|i| ring.swap(i, random.usize(..i)));
    ring
}

/// The process that runs [`hog`].
pub struct Hog {
    process: Process,
    questions: ChildStdin,
    answers: BufReader<ChildStdout>,
}

impl Hog {
    pub fn start(cores: &Cores) -> Result<Self> {
        let bytes = (cores.l3_bytes * 4 / cores.hog.len()).max(64 * MIB);
        let mut command = Command::new(env::current_exe()?);
        command.arg("cache-hog").args([bytes].iter().chain(&cores.hog).map(usize::to_string));
        let mut process = Process::spawn(command.stdin(Stdio::piped()).stdout(Stdio::piped()))?;
        let pipes = process.0.stdin.take().zip(process.0.stdout.take());
        let (questions, answers) = pipes.context("the hog has no pipes")?;
        Ok(Self { process, questions, answers: BufReader::new(answers) })
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    /// Returns `work`'s result, and the bytes a second that were streamed meanwhile.
    pub fn rate_during<T>(&mut self, work: impl FnOnce() -> T) -> Result<(T, f64)> {
        let (before, start) = (self.streamed()?, Instant::now());
        let outcome = work();
        Ok((outcome, (self.streamed()? - before) / start.elapsed().as_secs_f64()))
    }

    fn streamed(&mut self) -> Result<f64> {
        let mut answer = String::new();
        writeln!(self.questions)?;
        self.answers.read_line(&mut answer)?;
        answer.trim().parse().context("the hog has died")
    }
}

/// Writes through `bytes` of memory on each of `cpus`, over and over. Answers each line of input
/// with the bytes so far, and ends when its input does.
pub fn hog(bytes: usize, cpus: &[usize]) -> Result<()> {
    let streamed = Arc::new(AtomicUsize::new(0));
    for &cpu in cpus {
        // The new thread inherits it.
        stay_on(cpu)?;
        let streamed = Arc::clone(&streamed);
        thread::spawn(move || {
            let mut memory = vec![0_u8; bytes];
            loop {
                for chunk in memory.chunks_mut(MIB) {
                    chunk.iter_mut().step_by(LINE).for_each(|byte| *byte = byte.wrapping_add(1));
                    streamed.fetch_add(black_box(chunk).len(), Ordering::Relaxed);
                }
            }
        });
    }
    for line in io::stdin().lines() {
        line?;
        println!("{}", streamed.load(Ordering::Relaxed));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_service_visits_all_of_its_memory() {
        let ring = ring(1000);
        let onward = |at: &usize| Some(ring[*at].0).filter(|next| *next != 0);
        assert_eq!(std::iter::successors(Some(0), onward).count(), 1000);
    }
}
