//! One group: its `PodGroup`, its members, and what the extender has noted of them.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use colo_common::cluster::Pod;
use k8s_openapi::jiff::Timestamp;
use kube::api::ObjectMeta;

use super::{
    commit::Commit, declared::Declaration, holds::Saving, labels::Labels, needs::Needs,
    object::COMMIT, release::Departure, roles::Minimums, shape::Shape, standing::Assessment,
    turn::Setback, upkeep::Published,
};
use crate::cache::PodName;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub namespace: Arc<str>,
    pub name: Arc<str>,
    /// Each run of a CronJob is a group of its own, under the one `PodGroup`.
    pub run: Option<Arc<str>>,
}

impl Key {
    /// Of the `PodGroup` with this name, beside the object that has `metadata`.
    pub fn beside(metadata: &ObjectMeta, name: &str) -> Self {
        let namespace = metadata.namespace.as_deref().unwrap_or_default().into();
        Self { namespace, name: name.into(), run: None }
    }

    pub fn of_member(pod: &Pod) -> Option<Self> {
        Some(Self {
            run: pod.cron_run().map(Into::into),
            ..Self::beside(&pod.metadata, pod.group()?)
        })
    }

    pub fn without_run(&self) -> Self {
        Self { run: None, ..self.clone() }
    }

    pub fn shares_object(&self, other: &Self) -> bool {
        (&self.namespace, &self.name) == (&other.namespace, &other.name)
    }

    /// The annotation of the `PodGroup` that records this group's commit.
    pub fn commit_annotation(&self) -> String {
        self.run.as_ref().map_or(COMMIT.into(), |run| format!("{COMMIT}-{run}"))
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)?;
        self.run.iter().try_for_each(|run| write!(f, " (run {run})"))
    }
}

#[derive(Default)]
pub struct Group {
    pub key: Key,
    pub spec: Option<Spec>,
    /// By UID.
    pub members: BTreeMap<Arc<str>, Member>,
    /// Each different one, so that members compare by address.
    shapes: Vec<Arc<Shape>>,
    /// Counts the changes that bear on placement.
    pub version: u64,
    /// When the newest member was seen.
    pub grown: Option<Instant>,
    /// When the filter first waited for more members.
    pub lingering: Option<Instant>,
    /// Whether a member was kept from preempting, and the scheduler may not try it again.
    pub was_vetoed: bool,
    pub assessment: Assessment,
    pub setback: Option<Setback>,
    pub commit: Commit,
    pub departures: Vec<Departure>,
    pub published: Published,
    /// By their controller, or else their commit, and their role: how many members succeeded and were then deleted.
    pub collected: BTreeMap<(String, Option<String>), usize>,
    /// How often a member came with its claims only after its attempt had ended.
    pub late_claims: u32,
    /// By UID: the members that its minimum needs, unless any will do.
    pub chosen: Option<HashSet<Arc<str>>>,
    pub saving: Saving,
    /// When its `PodGroup` was last asked to be made or removed, and since when it has had no pod.
    pub declared: Option<Instant>,
    pub unused_since: Option<Instant>,
}

#[derive(Clone, PartialEq)]
pub struct Spec {
    pub uid: String,
    pub created: Option<Timestamp>,
    /// Or else what was written, for the message.
    pub min_member: Result<usize, String>,
    pub min_roles: Result<Minimums, String>,
    pub min_resources: Option<Needs>,
    /// Whether the extender has made it.
    pub is_declared: bool,
    pub timeout: Duration,
    pub releases: bool,
    /// The commits on record, by their annotation.
    pub commits: BTreeMap<String, String>,
    pub round: u32,
}

pub struct Member {
    pub uid: Arc<str>,
    pub name: String,
    pub pod: Observed,
    /// Whether the filter has refused it, so that the scheduler will not try it unless woken.
    pub is_refused: bool,
    /// When it was last woken, or its gate lifted.
    pub requeued: Option<Instant>,
    /// When its spare mark was last changed.
    pub marked: Option<Instant>,
    /// When its release began, and when its eviction was last asked for.
    pub doomed: Option<(Instant, Option<Instant>)>,
    /// When it was created, and then the order in which it was seen.
    pub born: (Option<Timestamp>, u64),
    /// Whether its controller was deleted and made again, so that it is about to be collected.
    pub is_superseded: bool,
    /// Whether the scheduler holds it back for a volume or a device.
    pub awaits_claim: bool,
    /// The nodes that its volumes are known to allow. Empty until it has had to preempt.
    pub feasible: BTreeSet<Arc<str>>,
}

/// What the watch shows of a member.
pub struct Observed {
    pub shape: Arc<Shape>,
    pub labels: Labels,
    pub state: State,
    pub node: Option<Arc<str>>,
    pub controller: Option<Controller>,
    /// The names of its volume claims and resource claims.
    pub claims: Vec<String>,
    /// Whether the scheduler last turned it down for one of those.
    pub lacks_claim: bool,
    /// The commit that bound it.
    pub commit: Option<String>,
    pub is_gated: bool,
    /// By the scheduler's own filters, when it was last tried.
    pub is_turned_down: bool,
    /// It has preempted, and waits for its victims to go.
    pub is_nominated: bool,
    pub is_running: bool,
    pub is_spare: bool,
    pub role: Option<String>,
    pub declaration: Option<Box<Declaration>>,
    /// Whether it has been preempted, or evicted for another namespace's share.
    pub is_displaced: bool,
    pub round: u32,
}

