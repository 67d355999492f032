//! The interface of the control loop's controllers, and the one list of them.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
    time::Duration,
};

use colo_core::{
    model::{Cgroup, Knob},
    policy::{lend::Outlook, measures::ControlPlan},
    profile::baseline::Exchange,
};

use super::{
    ControlInput, Report, ahead::PeakThrottle, boost::Boosts, eviction::Evictions,
    interference::Interference, io::Limits, memory::Memory, parents::Parents,
    watermarks::Watermarks,
};
use crate::{
    actuator::{ApiServer, Enforcer, Transient},
    api::events::Log,
    kernel::cgroup::ReadCgroup,
};

/// The loop calls each method on every controller before it goes on to the next method.
///
/// A controller states all that it wants in every tick. The loop merges the plan, drops any measure
/// against a workload that is not batch, and lifts what nobody asks for any more. So a controller
/// has no undo, and no dry run, for what it puts in the plan.
pub(super) trait Controller {
    fn plan(&mut self, tick: &mut Tick, plan: &mut ControlPlan);

    /// Changes the plan in the light of what all have asked for.
    fn revise(&mut self, _tick: &mut Tick, _plan: &mut ControlPlan) {}

    /// Makes the changes that a plan cannot express, and undoes them when dropped. A dry run does
    /// not call it.
    fn apply(&mut self, _now: Duration, _transient: &mut Transient) {}

    /// Gives its health, and whatever else the engine shows or acts on.
    fn report(&self, report: &mut Report);
}

/// Interference comes first, so that its quotas can be told from the others'. Eviction comes after
/// all that can ask for one, and disk limits after the release of locks' holders.
pub(super) fn all(
    baselines: Arc<Mutex<Exchange>>,
    api: Option<ApiServer>,
    on_memory_stall: impl Fn() + Send + Sync + 'static,
) -> Vec<Box<dyn Controller>> {
    vec![
        Box::new(Interference::new(baselines)),
        Box::new(Watermarks::default()),
        Box::new(PeakThrottle::default()),
        Box::new(Memory::new(on_memory_stall)),
        Box::new(Evictions::new(api)),
        Box::new(Parents::default()),
        Box::new(Boosts::default()),
        Box::new(Limits::default()),
    ]
}

/// One turn of the loop, as each controller sees it.
pub(super) struct Tick<'a> {
    /// Since the loop began, on the monotonic clock.
    pub now: Duration,
    pub input: &'a ControlInput,
    /// Whether the input differs from the last turn's.
    pub is_new_input: bool,
    /// Whether this turn came early, because some task has waited for memory.
    pub has_memory_stall: bool,
    pub outlook: Option<Outlook>,
    /// The workloads whose throttle the last turn could not put in force.
    pub unthrottled: &'a BTreeSet<String>,
    pub log: &'a Log,
    /// `None` in a dry run.
    pub enforcer: Option<&'a mut Enforcer>,
    /// When the next turn is due. A controller may bring it forward.
    pub next: Duration,
}

impl Tick<'_> {
    /// The value that a knob would have without Colo.
    pub(super) fn original_value(&self, cgroup: &Cgroup, knob: Knob) -> Option<String> {
        Some(self.original_given(cgroup, knob, cgroup.knob(knob)?))
    }

    pub(super) fn original_given(&self, cgroup: &Cgroup, knob: Knob, current: String) -> String {
        match &self.enforcer {
            Some(enforcer) => enforcer.original_given(cgroup, knob, current),
            None => current,
        }
    }
}
