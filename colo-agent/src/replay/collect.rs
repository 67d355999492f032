//! Gathers what the readers find, within limits, and checks it as a whole.

use std::{collections::HashMap, path::Path};

use colo_core::text::is_invisible;
use unicode_normalization::{UnicodeNormalization, is_nfc};

use super::{
    Column, Resource, Trace, Workload, grid,
    labels::TOTAL,
    quoted,
    samples::{ABSENT, Place, Sample, Samples},
    time,
};

pub(super) const MAX_SAMPLES: usize = 50_000_000;
pub(super) const MAX_SAMPLES_OF_ONE: usize = 5_000_000;
const MAX_SERIES: usize = 1_000_000;
const MAX_WORKLOADS: usize = 100_000;
const MAX_NAME_BYTES: usize = 512;
const MAX_DAYS: i64 = 400;
const MAX_NOTES: usize = 20;

/// No workload's memory stays below this, if it is in bytes.
const PLAUSIBLE_BYTES: i64 = 1 << 20;

struct File {
    name: String,
    /// A hash of each series' labels. A CSV has none.
    series: Vec<u64>,
}

pub(super) struct Collector<'a> {
    progress: &'a dyn Fn(usize),
    files: Vec<File>,
    workloads: Vec<Workload>,
    index: HashMap<String, usize>,
    samples: usize,
    /// The earliest sample and the latest.
    span: Option<[(i64, Place); 2]>,
    most_memory: i64,
    /// How many values were empty or NaN, and where the first was.
    blanks: Option<(usize, Place)>,
    notes: Vec<String>,
}

impl<'a> Collector<'a> {
    pub(super) fn new(progress: &'a dyn Fn(usize)) -> Self {
        Self {
            progress,
            files: Vec::new(),
            workloads: Vec::new(),
            index: HashMap::new(),
            samples: 0,
            span: None,
            most_memory: 0,
            blanks: None,
            notes: Vec::new(),
        }
    }

    pub(super) fn begin(&mut self, path: &Path) {
        self.files.push(File { name: path.display().to_string(), series: Vec::new() });
    }

    pub(super) fn line(&self, number: usize) -> Place {
        Place { file: self.files.len() - 1, number }
    }

    pub(super) fn series(&mut self, labels: u64) -> Result<Place, String> {
        let file = self.files.len() - 1;
        let series = &mut self.files[file].series;
        if series.len() == MAX_SERIES {
            return Err("a file may hold a million series at most; sum them by workload".into());
        }
        series.push(labels);
        Ok(Place { file, number: series.len() })
    }

