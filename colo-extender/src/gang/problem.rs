//! Placing a group, reduced to numbers: kinds of member, terms as bits, and domains as indices.

use std::{collections::HashMap, sync::Arc};

use super::{
    group::{Group, Key, Member},
    needs::Needs,
    object::some_of,
    shape::{Seen, Shape, Term},
    sites::{NodeInfo, Site, Sites, Tenant},
};

/// A set of terms.
pub type Terms = u128;
/// Of terms, and of classes.
const LIMIT: usize = Terms::BITS as usize;

pub struct Problem<'a> {
    pub nodes: Vec<Place<'a>>,
    pub keys: Vec<Topology<'a>>,
    pub classes: Vec<Class<'a>>,
    /// The bound pods, in the group or not, that a term concerns.
    pub fixed: Vec<Fixed>,
    /// How many more members must be placed.
    pub need: usize,
    pub sites: &'a Sites,
    group: &'a Group,
    /// The priority that its members may preempt with, and whether they are batch.
    preemptor: Option<(i32, bool)>,
}

pub struct Place<'a> {
    pub name: &'a Arc<str>,
    pub site: &'a Site,
    pub facts: &'a NodeInfo,
}

/// One topology key.
pub struct Topology<'a> {
    pub name: &'a str,
    /// The terms that have it.
    pub terms: Terms,
    /// By node.
    pub domain: Vec<Option<usize>>,
    pub domains: usize,
}

/// How a pod stands to the terms.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Ties {
    pub matches: Terms,
    pub near: Terms,
    pub far: Terms,
}

/// Pending members that are interchangeable.
pub struct Class<'a> {
    pub shape: &'a Shape,
    pub ties: Ties,
    pub members: Vec<&'a Member>,
    /// By node: whether its selector, node affinity and tolerations allow it.
    pub suits: Vec<bool>,
}

pub struct Fixed {
    pub node: usize,
    pub ties: Ties,
    /// It is being deleted, or a member could preempt it.
    pub may_go: bool,
}

impl Ties {
    /// The terms that keep the two apart, whichever carries them.
    pub fn conflicts(self, other: Self) -> Terms {
        self.far & other.matches | other.far & self.matches
    }

    /// The scheduler counts only a pod that matches all of another's affinity terms.
    pub fn supports(self, other: Self) -> bool {
        other.near != 0 && other.near & !self.matches == 0
    }
}

