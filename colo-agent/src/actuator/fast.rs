//! Merges the fast controllers' plan, applies it, and lifts what nobody asks for any more.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use colo_core::{
    model::{Cgroup, Event, FeatureName, Health, HostKnob, Knob, Knobs, Member, Members, Setting},
    policy::measures::HostPlan,
};

use super::{
    AgentAffinity, ApiServer, Enforcer, Originals, cgroup_v1,
    dry_run::{self, Intentions},
    evictor::Evictions,
    kick::KickThreads,
    limits::apply_limits,
    plan::TransientPlan,
    reclaims::Reclaims,
    rt_boost::{Grant, RtBoost},
    transient::Transient,
};
use crate::{
    api::events::Log,
    input::Input,
    kernel::{NodeView, cgroup::ReadCgroup, host},
};

/// How often the files of a plan that has not changed are read, for what their owners have written.
const RECHECK: Duration = Duration::from_millis(500);
const RETRY_RT_BOOST: Duration = Duration::from_secs(60);

/// How the last plan went.
#[derive(Default)]
pub(crate) struct FastOutcome {
    /// The workloads whose throttle is not in force, or not in full.
    pub unthrottled: BTreeSet<String>,
    /// The workloads that had no memory to give, or gave it too slowly.
    pub barren: Vec<String>,
    pub eviction: Option<Health>,
    pub reclaim: Option<Health>,
    pub kick: Option<Health>,
    pub rt_boost: Option<Health>,
    pub pod_limits: BTreeMap<String, Health>,
}

/// What the actuator's parts are given in a tick.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub now: Duration,
    pub input: &'a Input,
    pub is_new_input: bool,
    pub node: &'a NodeView,
    pub log: &'a Log,
}

#[derive(Default)]
pub(crate) struct FastActuator {
    // Fields drop in this order, and the threads must end before the guard does.
    rt_boost: Option<RtBoost>,
    kick_threads: Option<KickThreads>,
    evictions: Evictions,
    reclaims: Reclaims,
    /// `None` in a dry run.
    transient: Option<Transient>,
    agent_affinity: AgentAffinity,
    rt_boost_failed_at: Duration,
    limit_intentions: Intentions,
    /// The last plan, and when the files were compared with it.
    knobs: Knobs,
    host: HostPlan,
    compared: Duration,
    /// By workload: what of that plan failed.
    failed: BTreeMap<String, Health>,
    /// Those of them whose throttle the kernel refused.
    refused_throttles: BTreeSet<String>,
    host_failed: BTreeMap<HostKnob, String>,
    /// By workload: why a measure cannot be taken in full on cgroup v1.
    v1_trouble: BTreeMap<String, Health>,
    /// What could not be lifted.
    pub problems: Vec<String>,
    outcome: FastOutcome,
}

impl Originals for FastActuator {
    fn enforcer(&self) -> Option<&Enforcer> {
        self.transient.as_ref().map(|transient| &transient.enforcer)
    }
}

impl FastActuator {
    pub(crate) fn open(is_dry_run: bool, log: &Log, api: Option<ApiServer>) -> Result<Self> {
        let transient = (!is_dry_run).then(|| Transient::open(log.clone())).transpose()?;
        Ok(Self { transient, evictions: Evictions::new(api), ..Self::default() })
    }

    pub(crate) fn outcome(&self) -> &FastOutcome {
        &self.outcome
    }

    /// `colo off --evict-batch`.
    pub(crate) fn drain(&mut self, victims: Vec<Member>) {
        self.evictions.drained.extend(victims);
    }

    /// Begins a tick: takes in the reclaims that have ended since the last.
    pub(crate) fn collect(&mut self, tick: &Context) {
        self.outcome.barren = self.reclaims.collect(tick);
        self.outcome.reclaim = self.reclaims.trouble();
    }

    /// Evicts for the plan's needs, and frees each victim to act on its stop signal. Returns when
    /// the next grace period ends.
    pub(crate) fn evict(&mut self, tick: &Context, plan: &mut TransientPlan) -> Option<Duration> {
        let enforcer = self.transient.as_ref().map(|transient| &transient.enforcer);
        let deadline = self.evictions.tick(tick, enforcer, plan);
        self.outcome.eviction = self.evictions.trouble();
        deadline
    }

