//! Batch's threads, and the groups that threads are in. resctrl knows nothing of cgroups.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fs, io,
    num::NonZeroU32,
    os::unix::fs::MetadataExt,
};

use anyhow::Result;
use colo_common::units::Level;
use colo_core::model::{Cgroup, Inventory};

use super::{Filesystem, group_level, group_name, text};
use crate::kernel::cgroup::{Hierarchies, ReadCgroup};

/// Never 0, which to resctrl means the writer itself.
pub(crate) type Tid = NonZeroU32;

/// A batch workload that has threads.
pub(crate) struct Job {
    pub path: String,
    pub level: Level,
    pub threads: Vec<Tid>,
    /// Whether it has others too, outside the agent's PID namespace.
    pub has_hidden: bool,
}

pub(crate) enum Place {
    Default,
    Own(Level),
    /// Somebody else's group, whether for control or for monitoring.
    Foreign(String),
}

/// A workload's threads are those in its cgroup and below, but for other workloads inside it.
pub(crate) fn jobs(hierarchies: &Hierarchies, inventory: &Inventory) -> Vec<Job> {
    let batch = inventory.batch();
    let mut jobs: Vec<_> = batch
        .map(|(it, level)| Job {
            path: it.path.clone(),
            level,
            threads: Vec::new(),
            has_hidden: false,
        })
        .collect();
    for (root, file) in [(&hierarchies.unified, "cgroup.threads"), (&hierarchies.cpu_v1, "tasks")] {
        let Some(root) = root else { continue };
        let tops: HashSet<_> = inventory.workloads.iter().map(|it| root.join(&it.path)).collect();
        for job in &mut jobs {
            let mut pending = Vec::from_iter(Cgroup::at(root.join(&job.path)));
            while let Some(cgroup) = pending.pop() {
                for line in cgroup.read(file).unwrap_or_default().lines() {
                    job.threads.extend(line.parse::<Tid>());
                    job.has_hidden |= line == "0";
                }
                // Two links mean no children, which saves listing some sixty files.
                if fs::metadata(&cgroup.dir).is_ok_and(|metadata| metadata.nlink() != 2) {
                    let children = cgroup.children().into_iter();
                    pending.extend(children.filter(|child| !tops.contains(&child.dir)));
                }
            }
        }
    }
    jobs.retain(|job| job.has_hidden || !job.threads.is_empty());
    jobs
}

/// Every thread in Colo's groups. For each group the kernel walks all the threads of the machine.
pub(crate) fn listed(fs: &dyn Filesystem, groups: &BTreeSet<Level>) -> Result<HashMap<Tid, Level>> {
    let mut listed = HashMap::new();
    for &group in groups {
        let threads = text(fs, &format!("{}/tasks", group_name(group)))?;
        listed.extend(threads.lines().filter_map(|line| Some((line.parse::<Tid>().ok()?, group))));
    }
    Ok(listed)
}

pub(crate) fn place(fs: &dyn Filesystem, thread: Tid) -> io::Result<Place> {
    let text = fs.groups_of(thread)?;
    let field = |key| text.lines().find_map(|line| line.strip_prefix(key)).unwrap_or_default();
    Ok(match (field("res:"), field("mon:")) {
        ("/", "") => Place::Default,
        ("/", monitor) => Place::Foreign(format!("mon_groups/{monitor}")),
        (group, _) => group_level(group).map_or_else(|| Place::Foreign(group.into()), Place::Own),
    })
}
