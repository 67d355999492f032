//! Markdown tables that put each figure beside its target.

use std::fmt;

/// One line for each figure: what was measured, what it should be, and whether it is.
pub struct Table {
    title: String,
    setting: &'static str,
    header: Vec<String>,
    rows: Vec<Vec<String>>,
    missed: usize,
}

impl Table {
    /// `columns` name the cases compared, such as "nothing" and "Colo".
    pub fn new(title: impl Into<String>, columns: &[&str]) -> Self {
        let header = [&[""], columns, &["target", "result"]].concat();
        let header = header.into_iter().map(Into::into).collect();
        Self { title: title.into(), setting: "emulated", header, rows: Vec::new(), missed: 0 }
    }

    /// For figures that do not come from a guest.
    pub fn native(self) -> Self {
        Self { setting: "native", ..self }
    }

    /// For figures that come from a model.
    pub fn simulated(self) -> Self {
        Self { setting: "simulated", ..self }
    }

    /// A figure with a target, which Colo has `met` or not.
    pub fn row(
        &mut self,
        label: &str,
        cells: impl IntoIterator<Item = String>,
        target: &str,
        met: bool,
    ) {
        self.missed += usize::from(!met);
        self.push(label, cells, [target, if met { "met" } else { "MISSED" }]);
    }

    /// A figure with no target.
    pub fn note(&mut self, label: &str, cells: impl IntoIterator<Item = String>) {
        self.push(label, cells, ["", ""]);
    }

    pub fn missed(&self) -> usize {
        self.missed
    }

    fn push(&mut self, label: &str, cells: impl IntoIterator<Item = String>, verdict: [&str; 2]) {
        let row: Vec<_> =
            [label.into()].into_iter().chain(cells).chain(verdict.map(Into::into)).collect();
        assert_eq!(row.len(), self.header.len(), "`{label}` needs one cell for each column");
        self.rows.push(row);
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let width = |column: usize| {
            let cells = self.rows.iter().chain([&self.header]);
            cells.map(|row| row[column].chars().count()).fold(3, usize::max)
        };
        let widths: Vec<_> = (0..self.header.len()).map(width).collect();
        let rule = widths.iter().map(|&width| "-".repeat(width)).collect();

        writeln!(f, "### {} ({})\n", self.title, self.setting)?;
        for row in [&self.header, &rule].into_iter().chain(&self.rows) {
            for (cell, &width) in row.iter().zip(&widths) {
                write!(f, "| {cell:width$} ")?;
            }
            writeln!(f, "|")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_miss_is_shown_and_counted() {
        let mut table = Table::new("CPU", &["Colo"]);
        table.row("rise", ["9%".into()], "3%", false);
        table.note("p99", ["4 ms".into()]);
        assert_eq!(table.missed(), 1);
        assert_eq!(
            table.to_string(),
            "### CPU (emulated)\n\n\
             |      | Colo | target | result |\n\
             | ---- | ---- | ------ | ------ |\n\
             | rise | 9%   | 3%     | MISSED |\n\
             | p99  | 4 ms |        |        |\n"
        );
    }
}
