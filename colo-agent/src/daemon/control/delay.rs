//! One tick of the answer to run-queue delay: who waited behind whom, and what that costs them.

use std::{cell::RefCell, collections::BTreeMap, time::Duration};

use super::{Tick, probe::Watch};
use crate::{
    cpuset::CpuSet,
    enforce::Aside,
    knob::Knob,
    paths::BATCH_SLICE,
    policy::{
        harm::{Lately, Waits, Window},
        measures::Measures,
        rein::{self, Node, Reins},
    },
    report::api::{FeatureName, Health},
    sense::cores::{self, Core},
    workload::Member,
};

/// How often the machine's cores, and the owners' lists of CPUs, are read again while they matter.
const REFRESH: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Delays {
    pub watch: Watch,
    pub lately: Lately,
    /// By path, for those that have lately waited behind batch.
    victims: BTreeMap<String, Window>,
    reins: Reins,
    layout: Option<Layout>,
    aside: Aside,
    health: Option<Health>,
}

/// Who may run where, but for the reins.
struct Layout {
    read_at: Duration,
    cores: Vec<Core>,
    /// The cores of the online workloads that want them whole.
    reserved: CpuSet,
    /// Why some such workload does not get them.
    trouble: Option<Health>,
    /// By path, read when first wanted.
    allowed: RefCell<BTreeMap<String, CpuSet>>,
}

impl Layout {
    fn read(tick: &Tick) -> Self {
        let cores = cores::read();
        let (mut reserved, mut trouble) = (CpuSet::default(), None);
        for member in tick.scene.members.online().filter(|it| it.traits.wants_whole_cores()) {
            let own = rein::whole_cores(&owners_cpus(tick, member), &cores);
            let both: CpuSet = [&reserved, &own].into_iter().collect();
            if cores.iter().all(|core| core.cpus.is_subset(&both)) {
                trouble = Some(Health::degraded(
                    format!("{} wants whole cores, but that would leave batch none", member.path),
                    "confine it to some of the cores, with AllowedCPUs= or --cpuset-cpus",
                ));
            } else {
                reserved = both;
            }
        }
        Self { read_at: tick.now, cores, reserved, trouble, allowed: <_>::default() }
    }

    fn allowed(&self, tick: &Tick, path: &str) -> CpuSet {
        let read = || {
            let all =
                tick.scene.members.get(path).map(|it| owners_cpus(tick, it)).unwrap_or_default();
            Some(all.without(&self.reserved)).filter(|rest| !rest.is_empty()).unwrap_or(all)
        };
        self.allowed.borrow_mut().entry(path.into()).or_insert_with(read).clone()
    }
}

fn owners_cpus(tick: &Tick, member: &Member) -> CpuSet {
    cores::usable(&member.cgroup, &|cgroup| tick.owners(cgroup, Knob::Cpus))
}

impl Delays {
    pub(super) fn tick(&mut self, tick: &Tick, measures: &mut Measures) {
        self.decide(tick, measures);
        if tick.enforcer.is_some() {
            let reserved = self.layout.iter().map(|layout| &layout.reserved);
            self.aside.avoid(reserved.chain([&self.reins.cleared()]).collect());
        }
    }

    fn decide(&mut self, tick: &Tick, measures: &mut Measures) {
        let scene = tick.scene;
        let off = scene.off.get(&FeatureName::Interference);
        let waits = self.watch.tick(tick, off.is_none());
        self.lately.add(waits.clone());
        self.health = off.cloned().or(scene.hybrid.then(rein::on_cgroup_v1));
        if self.health.is_some() {
            (self.victims, self.reins, self.layout) = <_>::default();
            return;
        }
        self.observe(tick, waits);

        let tolerance = scene.config.interference.tolerance;
        let harms = self.victims.iter().filter_map(|(path, window)| window.harm(path, tolerance));
        let harms: Vec<_> = harms.collect();
        self.layout.take_if(|layout| tick.is_new_scene || tick.now > layout.read_at + REFRESH);
        if harms.is_empty() && self.reins.is_idle() && !scene.members.want_whole_cores() {
            return;
        }
        let layout = self.layout.get_or_insert_with(|| Layout::read(tick));
        let node = Node {
            members: &scene.members,
            cores: &layout.cores,
            allowed: &|path| layout.allowed(tick, path),
            floor: scene.config.interference.floor.of(1000),
        };
        // One step a tick, however many victims call for it.
        for harm in &harms {
            let Some(need) = self.reins.answer(harm, &node, tick.now) else {
                self.victims.values_mut().for_each(Window::restart);
                break;
            };
            measures.needs.push(need);
        }
        if !layout.reserved.is_empty() {
            let evidence = format!("online work wants the cores of CPUs {} whole", layout.reserved);
            for member in scene.members.outermost_batch() {
                let cpus = layout.allowed(tick, &member.path);
                if cpus.is_disjoint(&layout.reserved) {
                    measures.cpus.insert(member.path.clone(), (cpus, evidence.clone()));
                } else {
                    self.health = Some(Health::degraded(
                        format!(
                            "{} may run only on cores that online work wants whole",
                            member.path
                        ),
                        "give it other CPUs",
                    ));
                }
            }
        }
        self.reins.hold(&node, tick.now, measures);
        self.health = self.health.take().or(layout.trouble.clone());
    }

    fn observe(&mut self, tick: &Tick, mut waits: BTreeMap<String, Waits>) {
        let used = |path: &str| {
            let member = tick.scene.members.get(path).filter(|member| member.level.is_none())?;
            Some(member.cgroup.stat("cpu.stat", "usage_usec")? * 1000)
        };
        // The probe takes a job for the batch slice itself until it has been told of that job.
        let slice = tick.scene.members.get(BATCH_SLICE);
        if !waits.is_empty() && slice.is_some_and(|slice| !slice.cgroup.has_processes()) {
            waits.values_mut().for_each(|waits| _ = waits.remove(BATCH_SLICE));
        }
        self.victims.retain(|path, window| {
            let Some(used) = used(path) else { return false };
            window.add(used, waits.remove(path).unwrap_or_default());
            !window.is_calm()
        });
        for (path, waits) in waits {
            self.victims.extend(used(&path).map(|used| (path, Window::new(used, waits))));
        }
    }

    pub(super) fn health(&self) -> Health {
        let of_probe = self.watch.health();
        self.health.clone().map_or(of_probe.clone(), |own| own.or_worse(of_probe))
    }
}
