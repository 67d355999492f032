//! Answers the runtime's questions about a pod that is starting, without waiting for the engine.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, mpsc::Sender},
};

use colo_common::cluster::{self, Amounts};
use colo_core::{config::Peer, model::Pod};
use kube::api::ObjectMeta;
use tokio::sync::watch;

use crate::{
    discovery::{
        cluster::Cluster,
        nri::{Agent, Sandbox},
    },
    runtime::wake::Wake,
};

/// By UID: the batch pods that the engine's last pass saw to.
pub(super) type Prepared = BTreeMap<String, Arc<Pod>>;

pub(super) struct Starts {
    pub peers: BTreeSet<Peer>,
    pub cluster: Cluster,
    pub prepared: watch::Receiver<Prepared>,
    pub engine: Sender<Wake>,
}

impl Starts {
    /// The best account of the pod, and whether it has the pod's resources. The runtime's has none.
    fn find(&self, sandbox: &Sandbox) -> (Pod, bool) {
        let watched =
            self.cluster.seen().pods.as_ref().and_then(|it| it.get(&sandbox.uid).cloned());
        // While the API server is away, the engine has what an earlier agent stored.
        let stored = || self.prepared.borrow().get(&sandbox.uid).map(|pod| Pod::clone(pod));
        match watched.or_else(|| stored().filter(|pod| !pod.limits_by_name.is_empty())) {
            Some(pod) => (pod, true),
            None => (announced(sandbox), false),
        }
    }

    fn is_batch(&self, sandbox: &Sandbox, pod: &Pod) -> bool {
        let source = sandbox.annotations.get("kubernetes.io/config.source");
        let is_static = source.is_some_and(|it| it != "api");
        !is_static && (pod.is_batch || !pod.peers.is_disjoint(&self.peers))
    }
}

fn announced(sandbox: &Sandbox) -> Pod {
    let Sandbox { uid, namespace, name, labels, annotations } = sandbox.clone();
    let metadata = ObjectMeta {
        uid: Some(uid),
        namespace: Some(namespace),
        name: Some(name),
        labels: Some(labels),
        annotations: Some(annotations),
        ..<_>::default()
    };
    Pod::of(&cluster::Pod { metadata, ..<_>::default() })
}

impl Agent for Starts {
    fn announce(&self, sandbox: &Sandbox) {
        if !self.is_ready(sandbox) {
            drop(self.engine.send(Wake::Pod(Box::new(self.find(sandbox).0))));
        }
    }

    fn is_ready(&self, sandbox: &Sandbox) -> bool {
        let (pod, is_complete) = self.find(sandbox);
        !self.is_batch(sandbox, &pod)
            || is_complete && self.prepared.borrow().contains_key(&sandbox.uid)
    }

    fn limits(&self, sandbox: &Sandbox, container: &str) -> Amounts {
        let (pod, _) = self.find(sandbox);
        pod.limits_by_name.get(container).copied().filter(|_| pod.is_batch).unwrap_or_default()
    }
}
