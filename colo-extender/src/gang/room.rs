//! Whether a group fits now: by finding a placement, or by proving that there is none.

use std::{cmp::Reverse, collections::HashMap, sync::Arc};

use super::{
    needs::Needs,
    object::{Reason, Why},
    problem::{Class, Problem, Terms, Ties, chosen},
    shortage::{self, Objection},
    spread::Spread,
    unbound::would_take,
    verdict::Reach,
};

/// How many of the roomiest domains are tried, for members that affinity keeps together.
const DOMAINS_TRIED: usize = 16;

/// A node for each member, by UID.
pub type Plan = HashMap<Arc<str>, Arc<str>>;

#[derive(Clone, Debug, Default)]
pub struct Room {
    /// Empty if none was found, though one may exist.
    pub plan: Arc<Plan>,
    pub preempts: bool,
}

/// `reach` must leave out the nodes that are closed to a class.
pub fn find(
    problem: &Problem,
    reach: &Reach,
    may_preempt: bool,
    objection: Objection,
) -> Result<Room, Why> {
    let booked = problem.booked();
    let mut firm = booked.clone();
    let is_unknown = |class: &Class| {
        class.shape.is_opaque || (class.shape.has_volumes && class.members[0].feasible.is_empty())
    };
    if may_preempt && !problem.classes.iter().any(is_unknown) {
        let rivals = problem.sites.starved_rivals();
        for ((node, firm), booked) in problem.nodes.iter().zip(&mut firm).zip(&booked) {
            let victims = node.site.tenants.iter().filter(|it| problem.may_preempt(it));
            victims.for_each(|it| firm.remove(&it.needs));
            if firm != booked && would_take(&rivals, node.name, node.facts, [booked, firm]) {
                firm.clone_from(booked);
            }
        }
    }
    let start = Board::new(problem, booked, firm);
    start.refute(reach, objection)?;

    let mut best = Room::default();
    for reach in std::iter::once(reach.clone()).chain(start.narrowed(reach)) {
        match start.clone().fill(&reach) {
            Some(room) if !room.preempts => return Ok(room),
            Some(room) if !best.preempts => best = room,
            _ => {}
        }
    }
    Ok(best)
}

/// A node for each member that is needed, counting on the other pods that Colo has placed to end.
pub fn eventually(problem: &Problem, reach: &Reach) -> Option<Arc<Plan>> {
    let booked = Vec::from_iter(problem.nodes.iter().map(|node| node.site.booked.clone()));
    let mut firm = booked.clone();
    for (node, firm) in problem.nodes.iter().zip(&mut firm) {
        node.site
            .tenants
            .iter()
            .filter(|tenant| problem.outlasts(tenant))
            .for_each(|tenant| firm.remove(&tenant.needs));
    }
    let start = Board { is_patient: true, ..Board::new(problem, booked, firm) };
    std::iter::once(reach.clone())
        .chain(start.narrowed(reach))
        .find_map(|reach| Some(start.clone().fill(&reach)?.plan))
}

#[derive(Clone)]
struct Board<'a> {
    problem: &'a Problem<'a>,
    /// By node.
    booked: Vec<Needs>,
    /// The part of that which cannot be preempted.
    firm: Vec<Needs>,
    /// By key and domain: the different ties of the pods there.
    present: Vec<Vec<Vec<Ties>>>,
    /// By class: whether a pod that it could follow has a node.
    has_target: Vec<bool>,
    spreads: Vec<Spread<'a>>,
    /// Whether what is not firm ends by itself, in place of being preempted.
    is_patient: bool,
}

impl<'a> Board<'a> {
    fn new(problem: &'a Problem<'a>, booked: Vec<Needs>, firm: Vec<Needs>) -> Self {
        let present = problem.keys.iter().map(|key| vec![Vec::new(); key.domains]).collect();
        let has_target = vec![false; problem.classes.len()];
        let mut board = Self {
            problem,
            booked,
            firm,
            present,
            has_target,
            spreads: Spread::all(problem),
            is_patient: false,
        };
        problem.fixed.iter().for_each(|it| board.note(it.ties, it.node));
        board
    }

    fn note(&mut self, ties: Ties, node: usize) {
        for (key, present) in self.problem.keys.iter().zip(&mut self.present) {
            let Some(there) = key.domain[node].map(|domain| &mut present[domain]) else { continue };
            if !there.contains(&ties) {
                there.push(ties);
                for (class, has_target) in self.problem.classes.iter().zip(&mut self.has_target) {
                    *has_target |= class.ties.near & key.terms != 0 && ties.supports(class.ties);
                }
            }
        }
    }

    /// How many of the class the node's resources would hold.
    fn holds(&self, class: &Class, node: usize, preempting: bool) -> usize {
        let booked = if preempting && (self.is_patient || !class.shape.never_preempts) {
            &self.firm
        } else {
            &self.booked
        };
        let times =
            class.shape.needs.times_in(&self.problem.nodes[node].facts.offered, &booked[node]);
        times.min(class.members.len())
    }

