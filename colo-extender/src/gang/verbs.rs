//! What the scheduler is told about a member: when it filters, preempts and binds.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use colo_common::cluster::Pod;
use tokio::sync::oneshot;
use tracing::info;

use super::{
    Groups, Moment,
    commit::Stage,
    group::{Group, Key, State},
    object::Reason,
    restrict::SAVED,
    standing::Standing,
    turn::Parked,
    unbound::Clearance,
    view::View,
};
use crate::cache::{self, PodName};

/// A refusal costs the pod three writes and a second try. So the filter waits a little, for the
/// watch to catch up or for another group's binds: this long in one call.
const FILTER_TIMEOUT: Duration = Duration::from_secs(1);
/// It also waits for a group's members, while they arrive at most this far apart,
const ARRIVALS: Duration = Duration::from_millis(50);
/// and for this long in all.
const ALL_ARRIVALS: Duration = Duration::from_secs(3);
const MAX_FEASIBLE: usize = 512;

#[derive(Debug, PartialEq)]
pub enum Answer {
    Pass,
    /// To this node if it is among those offered. If not, to none when `insists`.
    Steer {
        node: Arc<str>,
        insists: bool,
    },
    Refuse(String),
    /// Ask again in a moment.
    Wait,
    /// Have the scheduler ask again.
    Retry(&'static str),
}

/// Where a pod may preempt.
#[derive(Debug, PartialEq)]
pub enum PreemptionScope {
    Anywhere,
    /// On this node, if the scheduler proposes it.
    Rather(Arc<str>),
    Nowhere,
}

/// What is to become of a bind.
pub enum Decision {
    /// At once. For a member, only if this view of its group is confirmed.
    Bind(Option<View>),
    /// Its answer will come here.
    Parked(oneshot::Receiver<Result<(), String>>),
    /// Ask again in a moment.
    Wait,
    Refuse(String),
}

#[derive(Clone, Debug)]
pub struct Binding {
    pub pod: PodName,
    pub node: String,
}

impl Groups {
    /// `asked` is when the scheduler's call came.
    pub fn filter(&mut self, pod: &Pod, asked: Instant, at: Moment) -> Answer {
        let Some(key) = Key::of_member(pod) else { return Answer::Pass };
        let (name, uid) = (&*key.name, cache::uid(pod));
        let is_patient = at.now < asked + FILTER_TIMEOUT;
        self.heard = Some(at.now);
        let member = self.all.get(&key).and_then(|it| it.members.get(uid));
        if self.is_standby || member.is_none_or(|it| it.pod.state != State::Pending) {
            let why = "colo-extender has not seen this pod waiting, or does not lead yet";
            return if is_patient { Answer::Wait } else { Answer::Retry(why) };
        }

        self.all.entry(key.clone()).and_modify(|group| _ = group.stop_awaiting(uid));
        let is_eligible = matches!(self.standing(&key, at), Some(Standing::Eligible(..)));
        if is_eligible && self.turn.is_none() {
            self.give_turn(at);
        }
        let (turn, gains) = (self.turn.as_ref(), self.sites.changes.gains);
        let Some(group) = self.all.get_mut(&key) else { return Answer::Wait };
        let own = turn.filter(|it| it.key == key);
        let is_ending = turn.is_some_and(|it| it.stage != Stage::Assembling);
        let why = group.why(own.is_some(), gains, at.now);
        let is_free = matches!(group.assessment.standing, Standing::Whole | Standing::Free);
        let has_claims = pod.claims().next().is_some();
        let is_surplus = !group.is_candidate(uid);
        let is_deferred =
            is_surplus || (has_claims && own.is_some_and(|turn| turn.defers_claims(group)));
        let answer = match why.reason {
            _ if is_free && !is_surplus => Answer::Pass,
            Reason::Queued | Reason::Assembling if is_ending && is_patient => return Answer::Wait,
            Reason::GroupMissing | Reason::TooFewMembers if group.is_arriving(at.now) => {
                return Answer::Wait;
            }
            _ if is_ending && own.is_some() => Answer::Retry("its pod group is being bound"),
            Reason::Assembling if !is_deferred => {
                let steered = own.filter(|it| it.steers);
                match steered.map(|it| (it.room.plan.get(uid), it.room.preempts)) {
                    Some((Some(node), insists)) => Answer::Steer { node: node.clone(), insists },
                    // It might take the room that others have preempted for.
                    Some((None, true)) => Answer::Refuse(why.sentence(name)),
                    _ => Answer::Pass,
                }
            }
            _ => Answer::Refuse(why.sentence(name)),
        };
        if let Some(member) = group.members.get_mut(uid) {
            member.is_refused = matches!(answer, Answer::Refuse(_));
            member.requeued =
                (member.is_refused && own.is_some() && !is_deferred).then_some(at.now);
        }
        if let Some(turn) = self.turn.as_mut().filter(|it| it.key == key && has_claims)
            && !matches!(answer, Answer::Refuse(_) | Answer::Retry(_))
        {
            turn.provisioning.insert(uid.into(), at.now);
        }
        answer
    }

