//! What a member of a pod group needs beyond the scheduler `colo`.

use colo_common::cluster::{Pod, names};
use serde_json::{Value, json};

use super::{Object, marks::Gang};
use crate::gang::roles;

/// Holds a member back until its group has the turn. Each turn would otherwise have the scheduler
/// retry every waiting member. And one with pod affinity, tried before the pod that it needs has a
/// node, would not be tried again for a mere reservation.
pub fn gate(pod: &Pod, spec: &mut Object) {
    if pod.spec.scheduling_gates.iter().any(|gate| gate.name == names::GATE) {
        return;
    }
    if let Value::Array(gates) = spec.entry("schedulingGates").or_insert_with(|| json!([])) {
        gates.push(json!({"name": names::GATE}));
    }
}

/// Puts on the pod what the extender makes the gang's `PodGroup` from.
pub fn declare(pod: &Pod, gang: Gang, labels: &mut Object, annotations: &mut Object) {
    labels.insert(names::GROUP.into(), pod.group().unwrap_or(&gang.name).into());
    annotations.insert(names::MIN_MEMBER.into(), gang.min_member.to_string().into());
    if !gang.min_roles.is_empty() {
        annotations.insert(names::MIN_ROLES.into(), roles::write(&gang.min_roles).into());
    }
    annotations.extend(
        gang.min_resources.map(|amounts| (names::MIN_RESOURCES.into(), amounts.to_string().into())),
    );
}