    /// Fails if even the most hopeful count falls short.
    fn refute(&self, reach: &Reach, objection: Objection) -> Result<(), Why> {
        let problem = self.problem;
        let (mut most, mut short) = (0, Vec::new());
        for (at, class) in problem.classes.iter().enumerate() {
            let roomy: Vec<_> =
                chosen(&reach[at]).filter(|&it| self.holds(class, it, true) > 0).collect();
            let by_room = roomy.iter().map(|&node| self.holds(class, node, true)).sum();
            let apart = problem.keys_of(class.ties.conflicts(class.ties));
            let by_domains = apart
                .filter(|(_, key)| roomy.iter().all(|&node| key.domain[node].is_some()))
                .map(|(_, key)| chosen(&key.cover(roomy.iter().copied())).count());
            let fit = by_domains.fold(class.members.len().min(by_room), usize::min);
            short.extend((fit < class.members.len()).then_some(at));
            most += fit;
        }
        let need = problem.need;
        if let Some(&at) = short.first().filter(|_| most < need) {
            let class = &problem.classes[at];
            let booked = if class.shape.never_preempts { &self.booked } else { &self.firm };
            let cause =
                shortage::of_class(problem, class, (&reach[at], booked), need - most, objection);
            let pods = problem.names(short);
            return Err(Reason::NoRoom.because(format!(
                "needs {need} more placed, and has no room for {pods}: {cause}"
            )));
        }
        if most == need && short.is_empty() {
            let (wanted, free) = self.totals(reach);
            if wanted.exceeds(&free) {
                let (pods, cause) =
                    (problem.names(0..reach.len()), shortage::in_total(problem, &wanted, &free));
                return Err(
                    Reason::NoRoom.because(format!("has no room for {pods} together: {cause}"))
                );
            }
        }
        Ok(())
    }

    /// What all members want, and what the nodes that any of them may use have free.
    fn totals(&self, reach: &Reach) -> (Needs, Needs) {
        let (mut wanted, mut free) = (Needs::default(), Needs::default());
        for class in &self.problem.classes {
            class.members.iter().for_each(|_| wanted.add(&class.shape.needs));
        }
        for (at, node) in self.problem.nodes.iter().enumerate() {
            if reach.iter().any(|nodes| nodes[at]) {
                let mut left = node.facts.offered.clone();
                left.remove(&self.firm[at]);
                free.add(&left);
            }
        }
        (wanted, free)
    }

    /// The first pod decides the domain of those that follow it, so each is worth a try.
    fn narrowed(&self, reach: &Reach) -> impl Iterator<Item = Reach> {
        let classes = &self.problem.classes;
        let near: Terms = classes.iter().fold(0, |all, it| all | it.ties.near);
        let is_tied = move |class: &Class| class.ties.near | class.ties.matches & near != 0;
        let mut domains: Vec<_> =
            self.problem.keys_of(near).flat_map(|it| it.1.partition()).collect();
        domains.sort_by_cached_key(|nodes| {
            let fit = classes.iter().zip(reach).filter(|it| is_tied(it.0)).map(|(class, open)| {
                let open = nodes.iter().filter(|&&node| open[node]);
                open.map(|&node| self.holds(class, node, true)).sum::<usize>()
            });
            Reverse(fit.min())
        });
        domains.into_iter().take(DOMAINS_TRIED).map(move |nodes| {
            let mut narrow = reach.clone();
            for (_, open) in classes.iter().zip(&mut narrow).filter(|it| is_tied(it.0)) {
                let all = std::mem::replace(open, vec![false; self.booked.len()]);
                nodes.iter().for_each(|&node| open[node] = all[node]);
            }
            narrow
        })
    }

    /// First fit, the most constrained class first, and preempting only for what is then left.
    fn fill(mut self, reach: &Reach) -> Option<Room> {
        let problem = self.problem;
        let mut order: Vec<_> = (0..reach.len()).collect();
        order.sort_by_cached_key(|&at| {
            let class = &problem.classes[at];
            let needs = &class.shape.needs;
            let larger = problem.classes.iter().filter(|it| it.shape.needs.exceeds(needs)).count();
            (!class.shape.never_preempts, chosen(&reach[at]).count(), larger)
        });
        let (mut plan, mut placed) = (Plan::new(), vec![0; reach.len()]);
        for preempts in [false, true] {
            let mut before = None;
            while before.replace(plan.len()) != Some(plan.len()) {
                for &at in &order {
                    let class = &problem.classes[at];
                    for node in chosen(&reach[at]) {
                        while placed[at] < class.members.len() && self.take(at, node, preempts) {
                            let member = class.members[placed[at]];
                            plan.insert(member.uid.clone(), problem.nodes[node].name.clone());
                            placed[at] += 1;
                            if plan.len() == problem.need {
                                return Some(Room { plan: plan.into(), preempts });
                            }
                        }
                    }
                }
            }
        }
        None
    }

    /// Puts one of the class on the node, if the scheduler would.
    fn take(&mut self, at: usize, node: usize, preempting: bool) -> bool {
        let class = &self.problem.classes[at];
        let ties = class.ties;
        let is_first = !self.has_target[at] && ties.supports(ties);
        let agrees = self.problem.keys.iter().zip(&self.present).all(|(key, present)| {
            let follows = ties.near & key.terms != 0;
            let Some(there) = key.domain[node].map(|domain| &present[domain]) else {
                return !follows;
            };
            there.iter().all(|it| it.conflicts(ties) & key.terms == 0)
                && (!follows || is_first || there.iter().any(|it| it.supports(ties)))
        });
        let fits = agrees
            && self.holds(class, node, preempting) > 0
            && self.spreads.iter().all(|spread| spread.allows(at, node));
        if fits {
            self.spreads.iter_mut().for_each(|spread| spread.add(at, node));
            self.booked[node].add(&class.shape.needs);
            self.firm[node].add(&class.shape.needs);
            self.note(ties, node);
        }
        fits
    }
}
