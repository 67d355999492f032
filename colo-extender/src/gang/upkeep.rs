//! What every group needs now and then: its status, its Events, and its loose ends.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use super::{
    Groups, Moment, Order, Subject,
    commit::Stage,
    group::{Group, Key, Member, State, is_due},
    object::{Reason, Status, Why},
    standing::{AssessmentInput, Standing},
};

const EVERY: Duration = Duration::from_millis(200);
/// How long after the last turn the scheduler is taken to be idle.
const QUIET: Duration = Duration::from_secs(5);
/// cluster-autoscaler buys no node for a pod below this priority.
const AUTOSCALER_CUTOFF: i32 = -10;
/// The pause between two looks at shares and saved room, for each node and waiting namespace.
const PER_LOOK: Duration = Duration::from_micros(50);
const LONGEST_LOOK_PAUSE: Duration = Duration::from_secs(5);
/// Between one group's writes of its status.
const STATUS_PAUSE: Duration = Duration::from_secs(1);
/// A fault must last this long to get an Event, since a group is short of members while it is made.
const LASTING: Duration = Duration::from_secs(1);
/// Between Events of one reason, if the message changes.
const REPEAT: Duration = Duration::from_secs(30);
/// Of a group's pods, at one time. The rest have the same words in the scheduler's own Event.
const MAX_TOLD: usize = 16;

/// What users have been shown of a group.
#[derive(Default)]
pub struct Published {
    pub is_ours: bool,
    status: Option<Status>,
    written: Option<Instant>,
    is_writing: bool,
    /// The present fault, and since when.
    fault: Option<(Why, Instant)>,
    told: Option<(Why, Instant)>,
}

impl Published {
    pub fn of(is_ours: bool) -> Self {
        Self { is_ours, ..Self::default() }
    }
}

impl Groups {
    pub(super) fn keep_up(&mut self, at: Moment) {
        if !is_due(self.kept_up, EVERY, at.now) {
            return;
        }
        self.kept_up = Some(at.now);
        let holder = self.turn.as_ref().filter(|it| it.stage == Stage::Assembling);
        if holder
            .and_then(|it| self.all.get(&it.key))
            .is_some_and(|it| it.commit.is_overdue(at.now))
        {
            self.abort("its commit was not completed in time", at.now);
        }

        let input = AssessmentInput { sites: &self.sites, at };
        let (silent, orders) = (self.silent_runs(), &mut self.orders);
        let with_runs = BTreeSet::from_iter(
            self.all.keys().filter(|key| key.run.is_some()).map(Key::without_run),
        );
        self.last_turn = self.turn.as_ref().map(|_| at.now).or(self.last_turn);
        let is_quiet = is_due(self.last_turn, QUIET, at.now);
        for group in self.all.values_mut().filter(|it| it.is_ours()) {
            let has_turn = self.turn.as_ref().is_some_and(|it| it.key == group.key);
            group.keep_declared(with_runs.contains(&group.key), at.now, orders);
            if !has_turn {
                group.mend(input.sites, at.now, orders);
                group.release(input.sites, &self.evicted, at.now, orders);
            }
            if matches!(group.glance(input), Standing::Whole | Standing::Free) {
                (group.setback, group.lingering, group.late_claims) = (None, None, 0);
                group.requeue(|_| true, at.now, orders);
                if std::mem::take(&mut group.was_vetoed) && group.pending().next().is_some() {
                    orders.extend(group.trigger(Default::default()));
                }
            }
            group.mark_spares(input.sites, at.now, orders);
            let why = group.why(has_turn, input.sites.changes.gains, at.now);
            // An autoscaler sees no gated pod, and these are the faults that a new node can cure. The
            // scheduler retries every ungated pod in every turn, so a lack of room waits for a lull.
            let is_curable = match why.reason {
                Reason::NoRoom => is_quiet,
                reason => [Reason::NoNodeSuits, Reason::AffinityUnmet, Reason::AntiAffinityUnmet]
                    .contains(&reason),
            };
            // Only the scheduler can tell where a member with volumes could preempt.
            let is_wanted = |Member { pod, .. }: &Member| {
                pod.is_gated
                    && ((is_curable && pod.shape.priority >= AUTOSCALER_CUTOFF)
                        || (why.reason == Reason::NoRoom
                            && pod.shape.has_volumes
                            && !pod.shape.never_preempts))
            };
            group.requeue(is_wanted, at.now, orders);
            let why = group.commit.explain(why);
            group.tell(&why, at.now, orders);
            if silent.contains(&group.key) {
                group.published.status = None;
            } else {
                group.report(why, at.now, orders);
            }
        }
        self.share_out(at);
    }

    /// Quotas, fair shares and saved room.
    fn share_out(&mut self, at: Moment) {
        self.sites.changes.gains += u64::from(self.sites.accounts.expire_passes(at.now));
        // Each look goes over the nodes for every namespace and group that waits.
        let waiting = self
            .sites
            .accounts
            .namespaces
            .values()
            .filter(|account| account.waiting().len() > 0)
            .count();
        let pause =
            PER_LOOK * u32::try_from(self.sites.nodes.len() * (1 + waiting)).unwrap_or(u32::MAX);
        if !is_due(self.shared_out, pause.min(LONGEST_LOOK_PAUSE), at.now) {
            return;
        }
        self.shared_out = Some(at.now);
        self.assess_demands(at);
        self.refresh_holds(at);
        self.wake_refused(at);
        if is_due(self.quotas_shown, STATUS_PAUSE, at.now) {
            self.quotas_shown = Some(at.now);
            self.show_quotas();
            self.reclaim_after.into_iter().for_each(|after| self.reclaim(after, at));
        }
    }

