//! The result of `colo verify` as one page, which loads nothing and runs nothing.

use std::fmt::Write;

use anyhow::Result;
use colo_common::units::format_latency;
use colo_core::{
    policy::{
        latency::verify::{Report, Service},
        whole,
    },
    text::plain,
};
use plotters::prelude::*;

use super::{NO_SERVICE, cells, finding, name, of_batch, percentiles};

const HEAD: &str = r#"<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>colo verify</title>
<style>
body { font: 16px/1.5 sans-serif; max-width: 62em; margin: 2em auto; padding: 0 1em; color: #222 }
h2 { margin-top: 2em; overflow-wrap: anywhere }
th, td { padding: .2em 1.5em .2em 0; text-align: right; font-variant-numeric: tabular-nums }
svg { max-width: 100%; height: auto }
</style>
<h1>What batch costs each service</h1>
"#;
const METHOD: &str = "A request is timed in the kernel, from its arrival to the last byte of its reply. \
    Batch ran and was held back in turns of about half a second, under all of Colo's usual protection. \
    The intervals come from the scatter between those turns.";
const SIZE: (u32, u32) = (480, 300);
const FONT: (&str, u32) = ("sans-serif", 15);
const SERIES: [(&str, RGBColor); 2] =
    [("without batch", RGBColor(0, 114, 178)), ("with batch", RGBColor(213, 94, 0))];

fn escaped(text: &str) -> String {
    html_escape::encode_text(&plain(text)).into_owned()
}

pub(super) fn page(report: &Report) -> Result<String> {
    let mut page = HEAD.to_owned();
    writeln!(page, "<p>The experiment ran for {:.0} seconds. {METHOD}</p>", report.seconds)?;
    let nobody = report.services.is_empty().then(|| NO_SERVICE.to_owned());
    for sentence in of_batch(report).into_iter().chain(nobody) {
        writeln!(page, "<p>{}</p>", escaped(&sentence))?;
    }
    for service in &report.services {
        writeln!(
            page,
            "<h2>{}</h2>\n<p>{}</p>",
            escaped(name(service)),
            escaped(&finding(service))
        )?;
        if service.p50.is_some() || service.p99.is_some() {
            page += "<table><tr><th><th>Without batch<th>With batch<th>Slowdown<th>95% interval\n";
            for (at, percentile) in percentiles(service) {
                writeln!(page, "<tr><th>{at}<td>{}", cells(percentile).join("<td>"))?;
            }
            page += "</table>\n";
            page += &plots(service, report.seconds)?;
        }
    }
    Ok(page + "</html>\n")
}

fn plots(Service { curve, timeline, .. }: &Service, seconds: f64) -> Result<String> {
    // Each step to the right is a tenth as many requests.
    let along = |share: f64| -(1.0 - share).log10();
    let by_share = [false, true].map(|is_running| {
        let of = |(share, ns): &(f64, colo_core::policy::latency::windows::Arms<u64>)| {
            (along(*share), if is_running { ns.running } else { ns.held })
        };
        curve.iter().map(of).collect()
    });
    let by_time = [false, true].map(|is_running| {
        let points = timeline.iter().zip(0..).filter_map(|(ns, index)| {
            let time = seconds * (f64::from(index) + 0.5) / timeline.len() as f64;
            Some((time, if is_running { ns.running? } else { ns.held? }))
        });
        points.collect()
    });
    let percentile = |x: &f64| format!("p{:.1}", 100.0 - 100.0 / 10_f64.powf(*x)).replace(".0", "");
    Ok(plot("Latency by percentile", &by_share, &percentile)?
        + &plot("p99 through the run", &by_time, &|x| format!("{x:.0} s"))?)
}

fn plot(
    title: &str,
    lines: &[Vec<(f64, u64)>; 2],
    label: &dyn Fn(&f64) -> String,
) -> Result<String> {
    let points = lines.iter().flatten();
    let right = points.clone().map(|(x, _)| *x).fold(1.0, f64::max);
    let top = points.map(|(_, ns)| *ns).max().unwrap_or(0).max(1000) as f64 * 1.1;
    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
        let mut chart = ChartBuilder::on(&area);
        chart.caption(title, FONT).margin(12).x_label_area_size(28).y_label_area_size(64);
        let mut chart = chart.build_cartesian_2d(0.0..right, 0.0..top)?;
        let latency = |ns: &f64| if *ns > 0.0 { format_latency(whole(*ns)) } else { "0".into() };
        let mut mesh = chart.configure_mesh();
        mesh.max_light_lines(0).x_labels(5).y_labels(6).label_style(FONT);
        mesh.x_label_formatter(label).y_label_formatter(&latency).draw()?;
        for (line, (name, colour)) in lines.iter().zip(SERIES) {
            let (points, style) =
                (line.iter().map(|(x, ns)| (*x, *ns as f64)), colour.stroke_width(2));
            let key = move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style);
            chart.draw_series(LineSeries::new(points, style))?.label(name).legend(key);
        }
        chart
            .configure_series_labels()
            .label_font(FONT)
            .position(SeriesLabelPosition::LowerRight)
            .draw()?;
    }
    Ok(svg)
}
