//! Routine samples of each workload's stalls, spread so that no tick reads many.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    time::Duration,
};

use colo_core::{
    model::Cgroup,
    profile::signal::{Sample, Signal, Source},
};

use crate::kernel::pressure::{Pressure, Resource};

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
    path: String,
    cgroup: Cgroup,
    read_at: Option<Duration>,
    totals: [Option<Duration>; 3],
}

impl Followed {
    fn read(&mut self, now: Duration, has_probe: bool, samples: &mut Vec<(Source, Sample)>) {
        let span = now - self.read_at.replace(now).unwrap_or_default();
        for (signal, last) in SIGNALS.into_iter().zip(&mut self.totals) {
            let is_wanted = !(has_probe && signal == Signal::CpuStall);
            let total = is_wanted.then(|| total(&self.cgroup, signal)).flatten();
            let earlier = std::mem::replace(last, total);
            if let Some(stalled) = total.zip(earlier).and_then(|(a, b)| a.checked_sub(b)) {
                let sample = Sample { value: stalled.div_duration_f64(span), span };
                samples.push((Source { workload: self.path.clone(), signal }, sample));
            }
        }
    }
}

/// In each queue, the one that has waited longest is first.
#[derive(Default)]
pub(super) struct Stalls {
    urgent: VecDeque<Followed>,
    routine: VecDeque<Followed>,
}

impl Stalls {
    pub(super) fn follow(&mut self, workloads: &BTreeMap<String, Cgroup>, urgent: &BTreeSet<&str>) {
        let mut all: Vec<_> = self.urgent.drain(..).chain(self.routine.drain(..)).collect();
        let mut new: BTreeMap<_, _> = workloads.iter().collect();
        all.retain(|it| new.get(&it.path).is_some_and(|now| now.id == it.cgroup.id));
        all.iter().for_each(|it| _ = new.remove(&it.path));
        all.extend(new.into_iter().map(|(path, cgroup)| Followed {
            path: path.clone(),
            cgroup: cgroup.clone(),
            read_at: None,
            totals: [None; 3],
        }));
        all.sort_by_key(|it| it.read_at);
        (self.urgent, self.routine) = all.into_iter().partition(|it| urgent.contains(&*it.path));
    }

    pub(super) fn samples(&mut self, now: Duration, has_probe: bool) -> Vec<(Source, Sample)> {
        let mut samples = Vec::new();
        let is_due = |it: &&mut Followed| it.read_at.is_none_or(|at| at + PERIOD <= now);
        for queue in [&mut self.urgent, &mut self.routine] {
            for _ in 0..PER_TICK {
                let Some(first) = queue.front_mut().filter(is_due) else { break };
                first.read(now, has_probe, &mut samples);
                queue.rotate_left(1);
            }
        }
        samples
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernel::cgroup::ReadCgroup;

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
