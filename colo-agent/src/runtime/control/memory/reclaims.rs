//! Reclaims in progress, and a running account of them for the event log.

use std::{collections::BTreeMap, time::Duration};

use colo_common::units::format_bytes;
use colo_core::{
    model::{Event, Health},
    policy::memory::escalation::Reclaim,
};

use super::Tick;
use crate::actuator::{BlockingTask, Reclaimed};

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
    trouble: Option<(Duration, Health)>,
}

impl Reclaims {
    /// Trims come in order of size, and only the largest is made.
    pub(super) fn start(&mut self, tick: &Tick, wanted: Vec<Reclaim>) {
        for reclaim in wanted {
            let threads = if reclaim.is_trim { 1 } else { MAX_THREADS };
            if self.running.len() >= threads || self.running.contains_key(&reclaim.path) {
                continue;
            }
            match (&tick.enforcer, tick.input.members.get(&reclaim.path)) {
                (Some(enforcer), Some(member)) => {
                    let task = enforcer.reclaim(&member.cgroup, reclaim.bytes);
                    self.running.insert(reclaim.path.clone(), (reclaim, task, tick.now));
                }
                _ => self.account(&reclaim).untold = reclaim.bytes,
            }
        }
    }

    /// Returns the workloads that had nothing to give, or give it too slowly for a node in haste.
    pub(super) fn collect(&mut self, tick: &Tick, is_in_haste: bool) -> Vec<String> {
        let is_batch =
            |path: &str| tick.input.members.get(path).is_some_and(|it| it.level.is_some());
        self.running.retain(|path, _| is_batch(path));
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
        let slow =
            self.running.iter().filter(|(_, (.., since))| is_in_haste && tick.now > *since + SLOW);
        barren.extend(slow.map(|(path, _)| path.clone()));
        self.tell(tick);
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

    fn tell(&mut self, tick: &Tick) {
        self.accounts.retain(|(path, is_trim), account| {
            if tick.now < account.quiet_until || account.untold == 0 {
                return tick.now < account.quiet_until;
            }
            let would = if tick.enforcer.is_some() { "" } else { "would have " };
            let verb = if *is_trim { "trimmed" } else { "reclaimed" };
            let amount = format_bytes(std::mem::take(&mut account.untold));
            let event = Event::action(format!("{would}{verb} {amount} of its memory")).about(path);
            tick.log.record(event.because(&account.evidence));
            account.quiet_until = tick.now + TELL_EVERY[usize::from(*is_trim)];
            true
        });
    }
}
