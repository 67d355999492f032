//! Whether the node lends, how much, and what it tells the cluster.

use std::time::Instant;

use colo_common::cluster::{Amounts, Lending, Load, Mode, Report, names};
use colo_core::{
    model::{Health, Pod, State},
    policy::publish::{self, Wish},
};

use super::Kubernetes;
use crate::runtime::{engine::Engine, kubernetes::report::Wanted};

impl Engine {
    /// Decides whether the node lends. It comes before the walk, which goes by it.
    pub(in crate::runtime) fn decide_lending(&mut self) {
        let objection = self.kubernetes.as_ref().and_then(|it| self.objection(it));
        let remains = self.batch_pods().next().is_some();
        let Some(it) = &mut self.kubernetes else { return };
        let is_withdrawn =
            it.link.cluster.seen().node.as_ref().is_some_and(|node| node.published.is_none());
        let is_drained = is_withdrawn && (!remains || it.known.is_restoring());
        it.known.has_lent =
            !it.is_mute && (objection.is_none() || (it.known.has_lent && !is_drained));
        it.objection = objection;
        let config = &self.config.kubernetes;
        it.link.plug_in((it.known.has_lent && !it.known.is_restoring()).then_some(config));
    }

    /// Why the node does not lend, and the fix.
    fn objection(&self, it: &Kubernetes) -> Option<(String, &'static str)> {
        let (known, config) = (&it.known, &self.config.kubernetes);
        let forecast = self.profiler.health();
        let is_fixed = config.batch_cpu.is_some() && config.batch_memory.is_some();
        let (why, fix) = if it.is_mute {
            ("the agent runs with --dry-run", "start it without")
        } else if known
            .uninstall
            .as_deref()
            .is_some_and(|it| [names::DRAIN, names::RESTORE].contains(&it))
        {
            (
                "Colo is being uninstalled",
                "to resume, remove the annotation colo.dev/uninstall from the ConfigMap",
            )
        } else if known.mode.is_none() {
            ("the API server has not shown this node", "check the name given to --node")
        } else if let Some(why) = known.mode.and_then(Mode::objection) {
            (why, "label the node colo.dev/colocation=true, and remove any colo.dev/mode")
        } else if self.options.config_map.is_some() && known.config.is_none() {
            ("there is no valid config", "create or correct the ConfigMap that --config-map names")
        } else if !config.enabled {
            ("the config disables it", "set `enabled = true` under [kubernetes]")
        } else if self.overrides.is_any_off() {
            ("`colo off` is in force", "run `colo on`")
        } else if self.hierarchies.cpu_v1.is_some() || self.hierarchies.unified.is_none() {
            ("pods' limits need cgroup v2", "boot with systemd.unified_cgroup_hierarchy=1")
        } else if it.root.is_none() {
            (
                "no kubepods cgroup is in sight",
                "run the agent with the host's /sys/fs/cgroup, and the kubelet with cgroupsPerQOS",
            )
        } else if forecast.state > State::Degraded && !is_fixed {
            let why = format!("there is no forecast: {}", forecast.reason.unwrap_or_default());
            return Some((
                why,
                "see `forecast`, or set batch_cpu and batch_memory under [kubernetes]",
            ));
        } else {
            return None;
        };
        Some((why.into(), fix))
    }

    fn pods(&self) -> impl Iterator<Item = &Pod> {
        self.kubernetes.iter().flat_map(|it| it.known.pods.values()).filter(|pod| !pod.has_ended)
    }

    fn batch_pods(&self) -> impl Iterator<Item = &Pod> {
        self.pods().filter(|pod| pod.batch_level(&self.config.kubernetes).is_some())
    }

    /// Ends a pass: stores what is known, and then tells the cluster.
    pub(in crate::runtime) fn tell_cluster(&mut self) {
        let Some(it) = self.kubernetes.as_mut().filter(|it| !it.is_mute) else { return };
        if it.known != it.saved {
            it.unsaved = it.known.save(&self.options.state_dir).err().map(|why| format!("{why:#}"));
            if it.unsaved.is_none() {
                it.saved = it.known.clone();
            }
        }
        let wanted = self.wanted().unwrap_or_default();
        if let Some(it) = &self.kubernetes {
            it.link.wishes.send_replace(wanted);
        }
    }

