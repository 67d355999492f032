//! What the agent keeps of a pod, and how its cgroup is known.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use colo_common::{
    cluster::{self, Amounts, names, parse_quantity},
    units::{Class, Latency, Level, Rate, Slowdown},
};
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use crate::{
    config::{self, Evict, Peer, WorkloadOptions},
    model::cgroup,
};

const EGRESS: &str = "kubernetes.io/egress-bandwidth";
const INGRESS: &str = "kubernetes.io/ingress-bandwidth";
/// No objective takes more characters.
const MAX_OBJECTIVE: usize = 64;
const DEFAULT_GRACE_SECONDS: u32 = 30;

/// It holds whatever any config could ask about. It is stored, so a new field needs a default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
    pub application: String,
    /// Why it may never be batch.
    pub exemption: Option<String>,
    /// By Colo's label, or by a request for a batch resource.
    pub is_batch: bool,
    /// Those whose mark of a batch pod it has.
    pub peers: BTreeSet<Peer>,
    /// `None` if its label is no level.
    pub level: Option<Level>,
    /// Of the batch resources.
    pub booked: Amounts,
    /// Of the batch resources, for the whole pod with its overhead. 0 where some container has none.
    pub limits: Amounts,
    /// The limits of the containers that have one: by id once they have started, and by name.
    pub container_limits: BTreeMap<String, Amounts>,
    pub limits_by_name: BTreeMap<String, Amounts>,
    /// The CPU that it has asked for in either way, in millicores.
    pub cpu_request: u64,
    /// Whether it has ordinary resources, so that a resize makes the kubelet write its weight.
    pub is_resizable: bool,
    /// In seconds.
    pub grace: Option<u32>,
    /// Its bandwidth annotations, in bits a second. One that is no rate is 0.
    pub egress: Option<u64>,
    pub ingress: Option<u64>,
    /// Its annotations of objectives, as they are written.
    pub slowdown: Option<String>,
    pub latency: Option<String>,
    pub has_ended: bool,
    /// The name of its pod group.
    pub group: Option<String>,
    /// Whether that group can do without it.
    pub is_spare: bool,
}

/// By the UID in each one's cgroup.
pub type Pods = BTreeMap<String, Pod>;

impl Pod {
    pub fn of(pod: &cluster::Pod) -> Self {
        let (labels, annotations) = (pod.labels(), pod.annotations());
        let is_online = labels.get(names::CLASS).is_some_and(|it| it.parse() == Ok(Class::Online));
        let is_marked = |peer: &Peer| {
            let (key, value) = peer.mark();
            let mut given = labels.get(key).into_iter().chain(annotations.get(key));
            !is_online && given.any(|it| it.eq_ignore_ascii_case(value))
        };
        let rate = |key| annotations.get(key).map(|it| parse_quantity(it.trim(), 0).unwrap_or(0));
        let objective =
            |key| annotations.get(key).map(|text| text.chars().take(MAX_OBJECTIVE).collect());
        let containers = pod.spec.containers.iter().chain(&pod.spec.init_containers);
        let limits = containers.clone().map(|container| container.resources.limits.batch());
        let least = limits.reduce(|a, b| a.zip(b, u64::min)).unwrap_or_default();
        let overhead = pod.spec.overhead.ordinary() + pod.spec.overhead.batch();
        let limits = pod.peak(|resources| resources.limits.batch()) + overhead;
        let named = containers.map(|it| (it.name.clone(), it.resources.limits.batch()));
        let limits_by_name: BTreeMap<_, _> = named.filter(|(_, own)| !own.is_zero()).collect();
        let statuses = [&pod.status.container_statuses, &pod.status.init_container_statuses];
        let container_limits = statuses.into_iter().flatten().filter_map(|status| {
            let (_, id) = status.container_id.as_ref()?.split_once("://")?;
            Some((id.into(), *limits_by_name.get(&status.name).filter(|_| !id.is_empty())?))
        });
        let (booked, ordinary) = (pod.batch_requests(), pod.peak(|it| it.requests.ordinary()));
        let grace = pod.spec.termination_grace_period_seconds;
        Self {
            namespace: pod.namespace().unwrap_or_default(),
            name: pod.name_any(),
            uid: pod.uid().unwrap_or_default(),
            application: pod.application(),
            exemption: pod.exemption().map(Into::into),
            is_batch: pod.is_batch(),
            peers: Peer::ALL.into_iter().filter(is_marked).collect(),
            level: pod.level().ok(),
            booked,
            limits: limits.zip(least, |all, least| if least > 0 { all } else { 0 }),
            container_limits: container_limits.collect(),
            limits_by_name,
            cpu_request: booked
                .cpu
                .max(ordinary.cpu)
                .saturating_add(pod.spec.overhead.ordinary().cpu),
            is_resizable: !(ordinary + pod.peak(|it| it.limits.ordinary())).is_zero(),
            grace: grace.and_then(|seconds| seconds.try_into().ok()),
            egress: rate(EGRESS),
            ingress: rate(INGRESS),
            slowdown: objective(names::SLOWDOWN),
            latency: objective(names::LATENCY),
            has_ended: pod.has_ended(),
            group: pod.group().map(Into::into),
            is_spare: annotations.get(names::SPARE).is_some_and(|it| it == "true"),
        }
    }

