//! Gets the scheduler to try the members that may now pass: by a wake, a lifted gate, or a trigger
//! pod.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    Order,
    group::{Group, Member, State, is_due},
    labels,
    shape::Shape,
    sites::Sites,
    turn::Turn,
};

/// Before a member that has not come is woken, or its gate lifted, once more.
const AGAIN: Duration = Duration::from_secs(5);
/// A trigger pod has every waiting pod in the cluster retried, so it waits for a lull.
const LULL: Duration = Duration::from_millis(150);
const MAX_TRIGGERS: usize = 8;

impl Member {
    fn is_asleep(&self, now: Instant) -> bool {
        let was_tried = self.requeued.is_some() && self.pod.is_turned_down;
        (self.pod.is_gated || self.is_refused && !was_tried) && is_due(self.requeued, AGAIN, now)
    }
}

impl Group {
    /// Requeues the pending members that `is_wanted`, and gives whether any was new to it.
    pub fn requeue(
        &mut self,
        mut is_wanted: impl FnMut(&Member) -> bool,
        now: Instant,
        orders: &mut Vec<Order>,
    ) -> bool {
        let mut is_news = false;
        for member in self.members.values_mut() {
            let is_candidate =
                self.chosen.as_ref().is_none_or(|chosen| chosen.contains(&member.uid));
            if member.pod.state == State::Pending
                && is_candidate
                && member.is_asleep(now)
                && is_wanted(member)
            {
                is_news |= member.requeued.replace(now).is_none();
                let order = if member.pod.is_gated { Order::Ungate } else { Order::Wake };
                orders.push(order(member.id(&self.key)));
            }
        }
        is_news
    }

    pub fn trigger(&self, labels: BTreeMap<String, String>) -> Option<Order> {
        Some(Order::Trigger {
            key: self.key.clone(),
            owner: self.spec.as_ref()?.uid.clone(),
            labels,
        })
    }
}

impl Turn {
    pub fn requeue(
        &mut self,
        group: &mut Group,
        sites: &Sites,
        now: Instant,
        orders: &mut Vec<Order>,
    ) {
        let is_on_its_way = |member: &Member| {
            !member.pod.is_turned_down
                && (!member.pod.is_gated
                    || member.requeued.is_some()
                    || member.pod.shape.affinity.is_empty())
        };
        // If none is, a gated member's target is itself, or is outside the group.
        let is_any_coming = self.outstanding(group).any(is_on_its_way);
        let mut has_target: HashMap<*const Shape, bool> = HashMap::new();
        for shape in self.outstanding(group).filter(|it| it.pod.is_gated).map(|it| &it.pod.shape) {
            let find = || {
                shape.affinity.is_empty()
                    || !is_any_coming
                    || self.target(group, sites, shape).is_some()
            };
            has_target.entry(Arc::as_ptr(shape)).or_insert_with(find);
        }
        let defers_claims = self.defers_claims(group);
        let is_wanted = |it: &Member| {
            let may_pass =
                !it.pod.is_gated || has_target.get(&Arc::as_ptr(&it.pod.shape)) == Some(&true);
            may_pass
                && (!defers_claims || it.pod.claims.is_empty())
                && !self.parked.contains_key(&it.uid)
        };
        if group.requeue(is_wanted, now, orders) {
            self.progress = now;
        }

        if self.triggered != Some(self.parked.len()) && self.progress + LULL <= now {
            let mut shapes: Vec<&Arc<Shape>> = Vec::new();
            for member in self.outstanding(group).filter(|it| it.pod.is_turned_down) {
                if !shapes.iter().any(|it| Arc::ptr_eq(it, &member.pod.shape)) {
                    shapes.push(&member.pod.shape);
                }
            }
            let triggers: BTreeSet<_> =
                shapes.iter().map(|it| self.trigger_labels(group, sites, it)).collect();
            if !triggers.is_empty() {
                (self.triggered, self.progress) = (Some(self.parked.len()), now);
                orders.extend(
                    triggers.into_iter().take(MAX_TRIGGERS).filter_map(|it| group.trigger(it)),
                );
            }
        }
    }

    /// A parked member that meets the shape's affinity.
    fn target<'a>(&self, group: &'a Group, sites: &Sites, shape: &Shape) -> Option<&'a Member> {
        let home = &*group.key.namespace;
        self.parked.keys().filter_map(|uid| group.members.get(uid)).find(|member| {
            let seen = sites.seen(home, &member.pod.labels);
            shape.affinity.iter().all(|term| seen.matches(term, home))
        })
    }

    /// The labels that make the scheduler take the trigger pod for the shape's target.
    fn trigger_labels(
        &self,
        group: &Group,
        sites: &Sites,
        shape: &Shape,
    ) -> BTreeMap<String, String> {
        let target = self.target(group, sites, shape);
        let keys = shape.affinity.iter().flat_map(|it| &it.label_selector).flat_map(labels::keys);
        keys.filter_map(|key| Some((key.into(), target?.pod.labels.get(key)?.into()))).collect()
    }
}
