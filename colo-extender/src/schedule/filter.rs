//! Which nodes may take a batch pod now. Any other pod passes wherever no room is saved.
//!
//! A reason holds no name or figure, so that the scheduler counts the nodes that share it.

use std::{borrow::Cow, collections::HashMap, time::Instant};

use colo_common::cluster::{Lending, Pod, Watermark};
use k8s_openapi::api::core::v1::Affinity;

use super::{Filtered, score};
use crate::cache::{self, Cluster, Health, NodeRecord};

/// The scheduler looks at every node until it has found at least this many that fit.
pub(super) const SMALLEST_SAMPLE: usize = 100;

/// Why the node takes no batch pod.
pub fn objection(node: Option<&NodeRecord>, now: Instant) -> Option<&'static str> {
    let Some(NodeRecord { object: Some(object), report, .. }) = node else {
        return Some("colo-extender has not seen the node yet");
    };
    object.mode.objection().or_else(|| {
        let Some(report) = report else {
            return Some("the node has no NodeReport (is colo-agent running there?)");
        };
        match &report.health {
            None => Some("the node's NodeReport cannot be read"),
            Some(_) if report.fresh_until <= now => {
                Some("the node's NodeReport is stale (is colo-agent running there?)")
            }
            Some(health) => complaint(health),
        }
    })
}

fn complaint(health: &Health) -> Option<&'static str> {
    Some(match (health.state, health.memory, health.cpu) {
        (Lending::Draining, ..) => "the node is draining its batch pods",
        (Lending::Observing | Lending::Restored, ..) => {
            "the node's agent is not lending (see its NodeReport)"
        }
        (_, Watermark::Eviction, _) => "the node is above its memory eviction watermark",
        (_, _, Watermark::Eviction) => "the node is above its CPU eviction watermark",
        (_, Watermark::Scheduling, _) => "the node is above its memory scheduling watermark",
        (_, _, Watermark::Scheduling) => "the node is above its CPU scheduling watermark",
        _ if health.interference => "the node's online work is suffering interference",
        _ => return None,
    })
}

pub(super) const STILL_READING: &str = "colo-extender is still reading the cluster";

pub(super) fn run<'a>(
    cluster: &mut Cluster,
    pod: &Pod,
    mut names: Vec<&'a str>,
    now: Instant,
) -> Filtered<'a> {
    if pod.is_batch() && cluster.unlisted().is_some() {
        return Filtered { error: STILL_READING, ..Filtered::default() };
    }
    let sampled = names.len() >= SMALLEST_SAMPLE;
    cluster.groups.note_feasible(pod, names.iter().copied(), false);
    let mut failed: HashMap<_, Cow<str>> = HashMap::from_iter(cluster.groups.restrict(pod, &names));
    if !failed.is_empty() {
        names.retain(|name| !failed.contains_key(name));
    }
    if !pod.is_batch() {
        return Filtered { node_names: names, failed_and_unresolvable_nodes: failed, error: "" };
    }
    cluster.unguess(pod);
    let (is_restricted, mut is_any_shunned) = (names.is_empty() && !failed.is_empty(), false);
    let mut nodes = cluster.find_nodes(&names).into_iter();
    names.retain(|name| {
        let node = nodes.next().flatten();
        let reason = objection(node, now);
        is_any_shunned |= node.and_then(|it| it.object.as_ref()).is_some_and(|it| it.is_shunned);
        failed.extend(reason.map(|reason| (*name, reason.into())));
        reason.is_none()
    });

    // The score would decide alone, so the scheduler is spared a call and all its own scoring.
    if sampled && !is_any_shunned && !has_preferences(pod) {
        names = score::best(cluster, pod, &names).map_or(names, |best| vec![best]);
    }

    let uid = cache::uid(pod);
    if let [first, others @ ..] = names.as_slice() {
        cluster.waiting.forget(uid);
        cluster.passed(pod, now);
        // With one node left, no score is asked for.
        if others.is_empty() {
            cluster.guess(pod, first, now);
        }
    } else if !is_restricted {
        cluster.waiting.rejected(pod, now);
        if sampled && cluster.nodes.values().any(|node| objection(Some(node), now).is_none()) {
            cluster.waiting.resample(uid);
        }
    }
    Filtered { node_names: names, failed_and_unresolvable_nodes: failed, error: "" }
}

/// Whether the scheduler has a score for it that outweighs ours.
fn has_preferences(pod: &Pod) -> bool {
    let spread = &pod.spec.topology_spread_constraints;
    let prefers = pod.spec.affinity.as_deref().is_some_and(|it| {
        let Affinity { node_affinity: node, pod_affinity: near, pod_anti_affinity: far } = it;
        node.iter().any(|it| it.preferred_during_scheduling_ignored_during_execution.is_some())
            || near
                .iter()
                .any(|it| it.preferred_during_scheduling_ignored_during_execution.is_some())
            || far
                .iter()
                .any(|it| it.preferred_during_scheduling_ignored_during_execution.is_some())
    });
    prefers || spread.iter().any(|it| it.when_unsatisfiable == "ScheduleAnyway")
}
