//! The one evictor: it serves the needs that controllers state, and `colo off --evict-batch`.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use colo_core::{
    model::{Event, Health, Knob, Member},
    policy::eviction::{Cause, Evictor, Fate, Step, Victim, View},
};
use procfs::process::Stat;
use tokio::sync::oneshot::{Receiver, error::TryRecvError};

use super::{ApiServer, BlockingTask, Context, Enforcer, Refusal, dry_run, original_value};
use crate::{
    actuator::TransientPlan,
    kernel::{cgroup::ReadCgroup, victim::Target},
};

const DRAIN: &str = "`colo off --evict-batch`";
/// What has been said is news again only after it has been untrue for this long.
const REPEAT_AFTER: Duration = Duration::from_secs(60);
/// How long an unmet need shows in the feature's health, so that one that flickers reads steady.
const UNMET_FOR: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Evictions {
    evictor: Evictor,
    api: Option<ApiServer>,
    /// The pods whose eviction the API server has yet to answer for.
    asked: Vec<(Victim, Receiver<Result<(), Refusal>>)>,
    /// By the victim's path.
    progress: BTreeMap<String, Progress>,
    /// When each thing that is said only once was last true.
    said: BTreeMap<(Option<String>, String), Duration>,
    unmet: Option<(Duration, Health)>,
    /// What the operator has just asked to evict.
    pub drained: Vec<Member>,
}

struct Progress {
    target: Target,
    terminating: Option<BlockingTask>,
    killing: Option<BlockingTask>,
}

impl Evictions {
    /// Returns when the next grace period ends.
    pub(super) fn tick(
        &mut self,
        tick: &Context,
        enforcer: Option<&Enforcer>,
        plan: &mut TransientPlan,
    ) -> Option<Duration> {
        let (now, input) = (tick.now, tick.input);
        self.evictor.is_draining = input.is_any_off;
        self.said.retain(|_, at| now < *at + REPEAT_AFTER);
        self.unmet.take_if(|(at, _)| now >= *at + UNMET_FOR);
        let may_evict = plan.may_evict;
        let view = View {
            now,
            config: &input.config.eviction,
            members: &input.members,
            needs: &plan.needs,
            off: !plan.may_evict,
            is_populated: &|member| Target::all(&member.cgroup).is_populated(),
        };
        for (path, back_off) in self.evictor.review(&view) {
            let minutes = back_off.as_secs() / 60;
            let message = format!("it will not be evicted for {minutes} minutes, unless urgently");
            let evidence = "it was restarted soon after its eviction";
            tick.log.record(Event::warning(message).about(&path).because(evidence));
        }
        for member in std::mem::take(&mut self.drained) {
            match self.evictor.cause_of(&member.path) {
                Some(Cause::Operator) => {}
                // That eviction may end only one part of it, so the rest waits its turn.
                Some(_) => self.drained.push(member),
                None if input.is_any_off && Target::all(&member.cgroup).is_populated() => {
                    if let Some(victim) = self.evictor.drained(&view, &member.path, DRAIN) {
                        self.begin(tick, enforcer, victim);
                    }
                }
                None => {}
            }
        }
        self.start(tick, enforcer, &view);
        let refused = self.hear(tick);
        for victim in self.evictor.victims().cloned().collect::<Vec<_>>() {
            self.advance(tick, enforcer, &view, &victim, refused.contains(&victim));
        }

        let floor = input.config.interference.floor.of(1000);
        for path in self.evictor.refused().filter(|_| may_evict) {
            plan.throttle(path, floor, "the API server did not evict it");
        }

        for Victim { member, .. } in self.evictor.victims() {
            plan.thaw(&member.path);
            if let Some((millicores, evidence)) =
                plan.interference_quotas.get(&member.path).cloned()
                && self.evictor.is_terminating(&member.path)
            {
                plan.throttle(&member.path, millicores, &evidence);
            }
            if original_value(enforcer, tick.node, &member.cgroup, Knob::Freeze)
                .is_some_and(|frozen| frozen == "1")
            {
                plan.thaws.insert(member.path.clone());
            }
        }
        self.evictor.deadline()
    }

