//! What a member of a pod group needs beyond the scheduler `colo`.

use colo_common::cluster::{Pod, names};
use serde_json::{Value, json};

use super::Object;

/// Holds back a member that has required pod affinity. Tried before the pod that it needs has a
/// node, it would be rejected, and the scheduler does not try again for a mere reservation.
pub fn gate(pod: &Pod, spec: &mut Object) {
    let affinity = pod.spec.affinity.as_ref().and_then(|it| it.pod_affinity.as_ref());
    let terms =
        affinity.and_then(|it| it.required_during_scheduling_ignored_during_execution.as_ref());
    let is_gated = pod.spec.scheduling_gates.iter().any(|it| it.name == names::GATE);
    if is_gated || terms.is_none_or(Vec::is_empty) {
        return;
    }
    if let Value::Array(gates) = spec.entry("schedulingGates").or_insert_with(|| json!([])) {
        gates.push(json!({"name": names::GATE}));
    }
}
