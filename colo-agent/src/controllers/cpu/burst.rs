//! Finds the quotas of online workloads, watches them for throttling, and holds their boosts.
//!
//! Finding and watching go in rounds, a few cgroups a tick. Only a raised quota is read in every
//! tick, so that its owner's write is never overwritten.

use std::{collections::BTreeMap, time::Duration};

use colo_core::{
    config::Cpu,
    model::{
        Cgroup, Event, Feature, FeatureName, Health, Knob, Knobs, Members, Quota, Setting, State,
        cgroup,
    },
    policy::boost::{self, Limit, Own, Turbo},
};

use crate::{
    actuator::{FastOutcome, TransientPlan},
    controllers::{Controller, Fast, FastReport, Status, Survey, Tick},
    input::Input,
    kernel::{
        cgroup::ReadCgroup,
        cpu,
        quota::{self, Usage},
        sched_ext::Scheduler,
    },
};

/// The least time between two rounds of each kind, and how many cgroups it reads in a tick.
const SEARCH: (Duration, usize) = (Duration::from_secs(3), 4);
const WATCH: (Duration, usize) = (Duration::from_millis(500), 8);
/// How often load is read, and the least time that each batch cgroup adds to that.
const LOAD_EVERY: Duration = Duration::from_millis(200);
const LOAD_PER_CGROUP: Duration = Duration::from_millis(8);
/// Each boosted file is read in every tick.
const MAX_BOOSTED: usize = 64;

/// A cgroup at or below an online workload.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    /// First, since it is the quickest to compare.
    path: String,
    cgroup: Cgroup,
    workload: String,
}

impl Place {
    /// Whether it still belongs to that workload, and its quota to online work alone.
    fn is_online(&self, members: &Members) -> bool {
        let mut around = [&*self.path].into_iter().chain(cgroup::ancestors(&self.path));
        let nearest = around.find_map(|path| members.get(path));
        nearest.is_some_and(|member| {
            let holds_batch =
                || members.batch().any(|(it, _)| cgroup::is_within(&it.path, &self.path));
            let is_online = member.path == self.workload && member.level.is_none();
            is_online && !(member.holds_others && holds_batch())
        })
    }

    /// `None` if it has no quota, or is gone.
    fn own(&self, tick: &Tick, burst: Option<u64>) -> Option<Own> {
        let Quota { micros, period } =
            tick.original_value(&self.cgroup, Knob::Quota)?.parse().ok()?;
        let quota = micros?;
        let burst =
            burst.or_else(|| tick.original_value(&self.cgroup, Knob::Burst)?.parse().ok())?;
        Some(Own { quota, period, burst })
    }
}

#[derive(Default)]
struct Round {
    left: Vec<Place>,
    next: Duration,
}

impl Round {
    fn take(
        &mut self,
        now: Duration,
        (every, count): (Duration, usize),
        all: impl FnOnce() -> Vec<Place>,
    ) -> Vec<Place> {
        if self.left.is_empty() && now >= self.next {
            (self.left, self.next) = (all(), now + every);
        }
        self.left.split_off(self.left.len().saturating_sub(count))
    }
}

#[derive(Default)]
pub(in crate::controllers) struct Boosts {
    /// Why nothing is boosted, if so.
    idle: Option<Health>,
    controller: Option<cpu::Controller>,
    /// As of the last tick.
    config: Cpu,
    scheduler: Option<Scheduler>,
    members: Members,
    /// The outermost batch cgroups.
    batch: Vec<Cgroup>,

    search: Round,
    /// Of the quotas that have lately throttled, and of the rest.
    watch: Round,
    glance: Round,
    limits: BTreeMap<Place, Limit>,
    turbo: Turbo,
    usage: Option<Usage>,
}

impl Controller<Fast> for Boosts {
    const FEATURES: &[&str] = &["burst"];
    const SWITCH: Option<FeatureName> = Some(FeatureName::Cpu);
    const NEEDS_BATCH: bool = false;

    fn probe(survey: &Survey) -> Vec<Feature> {
        vec![Feature::new("burst", boost::support(cpu::find_controller(&survey.hierarchies)))]
    }

    fn plan(&mut self, tick: &mut Tick, plan: &mut TransientPlan) {
        let input = tick.input;
        let idle = self.why_idle(input);
        // Each scheduler has counters of its own.
        let is_new =
            std::mem::replace(&mut self.scheduler, input.scheduler.clone()) != input.scheduler;
        if is_new || idle != self.idle || input.config.cpu != self.config {
            let (config, controller) = (input.config.cpu.clone(), self.controller);
            *self = Self {
                idle,
                config,
                controller,
                scheduler: input.scheduler.clone(),
                ..Self::default()
            };
        }
        if self.idle.is_some() {
            return;
        }
        if input.members != self.members {
            self.regroup(&input.members);
        }
        self.search(tick);
        self.weigh_load(tick);
        self.watch(tick);
        self.limits.retain(|place, limit| {
            let known = Some(limit.own().burst);
            !limit.is_raised()
                || place.own(tick, known).map(|it| limit.follow(tick.now, it)).is_some()
        });
        plan.settings.extend(self.knobs());
    }

    fn report(&mut self, _: &FastOutcome, _: &mut FastReport) -> Status {
        self.health().into()
    }
}

impl Boosts {
    fn health(&self) -> Health {
        let config = &self.config;
        match &self.idle {
            Some(idle) => idle.clone(),
            None if self.is_full() => Health::degraded(
                format!("{MAX_BOOSTED} cgroups are boosted, and no more can be"),
                "raise the limits of the workloads that `colo status` shows as boosted",
            ),
            None => {
                let burst = config.has_burst().then(|| format!("burst of {}", config.burst));
                let turbo = format!("turbo to {}x below {} load", config.turbo, config.safe_load);
                let both = burst.into_iter().chain(config.has_turbo().then_some(turbo));
                Health::enforced(both.collect::<Vec<_>>().join(", "))
            }
        }
    }

