//! The demo's timeline as an SVG: a column for each run, goodput above and online delay below.
//!
//! The background is transparent and every colour is a mid-tone, so one file serves light and
//! dark pages. A `prefers-color-scheme` rule would follow the reader's system, not the page.

use std::fmt::{self, Display, Formatter};

use colo_lab::net::{BIN, Bin, LINK_MBIT, Outcome};

const INK: &str = "#747e89";
const ONLINE: &str = "#2f81f7";
const BATCH: &str = "#d98c1f";

const WIDTH: f64 = 880.0;
const HEIGHT: f64 = 478.0;
const LEFT: f64 = 64.0;
const COLUMN: f64 = 380.0;
const GUTTER: f64 = 40.0;

/// Bins drawn as one step. Single bins show mostly how TCP hands data over.
const STEP: usize = 10;

/// One run, under its heading.
pub struct Column<'a> {
    pub title: &'a str,
    pub summary: String,
    pub outcome: &'a Outcome,
}

pub struct Chart<'a> {
    pub columns: [Column<'a>; 2],
    /// Says where the figures come from.
    pub caption: &'a str,
}

/// A plot area and its scales.
struct Panel {
    left: f64,
    top: f64,
    height: f64,
    seconds: f64,
    /// The value at the top edge.
    most: f64,
}

impl Panel {
    fn x(&self, seconds: f64) -> f64 {
        self.left + COLUMN * (seconds / self.seconds).min(1.0)
    }

    fn y(&self, value: f64) -> f64 {
        self.top + self.height * (1.0 - (value / self.most).min(1.0))
    }