    pub(crate) fn apply(&mut self, tick: &Context, mut plan: TransientPlan) {
        let Context { now, input, log, .. } = *tick;
        let mut fresh = None;
        if let Some(limits) = &plan.pod_limits {
            let intended =
                if limits.are_binding { Vec::new() } else { dry_run::of_limits(&limits.knobs) };
            self.limit_intentions.replace(intended, log);
            self.outcome.pod_limits = apply_limits(limits, log);
            // A throttle on the same file is the lower of the two, so it must see this write.
            fresh = Some(NodeView::default());
        }
        let node = fresh.as_ref().unwrap_or(tick.node);
        let original = |cgroup: &Cgroup, knob| self.original_value(node, cgroup, knob);
        let mut knobs = plan.knobs(&input.members, original);
        self.v1_trouble = cgroup_v1::translate(input, &original, &mut knobs);
        self.v1_trouble.extend(plan.unconfined.drain(..).map(cgroup_v1::without_cpuset));

        log.count(|tally| tally.pass_time(now));
        let host = std::mem::take(&mut plan.host);
        let is_changed = host != self.host || !same_values(&knobs, &self.knobs);
        if tick.is_new_input || is_changed || now >= self.compared + RECHECK {
            self.write(tick, &knobs, &host);
            let took = |path: &str| !self.is_dry_run() && !self.failed.contains_key(path);
            log.count(|tally| tally.hold(&knobs, &input.members, took));
            (self.knobs, self.host, self.compared) = (knobs, host, now);
        }
        self.outcome.unthrottled =
            self.refused_throttles.iter().chain(self.v1_trouble.keys()).cloned().collect();

        let enforcer = self.transient.as_ref().map(|transient| &transient.enforcer);
        self.reclaims.apply(tick, enforcer, &mut plan);
        if self.is_dry_run() {
            return plan
                .actions
                .into_iter()
                .for_each(|action| log.record(dry_run::instead_of(action)));
        }
        plan.actions.drain(..).for_each(|action| log.record(action));
        self.kick(log, &plan);
        self.boost(now, plan.grants);
        self.agent_affinity.avoid(plan.agent_avoids);
    }

    /// Notes what failed, and what could not be lifted.
    fn write(&mut self, Context { input, log, .. }: &Context, knobs: &Knobs, host: &HostPlan) {
        let Some(transient) = &mut self.transient else {
            let events = dry_run::of_measures((&self.knobs, &self.host), (knobs, host));
            return events.into_iter().for_each(|event| log.record(event));
        };
        transient.heartbeat();
        let guarded =
            if knobs.is_empty() && host.is_empty() { Ok(()) } else { transient.post_guard() };
        let enforcer = &mut transient.enforcer;
        let may_confine =
            !input.is_off(FeatureName::Interference) && input.members.batch().next().is_some();
        (self.failed, self.host_failed) = match guarded {
            Ok(()) if may_confine => {
                (enforcer.apply_knobs_keeping_cpusets(knobs), enforcer.apply_host(host))
            }
            Ok(()) => (enforcer.apply_knobs(knobs), enforcer.apply_host(host)),
            Err(error) => {
                enforcer.apply_knobs(&Knobs::new());
                enforcer.apply_host(&HostPlan::new());
                let workloads = knobs
                    .values()
                    .map(|setting| (setting.workload.clone(), Health::failed(&error)));
                (
                    workloads.collect(),
                    host.keys().map(|knob| (*knob, format!("{error:#}"))).collect(),
                )
            }
        };
        self.problems = enforcer.finish_pass();
        let refused = knobs.iter().filter(|((cgroup, knob), setting)| {
            matches!(knob, Knob::Quota | Knob::CfsQuota)
                && self.failed.contains_key(&setting.workload)
                && cgroup.knob(*knob).as_ref() != Some(&setting.value)
        });
        self.refused_throttles = refused.map(|(_, setting)| setting.workload.clone()).collect();
    }

