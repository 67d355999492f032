//! The demo's timeline as an SVG: a column for each run, goodput above and online delay below.
//!
//! The background is transparent and every colour is a mid-tone, so one file serves light and
//! dark pages. A `prefers-color-scheme` rule would follow the reader's system, not the page.

use anyhow::Result;
use colo_lab::net::{BIN, Bin, LINK_MBIT, Outcome};
use plotters::{
    coord::{Shift, types::RangedCoordf64},
    element::DashedPathElement,
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};

const INK: RGBColor = RGBColor(0x74, 0x7e, 0x89);
const ONLINE: RGBColor = RGBColor(0x2f, 0x81, 0xf7);
const BATCH: RGBColor = RGBColor(0xd9, 0x8c, 0x1f);
/// The room for the labels left of a plot.
const LEFT: i32 = 56;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Panel<'a, 'b> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf64, RangedCoordf64>>;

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

impl Chart<'_> {
    pub fn svg(&self) -> Result<String> {
        let delays = self.columns.iter().flat_map(Column::worst_delays);
        let worst = delays.map(|(_, delay)| delay).fold(1.0, f64::max);
        let step = BIN.as_millis() * STEP as u128;
        let method =
            format!("Each step is {step} ms: mean goodput, stacked, and the worst one-way delay.");
        let mut svg = String::new();
        {
            let page = SVGBackend::with_string(&mut svg, (900, 478)).into_drawing_area();
            let (plots, foot) = page.split_vertically(426);
            for (area, column) in plots.split_evenly((1, 2)).iter().zip(&self.columns) {
                column.draw(area, (worst / 20.0).ceil() * 20.0)?;
            }
            for (x, colour, name) in [(LEFT, ONLINE, "online"), (LEFT + 80, BATCH, "batch")] {
                foot.draw(&Rectangle::new([(x, 4), (x + 12, 16)], colour.filled()))?;
                foot.draw_text(name, &ink(16), (x + 18, 5))?;
            }
            foot.draw_text(&method, &ink(15), (LEFT + 180, 5))?;
            foot.draw_text(self.caption, &ink(15), (LEFT, 30))?;
            page.present()?;
        }
        Ok(svg)
    }
}

impl Column<'_> {
    /// The corners of a staircase, by seconds.
    fn stairs(&self, reduce: impl Fn(&[Bin]) -> f64) -> Vec<(f64, f64)> {
        let second = |step: usize| BIN.as_secs_f64() * (step * STEP) as f64;
        let steps = self.outcome.timeline.chunks(STEP).map(reduce).enumerate();
        steps.flat_map(|(at, value)| [(second(at), value), (second(at + 1), value)]).collect()
    }

    fn means(&self, value: impl Fn(&Bin) -> f64) -> Vec<(f64, f64)> {
        self.stairs(|bins| bins.iter().map(&value).sum::<f64>() / bins.len() as f64)
    }

    fn worst_delays(&self) -> Vec<(f64, f64)> {
        self.stairs(|bins| bins.iter().filter_map(|bin| bin.worst_delay_ms).fold(0.0, f64::max))
    }

    fn draw(&self, area: &Area, most_delay: f64) -> Result<()> {
        area.draw_text(self.title, &ink(22), (LEFT, 10))?;
        area.draw_text(&self.summary, &ink(16), (LEFT, 34))?;
        area.draw_text("Online:", &ink(16), (4, 62))?;
        let (upper, lower) = area.margin(74, 0, 0, 14).split_vertically(210);

        let mut goodput = self.panel(&upper, "Goodput, Mbit/s", LINK_MBIT as f64)?;
        let both = self.means(|bin| bin.online_mbit + bin.batch_mbit);
        goodput.draw_series(AreaSeries::new(both, 0.0, BATCH))?;
        goodput.draw_series(AreaSeries::new(self.means(|bin| bin.online_mbit), 0.0, ONLINE))?;

        let mut delay = self.panel(&lower, "Online delay, ms", most_delay)?;
        let worst = AreaSeries::new(self.worst_delays(), 0.0, ONLINE.mix(0.2));
        delay.draw_series(worst.border_style(ONLINE.stroke_width(2)))?;

        let centred = ink(16).pos(Pos::new(HPos::Center, VPos::Top));
        let x = |seconds| delay.backend_coord(&(seconds, 0.0)).0 - area.get_base_pixel().0;
        for phase in &self.outcome.phases {
            let (from, to) = (x(phase.start.as_secs_f64()), x(phase.end.as_secs_f64()));
            area.draw_text(&phase.name, &centred, (from.midpoint(to), 62))?;
            area.draw(&DashedPathElement::new([(from, 58), (from, 402)], 2, 4, INK))?;
        }
        Ok(())
    }

    fn panel<'a, 'b>(&self, area: &'a Area<'b>, title: &str, most: f64) -> Result<Panel<'a, 'b>> {
        let seconds = BIN.as_secs_f64() * self.outcome.timeline.len() as f64;
        let mut panel = ChartBuilder::on(area)
            .margin_top(10)
            .x_label_area_size(24)
            .y_label_area_size(LEFT)
            .build_cartesian_2d(0.0..seconds, 0.0..most)?;
        panel
            .configure_mesh()
            .disable_x_mesh()
            .max_light_lines(0)
            .bold_line_style(INK.mix(0.3))
            .axis_style(INK)
            .label_style(ink(16))
            .y_labels(6)
            .y_desc(title)
            .x_label_formatter(&|x| format!("{x} s"))
            .y_label_formatter(&f64::to_string)
            .draw()?;
        Ok(panel)
    }
}

fn ink(size: u32) -> TextStyle<'static> {
    ("sans-serif", size).into_font().color(&INK)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn text_stays_text() -> Result<()> {
        let bin = |at: u32| json!({"online_mbit": at / 200 * 40, "batch_mbit": 15, "worst_delay_ms": at % 37});
        let outcome = serde_json::from_value(json!({
            "idle_share": 0, "busy_use": 0, "lost_percent": 0,
            "phases": [{"name": "busy", "start": [2, 0], "end": [4, 0]}],
            "timeline": Vec::from_iter((0..600).map(bin)),
        }))?;
        let columns =
            ["a", "<b> & c"].map(|title| Column { title, summary: "d".into(), outcome: &outcome });
        let svg = Chart { columns, caption: "e" }.svg()?;
        assert!(svg.contains("&lt;b&gt; &amp; c"), "{svg}");
        Ok(())
    }
}