    pub(super) fn trouble(&self) -> Option<Health> {
        let stuck = self.evictor.stuck().first().map(|member| {
            Health::degraded(
                format!("{} has outlived a kill", member.path),
                "see `colo events`, and look for its processes in state D",
            )
        });
        let unmet = self.unmet.as_ref().map(|(_, health)| health.clone());
        unmet.or(stuck)
    }

    pub(super) fn new(api: Option<ApiServer>) -> Self {
        Self { api, ..Self::default() }
    }

    fn start(&mut self, tick: &Context, enforcer: Option<&Enforcer>, view: &View) {
        let (victims, unmet) = self.evictor.choose(view);
        for (need, obstacle) in unmet {
            let message = format!("nothing can be evicted for {}: {}", need.cause, obstacle.reason);
            if let Some(fix) = obstacle.fix {
                self.unmet = Some((tick.now, Health::degraded(&message, fix)));
            }
            self.say_once(tick, Event::warning(message).because(&need.evidence));
        }
        victims.into_iter().for_each(|victim| self.begin(tick, enforcer, victim));
    }

    fn begin(&mut self, tick: &Context, enforcer: Option<&Enforcer>, victim: Victim) {
        let Victim { member, cause, grace, is_asked_for, evidence, .. } = &victim;
        let event = |message: String| Event::action(message).about(&member.path).because(evidence);
        let Some(enforcer) = enforcer else {
            self.say_once(tick, dry_run::instead_of(event(format!("evicted it for {cause}"))));
            return;
        };
        let pod = self.api.as_ref().zip(member.pod.as_deref());
        if !is_asked_for {
            self.tell_of_kill(member, evidence);
        }
        let size = |it: &Stat| if *cause == Cause::Memory { it.rss } else { it.utime + it.stime };
        let target = if member.pod.is_some() || *cause == Cause::Operator {
            Target::all(&member.cgroup)
        } else {
            Target::largest(&member.cgroup, &size)
        };
        let whom = match target.cgroup.path_from(&member.cgroup) {
            _ if *cause == Cause::Operator => "it".into(),
            _ if !target.is_whole_cgroup() => "its largest job".into(),
            unit if unit.is_empty() => "it".into(),
            unit => format!("its largest unit, {unit},"),
        };
        enforcer.tell_unit(&target, evidence);
        let mut terminating = None;
        let how = if let Some((api, pod)) = pod.filter(|_| *is_asked_for) {
            self.asked.push((victim.clone(), api.evict(pod, *grace)));
            "through the API server".into()
        } else if grace.is_zero() {
            "with no grace period".into()
        } else {
            terminating = Some(enforcer.terminate(&target));
            format!("by its stop signal, with {:.1} s to exit", grace.as_secs_f64())
        };
        tick.log.record(event(format!("evicting {whom} for {cause}, {how}")));
        self.progress.insert(member.path.clone(), Progress { target, terminating, killing: None });
        tick.log.count(|tally| tally.evict(&member.path, *cause, evidence));
        self.evictor.begin(tick.now, victim);
    }

    fn tell_of_kill(&self, member: &Member, evidence: &str) {
        if let Some((api, pod)) = self.api.as_ref().zip(member.pod.as_deref()) {
            let message = format!("Killed on the node, which could wait no longer: {evidence}");
            api.mark_disrupted(pod);
            api.warn(Some(pod), "ColoKilled", &message);
            api.evicted().note(pod, Instant::now());
        }
    }

