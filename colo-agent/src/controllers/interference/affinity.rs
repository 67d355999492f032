//! Where each batch workload may run before any suppression: off whole cores, and off online's
//! headroom.

use std::{cell::RefCell, collections::BTreeMap, time::Duration};

use colo_core::{
    model::{Cgroup, CpuSet, FeatureName, Health, Knob, Member},
    policy::{headroom::Headroom, measures::ControlPlan, suppression},
};

use crate::{
    controllers::Tick,
    kernel::{
        cgroup::ReadCgroup,
        cores::{self, Core, cpu_list},
    },
};

/// How often the list of online CPUs, and the owners' lists, are read again.
const REFRESH: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Affinity {
    read_at: Option<Duration>,
    online: CpuSet,
    pub cores: Vec<Core>,
    /// Those of `isolcpus`. Any write to a cpuset replaces the mask that kept batch off them.
    isolated: CpuSet,
    /// The cores of the online workloads that want them whole.
    pub reserved: CpuSet,
    /// Why some such workload does not get them.
    trouble: Option<Health>,
    headroom: Headroom,
    /// By path: the CPUs that its owner gives it, read when first wanted.
    owned: RefCell<BTreeMap<String, CpuSet>>,
    /// By path: what is left of those.
    allowed: RefCell<BTreeMap<String, CpuSet>>,
}

impl Affinity {
    /// `online` has the share of each CPU that online used in the last tick, if that is known.
    pub(super) fn observe(&mut self, tick: &Tick, online: Option<&[f64]>) {
        let input = tick.input;
        self.refresh_if_due(tick);
        let before = self.headroom.cores();
        if input.is_off(FeatureName::Cpu) {
            self.headroom = Headroom::default();
        } else if let Some(online) = online {
            let scale = input.config.interference.headroom;
            self.headroom.observe(online, &self.cores, scale, tick.now);
        }
        if self.headroom.cores() != before {
            self.allowed.get_mut().clear();
        }
    }

    pub(super) fn refresh_if_due(&mut self, tick: &Tick) {
        let period = tick.input.members.stretch(REFRESH);
        if !tick.news.is_new_input && self.read_at.is_some_and(|at| tick.now <= at + period) {
            return;
        }
        let online = cpu_list("online");
        if online != self.online {
            self.isolated = cpu_list("isolated");
            self.cores = cores::read(&online.without(&self.isolated));
            self.online = online;
        }
        (self.read_at, self.reserved, self.trouble) = (Some(tick.now), CpuSet::default(), None);
        self.owned.get_mut().clear();
        self.allowed.get_mut().clear();
        for member in tick.input.members.online().filter(|it| it.options.wants_whole_cores()) {
            let own = suppression::whole_cores(&owners_cpus(tick, member), &self.cores);
            let both: CpuSet = [&self.reserved, &own].into_iter().collect();
            if self.cores.iter().all(|core| core.cpus.is_subset(&both)) {
                self.trouble = Some(Health::degraded(
                    format!("{} wants whole cores, but that would leave batch none", member.path),
                    "confine it to some of the cores, with AllowedCPUs= or --cpuset-cpus",
                ));
            } else {
                self.reserved = both;
            }
        }
    }

    /// The CPUs that batch is kept off.
    pub(super) fn kept_free(&self) -> CpuSet {
        self.headroom.cores().iter().chain([&self.reserved]).collect()
    }

    pub(super) fn left_to_batch(&self) -> CpuSet {
        self.online.without(&self.isolated).without(&self.kept_free())
    }

    fn owned(&self, tick: &Tick, path: &str) -> CpuSet {
        let read = || tick.input.members.get(path).map(|it| owners_cpus(tick, it));
        let mut owned = self.owned.borrow_mut();
        owned.entry(path.into()).or_insert_with(|| read().unwrap_or_default()).clone()
    }

    /// A workload is never left with none.
    pub(super) fn allowed(&self, tick: &Tick, path: &str) -> CpuSet {
        let compute = || {
            let owned = self.owned(tick, path);
            let left = owned.without(&self.isolated).without(&self.kept_free());
            if !left.is_empty() {
                return left;
            }
            let mut avoided = vec![self.isolated.clone(), self.reserved.clone()];
            avoided.extend(self.headroom.cores());
            suppression::remaining(owned, &avoided)
        };
        self.allowed.borrow_mut().entry(path.into()).or_insert_with(compute).clone()
    }

    /// Confines each outermost batch workload, and returns what falls short.
    pub(super) fn confine(&self, tick: &Tick, plan: &mut ControlPlan) -> Option<Health> {
        let (free, mut trouble) = (self.kept_free(), self.trouble.clone());
        if free.is_empty() {
            return trouble;
        }
        let evidence = if free == self.reserved {
            format!("online work wants the cores of CPUs {free} whole")
        } else {
            self.headroom.evidence()
        };
        for Member { path, .. } in tick.input.members.outermost_batch() {
            let cpus = self.allowed(tick, path);
            if !can_confine(tick, path) {
                trouble = Some(Health::degraded(
                    format!("{path} cannot be kept off CPUs {free}: it has no cpuset on cgroup v1"),
                    "boot with systemd.unified_cgroup_hierarchy=1",
                ));
            } else if !cpus.is_disjoint(&self.reserved) {
                trouble = Some(Health::degraded(
                    format!("{path} may run only on cores that online work wants whole"),
                    "give it other CPUs",
                ));
            } else if !self.reserved.is_empty() || !self.owned(tick, path).is_disjoint(&free) {
                plan.cpus.insert(path.clone(), (cpus, evidence.clone()));
            }
        }
        trouble
    }
}

/// On a hybrid host, only some owners give their workloads a cpuset.
pub(super) fn can_confine(tick: &Tick, path: &str) -> bool {
    tick.input.hierarchies.cpuset_v1.as_ref().is_none_or(|root| root.join(path).exists())
}

fn owners_cpus(tick: &Tick, member: &Member) -> CpuSet {
    let on_v1 = tick
        .input
        .hierarchies
        .cpuset_v1
        .as_ref()
        .and_then(|root| Cgroup::at(root.join(&member.path)));
    let cgroup = on_v1.as_ref().unwrap_or(&member.cgroup);
    cores::usable(cgroup, &|cgroup| tick.original_value(cgroup, Knob::Cpus))
}
