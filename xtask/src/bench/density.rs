//! The density suite: how much more a cluster runs once its nodes lend, and how much of that is evicted.

use std::time::Duration;

use anyhow::{Context, Result};
use colo_lab::{
    cluster::density::{BOOKED, Replay, measure},
    harness::Job,
};
use colo_sim::density::{Outcome, Step};

use super::{Bench, Plot, Table, replay};
use crate::host;

const PROGRAM: &str = "colo-density";

/// In steps.
const HOUR: usize = 12;
const DAY: usize = 24 * HOUR;
const WARM_UP: usize = 7 * DAY;
const LIVE: usize = 3 * DAY;
/// Each point of a plot is the mean of so many.
const POINT: usize = 3;

/// So many nodes lend, and as many do not.
const LENDING: usize = 3;

const MIN_GAIN: f64 = 0.5;
const MIN_USE: f64 = 0.5;
const MAX_EVICTED: f64 = 0.02;

type Figure = fn(&Step) -> f64;
const USED: Figure = |step| step.online + step.batch;
const REQUESTED: Figure = |step| BOOKED + step.requested;

pub fn run(bench: &mut Bench) -> Result<()> {
    let Some(trace) = replay::trace(bench, "density") else { return Ok(()) };
    let trace = trace.canonicalize().with_context(|| format!("cannot read {}", trace.display()))?;
    host::run(host::cargo().args(["build", "--workspace", "--bin", PROGRAM]))?;
    let program = host::target().join("debug").join(PROGRAM);
    let whole = Replay { program, trace, lending: LENDING, warm_up: WARM_UP, steps: None, seed: 1 };
    let days = Replay { steps: Some(LIVE), ..whole.clone() };

    eprintln!("Replaying the whole trace, with no control plane");
    let weeks = [whole.run(None)?, Replay { lending: 4 * LENDING, ..whole }.run(None)?];
    eprintln!("Replaying three days on a control plane");
    let job = Job { timeout: Duration::from_secs(900), ..Job::new(measure, &days)? };
    let live: Vec<Outcome> = bench.lab.in_cluster(&job)?;

    bench.print(&of_days(&live));
    bench.print(&of_weeks(&weeks));
    println!("{}", replay::CREDIT);
    bench.draw("density-use", &by_kind("CPU use", &live, USED, MIN_USE))?;
    let target = BOOKED * (1.0 + MIN_GAIN);
    bench.draw("density-requests", &by_kind("Requested CPU running", &live, REQUESTED, target))?;
    bench.draw("density-node", &of_node(&live[..1]))?;
    bench.save("density", &(live, weeks))
}

fn of_days(nodes: &[Outcome]) -> Table {
    let (lending, control) = nodes.split_at(LENDING);
    let both = [control, lending];
    let means = |figure: Figure| both.map(|nodes| overall(nodes, figure));
    let at_least = |share: f64| format!("{:.0}% or more", share * 100.0);
    let of_lending = |text: String| [String::new(), text];

    let title = "Six nodes for three days, on a real control plane";
    let mut table = Table::new(title, &["not lending", "lending"]).simulated();
    let (requested, used) = (means(REQUESTED), means(USED));
    let gain = requested[1] / requested[0] - 1.0;
    table.note("requested CPU running", requested.map(percent));
    table.row("more of it", of_lending(percent(gain)), &at_least(MIN_GAIN), gain >= MIN_GAIN);
    table.row("CPU use", used.map(percent), &at_least(MIN_USE), used[1] >= MIN_USE);
    let cells = both.map(|nodes| placed(nodes).to_string());
    table.row("batch pods placed", cells, "none where not lending", placed(control) == 0);
    let (share, text) = evicted(lending);
    let target = format!("{:.0}% or less", MAX_EVICTED * 100.0);
    table.row("evicted", of_lending(text), &target, share <= MAX_EVICTED);
    add_background(&mut table, both);
    table
}

