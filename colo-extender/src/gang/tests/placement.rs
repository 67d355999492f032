//! The early check and the search for room, against trying every order and every node.

use std::{cell::Cell, collections::HashSet};

use proptest::{collection::vec, option, prelude::*, test_runner::TestRunner};
use serde_json::{Value, json};

use super::{Standing, World, member, on, outsider};
use crate::{cache::testing::seeded, gang::object::Reason};

const ROLES: u8 = 3;

#[derive(Clone, Debug)]
struct Case {
    /// The zone, and the CPUs.
    nodes: Vec<(Option<u8>, usize)>,
    members: Vec<Kind>,
    /// With its node, and whether it is a member.
    bound: Vec<(Kind, usize, bool)>,
    need: usize,
}

#[derive(Clone, Debug)]
struct Kind {
    role: u8,
    zone: Option<u8>,
    near: Vec<Rule>,
    far: Vec<Rule>,
}

#[derive(Clone, Copy, Debug)]
struct Rule {
    /// As bits.
    roles: u8,
    by_zone: bool,
}

fn kinds() -> impl Strategy<Value = Kind> {
    let rule =
        || (1..1_u8 << ROLES, any::<bool>()).prop_map(|(roles, by_zone)| Rule { roles, by_zone });
    let rules = || prop_oneof![3 => vec(rule(), 0), 3 => vec(rule(), 1), 1 => vec(rule(), 2)];
    (0..ROLES, option::weighted(0.15, 0..2_u8), rules(), rules())
        .prop_map(|(role, zone, near, far)| Kind { role, zone, near, far })
}

fn cases() -> impl Strategy<Value = Case> {
    let nodes = vec((option::weighted(0.9, 0..2_u8), 1..5_usize), 1..5);
    let bound = vec((kinds(), 0..4_usize, any::<bool>()), 0..3);
    (nodes, vec((kinds(), 1..4_usize), 2..4), bound, 0..4_usize).prop_map(
        |(nodes, kinds, mut bound, spare)| {
            let members = kinds.into_iter().flat_map(|(kind, count)| vec![kind; count]);
            let members: Vec<_> = members.take(5).collect();
            for (kind, node, is_member) in &mut bound {
                *node %= nodes.len();
                kind.far.retain(|_| *is_member);
            }
            let need = members.len().saturating_sub(spare.saturating_sub(1)).max(2);
            Case { nodes, members, bound, need }
        },
    )
}

impl Rule {
    fn matches(self, pod: &Kind) -> bool {
        self.roles >> pod.role & 1 == 1
    }

    fn json(self) -> Value {
        let roles = (0..ROLES).filter(|role| self.roles >> role & 1 == 1);
        let roles: Vec<_> = roles.map(|it| it.to_string()).collect();
        json!({
            "labelSelector": {"matchExpressions": [{"key": "role", "operator": "In", "values": roles}]},
            "topologyKey": if self.by_zone { "zone" } else { "host" },
        })
    }
}

impl Kind {
    fn dress(&self, mut pod: Value) -> Value {
        let required = |rules: &[Rule]| {
            let terms: Vec<_> = rules.iter().map(|it| it.json()).collect();
            json!({"requiredDuringSchedulingIgnoredDuringExecution": terms})
        };
        pod["metadata"]["labels"]["role"] = self.role.to_string().into();
        pod["spec"]["affinity"] =
            json!({"podAffinity": required(&self.near), "podAntiAffinity": required(&self.far)});
        if let Some(zone) = self.zone {
            pod["spec"]["nodeSelector"] = json!({"zone": zone.to_string()});
        }
        pod
    }
}

impl Case {
    fn standing(&self) -> Standing {
        let mut world = World::new();
        for (at, (zone, cpus)) in self.nodes.iter().enumerate() {
            let mut labels = json!({"host": at.to_string()});
            zone.iter().for_each(|zone| labels["zone"] = zone.to_string().into());
            world.node(&at.to_string(), labels, *cpus);
        }
        for (at, (kind, node, is_member)) in self.bound.iter().enumerate() {
            let make = if *is_member { member } else { outsider };
            world.set(on(&node.to_string(), kind.dress(make(&format!("g-bound{at}")))));
        }
        for (at, kind) in self.members.iter().enumerate() {
            world.set(kind.dress(member(&format!("g-{at}"))));
        }
        world.group("g", self.need + self.bound.iter().filter(|it| it.2).count(), json!({}));
        world.standing("g")
    }

