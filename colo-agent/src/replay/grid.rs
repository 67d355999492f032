//! Puts samples on the forecaster's steps.
//!
//! A sample belongs to the first step at or after it, so no step knows of its future. A step takes
//! the peak of its samples. One with none takes the workload's last sample, for 75 minutes; after
//! that the workload is absent.

use colo_core::profile::forecast::STEP;

use super::{
    Column, Resource, Trace, Workload,
    samples::{ABSENT, Sample},
};

const CARRIED_STEPS: usize = 15;

/// The sum of some workloads, for each step, in cores or bytes.
pub struct Series {
    pub used: Vec<f64>,
    pub request: Vec<f64>,
    /// Whether the use of any of them is known.
    pub present: Vec<bool>,
}

impl Series {
    pub(crate) fn has_request(&self) -> bool {
        self.request.iter().any(|request| *request > 0.0)
    }
}

/// The first step in seconds, and the count of steps, that cover these milliseconds.
pub(super) fn span(first: i64, last: i64) -> (i64, usize) {
    let start = (first + 999) / 1000;
    (start, step_of(start, last) + 1)
}

fn step_of(start: i64, time: i64) -> usize {
    let step = STEP * 1000;
    usize::try_from((time - start * 1000 + step - 1) / step).unwrap_or(0)
}

impl Trace {
    /// The time of each step, in Unix seconds.
    pub(crate) fn times(&self) -> impl Iterator<Item = i64> {
        (0..).map(|step| self.start + step * STEP).take(self.steps)
    }

    pub fn sum(&self, workloads: &[Workload], resource: Resource) -> Series {
        let (mut used, mut request) = (vec![0.0; self.steps], vec![0.0; self.steps]);
        let mut present = vec![false; self.steps];
        for workload in workloads {
            let samples = workload.samples.sorted();
            self.lay(&samples, resource.used(), |step, value| {
                used[step] += value;
                present[step] = true;
            });
            self.lay(&samples, resource.request(), |step, value| request[step] += value);
        }
        Series { used, request, present }
    }

    /// Calls `add` once for each step at which the column has a value.
    fn lay(&self, samples: &[Sample], column: Column, mut add: impl FnMut(usize, f64)) {
        let given = samples.iter().map(|it| (it.time, it.values[column as usize]));
        let mut given = given
            .filter(|(_, value)| *value != ABSENT)
            .map(|(time, value)| (step_of(self.start, time), value as f64 / column.scale()))
            .peekable();
        while let Some((step, mut last)) = given.next() {
            let mut peak = last;
            while let Some((_, value)) = given.next_if(|(next, _)| *next == step) {
                (peak, last) = (peak.max(value), value);
            }
            add(step, peak);
            let next = given.peek().map_or(self.steps, |(next, _)| *next);
            (step + 1..next).take(CARRIED_STEPS).for_each(|step| add(step, last));
        }
    }
}
