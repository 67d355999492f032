//! Tables that share a screen. Text enters them through [`text`], which escapes it.

use colo_core::text::plain;
use ratatui::{
    style::{Style, Stylize},
    text::{Line, Span},
};
use unicode_width::UnicodeWidthChar;

/// From this many rows on, a blank one goes before each table.
const AIRY_HEIGHT: usize = 22;

pub(super) fn text(text: impl AsRef<str>, style: Style) -> Line<'static> {
    Span::styled(plain(text.as_ref()).into_owned(), style).into()
}

/// Ends a line that is too long with an ellipsis.
pub(super) fn clip(mut line: Line<'static>, width: usize) -> Line<'static> {
    if line.width() <= width {
        return line;
    }
    let mut used = 0;
    for span in &mut line.spans {
        span.content.to_mut().retain(|c| {
            used += c.width().unwrap_or(0);
            used < width
        });
    }
    line.spans.extend((width > 0).then(|| Span::raw("…")));
    line
}

pub(super) struct Column {
    heading: &'static str,
    width: usize,
    is_right: bool,
}

impl Column {
    /// One of no width is left out, with its cells.
    pub(super) fn left(heading: &'static str, width: usize) -> Self {
        Self { heading, width, is_right: false }
    }

    pub(super) fn right(heading: &'static str, width: usize) -> Self {
        Self { heading, width, is_right: true }
    }
}

pub(super) struct Table {
    pub columns: Vec<Column>,
    pub rows: Vec<Vec<Line<'static>>>,
    /// Said in place of rows if there are none. If this is empty too, the table is left out.
    pub or_else: String,
    /// Whether the heading is to say how many rows did not fit.
    pub counts_rest: bool,
}

impl Table {
    fn wanted(&self) -> usize {
        self.rows.len().max(usize::from(!self.or_else.is_empty()))
    }

    fn join(&self, cells: Vec<Line<'static>>, gap: usize) -> Line<'static> {
        let mut spans: Vec<Span> = Vec::new();
        for (column, cell) in self.columns.iter().zip(cells).filter(|(it, _)| it.width > 0) {
            let cell = clip(cell, column.width);
            let spare = column.width.saturating_sub(cell.width());
            let (before, after) = if column.is_right { (spare, 0) } else { (0, spare) };
            spans.push(" ".repeat(before + if spans.is_empty() { 0 } else { gap }).into());
            spans.extend(cell.spans);
            spans.push(" ".repeat(after).into());
        }
        spans.into()
    }

    fn lines(mut self, shown: usize, width: usize) -> Vec<Line<'static>> {
        let rest = self.rows.len().saturating_sub(shown);
        let mut headings: Vec<_> = self.columns.iter().map(|it| Line::from(it.heading)).collect();
        if let Some(first) = headings.first_mut().filter(|_| self.counts_rest && rest > 0) {
            let count = format!(" +{rest}");
            *first = clip(first.clone(), self.columns[0].width.saturating_sub(count.len()));
            first.push_span(count);
        }
        let mut heading = self.join(headings, gap(width));
        heading.push_span(" ".repeat(width.saturating_sub(heading.width())));
        let mut lines = vec![heading.reversed()];
        if self.rows.is_empty() {
            lines.push(text(&self.or_else, Style::new().dim()));
        }
        let rows = std::mem::take(&mut self.rows).into_iter().take(shown);
        lines.extend(rows.map(|cells| self.join(cells, gap(width))));
        lines
    }
}

/// The space between columns on a screen of this width.
pub(super) fn gap(width: usize) -> usize {
    if width < 100 { 1 } else { 2 }
}

/// The first table may take half of the rows. The others are then dealt out one at a time.
pub(super) fn stack(tables: Vec<Table>, (width, height): (usize, usize)) -> Vec<Line<'static>> {
    let blanks = usize::from(height >= AIRY_HEIGHT);
    let (mut shown, mut left) = (vec![0; tables.len()], height);
    let rounds = (0..height).flat_map(|_| (1..tables.len()).chain([0]));
    for i in std::iter::repeat_n(0, height.saturating_sub(1) / 2).chain(rounds) {
        let cost = if shown[i] == 0 { 2 + blanks } else { 1 };
        if shown[i] < tables[i].wanted() && cost <= left {
            (shown[i], left) = (shown[i] + 1, left - cost);
        }
    }
    let mut lines = Vec::new();
    for (table, shown) in tables.into_iter().zip(shown).filter(|(_, shown)| *shown > 0) {
        lines.extend(std::iter::repeat_n(Line::default(), blanks));
        lines.extend(table.lines(shown, width));
    }
    lines
}
