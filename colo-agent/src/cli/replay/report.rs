//! What a replay found, for JSON and as text.

use colo_common::units::format_bytes;
use colo_core::profile::forecast::HORIZON;
use jiff::Timestamp;
use serde::Serialize;

use super::{
    nodes::{Node, Plan},
    score::{self, Score, WARM_UP},
};
use crate::{
    cli::page::{
        Column::{Left, Right},
        Page, or_dash,
    },
    replay::{Resource, Trace},
};

const MAX_ROWS: usize = 20;

#[derive(Serialize)]
pub(super) struct Report {
    start: i64,
    end: i64,
    steps: usize,
    scored_steps: usize,
    samples: usize,
    workloads: usize,
    miss_rate: f64,
    cpu: Option<Figures>,
    memory: Option<Figures>,
    nodes: Vec<NodeReport>,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
struct NodeReport {
    name: String,
    workloads: Vec<String>,
    #[serde(skip)]
    members: String,
    /// Whether it is part of the totals.
    counted: bool,
    cpu: Option<Figures>,
    memory: Option<Figures>,
}

#[derive(Clone, Copy, Serialize)]
struct Figures {
    missed: Option<f64>,
    beyond_request: Option<f64>,
    lent: Option<f64>,
    lent_amount: Option<f64>,
    has_requests: bool,
    #[serde(skip)]
    without_samples: Option<f64>,
}

impl Figures {
    /// `None` if the trace lacks the resource.
    fn of(nodes: &[Node], resource: Resource) -> Option<Self> {
        let outcomes = nodes.iter().map(|node| node.outcomes[resource as usize].as_ref());
        let outcomes: Vec<_> = outcomes.collect::<Option<_>>()?;
        let score: Score = outcomes.iter().map(|outcome| outcome.score).sum();
        Some(Self {
            missed: score.missed(),
            beyond_request: score.beyond_request(),
            lent: score.lent(),
            lent_amount: score.lent_amount().map(|mean| mean * nodes.len() as f64),
            has_requests: outcomes.iter().any(|outcome| outcome.has_request),
            without_samples: score.without_samples(),
        })
    }
}

impl Report {
    pub(super) fn new(trace: &Trace, plan: &Plan, nodes: &[Node]) -> Self {
        let whole = trace.workloads.len() / plan.group_size;
        let [cpu, memory] = Resource::ALL.map(|resource| Figures::of(&nodes[..whole], resource));
        let node = |(index, node): (usize, &Node)| {
            let [cpu, memory] = Resource::ALL.map(|it| Figures::of(&nodes[index..=index], it));
            let workloads = node.workloads.iter().map(|it| it.name.clone()).collect();
            let (name, members) = (node.name.clone(), node.members());
            NodeReport { name, workloads, members, counted: index < whole, cpu, memory }
        };
        Self {
            start: trace.start,
            end: trace.times().last().unwrap_or(trace.start),
            steps: trace.steps,
            scored_steps: score::scored(trace.steps).len(),
            samples: trace.samples,
            workloads: trace.workloads.len(),
            miss_rate: plan.miss_rate,
            cpu,
            memory,
            nodes: nodes.iter().enumerate().map(node).collect(),
            notes: trace.notes.clone(),
        }
    }

    fn totals(&self) -> impl Iterator<Item = (Resource, Option<Figures>)> {
        Resource::ALL.into_iter().zip([self.cpu, self.memory])
    }

    pub(super) fn view(&self) -> Page {
        let mut page = Page::default();
        page.line(&format!(
            "{} on {}, from {} to {} UTC: {} of 5 minutes.",
            count(self.workloads, "workload"),
            count(self.nodes.len(), "node"),
            moment(self.start, "%F %H:%M"),
            moment(self.end, "%F %H:%M"),
            count(self.steps, "step"),
        ));
        if self.scored_steps == 0 {
            page.line(&format!(
                "The trace is too short to score: it spans {:.1} hours, and 3 days of warm-up and \
                 an hour to look ahead need {} steps.",
                (self.end - self.start) as f64 / 3600.0,
                WARM_UP + HORIZON + 1
            ));
        } else {
            page.line(&format!(
                "Scored: {} after 3 days of warm-up, aiming to miss {} or less.",
                count(self.scored_steps, "step"),
                percent(self.miss_rate, 2)
            ));
            self.tables(&mut page);
        }
        for (index, remark) in self.remarks().iter().enumerate() {
            if index == 0 {
                page.gap();
            }
            page.line(remark);
        }
        page
    }

