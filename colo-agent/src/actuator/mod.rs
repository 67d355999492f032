//! Makes the machine match a plan. No other code changes the machine.
//!
//! Each pass compares the plan with the kernel, never with a memory of the last write, so it also
//! repairs what others have overwritten and adopts what an earlier agent left. Undoing everything
//! is a pass with an empty plan.

mod agent_affinity;
pub(crate) mod api;
mod blocking_task;
mod cgroup;
mod controllers;
mod cpu;
mod datapath;
mod evict;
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
mod qdisc;
mod reclaim;
mod resctrl;
mod resident;
mod rt_boost;
mod stop;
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
use colo_core::model::Event;

pub(crate) use self::{
    agent_affinity::AgentAffinity,
    api::{ApiServer, Refusal, in_time},
    blocking_task::BlockingTask,
    evict::probe_eviction,
    heap::Heap,
    idle_task::IdleTask,
    kick::KickThreads,
    limits::apply_limits,
    network::{needs_clsact, probe_network},
    reclaim::Reclaimed,
    resctrl::TaskAssignments,
    resident::stay_resident,
    rt_boost::{Grant, RtBoost},
    transient::{GUARD_FLAG, Transient, guard},
};
use self::{datapath::Datapath, journal::Journal};
use crate::{
    api::{events::Log, protocol::Restored, server::Caller},
    kernel::resctrl::Mount,
    lock::NodeLock,
    store::LoadError,
};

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
    io_max: io::Readiness,
    high_writes: reclaim::HighWrites,
    /// By workload path: the processes that were the OOM killer's first choice in the last pass.
    offered: BTreeMap<String, BTreeSet<i32>>,
    /// What could not be put back since [`Self::finish_pass`].
    problems: Vec<String>,
}

impl Enforcer {
    /// Changes nothing, and fails if the machine holds state that this version cannot undo.
    pub(crate) fn open(_: &NodeLock, state_dir: &Path, log: Log) -> Result<Self> {
        hook::check_pin_version()?;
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
    pub(crate) fn undo_transient(&mut self) -> Vec<String> {
        let returned = qdisc::return_default(&mut self.journal);
        self.note(returned);
        if let Ok(mount) = Mount::find() {
            self.relax_cache(&mount);
        }
        self.reap_jobs(true);
        self.finish_pass()
    }

    /// Puts the whole machine back, and returns what could not be.
    pub(crate) fn undo_all(&mut self) -> Vec<String> {
        let links = crate::kernel::links::read();
        if let Some(links) = self.note(links) {
            self.apply_network(&<_>::default(), &links, &[]);
        }
        self.release_cache(Mount::find().ok().as_ref().map(|mount| mount as _));
        self.reap_jobs(false);
        self.apply_cpu(&<_>::default());
        self.offer_to_oom_killer(&BTreeMap::new(), false);
        for controller in ["io", "memory"] {
            self.apply_controller(controller, &BTreeSet::new(), &<_>::default());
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
    let undone: Vec<_> = log.collected().iter().map(Event::summary).collect();
    if !undone.is_empty() {
        log.record(Event::command("colo restore").by(Some(Caller::this_process())));
    }
    Ok(Restored { undone, problems })
}
