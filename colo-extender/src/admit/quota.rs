//! Refuses the pods that a batch quota could not hold back.

use colo_common::cluster::{Amounts, Pod, names};

use crate::gang::quota::UNLIMITED;

/// `pod` is as it would be stored, and `hard` has the limits of the quotas that cover it.
pub fn check(pod: &Pod, has_node: bool, hard: Amounts) -> Result<(), String> {
    let requests = pod.batch_requests();
    let fault = if let Some(exemption) = pod.exemption() {
        format!("{exemption}, so request no batch resource")
    } else if has_node {
        "a batch pod may not set nodeName; use a node selector".into()
    } else if pod.spec.scheduler_name.as_deref() != Some(names::SCHEDULER) {
        "only the scheduler colo can keep it, so a batch pod may not be in one of Kubernetes' own pod groups".into()
    } else if hard.cpu != UNLIMITED && requests.cpu == 0 {
        "a batch pod must request some CPU".into()
    } else if hard.memory != UNLIMITED && requests.memory == 0 {
        "a batch pod must request some memory".into()
    } else {
        return Ok(());
    };
    Err(format!("this namespace has a quota on batch resources, and {fault}"))
}
