//! The control loop: every 100 ms, on a thread of its own, it measures harm and answers it.
//!
//! The engine may wait for a disk, netlink or systemd. This loop waits for none of them: it is told
//! who is on the node, and all that it does is transient.

mod affinity;
mod ahead;
mod boost;
mod cgroup_v1;
mod controller;
mod delay;
mod eviction;
mod floors;
mod host;
mod incidents;
mod interference;
mod inversion;
mod io;
mod locks;
mod memory;
mod parents;
mod probe;
mod report;
mod watermarks;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
    sync::{
        Arc, Mutex, PoisonError,
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::Result;
use colo_core::{
    config::Config,
    model::{Cgroup, Event, FeatureName, Health, HostKnob, Knob, Knobs, Members},
    policy::{
        lend::Outlook,
        measures::{ControlPlan, HostPlan},
    },
    profile::baseline::Exchange,
};

use self::controller::{Controller, Tick};
pub(super) use self::{io::Watched, report::Report};
use crate::{
    actuator::{ApiServer, Transient},
    api::events::Log,
    kernel::cgroup::ReadCgroup,
};

const TICK: Duration = Duration::from_millis(100);
/// How often the files of a plan that has not changed are read, for what their owners have written.
const RECHECK: Duration = Duration::from_millis(500);
/// How long the engine waits for an answer, before it goes on without.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

/// What the engine tells the loop.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct ControlInput {
    pub config: Config,
    pub members: Members,
    /// The features that are to change nothing, each with the reason.
    pub off: BTreeMap<FeatureName, Health>,
    /// Why burst and turbo are not to be used, whatever the config says. They need no batch.
    pub boost_off: Option<Health>,
    /// The root of cgroup v2.
    pub root: Option<Cgroup>,
    /// On a hybrid host, the roots of the controllers that are on cgroup v1.
    pub cpu_v1: Option<PathBuf>,
    pub cpuset_v1: Option<PathBuf>,
    /// The workload that holds the agent. Harm to it is nobody's concern.
    pub own: Option<String>,
    pub io: Watched,
    /// Whether this is a Kubernetes node.
    pub is_kubernetes: bool,
    /// There, the cgroup that holds all pods.
    pub kubepods: Option<Cgroup>,
    /// The memory that pods may use before the kubelet evicts one.
    pub pod_memory: Option<u64>,
}

enum Message {
    /// The sender is dropped once the input is in force.
    Input(Box<ControlInput>, Sender<()>),
    Outlook(Option<Box<Outlook>>),
    /// Some task has waited for memory.
    Stall,
    Stop,
}

/// The engine's end of the loop.
pub(super) struct Control {
    outbox: Sender<Message>,
    report: Arc<Mutex<Report>>,
    input: Option<ControlInput>,
    thread: JoinHandle<Vec<String>>,
    echo: JoinHandle<()>,
}

impl Control {
    pub(super) fn start(
        dry_run: bool,
        log: &Log,
        baselines: Arc<Mutex<Exchange>>,
        api: Option<ApiServer>,
    ) -> Result<Self> {
        let (log, echo) = log.detached()?;
        let (outbox, inbox) = mpsc::channel();
        let report = Arc::default();
        let state = Loop {
            transient: (!dry_run).then(|| Transient::open(log.clone())).transpose()?,
            log,
            report: Arc::clone(&report),
            plan: <_>::default(),
            host_plan: HostPlan::new(),
            failed: BTreeMap::new(),
            unthrottled: BTreeSet::new(),
            host_failed: BTreeMap::new(),
            v1_trouble: BTreeMap::new(),
            stuck: Vec::new(),
            outlook: None,
        };
        let waker = outbox.clone();
        let run = move || state.run(&inbox, waker, baselines, api);
        let thread = thread::Builder::new().name("control".into()).spawn(run)?;
        Ok(Self { outbox, report, input: None, thread, echo })
    }

