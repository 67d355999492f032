//! Folds the watches' events into the groups and the sites.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use colo_common::cluster::{Node, Pod, Quantities, lean_metadata, names};
use k8s_openapi::{api::core::v1, apimachinery::pkg::api::resource::Quantity};
use kube::{Resource, ResourceExt, api::ObjectMeta, runtime::watcher::Event};
use serde::Deserialize;

use super::{
    AnyGroup, Groups,
    declared::Declaration,
    group::{Controller, Group, Key, Member, Observed, Spec, State},
    labels::Labels,
    needs::Needs,
    object::{COMMIT, DECLARED, RELEASE, SUBJECT, TRIGGER},
    quota::{Quota, ResourceQuota},
    reclaim,
    restrict::WAITS,
    roles,
    shape::Shape,
    upkeep::Published,
};
use crate::cache;

/// Each parked member holds a connection.
pub const MAX_MEMBERS: usize = 4096;
/// In seconds. It must stay under the scheduler's timeout for a bind.
const LONGEST_ATTEMPT: u64 = 60;

#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = v1::Namespace)]
pub struct Namespace {
    #[serde(deserialize_with = "lean_metadata")]
    metadata: ObjectMeta,
}

/// In each of these, `round` counts the lists of that kind which have begun.
impl Groups {
    pub fn on_node(&mut self, event: &Event<Node>, round: u32, now: Instant) {
        match event {
            Event::Init => {}
            Event::Apply(node) | Event::InitApply(node) => self.sites.set_node(node, round, now),
            Event::Delete(node) => {
                let gone = node.name_any();
                self.sites.drop_nodes(|name, _| name == gone);
            }
            Event::InitDone => self.sites.drop_nodes(|_, seen| seen != round),
        }
    }

    pub fn on_namespace(&mut self, event: &Event<Namespace>, round: u32) {
        match event {
            Event::Init => {}
            Event::Apply(it) | Event::InitApply(it) => {
                self.sites.set_namespace(&it.name_any(), Labels::of(it.labels()), round);
                self.sites.accounts.set_weight(
                    &it.name_any(),
                    it.annotations().get(names::WEIGHT).map(String::as_str),
                );
            }
            Event::Delete(it) => {
                let gone = it.name_any();
                self.sites.drop_namespaces(|name, _| name == gone);
                self.sites.accounts.set_weight(&gone, None);
            }
            Event::InitDone => self.sites.drop_namespaces(|_, seen| seen != round),
        }
    }

    pub fn on_quota(&mut self, event: &Event<ResourceQuota>, round: u32) {
        let (accounts, changes) = (&mut self.sites.accounts, &mut self.sites.changes);
        let (object, quota) = match event {
            Event::Init => return,
            Event::Apply(object) | Event::InitApply(object) => (object, Quota::of(object)),
            Event::Delete(object) => (object, None),
            Event::InitDone => {
                changes.gains += 1;
                return accounts
                    .namespaces
                    .values_mut()
                    .for_each(|account| account.quotas.retain(|_, (_, seen)| *seen == round));
            }
        };
        accounts.edit(&object.namespace().unwrap_or_default(), |account| {
            let old = account.quotas.remove(&object.name_any());
            changes.gains += u64::from(
                old.map(|(quota, _)| quota.hard) != quota.as_ref().map(|quota| quota.hard),
            );
            account.quotas.extend(quota.map(|quota| (object.name_any(), (quota, round))));
        });
    }

    pub fn on_group(&mut self, event: &Event<AnyGroup>, round: u32) {
        match event {
            Event::Init => {}
            Event::Apply(object) | Event::InitApply(object) => {
                self.define(&key_of(object), Some(spec_of(object, round)));
            }
            Event::Delete(object) => self.define(&key_of(object), None),
            Event::InitDone => self.all.retain(|_, group| {
                if group.spec.as_ref().is_some_and(|it| it.round != round) {
                    group.define(None);
                }
                !group.is_empty()
            }),
        }
    }

    /// Gives the `PodGroup` at `key` to each of its runs.
    fn define(&mut self, key: &Key, spec: Option<Spec>) {
        let recorded = spec.iter().flat_map(|it| it.commits.keys());
        for run in recorded.filter_map(|it| it.strip_prefix(COMMIT)?.strip_prefix('-')) {
            self.entry(Key { run: Some(run.into()), ..key.clone() }).published.is_ours = true;
        }
        self.entry(key.clone());
        let runs = self.all.range_mut(key..).take_while(|(other, _)| other.shares_object(key));
        let emptied = runs.filter_map(|(key, group)| {
            group.define(spec.clone());
            group.is_empty().then(|| key.clone())
        });
        emptied.collect::<Vec<_>>().iter().for_each(|key| self.prune(key));
    }

