//! CPU priority.
//!
//! A batch workload is made idle, so that its siblings preempt it at once. Inside one that is
//! already batch, idleness would only hide the levels, so there it gets a weight in proportion to
//! its level. Rank counts among siblings alone, so where its parent competes with other online work
//! its threads get `SCHED_IDLE` too. Unless that parent has the least weight, it is then degraded.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use colo_common::units::Level;

use crate::{
    model::{
        BATCH_SLICE, Cgroup, Health, Inventory, Rank, Workload, cgroup,
        jobs::Job,
        pod::{is_kubelets, is_kubepods},
    },
    snapshot::cpu::{Controller, Snapshot},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    /// Cgroups whose children need the cpu controller. Parents sort first.
    pub delegate: BTreeSet<Cgroup>,
    /// By workload path.
    pub ranks: BTreeMap<String, Ranking>,
    /// By workload path, for those that systemd must be asked to rank.
    pub units: BTreeMap<String, UnitRanking>,
    /// By workload path: the cgroups whose threads get `SCHED_IDLE`.
    pub threads: BTreeMap<String, Cgroup>,
    /// How well each batch workload will yield, if the plan is carried out.
    pub health: BTreeMap<String, Health>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Ranking {
    pub cgroup: Cgroup,
    pub rank: Rank,
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq)]
pub struct UnitRanking {
    pub unit: String,
    /// Its `CPUWeight`, which on v1 too outranks `CPUShares`.
    pub weight: Rank,
    /// Whether this lifts enforcement, and so must not wait for the disk.
    pub lifts: bool,
    /// Its v2 cgroup, which lasts as long as this run of the unit.
    pub unified: Cgroup,
    /// Where the rank will show. On v1, systemd makes it only when the property is set.
    pub dir: PathBuf,
    pub rank: Rank,
    pub reason: String,
}

/// The first systemd that knows `cpu.idle`. Earlier ones write a weight, which an idle cgroup
/// refuses.
const SYSTEMD_WITH_IDLE: u32 = 252;

