//! Recorded use of CPU and memory, read from CSV or from Prometheus's JSON.
//!
//! An error here is a whole message for the user: the file, the line, the cause and the fix.

mod collect;
mod grid;
mod labels;
mod number;
mod prometheus;
mod samples;
mod source;
mod table;
mod time;

use std::{io::BufReader, path::PathBuf};

use collect::Collector;
use samples::Samples;
use source::{Format, Meter};

pub(crate) use grid::Series;
pub(crate) use time::DateOrder;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    Cpu,
    Memory,
}

impl Resource {
    pub(crate) const ALL: [Self; 2] = [Self::Cpu, Self::Memory];

    pub fn name(self) -> &'static str {
        ["CPU", "memory"][self as usize]
    }

    fn used(self) -> Column {
        [Column::Cpu, Column::Memory][self as usize]
    }

    pub(crate) fn request(self) -> Column {
        [Column::CpuRequest, Column::MemoryRequest][self as usize]
    }
}

/// What a value measures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Column {
    Cpu,
    Memory,
    CpuRequest,
    MemoryRequest,
}

impl Column {
    const ALL: [Self; 4] = [Self::Cpu, Self::Memory, Self::CpuRequest, Self::MemoryRequest];

    pub(crate) fn name(self) -> &'static str {
        ["cpu_cores", "memory_bytes", "cpu_request_cores", "memory_request_bytes"][self as usize]
    }

    pub(crate) fn named(text: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|column| is_spelling_of(column.name(), text))
    }

    fn resource(self) -> Resource {
        Resource::ALL[self as usize % 2]
    }

    /// Values are kept as whole nanocores and bytes. This many make one of the column's unit.
    fn scale(self) -> f64 {
        [1e9, 1.0][self.resource() as usize]
    }

    #[expect(clippy::cast_possible_truncation, reason = "the range is checked")]
    fn amount(self, value: f64) -> Result<i64, String> {
        let (most, words) = match self.resource() {
            Resource::Cpu => (1e6, "a million cores"),
            Resource::Memory => ((1_u64 << 50) as f64, "1 PiB"),
        };
        if !(0.0..=most).contains(&value) {
            return Err(format!("is out of range; give from 0 to {words}"));
        }
        Ok((value * self.scale()).round() as i64)
    }
}

/// Letter case, spaces and punctuation aside, so that `CPU (cores)` is `cpu_cores`.
fn is_spelling_of(name: &str, text: &str) -> bool {
    fn letters(text: &str) -> impl Iterator<Item = char> {
        text.chars().filter(|c| c.is_alphanumeric()).map(|c| c.to_ascii_lowercase())
    }
    letters(name).eq(letters(text))
}

/// Text from a file, cut short for a message.
fn quoted(text: &str) -> String {
    match text.char_indices().nth(120) {
        Some((end, _)) => format!("`{}...`", &text[..end]),
        None => format!("`{text}`"),
    }
}

#[derive(Clone)]
pub struct Input {
    pub path: PathBuf,
    /// What all its series measure, where the user has said.
    pub column: Option<Column>,
}

pub struct Workload {
    pub name: String,
    samples: Samples,
    /// Whether it has any value in each column.
    has: [bool; 4],
}

pub struct Trace {
    /// The first step, in Unix seconds.
    pub start: i64,
    pub steps: usize,
    pub samples: usize,
    /// In name order, and never empty.
    pub workloads: Vec<Workload>,
    /// What was assumed or passed over.
    pub notes: Vec<String>,
}

impl Trace {
    /// Reads several files as one trace. `progress` is told the count of samples now and then.
    pub fn read(
        inputs: &[Input],
        order: Option<DateOrder>,
        progress: &dyn Fn(usize),
    ) -> Result<Self, String> {
        let meter = Meter::default();
        let mut collector = Collector::new(progress);
        for input in inputs {
            read_file(input, order, &meter, &mut collector)
                .map_err(|why| format!("{}: {why}", input.path.display()))?;
        }
        collector.finish()
    }

    pub(crate) fn has(&self, resource: Resource) -> bool {
        self.workloads.iter().any(|workload| workload.has[resource.used() as usize])
    }
}

fn read_file(
    input: &Input,
    order: Option<DateOrder>,
    meter: &Meter,
    collector: &mut Collector,
) -> Result<(), String> {
    let (format, text) = source::open(&input.path, meter)?;
    let text = BufReader::new(text);
    collector.begin(&input.path);
    match (format, input.column) {
        (Format::Json, column) => prometheus::read(text, column, meter, collector),
        (Format::Table, None) => table::read(text, order, meter, collector),
        (Format::Table, Some(column)) => {
            Err(format!("a CSV names its own columns; leave out `{}=`", column.name()))
        }
    }
}

#[cfg(test)]
mod tests;
