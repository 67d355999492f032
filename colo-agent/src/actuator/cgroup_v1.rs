//! On a hybrid host, moves confinements and throttles to the cgroup v1 controllers.
//!
//! There a parent may have neither fewer CPUs nor less quota than a child, and a narrowed parent
//! keeps new containers from starting. So each measure goes on the workload's leaf cgroups that
//! have processes. Each gets the whole quota, since a part of it could be under the floor.

use std::{collections::BTreeMap, path::Path};

use colo_core::model::{Cgroup, CpuSet, Health, Knob, Knobs, Quota, Setting, cgroup};

use crate::{input::Input, kernel::cgroup::ReadCgroup};

/// Gives the value that a knob would have without Colo.
type Original<'a> = &'a dyn Fn(&Cgroup, Knob) -> Option<String>;

const FIX: &str = "boot with systemd.unified_cgroup_hierarchy=1";

/// For a workload whose quota had to be raised, since it is spread over many CPUs.
pub(super) fn without_cpuset(path: String) -> (String, Health) {
    let reason = format!("{path} cannot be throttled to its floor: it has no cpuset on cgroup v1");
    (path, Health::degraded(reason, FIX))
}

/// Returns, by workload, why a measure has nowhere to go.
pub(super) fn translate(
    input: &Input,
    original: Original,
    knobs: &mut Knobs,
) -> BTreeMap<String, Health> {
    let mut trouble = BTreeMap::new();
    let root_of = |knob: Knob| match knob {
        Knob::Cpus => input.hierarchies.cpuset_v1.as_deref(),
        Knob::Quota => input.hierarchies.cpu_v1.as_deref(),
        _ => None,
    };
    // Parents sort first, so a workload's own CPUs replace those of the one that it is in.
    let moved: Vec<_> = knobs.extract_if(.., |(_, knob), _| root_of(*knob).is_some()).collect();
    for ((_, knob), setting) in moved {
        let Some(root) = root_of(knob) else { continue };
        let leaves = busy_leaves(root, &setting.workload);
        let mut is_whole =
            leaves.is_some() && (knob != Knob::Cpus || has_all(input, root, &setting.workload));
        for leaf in leaves.into_iter().flatten() {
            if knob == Knob::Cpus {
                let own = original(&leaf, knob).and_then(|it| it.parse::<CpuSet>().ok());
                let wanted: CpuSet = setting.value.parse().unwrap_or_default();
                let both: CpuSet = wanted.intersection(&own.unwrap_or_default()).copied().collect();
                if both.is_empty() {
                    is_whole = false;
                } else {
                    knobs.insert(
                        (leaf, knob),
                        Setting { value: both.to_string(), ..setting.clone() },
                    );
                }
            } else if let Some(micros) = quota_of(original, &leaf, &setting.value) {
                let key = (leaf, Knob::CfsQuota);
                let is_lower =
                    |other: &Setting| other.value.parse().is_ok_and(|it: u64| it < micros);
                if !knobs.get(&key).is_some_and(is_lower) {
                    knobs.insert(key, Setting { value: micros.to_string(), ..setting.clone() });
                }
            }
        }
        if !is_whole {
            let (path, controller) = (setting.workload, knob.controller());
            let reason = format!("the v1 {controller} controller cannot hold back all of {path}");
            trouble.insert(path, Health::degraded(reason, FIX));
        }
    }
    trouble
}

/// systemd gives its units no cgroup under the cpuset controller, where Docker may have made one
/// for their slice.
fn has_all(input: &Input, root: &Path, path: &str) -> bool {
    let mut inside = input.members.iter().filter(|it| cgroup::is_within(&it.path, path));
    inside.all(|it| root.join(&it.path).exists() || !it.cgroup.is_populated())
}

/// A leaf's microseconds of `quota`, which is never more than its owner gave it.
fn quota_of(original: Original, leaf: &Cgroup, quota: &str) -> Option<u64> {
    let millicores = quota.parse::<Quota>().ok()?.millicores()?;
    let period = leaf.read("cpu.cfs_period_us")?.parse().ok()?;
    // No limit reads as -1.
    let micros = original(leaf, Knob::CfsQuota)?.parse().ok();
    Quota { micros, period }.at_most(millicores).micros
}

/// `None` if the workload has no cgroup there, or has processes above its leaves.
fn busy_leaves(root: &Path, path: &str) -> Option<Vec<Cgroup>> {
    let (mut leaves, mut unread) = (Vec::new(), vec![Cgroup::at(root.join(path))?]);
    while let Some(cgroup) = unread.pop() {
        let children = cgroup.children();
        match (cgroup.has_processes(), children.is_empty()) {
            (true, true) => leaves.push(cgroup),
            (true, false) => return None,
            (false, _) => unread.extend(children),
        }
    }
    Some(leaves)
}
