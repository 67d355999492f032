//! Routine samples of each workload's stalls, spread so that no tick reads many.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use crate::{
    cgroup::Cgroup,
    profile::signal::{Sample, Signal, Source},
    sense::pressure::{Pressure, Resource},
};

/// No workload is read more often.
const PERIOD: Duration = Duration::from_secs(1);
/// How many workloads a tick reads, and as many again of the urgent.
const PER_TICK: usize = 2;
const SIGNALS: [Signal; 3] = [Signal::MemoryStall, Signal::IoStall, Signal::CpuStall];

/// How long a cgroup has been stalled in all.
pub(super) fn total(cgroup: &Cgroup, signal: Signal) -> Option<Duration> {
    let resource = match signal {
        Signal::MemoryStall => Resource::Memory,
        Signal::IoStall => Resource::Io,
        Signal::CpuStall => Resource::Cpu,
        Signal::Cpi => return None,
    };
    Some(Pressure::read(cgroup, resource)?.some)
}

struct Followed {
    cgroup: Cgroup,
    is_urgent: bool,
    read_at: Option<Duration>,
    totals: [Option<Duration>; 3],
}

#[derive(Default)]
pub(super) struct Stalls(BTreeMap<String, Followed>);

impl Stalls {
    pub(super) fn follow(&mut self, workloads: &BTreeMap<String, Cgroup>, urgent: &BTreeSet<&str>) {
        self.0.retain(|path, followed| workloads.get(path) == Some(&followed.cgroup));
        for (path, cgroup) in workloads {
            let is_urgent = urgent.contains(path.as_str());
            if let Some(followed) = self.0.get_mut(path) {
                followed.is_urgent = is_urgent;
            } else {
                let (cgroup, totals) = (cgroup.clone(), [None; 3]);
                self.0.insert(path.clone(), Followed { cgroup, is_urgent, read_at: None, totals });
            }
        }
    }

    /// Reads those that have waited longest.
    pub(super) fn samples(&mut self, now: Duration, has_probe: bool) -> Vec<(Source, Sample)> {
        let mut samples = Vec::new();
        let due =
            self.0.iter_mut().filter(|(_, it)| it.read_at.is_none_or(|at| at + PERIOD <= now));
        let (mut urgent, mut routine): (Vec<_>, Vec<_>) = due.partition(|(_, it)| it.is_urgent);
        for due in [&mut urgent, &mut routine].into_iter().filter(|due| due.len() > PER_TICK) {
            due.select_nth_unstable_by_key(PER_TICK, |(_, it)| it.read_at);
            due.truncate(PER_TICK);
        }
        for (path, followed) in urgent.into_iter().chain(routine) {
            let span = now - followed.read_at.replace(now).unwrap_or_default();
            for (signal, last) in SIGNALS.into_iter().zip(&mut followed.totals) {
                let is_wanted = !(has_probe && signal == Signal::CpuStall);
                let total = is_wanted.then(|| total(&followed.cgroup, signal)).flatten();
                let earlier = std::mem::replace(last, total);
                if let Some(stalled) = total.zip(earlier).and_then(|(a, b)| a.checked_sub(b)) {
                    let sample = Sample { value: stalled.div_duration_f64(span), span };
                    samples.push((Source { workload: path.clone(), signal }, sample));
                }
            }
        }
        samples
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_are_spread_but_for_the_urgent_and_cpu_counts_only_without_the_probe() {
        let directory = tempfile::tempdir().unwrap();
        let cgroup = Cgroup::at(directory.path().into()).unwrap();
        let workloads = (0..100).map(|index| (index.to_string(), cgroup.clone())).collect();
        for has_probe in [true, false] {
            let (mut stalls, mut counts) = (Stalls::default(), BTreeMap::<_, u32>::new());
            stalls.follow(&workloads, &["7"].into());
            for tick in 0..=100 {
                for file in ["cpu.pressure", "io.pressure"] {
                    let text = format!("some total={}\nfull total=0", tick * 25_000);
                    std::fs::write(cgroup.dir.join(file), text).unwrap();
                }
                let samples = stalls.samples(Duration::from_millis(tick * 100), has_probe);
                assert!(samples.len() <= 2 * (PER_TICK + 1));
                for (source, sample) in samples {
                    assert!((sample.value - 0.25).abs() < 1e-9);
                    *counts.entry((source.workload, source.signal)).or_default() += 1;
                }
            }
            assert_eq!(counts.len(), if has_probe { 100 } else { 200 });
            assert_eq!(counts[&("7".into(), Signal::IoStall)], 10);
        }
    }
}
