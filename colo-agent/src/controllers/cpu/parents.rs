//! Gives the least weight to a parent whose only processes are batch.
//!
//! Batch competes outside its parent at the parent's weight. Lowering that weight changes nothing
//! among online workloads while none runs in the parent, so that is checked in every tick. A parent
//! whose weight systemd, the kubelet or a container runtime writes is left alone.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use colo_core::{
    model::{Cgroup, Feature, FeatureName, Knob, Members, Rank, Setting, cgroup, pod::is_kubepods},
    policy::cpu::is_container,
};

use crate::{
    actuator::{FastOutcome, TransientPlan},
    controllers::{Controller, Fast, FastReport, Status, Survey, Tick},
    input::Input,
    kernel::{cgroup::ReadCgroup, systemd},
};

/// How long a parent that held online work is left before the next look.
const RECHECK: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(in crate::controllers) struct Parents {
    /// By path, the outermost first: the cgroup under the cpu controller, and when it is next read.
    candidates: BTreeMap<String, (Cgroup, Duration)>,
}

impl Controller<Fast> for Parents {
    const FEATURES: &[&str] = &[];
    const SWITCH: Option<FeatureName> = Some(FeatureName::Interference);

    fn probe(_: &Survey) -> Vec<Feature> {
        Vec::new()
    }

    fn plan(&mut self, tick: &mut Tick, plan: &mut TransientPlan) {
        let input = tick.input;
        if tick.news.is_new_input {
            self.candidates = candidates(input).unwrap_or_default();
        }
        let (knob, least) =
            if input.hierarchies.cpu_v1.is_some() { (Knob::Shares, 2) } else { (Knob::Weight, 1) };
        let mut lowered = Vec::<&str>::new();
        for (path, (cgroup, due)) in &mut self.candidates {
            if tick.now < *due || lowered.iter().any(|outer| cgroup::is_within(path, outer)) {
                continue;
            }
            let has_weight = matches!(tick.node.cgroup(cgroup).rank(), Some(Rank::Weight(_)));
            if !has_weight || holds_online(cgroup, path, &input.members) {
                // The engine may be about to enable the controller.
                *due = if has_weight { tick.now + RECHECK } else { tick.now };
                continue;
            }
            lowered.push(path);
            if tick.original_value(cgroup, knob) == Some(least.to_string()) {
                continue;
            }
            let setting = Setting {
                workload: path.clone(),
                value: least.to_string(),
                action: "lowered its CPU weight to the least".into(),
                evidence: "all of its processes are batch".into(),
            };
            plan.settings.insert((cgroup.clone(), knob), setting);
        }
    }

    /// A weight that cannot be written shows under `interference`.
    fn report(&mut self, _: &FastOutcome, _: &mut FastReport) -> Status {
        Status::default()
    }
}

fn candidates(input: &Input) -> Option<BTreeMap<String, (Cgroup, Duration)>> {
    let unified = &input.root.as_ref().filter(|_| !input.is_off(FeatureName::Cpu))?.dir;
    let has_owner = |path: &str| {
        let mut around = [path].into_iter().chain(cgroup::ancestors(path));
        around.any(|path| {
            is_kubepods(cgroup::name(path))
                || is_container(path)
                || systemd::unit_of(unified, path).is_some()
        })
    };
    let above = input.members.outermost_batch().flat_map(|it| cgroup::ancestors(&it.path));
    let unowned = above.collect::<BTreeSet<_>>().into_iter().filter(|path| !has_owner(path));
    let root = input.hierarchies.cpu_v1.as_ref().unwrap_or(unified);
    let found = |path: &str| Some((path.into(), (Cgroup::at(root.join(path))?, Duration::ZERO)));
    Some(unowned.filter_map(found).collect())
}

/// Reads the cgroups themselves, since the engine may not have seen a new one yet.
fn holds_online(cgroup: &Cgroup, path: &str, members: &Members) -> bool {
    let inside = |wants_batch: bool| {
        let mut inside = members.iter().filter(|it| cgroup::is_within(&it.path, path));
        inside.any(|it| it.level.is_some() == wants_batch)
    };
    if members.get(path).is_some_and(|it| it.level.is_some()) {
        return members.get(path).is_some_and(|it| it.holds_others) && inside(false);
    }
    if !inside(true) {
        return cgroup.is_populated();
    }
    cgroup.has_processes()
        || cgroup.children().iter().any(|child| {
            let name = child.dir.file_name().unwrap_or_default().to_string_lossy();
            holds_online(child, &format!("{path}/{name}"), members)
        })
}