    /// Notes nodes that the scheduler has found fit for a member with volumes. It has had no room if
    /// it `is_preempting`, and only from then on is it held to such nodes.
    pub fn note_feasible<'a>(
        &mut self,
        pod: &Pod,
        nodes: impl Iterator<Item = &'a str>,
        is_preempting: bool,
    ) {
        let Some(group) = Key::of_member(pod).and_then(|key| self.all.get_mut(&key)) else {
            return;
        };
        let member =
            group.members.get_mut(cache::uid(pod)).filter(|member| member.pod.shape.has_volumes);
        if let Some(member) = member.filter(|member| is_preempting || !member.feasible.is_empty()) {
            let before = member.feasible.len();
            member.feasible.extend(nodes.take(MAX_FEASIBLE.saturating_sub(before)).map(Into::into));
            group.version += u64::from(member.feasible.len() > before);
        }
    }

    pub fn preempt(&mut self, pod: &Pod, at: Moment) -> PreemptionScope {
        let Some(key) = Key::of_member(pod) else { return PreemptionScope::Anywhere };
        let uid = cache::uid(pod);
        self.heard = Some(at.now);
        self.standing(&key, at);
        let is_candidate = self.all.get(&key).is_none_or(|group| group.is_candidate(uid));
        let is_eligible = match self.standing(&key, at) {
            Some(Standing::Whole | Standing::Free) if is_candidate => {
                return PreemptionScope::Anywhere;
            }
            standing => matches!(standing, Some(Standing::Eligible(..))),
        };
        let turn = self.turn.as_mut().filter(|it| it.key == key && it.room.preempts);
        if let Some(turn) = turn.filter(|it| is_eligible && it.stage == Stage::Assembling)
            && let Some(node) = turn.room.plan.get(uid)
        {
            turn.has_preempted = true;
            return PreemptionScope::Rather(node.clone());
        }
        self.all.entry(key).and_modify(|it| it.was_vetoed = true);
        PreemptionScope::Nowhere
    }

    /// `asked` is when the scheduler's call came.
    pub fn bind(&mut self, bind: &Binding, asked: Instant, at: Moment) -> Decision {
        let (uid, node) = (&*bind.pod.uid, &*bind.node);
        let key = self.homes.get(uid).cloned();
        if let Some(group) = key.as_ref().and_then(|key| self.all.get_mut(key)) {
            group.late_claims += u32::from(group.stop_awaiting(uid));
        }
        let need = match key.as_ref().and_then(|key| self.standing(key, at)) {
            None | Some(Standing::Whole | Standing::Free) => None,
            Some(Standing::Eligible(need, _)) => Some(*need),
            Some(Standing::Barred(_)) => Some(usize::MAX),
        };
        let Some((key, need)) = key.clone().zip(need) else {
            return match self.sites.clear((uid, key.as_ref()), node, asked, at.now) {
                Clearance::Go => Decision::Bind(key.and_then(|key| self.view(&key, 1))),
                Clearance::Wait => Decision::Wait,
                Clearance::Saved => Decision::Refuse(SAVED.into()),
                Clearance::Taken => {
                    Decision::Refuse(format!("another scheduler took the room on {node}"))
                }
            };
        };
        let Some(turn) = self.turn.as_mut().filter(|it| it.key == key) else {
            return Decision::Refuse(format!("the pod group {} has lost its turn", key.name));
        };
        let (reply, answer) = oneshot::channel();
        if turn.parked.is_empty() {
            info!("parked {}/{} on {node}", key.namespace, bind.pod.name);
        }
        turn.provisioning.remove(uid);
        turn.parked.insert(uid.into(), Parked { node: node.into(), reply });
        turn.progress = at.now;
        if turn.parked.len() >= need {
            self.signal.notify_one();
        }
        Decision::Parked(answer)
    }
}

impl Group {
    fn is_arriving(&mut self, now: Instant) -> bool {
        self.grown.is_some_and(|grown| now < grown + ARRIVALS)
            && now < *self.lingering.get_or_insert(now) + ALL_ARRIVALS
    }
}
