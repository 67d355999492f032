//! Line charts of a suite's figures, as SVG.

use anyhow::{Result, ensure};
use plotters::prelude::*;

/// Okabe and Ito's, which people who are colour-blind can tell apart.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(0, 0, 0),
];
const FONT: &str = "sans-serif";

/// Named lines over one pair of axes.
pub struct Plot {
    title: String,
    axes: [&'static str; 2],
    lines: Vec<(String, Vec<(f64, f64)>)>,
    logarithmic: bool,
}

impl Plot {
    /// The title should say whether the figures are emulated or simulated.
    pub fn new(title: impl Into<String>, x: &'static str, y: &'static str) -> Self {
        Self { title: title.into(), axes: [x, y], lines: Vec::new(), logarithmic: false }
    }

    /// Gives each power of ten the same height. Every y must then be above zero.
    pub fn logarithmic(self) -> Self {
        Self { logarithmic: true, ..self }
    }

    pub fn line(&mut self, name: impl Into<String>, points: impl IntoIterator<Item = (f64, f64)>) {
        self.lines.push((name.into(), points.into_iter().collect()));
    }

    pub fn svg(&self) -> Result<String> {
        let height = |y: f64| if self.logarithmic { y.log10() } else { y };
        let points = || self.lines.iter().flat_map(|(_, line)| line).map(|&(x, y)| (x, height(y)));
        let is_finite = points().all(|(x, y)| x.is_finite() && y.is_finite());
        ensure!(
            is_finite && points().count() > 1,
            "`{}` has too few points, or bad ones",
            self.title
        );
        let (left, right) = extent(points().map(|(x, _)| x));
        let (low, high) = extent(points().map(|(_, y)| y));
        let low = if self.logarithmic { low.floor() } else { low.min(0.0) };
        // The legend goes in the room that this leaves at the top.
        let high = high + (high - low).max(f64::EPSILON) * 0.4;

        let mut svg = String::new();
        let page = SVGBackend::with_string(&mut svg, (760, 380)).into_drawing_area();
        page.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&page)
            .caption(&self.title, (FONT, 18))
            .margin(14)
            .x_label_area_size(40)
            .y_label_area_size(64)
            .build_cartesian_2d(left..right, low..high)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .label_style((FONT, 14))
            .x_desc(self.axes[0])
            .y_desc(self.axes[1])
            .x_label_formatter(&|&x| label(x))
            .y_label_formatter(&|&y| label(if self.logarithmic { 10f64.powf(y) } else { y }))
            .draw()?;
        for ((name, line), colour) in self.lines.iter().zip(COLOURS.iter().cycle()) {
            let pen = colour.stroke_width(2);
            chart
                .draw_series(LineSeries::new(line.iter().map(|&(x, y)| (x, height(y))), pen))?
                .label(name)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], pen));
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::UpperLeft)
            .label_font((FONT, 14))
            .background_style(WHITE.mix(0.8))
            .draw()?;
        page.present()?;
        drop(chart);
        drop(page);
        Ok(svg)
    }
}

fn extent(values: impl Iterator<Item = f64>) -> (f64, f64) {
    values.fold((f64::INFINITY, f64::NEG_INFINITY), |(low, high), it| (low.min(it), high.max(it)))
}

fn label(value: f64) -> String {
    let text = format!("{value:.*}", if value.abs() >= 100.0 { 0 } else { 2 });
    if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.').into() } else { text }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_text_and_a_bad_point_is_refused() -> Result<()> {
        let mut plot = Plot::new("Cost", "workloads", "MiB").logarithmic();
        plot.line("a<b", [(0.0, 1.0), (250.0, 30.0)]);
        assert!(plot.svg()?.contains("a&lt;b"));
        plot.line("zero", [(0.0, 0.0)]);
        assert!(plot.svg().is_err());
        Ok(())
    }
}