    fn why_idle(&mut self, input: &Input) -> Option<Health> {
        if !input.config.cpu.has_burst() && !input.config.cpu.has_turbo() {
            return Some(Health::off("it is not configured", "set `burst` or `turbo` under [cpu]"));
        }
        let controller =
            *self.controller.get_or_insert_with(|| cpu::find_controller(&input.hierarchies));
        Some(boost::support(controller)).filter(|support| support.state != State::Enforced)
    }

    fn is_full(&self) -> bool {
        self.limits.values().filter(|limit| limit.is_boosted()).count() >= MAX_BOOSTED
    }

    fn regroup(&mut self, members: &Members) {
        self.members.clone_from(members);
        self.limits.retain(|place, _| place.is_online(members));
        self.batch = members.outermost_batch().map(|member| member.cgroup.clone()).collect();
    }

    fn search(&mut self, tick: &Tick) {
        let Input { members, own: agent, .. } = tick.input;
        let tops = || {
            let online = members.online().filter(|member| Some(&member.path) != agent.as_ref());
            let place = |cgroup: &Cgroup, path: &String| Place {
                cgroup: cgroup.clone(),
                path: path.clone(),
                workload: path.clone(),
            };
            online.map(|member| place(&member.cgroup, &member.path)).collect()
        };
        for place in self.search.take(tick.now, (members.stretch(SEARCH.0), SEARCH.1), tops) {
            // Where the controller ends, it ends for everything below.
            let Some(quota) = tick.node.cgroup(&place.cgroup).read(Knob::Quota.file()) else {
                continue;
            };
            for cgroup in place.cgroup.children() {
                let name = cgroup.dir.file_name().unwrap_or_default().to_string_lossy();
                let path = format!("{}/{name}", place.path);
                if members.get(&path).is_none() {
                    self.search.left.push(Place { cgroup, path, workload: place.workload.clone() });
                }
            }
            if quota.starts_with("max") {
                self.limits.remove(&place);
            } else if !self.limits.contains_key(&place)
                && place.is_online(members)
                && let Some(own) = place.own(tick, None)
            {
                self.limits.insert(place, Limit::new(own));
            }
        }
    }

    fn weigh_load(&mut self, tick: &Tick) {
        let now = tick.now;
        let is_wanted =
            self.config.has_turbo() && self.limits.values().any(|it| it.wants_turbo(now));
        let cgroups = u32::try_from(self.batch.len()).unwrap_or(u32::MAX);
        let every = LOAD_EVERY.max(LOAD_PER_CGROUP * cgroups);
        let is_raised = self.limits.values().any(Limit::is_raised);
        if self.usage.as_ref().is_some_and(|usage| now < usage.at + every) {
            return;
        }
        let root = tick.input.root.as_ref().filter(|_| is_wanted || is_raised);
        let usage = root.and_then(|root| Usage::read(tick.node, now, root, &self.batch));
        match (&usage, &self.usage) {
            (Some(usage), Some(earlier)) => self.turbo.observe(now, usage.since(earlier)),
            _ => self.turbo.forget_load(),
        }
        self.usage = usage;
        if is_raised && let Some(evidence) = self.turbo.overload(now, &self.config) {
            self.limits.values_mut().for_each(Limit::take_back);
            tick.log.record(Event::state("turbo is resting").because(evidence));
        }
    }

    fn watch(&mut self, tick: &Tick) {
        let those = |are_busy| {
            let is_busy = |it: &Limit| it.is_boosted() || it.wants_turbo(tick.now);
            let limits = self.limits.iter().filter(|(_, limit)| is_busy(limit) == are_busy);
            limits.map(|(place, _)| place.clone()).collect()
        };
        let seldom = (self.members.stretch(WATCH.0), WATCH.1);
        let mut places = self.watch.take(tick.now, WATCH, || those(true));
        places.extend(self.glance.take(tick.now, seldom, || those(false)));
        for place in places {
            let has_room = !self.is_full();
            let Some(limit) = self.limits.get_mut(&place) else { continue };
            let read =
                quota::throttling(&tick.node.cgroup(&place.cgroup)).and_then(|mut counters| {
                    if let Some(scheduler) = &tick.input.scheduler {
                        counters = scheduler.throttling(place.cgroup.id);
                    }
                    let known = limit.is_quiet(counters).then(|| limit.own());
                    Some((known.or_else(|| place.own(tick, None))?, counters))
                });
            let Some((own, counters)) = read else {
                self.limits.remove(&place);
                continue;
            };
            limit.follow(tick.now, own);
            if let Some(evidence) = limit.observe(tick.now, counters)
                && (has_room || limit.is_boosted())
            {
                limit.help(tick.now, &self.config, &mut self.turbo, &evidence);
            }
        }
    }

    fn knobs(&self) -> Knobs {
        let mut knobs = Knobs::new();
        for (Place { cgroup, path, workload }, limit) in &self.limits {
            for (knob, value, boost) in limit.boosts() {
                let action = match path.strip_prefix(workload).and_then(|it| it.strip_prefix('/')) {
                    Some(below) => format!("{} in {below}", boost.action),
                    None => boost.action.clone(),
                };
                let (workload, evidence) = (workload.clone(), boost.evidence.clone());
                knobs.insert((cgroup.clone(), knob), Setting { workload, value, action, evidence });
            }
        }
        knobs
    }
}