    /// Returns once the input is in force.
    pub(super) fn set(&mut self, input: &ControlInput) {
        if self.input.as_ref() != Some(input) {
            let (done, is_done) = mpsc::channel();
            if self.outbox.send(Message::Input(input.clone().into(), done)).is_ok() {
                let _ = is_done.recv_timeout(ANSWER_TIMEOUT);
            }
            self.input = Some(input.clone());
        }
    }

    /// It changes every few seconds, and so is no part of the input.
    pub(super) fn set_outlook(&self, outlook: Option<Outlook>) {
        let _ = self.outbox.send(Message::Outlook(outlook.map(Box::new)));
    }

    pub(super) fn report(&self) -> Report {
        self.report.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub(super) fn has_died(&self) -> bool {
        self.thread.is_finished()
    }

    /// Lifts every measure, and returns what could not be lifted.
    pub(super) fn stop(self) -> Vec<String> {
        let _ = self.outbox.send(Message::Stop);
        let outcome = self.thread.join();
        let _ = self.echo.join();
        outcome.unwrap_or_else(|_| vec!["the control loop had crashed".into()])
    }
}

struct Loop {
    /// `None` in a dry run.
    transient: Option<Transient>,
    log: Log,
    report: Arc<Mutex<Report>>,
    /// The last plan, and when the files were compared with it.
    plan: (Knobs, Duration),
    host_plan: HostPlan,
    /// By workload: what of that plan failed.
    failed: BTreeMap<String, Health>,
    /// Those of them whose throttle is not in force.
    unthrottled: BTreeSet<String>,
    host_failed: BTreeMap<HostKnob, String>,
    /// By workload: why a measure cannot be taken in full on cgroup v1.
    v1_trouble: BTreeMap<String, Health>,
    /// What could not be lifted.
    stuck: Vec<String>,
    outlook: Option<Outlook>,
}

impl Loop {
    fn run(
        mut self,
        inbox: &Receiver<Message>,
        waker: Sender<Message>,
        baselines: Arc<Mutex<Exchange>>,
        api: Option<ApiServer>,
    ) -> Vec<String> {
        let start = Instant::now();
        let mut controllers =
            controller::all(baselines, api, move || drop(waker.send(Message::Stall)));
        let (mut input, mut next) = (None, Duration::MAX);
        loop {
            let (mut done, mut has_memory_stall) = (None, false);
            match inbox.recv_timeout(next.saturating_sub(start.elapsed())) {
                Ok(Message::Input(new, sender)) => (input, done) = (Some(new), Some(sender)),
                Ok(Message::Outlook(outlook)) => {
                    self.outlook = outlook.map(|it| *it);
                    continue;
                }
                Ok(Message::Stall) => has_memory_stall = true,
                Err(RecvTimeoutError::Timeout) => {}
                Ok(Message::Stop) | Err(RecvTimeoutError::Disconnected) => break,
            }
            if let Some(input) = &input {
                let now = start.elapsed();
                next = self.turn(&mut controllers, input, done.is_some(), has_memory_stall, now);
                self.log.count(|tally| tally.control.add(start.elapsed() - now));
            }
        }
        drop(controllers);
        self.transient.map(Transient::lift).unwrap_or_default()
    }