    pub fn on_pod(&mut self, event: &Event<Pod>, round: u32, now: Instant) {
        match event {
            Event::Init => {}
            Event::Apply(pod) | Event::InitApply(pod) => {
                let (uid, is_news) = (cache::uid(pod), matches!(event, Event::Apply(_)));
                let had_node = self.sites.has_tenant(uid);
                self.set_pod(pod, round, now);
                let has_arrived = is_news && !had_node && self.sites.has_tenant(uid);
                if let Some(node) =
                    pod.spec.node_name.as_ref().filter(|_| has_arrived && self.leads())
                {
                    let evictions = self.arrivals.note(pod, node, &self.sites, now);
                    if !evictions.is_empty() {
                        self.orders.extend(evictions);
                        self.signal.notify_one();
                    }
                }
            }
            Event::Delete(pod) => {
                let uid = cache::uid(pod);
                self.sites.drop_tenant(uid, now);
                self.sites.drop_unbound(uid);
                self.refused.remove(uid);
                self.drop_member(uid, now);
                self.sites.accounts.remove(uid);
            }
            Event::InitDone => {
                self.sites.sweep_tenants(round, now);
                self.sites.sweep_unbound(round);
                self.sites.accounts.sweep_pods(round);
                self.refused.retain(|uid| self.sites.unbound.shape_of(uid).is_some());
                let members = self.all.values().flat_map(|group| group.members.values());
                let missed = members.filter(|it| it.pod.round != round).map(|it| it.uid.clone());
                missed.collect::<Vec<_>>().iter().for_each(|uid| self.drop_member(uid, now));
            }
        }
    }

    /// A node has begun to take batch pods.
    pub fn node_opened(&mut self) {
        self.sites.changes.gains += 1;
    }

    pub fn set_evicted(&mut self, node: &str, uids: &[String]) {
        match uids {
            [] => self.evicted.remove(node),
            uids => self.evicted.insert(node.into(), uids.into()),
        };
    }

    fn set_pod(&mut self, pod: &Pod, round: u32, now: Instant) {
        let uid = cache::uid(pod);
        match &pod.spec.node_name {
            Some(node) if node == TRIGGER_NODE && pod.annotations().contains_key(TRIGGER) => return,
            Some(node) if !pod.has_ended() => self.sites.set_tenant(pod, uid, node, round),
            _ => self.sites.drop_tenant(uid, now),
        }
        self.sites.set_unbound(pod, uid, round, now);
        self.sites.accounts.set_pod(pod, round, now);
        if self.sites.unbound.shape_of(uid).is_none() {
            self.refused.remove(uid);
        } else if !self.refused.has(uid)
            && !self.sites.accounts.has_passed(uid)
            && pod.status.conditions.iter().any(|condition| condition.message.contains(WAITS))
        {
            // By an earlier process, or before the watch had shown it.
            self.refused.add(pod);
        }
        let key = Key::of_member(pod);
        if self.homes.get(uid) != key.as_ref() {
            self.drop_member(uid, now);
        }
        let Some(key) = key else { return };
        let reclaimed = self.sites.accounts.pods.get(uid).and_then(|pod| pod.reclaimed);
        let is_displaced = reclaimed.is_some_and(|when| now < when + reclaim::WATCH_LAG)
            || pod
                .status
                .conditions
                .iter()
                .any(|condition| condition.reason == "PreemptionByScheduler");
        let group = self.entry(key);
        let has_left = group.set_member(pod, (uid, is_displaced), round, now);
        let key = group.key.clone();
        // It writes the status once the last run is gone.
        if group.is_ours()
            && let Some(rest) = self.all.get_mut(&key.without_run())
        {
            rest.published.is_ours = true;
        }
        if has_left {
            self.hold_vacancies(&key, now);
        }
        if !self.homes.contains_key(uid) {
            self.homes.insert(uid.into(), key);
        }
    }

    /// At once, since the scheduler is already trying other pods in that room.
    fn hold_vacancies(&mut self, key: &Key, now: Instant) {
        let Some(group) = self.all.get_mut(key).filter(|group| group.is_ours()) else { return };
        let hold = group.hold_vacancies(&self.sites, now);
        if hold.is_some() || group.live().next().is_none() {
            self.sites.holds.retain(|other| other.key != *key);
            self.sites.holds.extend(hold);
        }
    }

