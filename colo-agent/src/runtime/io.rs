//! One pass over disk priority, and what it leaves for the control loop to watch.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use colo_core::{
    config::{self, CostModel},
    model::{
        Cgroup, Event, FeatureName, Health, Knob, Members, State, cgroup, overrides::model_command,
    },
    policy::io::{self, Plan},
};

use super::{commands::Outcome, control::Watched, engine::Engine};
use crate::{
    api::server::Caller,
    kernel::{
        cgroup::{Hierarchies, ReadCgroup},
        disks::{self, Disk},
        io::Controller,
    },
};

const RESCAN: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Io {
    health: Option<Health>,
    pub plan: Plan,
    pub watched: Watched,
    scanned: Option<(Instant, Controller, Vec<Disk>)>,
}

impl Io {
    pub(super) fn health(&self) -> Health {
        self.health.clone().unwrap_or(Health::ENFORCED)
    }

    pub(super) fn intentions(&self) -> impl Iterator<Item = Event> {
        self.plan.knobs.values().map(|it| {
            Event::action(format!("would have {}", it.action))
                .about(&it.workload)
                .because(&it.evidence)
        })
    }

    fn scan(&mut self, hierarchies: &Hierarchies) -> (Controller, Vec<Disk>) {
        let fresh = self.scanned.take().filter(|(at, ..)| at.elapsed() < RESCAN);
        let (_, controller, disks) = self.scanned.insert(fresh.unwrap_or_else(|| {
            (
                Instant::now(),
                crate::kernel::io::find_controller(hierarchies),
                disks::find(disks::SYS_BLOCK.as_ref()),
            )
        }));
        (*controller, disks.clone())
    }
}

impl Engine {
    pub(super) fn set_model(&mut self, disk: String, model: CostModel, caller: Caller) -> Outcome {
        if !disks::find(disks::SYS_BLOCK.as_ref()).iter().any(|it| it.name == disk) {
            return Err(format!("the agent sees no disk {disk}: `colo doctor` lists them").into());
        }
        let (mut overrides, command) = (self.overrides.clone(), model_command(&disk, model));
        overrides.models.insert(disk.clone(), (model, disks::identity(&disk)));
        self.io.scanned = None;
        self.commit(overrides, Event::command(command), caller)?;
        let health = self.io.health();
        Ok(Vec::from_iter((health.state != State::Enforced).then(|| format!("io is {health}"))))
    }

    pub(super) fn reset_models(&mut self, caller: Caller) -> Outcome {
        let mut overrides = self.overrides.clone();
        overrides.models.clear();
        self.commit(overrides, Event::command("colo io reset"), caller)?;
        Ok(Vec::new())
    }

    pub(super) fn reconcile_io(&mut self, members: &Members) {
        let (mut plan, mut watched, mut delegate) = <(Plan, Watched, BTreeSet<_>)>::default();
        let mut failed = BTreeMap::new();
        let mut health =
            self.why_off(FeatureName::Io, self.config.io.enabled).unwrap_or_else(|| {
                let (controller, disks) = self.io.scan(&self.hierarchies);
                watched.disks = disks;
                io::support(controller)
            });
        let root = self.hierarchies.root();
        if let Some(root) = root.filter(|_| health.state <= State::Degraded) {
            let owners = |cgroup: &Cgroup, knob: Knob| match &self.enforcer {
                Some(enforcer) => enforcer.original_value(cgroup, knob),
                None => cgroup.knob(knob),
            };
            let mut config = self.config.io.clone();
            let measured =
                self.overrides.models.iter().filter(|(name, (_, id))| disks::identity(name) == *id);
            config.models.extend(measured.map(|(name, (model, _))| (name.clone(), *model)));
            plan = io::plan(&config, &watched.disks, (&root, members), owners);
            if !watched.disks.is_empty() {
                (delegate, failed) = place(&root, members, &mut plan, &mut watched);
            }
            health = io::summary(&plan.disks).or_worse(health);
        }
        if let Some(enforcer) = &mut self.enforcer {
            failed.extend(enforcer.apply_controller("io", &delegate, &plan.knobs));
            for member in watched.batch.iter().filter(|it| !it.cgroup.dir.join("io.max").exists()) {
                if member.cgroup.exists() {
                    failed.entry(member.path.clone()).or_insert_with(no_io_max);
                }
            }
            if let Some(member) = watched.batch.first() {
                let timed = watched.disks.iter().filter(|disk| disk.is_timed);
                enforcer.prepare_io_max(&member.cgroup, timed.flat_map(Disk::stack));
            }
        }
        if let Some(worst) = Health::of_parts(failed.iter().map(|(path, why)| (&**path, why))) {
            let works = watched.batch.iter().any(|it| !failed.contains_key(&it.path));
            let state = if works { State::Degraded } else { worst.state };
            health = health.or_worse(Health { state, ..worst });
        }
        (self.io.health, self.io.plan, self.io.watched) = (Some(health), plan, watched);
    }
}

