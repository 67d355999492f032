//! The replay suite: what the forecaster misses and lends on a real trace, and what that costs.

use std::{
    env,
    fs::File,
    io::{self, BufRead, BufReader, BufWriter, Read, Write},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Instant,
};

use anyhow::{Context, Result, ensure};
use flate2::bufread::MultiGzDecoder;
use nix::libc;
use serde::Serialize;
use serde_json::Value;

use super::{Bench, Table, median};
use crate::{guest::Profile, host};

const MAX_MISSED: f64 = 0.01;
/// What XGBoost with a conformal correction lends of CPU and of memory, on the Bitbrains trace.
const LENT_TO_BEAT: [f64; 2] = [0.723, 0.729];
const MAX_SECONDS: f64 = 60.0;
const MAX_MIB: f64 = 300.0;
const COPIES: usize = 10;
const ROUNDS: usize = 3;

pub(super) const CREDIT: &str = "\
The targets are for the GWA-T-12 trace of the Grid Workloads Archive, provided by Bitbrains IT Services Inc.:
S. Shen, V. van Beek and A. Iosup, \"Statistical Characterization of Business-Critical Workloads Hosted in
Cloud Datacenters\", CCGrid 2015.";

#[derive(clap::Args)]
#[group(id = "replay")]
pub struct Options {
    /// The trace for `replay` and `density`: a CSV, plain or gzipped, that starts `timestamp,workload,`
    #[arg(long, value_name = "PATH")]
    trace: Option<PathBuf>,
}

#[derive(Serialize)]
struct Run {
    seconds: f64,
    peak_mib: f64,
    report: Value,
}

/// The trace that was given. Without one, `suite` is skipped.
pub(super) fn trace(bench: &mut Bench, suite: &'static str) -> Option<PathBuf> {
    if bench.replay.trace.is_none() {
        bench.skip(suite, "its trace may not be redistributed; name a copy with --trace PATH");
    }
    bench.replay.trace.clone()
}

pub fn run(bench: &mut Bench) -> Result<()> {
    let Some(trace) = trace(bench, "replay") else { return Ok(()) };
    let colo = build(bench.lab.profile)?;
    let given = replay(&colo, &trace)?;

    // Both sizes are unpacked, so that they differ in nothing else.
    let scratch = tempfile::tempdir()?;
    let [once, tenfold] = ["once.csv", "tenfold.csv"].map(|name| scratch.path().join(name));
    multiply(&trace, 1, &once)?;
    multiply(&trace, COPIES, &tenfold)?;
    let round = |round| {
        eprintln!("Replay at both sizes, round {round} of {ROUNDS}");
        Ok([replay(&colo, &once)?, replay(&colo, &tenfold)?])
    };
    let rounds = (1..=ROUNDS).map(round).collect::<Result<Vec<_>>>()?;

    bench.print(&quality(&given.report)?);
    bench.print(&cost(&given, &rounds));
    println!("{CREDIT}");
    bench.save("replay", &(given, rounds))
}

fn build(profile: Profile) -> Result<PathBuf> {
    if let Some(directory) = env::var_os("COLO_BINARIES") {
        return Ok(Path::new(&directory).join("colo"));
    }
    let (name, directory) = profile.names();
    host::run(host::cargo().args(["build", "--profile", name, "--workspace", "--bin", "colo"]))?;
    Ok(host::target().join(directory).join("colo"))
}

fn replay(colo: &Path, trace: &Path) -> Result<Run> {
    let began = Instant::now();
    let mut command = Command::new(colo);
    command.args(["replay", "--json", "--group-size", "10", "--"]).arg(trace);
    let mut child = command.stdout(Stdio::piped()).spawn().context("cannot run colo")?;
    let report = io::read_to_string(child.stdout.take().context("colo has no output")?)?;
    let (pid, mut status) = (child.id().cast_signed(), 0);
    // SAFETY: `rusage` is integers, for which zero is valid, and both pointers outlive the call.
    let (waited, usage) = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        (libc::wait4(pid, &raw mut status, 0, &raw mut usage), usage)
    };
    ensure!(waited == pid && status == 0, "{command:?} failed");
    Ok(Run {
        seconds: began.elapsed().as_secs_f64(),
        peak_mib: usage.ru_maxrss as f64 / 1024.0,
        report: serde_json::from_str(&report)?,
    })
}

