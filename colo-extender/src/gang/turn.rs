//! The turn: which one group may reserve room, and for how long.

use std::{
    cmp::Reverse,
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::oneshot;
use tracing::info;

use super::{
    Groups, Moment, Order,
    commit::Stage,
    group::{Group, Key, Member, State, is_due},
    object::some_of,
    room::Room,
    standing::{AssessmentInput, LAG, Standing},
};

/// How long an attempt lasts after the scheduler has turned down all that are left, and gone quiet.
const DEAD_END: Duration = Duration::from_secs(2);
/// How long one lasts with no progress, unless the scheduler is busy and has yet to reach a member.
pub const STALL: Duration = Duration::from_secs(15);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// The longest pause once the group has changed, or the cluster has gained room.
const PAUSE_AFTER_CHANGE: Duration = Duration::from_secs(5);
/// After an attempt that preempted in vain. It doubles with each.
const NO_PREEMPTION: Duration = Duration::from_secs(300);

pub struct Turn {
    pub key: Key,
    pub room: Room,
    /// Whether the filter holds each member to the node that `room` plans for it.
    pub steers: bool,
    pub stage: Stage,
    /// By UID.
    pub parked: HashMap<Arc<str>, Parked>,
    /// By UID: the members with claims that have passed the filter and are not parked, and since
    /// when.
    pub provisioning: HashMap<Arc<str>, Instant>,
    began: Instant,
    /// When enough members were first parked.
    assembled: Option<Instant>,
    /// When a member was last parked, or the scheduler last given cause to try one.
    pub progress: Instant,
    /// How many were parked when trigger pods were last made.
    pub triggered: Option<usize>,
    /// Whether a member was allowed to preempt.
    pub has_preempted: bool,
    /// Whether another pod was kept from preempting a parked member.
    pub has_shielded: bool,
}

/// A bind that has not been answered.
pub struct Parked {
    pub node: String,
    pub reply: oneshot::Sender<Result<(), String>>,
}

/// The failures since a group was last whole.
pub struct Setback {
    pub failures: u32,
    pub cause: String,
    when: Instant,
    /// The group's version, and the cluster's gains.
    basis: (u64, u64),
    /// When an attempt last preempted, and how many did before it.
    preempted: Option<(Instant, u32)>,
}

impl Group {
    pub fn may_preempt(&self, now: Instant) -> bool {
        let last = self.setback.as_ref().and_then(|it| it.preempted);
        last.is_none_or(|(then, earlier)| then + NO_PREEMPTION * (1 << earlier.min(8)) <= now)
    }

    pub fn is_backing_off(&self, gains: u64, now: Instant) -> bool {
        self.setback.as_ref().is_some_and(|it| {
            let has_changed = it.basis != (self.version, gains);
            let longest = if has_changed { PAUSE_AFTER_CHANGE } else { LONGEST_PAUSE };
            now < it.when + longest.min(Duration::from_secs(1 << (it.failures - 1).min(8)))
        })
    }

    pub fn failures(&self) -> u32 {
        self.setback.as_ref().map_or(0, |it| it.failures)
    }
}

impl Turn {
    /// The pending members that are not parked.
    pub fn outstanding<'a>(&self, group: &'a Group) -> impl Iterator<Item = &'a Member> {
        group.candidates().filter(|it| !self.parked.contains_key(&it.uid))
    }

    /// Why the attempt is hopeless. `heard` is when the scheduler last asked about any member.
    fn check_time(
        &self,
        group: &Group,
        heard: Option<Instant>,
        now: Instant,
    ) -> Result<(), String> {
        let defers_claims = self.defers_claims(group);
        let left =
            || self.outstanding(group).filter(|it| !defers_claims || it.pod.claims.is_empty());
        let names = || some_of(left().map(|it| it.name.as_str()));
        let timeout = group.spec.as_ref().map(|it| it.timeout).unwrap_or_default();
        let idle = now.saturating_duration_since(self.progress);
        let is_quiet = is_due(heard, DEAD_END, now);
        let are_all_tried = || left().all(|it| it.pod.is_turned_down);
        if self.began + timeout <= now {
            Err(format!("{} had no node after {timeout:?}", names()))
        } else if idle < DEAD_END
            || !self.provisioning.is_empty()
            || self.has_preempted && left().any(|it| it.pod.is_nominated)
        {
            Ok(())
        } else if is_quiet && are_all_tried() {
            Err(format!("the scheduler found no node for {}; see their Events", names()))
        } else if idle >= STALL && (is_quiet || are_all_tried()) {
            Err(format!("the scheduler placed none of {} in {STALL:?}", names()))
        } else {
            Ok(())
        }
    }
}

impl Groups {
    pub(super) fn standing(&mut self, key: &Key, at: Moment) -> Option<&Standing> {
        let input = AssessmentInput { sites: &self.sites, at };
        let has_turn = self.turn.as_ref().is_some_and(|it| it.key == *key);
        let group = self.all.get_mut(key)?;
        Some(if has_turn { group.assess(input, LAG) } else { group.glance(input) })
    }

    pub(super) fn advance_turn(&mut self, at: Moment) {
        let outcome = match self.turn.as_ref().map(|it| it.stage) {
            Some(Stage::Assembling) => self.assemble(at),
            Some(Stage::Settling(since)) => {
                self.settle(since, at.now);
                Ok(())
            }
            Some(Stage::Committing) | None => Ok(()),
        };
        if let Err(cause) = outcome {
            self.end_turn(Some(cause), at.now);
        }
        if self.turn.is_none() {
            self.give_turn(at);
        }
    }