    fn wanted(&mut self) -> Option<Wanted> {
        let it = self.kubernetes.as_ref()?;
        let seen = it.link.cluster.seen();
        let unlisted = seen.pods.is_none().then_some("the node's pods have not been listed");
        let (node, blind) = (seen.node.clone()?, seen.fault().or(unlisted).map(str::to_owned));
        let is_current = blind.is_none();
        drop(seen);
        let [(cpu, cpu_wish), (memory, memory_wish)] = self.offers()?;
        let batch_pods = self.batch_pods().count();
        let remains = batch_pods > 0 && !it.known.is_restoring();

        let wishes =
            if it.objection.is_none() { [cpu_wish, memory_wish] } else { [Wish::Exactly(0); 2] };
        let bound: Amounts = self.pods().map(|pod| pod.booked).sum();
        let published = node.published.map(|[capacity, _]| capacity);
        let amounts = (it.objection.is_none() || remains)
            .then(|| publish::resources(wishes, published, bound));
        // Like any change, lending is on disk first: only then will it be withdrawn for certain.
        let may_change =
            is_current && it.saved.has_lent && amounts.map(|it| [it; 2]) != node.published;

        // A pod that the agent cannot see would run with neither class nor limits.
        let state = if it.objection.is_none() && it.saved.has_lent && is_current {
            Lending::Lending
        } else if it.known.is_restoring() && !it.known.has_lent && self.actuator.is_undone() {
            Lending::Restored
        } else if it.known.has_lent && !it.wants_dry_run() && !it.is_off() {
            Lending::Draining
        } else {
            Lending::Observing
        };
        let (profiles, namespaces) = self.profiler.profiles();
        let mut report = Report {
            agent_version: env!("CARGO_PKG_VERSION").into(),
            state,
            reason: it
                .objection
                .as_ref()
                .map(|(why, _)| why.clone())
                .or(it.unsaved.clone())
                .or(blind),
            cpu: Load { booked: bound.cpu, ..cpu },
            memory: Load { booked: bound.memory, ..memory },
            interference: self.report.interference.clone(),
            batch_pods: batch_pods.try_into().unwrap_or(u32::MAX),
            profiles,
            namespaces,
            evicted: it.link.api.evicted().uids(Instant::now()),
            ..Report::default()
        };
        // While a restarted agent has no forecast yet, its offer is unknown, and not 0.
        if state == Lending::Lending && !wishes.contains(&Wish::Unchanged) {
            let it = self.kubernetes.as_mut()?;
            it.overbooking.shut(it.started.elapsed(), &mut report, bound);
        }
        Some(Wanted {
            node_uid: node.uid,
            resources: may_change.then_some(amounts),
            report: Some(report),
        })
    }

    /// For CPU and for memory: the load, and what to offer if the node lends.
    fn offers(&self) -> Option<[(Load, Wish); 2]> {
        let (loads, outlook) = (self.report.loads?, self.profiler.outlook());
        // A report of nothing to lend, for want of a first forecast, would stand for a minute.
        let is_early = outlook.is_none() && self.profiler.is_starting();
        (!is_early)
            .then(|| publish::offers(&self.config.kubernetes, loads, outlook, self.report.pinned))
    }
}

impl Kubernetes {
    /// `unlimited` says which pods' limits could not be set.
    pub(in crate::runtime) fn health(&self, unlimited: Option<Health>) -> Health {
        let reach = "check the API server, and the agent's RBAC; isolation goes on meanwhile";
        let fault = self.link.cluster.seen().fault().map(str::to_owned);
        let faults = fault.or(self.link.writes.get()).map(|why| Health::degraded(why, reach));
        let unsaved = self
            .unsaved
            .iter()
            .map(|why| Health::degraded(why, "make the state directory writable"));
        let mut troubles = faults.into_iter().chain(unsaved).chain(unlimited);
        troubles.next().unwrap_or_else(|| match (&self.objection, self.link.nri.get()) {
            (Some((why, _)), _) if self.known.has_lent && !self.is_off() => {
                Health::enforced(format!("draining, since {why}"))
            }
            (Some((why, fix)), _) => Health::off(format!("only observing, since {why}"), *fix),
            (None, None) => Health::enforced("lending; the runtime holds pods back through NRI"),
            (None, Some(why)) => Health::enforced(format!("lending, without NRI: {why}")),
        })
    }
}
