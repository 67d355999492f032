//! Puts on record which workloads were batch, and why. A container's name is gone once it is.

use std::collections::BTreeMap;

use super::{Inventory, Workload};
use crate::{config::Rule, model::Event};

impl Inventory {
    pub fn changes_since(&self, earlier: &Self, rules: &[Rule]) -> Vec<Event> {
        let mut before: BTreeMap<_, _> = earlier.batch().map(|(it, _)| (&it.path, it)).collect();
        let mut events = Vec::new();
        for (now, level) in self.batch() {
            let is_same =
                |old: &Workload| (old.id, old.level, &old.name) == (now.id, now.level, &now.name);
            if !before.remove(&now.path).is_some_and(is_same) {
                let event = event(now, format!("is batch, at level {level}"));
                events.push(Event { evidence: now.source.describe(rules), ..event });
            }
        }
        events.extend(before.into_values().map(|old| event(old, "has ended, or is online".into())));
        events
    }
}

fn event(Workload { path, name, pod, .. }: &Workload, what: String) -> Event {
    let kind = if pod.is_some() { "pod" } else { "container" };
    let subject = name.as_ref().map_or("it".into(), |name| format!("the {kind} {name}"));
    Event { name: name.clone(), ..Event::state(format!("{subject} {what}")).about(path) }
}

#[cfg(test)]
mod tests {
    use colo_common::units::Level;

    use super::*;
    use crate::model::Source;

    #[test]
    fn each_change_of_class_or_level_is_told_once() {
        let at = |level| {
            let (name, source) = (Some("ci-7".into()), Source::Rule { index: 0 });
            let workload = Workload {
                path: "a".into(),
                id: Some(1),
                name,
                pod: None,
                level: Level::new(level),
                source,
                options: <_>::default(),
            };
            Inventory { workloads: vec![workload], ..Inventory::default() }
        };
        let rules = crate::config::Config::parse("\n\n\n[[workload]]\ncgroup = 'a'\nlevel = 2")
            .unwrap()
            .workloads;
        let told = |from, to| {
            at(to).changes_since(&at(from), &rules).iter().map(Event::summary).collect::<String>()
        };
        assert_eq!(told(0, 2), "a: the container ci-7 is batch, at level 2 (the rule on line 4)");
        assert_eq!(told(1, 2), told(0, 2));
        assert_eq!(told(2, 0), "a: the container ci-7 has ended, or is online");
        assert_eq!(told(2, 2) + &told(0, 0), "");
    }
}
