//! Protects online work's memory from reclaim, with `memory.low`.

use std::time::Duration;

use colo_common::units::format_bytes;
use colo_core::{
    model::{Cgroup, Feature, FeatureName, Health, Knob, Knobs, Members, Setting, cgroup},
    policy::memory::{
        self as policy,
        protection::{self, MemoryProtection},
    },
};

use crate::{
    actuator::{Files, Lasting, LastingPlan, Originals, SlowOutcome},
    controllers::{Controller, Slow, SlowReport, Status, Survey, Tick},
    kernel::{
        cgroup::{Hierarchies, ReadCgroup, above},
        memory::{self, Layout},
    },
};

/// How often everything is read, while the workloads stay the same.
const REVIEW: Duration = Duration::from_secs(4);

#[derive(Default)]
pub(in crate::controllers) struct Protection {
    protected: MemoryProtection,
    /// When the last plan was made, and for which workloads.
    reviewed: Option<(Duration, Members)>,
    plan: Knobs,
    support: Option<Health>,
}

impl Controller<Slow> for Protection {
    const FEATURES: &[&str] = &["memory"];
    const SWITCH: Option<FeatureName> = Some(FeatureName::Memory);

    fn probe(survey: &Survey) -> Vec<Feature> {
        vec![Feature::new("memory", support(&survey.hierarchies).1)]
    }

    fn is_due(&self, tick: &Tick<Slow>) -> bool {
        let members = &tick.input.members;
        let nodes = || tick.node.memory().into_iter().chain(memory::numa_nodes().into_values());
        let is_calm =
            || !self.protected.are_giving() && nodes().all(|node| node.free >= node.total / 10);
        let is_current = |(at, then): &(Duration, Members)| {
            let age = tick.now - *at;
            then == members && (age < REVIEW || (age < members.stretch(REVIEW) && is_calm()))
        };
        tick.news.is_afresh || tick.news.is_due && !self.reviewed.as_ref().is_some_and(is_current)
    }

    fn plan(&mut self, tick: &mut Tick<Slow>, plan: &mut LastingPlan) {
        let members = &tick.input.members;
        let (root, health) = support(&tick.input.hierarchies);
        (self.reviewed, self.support) = (Some((tick.now, members.clone())), Some(health));
        let Some(root) = root else { return };
        // A cgroup that has processes of its own cannot pass a controller on.
        let above = above(members.batch().map(|(member, _)| &member.cgroup));
        let delegate = above
            .into_iter()
            .filter(|parent| !parent.has_processes())
            .chain([root.clone()])
            .collect();
        self.plan = match members.batch().next() {
            Some(_) => self.protection(tick, &root, &Layout::read(&root, members), members),
            None => Knobs::new(),
        };
        let unaccounted = Health::degraded(
            "it has no memory controller, so it can only be evicted",
            "move the processes of the cgroups above it into cgroups of their own",
        );
        plan.push(Lasting::Files(Files {
            controller: "memory",
            delegate,
            knobs: self.plan.clone(),
            required: (members.outermost_batch().cloned().collect(), "memory.current", unaccounted),
            throttled_devices: Vec::new(),
        }));
    }

    fn report(&mut self, outcome: &SlowOutcome, _: &mut SlowReport) -> Status {
        self.reviewed.take_if(|_| outcome.is_stale);
        let worst = Health::of_paths(&outcome.failed).map(Health::into_degraded);
        self.support.clone().into_iter().chain(worst).reduce(Health::or_worse).into()
    }
}

/// With the root of cgroup v2, if that has the memory controller.
fn support(hierarchies: &Hierarchies) -> (Option<Cgroup>, Health) {
    let root = hierarchies.root().filter(memory::has_controller);
    let health = policy::support(root.is_some(), hierarchies.cpu_v1.is_some());
    (root, health)
}

impl Protection {
    fn protection(
        &mut self,
        tick: &Tick<Slow>,
        root: &Cgroup,
        layout: &Layout,
        members: &Members,
    ) -> Knobs {
        let node = tick.node.memory().unwrap_or_default();
        let batch = || members.outermost_batch().map(|member| &member.cgroup);
        // kswapd works node by node, and never takes what is protected.
        let is_full = protection::is_full(node, || {
            batch().filter_map(|job| tick.node.memory_usage(job)).map(|it| it.cache).sum()
        }) || memory::numa_nodes().into_iter().any(|(number, node)| {
            protection::is_full(node, || batch().map(|it| memory::cache_on(it, number)).sum())
        });
        let usage = |path: &str| tick.node.memory_usage(layout.protected.get(path)?);
        self.protected.review(tick.now, (node.total, is_full), layout.protected.keys(), usage);

        // `None` is everything.
        let mut lows: Vec<(String, Cgroup, Option<u64>, &str)> = Vec::new();
        let is_recursive = tick.input.hierarchies.has_recursive_protection;
        for (path, protection) in &layout.protected {
            let low = self.protected.low(path);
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
                let most = self.protected.low(path).unwrap_or(u64::MAX);
                memory::charged(protection).unwrap_or(0).min(most)
            });
            if claims.clone().next().is_some() {
                let earlier = self.plan.get(&(mixed.clone(), Knob::Low));
                let earlier = earlier.and_then(|setting| setting.value.parse().ok());
                let low =
                    is_recursive.then(|| protection::of_mixed(claims.sum(), earlier, node.total));
                lows.push((path.clone(), mixed.clone(), low, "online work is inside it"));
            }
        }

        let settings = lows.into_iter().filter_map(|(workload, cgroup, low, why)| {
            // With no controller yet, as in a dry run, there is no protection.
            let own = tick
                .original_value(&cgroup, Knob::Low)
                .or_else(|| tick.actuator.is_dry_run().then(|| "0".into()))?;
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