    fn show_quotas(&mut self) {
        for (namespace, account) in &self.sites.accounts.namespaces {
            for (name, (quota, _)) in &account.quotas {
                let used = quota.to_show(account.booked_under(quota));
                if used != quota.to_show(quota.shown) {
                    self.orders.push(Order::ShowQuota {
                        namespace: namespace.clone(),
                        name: name.clone(),
                        used,
                    });
                }
            }
        }
    }

    /// Runs that share a `PodGroup` share its status. It shows the latest run that waits, or else
    /// the latest that runs, or else the latest. Gives the others.
    fn silent_runs(&self) -> BTreeSet<Key> {
        let all: Vec<_> = self.all.values().filter(|it| it.is_ours()).collect();
        let shared = all.chunk_by(|a, b| a.key.shares_object(&b.key)).filter(|runs| runs.len() > 1);
        let silent = shared.flat_map(|runs| {
            let activity = |it: &&&Group| {
                (it.pending().next().is_some(), it.live().next().is_some(), !it.members.is_empty())
            };
            let shown = runs.iter().max_by_key(activity).map(|it| &it.key);
            runs.iter().map(|it| &it.key).filter(move |key| Some(*key) != shown)
        });
        silent.cloned().collect()
    }

    pub(super) fn reported(&mut self, key: &Key, is_written: bool) {
        if let Some(published) = self.all.get_mut(key).map(|it| &mut it.published) {
            published.is_writing = false;
            published.status.take_if(|_| !is_written);
        }
    }
}

impl Group {
    /// By its latest assessment.
    pub fn why(&self, has_turn: bool, gains: u64, now: Instant) -> Why {
        match (&self.assessment.standing, &self.setback) {
            (Standing::Barred(why), _) => why.clone(),
            (Standing::Whole, _) => Reason::Scheduled.because("is whole"),
            (Standing::Free, _) => Reason::Assembling.because("needs one more member placed"),
            _ if has_turn => Reason::Assembling.because("is being placed"),
            (_, Some(setback)) if self.is_backing_off(gains, now) => {
                Reason::BackingOff.because(format!("backs off: {}", setback.cause))
            }
            _ => Reason::Queued.because("waits for its turn"),
        }
    }

    fn tell(&mut self, why: &Why, now: Instant, orders: &mut Vec<Order>) {
        let is_waiting = why.reason.is_fault() && self.pending().next().is_some();
        let Published { fault, told, .. } = &mut self.published;
        fault.take_if(|it| !is_waiting || it.0 != *why);
        told.take_if(|_| why.reason == Reason::Scheduled);
        if !is_waiting || now < fault.get_or_insert_with(|| (why.clone(), now)).1 + LASTING {
            return;
        }
        let is_old = |(old, then): &(Why, Instant)| {
            old == why || old.reason == why.reason && now < *then + REPEAT
        };
        if told.as_ref().is_some_and(is_old) {
            return;
        }
        *told = Some((why.clone(), now));

        let mut pods: Vec<_> = self.pending().collect();
        pods.sort_by_cached_key(|it| (!why.message.contains(&it.name), !it.pod.is_gated));
        let pods = pods.into_iter().take(MAX_TOLD).map(|it| Subject::Pod(it.id(&self.key)));
        let group = self.spec.as_ref().map(|it| Subject::Group(self.key.clone(), it.uid.clone()));
        let tell =
            |subject| Order::Tell { subject, group: self.key.name.clone(), why: why.clone() };
        orders.extend(pods.chain(group).map(tell));
    }

    fn report(&mut self, why: Why, now: Instant, orders: &mut Vec<Order>) {
        let published = &self.published;
        if self.spec.is_none()
            || published.is_writing
            || !is_due(published.written, STATUS_PAUSE, now)
        {
            return;
        }
        let status = self.status(why);
        if published.status.as_ref() != Some(&status) {
            orders.push(Order::Report(self.key.clone(), status.clone()));
            let published = &mut self.published;
            (published.status, published.written, published.is_writing) =
                (Some(status), Some(now), true);
        }
    }

    fn status(&self, why: Why) -> Status {
        let count = |members: usize| i32::try_from(members).unwrap_or(i32::MAX);
        let [scheduled, succeeded, failed] = [State::Bound, State::Succeeded, State::Failed]
            .map(|it| count(self.in_state(it).count()));
        let running = count(self.in_state(State::Bound).filter(|it| it.pod.is_running).count());
        let needed = self.spec.as_ref().and_then(|it| it.min_member.as_ref().ok());
        let needed = needed.map_or(i32::MAX, |it| count(*it));
        let is_over = self.live().next().is_none() && succeeded + failed > 0;
        let phase = match why.reason {
            _ if is_over && (succeeded >= needed || failed == 0) => "Finished",
            _ if is_over => "Failed",
            Reason::Scheduled if running + succeeded >= needed => "Running",
            Reason::Scheduled | Reason::Assembling => "Scheduling",
            _ => "Pending",
        };
        let (reason, message) = match is_over {
            true => Default::default(),
            false => (why.reason.to_string(), why.sentence(&self.key.name)),
        };
        Status { phase: phase.into(), reason, message, scheduled, running, succeeded, failed }
    }
}
