//! The CSV: a header, then a row for each workload and time.

use std::io::{BufRead, Read};

use csv::{ByteRecord, Reader, ReaderBuilder};

use super::{
    Column,
    collect::{Collector, MAX_SAMPLES},
    is_spelling_of,
    number::{self, Numbers},
    quoted,
    samples::{ABSENT, Sample},
    source::Meter,
    time::{DateOrder, Times},
};

const SEPARATORS: [u8; 4] = *b",;\t|";
const MAX_TITLE_LINES: usize = 100;
const REQUIRED: [&str; 4] = ["timestamp", "workload", "cpu_cores", "memory_bytes"];

/// Where each column is.
struct Layout {
    time: usize,
    workload: usize,
    values: [Option<usize>; 4],
    /// The count of cells, up to the last that has a heading.
    width: usize,
    unknown: Vec<String>,
}

impl Layout {
    /// `None` if this row is no header.
    fn of(row: &ByteRecord) -> Result<Option<Self>, String> {
        let headings = headings(row);
        if !lacking(&headings).is_empty() {
            return Ok(None);
        }
        let mut is_known = vec![false; headings.len()];
        let mut find = |name: &str| {
            let mut found = (0..headings.len()).filter(|at| is_spelling_of(name, &headings[*at]));
            match (found.next(), found.next()) {
                (_, Some(_)) => Err(format!("two columns are named {name}; remove one")),
                (at, None) => Ok(at.inspect(|at| is_known[*at] = true)),
            }
        };
        let (Some(time), Some(workload)) = (find("timestamp")?, find("workload")?) else {
            return Ok(None);
        };
        let mut values = [None; 4];
        for column in Column::ALL {
            values[column as usize] = find(column.name())?;
        }
        let width = headings.iter().rposition(|it| !it.is_empty()).map_or(0, |last| last + 1);
        let unknown = headings.iter().zip(is_known).filter(|(it, known)| !known && !it.is_empty());
        let unknown = unknown.map(|(heading, _)| heading.clone()).collect();
        Ok(Some(Self { time, workload, values, width, unknown }))
    }
}

fn headings(row: &ByteRecord) -> Vec<String> {
    row.iter().map(|cell| String::from_utf8_lossy(cell).trim().to_owned()).collect()
}

fn lacking(headings: &[String]) -> Vec<&'static str> {
    let is_there = |name: &str| headings.iter().any(|heading| is_spelling_of(name, heading));
    REQUIRED.into_iter().filter(|name| !is_there(name)).collect()
}

fn rows<R: Read>(text: R, separator: u8) -> Reader<R> {
    ReaderBuilder::new().delimiter(separator).has_headers(false).flexible(true).from_reader(text)
}

/// Reads past titles and a `sep=` line. Returns the header's line, separator and layout.
fn find_header(text: &mut impl BufRead) -> Result<(usize, u8, Layout), String> {
    let mut nearest: Option<(usize, Vec<&str>)> = None;
    for (number, line) in (1..=MAX_TITLE_LINES).zip(text.split(b'\n')) {
        let line = line.map_err(|error| format!("line {number}: {error}"))?;
        for separator in SEPARATORS.into_iter().filter(|separator| line.contains(separator)) {
            let Some(Ok(row)) = rows(&line[..], separator).byte_records().next() else { continue };
            if let Some(layout) = Layout::of(&row).map_err(|why| format!("line {number}: {why}"))? {
                return Ok((number, separator, layout));
            }
            let lacks = lacking(&headings(&row));
            if lacks.len() < nearest.as_ref().map_or(REQUIRED.len(), |(_, least)| least.len()) {
                nearest = Some((number, lacks));
            }
        }
    }
    let cause = match nearest {
        Some((number, lacks)) => format!("line {number}: the header lacks {}", lacks.join(", ")),
        None => format!(
            "it does not start as JSON, and has no CSV header in its first {MAX_TITLE_LINES} lines"
        ),
    };
    Err(format!(
        "{cause}; a CSV needs the columns {}, and optionally cpu_request_cores, memory_request_bytes",
        REQUIRED.join(", ")
    ))
}

