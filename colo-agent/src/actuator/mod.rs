//! Makes the machine match a plan. No other code can change the machine: every write takes an
//! [`Enforcer`], which only this module can make.
//!
//! Each pass compares the plan with the kernel, never with a memory of the last write, so it also
//! repairs what others have overwritten and adopts what an earlier agent left. Undoing everything
//! is a pass with an empty plan.

mod agent_affinity;
pub(crate) mod api;
mod blocking_task;
mod cgroup;
mod cgroup_v1;
mod controllers;
mod cpu;
mod datapath;
mod dry_run;
mod evict;
mod evictor;
mod fast;
#[cfg(test)]
mod fuzz;
mod heap;
mod hook;
mod host;
mod idle_task;
mod io;
mod jobs;
mod journal;
mod kick;
mod knobs;
mod limits;
mod network;
mod oom;
mod pins;
mod plan;
mod qdisc;
mod reclaim;
mod reclaims;
mod resctrl;
mod resident;
mod rt_boost;
mod scheduler;
mod slow;
mod stop;
mod struct_ops;
#[cfg(test)]
mod tests;
mod threads;
mod transient;
mod units;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use anyhow::Result;
use colo_core::model::{Cgroup, Event, Knob};

pub(crate) use self::{
    agent_affinity::AgentAffinity,
    api::{ApiServer, Refusal, in_time},
    evict::probe_eviction,
    fast::{Context, FastActuator, FastOutcome},
    heap::Heap,
    idle_task::IdleTask,
    jobs::{Launch, start_service, stop_job},
    kick::without_kicks,
    network::{needs_clsact, probe_network},
    plan::{
        CacheGroups, Files, Kind, Lasting, LastingPlan, Pacing, PodLimits, SchedulerPlan,
        TransientPlan,
    },
    resident::stay_resident,
    rt_boost::Grant,
    scheduler::probe_scheduler,
    slow::{SlowActuator, SlowOutcome},
    transient::{GUARD_FLAG, guard},
};
use self::{
    blocking_task::BlockingTask, datapath::Datapath, journal::Journal, transient::Transient,
};
use crate::{
    api::{events::Log, protocol::Restored, server::Caller},
    kernel::{NodeView, cgroup::ReadCgroup, resctrl::Mount, systemd::Manager},
    lock::NodeLock,
    store::LoadError,
};

#[cfg(test)]
pub(crate) use self::dry_run::of_cache;
/// What controllers may know of an actuator.
pub(crate) trait Originals {
    /// `None` in a dry run.
    fn enforcer(&self) -> Option<&Enforcer>;

    fn is_dry_run(&self) -> bool {
        self.enforcer().is_none()
    }

    /// The value that a knob would have without Colo.
    fn original_value(&self, node: &NodeView, cgroup: &Cgroup, knob: Knob) -> Option<String> {
        original_value(self.enforcer(), node, cgroup, knob)
    }
}

fn original_value(
    enforcer: Option<&Enforcer>,
    node: &NodeView,
    cgroup: &Cgroup,
    knob: Knob,
) -> Option<String> {
    let current = node.cgroup(cgroup).knob(knob)?;
    Some(match enforcer {
        Some(enforcer) => enforcer.original_given(cgroup, knob, current),
        None => current,
    })
}

/// Holds a journal, and so the right to write. Its methods are private to the actuator.
pub(crate) struct Enforcer {
    journal: Journal,
    log: Log,
    /// Loaded when there is first something to pace.
    datapath: Option<Datapath>,
    fq_refused: qdisc::Refusals,
    /// By cgroup: the threads below it that switching cpuset unpins on this kernel.
    pins: BTreeMap<colo_core::model::Cgroup, controllers::Pins>,
    /// By workload path: the threads that had `SCHED_IDLE` in the last pass.
    idled: BTreeMap<String, BTreeSet<i32>>,
    /// How often a cgroup controller has been enabled somewhere.
    controllers_enabled: u64,
    assignments: resctrl::TaskAssignments,
    scheduler: scheduler::Status,
    io_max: io::Readiness,
    high_writes: reclaim::HighWrites,
    /// By workload path: the processes that were the OOM killer's first choice in the last pass.
    offered: BTreeMap<String, BTreeSet<i32>>,
    /// What could not be put back since [`Self::finish_pass`].
    problems: Vec<String>,
}