fn of_weeks(runs: &[Vec<Outcome>; 2]) -> Table {
    let both = runs.each_ref().map(Vec::as_slice);
    let days = both[0][0].steps.len() / DAY;
    let title = format!("The same trace for {days} days, with first fit for a scheduler");
    let columns = ["on three nodes", "on twelve nodes"];
    let mut table = Table::new(title, &columns).simulated();
    let gains = both.map(|nodes| overall(nodes, REQUESTED) / BOOKED - 1.0);
    let (least, most) =
        (format!("{} or more", percent(MIN_GAIN)), format!("{} or less", percent(MAX_EVICTED)));
    table.row(
        "more requested CPU running",
        gains.map(percent),
        &least,
        gains.iter().all(|gain| *gain >= MIN_GAIN),
    );
    table.note("CPU use", both.map(|nodes| percent(overall(nodes, USED))));
    table.note("batch pods placed", both.map(|nodes| placed(nodes).to_string()));
    let is_met = both.iter().all(|nodes| evicted(nodes).0 <= MAX_EVICTED);
    table.row("evicted", both.map(|nodes| evicted(nodes).1), &most, is_met);
    add_background(&mut table, both);
    table
}

fn add_background(table: &mut Table, both: [&[Outcome]; 2]) {
    let means = |figure: Figure| both.map(|nodes| percent(overall(nodes, figure)));
    let peaks = |figure: Figure| both.map(|it| percent(steps(it).map(figure).fold(0.0, f64::max)));
    table.note("online's CPU use", means(|step| step.online));
    table.note("its peak", peaks(|step| step.online));
    table.note("CPU lendable", means(|step| step.lendable));
    table.note("time shut to batch", means(|step| step.shut));
    table.note("peak memory use", peaks(|step| step.memory));
}

fn placed(nodes: &[Outcome]) -> usize {
    nodes.iter().map(|node| node.placed).sum()
}

/// As a share of the pods placed, and as a cell.
fn evicted(nodes: &[Outcome]) -> (f64, String) {
    let count: usize = nodes.iter().map(|node| node.evicted).sum();
    let share = count as f64 / placed(nodes) as f64;
    (share, format!("{count}, {:.2}%", share * 100.0))
}

fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}

fn steps(nodes: &[Outcome]) -> impl Iterator<Item = &Step> {
    nodes.iter().flat_map(|node| &node.steps)
}

fn overall(nodes: &[Outcome], figure: Figure) -> f64 {
    mean(steps(nodes).map(figure))
}

fn mean(values: impl Iterator<Item = f64>) -> f64 {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), it| (sum + it, count + 1.0));
    sum / count
}

/// The mean over the nodes, in percent, by the hour.
fn line(nodes: &[Outcome], figure: Figure) -> impl Iterator<Item = (f64, f64)> {
    (0..LIVE).step_by(POINT).map(move |at| {
        let steps = nodes.iter().flat_map(|node| &node.steps[at..at + POINT]);
        (at as f64 / HOUR as f64, mean(steps.map(figure)) * 100.0)
    })
}

fn by_kind(title: &str, nodes: &[Outcome], figure: Figure, target: f64) -> Plot {
    let mut plot = Plot::new(format!("{title} (simulated)"), "hours", "% of the nodes' CPU");
    let (lending, control) = nodes.split_at(LENDING);
    plot.line("lending", line(lending, figure));
    plot.line("not lending", line(control, figure));
    plot.line(
        "target for the mean",
        [0.0, (LIVE / HOUR) as f64].map(|hour| (hour, target * 100.0)),
    );
    plot
}

fn of_node(node: &[Outcome]) -> Plot {
    let mut plot = Plot::new("One lending node (simulated)", "hours", "% of the node's CPU");
    plot.line("requested by batch", line(node, |step| step.requested));
    plot.line("used by online", line(node, |step| step.online));
    plot.line("lendable", line(node, |step| step.lendable));
    plot
}
