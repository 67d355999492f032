//! Text for a terminal. Everything put on a page is escaped, so no view can forget to.

use colo_core::text::plain;
use unicode_width::UnicodeWidthStr;

const WIDTH: usize = 80;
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
pub(super) struct Page(String);

impl Page {
    pub(super) fn line(&mut self, text: &str) {
        self.0.push_str(plain(text).trim_end());
        self.0.push('\n');
    }

    /// Sentences, wrapped between words to fit a terminal.
    pub(super) fn paragraph(&mut self, text: &str) {
        let layout = textwrap::Options::new(WIDTH).subsequent_indent("  ").break_words(false);
        let layout = layout.word_splitter(textwrap::WordSplitter::NoHyphenation);
        self.0.push_str(&textwrap::fill(&plain(text), layout));
        self.0.push('\n');
    }

    /// Starts a paragraph.
    pub(super) fn gap(&mut self) {
        if !self.0.is_empty() && !self.0.ends_with("\n\n") {
            self.0.push('\n');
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

    /// A paragraph of aligned rows, or nothing if there are none.
    pub(super) fn table<const N: usize>(
        &mut self,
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
        for row in &rows {
            let cells: [String; N] = std::array::from_fn(|i| {
                let padding = " ".repeat(widths[i].saturating_sub(row[i].width()));
                match columns[i] {
                    Column::Left(_) => format!("{}{padding}", row[i]),
                    Column::Right(_) => format!("{padding}{}", row[i]),
                }
            });
            self.line(&cells.join("  "));
        }
    }

    pub(super) fn into_text(self) -> String {
        self.0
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
