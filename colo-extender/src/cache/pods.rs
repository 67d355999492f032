//! Which pod is on which node, counting those that the watch has not yet shown there.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use colo_common::cluster::{Amounts, Pod, names};
use kube::runtime::watcher::Event;

use super::{Cluster, apps::AppId};

/// How long a guess stands if the watch neither confirms nor corrects it.
pub(super) const GUESS_LASTS: Duration = Duration::from_secs(30);
/// What a batch pod that requests nothing counts for, as in the stock scheduler's scores.
const NOMINAL: Amounts = Amounts { cpu: 100, memory: 200 << 20 };

pub(super) struct PodRecord {
    node: Arc<str>,
    resident: Resident,
    source: Source,
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    /// The watch showed it bound, in this round of listing.
    Watch(u32),
    /// The scheduler was advised to put it there, at this time.
    Guess(Instant),
}

/// What a score needs of a pod on a node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Resident {
    pub app: AppId,
    /// Zero unless it is batch.
    pub batch: Amounts,
}

/// The batch resources that a pod counts for in a score.
pub fn weight(pod: &Pod) -> Amounts {
    match pod.batch_requests() {
        none if none.is_zero() && pod.is_batch() => NOMINAL,
        requests => requests,
    }
}

pub fn uid(pod: &Pod) -> &str {
    pod.metadata.uid.as_deref().unwrap_or_default()
}

impl Cluster {
    pub(super) fn on_pod(&mut self, event: Event<Pod>, now: Instant) {
        let round = self.pod_list.note(&event);
        self.groups.on_pod(&event, round, now);
        let current = Source::Watch(round);
        match event {
            Event::Init => {}
            Event::Apply(pod) | Event::InitApply(pod) if !pod.has_ended() => {
                if let Some(node) = &pod.spec.node_name {
                    self.waiting.forget(uid(&pod));
                    self.place(&pod, node, current);
                } else if !self.pod_list.ever_finished
                    && pod.spec.scheduler_name.as_deref() == Some(names::SCHEDULER)
                    && pod.is_batch()
                    && pod.group().is_none()
                {
                    // An earlier process may have rejected it.
                    self.waiting.rejected(&pod, now);
                }
            }
            Event::Apply(pod) | Event::InitApply(pod) | Event::Delete(pod) => {
                self.waiting.forget(uid(&pod));
                self.displace(uid(&pod));
            }
            Event::InitDone => {
                let missed = |it: Source| matches!(it, Source::Watch(_)) && it != current;
                let gone = self.pods.iter().filter(|(_, pod)| missed(pod.source));
                for uid in gone.map(|(uid, _)| uid.clone()).collect::<Vec<_>>() {
                    self.displace(&uid);
                }
            }
        }
    }

    /// Counts the pod on the node where the scheduler is about to put it. The scheduler goes on to
    /// the next pod before this one is bound, let alone seen by the watch.
    pub fn guess(&mut self, pod: &Pod, node: &str, now: Instant) {
        if !self.pods.get(uid(pod)).is_some_and(|it| matches!(it.source, Source::Watch(_))) {
            self.place(pod, node, Source::Guess(now));
            self.guesses.push_back((now, uid(pod).into()));
        }
    }

    /// The scheduler asks about the pod anew, so it is not where it was guessed to be.
    pub fn unguess(&mut self, pod: &Pod) {
        if self.pods.get(uid(pod)).is_some_and(|it| matches!(it.source, Source::Guess(_))) {
            self.displace(uid(pod));
        }
    }

    /// Whether a pod that holds a place is batch. One that is not known is not.
    pub fn is_batch(&self, uid: &str) -> bool {
        self.pods.get(uid).is_some_and(|pod| !pod.resident.batch.is_zero())
    }

    pub(super) fn expire_guesses(&mut self, now: Instant) {
        while let Some((made, uid)) = self.guesses.pop_front_if(|it| it.0 + GUESS_LASTS <= now) {
            if self.pods.get(&uid).is_some_and(|pod| pod.source == Source::Guess(made)) {
                self.displace(&uid);
            }
        }
    }

    fn place(&mut self, pod: &Pod, node: &str, source: Source) {
        let resident = Resident { app: self.apps.hold(&pod.application()), batch: weight(pod) };
        self.displace(uid(pod));
        let node = self.edit(node, |node, _| node.residents.push(resident));
        self.pods.insert(uid(pod).into(), PodRecord { node, resident, source });
    }

    fn displace(&mut self, uid: &str) {
        let Some(PodRecord { node, resident, .. }) = self.pods.remove(uid) else { return };
        self.edit(&node, |node, apps| {
            if let Some(at) = node.residents.iter().position(|it| *it == resident) {
                node.residents.swap_remove(at);
            }
            apps.release(resident.app);
        });
    }
}
