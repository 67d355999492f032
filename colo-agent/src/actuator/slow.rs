//! Applies the slow controllers' plans, and undoes what none of them asks for.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result};
use colo_common::kernel::Congestion;
use colo_core::model::{Health, Knobs, Member, Members};

use super::{
    Enforcer, Originals,
    dry_run::{self, Intentions},
    jobs::{self, Launch},
    limits::apply_limits,
    network::PortOutcome,
    plan::{Files, Kind, Lasting, LastingPlan, Pacing},
};
use crate::{
    api::{events::Log, jobs::Service},
    kernel::{
        cgroup::{Hierarchies, ReadCgroup},
        delay::Escaped,
        process::Task,
        resctrl::Mount,
        sched_ext::Scheduler,
        systemd::Manager,
        traffic::Totals,
    },
    lock::NodeLock,
};

const DRY_RUN: &str = "the agent is in a dry run, and starts no job";

/// How one plan went.
#[derive(Default)]
pub(crate) struct SlowOutcome {
    /// By workload path. For the cache, it has those that are enforced too.
    pub failed: BTreeMap<String, Health>,
    /// By interface index, each with the qdisc that fq has replaced there.
    pub ports: BTreeMap<u32, (PortOutcome, Option<String>)>,
    /// Whether the plan should be made afresh at once, since a cgroup controller has just been enabled.
    pub is_stale: bool,
    pub scheduler: Option<Result<Scheduler, Health>>,
}

pub(crate) struct SlowActuator {
    lock: Arc<NodeLock>,
    state_dir: PathBuf,
    log: Log,
    /// `None` in a dry run.
    enforcer: Option<Enforcer>,
    /// The enforcer from before a dry run, until it has put everything back.
    retiring: Option<Enforcer>,
    /// By controller: what its last plan asked for.
    plans: BTreeMap<usize, (Vec<Kind>, Intentions)>,
    /// Whether the packet path would not take the last list of workloads.
    pub has_untold_tenants: bool,
    /// The kinds that are known to be undone.
    undone: BTreeSet<Kind>,
    /// What could not be put back, by the controller whose plan found it, or by `None`.
    problems: BTreeMap<Option<usize>, Vec<String>>,
}

impl Originals for SlowActuator {
    fn enforcer(&self) -> Option<&Enforcer> {
        self.enforcer.as_ref()
    }
}

impl SlowActuator {
    pub(crate) fn open(
        lock: Arc<NodeLock>,
        state_dir: &Path,
        is_dry_run: bool,
        log: &Log,
    ) -> Result<Self> {
        let enforcer = (!is_dry_run).then(|| Enforcer::open(&lock, state_dir, log.clone()));
        Ok(Self {
            enforcer: enforcer.transpose()?,
            lock,
            state_dir: state_dir.into(),
            log: log.clone(),
            retiring: None,
            plans: BTreeMap::new(),
            has_untold_tenants: false,
            undone: BTreeSet::new(),
            problems: BTreeMap::new(),
        })
    }

    /// Enters a dry run, or leaves one. `then` must succeed too, or nothing changes.
    pub(crate) fn switch_mode<T>(&mut self, then: impl FnOnce() -> Result<T>) -> Result<T> {
        if self.enforcer.is_none() && self.retiring.is_none() {
            self.retiring = Some(Enforcer::open(&self.lock, &self.state_dir, self.log.clone())?);
        }
        let outcome = then()?;
        std::mem::swap(&mut self.enforcer, &mut self.retiring);
        (self.plans, self.undone, self.problems) = <_>::default();
        Ok(outcome)
    }

    /// Whether this is a dry run, and all from before it has been put back.
    pub(crate) fn is_undone(&self) -> bool {
        self.enforcer.is_none() && self.retiring.is_none()
    }

