//! What a quota costs its cgroup, and how busy the node is.

use std::{collections::BTreeMap, time::Duration};

use colo_core::model::Cgroup;
pub(crate) use colo_core::snapshot::quota::{Throttling, Use};

use crate::kernel::{cgroup::ReadCgroup, cores::cpu_list, file::counter};

/// CPU time used so far, in microseconds.
pub(crate) struct Usage {
    pub at: Duration,
    all: u64,
    /// By cgroup id.
    batch: BTreeMap<u64, u64>,
    cpus: usize,
}

impl Usage {
    /// None of `batch` may be inside another.
    pub(crate) fn read(
        node: &super::NodeView,
        at: Duration,
        root: &Cgroup,
        batch: &[Cgroup],
    ) -> Option<Self> {
        let used = |cgroup: &Cgroup| node.cpu_usage(cgroup);
        let batch = batch.iter().filter_map(|cgroup| Some((cgroup.id, used(cgroup)?))).collect();
        Some(Self { at, all: used(root)?, batch, cpus: cpu_list("online").len() })
    }

    /// The time of a cgroup that came or went in between is not counted as batch's.
    pub(crate) fn since(&self, earlier: &Self) -> Use {
        let batch = self.batch.iter();
        let batch = batch.filter_map(|(id, used)| used.checked_sub(*earlier.batch.get(id)?));
        Use {
            span: self.at - earlier.at,
            all: Duration::from_micros(self.all.saturating_sub(earlier.all)),
            batch: Duration::from_micros(batch.sum()),
            cpus: self.cpus,
        }
    }
}

pub(crate) fn throttling(cgroup: &impl ReadCgroup) -> Option<Throttling> {
    let text = cgroup.read("cpu.stat")?;
    Some(Throttling {
        periods: counter(&text, "nr_throttled")?,
        micros: counter(&text, "throttled_usec")?,
        bursts: counter(&text, "nr_bursts").unwrap_or(0),
    })
}