/// Writes each row `copies` times, under names that keep each copy's groups together.
fn multiply(trace: &Path, copies: usize, to: &Path) -> Result<()> {
    let mut file = BufReader::new(File::open(trace)?);
    let text: Box<dyn Read> = if file.fill_buf()?.starts_with(b"\x1f\x8b") {
        Box::new(MultiGzDecoder::new(file))
    } else {
        Box::new(file)
    };
    let (mut lines, mut out) = (BufReader::new(text).lines(), BufWriter::new(File::create(to)?));
    let header = lines.next().transpose()?.filter(|it| it.starts_with("timestamp,workload,"));
    writeln!(out, "{}", header.context("the trace must start with `timestamp,workload,`")?)?;
    for line in lines {
        if let Some((time, rest)) = line?.split_once(',') {
            (0..copies).try_for_each(|copy| writeln!(out, "{time},{copy}-{rest}"))?;
        }
    }
    // Or its write-back would compete with the runs.
    Ok(out.into_inner()?.sync_all()?)
}

fn quality(report: &Value) -> Result<Table> {
    let figures = |name: &str| {
        let [cpu, memory] = ["cpu", "memory"].map(|resource| report[resource][name].as_f64());
        let both = cpu.zip(memory).map(<[f64; 2]>::from);
        both.context("the trace needs more than 3 days of CPU, memory and requests")
    };
    let (missed, lent) = (figures("missed")?, figures("lent")?);
    let percent = |share: f64| format!("{:.2}%", share * 100.0);
    let [cpu, memory] = LENT_TO_BEAT.map(|share| share * 100.0);

    let title = format!("Replay of {} workloads, ten to a node", report["workloads"]);
    let mut table = Table::new(title, &["CPU", "memory"]).native();
    let kept = missed.iter().all(|share| *share <= MAX_MISSED);
    table.row("missed", missed.map(percent), &format!("{}% or less", MAX_MISSED * 100.0), kept);
    table.row(
        "lent",
        lent.map(percent),
        &format!("more than {cpu:.1}% and {memory:.1}%; aim for 75%"),
        lent.iter().zip(LENT_TO_BEAT).all(|(lent, rival)| *lent > rival),
    );
    Ok(table)
}

fn cost(given: &Run, rounds: &[[Run; 2]]) -> Table {
    let figures = |figure: fn(&Run) -> f64| {
        let of_size = |size: usize| median(rounds.iter().map(|it| figure(&it[size])).collect());
        [figure(given), of_size(0), of_size(1)]
    };
    let (seconds, mib) = (figures(|run| run.seconds), figures(|run| run.peak_mib));
    let ratio = seconds[2] / seconds[1];

    let title = format!("Cost of a replay; unpacked, the median of {ROUNDS} runs");
    let columns = ["as given", "unpacked", "unpacked, ten times the workloads"];
    let mut table = Table::new(title, &columns).native();
    table.row(
        "time",
        seconds.map(|seconds| format!("{seconds:.1} s")),
        &format!("{MAX_SECONDS} s or less, as given"),
        given.seconds <= MAX_SECONDS,
    );
    table.row(
        "peak memory",
        mib.map(|mib| format!("{mib:.0} MiB")),
        &format!("{MAX_MIB} MiB or less"),
        mib.iter().all(|mib| *mib <= MAX_MIB),
    );
    table.row(
        "time, against unpacked",
        [String::new(), String::new(), format!("{ratio:.2} times")],
        &format!("{COPIES} times or less"),
        ratio <= COPIES as f64,
    );
    table
}