    /// `controller` is the planner's place in the list.
    pub(crate) fn apply(&mut self, controller: usize, plan: LastingPlan) -> SlowOutcome {
        let (kinds, intentions) = self.plans.entry(controller).or_default();
        *kinds = plan.iter().filter_map(Kind::of).collect();
        self.undone.retain(|kind| !kinds.contains(kind));
        let is_rehearsed = |setting: &&Lasting| {
            self.enforcer.is_none() || matches!(setting, Lasting::PodLimits(_))
        };
        let events: Option<Vec<_>> =
            plan.iter().filter(is_rehearsed).map(dry_run::of_lasting).collect();
        events.into_iter().for_each(|events| intentions.replace(events.concat(), &self.log));

        let mut outcome = SlowOutcome::default();
        let is_change = !matches!(plan[..], [Lasting::Unchanged(_) | Lasting::Tenants(_)]);
        for setting in plan {
            self.has_untold_tenants &= !matches!(setting, Lasting::Pacing(_));
            match (setting, &mut self.enforcer) {
                (Lasting::PodLimits(limits), _) => {
                    outcome.failed.extend(apply_limits(&limits, &self.log))
                }
                (Lasting::Tenants(tenants), Some(enforcer)) => {
                    self.has_untold_tenants = enforcer.set_tenants(&tenants).is_err()
                }
                (setting, Some(enforcer)) => enforcer.apply(setting, &mut outcome),
                (_, None) => {}
            }
        }
        if let Some(enforcer) = self.enforcer.as_mut().filter(|_| is_change) {
            self.problems.insert(Some(controller), std::mem::take(&mut enforcer.problems));
        }
        outcome
    }

    /// Undoes what no controller's last plan asks for, and brings the journal up to date.
    pub(crate) fn finish_pass(&mut self) {
        let mut problems = self.retiring.as_mut().map(Enforcer::undo_all).unwrap_or_default();
        self.retiring.take_if(|_| problems.is_empty());
        if let Some(enforcer) = &mut self.enforcer {
            for kind in Kind::ALL {
                let is_wanted = self.plans.values().any(|(kinds, _)| kinds.contains(&kind));
                if !is_wanted && !self.undone.contains(&kind) {
                    let before = enforcer.problems.len();
                    enforcer.undo(kind);
                    self.undone.extend((enforcer.problems.len() == before).then_some(kind));
                }
            }
            problems.extend(enforcer.finish_pass());
        }
        self.problems.insert(None, problems);
    }

    /// What could not be put back.
    pub(crate) fn problems(&self) -> impl Iterator<Item = &String> {
        self.problems.values().flatten()
    }

    /// Returns what could not be put back. With `keep`, lasting settings stay for the next agent.
    pub(crate) fn stop(mut self, keep: bool) -> Vec<String> {
        // The next agent may be of a version that does not know the scheduler.
        self.enforcer.iter_mut().for_each(Enforcer::unload_scheduler);
        let undo = if keep { Enforcer::undo_transient } else { Enforcer::undo_all };
        let retiring = self.retiring.into_iter().flat_map(|mut enforcer| enforcer.undo_all());
        self.enforcer
            .into_iter()
            .flat_map(|mut enforcer| undo(&mut enforcer))
            .chain(retiring)
            .collect()
    }

    /// Moves a process into a new job, with those of its descendants that `may_move`.
    pub(crate) fn start_job(
        &mut self,
        launch: &Launch,
        may_move: &dyn Fn(&Task) -> bool,
    ) -> Result<()> {
        self.enforcer.as_mut().context(DRY_RUN)?.start_job(launch)?;
        launch.take_descendants(may_move);
        Ok(())
    }

    /// Under systemd a job has had its limits from its start.
    pub(crate) fn limit_job(&mut self, launch: &Launch) -> Result<()> {
        if Manager::connect().is_some() { Ok(()) } else { launch.write_limits() }
    }

    pub(crate) fn start_service(
        &mut self,
        launch: &Launch,
        service: &Service,
        ids: (u32, u32),
    ) -> Result<()> {
        self.enforcer.as_ref().context(DRY_RUN)?;
        jobs::start_service(launch, service, ids)
    }

