//! Feeds memory escalation, and passes on what it wants.

use std::time::Duration;

use colo_core::{
    model::{Feature, FeatureName, Health},
    policy::memory::escalation::{Escalation, View},
};

use super::stalls::Stalls;
use crate::{
    actuator::{FastOutcome, TransientPlan},
    controllers::{Controller, Fast, FastReport, Status, Survey, Tick},
    kernel::memory,
};

/// The tick while memory is about to run out.
const RACE: Duration = Duration::from_millis(25);

#[derive(Default)]
pub(in crate::controllers) struct Memory {
    escalation: Escalation,
    stalls: Stalls,
    is_blind: bool,
}

impl Controller<Fast> for Memory {
    const FEATURES: &[&str] = &["memory"];
    const SWITCH: Option<FeatureName> = Some(FeatureName::Memory);

    fn probe(_: &Survey) -> Vec<Feature> {
        Vec::new()
    }

    fn plan(&mut self, tick: &mut Tick, plan: &mut TransientPlan) {
        let (now, input) = (tick.now, tick.input);
        if tick.news.has_memory_stall {
            self.stalls.cue(now);
        }
        let node = tick.node.memory_within(input.kubepods());
        self.is_blind = node.is_none();
        let Some(node) = node else {
            self.escalation = <_>::default();
            return self.stalls.rest();
        };
        for path in &tick.actuator.outcome().barren {
            self.escalation.found_barren(now, path);
        }
        // With plenty free, whoever waits for memory waits under a limit of its own.
        let (_, line) = input.config.memory.lines(node.total);
        let view = View {
            now,
            config: &input.config.memory,
            members: &input.members,
            node,
            stalled_for: self.stalls.of_online(tick, node.free < line),
            usage: &|member| tick.node.memory_usage(&member.cgroup),
            resident: &|member| memory::resident(&member.cgroup),
            refaults: &memory::refaults,
            uncounted: &memory::uncounted,
        };
        plan.reclaims = self.escalation.tick(&view, plan);
        plan.is_memory_urgent = self.escalation.is_racing();
        if plan.is_memory_urgent {
            tick.next = tick.next.min(now + RACE);
        }
    }

    fn report(&mut self, outcome: &FastOutcome, _: &mut FastReport) -> Status {
        let blind = self.is_blind.then(|| {
            Health::unsupported("/proc/meminfo cannot be read", "give the agent the host's /proc")
        });
        let troubles =
            blind.into_iter().chain(outcome.reclaim.clone()).chain(self.stalls.trouble());
        troubles.reduce(Health::or_worse).into()
    }
}
