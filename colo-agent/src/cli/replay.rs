//! `colo replay`: the agent's forecaster, with a recorded trace in place of the machine.

mod nodes;
mod report;
mod score;
mod svg;

use std::{
    ffi::{OsStr, OsString},
    io::{self, Write},
    os::unix::ffi::OsStrExt,
    path::PathBuf,
};

use clap::builder::{OsStringValueParser, TypedValueParser};
use colo_common::units::Share;
use colo_core::config::{self, miss_rate};
use nodes::{Node, Plan};
use report::Report;

use super::{
    Failure,
    files::{Draft, Target},
    output::{self, Output, Progress},
};
use crate::replay::{Column, DateOrder, Input, Trace};

pub(super) const AFTER_HELP: &str = "\
A CSV has the columns timestamp, workload, cpu_cores and memory_bytes, and for the share lent also
cpu_request_cores and memory_request_bytes. A Prometheus series says which of these it is by its
name, or by a `metric` label; otherwise put the name before its file.

Examples:
  colo replay trace.csv.gz --group-size 10 --svg trace.svg
  colo replay cpu_cores=cpu.json memory_bytes=memory.json --bounds bounds.csv";

#[derive(clap::Args)]
pub(super) struct Options {
    /// A CSV, or the JSON of Prometheus range queries, plain or gzipped; several make one trace
    #[arg(value_name = "TRACE", required = true, num_args = 1..=1000)]
    #[arg(value_parser = OsStringValueParser::new().map(input))]
    inputs: Vec<Input>,

    /// Make a node of every N workloads, in name order [default: all make one]
    #[arg(long, value_name = "N", value_parser = group_size, allow_negative_numbers = true)]
    group_size: Option<usize>,

    /// Write each node's bound on the next hour's peak, for every step
    #[arg(long, value_name = "OUT.csv")]
    bounds: Option<PathBuf>,

    /// Draw use, bound and request
    #[arg(long, value_name = "OUT.svg")]
    svg: Option<PathBuf>,

    /// How often the next hour's peak may pass the bound, from 0.1% to 20%
    #[arg(long, value_name = "SHARE", value_parser = miss_rate, allow_hyphen_values = true)]
    #[arg(default_value_t = config::Forecast::default().miss_rate)]
    miss_rate: Share,

    /// How to read a date like 01/02/2026
    #[arg(long, value_name = "ORDER", ignore_case = true)]
    date_order: Option<DateOrder>,
}

/// `FILE` or `COLUMN=FILE`.
fn input(argument: OsString) -> Input {
    let mut parts = argument.as_bytes().splitn(2, |byte| *byte == b'=');
    let name = parts.next().and_then(|name| str::from_utf8(name).ok());
    match (name.filter(|name| !name.contains('/')).and_then(Column::named), parts.next()) {
        (Some(column), Some(path)) => {
            Input { path: OsStr::from_bytes(path).into(), column: Some(column) }
        }
        _ => Input { path: argument.into(), column: None },
    }
}

fn group_size(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|size| *size > 0).ok_or("give a whole number of workloads, from 1")
}

pub(super) fn run(options: &Options, output: Output) -> Result<(), Failure> {
    let target = |path: &Option<PathBuf>| {
        let target = path.as_deref().map(|path| Target::new(path, &options.inputs));
        target.transpose().map_err(Failure::invalid)
    };
    let (bounds, picture) = (target(&options.bounds)?, target(&options.svg)?);
    if bounds.as_ref().zip(picture.as_ref()).is_some_and(|(a, b)| a.is_same_file(b)) {
        return Err(Failure::invalid("--bounds and --svg name the same file; give each its own"));
    }

    let progress = Progress::new();
    let reading = |samples| progress.show(&format!("Reading: {samples} samples"));
    let trace =
        Trace::read(&options.inputs, options.date_order, &reading).map_err(Failure::invalid)?;
    let plan = Plan {
        group_size: options.group_size.unwrap_or(usize::MAX).min(trace.workloads.len()),
        miss_rate: options.miss_rate.fraction(),
        keep_bounds: bounds.is_some(),
        sketches: if picture.is_some() { svg::MAX_NODES } else { 0 },
    };
    let forecasting = |percent| progress.show(&format!("Forecasting: {percent}%"));
    let nodes = nodes::replay(&trace, &plan, &forecasting).map_err(Failure::invalid)?;
    let report = Report::new(&trace, &plan, &nodes);
    drop(progress);

    // Neither file is put in place until both are written.
    let drafts = [
        bounds.map(|to| to.draft(|out| write_bounds(out, &trace, &nodes))).transpose()?,
        picture.map(|to| to.draft(|out| svg::draw(out, &trace, &nodes))).transpose()?,
    ];
    drafts.into_iter().flatten().try_for_each(Draft::publish)?;

    output.report(&report, Report::view)?;
    if !output.json {
        report.notes.iter().for_each(|note| output::tell(&format!("note: {note}")));
    }
    Ok(())
}

/// By time, then by node. A resource that the trace lacks has empty cells.
fn write_bounds(out: &mut dyn Write, trace: &Trace, nodes: &[Node]) -> io::Result<()> {
    writeln!(out, "timestamp,node,cpu_cores,memory_bytes")?;
    for (step, time) in trace.times().enumerate() {
        for node in nodes {
            write!(out, "{time},{}", node.name)?;
            for outcome in &node.outcomes {
                match outcome {
                    Some(outcome) => write!(out, ",{}", outcome.bounds[step])?,
                    None => write!(out, ",")?,
                }
            }
            writeln!(out)?;
        }
    }
    Ok(())
}