    /// Horizontal rules. The columns share their scales, so only the first has a `title`.
    fn grid(&self, f: &mut Formatter, parts: u8, title: Option<&str>) -> fmt::Result {
        for part in 0..=parts {
            let value = self.most * f64::from(part) / f64::from(parts);
            let (x, y) = (self.left, self.y(value));
            writeln!(f, r#"<path d="M{x} {y:.1}h{COLUMN}" stroke="{INK}" stroke-opacity=".3"/>"#)?;
            if title.is_some() {
                text(f, (x - 8.0, y + 4.0), r#"text-anchor="end""#, &value.to_string())?;
            }
        }
        let Some(title) = title else { return Ok(()) };
        let middle = self.top + self.height / 2.0;
        text(f, (-middle, 20.0), r#"text-anchor="middle" transform="rotate(-90)""#, title)
    }

    /// Corners of a staircase with one step for each of `values`.
    fn stairs(&self, values: &[f64]) -> Vec<String> {
        let step = BIN.as_secs_f64() * STEP as f64;
        let corner =
            |at: usize, value| format!("{:.1},{:.1}", self.x(at as f64 * step), self.y(value));
        values.iter().enumerate().flat_map(|(at, &v)| [corner(at, v), corner(at + 1, v)]).collect()
    }

    /// Fills the space between two staircases.
    fn band(&self, f: &mut Formatter, low: &[f64], high: &[f64], colour: &str) -> fmt::Result {
        let mut outline = self.stairs(high);
        outline.extend(self.stairs(low).into_iter().rev());
        writeln!(f, r#"<polygon points="{}" fill="{colour}"/>"#, outline.join(" "))
    }
}

impl Column<'_> {
    fn steps(&self, reduce: impl Fn(&[Bin]) -> f64) -> Vec<f64> {
        self.outcome.timeline.chunks(STEP).map(reduce).collect()
    }

    fn means(&self, value: impl Fn(&Bin) -> f64) -> Vec<f64> {
        self.steps(|bins| bins.iter().map(&value).sum::<f64>() / bins.len() as f64)
    }

    fn worst_delays(&self) -> Vec<f64> {
        self.steps(|bins| bins.iter().filter_map(|bin| bin.worst_delay_ms).fold(0.0, f64::max))
    }

    fn draw(&self, f: &mut Formatter, index: u8, most_delay: f64) -> fmt::Result {
        let left = LEFT + f64::from(index) * (COLUMN + GUTTER);
        let seconds = BIN.as_secs_f64() * self.outcome.timeline.len() as f64;
        let goodput = Panel { left, top: 84.0, height: 170.0, seconds, most: LINK_MBIT as f64 };
        let delay = Panel { top: 284.0, height: 110.0, most: most_delay, ..goodput };
        let title = |title| (index == 0).then_some(title);

        text(f, (left, 24.0), r#"font-size="18" font-weight="600""#, self.title)?;
        text(f, (left, 44.0), "", &self.summary)?;

        goodput.grid(f, 4, title("Goodput, Mbit/s"))?;
        let online = self.means(|bin| bin.online_mbit);
        let zero = vec![0.0; online.len()];
        goodput.band(f, &zero, &self.means(|bin| bin.online_mbit + bin.batch_mbit), BATCH)?;
        goodput.band(f, &zero, &online, ONLINE)?;

        delay.grid(f, 2, title("Online delay, ms"))?;
        let worst = self.worst_delays();
        writeln!(f, r#"<g fill-opacity=".2">"#)?;
        delay.band(f, &zero, &worst, ONLINE)?;
        writeln!(f, "</g>")?;
        let line = delay.stairs(&worst).join(" ");
        writeln!(
            f,
            r#"<polyline points="{line}" fill="none" stroke="{ONLINE}" stroke-width="2"/>"#
        )?;

        if index == 0 {
            text(f, (left - 8.0, 69.0), r#"text-anchor="end""#, "Online:")?;
        }
        let centred = r#"text-anchor="middle""#;
        for phase in &self.outcome.phases {
            let (from, to) =
                (goodput.x(phase.start.as_secs_f64()), goodput.x(phase.end.as_secs_f64()));
            text(f, (f64::midpoint(from, to), 69.0), centred, &phase.name)?;
            if !phase.start.is_zero() {
                let end = delay.y(0.0);
                writeln!(
                    f,
                    r#"<path d="M{from:.1} 58V{end}" stroke="{INK}" stroke-dasharray="2 4"/>"#
                )?;
            }
        }
        for second in (0u8..).map(f64::from).take_while(|second| *second <= seconds) {
            text(f, (delay.x(second), delay.y(0.0) + 19.0), centred, &format!("{second} s"))?;
        }
        Ok(())
    }
}

impl Display for Chart<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        writeln!(
            f,
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}" role="img" font-family="system-ui, Helvetica, Arial, sans-serif" font-size="13" fill="{INK}">"#
        )?;
        writeln!(f, "<title>Goodput by class and online delay, without and with Colo</title>")?;
        let worst = self.columns.iter().flat_map(Column::worst_delays).fold(1.0, f64::max);
        for (index, column) in (0..).zip(&self.columns) {
            column.draw(f, index, (worst / 20.0).ceil() * 20.0)?;
        }
        for (x, colour, name) in [(LEFT, ONLINE, "online"), (LEFT + 80.0, BATCH, "batch")] {
            writeln!(
                f,
                r#"<rect x="{x}" y="431" width="12" height="12" rx="2" fill="{colour}"/>"#
            )?;
            text(f, (x + 18.0, 442.0), "", name)?;
        }
        let step = BIN.as_millis() * STEP as u128;
        let method =
            format!("Each step is {step} ms: mean goodput, stacked, and the worst one-way delay.");
        text(
            f,
            (LEFT + 2.0 * COLUMN + GUTTER, 442.0),
            r#"text-anchor="end" font-size="12""#,
            &method,
        )?;
        text(f, (LEFT, 466.0), r#"font-size="12""#, self.caption)?;
        writeln!(f, "</svg>")
    }
}

fn text(f: &mut Formatter, (x, y): (f64, f64), attributes: &str, content: &str) -> fmt::Result {
    let content = content.replace('&', "&amp;").replace('<', "&lt;");
    writeln!(f, r#"<text x="{x:.1}" y="{y:.1}" {attributes}>{content}</text>"#)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stairs_span_the_panel_and_stay_inside_it() {
        let panel = Panel { left: 10.0, top: 20.0, height: 100.0, seconds: 0.2, most: 50.0 };
        let corners = ["10.0,120.0", "200.0,120.0", "200.0,20.0", "390.0,20.0"];
        assert_eq!(panel.stairs(&[0.0, 75.0]), corners);
    }

    #[test]
    fn text_stays_text() {
        let element = fmt::from_fn(|f| text(f, (0.0, 0.0), "", "<b> & c")).to_string();
        assert!(element.contains(">&lt;b> &amp; c</text>"), "{element}");
    }
}