impl<'a> Problem<'a> {
    /// `None` if it has too many terms or classes.
    pub fn of(group: &'a Group, need: usize, sites: &'a Sites) -> Option<Self> {
        let home = &*group.key.namespace;
        let place =
            |(name, site): (_, &'a Site)| Some(Place { name, site, facts: site.facts.as_ref()? });
        let nodes: Vec<_> = sites.nodes.iter().filter_map(place).collect();

        let mut terms: Vec<&Term> = Vec::new();
        let mut carried: HashMap<*const Shape, Ties> = HashMap::new();
        for shape in group.shapes() {
            let near = intern(&mut terms, &shape.affinity)?;
            let far = intern(&mut terms, &shape.anti_affinity)?;
            carried.insert(shape, Ties { matches: 0, near, far });
        }
        let ties = |seen: Seen, shape: Option<&Shape>| {
            let bits = terms.iter().enumerate().filter(|(_, term)| seen.matches(term, home));
            let matches = bits.fold(0, |all, (at, _)| all | 1 << at);
            let carried = shape.and_then(|it| carried.get(&std::ptr::from_ref(it)));
            Ties { matches, ..carried.copied().unwrap_or_default() }
        };

        let mut classes: Vec<Class> = Vec::new();
        for member in group.candidates() {
            let shape = &*member.pod.shape;
            let ties = ties(sites.seen(home, &member.pod.labels), Some(shape));
            match classes.iter().position(|it| {
                std::ptr::eq(it.shape, shape)
                    && it.ties == ties
                    && it.members[0].feasible == member.feasible
            }) {
                Some(at) => classes[at].members.push(member),
                None if classes.len() == LIMIT => return None,
                None => {
                    let is_feasible =
                        |node: &str| member.feasible.is_empty() || member.feasible.contains(node);
                    let suits = nodes
                        .iter()
                        .map(|node| shape.suits(node.name, node.facts) && is_feasible(node.name))
                        .collect();
                    classes.push(Class { shape, ties, members: vec![member], suits });
                }
            }
        }

        let keys = topologies(&terms, &nodes);
        let preemptors = classes.iter().map(|it| it.shape).filter(|it| !it.never_preempts);
        let preemptor = preemptors.map(|it| (it.priority, it.is_batch)).max();
        let mut problem =
            Self { nodes, keys, classes, fixed: Vec::new(), need, sites, group, preemptor };
        for (node, place) in problem.nodes.iter().enumerate().filter(|_| !terms.is_empty()) {
            for tenant in &place.site.tenants {
                let shape = group.members.get(&tenant.uid).map(|it| &*it.pod.shape);
                let ties = ties(sites.seen_tenant(tenant), shape);
                if ties.matches | ties.far != 0 {
                    let may_go = tenant.is_leaving || problem.may_preempt(tenant);
                    problem.fixed.push(Fixed { node, ties, may_go });
                }
            }
        }
        Some(problem)
    }

    pub fn key(&self) -> &Key {
        &self.group.key
    }

    pub fn namespace(&self) -> &str {
        &self.group.key.namespace
    }

    /// By node: what is booked there, or saved for other groups.
    pub fn booked(&self) -> Vec<Needs> {
        let priority = self.group.priority().unwrap_or(0);
        let booked = self.nodes.iter().map(|node| {
            let mut booked = self.sites.held(node.name, Some(self.key()), priority);
            booked.add(&node.site.booked);
            booked
        });
        booked.collect()
    }

    /// Whether the tenant's room would pass to this group, if it were saved for it.
    pub fn outlasts(&self, tenant: &Tenant) -> bool {
        (tenant.is_ours || tenant.is_leaving) && !self.group.members.contains_key(&tenant.uid)
    }

    pub fn may_preempt(&self, tenant: &Tenant) -> bool {
        self.preemptor.is_some_and(|(priority, is_batch)| {
            tenant.yields_to(priority, is_batch) && !self.group.members.contains_key(&tenant.uid)
        })
    }

    /// Whether the tenant is spared only because its replacement would take the room again.
    pub fn spares(&self, tenant: &Tenant) -> bool {
        self.preemptor.is_some_and(|(priority, is_batch)| {
            !is_batch && tenant.priority < priority && tenant.would_come_back()
        })
    }

    /// The keys of these terms, with their indices.
    pub fn keys_of(&self, terms: Terms) -> impl Iterator<Item = (usize, &Topology<'a>)> {
        self.keys.iter().enumerate().filter(move |(_, key)| key.terms & terms != 0)
    }

    /// Some of the members of these classes, for a message.
    pub fn names(&self, classes: impl IntoIterator<Item = usize>) -> String {
        let members = classes.into_iter().flat_map(|at| &self.classes[at].members);
        some_of(members.map(|it| it.name.as_str()))
    }
}

fn intern<'a>(known: &mut Vec<&'a Term>, terms: &'a [Term]) -> Option<Terms> {
    terms.iter().try_fold(0, |all, term| {
        let at = known.iter().position(|it| *it == term).unwrap_or_else(|| {
            known.push(term);
            known.len() - 1
        });
        (at < LIMIT).then(|| all | 1 << at)
    })
}

fn topologies<'a>(terms: &[&'a Term], nodes: &[Place]) -> Vec<Topology<'a>> {
    let mut keys: Vec<Topology> = Vec::new();
    for (at, term) in terms.iter().enumerate() {
        let name = term.topology_key.as_str();
        if let Some(key) = keys.iter_mut().find(|it| it.name == name) {
            key.terms |= 1 << at;
            continue;
        }
        let mut values = HashMap::new();
        let domain = nodes.iter().map(|node| {
            let next = values.len();
            Some(*values.entry(node.facts.labels.get(name)?).or_insert(next))
        });
        let domain = domain.collect();
        keys.push(Topology { name, terms: 1 << at, domain, domains: values.len() });
    }
    keys
}

impl Topology<'_> {
    /// By domain: whether any of these nodes is in it.
    pub fn cover(&self, nodes: impl IntoIterator<Item = usize>) -> Vec<bool> {
        let mut covered = vec![false; self.domains];
        nodes.into_iter().filter_map(|node| self.domain[node]).for_each(|it| covered[it] = true);
        covered
    }

    pub fn is_covered(&self, cover: &[bool], node: usize) -> bool {
        self.domain[node].is_some_and(|domain| cover[domain])
    }

    /// The nodes of each domain.
    pub fn partition(&self) -> Vec<Vec<usize>> {
        let mut parts = vec![Vec::new(); self.domains];
        for (node, domain) in self.domain.iter().enumerate() {
            domain.iter().for_each(|&domain| parts[domain].push(node));
        }
        parts
    }

    /// Whether two nodes in one of its domains are always in one of `other`'s.
    pub fn refines(&self, other: &Self) -> bool {
        let mut outer = vec![None; self.domains];
        self.domain.iter().zip(&other.domain).all(|pair| match pair {
            (None, _) => true,
            (Some(_), None) => false,
            (Some(inner), Some(domain)) => outer[*inner].get_or_insert(*domain) == domain,
        })
    }
}

/// The indices that hold `true`.
pub fn chosen(flags: &[bool]) -> impl Iterator<Item = usize> {
    flags.iter().enumerate().filter_map(|(at, flag)| flag.then_some(at))
}