    fn kick(&mut self, log: &Log, plan: &TransientPlan) {
        let Some((rings, cpus)) = &plan.kicks else {
            return (self.kick_threads, self.outcome.kick) = (None, None);
        };
        let mut cover = || {
            let threads =
                self.kick_threads.take().map_or_else(|| KickThreads::new(Arc::clone(rings)), Ok);
            let threads = self.kick_threads.insert(threads?);
            for &cpu in cpus {
                if threads.cover(cpu)? {
                    let event = Event::action(format!("began to kick batch off CPU {cpu}"));
                    log.record(event.because("the scheduler ran it ahead of online work there"));
                }
            }
            threads.check()
        };
        if let Err(error) = cover() {
            self.outcome.kick = Some(super::without_kicks(&error));
        }
    }

    fn boost(&mut self, now: Duration, grants: Vec<Grant>) {
        self.outcome.rt_boost.take_if(|_| now > self.rt_boost_failed_at + RETRY_RT_BOOST);
        if let Err(error) = self.grant(grants) {
            self.rt_boost_failed_at = now;
            self.outcome.rt_boost = Some(Health::degraded(
                format!("starved batch can keep a lock from online work, since {error:#}"),
                "allow real-time threads in the agent's and batch's cgroups",
            ));
        }
    }

    fn grant(&mut self, grants: Vec<Grant>) -> Result<()> {
        if let Some(outcome) = self.rt_boost.as_mut().and_then(RtBoost::poll) {
            self.rt_boost = None;
            outcome?;
        }
        if !grants.is_empty() && self.outcome.rt_boost.is_none() {
            self.transient.as_mut().map_or(Ok(()), Transient::post_guard)?;
            self.rt_boost = Some(self.rt_boost.take().map_or_else(RtBoost::start, Ok)?);
        }
        self.rt_boost.iter().for_each(|boost| boost.grant(grants.clone()));
        Ok(())
    }

    /// What is being done to each workload, in words.
    pub(crate) fn measures(&self) -> BTreeMap<String, Vec<String>> {
        let mut measures = BTreeMap::<_, Vec<_>>::new();
        for setting in
            self.knobs.values().filter(|setting| !self.failed.contains_key(&setting.workload))
        {
            measures.entry(setting.workload.clone()).or_default().push(setting.action.clone());
        }
        measures.values_mut().for_each(Vec::dedup);
        measures
    }

    /// The settings that failed, each with the name of the feature that it weakens.
    pub(crate) fn failures(&self, members: &Members) -> Vec<(&'static str, Health)> {
        let mut by_feature = BTreeMap::<_, BTreeMap<_, _>>::new();
        for ((_, knob), Setting { workload, .. }) in &self.knobs {
            let Some(why) = self.failed.get(workload) else { continue };
            let feature = match knob {
                Knob::High => "memory",
                Knob::IoMax(..) => "io",
                Knob::Weight | Knob::Shares => "interference",
                _ if members.is_batch(workload) => "interference",
                _ => "burst",
            };
            by_feature.entry(feature).or_default().insert(workload.clone(), why.clone());
        }
        by_feature.entry("interference").or_default().extend(self.v1_trouble.clone());
        let of_host = self.host_failed.iter().map(|(knob, cause)| match knob {
            HostKnob::SisUtil => host::without_idle_search(cause),
            _ => Health::degraded(
                format!("cannot set {}: {cause}", knob.name()),
                "remove that cause, or `confine_kernel_threads` from the config",
            ),
        });
        let of_cgroups = by_feature.into_iter().filter_map(|(feature, failed)| {
            Some((feature, Health::of_paths(&failed)?.into_degraded()))
        });
        of_host.map(|health| ("interference", health)).chain(of_cgroups).collect()
    }

    /// Lifts every measure, and returns what could not be lifted.
    pub(crate) fn lift(mut self) -> Vec<String> {
        let transient = self.transient.take();
        drop(self);
        transient.map(Transient::lift).unwrap_or_default()
    }
}

/// Evidence changes from tick to tick, and is no reason to read the files again.
fn same_values(one: &Knobs, other: &Knobs) -> bool {
    one.iter()
        .map(|(key, setting)| (key, &setting.value))
        .eq(other.iter().map(|(key, setting)| (key, &setting.value)))
}