/// Fills in the cgroups to watch. Returns those whose children need the controller and, by
/// workload, why it cannot have it.
fn place(
    root: &Cgroup,
    members: &Members,
    plan: &mut Plan,
    watched: &mut Watched,
) -> (BTreeSet<Cgroup>, BTreeMap<String, Health>) {
    let is_weighed = |cgroup: &Cgroup| plan.knobs.contains_key(&(cgroup.clone(), Knob::IoWeight));
    let outermost: BTreeMap<_, _> = members.outermost_batch().map(|it| (&*it.path, it)).collect();
    let needy =
        members.iter().filter(|it| outermost.contains_key(&*it.path) || is_weighed(&it.cgroup));
    let (mut above, mut crowded) = (BTreeMap::from([("", root.clone())]), BTreeMap::new());
    let mut refused = BTreeMap::new();
    for member in needy {
        let at = |path| Cgroup::at(root.dir.join(path));
        // The kernel would refuse to give such a cgroup's children the controller.
        let blocker = cgroup::ancestors(&member.path).find(|path| {
            *crowded.entry(*path).or_insert_with(|| at(*path).is_some_and(|it| it.has_processes()))
        });
        if let Some(blocker) = blocker {
            let reason = format!(
                "{blocker} holds processes of its own, so its children have no io controller"
            );
            let health = Health::unsupported(reason, "move those processes into a child cgroup");
            refused.insert(member.path.clone(), health);
            continue;
        }
        for path in cgroup::ancestors(&member.path) {
            if !above.contains_key(path) {
                above.extend(at(path).map(|cgroup| (path, cgroup)));
            }
        }
        watched.batch.extend(outermost.get(&*member.path).map(|it| (*it).clone()));
    }
    plan.knobs
        .retain(|(_, knob), it| *knob != Knob::IoWeight || !refused.contains_key(&it.workload));
    if watched.batch.is_empty() {
        plan.knobs.clear();
        return (BTreeSet::new(), refused);
    }

    let is_batch = |path: &str| members.get(path).is_some_and(|it| it.level.is_some());
    let holders =
        above.iter().filter(|(path, _)| !is_batch(path) && !cgroup::ancestors(path).any(is_batch));
    let others = above.values().chain(outermost.values().map(|it| &it.cgroup));
    let others: BTreeSet<_> = others.map(|it| it.id).collect();
    let children = holders.flat_map(|(_, cgroup)| cgroup.children());
    watched.online = children.filter(|child| !others.contains(&child.id)).collect();
    watched.online.sort();
    (above.into_values().collect(), refused)
}

fn no_io_max() -> Health {
    Health::unsupported(
        "its cgroup has no io.max",
        "use a kernel with CONFIG_BLK_DEV_THROTTLING, and let the agent write to cgroup.subtree_control",
    )
}

/// For `colo doctor`: how the feature, and each disk by name, would work.
pub(crate) fn survey_disks(
    config: &config::Io,
    hierarchies: &Hierarchies,
) -> (Health, Vec<(String, Health)>) {
    let support = io::support(crate::kernel::io::find_controller(hierarchies));
    let root = hierarchies.root();
    let Some(root) = root.filter(|_| support.state <= State::Degraded) else {
        return (support, Vec::new());
    };
    let disks = disks::find(disks::SYS_BLOCK.as_ref());
    let plan = io::plan(config, &disks, (&root, &Members::default()), |it, knob| it.knob(knob));
    let each = disks.iter().filter_map(|disk| {
        let mut health = plan.disks.get(&disk.name)?.clone();
        if let Some(reason) = health.reason.as_mut().filter(|_| !disk.above.is_empty()) {
            let above: Vec<_> = disk.above.values().map(String::as_str).collect();
            *reason += &format!("; it is behind {}", above.join(", "));
        }
        Some((disk.name.clone(), health))
    });
    let whole = if disks.is_empty() { support } else { io::summary(&plan.disks).or_worse(support) };
    (whole, each.collect())
}
