//! Tells a removal of Colo from an upgrade, when the agent is stopped with no uninstall hook.

use colo_core::model::Event;
use k8s_openapi::api::{apps::v1::DaemonSet, core::v1::ConfigMap};
use kube::{Api, api::ListParams};

use super::Kubernetes;
use crate::{
    actuator::{Refusal, in_time},
    api::events::Log,
    runtime::Options,
};

impl Kubernetes {
    /// Why no agent will follow this one. `None` if one will, or if the API server is away.
    pub(in crate::runtime) fn why_removed(&self, options: &Options) -> Option<&'static str> {
        let (namespace, name) = options.daemon_set.as_ref()?;
        let client = &self.link.api.client;
        self.link.api.runtime.block_on(async {
            let sets = Api::<DaemonSet>::namespaced(client.clone(), namespace);
            match in_time(sets.get_opt(name)).await {
                Ok(Some(set)) if set.metadata.deletion_timestamp.is_none() => {
                    let wanted = set.spec?.template.spec?.node_selector?;
                    let labels = self.link.cluster.seen().node.as_ref()?.labels.clone();
                    let has = |(key, value)| labels.get(key) == Some(value);
                    (!wanted.iter().all(has)).then_some("its DaemonSet no longer selects the node")
                }
                Ok(_) => Some("its DaemonSet is deleted"),
                // A rollback takes this right away too, but leaves that to read the ConfigMap.
                Err(refusal) if is_denial(&refusal) => {
                    let (namespace, name) = options.config_map.as_ref()?;
                    let maps = Api::<ConfigMap>::namespaced(client.clone(), namespace);
                    let own = ListParams::default().fields(&format!("metadata.name={name}"));
                    let listed = in_time(maps.list(&own)).await;
                    let is_gone = match listed {
                        Ok(listed) => listed.items.is_empty(),
                        // A pod that is deleted by force loses its token too. The watch is still open.
                        Err(Refusal { code: Some(401), .. }) => {
                            let seen = self.link.cluster.seen();
                            seen.settings.is_none() || seen.fault().is_some()
                        }
                        Err(refusal) => is_denial(&refusal),
                    };
                    is_gone.then_some("its rights are deleted")
                }
                Err(_) => None,
            }
        })
    }

    /// Removes the node's batch resources, if they are Colo's.
    pub(in crate::runtime) fn withdraw(&self, log: &Log) {
        // Or a write that is waiting would put them back.
        self.link.wishes.send_replace(<_>::default());
        let api = &self.link.api;
        if self.known.has_lent
            && let Err(refusal) = api.runtime.block_on(api.publish(None))
        {
            let message = "the node still lists kubernetes.io/batch-cpu and batch-memory; remove \
                           them with `kubectl edit node --subresource=status`";
            log.record(Event::warning(message).because(refusal.why));
        }
    }
}

fn is_denial(refusal: &Refusal) -> bool {
    matches!(refusal.code, Some(401 | 403))
}
