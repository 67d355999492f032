//! Feeds memory escalation, and carries out its reclaims.

mod reclaims;
mod stalls;

use std::time::Duration;

use colo_core::{
    model::{FeatureName, Health},
    policy::{
        measures::ControlPlan,
        memory::escalation::{Escalation, View},
    },
};

use self::{reclaims::Reclaims, stalls::Stalls};
use super::{Controller, Report, Tick};
use crate::kernel::memory;

/// The tick while memory is about to run out.
const RACE: Duration = Duration::from_millis(25);

pub(super) struct Memory {
    escalation: Escalation,
    reclaims: Reclaims,
    stalls: Stalls,
    is_blind: bool,
}

impl Controller for Memory {
    fn plan(&mut self, tick: &mut Tick, plan: &mut ControlPlan) {
        let (now, input) = (tick.now, tick.input);
        if tick.has_memory_stall {
            self.stalls.cue(now);
        }
        let is_on = !input.off.contains_key(&FeatureName::Memory);
        let node = is_on.then(|| memory::node_within(input.kubepods.as_ref())).flatten();
        self.is_blind = is_on && node.is_none();
        let Some(node) = node else {
            (self.escalation, self.reclaims) = <_>::default();
            return self.stalls.rest();
        };
        for path in self.reclaims.collect(tick, self.escalation.is_racing()) {
            self.escalation.found_barren(now, &path);
        }
        // With plenty free, whoever waits for memory waits under a limit of its own.
        let (_, line) = input.config.memory.lines(node.total);
        let view = View {
            now,
            config: &input.config.memory,
            members: &input.members,
            node,
            stalled_for: self.stalls.of_online(tick, node.free < line),
            usage: &|member| memory::usage(&member.cgroup),
            resident: &|member| memory::resident(&member.cgroup),
            refaults: &memory::refaults,
            uncounted: &memory::uncounted,
        };
        let wanted = self.escalation.tick(&view, plan);
        self.reclaims.start(tick, wanted);
        if self.escalation.is_racing() {
            tick.next = tick.next.min(now + RACE);
        }
    }

    fn report(&self, report: &mut Report) {
        let blind = self.is_blind.then(|| {
            Health::unsupported("/proc/meminfo cannot be read", "give the agent the host's /proc")
        });
        let troubles =
            blind.into_iter().chain(self.reclaims.trouble()).chain(self.stalls.trouble());
        report.memory = Some(troubles.fold(Health::ENFORCED, Health::or_worse));
    }
}

impl Memory {
    /// `wake` is called from another thread when some task has waited for memory.
    pub(super) fn new(wake: impl Fn() + Send + Sync + 'static) -> Self {
        let stalls = Stalls::new(wake);
        Self { escalation: <_>::default(), reclaims: <_>::default(), stalls, is_blind: false }
    }
}
