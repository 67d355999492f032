//! Use, bound and request over time: a row for each node, with CPU beside memory.

use std::io::{self, Write};

use colo_core::{profile::forecast::STEP, text::plain};
use plotters::{coord::Shift, prelude::*};

use super::{
    nodes::{Node, Outcome},
    report::{amount, moment, percent},
    score::WARM_UP,
};
use crate::replay::{Resource, Series, Trace};

pub(super) const MAX_NODES: usize = 24;

const MAX_POINTS: usize = 540;
const MAX_TITLE_CHARS: usize = 140;
const WIDTH: u32 = 1320;
const HEAD_HEIGHT: u32 = 64;
const ROW_HEIGHT: u32 = 220;

const FONT: (&str, u32) = ("sans-serif", 15);
const TITLE_FONT: (&str, u32, FontStyle) = ("sans-serif", 17, FontStyle::Bold);
const USE: RGBColor = RGBColor(107, 174, 214);
const BOUND: RGBColor = RGBColor(213, 94, 0);
const WARM: RGBColor = RGBColor(238, 238, 238);
const KEY: &str = "Blue is use, orange the bound, dashed the request, and grey the warm-up, which \
    is not scored. Each point is the peak of its stretch of time. Times are UTC.";

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// Each curve as the peaks of at most one stretch of steps a pixel.
pub(super) struct Sketch {
    used: Vec<f64>,
    bound: Vec<f64>,
    request: Vec<f64>,
}

impl Sketch {
    pub(super) fn of(series: &Series, bounds: &[f64]) -> Self {
        let (steps, points) = (bounds.len(), bounds.len().min(MAX_POINTS));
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
    let mut title = "Use, and the bound on the next hour's peak".to_owned();
    if drawn.len() < nodes.len() {
        title += &format!(": the first {MAX_NODES} of {} nodes", nodes.len());
    }
    out.write_all(page(&title, trace, drawn).map_err(io::Error::other)?.as_bytes())
}

fn page(title: &str, trace: &Trace, nodes: &[Node]) -> anyhow::Result<String> {
    let (mut svg, size) =
        (String::new(), (WIDTH, HEAD_HEIGHT + ROW_HEIGHT * u32::try_from(nodes.len())?));
    {
        let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        page.fill(&WHITE)?;
        page.draw(&Text::new(title, (12, 12), TITLE_FONT))?;
        page.draw(&Text::new(KEY, (12, 36), FONT))?;
        let rows = page.margin(HEAD_HEIGHT, 0, 0, 0).split_evenly((nodes.len(), 1));
        for (row, node) in rows.iter().zip(nodes) {
            row.draw(&Text::new(heading(node), (12, 4), TITLE_FONT))?;
            let cells = row.margin(24, 14, 0, 0).split_evenly((1, Resource::ALL.len()));
            for ((cell, resource), outcome) in cells.iter().zip(Resource::ALL).zip(&node.outcomes) {
                outcome.iter().try_for_each(|outcome| plot(cell, trace, resource, outcome))?;
            }
        }
        page.present()?;
    }
    Ok(svg)
}

fn plot(area: &Area, trace: &Trace, resource: Resource, outcome: &Outcome) -> anyhow::Result<()> {
    let Some(Sketch { used, bound, request }) = &outcome.sketch else { return Ok(()) };
    let missed = outcome.score.missed().map(|share| format!(", missed {}", percent(share, 2)));
    let lent = outcome.score.lent().map(|share| format!(", lent {}", percent(share, 1)));
    let (missed, lent) = (missed.unwrap_or_default(), lent.unwrap_or_default());
    let most = peak(&[used, bound, request].map(|curve| peak(curve)));
    let most = if most > 0.0 { most } else { 1.0 };
    let span = trace.times().last().unwrap_or(trace.start) + STEP - trace.start;

    // Both axes run from 0 to `FULL`, so that the ticks fall at the ends and evenly between.
    const FULL: i32 = 4000;
    #[expect(clippy::cast_possible_truncation, reason = "a share is from 0 to 1")]
    let scale = |share: f64| (share * f64::from(FULL)).round() as i32;
    let axis = || (0..FULL).with_key_points(vec![0, FULL / 2, FULL]);
    let mut chart = ChartBuilder::on(area)
        .caption(format!("{}{missed}{lent}", resource.name()), FONT)
        .margin_right(56)
        .x_label_area_size(24)
        .y_label_area_size(90)
        .build_cartesian_2d(axis(), axis())?;
    let warm = scale((WARM_UP as f64 / trace.steps as f64).min(1.0));
    chart.draw_series([Rectangle::new([(0, 0), (warm, FULL)], WARM.filled())])?;
    let time = |x: i32| trace.start + span * i64::from(x) / i64::from(FULL);
    chart
        .configure_mesh()
        .disable_x_mesh()
        .max_light_lines(0)
        .label_style(FONT)
        .x_label_formatter(&|&x| moment(time(x), "%F %H:%M"))
        .y_label_formatter(&|&y| match y {
            0 => "0".into(),
            _ => amount(resource, most * f64::from(y) / f64::from(FULL)),
        })
        .draw()?;

    // Each value holds for its share of the width.
    let stairs = |values: &[f64]| {
        let corner =
            |at: usize, value| (scale(at as f64 / values.len() as f64), scale(value / most));
        let corners =
            values.iter().enumerate().map(|(at, &it)| [corner(at, it), corner(at + 1, it)]);
        corners.flatten().collect::<Vec<_>>()
    };
    chart.draw_series(AreaSeries::new(stairs(used), 0, USE.mix(0.7)))?;
    if outcome.has_request {
        chart.draw_series(DashedLineSeries::new(stairs(request), 5, 3, BLACK.into()))?;
    }
    chart.draw_series(LineSeries::new(stairs(bound), BOUND))?;
    Ok(())
}

/// Plotters escapes markup, but not the controls and noncharacters that XML forbids.
fn heading(node: &Node) -> String {
    let text = plain(&format!("{}: {}", node.name, node.members())).into_owned();
    let text = text.replace('\u{fffe}', r"\u{fffe}").replace('\u{ffff}', r"\u{ffff}");
    match text.char_indices().nth(MAX_TITLE_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}