#[derive(Clone, PartialEq)]
pub struct Controller {
    /// With its kind.
    pub name: String,
    pub uid: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Pending,
    /// Unbound, and behind another's gate or meant for another scheduler.
    Held,
    Bound,
    Leaving,
    Succeeded,
    Failed,
}

impl Group {
    pub fn new(key: Key) -> Self {
        Self { key, ..Self::default() }
    }

    pub fn in_state(&self, state: State) -> impl Iterator<Item = &Member> {
        let counts = |it: &&Member| it.doomed.is_none() && !it.is_superseded;
        self.members.values().filter(move |it| it.pod.state == state).filter(counts)
    }

    pub fn pending(&self) -> impl Iterator<Item = &Member> {
        self.in_state(State::Pending)
    }

    pub fn live(&self) -> impl Iterator<Item = &Member> {
        self.pending().chain(self.in_state(State::Bound))
    }

    /// The members that count towards `minMember`. An earlier run's successes do not.
    pub fn placed(&self, has_node: impl Fn(&str) -> bool) -> usize {
        let bound = self.in_state(State::Bound);
        let bound = bound.filter(|it| it.pod.node.as_deref().is_some_and(&has_node)).count();
        bound + self.succeeded(|_| true)
    }

    /// How many that have succeeded still count, of the roles that `has_role` takes.
    pub fn succeeded(&self, has_role: impl Fn(Option<&str>) -> bool) -> usize {
        let succeeded = self.in_state(State::Succeeded);
        let mut succeeded = succeeded.filter(|it| has_role(it.pod.role.as_deref())).peekable();
        if succeeded.peek().is_none() && self.collected.is_empty() {
            return 0;
        }
        let live: HashSet<_> = self.live().flat_map(Member::origins).collect();
        let collected = self.collected.iter().filter(|((origin, role), _)| {
            live.contains(origin.as_str()) && has_role(role.as_deref())
        });
        succeeded.filter(|it| it.origins().any(|origin| live.contains(origin))).count()
            + collected.map(|(_, count)| count).sum::<usize>()
    }

    /// Goes on counting a member that has succeeded, once its pod is deleted.
    pub fn collect(&mut self, member: &Member) {
        let Some(origin) = member.origins().next() else { return };
        let others: HashSet<_> = self.members.values().flat_map(Member::origins).collect();
        self.collected.retain(|(kept, _), _| kept == origin || others.contains(kept.as_str()));
        *self.collected.entry((origin.into(), member.pod.role.clone())).or_default() += 1;
    }

    /// Of the members whose controllers have this name, only those of the newest controller count.
    pub fn supersede(&mut self, name: &str) {
        let is_named = |it: &Member| it.pod.controller.as_ref().is_some_and(|it| it.name == name);
        let newest = self.members.values().filter(|it| is_named(it)).max_by_key(|it| it.born);
        let current = newest.and_then(|it| it.pod.controller.clone());
        for member in self.members.values_mut().filter(|it| is_named(it)) {
            member.is_superseded = member.pod.controller != current;
        }
    }

    pub fn priority(&self) -> Option<i32> {
        self.pending()
            .map(|it| (!it.pod.shape.never_preempts, it.pod.shape.priority))
            .max()
            .map(|it| it.1)
    }

    /// Whether this replica's scheduler has had, or will have, anything to do with it.
    pub fn is_ours(&self) -> bool {
        self.published.is_ours
    }

    pub fn shapes(&self) -> impl Iterator<Item = &Shape> {
        self.shapes.iter().filter(|it| Arc::strong_count(it) > 1).map(|it| &**it)
    }

    pub fn intern(&mut self, shape: Shape) -> Arc<Shape> {
        if let Some(known) = self.shapes.iter().rev().find(|it| ***it == shape) {
            return known.clone();
        }
        let shape = Arc::new(shape);
        self.shapes.retain(|it| Arc::strong_count(it) > 1);
        self.shapes.push(shape.clone());
        shape
    }

    pub fn forget_own_writes(&mut self) {
        self.published = Published::of(self.is_ours());
        self.commit.hand_over();
    }
}

impl Member {
    /// Its controller's UID and its commit. Members that started together share one of these.
    fn origins(&self) -> impl Iterator<Item = &str> {
        self.pod.controller.iter().map(|it| &*it.uid).chain(self.pod.commit.as_deref())
    }

    pub fn id(&self, key: &Key) -> PodName {
        let (uid, namespace) = (self.uid.to_string(), key.namespace.to_string());
        PodName { uid, namespace, name: self.name.clone() }
    }
}

/// Whether `pause` has passed since `last`, or there was no last time.
pub fn is_due(last: Option<Instant>, pause: Duration, now: Instant) -> bool {
    last.is_none_or(|last| last + pause <= now)
}
