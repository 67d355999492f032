//! Sets each disk's cost model and each workload's weight, and finds what the fast loop is to watch.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use colo_core::{
    model::{Cgroup, Feature, FeatureName, Health, Knob, Members, State, cgroup},
    policy::io::{self, Plan},
};

use crate::{
    actuator::{Files, Lasting, LastingPlan, SlowOutcome},
    controllers::{Controller, Slow, SlowReport, Status, Survey, Tick},
    input::{Input, Watched},
    kernel::{
        cgroup::ReadCgroup,
        disks::{self, Disk},
        io::find_controller,
    },
};

const RESCAN: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(in crate::controllers) struct Weights {
    /// When the disks were last listed, the feature's support then, and those disks.
    scanned: Option<(Duration, Health, Vec<Disk>)>,
    status: Status,
    /// By workload: why it cannot have the io controller.
    refused: BTreeMap<String, Health>,
    watched: Watched,
}

impl Controller<Slow> for Weights {
    const FEATURES: &[&str] = &["io"];
    const SWITCH: Option<FeatureName> = Some(FeatureName::Io);

    fn probe(survey: &Survey) -> Vec<Feature> {
        let support = io::support(find_controller(&survey.hierarchies));
        let Some(root) = survey.hierarchies.root().filter(|_| support.state <= State::Degraded)
        else {
            return vec![Feature::new("io", support)];
        };
        let disks = disks::find(disks::SYS_BLOCK.as_ref());
        let plan = io::plan(&survey.config.io, &disks, (&root, &Members::default()), Cgroup::knob);
        let each = disks.iter().filter_map(|disk| {
            let mut health = plan.disks.get(&disk.name)?.clone();
            if let Some(reason) = health.reason.as_mut().filter(|_| !disk.above.is_empty()) {
                let above: Vec<_> = disk.above.values().map(String::as_str).collect();
                *reason += &format!("; it is behind {}", above.join(", "));
            }
            Some(Feature::new(format!("io: {}", disk.name), health))
        });
        let whole =
            if disks.is_empty() { support } else { io::summary(&plan.disks).or_worse(support) };
        [Feature::new("io", whole)].into_iter().chain(each).collect()
    }

    fn plan(&mut self, tick: &mut Tick<Slow>, plan: &mut LastingPlan) {
        let Input { hierarchies, members, root, .. } = tick.input;
        self.scanned.take_if(|(at, ..)| tick.news.is_afresh || tick.now >= *at + RESCAN);
        let scan = || {
            (
                tick.now,
                io::support(find_controller(hierarchies)),
                disks::find(disks::SYS_BLOCK.as_ref()),
            )
        };
        let (_, support, disks) = self.scanned.get_or_insert_with(scan).clone();
        (self.watched, self.refused) = (Watched { disks, ..Watched::default() }, BTreeMap::new());
        let Some(root) = root.as_ref().filter(|_| support.state <= State::Degraded) else {
            return self.status = support.into();
        };
        let mut config = tick.input.config.io.clone();
        let measured = tick
            .news
            .overrides
            .models
            .iter()
            .filter(|(name, (_, id))| disks::identity(name) == *id);
        config.models.extend(measured.map(|(name, (model, _))| (name.clone(), *model)));
        let original = |cgroup: &Cgroup, knob| tick.original_value(cgroup, knob);
        let (mut weights, mut delegate) =
            (io::plan(&config, &self.watched.disks, (root, members), original), BTreeSet::new());
        if !self.watched.disks.is_empty() {
            (delegate, self.refused) = place(root, members, &mut weights, &mut self.watched);
        }
        let health = io::summary(&weights.disks).or_worse(support);
        self.status = Status { warnings: weights.warnings, ..health.into() };
        let timed = self.watched.disks.iter().filter(|disk| disk.is_timed);
        plan.push(Lasting::Files(Files {
            controller: "io",
            delegate,
            knobs: weights.knobs,
            required: (self.watched.batch.clone(), "io.max", no_io_max()),
            throttled_devices: timed.flat_map(Disk::stack).collect(),
        }));
    }

    fn report(&mut self, outcome: &SlowOutcome, report: &mut SlowReport) -> Status {
        let (mut status, mut failed) =
            (std::mem::take(&mut self.status), std::mem::take(&mut self.refused));
        report.io = std::mem::take(&mut self.watched);
        failed.extend(outcome.failed.clone());
        if let Some((health, worst)) = status.health.first_mut().zip(Health::of_paths(&failed)) {
            let works = report.io.batch.iter().any(|job| !failed.contains_key(&job.path));
            *health = health.clone().or_worse(if works { worst.into_degraded() } else { worst });
        }
        status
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