pub(super) fn read(
    mut text: impl BufRead,
    order: Option<DateOrder>,
    meter: &Meter,
    collector: &mut Collector,
) -> Result<(), String> {
    let (header, separator, layout) = find_header(&mut text)?;
    if let (true, Some(heading)) = (layout.values.contains(&None), layout.unknown.first()) {
        collector.note(&format!(
            "the column {} is ignored; requests go in cpu_request_cores and memory_request_bytes",
            quoted(heading)
        ));
    }
    let mut table = Table { layout, times: Times::new(order), numbers: Numbers::default() };
    let (mut rows, mut row) = (rows(text, separator), ByteRecord::new());
    let (mut next, mut has_samples) = (header + 1, false);
    loop {
        meter.next_item();
        if !rows.read_byte_record(&mut row).map_err(|error| format!("line {next}: {error}"))? {
            break;
        }
        // A record's own position is that of any blank lines before it, so count back from its end.
        let end = usize::try_from(rows.position().line()).unwrap_or(usize::MAX);
        let end = end.saturating_add(header);
        if end > 2 * MAX_SAMPLES {
            return Err(format!("a file may have {} lines at most", 2 * MAX_SAMPLES));
        }
        let breaks = || row.as_slice().iter().filter(|byte| **byte == b'\n').count();
        if meter.ended() {
            return Err(format!("line {}: a quote is never closed; close it", end - breaks()));
        }
        let line = if end == next + 1 { next } else { end - 1 - breaks() };
        has_samples |=
            table.row(&row, line, collector).map_err(|why| format!("line {line}: {why}"))?;
        next = end;
    }
    if !has_samples {
        return Err("there are no rows below the header; export it again".into());
    }
    if table.times.assumed_utc {
        collector.note("times without an offset are read as UTC");
    }
    table.numbers.check()
}

struct Table {
    layout: Layout,
    times: Times,
    numbers: Numbers,
}

impl Table {
    /// Returns whether the row was a sample.
    fn row(&mut self, row: &ByteRecord, line: usize, to: &mut Collector) -> Result<bool, String> {
        let is_empty = |cell: &[u8]| cell.trim_ascii().is_empty();
        if row.iter().all(is_empty) {
            return Ok(false);
        }
        let time = cell(row, self.layout.time).and_then(|text| {
            self.times.parse(text).map_err(|why| format!("the timestamp {} {why}", quoted(text)))
        });
        if time.is_err() {
            if row[0].starts_with(b"# ") || row[0].starts_with(b"```") {
                return Ok(false);
            }
            // Exports that were joined end to end repeat their header.
            if let Some(layout) = Layout::of(row)? {
                self.layout = layout;
                return Ok(false);
            }
        }
        let width = self.layout.width;
        if row.len() < width || !(width..row.len()).all(|at| is_empty(&row[at])) {
            return Err(format!(
                "the header has {width} cells, and this row {}; give each column one, and quote \
                 any that holds the separator",
                row.len()
            ));
        }
        let mut sample = Sample { time: time?, place: to.line(line), values: [ABSENT; 4] };
        for (column, at) in Column::ALL.into_iter().zip(self.layout.values) {
            let Some(text) = at.map(|at| cell(row, at)).transpose()? else { continue };
            let amount = match self.numbers.parse(text, line) {
                Some(value) => column.amount(value),
                None if number::is_blank(text) => {
                    to.blank(sample.place);
                    continue;
                }
                None => Err("is not a number; write it without a unit, or leave it empty".into()),
            };
            sample.values[column as usize] =
                amount.map_err(|why| format!("{} {} {why}", column.name(), quoted(text)))?;
        }
        let workload = to.workload(cell(row, self.layout.workload)?)?;
        to.push(workload, &sample).map(|()| true)
    }
}

fn cell(row: &ByteRecord, at: usize) -> Result<&str, String> {
    let text = str::from_utf8(row.get(at).unwrap_or_default())
        .map_err(|_| "the text is not UTF-8; save the file as CSV UTF-8")?
        .trim();
    // After a separator and a space, the parser takes quotes for text.
    Ok(text.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')).unwrap_or(text))
}
