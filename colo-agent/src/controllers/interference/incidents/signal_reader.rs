//! The readings of an experiment, each taken at the moment that it is asked for.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use colo_core::{
    model::Members,
    policy::incident::{SignalReader, Suspect},
    profile::signal::{Signal, Source},
};

use super::stalls;
use crate::kernel::{
    cgroup::ReadCgroup,
    perf::{Survey, Totals},
};

/// The last reading of each kind.
#[derive(Default)]
pub(super) struct Marks {
    cpi: Option<Totals>,
    stall: Option<(Instant, Duration)>,
    /// CPU time in microseconds, by cgroup id.
    used: BTreeMap<u64, (Instant, u64)>,
}

pub(super) struct Kernel<'a> {
    pub members: &'a Members,
    pub survey: Option<&'a Survey>,
    pub marks: &'a mut Marks,
}

impl SignalReader for Kernel<'_> {
    fn reading(&mut self, Source { workload, signal }: &Source) -> Option<f64> {
        if *signal == Signal::Cpi {
            let totals = self.survey?.read(workload);
            let earlier = std::mem::replace(&mut self.marks.cpi, totals);
            return totals?.cpi_since(earlier?).ok();
        }
        let total = self.members.get(workload).and_then(|it| stalls::total(&it.cgroup, *signal));
        let mark = total.map(|total| (Instant::now(), total));
        let ((then, earlier), (now, total)) =
            std::mem::replace(&mut self.marks.stall, mark).zip(mark)?;
        Some(total.checked_sub(earlier)?.div_duration_f64(now - then))
    }

    fn suspects(&mut self) -> Vec<Suspect> {
        let (earlier, mut uses) = (std::mem::take(&mut self.marks.used), BTreeMap::new());
        for (member, _) in self.members.batch() {
            let Some(micros) = member.cgroup.stat("cpu.stat", "usage_usec") else { continue };
            self.marks.used.insert(member.cgroup.id, (Instant::now(), micros));
            if let Some((then, before)) = earlier.get(&member.cgroup.id) {
                let millis = then.elapsed().as_millis().try_into().unwrap_or(u64::MAX);
                uses.insert(member.path.clone(), micros.saturating_sub(*before) / millis.max(1));
            }
        }
        Suspect::among(self.members, &uses)
    }
}