    /// Something to tell of the file being read.
    pub(super) fn note(&mut self, text: &str) {
        let note = format!("{}: {text}", self.files[self.files.len() - 1].name);
        if self.notes.len() < MAX_NOTES && !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    pub(super) fn blank(&mut self, place: Place) {
        self.blanks.get_or_insert((0, place)).0 += 1;
    }

    /// The number by which `push` knows this workload.
    pub(super) fn workload(&mut self, name: &str) -> Result<usize, String> {
        if let Some(&known) = self.index.get(name) {
            return Ok(known);
        }
        if !is_nfc(name) {
            return self.workload(&name.nfc().collect::<String>());
        }
        if name.is_empty() || name.len() > MAX_NAME_BYTES {
            return Err(format!("give the workload a name of 1 to {MAX_NAME_BYTES} bytes"));
        }
        if self.workloads.len() == MAX_WORKLOADS {
            return Err(format!(
                "a trace may hold {MAX_WORKLOADS} workloads at most; sum them by application"
            ));
        }
        self.index.insert(name.into(), self.workloads.len());
        let samples = Samples::default();
        self.workloads.push(Workload { name: name.into(), samples, has: [false; 4] });
        Ok(self.workloads.len() - 1)
    }

    pub(super) fn push(&mut self, workload: usize, sample: &Sample) -> Result<(), String> {
        self.widen_span(sample)?;
        let workload = &mut self.workloads[workload];
        if self.samples == MAX_SAMPLES || workload.samples.count() == MAX_SAMPLES_OF_ONE {
            return Err(format!(
                "a trace may hold {MAX_SAMPLES} samples at most, and {MAX_SAMPLES_OF_ONE} of one \
                 workload; take one every 5 minutes, or replay fewer days"
            ));
        }
        workload.samples.push(sample);
        for (has, value) in workload.has.iter_mut().zip(sample.values) {
            *has |= value != ABSENT;
        }
        self.most_memory = self.most_memory.max(sample.values[Column::Memory as usize]);
        self.samples += 1;
        if self.samples.is_multiple_of(1 << 16) {
            (self.progress)(self.samples);
        }
        Ok(())
    }

    fn widen_span(&mut self, sample: &Sample) -> Result<(), String> {
        let this = (sample.time, sample.place);
        let [first, last] = self.span.unwrap_or([this; 2]);
        let is_far = |(time, _): &(i64, Place)| (time - sample.time).abs() > MAX_DAYS * 86_400_000;
        if let Some((other, place)) = [first, last].into_iter().find(is_far) {
            return Err(format!(
                "{} is more than {MAX_DAYS} days from {} ({}); correct whichever is wrong, or \
                 replay a shorter time",
                time::show(sample.time),
                time::show(other),
                self.describe(place)
            ));
        }
        self.span = Some([first.min(this), last.max(this)]);
        Ok(())
    }

    fn describe(&self, place: Place) -> String {
        let file = &self.files[place.file];
        let unit = if file.series.is_empty() { "line" } else { "series" };
        format!("{}, {unit} {}", file.name, place.number)
    }

    pub(super) fn finish(mut self) -> Result<Trace, String> {
        let has_use = |it: &Workload| Resource::ALL.iter().any(|of| it.has[of.used() as usize]);
        let Some([(first, _), (last, _)]) =
            self.span.filter(|_| self.workloads.iter().any(has_use))
        else {
            return Err("the trace holds no sample of cpu_cores or memory_bytes; add them".into());
        };
        if self.workloads.len() > 1 && self.index.contains_key(TOTAL) {
            return Err("some series name their workload, and some do not; use the same \
                        `sum by (...)` in every query"
                .into());
        }
        self.workloads.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        for workload in self.workloads.iter().filter(|it| !it.samples.is_ordered()) {
            for together in workload.samples.sorted().chunk_by(|a, b| a.time == b.time) {
                self.check_duplicates(&workload.name, together)?;
            }
        }
        let doubts = self.doubts();
        let (start, steps) = grid::span(first, last);
        let notes = [self.notes, doubts].concat();
        Ok(Trace { start, steps, samples: self.samples, workloads: self.workloads, notes })
    }

    /// A sample may be repeated, but not contradicted.
    fn check_duplicates(&self, name: &str, together: &[Sample]) -> Result<(), String> {
        let labels = |it: &Sample| self.files[it.place.file].series.get(it.place.number - 1);
        for column in Column::ALL {
            let value = |sample: &Sample| sample.values[column as usize];
            let mut given = together.iter().filter(|sample| value(sample) != ABSENT);
            let Some(first) = given.next() else { continue };
            for other in given {
                let fix = match (labels(first), labels(other)) {
                    // Even if they agree: two containers' equal requests are not one request.
                    (Some(a), Some(b)) if a != b => {
                        "add such series up with `sum by (...)`, or say what each measures in a \
                         `metric` label"
                    }
                    _ if value(first) == value(other) => continue,
                    _ => "keep one, or add them up; if the clocks changed then, write times in UTC",
                };
                let [a, b] = [other, first].map(|it| value(it) as f64 / column.scale());
                return Err(format!(
                    "{}: {} of {} at {} is {a} here, and {b} in {}; {fix}",
                    self.describe(other.place),
                    column.name(),
                    quoted(name),
                    time::show(first.time),
                    self.describe(first.place),
                ));
            }
        }
        Ok(())
    }

    /// What can be read, but may not be what the user meant.
    fn doubts(&self) -> Vec<String> {
        let mut notes = Vec::new();
        if let Some((count, place)) = self.blanks {
            let place = self.describe(place);
            notes.push(format!("empty or NaN values count as gaps: {count}, first in {place}"));
        }
        for column in Column::ALL {
            let lacking: Vec<_> =
                self.workloads.iter().filter(|it| !it.has[column as usize]).collect();
            if (1..self.workloads.len()).contains(&lacking.len()) {
                notes.push(format!(
                    "{} is taken as 0 for {} of {} workloads, which have none, such as {}",
                    column.name(),
                    lacking.len(),
                    self.workloads.len(),
                    quoted(&lacking[0].name)
                ));
            }
        }
        if (1..PLAUSIBLE_BYTES).contains(&self.most_memory) {
            notes.push("no workload ever uses 1 MiB; check that memory is in bytes".into());
        }
        let mut seen = HashMap::new();
        notes.extend(self.workloads.iter().find_map(|Workload { name, .. }| {
            let looks: String = name.nfkc().filter(|c| !is_invisible(*c)).collect();
            let twin = seen.insert(looks.trim_end_matches('.').to_lowercase(), name)?;
            Some(format!("{} and {} count as two workloads", quoted(twin), quoted(name)))
        }));
        notes
    }
}