    /// The pod group that cannot do without it.
    pub fn needed_by(&self) -> Option<&str> {
        self.group.as_deref().filter(|_| !self.is_spare)
    }

    /// The time that it asks for between SIGTERM and the kill.
    pub fn grace_period(&self) -> Duration {
        Duration::from_secs(self.grace.unwrap_or(DEFAULT_GRACE_SECONDS).into())
    }

    /// As `kubectl` takes it, after the namespace.
    pub fn title(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    /// `Some` for batch.
    pub fn batch_level(&self, config: &config::Kubernetes) -> Option<Level> {
        let is_peers = self.exemption.is_none() && !self.peers.is_disjoint(&config.peers);
        (self.is_batch || is_peers).then(|| self.level.unwrap_or_default())
    }

    pub fn options(&self, config: &config::Kubernetes) -> WorkloadOptions {
        let rate = |bps: Option<u64>| {
            bps.filter(|_| config.bandwidth_annotations).and_then(Rate::from_bps)
        };
        WorkloadOptions {
            evict: self.batch_level(config).map(|_| Evict::Always),
            egress: rate(self.egress),
            ingress: rate(self.ingress),
            ..WorkloadOptions::default()
        }
    }

    /// The objectives in its annotations. The error says why they do not count, and the fix.
    pub fn objectives(
        &self,
        namespaces: &BTreeSet<String>,
    ) -> Result<(Option<Slowdown>, Option<Latency>), String> {
        let refusal =
            |why: String| format!("the pod {} has no objective, since {why}", self.title());
        if (self.slowdown.is_some() || self.latency.is_some())
            && !namespaces.contains(&self.namespace)
        {
            return Err(refusal("its namespace is not among `namespaces` under [latency]".into()));
        }
        let slowdown = self.slowdown.as_deref().map(str::parse).transpose();
        let latency = self.latency.as_deref().map(str::parse).transpose();
        Ok((
            slowdown.map_err(|error| refusal(format!("{} is wrong: {error}", names::SLOWDOWN)))?,
            latency.map_err(|error| refusal(format!("{} is wrong: {error}", names::LATENCY)))?,
        ))
    }

    /// What it asks for that is not applied, each with the fix.
    pub fn warnings(&self, config: &config::Kubernetes) -> impl Iterator<Item = String> {
        let level = self.batch_level(config).filter(|_| self.level.is_none()).map(|level| {
            format!("is at level {level}, since its label {} is not 1 to 5", names::LEVEL)
        });
        let rates = [(EGRESS, self.egress), (INGRESS, self.ingress)].into_iter();
        let bad = rates.filter(|(_, bps)| {
            config.bandwidth_annotations && bps.is_some_and(|bps| Rate::from_bps(bps).is_none())
        });
        let bad = bad
            .map(|(key, _)| format!("has no limit from {key}: write bits a second, such as 10M"));
        level.into_iter().chain(bad).map(|problem| format!("the pod {} {problem}", self.title()))
    }
}

/// Whether `path` is `kubepods` or one of its QoS groups, under either cgroup driver.
pub fn is_kubelets(path: &str) -> bool {
    let last = path.trim_end_matches(".slice").rsplit(['/', '-']).next();
    path.contains("kubepods") && matches!(last, Some("kubepods" | "besteffort" | "burstable"))
}

/// Whether a cgroup of this name holds all the pods.
pub fn is_kubepods(name: &str) -> bool {
    name == "kubepods" || name.ends_with("kubepods.slice")
}

/// The UID of the pod whose own cgroup `path` is.
pub fn uid_at(path: &str) -> Option<String> {
    let name = Some(cgroup::name(path)).filter(|_| is_kubelets(cgroup::parent(path)))?;
    match name.strip_suffix(".slice") {
        // To systemd a dash is a level of the tree.
        Some(unit) => Some(unit.rsplit_once("-pod")?.1.replace('_', "-")),
        None => name.strip_prefix("pod").map(Into::into),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn pod(metadata: Value, containers: Value) -> Pod {
        let pod = json!({"metadata": metadata, "spec": {"containers": containers}});
        Pod::of(&serde_json::from_value(pod).unwrap())
    }

    #[test]
    fn a_pods_cgroup_is_known_under_both_drivers_and_any_root() {
        let cases = [
            ("kubepods/pod12-ab", Some("12-ab")),
            ("kubelet/kubepods/besteffort/pod12-ab", Some("12-ab")),
            (
                "kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod12_ab.slice",
                Some("12-ab"),
            ),
            ("kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-pod12ab.slice", Some("12ab")),
            ("kubepods.slice/kubepods-besteffort.slice", None),
            ("kubepods/besteffort", None),
            ("kubepods/pod12-ab/podded", None),
            ("system.slice/podman.service", None),
        ];
        for (path, uid) in cases {
            assert_eq!(uid_at(path).as_deref(), uid, "{path}");
        }
    }

    #[test]
    fn a_pod_has_a_limit_only_where_every_container_has_one() {
        let both =
            json!({"resources": {"limits": {names::BATCH_CPU: "500", names::BATCH_MEMORY: "1Gi"}}});
        let cpu = json!({"resources": {"limits": {names::BATCH_CPU: "1k", "cpu": "0"}}});
        let pod = pod(json!({}), json!([both, cpu]));
        assert_eq!((pod.limits, pod.is_resizable), (Amounts { cpu: 1500, memory: 0 }, false));
    }

    #[test]
    fn beside_a_container_with_no_limit_the_others_keep_their_own() {
        let limits = json!({names::BATCH_CPU: "500", names::BATCH_MEMORY: "1Ki"});
        let pod = json!({
            "spec": {
                "initContainers": [{"name": "fetch"}],
                "containers": [{"name": "main", "resources": {"limits": limits}}],
            },
            "status": {"containerStatuses": [{"name": "main", "containerID": "containerd://ab12"}]},
        });
        let pod = Pod::of(&serde_json::from_value(pod).unwrap());
        assert!(pod.limits.is_zero());
        assert_eq!(
            pod.container_limits,
            [("ab12".into(), Amounts { cpu: 500, memory: 1024 })].into()
        );
    }

    #[test]
    fn overhead_counts_for_the_pod_and_not_for_its_container() {
        let limits = json!({names::BATCH_CPU: "500", names::BATCH_MEMORY: "2Ki"});
        let main = json!({"name": "main", "resources": {"limits": limits, "requests": limits}});
        let spec = json!({"containers": [main], "overhead": {"cpu": "100m", "memory": "1Ki"}});
        let pod = Pod::of(&serde_json::from_value(json!({"spec": spec})).unwrap());
        assert_eq!((pod.limits, pod.cpu_request), (Amounts { cpu: 600, memory: 3072 }, 600));
        assert_eq!(pod.limits_by_name["main"], Amounts { cpu: 500, memory: 2048 });
    }

    #[test]
    fn a_group_needs_each_member_that_is_not_spare() {
        let of = |group: &str, spare: &str| {
            let (labels, annotations) =
                (json!({names::GROUP: group}), json!({names::SPARE: spare}));
            pod(json!({"labels": labels, "annotations": annotations}), json!([]))
        };
        assert_eq!(of("train", "false").needed_by(), Some("train"));
        assert_eq!(of("train", "true").needed_by(), None);
        assert_eq!(of("", "false").needed_by(), None);
    }

    #[test]
    fn peers_and_annotations_count_only_when_asked_for() {
        let annotations = json!({"volcano.sh/preemptable": "true", EGRESS: "10M", INGRESS: "fast"});
        let marked = pod(json!({"annotations": annotations}), json!([]));
        let mut config = config::Kubernetes { peers: [Peer::Volcano].into(), ..<_>::default() };
        assert_eq!(
            (marked.batch_level(&config), marked.options(&config)),
            (None, WorkloadOptions::default())
        );
        assert_eq!(marked.warnings(&config).count(), 0);

        (config.peers, config.bandwidth_annotations) = ([Peer::Rubik].into(), true);
        assert_eq!(marked.batch_level(&config), Level::new(3));
        let options = marked.options(&config);
        assert_eq!((options.egress, options.ingress), (Rate::from_bps(10_000_000), None));
        assert!(marked.warnings(&config).collect::<String>().contains(INGRESS));

        let online = json!({"annotations": annotations, "labels": {names::CLASS: "online"}});
        let system = json!({"annotations": annotations, "namespace": "kube-system"});
        for metadata in [online, system] {
            assert_eq!(pod(metadata, json!([])).batch_level(&config), None);
        }
    }
}