    fn domain(&self, rule: Rule, node: usize) -> Option<usize> {
        if rule.by_zone { self.nodes[node].0.map(usize::from) } else { Some(node) }
    }

    /// What the scheduler's own filters answer, with these pods placed.
    fn passes(&self, pod: &Kind, node: usize, placed: &[(&Kind, usize)]) -> bool {
        let shares = |rule, other| {
            self.domain(rule, node).is_some_and(|it| Some(it) == self.domain(rule, other))
        };
        let repels = |a: &Kind, b, at| a.far.iter().any(|it| it.matches(b) && shares(*it, at));
        let is_target = |other: &Kind| pod.near.iter().all(|it| it.matches(other));
        let targets = || placed.iter().filter(|it| is_target(it.0)).map(|it| it.1);
        let has_key = |at| move |rule: &Rule| self.domain(*rule, at).is_some();
        let is_first = is_target(pod) && !targets().any(|at| pod.near.iter().any(has_key(at)));
        pod.zone.is_none_or(|zone| self.nodes[node].0 == Some(zone))
            && !placed.iter().any(|&(other, at)| repels(pod, other, at) || repels(other, pod, at))
            && pod.near.iter().all(has_key(node))
            && (is_first || pod.near.iter().all(|rule| targets().any(|at| shares(*rule, at))))
    }

    /// Whether the scheduler could place enough members, each on a node that `may` allows it.
    fn can_run(&self, minds_room: bool, may: impl Fn(usize, usize) -> bool) -> bool {
        let mut states = HashSet::from([vec![None; self.members.len()]]);
        for _ in 0..self.need {
            for state in std::mem::take(&mut states) {
                let chosen = self.members.iter().zip(&state).filter_map(|(a, b)| Some((a, (*b)?)));
                let placed: Vec<_> =
                    self.bound.iter().map(|it| (&it.0, it.1)).chain(chosen).collect();
                for (node, (_, cpus)) in self.nodes.iter().enumerate() {
                    if minds_room && placed.iter().filter(|it| it.1 == node).count() >= *cpus {
                        continue;
                    }
                    for (at, pod) in self.members.iter().enumerate() {
                        if state[at].is_none() && may(at, node) && self.passes(pod, node, &placed) {
                            let mut next = state.clone();
                            next[at] = Some(node);
                            states.insert(next);
                        }
                    }
                }
            }
        }
        !states.is_empty()
    }
}

#[test]
fn no_group_that_could_run_is_rejected_and_every_plan_can_be_followed() {
    let [impossible, rejected, possible, planned] = [const { Cell::new(0) }; 4];
    let count = |tally: &Cell<u32>, is: bool| tally.set(tally.get() + u32::from(is));
    let mut runner = TestRunner::new(ProptestConfig { cases: 5000, ..seeded() });
    let outcome = runner.run(&cases(), |case| {
        let (holds, fits) = (case.can_run(false, |_, _| true), case.can_run(true, |_, _| true));
        count(&impossible, !holds);
        count(&possible, fits);
        match case.standing() {
            Standing::Barred(why) if why.reason == Reason::NoRoom => prop_assert!(!fits, "{why:?}"),
            Standing::Barred(why) => {
                prop_assert!(!holds, "{why:?}");
                count(&rejected, true);
            }
            Standing::Eligible(_, room) => {
                let is_planned = |at: usize, node: usize| {
                    room.plan.get(&*format!("g-{at}")).is_some_and(|it| **it == node.to_string())
                };
                prop_assert!(room.plan.is_empty() || case.can_run(true, is_planned), "{room:?}");
                count(&planned, !room.plan.is_empty());
            }
            other => prop_assert!(false, "{other:?}"),
        }
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));

    // A check that let everything through would pass the above.
    let [impossible, rejected, possible, planned] =
        [impossible, rejected, possible, planned].map(Cell::into_inner);
    println!("rejected {rejected} of {impossible}, planned {planned} of {possible}");
    assert!(impossible > 1000 && rejected * 10 > impossible * 8, "{rejected} of {impossible}");
    assert!(possible > 500 && planned * 10 > possible * 8, "{planned} of {possible}");
}
