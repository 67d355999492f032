//! Which node suits a batch pod best.
//!
//! A node's cost is its fill plus its crowding:
//! - fill, 0 to 1: the share of its batch CPU or memory, whichever is greater, that would be booked;
//! - crowding, 0 to 2: `2 c / (c + own)`, where `own` is the pod's dominant intensity and `c` is the
//!   sum over the node's pods, of any class, that have the same dominant kind. One equal rival so
//!   costs as much as a full node.
//!
//! The cheapest node alone scores 10, and the rest 9 down to 0. The scheduler never says which it
//! chose, but with a single winner that is known, and the pod counts there at once.

use std::time::Instant;

use colo_common::cluster::{Amounts, Pod};

use super::Scored;
use crate::cache::{Character, Cluster, NodeRecord, weight};

const BEST: u8 = 10;

pub(super) fn run<'a>(
    cluster: &mut Cluster,
    pod: &Pod,
    names: &[&'a str],
    now: Instant,
) -> Vec<Scored<'a>> {
    let mut scores: Vec<_> = names.iter().map(|host| Scored { host, score: 0 }).collect();
    if !pod.is_batch() {
        return scores;
    }
    cluster.unguess(pod);
    let costs = costs(cluster, pod, names);
    let Some((winner, least)) = cheapest(&costs) else { return scores };
    let range = costs.iter().map(|(_, cost)| cost - least).fold(f64::EPSILON, f64::max);
    for (at, cost) in costs {
        #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "0 to 9")]
        let behind = ((cost - least) / range * f64::from(BEST - 1)).round() as u8;
        scores[at].score = BEST - 1 - behind;
    }
    scores[winner].score = BEST;
    cluster.guess(pod, names[winner], now);
    scores
}

/// The node that would score 10.
pub(super) fn best<'a>(cluster: &Cluster, pod: &Pod, names: &[&'a str]) -> Option<&'a str> {
    cheapest(&costs(cluster, pod, names)).map(|(at, _)| names[at])
}

fn cheapest(costs: &[(usize, f64)]) -> Option<(usize, f64)> {
    costs.iter().copied().min_by(|a, b| a.1.total_cmp(&b.1))
}

/// Of each node that is known, by its place in `names`.
fn costs(cluster: &Cluster, pod: &Pod, names: &[&str]) -> Vec<(usize, f64)> {
    let (asks, character) = (weight(pod), cluster.apps.character_of(&pod.application()));
    let nodes = cluster.find_nodes(names).into_iter().enumerate();
    nodes.filter_map(|(at, node)| Some((at, cost(cluster, node?, asks, character)?))).collect()
}

fn cost(
    cluster: &Cluster,
    node: &NodeRecord,
    asks: Amounts,
    own: Option<Character>,
) -> Option<f64> {
    let offered = node.object.as_ref()?.offered;
    let booked = asks + node.residents.iter().map(|pod| pod.batch).sum();
    let share = |booked: u64, offered: u64| (booked as f64 / offered.max(1) as f64).min(1.0);
    let fill = share(booked.cpu, offered.cpu).max(share(booked.memory, offered.memory));
    let crowding = own.map_or(0.0, |own| {
        let others = node.residents.iter().filter_map(|pod| cluster.apps.character(pod.app));
        let rivals: f64 = others.filter(|it| it.kind == own.kind).map(|it| it.strength).sum();
        2.0 * rivals / (rivals + own.strength)
    });
    Some(fill + crowding)
}