/// The feature's health before any workload is considered.
pub fn support(controller: Controller) -> Health {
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

pub fn plan(inventory: &Inventory, snapshot: &Snapshot) -> Plan {
    let batch: BTreeSet<&str> = inventory.batch().map(|(workload, _)| &*workload.path).collect();
    let mut plan = Plan::default();
    for (workload, level) in inventory.batch() {
        let path = &workload.path;
        let outer = cgroup::ancestors(path).filter(|above| batch.contains(above)).last();
        let mut above = cgroup::ancestors(path).chain([""]);
        let ranked = if above.any(|it| snapshot.flat.contains(it)) && !is_kubelets(path) {
            Ok(Health::enforced("by SCHED_IDLE, since the work around it shares the CPU by thread"))
        } else {
            wanted(workload, outer.map(|_| level), snapshot).and_then(|(rank, reason, health)| {
                assign(&mut plan, path, rank, reason, snapshot).map(|()| health)
            })
        };
        let health = match outer {
            // It yields as well as the outermost batch workload does, whatever its own weight.
            Some(outer) => plan.health[outer].clone(),
            None => {
                let (placed, ranked) =
                    (layout(workload, &batch, snapshot), ranked.unwrap_or_else(|health| health));
                let health =
                    if placed == Health::ENFORCED { ranked } else { placed.or_worse(ranked) };
                if health != Health::ENFORCED && !is_kubelets(path) {
                    let node = snapshot.nodes.get(path);
                    plan.threads.extend(node.map(|node| (path.clone(), node.cgroup.clone())));
                }
                health
            }
        };
        plan.health.insert(path.clone(), health);
    }
    plan
}

/// The plan under `colo off`. The batch slice's own unit file makes it idle, so that is lifted too.
pub fn lifted(snapshot: &Snapshot) -> Plan {
    let mut plan = Plan::default();
    if snapshot.controller != Controller::Missing && snapshot.units.contains_key(BATCH_SLICE) {
        let default = if snapshot.controller == Controller::V1 { 1024 } else { 100 };
        let _ = assign(&mut plan, BATCH_SLICE, Rank::Weight(default), "colo off".into(), snapshot);
        plan.units.values_mut().for_each(|ranking| ranking.lifts = true);
    }
    plan
}

/// Its rank, the reason, and how well it works. `nested` is its level if it is inside batch.
fn wanted(
    Workload { path, pod, .. }: &Workload,
    nested: Option<Level>,
    snapshot: &Snapshot,
) -> Result<(Rank, String, Health), Health> {
    let (least, default) = match snapshot.controller {
        Controller::Missing => return Err(support(Controller::Missing)),
        Controller::V1 => (2, 1024),
        Controller::V2 => (1, 100),
    };
    if is_kubelets(path) {
        return Err(Health::unsupported(
            format!("the kubelet writes the weight of {path}, and cannot start while it is idle"),
            format!("name the pods below it: {path}/*"),
        ));
    }
    if let Some(level) = nested {
        let weight = default * u64::from(level.get()) / u64::from(Level::default().get());
        let reason = format!("it is at level {level}, inside a batch workload");
        return Ok((Rank::Weight(weight), reason, Health::ENFORCED));
    }
    let is_unit = snapshot.units.contains_key(path);
    let current = snapshot.nodes.get(path).and_then(|node| node.rank);
    let (writer, fix) = if is_unit && snapshot.controller == Controller::V1 {
        ("systemd on cgroup v1", "boot with systemd.unified_cgroup_hierarchy=1".into())
    } else if is_unit && snapshot.systemd.is_none() && current != Some(Rank::Idle) {
        ("systemd, which does not answer on the system bus,", "install or start dbus".into())
    } else if is_unit && snapshot.systemd.is_some_and(|version| version < SYSTEMD_WITH_IDLE) {
        ("this systemd", format!("use systemd {SYSTEMD_WITH_IDLE} or later"))
    } else if pod.as_ref().is_some_and(|pod| pod.is_resizable) {
        (
            "the kubelet, at a resize,",
            "request only batch resources, as the label colo.dev/class=batch makes a pod do".into(),
        )
    } else if is_container(path)
        && matches!(current, Some(Rank::Weight(weight)) if weight != default)
    {
        ("its runtime", format!("run it without --cpu-shares, or in {BATCH_SLICE}"))
    } else {
        return Ok((Rank::Idle, "it is batch".into(), Health::ENFORCED));
    };
    let reason = format!("{writer} writes its weight, which an idle cgroup would refuse");
    let weaker = format!("it has the least weight but is not idle, since {reason}");
    Ok((Rank::Weight(least), reason, Health::degraded(weaker, fix)))
}

fn assign(
    plan: &mut Plan,
    path: &str,
    rank: Rank,
    reason: String,
    snapshot: &Snapshot,
) -> Result<(), Health> {
    // Setting any property of a scope makes systemd rebuild its device filter, without the devices
    // that a runtime's hook has added.
    let unit = snapshot.units.get(path);
    let unit = unit.filter(|_| snapshot.systemd.is_some() && !is_container(path));
    if let Some(((unit, unified), root)) = unit.zip(snapshot.nodes.get("")) {
        let (weight, rank) = unit_weight(rank, snapshot);
        let (unit, unified, dir) = (unit.clone(), unified.clone(), root.cgroup.dir.join(path));
        plan.units.insert(
            path.into(),
            UnitRanking { unit, weight, lifts: false, unified, dir, rank, reason },
        );
        return Ok(());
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
    plan.ranks.insert(path.into(), Ranking { cgroup: node.cgroup.clone(), rank, reason });
    Ok(())
}

/// The `CPUWeight` that comes nearest to `rank`, and the rank that systemd makes of it.
fn unit_weight(rank: Rank, snapshot: &Snapshot) -> (Rank, Rank) {
    match (snapshot.controller, rank) {
        (Controller::V1, Rank::Weight(2)) if snapshot.systemd >= Some(SYSTEMD_WITH_IDLE) => {
            (Rank::Idle, rank)
        }
        (Controller::V1, Rank::Weight(shares)) => {
            let weight = (shares * 100 / 1024).max(1);
            (Rank::Weight(weight), Rank::Weight(weight * 1024 / 100))
        }
        _ => (rank, rank),
    }
}

/// Whether the cgroup is named after a container's id.
pub fn is_container(path: &str) -> bool {
    cgroup::name(path).split(|c: char| !c.is_ascii_hexdigit()).any(|digits| digits.len() == 64)
}

fn by_least_weight(parent: &str, kicks: bool) -> Health {
    if kicks {
        Health::enforced(format!(
            "by the least weight of {parent}, SCHED_IDLE and preemption kicks"
        ))
    } else {
        Health::degraded(
            format!(
                "{parent} has the least weight, but with no preemption kicks online work can wait a \
                 whole tick behind it"
            ),
            "the kicks run once `interference` is enforced",
        )
    }
}

/// Whether being idle among its siblings puts it below all online work.
fn layout(
    Workload { path, pod, .. }: &Workload,
    batch: &BTreeSet<&str>,
    snapshot: &Snapshot,
) -> Health {
    let least = Rank::Weight(if snapshot.controller == Controller::V1 { 2 } else { 1 });
    let mut health = Health::ENFORCED;
    let has_weight = |path: &&str| {
        !cgroup::ancestors(path).chain([""]).any(|above| snapshot.flat.contains(above))
    };
    for above in cgroup::ancestors(path).filter(has_weight) {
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
            if node.rank == Some(least) {
                health = by_least_weight(above, snapshot.kicks);
                continue;
            }
            // The kubelet gives the host's daemons their share against all pods together.
            if pod.is_some() && is_kubepods(cgroup::name(above)) {
                let among_pods = Health::enforced("among the pods");
                return if health == Health::ENFORCED { among_pods } else { health };
            }
            let fix = if pod.is_some() {
                "request only batch resources, which makes a pod BestEffort".into()
            } else if Job::around(path).is_some() {
                "a user's job stays in that user's slice; root can use `colo run --user`".into()
            } else {
                format!(
                    "move it to the top-level {BATCH_SLICE} (Slice={BATCH_SLICE} in its unit, \
                     --cgroup-parent={BATCH_SLICE} for a container, or `colo run`)"
                )
            };
            return Health::degraded(
                format!(
                    "it yields inside {above}, but competes at that cgroup's rank with online \
                     work outside it, such as {rival}"
                ),
                fix,
            );
        }
    }
    health
}

#[cfg(test)]
mod tests;