    pub(crate) fn adopt_jobs<'a>(
        &mut self,
        hierarchies: &Hierarchies,
        jobs: impl Iterator<Item = &'a String>,
    ) {
        if let Some(enforcer) = &mut self.enforcer {
            enforcer.adopt_jobs(hierarchies, jobs);
        }
    }

    pub(crate) fn reap_jobs(&mut self, keep_slice: bool) {
        self.enforcer.iter_mut().for_each(|enforcer| enforcer.reap_jobs(keep_slice));
    }

    /// Takes `SCHED_IDLE` and batch's OOM score from the processes that were forked out of `batch`.
    pub(crate) fn release_escaped(&mut self, escaped: &Escaped, batch: [&Members; 2]) {
        let Some(enforcer) = &self.enforcer else { return };
        escaped.for_each(|pid, origin| {
            let origin = batch
                .iter()
                .flat_map(|members| members.batch())
                .find(|(job, _)| job.cgroup.id == origin);
            origin.is_none_or(|(job, _)| enforcer.release_escaped(pid, &job.path).is_ok())
        });
    }

    /// Lets the next pass try again what the kernel has refused.
    pub(crate) fn forget_refusals(&mut self) {
        let Some(enforcer) = &mut self.enforcer else { return };
        enforcer.fq_refused.clear();
        if let super::scheduler::Status::Failed(_) = enforcer.scheduler {
            enforcer.scheduler = <_>::default();
        }
    }

    pub(crate) fn traffic(&mut self) -> Totals {
        self.enforcer.as_mut().map(Enforcer::traffic).unwrap_or_default()
    }

    pub(crate) fn link_traffic(&self) -> Totals {
        self.enforcer.as_ref().map(Enforcer::link_traffic).unwrap_or_default()
    }

    pub(crate) fn congestion(&self) -> Congestion {
        self.enforcer.as_ref().map(Enforcer::congestion).unwrap_or_default()
    }

    pub(crate) fn has_real_time(&self, job: &Member) -> bool {
        self.enforcer
            .as_ref()
            .is_some_and(|enforcer| enforcer.has_real_time(&job.path, &job.cgroup))
    }

    pub(crate) fn wants_cache_audit(&self) -> bool {
        self.enforcer.as_ref().is_some_and(Enforcer::wants_cache_audit)
    }
}

impl Enforcer {
    fn apply(&mut self, setting: Lasting, outcome: &mut SlowOutcome) {
        match setting {
            Lasting::Ranks(plan) => outcome.failed.extend(self.apply_cpu(&plan)),
            Lasting::OomVictims { cgroups, recheck } => {
                outcome.failed.extend(self.offer_to_oom_killer(&cgroups, recheck))
            }
            Lasting::Scheduler(plan) => outcome.scheduler = Some(self.apply_scheduler(&plan)),
            Lasting::Files(files) => self.apply_files(files, outcome),
            Lasting::Cache { mount, groups, _lock } => {
                outcome.failed.extend(self.apply_cache(&mount, groups))
            }
            Lasting::Pacing(Pacing { plan, links, tenants, .. }) => {
                let ports = self.apply_network(&plan, &links, &tenants).into_iter();
                outcome.ports = ports
                    .map(|(index, port)| (index, (port, self.replaced_qdisc(index))))
                    .collect();
            }
            Lasting::Unchanged(_) | Lasting::PodLimits(_) | Lasting::Tenants(_) => {}
        }
    }

    fn apply_files(&mut self, files: Files, outcome: &mut SlowOutcome) {
        let Files {
            controller,
            delegate,
            knobs,
            required: (members, file, lack),
            throttled_devices,
        } = files;
        let enabled = self.controllers_enabled;
        outcome.failed.extend(self.apply_controller(controller, &delegate, &knobs));
        outcome.is_stale |= self.controllers_enabled > enabled;
        for Member { path, cgroup, .. } in &members {
            if !cgroup.dir.join(file).exists() && cgroup.exists() {
                outcome.failed.entry(path.clone()).or_insert_with(|| lack.clone());
            }
        }
        if let Some(member) = members.first().filter(|_| !throttled_devices.is_empty()) {
            self.prepare_io_max(&member.cgroup, throttled_devices.into_iter());
        }
    }

    /// Applies the empty plan of one kind.
    pub(super) fn undo(&mut self, kind: Kind) {
        match kind {
            Kind::Pacing => {
                if let Some(links) = self.note(crate::kernel::links::read()) {
                    self.apply_network(&<_>::default(), &links, &[]);
                }
            }
            Kind::Cache => self.release_cache(Mount::find().ok().as_ref().map(|mount| mount as _)),
            Kind::Scheduler => self.unload_scheduler(),
            Kind::Ranks => drop(self.apply_cpu(&<_>::default())),
            Kind::OomVictims => drop(self.offer_to_oom_killer(&BTreeMap::new(), false)),
            Kind::Files(controller) => {
                drop(self.apply_controller(controller, &BTreeSet::new(), &Knobs::new()))
            }
        }
    }
}
