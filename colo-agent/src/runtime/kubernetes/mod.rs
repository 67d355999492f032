//! The engine's side of a Kubernetes node: who is here, and what the cluster asks of it.

mod known;
mod lending;
pub(crate) mod link;
mod removal;
pub(crate) mod report;
mod starting;

use std::{
    collections::BTreeSet,
    fs,
    path::Path,
    sync::mpsc::Sender,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use colo_common::cluster::Mode;
use colo_core::{
    config::{self, Config, Labels},
    model::{Cgroup, Members, Pod, pod::is_kubepods},
    policy::publish::Overbooking,
};

use self::{known::Known, link::Link};
use super::{Options, engine::Engine, wake::Wake};
use crate::{
    actuator::ApiServer, api::events, discovery::Kubelet, input::KubernetesInput,
    kernel::cgroup::ReadCgroup, overrides_file, store,
};

/// How long an agent that knows nothing waits for the API server, before it lifts what it finds.
const FIRST_ANSWER: Duration = Duration::from_secs(5);

pub(super) struct Kubernetes {
    link: Link,
    known: Known,
    /// What the file holds, and why that is not `known`.
    saved: Known,
    unsaved: Option<String>,
    /// The ConfigMap's text as last seen, valid or not.
    text: Option<String>,
    /// The path of `kubepods`.
    root: Option<String>,
    /// The UID of the pod that the runtime is holding back for this pass.
    announced: Option<String>,
    /// Whether the agent was started with `--dry-run`, and so writes nothing to the cluster either.
    is_mute: bool,
    /// Why the node does not lend, and the fix.
    objection: Option<(String, &'static str)>,
    started: Instant,
    overbooking: Overbooking,
}

impl Kubernetes {
    /// `None` unless the options name a node.
    pub(super) fn start(options: &Options, engine: Sender<Wake>) -> Result<Option<Self>> {
        let Some(node) = &options.node else { return Ok(None) };
        let link = Link::start(options, node, engine)?;
        let stored = Known::load(&options.state_dir).unwrap_or_else(|error| {
            tracing::warn!("{error}; going by the API server alone");
            None
        });
        let deadline = Instant::now() + FIRST_ANSWER;
        let has_answered = || {
            let seen = link.cluster.seen();
            seen.node.is_some()
                && seen.pods.is_some()
                && (seen.settings.is_some() || options.config_map.is_none())
        };
        while stored.is_none() && !has_answered() && Instant::now() < deadline {
            thread::sleep(FIRST_ANSWER / 250);
        }
        let known = stored.unwrap_or_default();
        Ok(Some(Self {
            link,
            saved: known.clone(),
            unsaved: None,
            text: known.config.clone(),
            known,
            root: None,
            announced: None,
            is_mute: options.dry_run,
            objection: None,
            started: Instant::now(),
            overbooking: Overbooking::default(),
        }))
    }

    /// The config that the last agent had in force.
    pub(super) fn last_config(&self, options: &Options) -> Option<Config> {
        let labels = Some(&self.known.labels);
        match &options.config_map {
            Some(_) => Config::parse_for(self.known.config.as_ref()?, labels).ok(),
            None => options.load_config(labels).ok(),
        }
    }

    /// `mount` is that of cgroup v2.
    pub(super) fn input(
        &self,
        config: &config::Kubernetes,
        mount: Option<&Path>,
    ) -> KubernetesInput {
        KubernetesInput {
            kubepods: mount
                .zip(self.root.as_ref())
                .and_then(|(mount, root)| Cgroup::at(mount.join(root))),
            pod_memory: self.link.cluster.seen().node.as_ref().map(|node| node.pod_memory),
            has_batch_pods: self.known.has_lent || self.has_batch(config),
            has_lent: self.known.has_lent,
        }
    }

    pub(super) fn api(&self) -> ApiServer {
        self.link.api.clone()
    }

    /// Lets the containers of these pods start. Their cgroups have been seen to.
    pub(super) fn release_pods(&self, members: &Members) {
        let pods = members.batch().filter_map(|(member, _)| member.pod.clone());
        self.link.prepared.send_replace(pods.map(|pod| (pod.uid.clone(), pod)).collect());
    }

    /// `colo.dev/mode=off`.
    pub(super) fn is_off(&self) -> bool {
        self.known.mode == Some(Mode::Off)
    }

    /// How to end the dry run, if the cluster asks for one.
    pub(super) fn dry_run_fix(&self) -> Option<&'static str> {
        if self.is_mute {
            None
        } else if self.known.is_restoring() {
            Some(
                "finish the uninstall, or remove the annotation colo.dev/uninstall from the ConfigMap",
            )
        } else {
            (self.known.mode == Some(Mode::Observe))
                .then_some("remove the node's label colo.dev/mode")
        }
    }

    pub(super) fn wants_dry_run(&self) -> bool {
        self.is_mute || self.dry_run_fix().is_some()
    }

    /// Whether pods get the class that they ask for. Elsewhere they are only watched.
    pub(super) fn has_batch(&self, config: &config::Kubernetes) -> bool {
        let is_rehearsing = self.is_mute || self.known.mode == Some(Mode::Observe);
        !self.known.is_restoring() && (self.known.has_lent || (config.enabled && is_rehearsing))
    }

    pub(super) fn kubelet<'a>(&'a self, all: &'a config::Config) -> Option<Kubelet<'a>> {
        let (config, namespaces) = (&all.kubernetes, &all.latency.namespaces);
        let config = self.has_batch(config).then_some(config);
        Some(Kubelet { root: self.root.as_deref()?, pods: &self.known.pods, config, namespaces })
    }

    /// After an uninstall nobody is left to tidy up.
    pub(super) fn forget_all_if_restored(&self, state_dir: &Path) {
        if self.known.is_restoring() && !self.is_mute {
            let _ = fs::remove_dir_all(events::dir(state_dir));
            for file in [crate::history::path, overrides_file::path, known::path] {
                let _ = store::remove(&file(state_dir));
            }
        }
    }
}

impl Engine {
    /// Takes in what the watches have seen. Returns whether the config has changed.
    pub(super) fn hear_cluster(&mut self) -> bool {
        let Some(it) = &mut self.kubernetes else { return false };
        let root = it.root.as_ref().zip(self.hierarchies.unified.as_ref());
        if root.and_then(|(path, mount)| Cgroup::at(mount.join(path))).is_none() {
            it.root = self.tree.find(is_kubepods);
        }
        let seen = it.link.cluster.seen();
        let mut is_news = false;
        if let Some(node) = &seen.node {
            is_news |= it.known.labels != node.labels;
            (it.known.labels, it.known.mode) = (node.labels.clone(), Some(node.mode));
        }
        // A ConfigMap that is deleted, as in an uninstall, leaves its last word in force.
        if let Some(settings) = &seen.settings {
            is_news |= it.text != settings.text || it.text.is_none();
            (it.text, it.known.uninstall) = (settings.text.clone(), settings.uninstall.clone());
        }
        if let Some(pods) = &seen.pods {
            let running = self.inventory.workloads.iter().filter_map(|it| it.pod.as_ref());
            let running: BTreeSet<_> = running.map(|pod| &pod.uid).collect();
            it.known.pods.retain(|_, pod| {
                running.contains(&pod.uid) || it.announced.as_ref() == Some(&pod.uid)
            });
            it.known.pods.extend(pods.clone());
        }
        drop(seen);
        it.announced = None;

        let earlier = self.config.clone();
        if is_news {
            drop(self.take_config(None));
        }
        self.config != earlier
    }

    /// The config from the ConfigMap, or else from the file, as it is for this node.
    pub(super) fn read_config(&mut self) -> Result<Config, String> {
        let Some((it, (namespace, name))) =
            self.kubernetes.as_mut().zip(self.options.config_map.as_ref())
        else {
            let labels = self.kubernetes.as_ref().map(|it| &it.known.labels);
            return self.options.load_config(labels).map_err(|error| error.to_string());
        };
        let parse = |text: &str, labels: &Labels| Config::parse_for(text, Some(labels));
        let problem = match it.text.as_ref().map(|text| parse(text, &it.known.labels)) {
            Some(Ok(config)) => {
                it.known.config = it.text.clone();
                return Ok(config);
            }
            Some(Err(error)) => error.to_string(),
            None if it.link.cluster.seen().settings.is_none() => return Ok(self.config.clone()),
            None => "it lacks the key colo.toml; add it".into(),
        };
        let problem = format!("the ConfigMap {namespace}/{name}: {problem}");
        if !it.is_mute && !self.bad_config.as_ref().is_some_and(|told| told.ends_with(&problem)) {
            it.link.api.warn(None, "ColoBadConfig", &problem);
        }
        Err(problem)
    }

    /// The runtime has announced this pod, perhaps before the watch has.
    pub(super) fn expect_pod(&mut self, pod: Pod) {
        if let Some(it) = &mut self.kubernetes {
            it.announced = Some(pod.uid.clone());
            it.known.pods.entry(pod.uid.clone()).or_insert(pod);
        }
    }
}
