//! One pass over the memory protection that outlasts the agent: `memory.low`, and OOM scores.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use colo_common::units::format_bytes;
use colo_core::{
    model::{Cgroup, Event, FeatureName, Health, Knob, Knobs, Members, Setting, cgroup},
    policy::memory::{
        self as policy,
        protection::{self, MemoryProtection},
    },
};

use super::engine::Engine;
use crate::{
    actuator,
    kernel::{
        cgroup::{ReadCgroup, above},
        memory::{self, Layout},
    },
};

const CONTROLLER: &str = "memory";
/// How often everything is read, while the workloads stay the same.
const REVIEW: Duration = Duration::from_secs(4);

pub(super) struct Memory {
    residence: Health,
    started: Instant,
    protected: MemoryProtection,
    /// The last full pass, and the workloads that it was for. They are `None` while it is off.
    reviewed: Option<(Instant, Option<Members>)>,
    plan: Knobs,
    offered: BTreeMap<String, Cgroup>,
    health: Health,
}

impl Memory {
    pub(super) fn new() -> Self {
        Self {
            residence: actuator::stay_resident(),
            started: Instant::now(),
            protected: MemoryProtection::default(),
            reviewed: None,
            plan: Knobs::new(),
            offered: BTreeMap::new(),
            health: Health::ENFORCED,
        }
    }

    /// `escalation` is the health of the control loop's part.
    pub(super) fn health(&self, escalation: Option<&Health>) -> Health {
        let parts = [&self.residence].into_iter().chain(escalation).cloned();
        parts.fold(self.health.clone(), Health::or_worse)
    }

    pub(super) fn intentions(&self) -> impl Iterator<Item = Event> {
        let paths: BTreeSet<_> = self.plan.values().map(|setting| &setting.workload).collect();
        let spared = paths.into_iter().map(|path| ("would protect its memory", path));
        let offered =
            self.offered.keys().map(|it| ("would make it the OOM killer's first choice", it));
        spared.chain(offered).map(|(message, path)| Event::action(message).about(path))
    }
}

impl Engine {
    pub(super) fn reconcile_memory(&mut self, members: &Members) {
        let off = self.why_off(FeatureName::Memory, self.config.memory.enabled);
        let wanted = off.is_none().then_some(members);
        let nodes = || memory::node().into_iter().chain(memory::numa_nodes().into_values());
        let is_short = || nodes().any(|node| node.free < node.total / 10);
        let is_calm = || !self.memory.protected.are_giving() && !is_short();
        let is_current = |(at, then): &(Instant, Option<Members>)| {
            let age = at.elapsed();
            then.as_ref() == wanted
                && (age < REVIEW || (age < members.stretch(REVIEW) && is_calm()))
        };
        let is_full = !self.memory.reviewed.as_ref().is_some_and(is_current);
        let batch = wanted
            .into_iter()
            .flat_map(|it| policy::oom_victims(it, |it| it.cgroup.is_populated()));
        self.memory.offered = batch.map(|it| (it.path.clone(), it.cgroup.clone())).collect();
        let offer =
            |it: &mut actuator::Enforcer| it.offer_to_oom_killer(&self.memory.offered, is_full);
        let mut failed = self.enforcer.as_mut().map(offer).unwrap_or_default();
        if !is_full {
            return self.memory.health = off.unwrap_or(self.memory.health.clone());
        }
        self.memory.reviewed = Some((Instant::now(), wanted.cloned()));

        let root = self.hierarchies.root().filter(memory::has_controller);
        let support = policy::support(root.is_some(), self.hierarchies.cpu_v1.is_some());
        let (mut delegate, mut plan) = (BTreeSet::new(), Knobs::new());
        if let Some((root, members)) = root.as_ref().zip(wanted) {
            let layout = Layout::read(root, members);
            // A cgroup that has processes of its own cannot pass a controller on.
            let above = above(members.batch().map(|(member, _)| &member.cgroup));
            delegate =
                above.into_iter().filter(|it| !it.has_processes()).chain([root.clone()]).collect();
            if let Some(enforcer) = &mut self.enforcer {
                enforcer.enable_controller(CONTROLLER, &delegate);
            }
            if members.batch().next().is_some() {
                plan = self.protection(root, &layout, members);
            }
            let unaccounted = members.outermost_batch().filter(|it| {
                self.enforcer.is_some()
                    && memory::charged(&it.cgroup).is_none()
                    && it.cgroup.exists()
            });
            let why = || {
                Health::degraded(
                    "it has no memory controller, so it can only be evicted",
                    "move the processes of the cgroups above it into cgroups of their own",
                )
            };
            failed.extend(unaccounted.map(|member| (member.path.clone(), why())));
        }
        if let Some(enforcer) = &mut self.enforcer {
            failed.extend(enforcer.apply_controller(CONTROLLER, &delegate, &plan));
        }
        let worst = Health::of_parts(failed.iter().map(|(path, health)| (path.as_str(), health)));
        let worst = worst.map(Health::into_degraded);
        self.memory.health = off.unwrap_or(worst.into_iter().fold(support, Health::or_worse));
        self.memory.plan = plan;
    }