    fn assemble(&mut self, at: Moment) -> Result<(), String> {
        let Some(key) = self.turn.as_ref().map(|it| it.key.clone()) else { return Ok(()) };
        self.note_late_claims(at.now);
        let need = match self.standing(&key, at) {
            Some(Standing::Eligible(need, _)) => *need,
            Some(Standing::Barred(why)) => return Err(format!("it {}", why.message)),
            Some(Standing::Whole | Standing::Free) | None => {
                self.end_turn(None, at.now);
                return Ok(());
            }
        };
        self.check_parked(at)?;
        let (Some(turn), Some(group)) = (&mut self.turn, self.all.get_mut(&key)) else {
            return Ok(());
        };
        if turn.parked.len() >= need {
            // A group that has preempted must not leave its victims' room to a newcomer.
            let asked = *turn.assembled.get_or_insert(at.now);
            if turn.has_preempted || !turn.is_contended(group, &self.sites, asked, at.now) {
                self.orders.extend(turn.commit(group));
            }
            return Ok(());
        }
        turn.requeue(group, &self.sites, at.now, &mut self.orders);
        turn.check_time(group, self.heard, at.now)
    }

    /// Gives the turn to the foremost group that could use it.
    pub(super) fn give_turn(&mut self, at: Moment) {
        let input = AssessmentInput { sites: &self.sites, at };
        let gains = self.sites.changes.gains;
        let mut line: Vec<_> = self.all.values_mut().filter(|it| it.is_ours()).collect();
        line.retain_mut(|group| {
            group.adopt();
            // A short commit keeps its place for one retry, or the next group would take its room.
            let waits = group.commit.is_open() && group.failures() == 1;
            (waits || !group.is_backing_off(gains, at.now))
                && !group.commit.is_overdue(at.now)
                && matches!(group.glance(input), Standing::Eligible(..))
        });
        line.sort_by_cached_key(|group| {
            let created = group.spec.as_ref().and_then(|it| it.created);
            let failed = group.setback.as_ref().map(|it| it.when);
            // Groups that always fail must not hand the turn round among themselves.
            let priority = group.priority().filter(|_| group.failures() < 2);
            let share = input
                .sites
                .shares
                .share_of(input.sites.accounts.namespaces.get(&group.key.namespace));
            // Such numbers have the order of their bits.
            (
                !group.commit.is_open(),
                !input.sites.has_hold(&group.key),
                Reverse(priority),
                failed,
                share.to_bits(),
                created,
            )
        });
        let mut hold = None;
        for group in line {
            if group.is_backing_off(gains, at.now) {
                return;
            }
            let Standing::Eligible(_, room) = group.assess(input, Duration::ZERO).clone() else {
                continue;
            };
            let is_owed = input.sites.owed_to_others(
                &group.key.namespace,
                group.priority().unwrap_or(0),
                group.unbooked_need(input.sites),
            );
            if !group.commit.is_open()
                && !input.sites.has_hold(&group.key)
                && room.plan.values().any(|node| is_owed(node))
            {
                continue;
            }
            drop(is_owed);
            info!("the pod group {} has the turn", group.key);
            group.saving.started = (group.unbooked_minimum().is_some()
                && group.in_state(State::Bound).next().is_none())
            .then_some(at.now);
            hold = group.hold_minimum(input);
            let turn = self.turn.insert(Turn {
                key: group.key.clone(),
                steers: room.preempts || group.failures() % 2 == 1,
                room,
                stage: Stage::Assembling,
                parked: HashMap::new(),
                provisioning: HashMap::new(),
                began: at.now,
                assembled: None,
                progress: at.now,
                triggered: None,
                has_preempted: false,
                has_shielded: false,
            });
            turn.requeue(group, input.sites, at.now, &mut self.orders);
            self.signal.notify_one();
            break;
        }
        self.sites.holds.extend(hold);
    }

    /// Ends an attempt, unless its binds are under way.
    pub(super) fn abort(&mut self, cause: &str, now: Instant) {
        if self.turn.as_ref().is_some_and(|it| it.stage == Stage::Assembling) {
            self.end_turn(Some(cause.into()), now);
        }
    }

    /// Refuses the binds that are still parked, which frees their room.
    pub(super) fn end_turn(&mut self, failure: Option<String>, now: Instant) {
        let Some(turn) = self.turn.take() else { return };
        let answer = match &failure {
            Some(cause) => format!("the pod group {} backs off: {cause}", turn.key.name),
            None => format!("the pod group {} no longer waits for this pod", turn.key.name),
        };
        turn.parked.into_values().for_each(|it| drop(it.reply.send(Err(answer.clone()))));
        self.signal.notify_one();
        let Some(group) = self.all.get_mut(&turn.key) else { return };
        if failure.is_some() {
            group.saving.started = None;
        }
        if turn.has_shielded {
            self.orders.extend(group.trigger(Default::default()));
        }
        let nominated = group.pending().filter(|it| it.pod.is_nominated && failure.is_some());
        self.orders.extend(nominated.map(|it| Order::Denominate(it.id(&turn.key))));
        group.setback = failure.map(|cause| {
            info!("the pod group {} backs off: {cause}", group.key);
            let earlier = group.setback.as_ref().and_then(|it| it.preempted);
            Setback {
                failures: group.failures() + 1,
                cause,
                when: now,
                basis: (group.version, self.sites.changes.gains),
                preempted: turn
                    .has_preempted
                    .then_some((now, earlier.map_or(0, |it| it.1 + 1)))
                    .or(earlier),
            }
        });
        group.doubt();
    }
}
