//! A pod: its class, its application, and what it asks for.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1,
    apimachinery::pkg::apis::meta::v1::{OwnerReference, Time},
};
use kube::{Resource, ResourceExt, core::ObjectMeta};
use serde::{Deserialize, de::IgnoredAny};

use super::{Amounts, Quantities, names};
use crate::units::{Class, Level, UnitError};

/// Priorities from here up are reserved for `system-cluster-critical` and `system-node-critical`.
const CRITICAL: i32 = 2_000_000_000;
const YEAR_SECONDS: u64 = 366 * 86_400;

#[derive(Clone, Debug, Default, Deserialize, Resource)]
#[resource(inherit = v1::Pod)]
#[serde(default)]
pub struct Pod {
    #[serde(deserialize_with = "super::lean_metadata")]
    pub metadata: ObjectMeta,
    pub spec: PodSpec,
    pub status: PodStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: Option<String>,
    pub scheduler_name: Option<String>,
    pub priority: Option<i32>,
    pub priority_class_name: Option<String>,
    pub active_deadline_seconds: Option<i64>,
    pub termination_grace_period_seconds: Option<i64>,
    pub containers: Vec<Container>,
    pub init_containers: Vec<Container>,
    pub affinity: Option<Box<v1::Affinity>>,
    pub topology_spread_constraints: Vec<v1::TopologySpreadConstraint>,
    pub node_selector: BTreeMap<String, String>,
    pub tolerations: Vec<v1::Toleration>,
    pub preemption_policy: Option<String>,
    pub scheduling_gates: Vec<v1::PodSchedulingGate>,
    pub resource_claims: Vec<v1::PodResourceClaim>,
    pub volumes: Vec<Volume>,
    /// Of the pod as a whole.
    pub resources: Resources,
    pub overhead: Quantities,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub name: String,
    pub resources: Resources,
    /// `Always` makes an init container a sidecar.
    pub restart_policy: Option<String>,
    pub ports: Vec<Port>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Port {
    pub host_port: u16,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Volume {
    name: String,
    persistent_volume_claim: Option<v1::PersistentVolumeClaimVolumeSource>,
    ephemeral: Option<IgnoredAny>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Resources {
    pub requests: Quantities,
    pub limits: Quantities,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatus {
    pub phase: Option<String>,
    pub container_statuses: Vec<ContainerStatus>,
    pub init_container_statuses: Vec<ContainerStatus>,
    pub conditions: Vec<Condition>,
    pub nominated_node_name: Option<String>,
    pub start_time: Option<Time>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Condition {
    pub reason: String,
    pub message: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ContainerStatus {
    pub name: String,
    /// `RUNTIME://ID`.
    #[serde(rename = "containerID")]
    pub container_id: Option<String>,
}

impl Pod {
    pub fn has_ended(&self) -> bool {
        matches!(self.status.phase.as_deref(), Some("Succeeded" | "Failed"))
    }

    /// The name of its `PodGroup`, which is in its own namespace.
    pub fn group(&self) -> Option<&str> {
        self.labels().get(names::GROUP).map(String::as_str).filter(|it| !it.is_empty())
    }

    /// In lower case.
    pub fn role(&self) -> Option<String> {
        names::ROLES
            .iter()
            .find_map(|key| self.labels().get(*key).or(self.annotations().get(*key)))
            .map(|role| role.to_ascii_lowercase())
    }

    /// The UID that the kubelet names its cgroup by. A static pod's differs from its mirror's.
    pub fn cgroup_uid(&self) -> Option<&str> {
        let hash = self.annotations().get("kubernetes.io/config.hash");
        // Anyone may write the hash, but only a kubelet may make a mirror.
        hash.filter(|_| self.is_static()).or(self.metadata.uid.as_ref()).map(String::as_str)
    }

    fn is_static(&self) -> bool {
        self.annotations().contains_key("kubernetes.io/config.mirror")
    }

    /// Why it may never be batch, if so.
    pub fn exemption(&self) -> Option<&'static str> {
        if self.is_static() {
            Some("static pods are never batch")
        } else if self.spec.priority >= Some(CRITICAL) {
            Some("critical pods are never batch")
        } else if self.metadata.namespace.as_deref() == Some("kube-system") {
            Some("pods in kube-system are never batch")
        } else {
            None
        }
    }

    pub fn is_labelled_batch(&self) -> bool {
        self.labels().get(names::CLASS).is_some_and(|class| class.parse() == Ok(Class::Batch))
    }

    /// By Colo's own label, or by a request for a batch resource.
    pub fn is_batch(&self) -> bool {
        self.exemption().is_none() && (self.is_labelled_batch() || !self.batch_requests().is_zero())
    }

    /// What the level label says, or the default without one.
    pub fn level(&self) -> Result<Level, UnitError> {
        self.labels().get(names::LEVEL).map_or(Ok(Level::default()), |level| level.parse())
    }

    /// What the scheduler books for it.
    pub fn batch_requests(&self) -> Amounts {
        self.peak(|resources| resources.requests.batch()) + self.spec.overhead.batch()
    }

    /// The names of its volume claims and resource claims.
    pub fn claims(&self) -> impl Iterator<Item = String> {
        let volumes = self.spec.volumes.iter().filter_map(|volume| {
            let generated =
                volume.ephemeral.map(|_| format!("{}-{}", self.name_any(), volume.name));
            volume.persistent_volume_claim.as_ref().map(|it| it.claim_name.clone()).or(generated)
        });
        let devices = self.spec.resource_claims.iter();
        volumes.chain(devices.map(|it| it.resource_claim_name.as_ref().unwrap_or(&it.name).clone()))
    }

    /// The most that its containers need at once: init containers run one by one, each beside the
    /// sidecars before it, and then the rest run together.
    pub fn peak(&self, amount: impl Fn(&Resources) -> Amounts) -> Amounts {
        let (mut sidecars, mut starting) = (Amounts::default(), Amounts::default());
        for container in &self.spec.init_containers {
            let together = sidecars + amount(&container.resources);
            starting = starting.zip(together, u64::max);
            if container.restart_policy.as_deref() == Some("Always") {
                sidecars = together;
            }
        }
        let main: Amounts = self.spec.containers.iter().map(|it| amount(&it.resources)).sum();
        starting.zip(sidecars + main, u64::max)
    }

    /// `NAMESPACE/NAME`, where the name is the `colo.dev/app` label, or else the top owner's, so
    /// that every run of a Job and every revision of a Deployment is one application.
    pub fn application(&self) -> String {
        let namespace = self.metadata.namespace.as_deref().unwrap_or_default();
        let label = self.labels().get(names::APP).map(String::as_str);
        format!("{namespace}/{}", label.filter(|it| !it.is_empty()).unwrap_or(self.top_owner()))
    }

    pub fn controller(&self) -> Option<&OwnerReference> {
        self.owner_references().iter().find(|it| it.controller == Some(true))
    }

    /// Which run of a CronJob it belongs to: the minute that the CronJob appends to its Job's name.
    pub fn cron_run(&self) -> Option<&str> {
        let (_, minute) = self.controller().filter(|it| it.kind == "Job")?.name.rsplit_once('-')?;
        let scheduled = minute.parse::<u32>().ok().filter(|_| is_minute(minute))?;
        // A name may end in a date, or in a hash, as well.
        let is_near = |created: Time| {
            created.0.as_second().abs_diff(i64::from(scheduled) * 60) < YEAR_SECONDS
        };
        self.creation_timestamp().is_none_or(is_near).then_some(minute)
    }

    /// From the names that controllers give, since reading the owners would take wide rights.
    fn top_owner(&self) -> &str {
        let Some(owner) = self.controller() else {
            let prefix = self.metadata.generate_name.as_deref().map(|it| it.trim_end_matches('-'));
            return prefix.or(self.metadata.name.as_deref()).unwrap_or_default();
        };
        let (stem, last) = owner.name.rsplit_once('-').unwrap_or_default();
        match owner.kind.as_str() {
            "Node" => self.metadata.name.as_deref().unwrap_or_default(),
            "ReplicaSet" if self.labels().get("pod-template-hash").is_some_and(|it| it == last) => {
                stem
            }
            "Job" if is_minute(last) => stem,
            _ => &owner.name,
        }
    }
}

/// Whether it could be a count of minutes since 1970.
fn is_minute(text: &str) -> bool {
    text.len() == 8 && text.bytes().all(|it| it.is_ascii_digit())
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod(metadata: Value, spec: Value) -> Pod {
        serde_json::from_value(json!({"metadata": metadata, "spec": spec})).expect("a pod")
    }

    #[test]
    fn init_containers_take_turns_and_sidecars_stay() {
        let asks = |cpu: &str, policy: Option<&str>| json!({"resources": {"requests": {names::BATCH_CPU: cpu}}, "restartPolicy": policy});
        let peak = |init: Value| {
            let spec = json!({"initContainers": init, "containers": [asks("1k", None), asks("200", None)]});
            pod(json!({}), spec).batch_requests().cpu
        };
        assert_eq!(peak(json!([asks("900", None), asks("900", None)])), 1200);
        assert_eq!(peak(json!([asks("100", Some("Always")), asks("2k", None)])), 2100);
        assert_eq!(peak(json!([asks("2k", None), asks("100", Some("Always"))])), 2000);
        assert_eq!(peak(json!([asks("100", Some("Always"))])), 1300);
    }

    #[test]
    fn static_critical_and_system_pods_are_never_batch() {
        let labels = json!({names::CLASS: "Batch"});
        assert!(pod(json!({"labels": labels}), json!({"priority": 1_000_000_000})).is_batch());
        assert!(!pod(json!({"labels": labels}), json!({"priority": CRITICAL})).is_batch());
        assert!(!pod(json!({"labels": labels, "namespace": "kube-system"}), json!({})).is_batch());

        let mut annotations = json!({"kubernetes.io/config.hash": "abc"});
        let with = |annotations: &Value| {
            pod(json!({"labels": labels, "uid": "own", "annotations": annotations}), json!({}))
        };
        assert_eq!(with(&annotations).cgroup_uid(), Some("own"));
        annotations["kubernetes.io/config.mirror"] = "abc".into();
        assert_eq!(with(&annotations).cgroup_uid(), Some("abc"));
        assert!(!with(&annotations).is_batch());
    }

    #[test]
    fn only_a_minute_near_the_pods_creation_names_a_run() {
        for (job, run) in
            [("etl-30000000", Some("30000000")), ("etl-20270115", None), ("etl", None)]
        {
            let owner = json!({"apiVersion": "v1", "kind": "Job", "name": job, "uid": "", "controller": true});
            let metadata =
                json!({"creationTimestamp": "2027-01-15T08:00:01Z", "ownerReferences": [owner]});
            assert_eq!(pod(metadata, json!({})).cron_run(), run);
        }
    }

    #[test]
    fn runs_and_revisions_share_an_application() {
        let of = |kind: &str, name: &str, labels: Value| {
            let owner = json!({"apiVersion": "v1", "kind": kind, "name": name, "uid": "", "controller": true});
            pod(json!({"namespace": "ns", "labels": labels, "ownerReferences": [owner]}), json!({}))
                .application()
        };
        assert_eq!(of("ReplicaSet", "web-5d4f", json!({"pod-template-hash": "5d4f"})), "ns/web");
        assert_eq!(of("ReplicaSet", "web-a", json!({})), "ns/web-a");
        assert_eq!(of("Job", "etl-29012345", json!({})), "ns/etl");
        assert_eq!(of("Job", "etl-2", json!({})), "ns/etl-2");
        assert_eq!(of("Job", "etl-2", json!({names::APP: "reports"})), "ns/reports");
    }
}
