//! The two loops, and what a controller sees in one tick of each.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use colo_common::kernel::Congestion;
use colo_core::{
    model::{Cgroup, Inventory, Knob, Overrides},
    policy::{lend::Outlook, limits::Tenant},
    profile::baseline::Exchange,
};

use super::{FastReport, SharedLatency, SlowReport};
use crate::{
    actuator::{
        FastActuator, FastOutcome, LastingPlan, Originals, SlowActuator, SlowOutcome, TransientPlan,
    },
    api::events::Log,
    input::Input,
    kernel::{NodeView, links::Change, traffic::Totals},
};

/// The loop in which a controller runs.
pub(crate) trait Cadence: 'static {
    type News<'a>;
    type Plan;
    type Actuator: Originals;
    type Outcome;
    type Report;

    fn is_due(news: &Self::News<'_>) -> bool;
}

/// Every 100 ms. It waits for no disk, netlink or systemd, and its measures end with the agent.
pub(crate) enum Fast {}

/// On news, and every second. It may wait, and its settings outlast the agent.
pub(crate) enum Slow {}

impl Cadence for Fast {
    type News<'a> = &'a FastNews;
    type Plan = TransientPlan;
    type Actuator = FastActuator;
    type Outcome = FastOutcome;
    type Report = FastReport;

    fn is_due(_: &&FastNews) -> bool {
        true
    }
}

impl Cadence for Slow {
    type News<'a> = SlowNews<'a>;
    type Plan = LastingPlan;
    type Actuator = SlowActuator;
    type Outcome = SlowOutcome;
    type Report = SlowReport;

    fn is_due(news: &SlowNews) -> bool {
        news.is_due
    }
}

#[derive(Default)]
pub(crate) struct FastNews {
    /// Whether the input differs from the last tick's.
    pub is_new_input: bool,
    /// Whether this tick came early, because some task has waited for memory.
    pub has_memory_stall: bool,
    /// Brings on such a tick, from any thread.
    pub on_memory_stall: Option<Arc<dyn Fn() + Send + Sync>>,
    pub outlook: Option<Outlook>,
    pub baselines: Arc<Mutex<Exchange>>,
    pub latency: SharedLatency,
}

#[derive(Clone, Copy)]
pub(crate) struct SlowNews<'a> {
    /// Whether it is time to compare batch's files with the plan.
    pub is_due: bool,
    /// Whether nothing that was read earlier is to be relied on.
    pub is_afresh: bool,
    /// How many configs have been loaded since the start.
    pub reloads: u64,
    pub network: Option<Change>,
    pub inventory: &'a Inventory,
    pub overrides: &'a Overrides,
    pub tenants: &'a [Tenant],
    pub are_tenants_new: bool,
    /// Whether `colo run` has ever had a job here.
    pub has_run_jobs: bool,
    /// A new sample of each link's rates and of congestion, while a capacity is being learnt.
    pub traffic: Option<&'a (Totals, Congestion)>,
    pub fast: &'a FastReport,
}

pub(crate) struct Tick<'a, C: Cadence = Fast> {
    /// Since the loop began, on the monotonic clock.
    pub now: Duration,
    pub input: &'a Input,
    pub news: C::News<'a>,
    pub node: &'a NodeView,
    /// For what it knows. Every change takes a mutable one.
    pub actuator: &'a C::Actuator,
    pub log: &'a Log,
    /// The latest time at which any controller wants the fast loop's next tick.
    pub next: Duration,
}

impl<'a, C: Cadence> Tick<'a, C> {
    pub(crate) fn new(
        now: Duration,
        input: &'a Input,
        node: &'a NodeView,
        actuator: &'a C::Actuator,
        log: &'a Log,
        news: C::News<'a>,
    ) -> Self {
        Self { now, input, news, node, actuator, log, next: Duration::MAX }
    }

    /// The value that a knob would have without Colo.
    pub(super) fn original_value(&self, cgroup: &Cgroup, knob: Knob) -> Option<String> {
        self.actuator.original_value(self.node, cgroup, knob)
    }
}

/// The fast loop's period.
pub(crate) const TICK: Duration = Duration::from_millis(100);
