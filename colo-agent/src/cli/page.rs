//! Text for a terminal. Everything put on a page is escaped, so no view can forget to.

use colo_core::text::plain;
use unicode_width::UnicodeWidthStr;

/// One very long name overflows its own row instead of widening every other.
const MAX_COLUMN_WIDTH: usize = 72;
/// The steps of a sparkline.
pub(super) const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

/// A table's heading, and the side that its cells keep to.
#[derive(Clone, Copy)]
pub(super) enum Column {
    Left(&'static str),
    Right(&'static str),
}

#[derive(Default)]
pub(super) struct Page {
    /// Each with the indent of the lines into which a narrow terminal wraps it.
    lines: Vec<(String, usize)>,
}

impl Page {
    pub(super) fn line(&mut self, text: &str) {
        let text = plain(text).trim_end().to_owned();
        let indent = text.len() - text.trim_start().len() + 2;
        self.lines.push((text, indent));
    }

    /// Starts a paragraph.
    pub(super) fn gap(&mut self) {
        if self.lines.last().is_some_and(|(text, _)| !text.is_empty()) {
            self.line("");
        }
    }

    /// A paragraph of indented items under a title, or nothing if there are none.
    pub(super) fn list(&mut self, title: &str, items: &[String]) {
        if !items.is_empty() {
            self.gap();
            self.line(title);
            items.iter().for_each(|item| self.line(&format!("  {item}")));
        }
    }

    /// A paragraph of aligned rows under a title, or nothing if there are none.
    pub(super) fn table<const N: usize>(
        &mut self,
        title: &str,
        columns: [Column; N],
        rows: impl IntoIterator<Item = [String; N]>,
    ) {
        let heading = columns.map(|(Column::Left(name) | Column::Right(name))| name.to_owned());
        let escaped = rows.into_iter().map(|row| row.map(|cell| plain(&cell).into_owned()));
        let rows: Vec<_> = std::iter::once(heading).chain(escaped).collect();
        if rows.len() == 1 {
            return;
        }
        let widths: [usize; N] = std::array::from_fn(|i| {
            let widths = rows.iter().map(|row| row[i].width());
            widths.max().unwrap_or(0).min(MAX_COLUMN_WIDTH)
        });
        self.gap();
        self.line(title);
        let last_column = widths[..N - 1].iter().map(|width| width + 2).sum();
        for row in &rows {
            let cells: [String; N] = std::array::from_fn(|i| {
                let padding = " ".repeat(widths[i].saturating_sub(row[i].width()));
                match columns[i] {
                    Column::Left(_) => format!("{}{padding}", row[i]),
                    Column::Right(_) => format!("{padding}{}", row[i]),
                }
            });
            self.lines.push((cells.join("  ").trim_end().into(), last_column));
        }
    }

    /// With a width, lines are wrapped between words. Without, each stays whole, for `grep`.
    pub(super) fn into_text(self, width: Option<usize>) -> String {
        let line = |(text, indent): (String, usize)| match width
            .filter(|width| text.width() > *width)
        {
            Some(width) => wrap(&text, width, if indent > width / 2 { 4 } else { indent }) + "\n",
            None => text + "\n",
        };
        self.lines.into_iter().map(line).collect()
    }
}

/// `text` must be escaped already.
pub(super) fn wrap(text: &str, width: usize, indent: usize) -> String {
    let indent = " ".repeat(indent);
    let layout = textwrap::Options::new(width).subsequent_indent(&indent).break_words(false);
    textwrap::fill(text, layout.word_splitter(textwrap::WordSplitter::NoHyphenation))
}

/// A length of time, to two or three digits.
pub(super) fn period(seconds: f64) -> String {
    match seconds {
        ..0.05 => "0 s".into(),
        ..99.5 => format!("{seconds:.places$} s", places = usize::from(seconds < 9.95)),
        ..5970.0 => format!("{:.0} min", seconds / 60.0),
        ..172_800.0 => format!("{:.1} h", seconds / 3600.0),
        _ => format!("{:.0} days", seconds / 86_400.0),
    }
}

/// A cell for a value that may not apply.
pub(super) fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

/// Escapes a name, and takes out its middle if it is then wider than `width`.
pub(super) fn shorten(name: &str, width: usize) -> String {
    let mut head = plain(name).into_owned();
    if head.width() <= width {
        return head;
    }
    let mut tail = head.split_off(head.floor_char_boundary(head.len() / 2));
    while head.width() + 1 + tail.width() > width.max(1) {
        if tail.width() > head.width() || head.is_empty() {
            tail.remove(0);
        } else {
            head.pop();
        }
    }
    format!("{head}…{tail}")
}
