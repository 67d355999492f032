//! Says what keeps members from a node: the resource and the amount, a taint, or a closed node.

use std::{cmp::Reverse, collections::BTreeMap};

use colo_common::{cluster::names, units::format_bytes};

use super::{
    needs::Needs,
    problem::{Class, Problem, chosen},
};

/// How many causes of one kind are named.
const MAX_NAMED: usize = 3;

/// Why a node takes no batch pod, by its name.
pub type Objection<'a> = &'a dyn Fn(&str) -> Option<&'static str>;

/// For a class that the group is `missing` members of. `open` has the nodes that it may use, and
/// `booked` what it cannot have of each.
pub fn of_class(
    problem: &Problem,
    class: &Class,
    (open, booked): (&[bool], &[Needs]),
    missing: usize,
    objection: Objection,
) -> String {
    let (shape, count) = (class.shape, class.members.len() as u64);
    let lacks = shape.resources.iter().filter_map(|resource| {
        let asked = shape.needs.amount(resource);
        let fit = |node: usize| {
            let offered = problem.nodes[node].facts.offered.amount(resource);
            (offered.saturating_sub(booked[node].amount(resource)) / asked).min(count)
        };
        let short = count.saturating_sub(chosen(open).map(fit).sum()).min(missing as u64);
        (short > 0 && open.contains(&true)).then(|| lack(resource, asked.saturating_mul(short)))
    });
    let mut causes: Vec<_> = lacks.collect();

    let roomy = problem.nodes.iter().zip(booked).filter(|(node, booked)| {
        shape.selects(node.name, node.facts)
            && shape.needs.times_in(&node.facts.offered, booked) > 0
    });
    causes.extend(tally(roomy.filter_map(|(node, _)| {
        let taint = shape
            .untolerated(node.facts)
            .map(|it| format!("it does not tolerate the taint {}", it.key));
        taint.or_else(|| objection(node.name).filter(|_| shape.is_batch).map(Into::into))
    })));
    if chosen(open)
        .any(|node| problem.sites.takes_held(problem.nodes[node].name, shape, Some(problem.key())))
    {
        causes.push("room is saved for another group".into());
    }
    if causes.is_empty() {
        causes.push("too few nodes have all that it requests, and suit its affinity".into());
    }
    let mut tenants = chosen(open).flat_map(|node| &problem.nodes[node].site.tenants);
    if tenants.any(|tenant| problem.spares(tenant)) {
        causes.push("it does not preempt pods that another scheduler would put back".into());
    }
    causes.join("; ")
}

/// What `minResources` lacks of the usual resources, after a colon.
pub fn of_minimum(unplaced: &Needs) -> String {
    let usual = ["cpu", "memory", names::BATCH_CPU, names::BATCH_MEMORY]
        .into_iter()
        .filter(|resource| unplaced.amount(resource) > 0);
    let lacks = Vec::from_iter(usual.map(|resource| lack(resource, unplaced.amount(resource))));
    if lacks.is_empty() { String::new() } else { format!(": {}", lacks.join("; ")) }
}

/// For members that each fit, but not all at once.
pub fn in_total(problem: &Problem, wanted: &Needs, free: &Needs) -> String {
    let resources = problem.classes.iter().flat_map(|class| &class.shape.resources);
    let short = resources.map(|it| (it, wanted.amount(it).saturating_sub(free.amount(it))));
    let short: BTreeMap<_, _> = short.filter(|(_, amount)| *amount > 0).collect();
    Vec::from_iter(short.into_iter().map(|(resource, amount)| lack(resource, amount))).join("; ")
}

/// For a class that no node suits.
pub fn of_unsuited(problem: &Problem, class: &Class) -> String {
    let selected = problem.nodes.iter().filter(|it| class.shape.selects(it.name, it.facts));
    let taints = selected.filter_map(|node| class.shape.untolerated(node.facts));
    match tally(taints.map(|it| format!("it does not tolerate the taint {}", it.key))) {
        none if none.is_empty() => "no node matches the node selector and node affinity".into(),
        causes => causes.join("; "),
    }
}

fn lack(resource: &str, amount: u64) -> String {
    let is_size = ["memory", "storage", "hugepages"].iter().any(|it| resource.contains(it));
    let amount = match resource {
        "cpu" | names::BATCH_CPU => format!("{amount}m"),
        _ if is_size => format_bytes(amount),
        _ => amount.to_string(),
    };
    format!("it lacks {amount} of {resource}")
}

/// Takes one cause a node, and gives the commonest.
fn tally(causes: impl Iterator<Item = String>) -> Vec<String> {
    let mut counts = BTreeMap::<_, usize>::new();
    causes.for_each(|cause| *counts.entry(cause).or_default() += 1);
    let mut counts = Vec::from_iter(counts);
    counts.sort_by_key(|(_, count)| Reverse(*count));
    let line =
        |(cause, count)| format!("on {count} node{}, {cause}", if count == 1 { "" } else { "s" });
    counts.into_iter().take(MAX_NAMED).map(line).collect()
}
