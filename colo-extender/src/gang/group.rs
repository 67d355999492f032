//! One group: its `PodGroup`, its members, and what the extender has noted of them.

use std::{
    collections::{BTreeMap, HashSet},
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::jiff::Timestamp;

use super::{
    commit::Commit, labels::Labels, release::Departure, shape::Shape, standing::Assessment,
    turn::Setback, upkeep::Published,
};
use crate::cache::PodName;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub namespace: Arc<str>,
    pub name: Arc<str>,
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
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
}

#[derive(PartialEq)]
pub struct Spec {
    pub uid: String,
    pub created: Option<Timestamp>,
    /// Or else what was written, for the message.
    pub min_member: Result<usize, String>,
    pub timeout: Duration,
    pub releases: bool,
    pub round: u32,
}

pub struct Member {
    pub uid: Arc<str>,
    pub name: String,
    pub pod: Observed,
    /// Whether the filter has refused it, so that the scheduler will not try it unless woken.
    pub is_refused: bool,
    /// When it was last woken, or its gate lifted.
    pub nudged: Option<Instant>,
    /// When its spare mark was last changed.
    pub marked: Option<Instant>,
    /// When its release began, and when its eviction was last asked for.
    pub doomed: Option<(Instant, Option<Instant>)>,
}

/// What the watch shows of a member.
pub struct Observed {
    pub shape: Arc<Shape>,
    pub labels: Labels,
    pub state: State,
    pub node: Option<Arc<str>>,
    /// The UID of its controller.
    pub controller: Option<String>,
    /// The commit that bound it.
    pub commit: Option<String>,
    pub is_gated: bool,
    /// By the scheduler's own filters, when it was last tried.
    pub is_turned_down: bool,
    /// It has preempted, and waits for its victims to go.
    pub is_nominated: bool,
    pub is_running: bool,
    pub is_spare: bool,
    pub round: u32,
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
        self.members.values().filter(move |it| it.pod.state == state && it.doomed.is_none())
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
        let mut succeeded = self.in_state(State::Succeeded).peekable();
        if succeeded.peek().is_none() {
            return bound;
        }
        let runs: HashSet<_> = self.live().filter_map(Member::run).collect();
        bound + succeeded.filter_map(Member::run).filter(|it| runs.contains(it)).count()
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
    /// What the members of one run have in common.
    fn run(&self) -> Option<&str> {
        self.pod.controller.as_deref().or(self.pod.commit.as_deref())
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