    fn drop_member(&mut self, uid: &str, now: Instant) {
        let Some(key) = self.homes.remove(uid) else { return };
        let group = self.entry(key.clone());
        if let Some(member) = group.members.remove(uid) {
            group.version += 1;
            match member.pod.state {
                State::Bound => {
                    group.departures.extend(member.departure(now));
                    group.saving.note_loss(&member, now);
                    self.hold_vacancies(&key, now);
                }
                State::Succeeded => group.collect(&member),
                _ => {}
            }
        }
        self.prune(&key);
    }

    fn entry(&mut self, key: Key) -> &mut Group {
        let is_new_run = key.run.is_some() && !self.all.contains_key(&key);
        let spec = is_new_run.then(|| self.all.get(&key.without_run())?.spec.clone()).flatten();
        self.all.entry(key).or_insert_with_key(|key| {
            let mut group = Group::new(key.clone());
            group.define(spec);
            group
        })
    }

    fn prune(&mut self, key: &Key) {
        if self.all.get(key).is_some_and(Group::is_empty) {
            self.all.remove(key);
        }
    }
}

/// No node has this name.
pub const TRIGGER_NODE: &str = "bell.colo.invalid";

impl Group {
    /// Whether nothing is left to keep it for.
    fn is_empty(&self) -> bool {
        let is_over = self.key.run.is_some() && self.commit.recorded.is_none();
        self.members.is_empty() && (self.spec.is_none() || is_over)
    }

    fn define(&mut self, spec: Option<Spec>) {
        let (old, new) = (self.spec.as_ref(), spec.as_ref());
        if old.map(|it| &it.uid) != new.map(|it| &it.uid) {
            self.published = Published::of(self.is_ours());
            (self.setback, self.commit) = Default::default();
        }
        let minimums = |spec: &Spec| {
            (spec.min_member.clone(), spec.min_roles.clone(), spec.min_resources.clone())
        };
        self.version += u64::from(old.map(minimums) != new.map(minimums));
        self.published.is_ours |= new.is_some_and(|spec| spec.is_declared);
        self.commit.recorded =
            new.and_then(|it| it.commits.get(&self.key.commit_annotation())).cloned();
        self.spec = spec;
    }

