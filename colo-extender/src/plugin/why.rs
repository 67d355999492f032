//! `kubectl colo why`: what a pod waits for, from its own status, its group's and its quotas'.

use anyhow::{Context, Result};
use colo_common::cluster::{Amounts, Pod, names};
use jiff::Timestamp;
use kube::{Api, ResourceExt};

use super::{
    Reader, list,
    tables::{age, bytes, cores, plain},
};
use crate::{
    BadInput,
    gang::{
        OVER_QUOTA, PodGroup, SAVED, SHARE, Status,
        quota::{Quota, ResourceQuota, Scope, UNLIMITED},
    },
};

const WIDTH: usize = 80;

pub async fn run(reader: &Reader, name: &str, now: Timestamp) -> Result<String> {
    let (client, name) = (&reader.client, name.strip_prefix("pod/").unwrap_or(name));
    let namespace = reader.namespace.as_deref().unwrap_or(client.default_namespace());
    let named = format!("metadata.name={name}");
    let pods: Vec<Pod> = if crate::is_object_name(name) {
        list(Api::namespaced(client.clone(), namespace), &named).await?
    } else {
        Vec::new()
    };
    let pod = pods.first().with_context(|| {
        BadInput(format!(
            "the namespace {namespace} has no pod {}; see `kubectl colo queue`",
            plain(name)
        ))
    })?;
    let groups: Vec<PodGroup> = match pod.group() {
        Some(group) => {
            list(Api::namespaced(client.clone(), namespace), &format!("metadata.name={group}"))
                .await?
        }
        None => Vec::new(),
    };
    let quotas = list(Api::namespaced(client.clone(), namespace), "").await?;
    let sentences =
        explain(pod, groups.first().and_then(|group| group.status.as_ref()), &quotas, now);
    Ok(sentences.iter().map(|sentence| textwrap::fill(&plain(sentence), WIDTH) + "\n").collect())
}

/// The scheduler's last words on the pod.
fn verdict(pod: &Pod) -> Option<&str> {
    let condition = pod.status.conditions.iter().find(|condition| {
        ["Unschedulable", "SchedulerError"].contains(&condition.reason.as_str())
    })?;
    let verdict = condition.message.split(" preemption: ").next()?;
    Some(verdict.trim_end_matches(" no new claims to deallocate,"))
}

fn other_gate(pod: &Pod) -> Option<&str> {
    pod.spec
        .scheduling_gates
        .iter()
        .map(|gate| gate.name.as_str())
        .find(|name| *name != names::GATE)
}

/// In one word.
pub fn reason(pod: &Pod, group: Option<&Status>) -> String {
    let words = [
        (OVER_QUOTA, "OverQuota"),
        (SHARE, "FairShare"),
        (SAVED, "RoomSaved"),
        ("Insufficient", "NoRoom"),
        ("", "NoNode"),
    ];
    let own = verdict(pod)
        .and_then(|verdict| words.into_iter().find(|(phrase, _)| verdict.contains(phrase)))
        .map(|(_, word)| word);
    let of_group = group
        .map(|status| status.reason.as_str())
        .filter(|reason| !["", "Scheduled"].contains(reason));
    other_gate(pod).map(|_| "Gated").or(of_group).or(own).unwrap_or("Queued").into()
}

fn explain(
    pod: &Pod,
    group: Option<&Status>,
    quotas: &[ResourceQuota],
    now: Timestamp,
) -> Vec<String> {
    let (name, Amounts { cpu, memory }) = (pod.name_any(), pod.batch_requests());
    let scheduler = pod.spec.scheduler_name.as_deref().unwrap_or_default();
    match &pod.spec.node_name {
        _ if pod.has_ended() => return vec![format!("{name} has ended.")],
        Some(node) => return vec![format!("{name} does not wait: it is on the node {node}.")],
        None if scheduler != names::SCHEDULER => {
            return vec![format!("{name} is for the scheduler {scheduler}, and not for Colo's.")];
        }
        None => {}
    }
    let amounts = if pod.is_batch() {
        format!(" for lent capacity (CPU {}, memory {})", cores(cpu), bytes(memory))
    } else {
        String::new()
    };
    let mut sentences =
        vec![format!("{name} has waited {}{amounts}: {}.", age(pod, now), reason(pod, group))];
    sentences.extend(
        other_gate(pod)
            .map(|gate| format!("It is behind the scheduling gate {gate}, which is not Colo's.")),
    );
    sentences.extend(
        group
            .filter(|status| !status.message.is_empty())
            .map(|status| format!("Its group's status: {}.", status.message)),
    );
    sentences.extend(verdict(pod).map(|verdict| format!("The scheduler's last try: {verdict}")));
    if sentences.len() == 1 {
        sentences.push(
            "The scheduler has not tried it yet. If this lasts, see the log of colo-scheduler."
                .into(),
        );
    }
    for (object, quota) in quotas
        .iter()
        .filter_map(|object| Some((object, Quota::of(object)?)))
        .filter(|(_, quota)| pod.is_batch() && quota.covers(&Scope::of(pod)))
    {
        let cpu = (quota.hard.cpu != UNLIMITED)
            .then(|| format!("{} of {} CPUs", cores(quota.shown.cpu), cores(quota.hard.cpu)));
        let memory = (quota.hard.memory != UNLIMITED)
            .then(|| format!("{} of {}", bytes(quota.shown.memory), bytes(quota.hard.memory)));
        sentences.push(format!(
            "The quota {} has {} booked.",
            object.name_any(),
            Vec::from_iter(cpu.into_iter().chain(memory)).join(" and ")
        ));
    }
    sentences
}