    /// Tells of each answer from the API server. Returns the victims that it refused.
    fn hear(&mut self, tick: &Context) -> Vec<Victim> {
        let mut refused = Vec::new();
        for (victim, mut call) in std::mem::take(&mut self.asked) {
            let Victim { member, cause, evidence, .. } = &victim;
            let (reason, message) = match call.try_recv() {
                Err(TryRecvError::Empty) => {
                    self.asked.push((victim, call));
                    continue;
                }
                Ok(Ok(())) => ("ColoEvicted", format!("Evicted for {cause}: {evidence}")),
                // It has been killed meanwhile, and its Event says so.
                _ if !member.cgroup.is_populated() => continue,
                _ if self.progress.get(&member.path).is_some_and(|it| it.killing.is_some()) => {
                    continue;
                }
                refusal => {
                    refused.push(victim.clone());
                    let why =
                        refusal.ok().and_then(Result::err).map(|it| it.why).unwrap_or_default();
                    let event = Event::warning("the API server did not evict it");
                    let event = event.about(&member.path).because(&why);
                    if *cause == Cause::Operator {
                        tick.log.record(event);
                        continue;
                    }
                    if !self.say_once(tick, event) {
                        continue;
                    }
                    (
                        "ColoEvictionRefused",
                        format!("Not evicted for {cause}, and throttled: {why} ({evidence})"),
                    )
                }
            };
            self.api.iter().for_each(|api| api.warn(member.pod.as_deref(), reason, &message));
        }
        refused
    }

    fn advance(
        &mut self,
        tick: &Context,
        enforcer: Option<&Enforcer>,
        view: &View,
        victim: &Victim,
        is_refused: bool,
    ) {
        let Victim { member, evidence, is_asked_for, .. } = victim.clone();
        let Some(Progress { target, terminating, killing }) = self.progress.get(&member.path)
        else {
            return;
        };
        let record = |event: Event| tick.log.record(event.about(&member.path));
        if let Some(Err(error)) = terminating.as_ref().and_then(BlockingTask::poll) {
            record(
                Event::warning("not all of it got its stop signal").because(format!("{error:#}")),
            );
        }
        let is_whole = target.is_whole_cgroup() && target.cgroup == member.cgroup;
        let (fate, refusal) = match killing.as_ref().and_then(BlockingTask::poll) {
            Some(Err(error)) => (Fate::Unkillable, Some(format!("{error:#}"))),
            None if is_refused && target.is_populated() => (Fate::Refused, None),
            None if target.is_populated() => (Fate::Alive, None),
            _ => (if is_whole { Fate::Gone } else { Fate::PartGone }, None),
        };
        let Some(step) = self.evictor.advance(view, &member.path, fate) else { return };
        let target = target.clone();
        self.progress.remove(&member.path);
        record(match step {
            Step::Kill(hurried_by) => {
                let killing = enforcer.map(|enforcer| enforcer.kill(&target));
                let progress = Progress { target, terminating: None, killing };
                self.progress.insert(member.path.clone(), progress);
                if is_asked_for {
                    self.tell_of_kill(&member, hurried_by.as_ref().unwrap_or(&evidence));
                }
                match hurried_by {
                    Some(need) => {
                        Event::action("killed it early, for an urgent need").because(need)
                    }
                    None => Event::action("killed it").because(evidence),
                }
            }
            Step::Gone { killed } => {
                let how = if killed { "after the kill" } else { "within its grace period" };
                Event::state(format!("evicted: it ended {how}")).because(evidence)
            }
            Step::Refused => return,
            Step::Spared(why) if is_asked_for => {
                Event::action("left the rest to the kubelet").because(why)
            }
            Step::Spared(why) => Event::action("called off its eviction").because(why),
            Step::Stuck => Event::warning("gave up evicting it")
                .because(refusal.unwrap_or("it still has processes after the kill".into())),
        });
    }

    /// Returns whether it was news.
    fn say_once(&mut self, tick: &Context, event: Event) -> bool {
        let is_news =
            self.said.insert((event.workload.clone(), event.message.clone()), tick.now).is_none();
        if is_news {
            tick.log.record(event);
        }
        is_news
    }
}