    /// Says whether the member has just left its node.
    fn set_member(
        &mut self,
        pod: &Pod,
        (uid, is_displaced): (&str, bool),
        round: u32,
        now: Instant,
    ) -> bool {
        let is_ours = pod.spec.scheduler_name.as_deref() == Some(names::SCHEDULER);
        self.published.is_ours |= is_ours;
        let gates = &pod.spec.scheduling_gates;
        let had_succeeded =
            self.members.get(uid).is_some_and(|it| it.pod.state == State::Succeeded);
        let state = match pod.status.phase.as_deref() {
            _ if had_succeeded => State::Succeeded,
            // One that exits cleanly on SIGTERM has not done its work.
            _ if pod.metadata.deletion_timestamp.is_some() => State::Leaving,
            Some("Succeeded") => State::Succeeded,
            Some("Failed") => State::Failed,
            _ if pod.spec.node_name.is_some() => State::Bound,
            _ if is_ours && gates.iter().all(|it| it.name == names::GATE) => State::Pending,
            _ => State::Held,
        };
        let refusal = pod.status.conditions.iter().find(|it| it.reason == "Unschedulable");
        let was_refused = refusal.is_some_and(|it| it.message.contains(SUBJECT));
        let controller = pod.controller();
        let controller = controller
            .map(|it| Controller { name: format!("{}/{}", it.kind, it.name), uid: it.uid.clone() });
        let cause = refusal.filter(|_| !was_refused).map(|it| it.message.to_lowercase());
        let new = Observed {
            shape: self.intern(Shape::of(pod)),
            labels: Labels::of(pod.labels()),
            state,
            node: pod.spec.node_name.as_deref().map(Arc::from),
            controller: controller.clone(),
            claims: pod.claims().collect(),
            lacks_claim: cause.is_some_and(|it| {
                it.contains("persistentvolumeclaim") || it.contains("resourceclaim")
            }),
            commit: pod.annotations().get(COMMIT).cloned(),
            is_gated: gates.iter().any(|it| it.name == names::GATE),
            is_turned_down: refusal.is_some() && !was_refused,
            is_nominated: pod.status.nominated_node_name.as_ref().is_some_and(|it| !it.is_empty()),
            is_running: pod.status.phase.as_deref() == Some("Running"),
            is_spare: pod.annotations().get(names::SPARE).is_some_and(|it| it == "true"),
            role: pod.role(),
            declaration: Declaration::of(pod).map(Into::into),
            is_displaced: is_displaced
                || self.members.get(uid).is_some_and(|member| {
                    member.pod.is_displaced && member.pod.state != State::Bound
                }),
            round,
        };

        let old = self.members.get(uid).map(|it| &it.pod);
        let is_same = old.is_some_and(|old| {
            old.state == state && Arc::ptr_eq(&old.shape, &new.shape) && old.labels == new.labels
        });
        let is_adopted = old.is_none_or(|old| old.controller != controller);
        // Any new verdict of the scheduler's says whether the member still waits for a claim.
        let verdict = |it: &Observed| (it.is_turned_down, it.lacks_claim);
        let is_tried_again = old.map(verdict).unwrap_or_default() != verdict(&new);
        let was_waiting = self.members.get(uid).is_some_and(|it| it.awaits_claim);
        let claim_news = Some(new.lacks_claim).filter(|now| is_tried_again && *now != was_waiting);
        self.version += u64::from(!is_same || is_adopted || claim_news.is_some());
        let has_left = matches!(state, State::Leaving | State::Failed)
            && old.is_none_or(|it| it.state == State::Bound);
        if let Some(member) = self.members.get_mut(uid) {
            member.pod = new;
            member.is_superseded &= !is_adopted;
            member.awaits_claim = claim_news.unwrap_or(member.awaits_claim);
        } else {
            self.grown = Some(now);
            let member = Member {
                uid: uid.into(),
                name: pod.name_any(),
                pod: new,
                // By an earlier process.
                is_refused: was_refused,
                requeued: None,
                marked: None,
                doomed: None,
                born: (pod.creation_timestamp().map(|it| it.0), self.version),
                is_superseded: false,
                awaits_claim: claim_news == Some(true),
                feasible: <_>::default(),
            };
            self.members.insert(member.uid.clone(), member);
        }
        if let Some(controller) = controller.filter(|_| is_adopted) {
            self.supersede(&controller.name);
        }
        if let Some(member) = self.members.get(uid).filter(|_| has_left) {
            self.departures.extend(member.departure(now));
            self.saving.note_loss(member, now);
        }
        has_left
    }
}

fn key_of(object: &AnyGroup) -> Key {
    Key::beside(&object.metadata, &object.name_any())
}

pub fn spec_of(object: &AnyGroup, round: u32) -> Spec {
    let written = &object.spec["minMember"];
    let min_member = written.as_u64().and_then(|it| usize::try_from(it).ok());
    let timeout = object.spec["scheduleTimeoutSeconds"].as_u64().filter(|it| *it > 0);
    let commits = object.annotations().iter().filter(|(key, _)| key.starts_with(COMMIT));
    let mut minimum = Quantities::default();
    // Volcano also lists what a quota would count.
    for (name, amount) in
        object.spec["minResources"].as_object().into_iter().flatten().filter(|(name, _)| {
            !["requests.", "limits.", "count/"].iter().any(|prefix| name.starts_with(prefix))
        })
    {
        minimum.0.insert(
            name.clone(),
            Quantity(amount.as_str().map_or_else(|| amount.to_string(), Into::into)),
        );
    }
    Spec {
        min_roles: roles::parse(
            object.annotations().get(names::MIN_ROLES).map_or("", String::as_str),
        ),
        min_resources: Some(Needs::of(&minimum)).filter(|needs| *needs != Needs::default()),
        is_declared: object.annotations().contains_key(DECLARED),
        commits: commits.map(|(key, id)| (key.clone(), id.clone())).collect(),
        uid: object.uid().unwrap_or_default(),
        created: object.creation_timestamp().map(|it| it.0),
        min_member: min_member.filter(|it| (1..=MAX_MEMBERS).contains(it)).ok_or_else(|| {
            written.as_number().map_or("no minMember".into(), |it| format!("minMember {it}"))
        }),
        timeout: Duration::from_secs(timeout.unwrap_or(u64::MAX).min(LONGEST_ATTEMPT)),
        releases: !object
            .annotations()
            .get(RELEASE)
            .is_some_and(|it| it.eq_ignore_ascii_case("false")),
        round,
    }
}
