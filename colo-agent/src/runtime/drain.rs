//! `colo off --evict-batch`: evicts all batch at once. The operator has asked, so there is no order,
//! cool-down or hourly limit, but `evict = "never"` and disruption budgets still hold.

use std::time::Instant;

use colo_core::{
    config::Evict,
    model::{Event, Member, Members},
};
use tokio::sync::oneshot::{Receiver, error::TryRecvError};

use super::{engine::Engine, kubernetes::Kubernetes};
use crate::{
    actuator::{BlockingTask, Refusal},
    kernel::victim::Target,
};

const WHY: &str = "`colo off --evict-batch`";

/// The evictions that are under way.
#[derive(Default)]
pub(super) struct Drain(Vec<(Member, Stage)>);

enum Stage {
    Asked(Receiver<Result<(), Refusal>>),
    Warned { kill_at: Instant, _signals: Option<BlockingTask> },
    Killed(BlockingTask),
}

impl Engine {
    /// Gives notes for the caller.
    pub(super) fn begin_drain(&mut self) -> Vec<String> {
        let Some(enforcer) = &self.enforcer else {
            return vec!["the agent is in a dry run, so nothing is evicted".into()];
        };
        let (members, grace) = (self.members.clone(), self.config.eviction.grace.get());
        let api = self.kubernetes.as_ref().map(Kubernetes::api);
        let running = members.batch().map(|(member, _)| member);
        let (spared, victims): (Vec<_>, Vec<_>) = running
            .filter(|it| !it.holds_others && Target::all(&it.cgroup).is_populated())
            .partition(|it| it.options.evict() == Evict::Never);
        let start = |member: &&Member| {
            let stage = if let Some((api, pod)) = api.as_ref().zip(member.pod.as_deref()) {
                let most = self.config.eviction.max_pod_grace.get();
                Stage::Asked(api.evict(pod, pod.grace_period().min(most)))
            } else {
                let target = Target::all(&member.cgroup);
                enforcer.tell_unit(&target, WHY);
                let signals = (!grace.is_zero()).then(|| enforcer.terminate(&target));
                Stage::Warned { kill_at: Instant::now() + grace, _signals: signals }
            };
            self.log.record(Event::action("evicting it").about(&member.path).because(WHY));
            self.log.count(|tally| tally.evict(None));
            ((*member).clone(), stage)
        };
        self.drain = Drain(victims.iter().map(start).collect());
        let spared = spared.iter().map(|it| format!("{} stays: it has evict = \"never\"", it.path));
        let begun = format!("evicting {} workloads; `colo events` shows each end", victims.len());
        spared.chain([begun]).collect()
    }

    pub(super) fn advance_drain(&mut self, members: &Members) {
        let api = self.kubernetes.as_ref().map(Kubernetes::api);
        self.drain.0.retain_mut(|(member, stage)| {
            let is_batch = members.get(&member.path).is_some_and(|it| it.level.is_some());
            let outcome = match stage {
                Stage::Asked(call) => match call.try_recv() {
                    Err(TryRecvError::Empty) => return true,
                    Err(TryRecvError::Closed) => return false,
                    Ok(Ok(())) => {
                        let (pod, message) = (member.pod.as_deref(), format!("Evicted by {WHY}"));
                        api.iter().for_each(|api| api.warn(pod, "ColoEvicted", &message));
                        Event::state("evicted through the API server")
                    }
                    Ok(Err(refusal)) => {
                        Event::warning("the API server did not evict it").because(refusal.why)
                    }
                },
                _ if !Target::all(&member.cgroup).is_populated() => {
                    Event::state("evicted: it has ended")
                }
                Stage::Killed(task) => match task.poll() {
                    None => return true,
                    Some(Ok(())) => Event::state("evicted: it has ended"),
                    Some(Err(error)) => {
                        Event::warning("gave up evicting it").because(format!("{error:#}"))
                    }
                },
                Stage::Warned { kill_at, .. } => match &self.enforcer {
                    Some(enforcer) if is_batch && self.overrides.is_any_off() => {
                        if Instant::now() >= *kill_at {
                            *stage = Stage::Killed(enforcer.kill(&Target::all(&member.cgroup)));
                        }
                        return true;
                    }
                    _ => Event::action("called off its eviction"),
                },
            };
            self.log.record(outcome.about(&member.path));
            false
        });
    }
}