impl Enforcer {
    /// Changes nothing, and fails if the machine holds state that this version cannot undo.
    fn open(_: &NodeLock, state_dir: &Path, log: Log) -> Result<Self> {
        pins::check_pin_version()?;
        let journal = Journal::open(state_dir).map_err(|error| match error.downcast_ref() {
            Some(LoadError::Damaged { .. }) => {
                let advice = format!(
                    "the journal is torn: {error}, and no whole copy is left. Run `colo restore` \
                     to undo what can be found without it, then start the agent again"
                );
                error.context(TornJournal(advice))
            }
            _ => error,
        })?;
        Ok(Self::with(journal, log))
    }

    fn with(journal: Journal, log: Log) -> Self {
        Self {
            journal,
            log,
            datapath: None,
            fq_refused: <_>::default(),
            idled: BTreeMap::new(),
            offered: BTreeMap::new(),
            pins: BTreeMap::new(),
            controllers_enabled: 0,
            assignments: <_>::default(),
            scheduler: <_>::default(),
            io_max: <_>::default(),
            high_writes: <_>::default(),
            problems: Vec::new(),
        }
    }

    /// Brings the journal up to date, and returns what could not be put back.
    pub(crate) fn finish_pass(&mut self) -> Vec<String> {
        let flushed = self.journal.flush();
        self.note(flushed);
        std::mem::take(&mut self.problems)
    }

    /// Lifts only what must not outlast an agent, and returns what could not be lifted.
    fn undo_transient(&mut self) -> Vec<String> {
        let returned = qdisc::return_default(&mut self.journal);
        self.note(returned);
        if let Ok(mount) = Mount::find() {
            self.relax_cache(&mount);
        }
        self.reap_jobs(true);
        self.finish_pass()
    }

    /// Puts the whole machine back, and returns what could not be.
    fn undo_all(&mut self) -> Vec<String> {
        for kind in Kind::ALL {
            // A job's cgroup that is gone has nothing to put back.
            if kind == Kind::Ranks {
                self.reap_jobs(false);
            }
            self.undo(kind);
        }
        self.finish_pass()
    }

    fn note<T>(&mut self, outcome: Result<T>) -> Option<T> {
        outcome.map_err(|error| self.problems.push(format!("{error:#}"))).ok()
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct TornJournal(String);

/// `colo restore`: undoes what an agent that is no longer running left behind.
pub(crate) fn restore(state_dir: &Path, transient: bool) -> Result<Restored> {
    let lock = NodeLock::take("colo restore")?;
    let log = Log::collecting(state_dir);
    let mut problems = Transient::open(log.clone())?.lift();
    let mut enforcer = match Enforcer::open(&lock, state_dir, log.clone()) {
        Err(error) if error.is::<TornJournal>() && !transient => {
            let kept = Journal::set_aside(state_dir)?;
            problems.push(format!(
                "the journal was torn, and is now {}. Colo's programs and qdiscs are removed \
                 without it, but the original CPU ranks are lost: batch cgroups stay idle until \
                 you write 0 to their cpu.idle, or reboot",
                kept.display()
            ));
            Enforcer::open(&lock, state_dir, log.clone())?
        }
        other => other?,
    };
    problems.extend(if transient { enforcer.undo_transient() } else { enforcer.undo_all() });
    if let Some(manager) = Manager::connect().filter(|_| !transient) {
        jobs::forget_ended_services(&manager, 0);
    }
    let undone: Vec<_> = log.collected().iter().map(Event::summary).collect();
    if !undone.is_empty() {
        log.record(Event::command("colo restore").by(Some(Caller::this_process())));
    }
    Ok(Restored { undone, problems })
}