    /// Returns when the next turn is due.
    fn turn(
        &mut self,
        controllers: &mut [Box<dyn Controller>],
        input: &ControlInput,
        is_new_input: bool,
        has_memory_stall: bool,
        now: Duration,
    ) -> Duration {
        let enforcer = self.transient.as_mut().map(|transient| &mut transient.enforcer);
        let unthrottled = self.unthrottled.iter().chain(self.v1_trouble.keys()).cloned().collect();
        let mut tick = Tick {
            now,
            input,
            is_new_input,
            has_memory_stall,
            outlook: self.outlook,
            unthrottled: &unthrottled,
            log: &self.log,
            enforcer,
            next: now + TICK,
        };
        let mut plan = ControlPlan::default();
        controllers.iter_mut().for_each(|controller| controller.plan(&mut tick, &mut plan));
        controllers.iter_mut().for_each(|controller| controller.revise(&mut tick, &mut plan));
        let mut knobs =
            plan.knobs(&input.members, |cgroup, knob| tick.original_value(cgroup, knob));
        self.v1_trouble = cgroup_v1::translate(&tick, &mut knobs);
        self.v1_trouble.extend(plan.unconfined.drain(..).map(cgroup_v1::without_cpuset));
        knobs.append(&mut plan.settings);
        let next = tick.next;

        let host = std::mem::take(&mut plan.host);
        let is_changed = host != self.host_plan || !same_values(&knobs, &self.plan.0);
        if is_new_input || is_changed || now >= self.plan.1 + RECHECK {
            self.apply(input, &knobs, &host);
            let took = |path: &str| self.transient.is_some() && !self.failed.contains_key(path);
            self.log.count(|tally| tally.hold(&knobs, &input.members, took));
            (self.plan, self.host_plan) = ((knobs, now), host);
        }
        if let Some(transient) = &mut self.transient {
            controllers.iter_mut().for_each(|controller| controller.apply(now, transient));
        }
        let report = self.describe(controllers, input, plan);
        *self.report.lock().unwrap_or_else(PoisonError::into_inner) = report;
        next
    }

    /// Notes what failed, and what could not be lifted.
    fn apply(&mut self, input: &ControlInput, knobs: &Knobs, host: &HostPlan) {
        let Some(transient) = &mut self.transient else {
            let mut events = Vec::new();
            for (key @ (_, knob), setting) in knobs {
                let old = self.plan.0.get(key);
                if old.is_none_or(|old| old.value != setting.value && !knob.is_restless()) {
                    let event = Event::action(format!("would have {}", setting.action));
                    events.push(event.about(&setting.workload).because(&setting.evidence));
                }
            }
            // One measure can take several knobs.
            events.dedup();
            for (knob, setting @ (value, evidence)) in host {
                if self.host_plan.get(knob) != Some(setting) {
                    let message = format!("would have set {} to {value}", knob.name());
                    events.push(Event::action(message).because(evidence));
                }
            }
            events.into_iter().for_each(|event| self.log.record(event));
            return;
        };
        transient.heartbeat();
        let guarded =
            if knobs.is_empty() && host.is_empty() { Ok(()) } else { transient.post_guard() };
        let enforcer = &mut transient.enforcer;
        let may_confine = !input.off.contains_key(&FeatureName::Interference)
            && input.members.batch().next().is_some();
        (self.failed, self.host_failed) = match guarded {
            Ok(()) if may_confine => {
                (enforcer.apply_knobs_keeping_cpusets(knobs), enforcer.apply_host(host))
            }
            Ok(()) => (enforcer.apply_knobs(knobs), enforcer.apply_host(host)),
            Err(error) => {
                enforcer.apply_knobs(&Knobs::new());
                enforcer.apply_host(&HostPlan::new());
                (
                    knobs
                        .values()
                        .map(|it| (it.workload.clone(), Health::failed(&error)))
                        .collect(),
                    host.keys().map(|knob| (*knob, format!("{error:#}"))).collect(),
                )
            }
        };
        self.stuck = enforcer.finish_pass();
        let refused = knobs.iter().filter(|((cgroup, knob), setting)| {
            matches!(knob, Knob::Quota | Knob::CfsQuota)
                && self.failed.contains_key(&setting.workload)
                && cgroup.knob(*knob).as_ref() != Some(&setting.value)
        });
        self.unthrottled = refused.map(|(_, setting)| setting.workload.clone()).collect();
    }
}

/// Evidence changes from tick to tick, and is no reason to read the files again.
fn same_values(one: &Knobs, other: &Knobs) -> bool {
    one.iter().map(|(key, it)| (key, &it.value)).eq(other.iter().map(|(key, it)| (key, &it.value)))
}
