//! CPU priority.
//!
//! A batch workload is made idle, so that its siblings preempt it at once. Inside one that is
//! already batch, idleness would only hide the levels, so there it gets a weight in proportion to
//! its level. Rank counts among siblings alone: a workload whose parent competes with other online
//! work is degraded.

use std::collections::{BTreeMap, BTreeSet};

use colo_common::units::Level;

use crate::{
    cgroup::{self, Cgroup, Rank},
    paths::BATCH_SLICE,
    report::api::Health,
    sense::cpu::{Controller, Snapshot},
    workload::Inventory,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Plan {
    /// Cgroups whose children need the cpu controller. Parents sort first.
    pub delegate: BTreeSet<Cgroup>,
    /// By workload path.
    pub ranks: BTreeMap<String, Ranking>,
    /// How well each batch workload will yield, if the plan is carried out.
    pub health: BTreeMap<String, Health>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Ranking {
    pub cgroup: Cgroup,
    pub rank: Rank,
    pub reason: String,
}

/// The feature's health before any workload is considered.
pub(crate) fn support(controller: Controller) -> Health {
    match controller {
        Controller::V2 => Health::enforced("cgroup v2"),
        Controller::V1 => Health::enforced("through the cgroup v1 cpu controller"),
        Controller::Missing => Health::unsupported(
            "no mounted cgroup hierarchy has the cpu controller",
            "mount cgroup2 at /sys/fs/cgroup, on a kernel with CONFIG_FAIR_GROUP_SCHED and \
             without cgroup_disable=cpu",
        ),
    }
}

pub(crate) fn plan(inventory: &Inventory, snapshot: &Snapshot) -> Plan {
    let batch: BTreeSet<&str> = inventory.batch().map(|(workload, _)| &*workload.path).collect();
    let mut plan = Plan::default();
    for (workload, level) in inventory.batch() {
        let path = &workload.path;
        let outer = cgroup::ancestors(path).filter(|above| batch.contains(above)).last();
        let ranked = rank(&mut plan, path, level, outer.is_some(), snapshot);
        let health = match outer {
            // It yields as well as the outermost batch workload does, whatever its own weight.
            Some(outer) => plan.health[outer].clone(),
            None => ranked.err().unwrap_or_else(|| layout(path, &batch, snapshot)),
        };
        plan.health.insert(path.clone(), health);
    }
    plan
}

fn rank(
    plan: &mut Plan,
    path: &str,
    level: Level,
    nested: bool,
    snapshot: &Snapshot,
) -> Result<(), Health> {
    let default_weight = match snapshot.controller {
        Controller::Missing => return Err(support(Controller::Missing)),
        Controller::V1 => 1024,
        Controller::V2 => 100,
    };
    if is_kubelets(path) {
        return Err(Health::unsupported(
            format!("the kubelet writes the weight of {path}, and cannot start while it is idle"),
            format!("name the pods below it: {path}/*"),
        ));
    }
    let node = snapshot.nodes.get(path).ok_or_else(|| {
        Health::unsupported(
            format!("{path} has no cgroup under the cpu controller"),
            "give it one of the same path there, or start the work with `colo run`",
        )
    })?;
    if snapshot.controller == Controller::V2 {
        let above = cgroup::ancestors(path).chain([""]);
        let above: Vec<_> = above.filter_map(|path| snapshot.nodes.get_key_value(path)).collect();
        // The kernel would either refuse, or turn that cgroup's subtree threaded.
        if let Some((crowded, _)) = above.iter().find(|(_, node)| node.has_processes) {
            return Err(Health::unsupported(
                format!("{crowded} holds processes of its own, so its children cannot be ranked"),
                "move those processes into a child cgroup",
            ));
        }
        plan.delegate.extend(above.into_iter().map(|(_, node)| node.cgroup.clone()));
    }
    let (rank, reason) = if nested {
        let weight = default_weight * u64::from(level.get()) / u64::from(Level::default().get());
        (Rank::Weight(weight), format!("it is at level {level}, inside a batch workload"))
    } else {
        (Rank::Idle, "it is batch".into())
    };
    plan.ranks.insert(path.into(), Ranking { cgroup: node.cgroup.clone(), rank, reason });
    Ok(())
}

/// Whether `path` is `kubepods` or one of its QoS groups, under either cgroup driver.
fn is_kubelets(path: &str) -> bool {
    let last = path.trim_end_matches(".slice").rsplit(['/', '-']).next();
    path.contains("kubepods") && matches!(last, Some("kubepods" | "besteffort" | "burstable"))
}

/// Whether being idle among its siblings puts `path` below all online work.
fn layout(path: &str, batch: &BTreeSet<&str>, snapshot: &Snapshot) -> Health {
    for above in cgroup::ancestors(path) {
        let Some(node) = snapshot.nodes.get(above).filter(|node| node.rank != Some(Rank::Idle))
        else {
            continue;
        };
        let prefix = &above[..above.len() - cgroup::name(above).len()];
        let mut rivals = node.busy_siblings.iter().map(|name| format!("{prefix}{name}"));
        // PID 1 is always there, and is no service.
        let rival = rivals.find(|rival| rival != "init.scope" && !batch.contains(&**rival));
        let in_root = prefix.is_empty() && snapshot.work_in_root;
        if let Some(rival) = rival.or(in_root.then(|| "the processes in the root cgroup".into())) {
            return Health::degraded(
                format!(
                    "it yields inside {above}, but competes at that cgroup's rank with online \
                     work outside it, such as {rival}"
                ),
                format!(
                    "move it to the top-level {BATCH_SLICE} (Slice={BATCH_SLICE} in its unit, \
                     --cgroup-parent={BATCH_SLICE} for a container, or `colo run`)"
                ),
            );
        }
    }
    Health::ENFORCED
}

#[cfg(test)]
mod tests;
