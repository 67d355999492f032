//! Whom a member may preempt: only pods whose room it would then get.

use colo_common::cluster::Pod;

use super::{Groups, group::Key, needs::Needs, shape::Shape, unbound::would_take};
use crate::cache;

impl Groups {
    /// `proposed` has the UIDs that the scheduler would preempt on the node, for a pod of any kind.
    /// Gives those that it may, or `None` if it must leave the node alone.
    pub fn victims(&mut self, pod: &Pod, node: &str, proposed: Vec<String>) -> Option<Vec<String>> {
        let is_parked = |uid: &String| self.turn.iter().any(|it| it.parked.contains_key(&**uid));
        if proposed.iter().any(is_parked) {
            self.turn.iter_mut().for_each(|turn| turn.has_shielded = true);
            return None;
        }
        if self.would_refuse(pod, node) {
            return None;
        }
        let Some(key) = Key::of_member(pod) else { return Some(proposed) };
        let is_member = |uid: &str| self.homes.get(uid) == Some(&key);
        if proposed.iter().any(|uid| is_member(uid)) {
            return None;
        }
        let site = self.sites.nodes.get(node)?;
        let facts = site.facts.as_ref()?;
        let mut victims: Vec<_> =
            site.tenants.iter().filter(|it| proposed.iter().any(|uid| *uid == *it.uid)).collect();
        let mut chosen = proposed;
        if victims.iter().any(|it| it.would_come_back()) {
            let wanted = self.planned_on(pod, &key, node)?;
            let (priority, mut booked) = (pod.spec.priority.unwrap_or(0), site.booked.clone());
            booked.add(&wanted);
            victims =
                site.tenants.iter().filter(|it| it.yields_to(priority, pod.is_batch())).collect();
            victims.sort_by_key(|it| (!it.is_leaving, it.priority, &it.uid));
            victims.retain(|victim| {
                let short = wanted.overbooked_part(&facts.offered, &booked);
                let helps = short.overlaps(&victim.needs) && !is_member(&victim.uid);
                if helps {
                    booked.remove(&victim.needs);
                }
                helps
            });
            if victims.is_empty() || wanted.is_overbooked(&facts.offered, &booked) {
                return None;
            }
            chosen = victims.iter().map(|it| it.uid.to_string()).collect();
        }
        let mut after = site.booked.clone();
        victims.iter().for_each(|victim| after.remove(&victim.needs));
        let rivals = self.sites.starved_rivals();
        (!would_take(&rivals, node, facts, [&site.booked, &after])).then_some(chosen)
    }

    /// What the pod needs on the node, with the members that its group's attempt plans to put there.
    fn planned_on(&self, pod: &Pod, key: &Key, node: &str) -> Option<Needs> {
        let Some(turn) = self.turn.as_ref().filter(|it| it.key == *key) else {
            // The scheduler may have chosen its victims for more than their resources.
            let shape = Shape::of(pod);
            return shape.is_plain().then_some(shape.needs);
        };
        turn.room.plan.get(cache::uid(pod)).filter(|planned| ***planned == *node)?;
        let (members, mut needs) = (&self.all.get(key)?.members, Needs::default());
        let planned = turn.room.plan.iter().filter(|(_, planned)| ***planned == *node);
        planned
            .filter_map(|(uid, _)| members.get(uid))
            .for_each(|it| needs.add(&it.pod.shape.needs));
        Some(needs)
    }
}
