//! Carries out evictions for the needs that other parts state, and records each with its evidence.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use tokio::sync::oneshot::{Receiver, error::TryRecvError};

use super::Tick;
use crate::{
    enforce::{self, ApiServer, Errand, Refusal},
    knob::Knob,
    policy::{
        eviction::{Evictor, Fate, Step, Victim, View},
        measures::Measures,
    },
    report::{
        api::{FeatureName, Health},
        events::Event,
    },
    workload::Member,
};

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
    terminating: Option<Errand>,
    killing: Option<Errand>,
    /// When each thing that is said only once was last true.
    said: BTreeMap<(Option<String>, String), Duration>,
    unmet: Option<(Duration, Health)>,
    off: Option<Health>,
    support: Option<Health>,
}

impl Evictions {
    pub(super) fn new(api: Option<ApiServer>) -> Self {
        Self { api, ..Self::default() }
    }
    pub(super) fn tick(&mut self, tick: &mut Tick, measures: &mut Measures) {
        let (now, scene) = (tick.now, tick.scene);
        self.off = scene.off.get(&FeatureName::Eviction).cloned();
        self.support.get_or_insert_with(|| enforce::probe_eviction(scene.root.as_ref()));
        self.said.retain(|_, at| now < *at + REPEAT_AFTER);
        self.unmet.take_if(|(at, _)| now >= *at + UNMET_FOR);
        let view = View {
            now,
            config: &scene.config.eviction,
            members: &scene.members,
            needs: &measures.needs,
            off: self.off.is_some(),
            is_populated: &|member| member.cgroup.is_populated() && member.cgroup.exists(),
        };
        for (path, back_off) in self.evictor.review(&view) {
            let minutes = back_off.as_secs() / 60;
            let message = format!("it will not be evicted for {minutes} minutes, unless urgently");
            let evidence = "it was restarted soon after its eviction";
            tick.log.record(Event::warning(message).about(&path).because(evidence));
        }
        self.start(tick, &view);
        self.advance(tick, &view);

        let floor = scene.config.interference.floor.of(1000);
        for path in self.evictor.refused().filter(|_| self.off.is_none()) {
            measures.throttle(path, floor, "the API server did not evict it");
        }

        if let Some(Victim { member, .. }) = self.evictor.victim() {
            measures.thaw(&member.path);
            if tick.owners(&member.cgroup, Knob::Freeze).is_some_and(|frozen| frozen == "1") {
                measures.thaws.insert(member.path.clone());
            }
        }
        tick.next = tick.next.min(self.evictor.deadline().unwrap_or(Duration::MAX));
    }

    pub(super) fn health(&self) -> Health {
        let stuck = self.evictor.stuck().first().map(|member| {
            Health::degraded(
                format!("{} has outlived a kill", member.path),
                "see `colo events`, and look for its processes in state D",
            )
        });
        let unmet = self.unmet.as_ref().map(|(_, health)| health.clone());
        let all = self.support.clone().into_iter().chain(unmet).chain(stuck);
        self.off.clone().unwrap_or_else(|| all.fold(Health::ENFORCED, Health::or_worse))
    }

    fn start(&mut self, tick: &Tick, view: &View) {
        let (victim, unmet) = self.evictor.choose(view);
        for (need, obstacle) in unmet {
            let message = format!("nothing can be evicted for {}: {}", need.cause, obstacle.reason);
            self.unmet = Some((tick.now, Health::degraded(&message, obstacle.fix)));
            self.say_once(tick, Event::warning(message).because(&need.evidence));
        }
        let Some(victim) = victim else { return };
        let Victim { member, cause, grace, is_asked_for, evidence } = &victim;
        let event = |message: String| Event::action(message).about(&member.path).because(evidence);
        let Some(enforcer) = &tick.enforcer else {
            self.say_once(tick, event(format!("would have evicted it for {cause}")));
            return;
        };
        let pod = self.api.as_ref().zip(member.pod.as_deref());
        if !is_asked_for {
            self.tell_of_kill(member, evidence);
        }
        let how = if let Some((api, pod)) = pod.filter(|_| *is_asked_for) {
            self.asked.push((victim.clone(), api.evict(pod, *grace)));
            "through the API server".into()
        } else if grace.is_zero() {
            "with no grace period".into()
        } else {
            self.terminating = Some(enforcer.terminate(&member.cgroup));
            format!("by SIGTERM, with {:.1} s to exit", grace.as_secs_f64())
        };
        tick.log.record(event(format!("evicting it for {cause}, {how}")));
        tick.log.count(|tally| tally.evict(Some(*cause)));
        self.evictor.begin(tick.now, victim);
    }

    fn tell_of_kill(&self, member: &Member, evidence: &str) {
        if let Some((api, pod)) = self.api.as_ref().zip(member.pod.as_deref()) {
            let message = format!("Killed on the node, which could wait no longer: {evidence}");
            api.warn(Some(pod), "ColoKilled", &message);
            api.evicted().note(pod, Instant::now());
        }
    }

    /// Tells of each answer from the API server. Returns whether the present victim was refused.
    fn hear(&mut self, tick: &Tick) -> bool {
        let mut is_refused = false;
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
                _ if self.killing.is_some() && self.evictor.victim() == Some(&victim) => continue,
                refusal => {
                    is_refused |= self.evictor.victim() == Some(&victim);
                    let why =
                        refusal.ok().and_then(Result::err).map(|it| it.why).unwrap_or_default();
                    let event = Event::warning("the API server did not evict it");
                    if !self.say_once(tick, event.about(&member.path).because(&why)) {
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
        is_refused
    }

    fn advance(&mut self, tick: &Tick, view: &View) {
        let is_refused = self.hear(tick);
        let Some(Victim { member, evidence, is_asked_for, .. }) = self.evictor.victim().cloned()
        else {
            return;
        };
        let record = |event: Event| tick.log.record(event.about(&member.path));
        if let Some(Err(error)) = self.terminating.as_ref().and_then(Errand::poll) {
            record(Event::warning("not all of it got SIGTERM").because(format!("{error:#}")));
        }
        let (fate, refusal) = match self.killing.as_ref().and_then(Errand::poll) {
            Some(Err(error)) => (Fate::Unkillable, Some(format!("{error:#}"))),
            None if is_refused && (view.is_populated)(&member) => (Fate::Refused, None),
            None if (view.is_populated)(&member) => (Fate::Alive, None),
            _ => (Fate::Gone, None),
        };
        let Some(step) = self.evictor.advance(view, fate) else { return };
        (self.terminating, self.killing) = (None, None);
        record(match step {
            Step::Kill(hurried_by) => {
                self.killing = tick.enforcer.as_ref().map(|it| it.kill(&member.cgroup));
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
    fn say_once(&mut self, tick: &Tick, event: Event) -> bool {
        let is_news =
            self.said.insert((event.workload.clone(), event.message.clone()), tick.now).is_none();
        if is_news {
            tick.log.record(event);
        }
        is_news
    }
}
