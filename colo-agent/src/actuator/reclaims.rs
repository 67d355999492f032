//! Reclaims in progress, and a running account of them for the event log.

use std::{collections::BTreeMap, time::Duration};

use colo_common::units::format_bytes;
use colo_core::{
    model::{Event, FeatureName, Health},
    policy::memory::escalation::Reclaim,
};

use super::{BlockingTask, Context, Enforcer, reclaim::Reclaimed};
use crate::actuator::TransientPlan;

/// One that is stuck leaves threads for the other workloads.
const MAX_THREADS: usize = 4;
/// After the first, a workload's reclaims are told as a sum this often, and its trims this often.
const TELL_EVERY: [Duration; 2] = [Duration::from_secs(10), Duration::from_secs(3600)];
const SLOW: Duration = Duration::from_secs(2);
const TROUBLE_SHOWS: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Account {
    untold: u64,
    evidence: String,
    quiet_until: Duration,
}

#[derive(Default)]
pub(super) struct Reclaims {
    /// By path, each with when it began.
    running: BTreeMap<String, (Reclaim, BlockingTask<Reclaimed>, Duration)>,
    /// By path, and whether it is of trims.
    accounts: BTreeMap<(String, bool), Account>,
    is_urgent: bool,
    trouble: Option<(Duration, Health)>,
}

impl Reclaims {
    pub(super) fn apply(
        &mut self,
        tick: &Context,
        enforcer: Option<&Enforcer>,
        plan: &mut TransientPlan,
    ) {
        self.is_urgent = plan.is_memory_urgent;
        self.start(tick, enforcer, std::mem::take(&mut plan.reclaims));
        self.tell(tick, &mut plan.actions);
    }

    /// Trims come in order of size, and only the largest is made.
    fn start(&mut self, tick: &Context, enforcer: Option<&Enforcer>, wanted: Vec<Reclaim>) {
        for reclaim in wanted {
            let threads = if reclaim.is_trim { 1 } else { MAX_THREADS };
            if self.running.len() >= threads || self.running.contains_key(&reclaim.path) {
                continue;
            }
            match (enforcer, tick.input.members.get_batch(&reclaim.path)) {
                (Some(enforcer), Some(member)) => {
                    let task = enforcer.reclaim(&member.cgroup, reclaim.bytes);
                    self.running.insert(reclaim.path.clone(), (reclaim, task, tick.now));
                }
                (None, Some(_)) => self.account(&reclaim).untold = reclaim.bytes,
                (_, None) => {}
            }
        }
    }

    /// Returns the workloads that had nothing to give, or give it too slowly for an urgent need.
    pub(super) fn collect(&mut self, tick: &Context) -> Vec<String> {
        if tick.input.is_off(FeatureName::Memory) {
            *self = Self::default();
        }
        self.running.retain(|path, _| tick.input.members.is_batch(path));
        self.trouble.take_if(|(at, _)| tick.now > *at + TROUBLE_SHOWS);
        let done =
            self.running.values().filter_map(|(it, task, _)| Some((it.clone(), task.poll()?)));
        let mut barren = Vec::new();
        for (reclaim, outcome) in done.collect::<Vec<_>>() {
            self.running.remove(&reclaim.path);
            match &outcome {
                Ok(reclaimed) => self.account(&reclaim).untold += reclaimed.bytes,
                Err(error) => {
                    self.trouble = Some((tick.now, Health::failed(error).into_degraded()));
                }
            }
            if !outcome.is_ok_and(|reclaimed| !reclaimed.is_short) {
                barren.push(reclaim.path);
            }
        }
        let slow = self
            .running
            .iter()
            .filter(|(_, (.., since))| self.is_urgent && tick.now > *since + SLOW);
        barren.extend(slow.map(|(path, _)| path.clone()));
        barren
    }

    pub(super) fn trouble(&self) -> Option<Health> {
        self.trouble.as_ref().map(|(_, health)| health.clone())
    }

    fn account(&mut self, reclaim: &Reclaim) -> &mut Account {
        let account = self.accounts.entry((reclaim.path.clone(), reclaim.is_trim)).or_default();
        account.evidence.clone_from(&reclaim.evidence);
        account
    }

    fn tell(&mut self, tick: &Context, actions: &mut Vec<Event>) {
        self.accounts.retain(|(path, is_trim), account| {
            if tick.now < account.quiet_until || account.untold == 0 {
                return tick.now < account.quiet_until;
            }
            let verb = if *is_trim { "trimmed" } else { "reclaimed" };
            let amount = format_bytes(std::mem::take(&mut account.untold));
            let event = Event::action(format!("{verb} {amount} of its memory")).about(path);
            actions.push(event.because(&account.evidence));
            account.quiet_until = tick.now + TELL_EVERY[usize::from(*is_trim)];
            true
        });
    }
}
