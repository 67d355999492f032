//! Groups and eviction: which members can be spared, and releasing a group that lost one it needs.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use tracing::{info, warn};

use super::{
    Order, Subject,
    group::{Group, Member, State, is_due},
    object::{Reason, some_of},
    sites::Sites,
};

/// How long after a member has left its node's report may still say that Colo evicted it.
const REPORT_LAG: Duration = Duration::from_secs(180);
const RETRY: Duration = Duration::from_secs(5);
const GIVE_UP: Duration = Duration::from_secs(60);
/// The watch must have shown one change of a mark before the next is made.
const MARK_PAUSE: Duration = Duration::from_secs(1);

/// A batch member that has left its node, for a cause not yet known.
pub struct Departure {
    uid: Arc<str>,
    name: String,
    node: Arc<str>,
    when: Instant,
    is_displaced: bool,
}

impl Member {
    pub fn departure(&self, when: Instant) -> Option<Departure> {
        let node =
            self.pod.node.clone().filter(|_| self.pod.shape.is_batch && self.doomed.is_none())?;
        Some(Departure {
            uid: self.uid.clone(),
            name: self.name.clone(),
            node,
            when,
            is_displaced: self.pod.is_displaced,
        })
    }
}

impl Group {
    /// `evicted` has each node's reported UIDs.
    pub fn release(
        &mut self,
        sites: &Sites,
        evicted: &HashMap<String, Vec<String>>,
        now: Instant,
        orders: &mut Vec<Order>,
    ) {
        self.departures.retain(|it| now < it.when + REPORT_LAG);
        let is_ours = |it: &mut Departure| {
            it.is_displaced
                || evicted.get(&*it.node).is_some_and(|uids| uids.iter().any(|uid| *uid == *it.uid))
        };
        let lost: Vec<_> = self.departures.extract_if(.., is_ours).collect();
        if !lost.is_empty() && self.need(sites).is_some_and(|need| need > 0) {
            self.doom(&lost, now, orders);
        }

        for member in self.members.values_mut().filter(|it| it.pod.state == State::Bound) {
            let Some((since, asked)) = &mut member.doomed else { continue };
            if *since + GIVE_UP <= now {
                warn!("cannot release the pod {} of the pod group {}", member.name, self.key);
                (member.doomed, self.version) = (None, self.version + 1);
            } else if is_due(*asked, RETRY, now) {
                *asked = Some(now);
                orders.push(Order::Evict(member.id(&self.key)));
            }
        }
    }

    fn doom(&mut self, lost: &[Departure], now: Instant, orders: &mut Vec<Order>) {
        let Some(spec) = self.spec.as_ref().filter(|it| it.releases) else { return };
        let why = Reason::GroupReleased.because(format!(
            "fell below its minimum when {} was evicted or preempted, so its other batch members are evicted too",
            some_of(lost.iter().map(|it| it.name.as_str()))
        ));
        let mut subjects = Vec::new();
        for member in self.members.values_mut() {
            if member.pod.state == State::Bound
                && member.pod.shape.is_batch
                && member.doomed.is_none()
            {
                member.doomed = Some((now, None));
                subjects.push(Subject::Pod(member.id(&self.key)));
            }
        }
        if !subjects.is_empty() {
            info!("{}", why.sentence(&self.key.to_string()));
            self.version += 1;
            subjects.push(Subject::Group(self.key.clone(), spec.uid.clone()));
            let tell =
                |subject| Order::Tell { subject, group: self.key.name.clone(), why: why.clone() };
            orders.extend(subjects.into_iter().map(tell));
        }
    }

    /// Marks as many batch members as the group has over `minMember`, keeping the marks that stand.
    pub fn mark_spares(&mut self, sites: &Sites, now: Instant, orders: &mut Vec<Order>) {
        let is_batch = |it: &Member| it.pod.state == State::Bound && it.pod.shape.is_batch;
        if !self.members.values().any(is_batch) {
            return;
        }
        let needed = self.spec.as_ref().and_then(|it| it.min_member.clone().ok());
        let placed = self.placed(|node| sites.facts(node).is_some());
        let mut spare = placed.saturating_sub(needed.unwrap_or(usize::MAX));
        let mut surplus = HashMap::<String, usize>::from_iter(
            self.roles().map(|(role, least, placed)| (role.into(), placed.saturating_sub(least))),
        );
        let mut members: Vec<_> = self.members.values_mut().filter(|it| is_batch(it)).collect();
        // A driver is older than its executors, and may outrank them.
        members.sort_by_key(|it| {
            (it.pod.shape.priority, !it.pod.is_spare, std::cmp::Reverse(it.born))
        });
        for member in members {
            let of_role = member.pod.role.as_ref().and_then(|role| surplus.get_mut(role));
            let is_spare = spare > 0 && of_role.as_ref().is_none_or(|left| **left > 0);
            for left in of_role.into_iter().chain([&mut spare]).filter(|_| is_spare) {
                *left -= 1;
            }
            if member.pod.is_spare != is_spare && is_due(member.marked, MARK_PAUSE, now) {
                member.marked = Some(now);
                orders.push(Order::MarkSpare(member.id(&self.key), is_spare));
            }
        }
    }
}
