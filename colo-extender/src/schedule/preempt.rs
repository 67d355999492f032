//! Where a batch pod may preempt: only on a node that would then take it, and only batch pods.
//!
//! The filter cannot see to this. It hears only of nodes that have room, and of none if all are full.

use std::{collections::HashMap, time::Instant};

use colo_common::cluster::Pod;
use serde::{Deserialize, Serialize};

use super::objection;
use crate::cache::Cluster;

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

pub(super) fn run(cluster: &Cluster, pod: &Pod, mut plans: Plans, now: Instant) -> Plans {
    if pod.is_batch() {
        plans.retain(|node, victims| {
            objection(cluster.nodes.get(node.as_str()), now).is_none()
                && victims.pods.iter().all(|victim| cluster.is_batch(&victim.uid))
        });
    }
    plans
}