    fn protection(&mut self, root: &Cgroup, layout: &Layout, members: &Members) -> Knobs {
        let node = memory::node().unwrap_or_default();
        let batch = || members.outermost_batch().map(|member| &member.cgroup);
        // kswapd works node by node, and never takes what is protected.
        let is_full = protection::is_full(node, || {
            batch().filter_map(memory::usage).map(|it| it.cache).sum()
        }) || memory::numa_nodes().into_iter().any(|(number, node)| {
            protection::is_full(node, || batch().map(|it| memory::cache_on(it, number)).sum())
        });
        let usage = |path: &str| memory::usage(layout.protected.get(path)?);
        let now = self.memory.started.elapsed();
        self.memory.protected.review(now, (node.total, is_full), layout.protected.keys(), usage);

        // `None` is everything.
        let mut lows: Vec<(String, Cgroup, Option<u64>, &str)> = Vec::new();
        let is_recursive = self.hierarchies.has_recursive_protection;
        for (path, protection) in &layout.protected {
            let low = self.memory.protected.low(path);
            let why = if low.is_some() {
                "memory is full, and some of its cache is inactive"
            } else {
                "it is online"
            };
            lows.push((path.clone(), protection.clone(), low, why));
            // Otherwise a cgroup is protected only if it asks to be.
            let mut unread = if is_recursive { Vec::new() } else { protection.children() };
            while let Some(below) = unread.pop() {
                if memory::charged(&below).is_some() && below.dir.to_str().is_some() {
                    unread.extend(below.children());
                    lows.push((below.path_from(root), below, None, "it is online"));
                }
            }
        }
        for mixed in layout.mixed.iter().filter(|mixed| *mixed != root) {
            let path = mixed.path_from(root);
            let inside = layout.protected.iter().filter(|(it, _)| cgroup::is_within(it, &path));
            let claims = inside.map(|(path, protection)| {
                let most = self.memory.protected.low(path).unwrap_or(u64::MAX);
                memory::charged(protection).unwrap_or(0).min(most)
            });
            if claims.clone().next().is_some() {
                let earlier = self.memory.plan.get(&(mixed.clone(), Knob::Low));
                let earlier = earlier.and_then(|setting| setting.value.parse().ok());
                let low =
                    is_recursive.then(|| protection::of_mixed(claims.sum(), earlier, node.total));
                lows.push((path.clone(), mixed.clone(), low, "online work is inside it"));
            }
        }

        let settings = lows.into_iter().filter_map(|(workload, cgroup, low, why)| {
            let own = match &self.enforcer {
                Some(enforcer) => enforcer.original_value(&cgroup, Knob::Low)?,
                None => cgroup.knob(Knob::Low).unwrap_or("0".into()),
            };
            // Protection is only ever raised.
            own.parse::<u64>().ok().filter(|own| *own < low.unwrap_or(u64::MAX))?;
            let (value, action) = match low {
                Some(low) => {
                    (low.to_string(), format!("protected {} of its memory", format_bytes(low)))
                }
                None => ("max".into(), "protected its memory".into()),
            };
            Some(((cgroup, Knob::Low), Setting { workload, value, action, evidence: why.into() }))
        });
        settings.collect()
    }
}
