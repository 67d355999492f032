//! Where a pod may preempt. A batch pod: only on a node that would then take it, and only batch
//! pods. A member of a group: only in an attempt that can then succeed.
//!
//! The filter cannot see to this. It hears only of nodes that have room, and of none if all are full.

use std::{collections::HashMap, time::Instant};

use colo_common::cluster::Pod;
use serde::{Deserialize, Serialize};

use super::objection;
use crate::{cache::Cluster, gang::PreemptionScope};

/// By node.
pub(super) type Plans = HashMap<String, Victims>;

#[derive(Deserialize, Serialize)]
pub(super) struct Victims {
    #[serde(rename = "Pods")]
    pods: Vec<Victim>,
    #[serde(rename = "NumPDBViolations", default)]
    broken_budgets: i64,
}

#[derive(Deserialize, Serialize)]
struct Victim {
    #[serde(rename = "UID")]
    uid: String,
}

pub(super) fn run(cluster: &mut Cluster, pod: &Pod, mut plans: Plans, now: Instant) -> Plans {
    if pod.is_batch() {
        plans.retain(|node, victims| {
            objection(cluster.nodes.get(node.as_str()), now).is_none()
                && victims.pods.iter().all(|victim| cluster.is_batch(&victim.uid))
        });
    }
    cluster.groups.note_feasible(pod, plans.keys().map(String::as_str), true);
    let is_member_too_soon = pod.group().is_some() && cluster.unlisted().is_some();
    cluster.ask_groups(now, |groups, at| {
        let scope =
            if is_member_too_soon { PreemptionScope::Nowhere } else { groups.preempt(pod, at) };
        plans.retain(|node, victims| {
            let proposed = victims.pods.drain(..).map(|victim| victim.uid).collect();
            let allowed =
                (scope != PreemptionScope::Nowhere).then(|| groups.victims(pod, node, proposed));
            let Some(allowed) = allowed.flatten() else { return false };
            victims.pods.extend(allowed.into_iter().map(|uid| Victim { uid }));
            true
        });
        if let PreemptionScope::Rather(node) = scope
            && plans.contains_key(&*node)
        {
            plans.retain(|name, _| *name == *node);
        }
    });
    if pod.is_batch() && pod.group().is_none() && !plans.is_empty() {
        cluster.waiting.preempted(pod, now);
    }
    plans
}
