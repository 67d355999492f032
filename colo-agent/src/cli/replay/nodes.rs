//! Groups workloads into nodes, and forecasts each node's CPU and memory on every core.

use std::{
    sync::{
        OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
};

use colo_core::profile::forecast::Forecaster;

use super::{score::Score, svg::Sketch};
use crate::replay::{Resource, Series, Trace, Workload};

const MAX_NODE_STEPS: usize = 30_000_000;
const STEPS_A_REPORT: usize = 256;

pub(super) struct Plan {
    pub group_size: usize,
    pub miss_rate: f64,
    pub keep_bounds: bool,
    /// How many nodes will be drawn.
    pub sketches: usize,
}

pub(super) struct Node<'a> {
    pub name: String,
    pub workloads: &'a [Workload],
    /// For each `Resource` that the trace has.
    pub outcomes: [Option<Outcome>; 2],
}

impl Node<'_> {
    /// Its first and last workloads.
    pub(super) fn members(&self) -> String {
        match self.workloads {
            [first, .., last] => format!("{} to {}", first.name, last.name),
            only => only.iter().map(|workload| workload.name.as_str()).collect(),
        }
    }
}

pub(super) struct Outcome {
    pub score: Score,
    pub has_request: bool,
    /// For each step, if the plan keeps them.
    pub bounds: Vec<f64>,
    pub sketch: Option<Sketch>,
}

/// `progress` is told the percentage done.
pub(super) fn replay<'a>(
    trace: &'a Trace,
    plan: &Plan,
    progress: &(dyn Fn(usize) + Sync),
) -> Result<Vec<Node<'a>>, String> {
    let groups: Vec<_> = trace.workloads.chunks(plan.group_size).collect();
    if groups.len() * trace.steps > MAX_NODE_STEPS {
        return Err(format!(
            "{} nodes of {} steps each are more than {MAX_NODE_STEPS} steps in all; raise \
             --group-size, or replay fewer days",
            groups.len(),
            trace.steps
        ));
    }
    let resources = Resource::ALL.into_iter().filter(|resource| trace.has(*resource));
    let jobs: Vec<_> =
        resources.flat_map(|it| (0..groups.len()).map(move |node| (node, it))).collect();
    let outcomes: Vec<[OnceLock<Outcome>; 2]> = groups.iter().map(|_| <_>::default()).collect();

    let (next, done) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let reports = jobs.len() * trace.steps.div_ceil(STEPS_A_REPORT);
    let advance = || progress(done.fetch_add(1, Relaxed) * 100 / reports);
    let work = || {
        while let Some(&(node, resource)) = jobs.get(next.fetch_add(1, Relaxed)) {
            outcomes[node][resource as usize].get_or_init(|| {
                let series = trace.sum(groups[node], resource);
                let bounds = forecast(trace, &series, resource, plan.miss_rate, &advance);
                Outcome {
                    score: Score::of(&series, &bounds),
                    has_request: series.has_request(),
                    sketch: (node < plan.sketches).then(|| Sketch::of(&series, &bounds)),
                    bounds: if plan.keep_bounds { bounds } else { Vec::new() },
                }
            });
        }
    };
    thread::scope(|scope| {
        for _ in 1..thread::available_parallelism().map_or(1, usize::from).min(jobs.len()) {
            // Where no thread can be started, this one does it all.
            let _ = thread::Builder::new().spawn_scoped(scope, work);
        }
        work();
    });

    let digits = groups.len().to_string().len().max(3);
    let node = |(index, (workloads, outcomes)): (usize, (_, [OnceLock<Outcome>; 2]))| Node {
        name: format!("node-{:0digits$}", index + 1),
        workloads,
        outcomes: outcomes.map(OnceLock::into_inner),
    };
    Ok(groups.into_iter().zip(outcomes).enumerate().map(node).collect())
}

/// A step with no sample is a gap to the forecaster, as when an agent is down. Its bound is
/// the request, or without one the last bound.
fn forecast(
    trace: &Trace,
    series: &Series,
    resource: Resource,
    miss_rate: f64,
    advance: &dyn Fn(),
) -> Vec<f64> {
    let mut forecaster = Forecaster::new(miss_rate);
    let (mut bounds, mut bound) = (Vec::with_capacity(trace.steps), 0.0);
    for (step, time) in trace.times().enumerate() {
        if step.is_multiple_of(STEPS_A_REPORT) {
            advance();
        }
        let request = series.request[step];
        if series.present[step] {
            bound = forecaster.observe(time, series.used[step], request).bound;
        } else if request > 0.0 {
            bound = request;
        }
        bounds.push(if resource == Resource::Memory { bound.ceil() } else { bound });
    }
    bounds
}