    fn tables(&self, page: &mut Page) {
        let missed = |it: Option<Figures>| or_dash(it.and_then(|it| Some(percent(it.missed?, 2))));
        let lent = |it: Option<Figures>| or_dash(it.and_then(|it| Some(percent(it.lent?, 1))));
        page.table(
            "Over the whole trace:",
            [Left(""), Right("MISSED"), Right("LENT"), Right("LENT ON AVERAGE")],
            self.totals().map(|(resource, it)| {
                let amount = it.and_then(|it| Some(amount(resource, it.lent_amount?)));
                [resource.name().into(), missed(it), lent(it), or_dash(amount)]
            }),
        );
        if self.nodes.len() == 1 {
            return;
        }
        let columns = [
            Left("NODE"),
            Right("CPU MISSED"),
            Right("LENT"),
            Right("MEMORY MISSED"),
            Right("LENT"),
            Left("WORKLOADS"),
        ];
        page.table(
            "By node:",
            columns,
            self.nodes.iter().take(MAX_ROWS).map(|node| {
                let (name, members) = (node.name.clone(), node.members.clone());
                let (cpu, memory) = (node.cpu, node.memory);
                [name, missed(cpu), lent(cpu), missed(memory), lent(memory), members]
            }),
        );
        if self.nodes.len() > MAX_ROWS {
            page.line(&format!("{} more are in `--json`.", self.nodes.len() - MAX_ROWS));
        }
    }

    /// What the figures leave out, or owe to the trace and not to the forecast.
    fn remarks(&self) -> Vec<String> {
        let mut remarks = Vec::new();
        if let Some(short) = self.nodes.last().filter(|node| !node.counted) {
            remarks.push(format!(
                "{} has only {}: it has bounds and figures of its own, but is not in the totals.",
                short.name,
                count(short.workloads.len(), "workload")
            ));
        }
        for (resource, figures) in self.totals() {
            let name = resource.name();
            let Some(figures) = figures else {
                remarks.push(format!("The trace has no {name} use, so {name} is not forecast."));
                continue;
            };
            if !figures.has_requests {
                remarks.push(format!(
                    "There are no {name} requests, so the share lent is unknown; add {}.",
                    resource.request().name()
                ));
            }
            // Smaller shares hardly bear on the figures.
            let notable = |share: Option<f64>| share.filter(|it| *it >= self.miss_rate / 2.0);
            if let Some(share) = notable(figures.beyond_request) {
                remarks.push(format!(
                    "In {} of steps the {name} peak passed the request itself, which is always a \
                     miss.",
                    percent(share, 2)
                ));
            }
            if let Some(share) = notable(figures.without_samples) {
                remarks.push(format!(
                    "In {} of steps a node had no {name} sample for 75 minutes, which counts as no \
                     use.",
                    percent(share, 2)
                ));
            }
        }
        remarks
    }
}

fn count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub(super) fn percent(share: f64, places: usize) -> String {
    format!("{:.places$}%", share * 100.0)
}

pub(super) fn moment(second: i64, format: &str) -> String {
    Timestamp::from_second(second).map_or(second.to_string(), |it| it.strftime(format).to_string())
}

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it saturates")]
pub(super) fn amount(resource: Resource, amount: f64) -> String {
    match resource {
        Resource::Cpu if amount < 0.1 => format!("{amount:.3} cores"),
        Resource::Cpu if amount < 10.0 => format!("{amount:.2} cores"),
        Resource::Cpu => format!("{amount:.1} cores"),
        Resource::Memory => format_bytes(amount as u64),
    }
}
