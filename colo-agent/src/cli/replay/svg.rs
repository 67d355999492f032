//! Use, bound and request over time: a row for each node, with CPU beside memory.

use std::io::{self, Write};

use colo_core::{profile::forecast::STEP, text::plain};

use super::{
    nodes::{Node, Outcome},
    report::{amount, moment, percent},
    score::WARM_UP,
};
use crate::replay::{Resource, Series, Trace};

pub(super) const MAX_NODES: usize = 24;

const PLOT_WIDTH: usize = 540;
const PLOT_HEIGHT: usize = 130;
/// The room for the labels left of a plot.
const MARGIN: usize = 84;
const ROW_HEIGHT: usize = PLOT_HEIGHT + 80;
const HEAD_HEIGHT: usize = 64;
const WIDTH: usize = 2 * (MARGIN + PLOT_WIDTH) + 20;
const MAX_TITLE_CHARS: usize = 140;

const STYLE: &str = "text{font:12px sans-serif;fill:#333}.title{font-weight:bold;font-size:14px}\
    .use{fill:#9ecae1}.bound{fill:none;stroke:#d55e00;stroke-width:1.2}\
    .request{fill:none;stroke:#333;stroke-dasharray:5 3}.warm{fill:#eee}.grid{stroke:#ddd}";

/// Each curve as the peaks of at most one stretch of steps a pixel.
pub(super) struct Sketch {
    used: Vec<f64>,
    bound: Vec<f64>,
    request: Vec<f64>,
}

impl Sketch {
    pub(super) fn of(series: &Series, bounds: &[f64]) -> Self {
        let (steps, points) = (bounds.len(), bounds.len().min(PLOT_WIDTH));
        let peaks = |values: &[f64]| {
            let stretch = |point| &values[point * steps / points..(point + 1) * steps / points];
            (0..points).map(|point| peak(stretch(point))).collect()
        };
        Self { used: peaks(&series.used), bound: peaks(bounds), request: peaks(&series.request) }
    }
}

fn peak(values: &[f64]) -> f64 {
    values.iter().copied().fold(0.0, f64::max)
}

pub(super) fn draw(out: &mut dyn Write, trace: &Trace, nodes: &[Node]) -> io::Result<()> {
    let drawn = &nodes[..nodes.len().min(MAX_NODES)];
    let height = HEAD_HEIGHT + drawn.len() * ROW_HEIGHT;
    let mut title = "Use, and the bound on the next hour's peak".to_owned();
    if drawn.len() < nodes.len() {
        title += &format!(": the first {MAX_NODES} of {} nodes", nodes.len());
    }
    writeln!(
        out,
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" role="img">
<title>{title}</title>
<style>{STYLE}</style>
<rect width="{WIDTH}" height="{height}" fill="white"/>
<text class="title" x="12" y="22">{title}</text>
<rect class="use" x="12" y="34" width="24" height="12"/><text x="42" y="44">use</text>
<path class="bound" d="M92 40h24"/><text x="122" y="44">bound</text>
<path class="request" d="M182 40h24"/><text x="212" y="44">request</text>
<rect class="warm" x="282" y="34" width="24" height="12"/><text x="312" y="44">warm-up, not scored</text>
<text x="462" y="44">Each point is the peak of its stretch of time. Times are UTC.</text>"#
    )?;
    for (row, node) in drawn.iter().enumerate() {
        let top = HEAD_HEIGHT + row * ROW_HEIGHT;
        let title = escape(&format!("{}: {}", node.name, node.members()));
        writeln!(out, r#"<text class="title" x="12" y="{}">{title}</text>"#, top + 14)?;
        for (resource, outcome) in Resource::ALL.into_iter().zip(&node.outcomes) {
            if let Some(outcome @ Outcome { sketch: Some(sketch), .. }) = outcome {
                let left = MARGIN + resource as usize * (MARGIN + PLOT_WIDTH);
                writeln!(out, r#"<g transform="translate({left} {})">"#, top + 44)?;
                plot(out, trace, resource, outcome, sketch)?;
                writeln!(out, "</g>")?;
            }
        }
    }
    writeln!(out, "</svg>")
}

fn plot(
    out: &mut dyn Write,
    trace: &Trace,
    resource: Resource,
    outcome: &Outcome,
    sketch: &Sketch,
) -> io::Result<()> {
    let missed = outcome.score.missed().map(|share| format!(", missed {}", percent(share, 2)));
    let lent = outcome.score.lent().map(|share| format!(", lent {}", percent(share, 1)));
    let (missed, lent) = (missed.unwrap_or_default(), lent.unwrap_or_default());
    writeln!(out, r#"<text y="-8">{}{missed}{lent}</text>"#, resource.name())?;
    let warm = PLOT_WIDTH * WARM_UP.min(trace.steps) / trace.steps;
    writeln!(out, r#"<rect class="warm" width="{warm}" height="{PLOT_HEIGHT}"/>"#)?;

    let most = peak(&[&sketch.used, &sketch.bound, &sketch.request].map(|curve| peak(curve)));
    let most = if most > 0.0 { most } else { 1.0 };
    for half in 0..=2 {
        let y = PLOT_HEIGHT - PLOT_HEIGHT * half / 2;
        let label = if half == 0 { "0".into() } else { amount(resource, most * half as f64 / 2.0) };
        writeln!(out, r#"<path class="grid" d="M0 {y}h{PLOT_WIDTH}"/>"#)?;
        writeln!(out, r#"<text x="-6" y="{}" text-anchor="end">{label}</text>"#, y + 4)?;
    }
    let span = trace.times().last().unwrap_or(trace.start) + STEP - trace.start;
    for (third, anchor) in (0..).zip(["start", "middle", "middle", "end"]) {
        let (x, y) = (PLOT_WIDTH as f64 * third as f64 / 3.0, PLOT_HEIGHT + 16);
        let label = moment(trace.start + span * third / 3, "%F %H:%M");
        writeln!(out, r#"<text x="{x}" y="{y}" text-anchor="{anchor}">{label}</text>"#)?;
    }

    writeln!(out, r#"<path class="use" d="{}V{PLOT_HEIGHT}H0Z"/>"#, stairs(&sketch.used, most))?;
    if outcome.has_request {
        writeln!(out, r#"<path class="request" d="{}"/>"#, stairs(&sketch.request, most))?;
    }
    writeln!(out, r#"<path class="bound" d="{}"/>"#, stairs(&sketch.bound, most))
}

/// A path that holds each value for its share of the width.
fn stairs(values: &[f64], most: f64) -> String {
    let stair = |(index, value): (usize, &f64)| {
        let x = (PLOT_WIDTH * (index + 1)) as f64 / values.len() as f64;
        let y = PLOT_HEIGHT as f64 * (1.0 - value / most);
        format!("{}{y:.1}H{x:.1}", if index == 0 { "M0 " } else { "V" })
    };
    values.iter().enumerate().map(stair).collect()
}

/// Names as the text of an element, in which XML allows no controls and no noncharacters.
fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for (index, c) in plain(text).chars().enumerate() {
        match c {
            _ if index == MAX_TITLE_CHARS => return escaped + "...",
            '&' => escaped.push_str("&amp;"),
            '<' => escaped.push_str("&lt;"),
            '>' => escaped.push_str("&gt;"),
            '\u{fffe}' | '\u{ffff}' => escaped.extend(c.escape_default()),
            _ => escaped.push(c),
        }
    }
    escaped
}
