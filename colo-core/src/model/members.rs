//! The workloads as the fast loop needs them.

use std::{collections::BTreeMap, path::Path, sync::Arc, time::Duration};

use colo_common::units::Level;

use super::{Inventory, Pod};
use crate::{
    config::WorkloadOptions,
    model::{Cgroup, cgroup},
};

/// With more workloads than this, routine looks slow down in proportion, but only so many times.
const FEW: usize = 50;
const MAX_STRETCH: f64 = 6.0;

/// A workload that has a cgroup on v2.
#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub path: String,
    pub cgroup: Cgroup,
    /// `Some` for batch.
    pub level: Option<Level>,
    pub options: WorkloadOptions,
    pub pod: Option<Arc<Pod>>,
    /// Whether neither it nor any workload inside it has opted out of pauses.
    pub may_pause: bool,
    /// Whether other workloads are inside it, as jobs are in the batch slice. Its cgroup's figures
    /// then include theirs, and what is done to its cgroup is done to them.
    pub holds_others: bool,
}

/// A copy is cheap to make, and to compare with its original.
#[derive(Clone, Debug, Default)]
pub struct Members(Arc<Lists>);

/// Batch is listed apart, so that a tick need not walk over every online workload.
#[derive(Debug, Default)]
struct Lists {
    all: BTreeMap<String, Member>,
    batch: Vec<Member>,
    outermost_batch: Vec<Member>,
}

impl PartialEq for Members {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0.all == other.0.all
    }
}

impl Members {
    /// `root` is where cgroup v2 is mounted.
    pub fn of(inventory: &Inventory, root: &Path) -> Self {
        let members = inventory.workloads.iter().filter_map(|workload| {
            Some(Member {
                path: workload.path.clone(),
                cgroup: Cgroup { dir: root.join(&workload.path), id: workload.id? },
                level: workload.level,
                options: workload.options,
                pod: workload.pod.clone(),
                may_pause: workload.options.may_pause(),
                holds_others: false,
            })
        });
        members.collect()
    }

    pub fn get(&self, path: &str) -> Option<&Member> {
        self.0.all.get(path)
    }

    /// The batch workload at `path`, if that is one.
    pub fn get_batch(&self, path: &str) -> Option<&Member> {
        self.get(path).filter(|member| member.level.is_some())
    }

    pub fn is_batch(&self, path: &str) -> bool {
        self.get_batch(path).is_some()
    }

    /// The pause between routine looks at them all, given that on a node of a few. Nothing that an
    /// event or a shortage sets off may wait for this.
    pub fn stretch(&self, pause: Duration) -> Duration {
        pause.mul_f64((self.0.all.len() as f64 / FEW as f64).clamp(1.0, MAX_STRETCH))
    }

    /// Parents before their children.
    pub fn iter(&self) -> impl Iterator<Item = &Member> {
        self.0.all.values()
    }

    pub fn online(&self) -> impl Iterator<Item = &Member> {
        self.iter().filter(|member| member.level.is_none())
    }

    /// The batch workloads that are not inside another.
    pub fn outermost_batch(&self) -> impl Iterator<Item = &Member> {
        self.0.outermost_batch.iter()
    }

    pub fn batch(&self) -> impl Iterator<Item = (&Member, Level)> {
        self.0.batch.iter().filter_map(|member| Some((member, member.level?)))
    }
}

impl FromIterator<Member> for Members {
    fn from_iter<I: IntoIterator<Item = Member>>(members: I) -> Self {
        let members = members.into_iter().map(|member| (member.path.clone(), member));
        let mut all: BTreeMap<_, _> = members.collect();
        let inner: Vec<_> = all.values().map(|it| (it.path.clone(), it.may_pause)).collect();
        for (path, may_pause) in inner {
            for above in cgroup::ancestors(&path) {
                if let Some(outer) = all.get_mut(above) {
                    outer.holds_others = true;
                    outer.may_pause &= may_pause;
                }
            }
        }
        let is_batch = |path: &str| all.get(path).is_some_and(|member| member.level.is_some());
        let batch: Vec<_> = all.values().filter(|it| it.level.is_some()).cloned().collect();
        let outermost = batch.iter().filter(|it| !cgroup::ancestors(&it.path).any(is_batch));
        Self(Arc::new(Lists { outermost_batch: outermost.cloned().collect(), batch, all }))
    }
}

impl Member {
    /// For simulations and tests. Level 0 is online.
    pub fn sample(path: &str, level: u8) -> Self {
        Self {
            path: path.into(),
            cgroup: Cgroup { dir: path.into(), id: crc32fast::hash(path.as_bytes()).into() },
            level: Level::new(level),
            options: WorkloadOptions::default(),
            pod: None,
            may_pause: true,
            holds_others: false,
        }
    }
}

#[test]
fn routine_looks_slow_down_with_a_crowd_but_not_without_end() {
    let pauses = [0, 50, 250, 2500].map(|count| {
        let members: Members = (0..count).map(|it| Member::sample(&it.to_string(), 0)).collect();
        members.stretch(Duration::from_secs(1)).as_secs()
    });
    assert_eq!(pauses, [1, 1, 5, 6]);
}
