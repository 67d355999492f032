//! The control loop: every 100 ms, on a thread of its own, it measures harm and answers it.
//!
//! The engine may wait for a disk, netlink or systemd. This loop waits for none of them: it is told
//! who is on the node, and all that it does is transient.

mod boost;
mod delay;
mod eviction;
mod incidents;
mod probe;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc, Mutex, PoisonError,
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::Result;

use crate::{
    cgroup::Cgroup,
    config::Config,
    enforce::{Enforcer, Transient},
    knob::{Knob, Knobs},
    policy::measures::Measures,
    report::{
        api::{Delay, Feature, FeatureName, Health},
        events::{Event, Log},
    },
    workload::Members,
};

const TICK: Duration = Duration::from_millis(100);
/// How long the engine waits for an answer, before it goes on without.
const PATIENCE: Duration = Duration::from_secs(5);

/// What the engine tells the loop.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Scene {
    pub config: Config,
    pub members: Members,
    /// The features that are to change nothing, each with the reason.
    pub off: BTreeMap<FeatureName, Health>,
    /// Why burst and turbo are not to be used, whatever the config says. They need no batch.
    pub boost_off: Option<Health>,
    /// The root of cgroup v2.
    pub root: Option<Cgroup>,
    /// Whether the controllers are on cgroup v1, which leaves v2 only its core files.
    pub hybrid: bool,
    /// The workload that holds the agent. Harm to it is nobody's concern.
    pub own: Option<String>,
}

/// What the loop tells the engine.
#[derive(Clone, Debug, Default)]
pub(super) struct Report {
    pub features: Vec<Feature>,
    /// Batch workloads that are reined in for harm that they did.
    pub culprits: BTreeSet<String>,
    /// What is being done to each workload, in words.
    pub measures: BTreeMap<String, Vec<String>>,
    pub problems: Vec<String>,
    /// Whether batch is made to give way at once where it runs ahead of online work.
    pub nudges: bool,
    /// When the loop last ran.
    pub at: Option<Instant>,
}

/// One turn of the loop, as each of its parts sees it.
struct Tick<'a> {
    /// Since the loop began, on the monotonic clock.
    now: Duration,
    scene: &'a Scene,
    /// Whether the scene differs from the last turn's.
    is_new_scene: bool,
    log: &'a Log,
    /// `None` in a dry run.
    enforcer: Option<&'a mut Enforcer>,
    /// When the next turn is due. A part may bring it forward.
    next: Duration,
}

impl Tick<'_> {
    /// The value that a knob would have without Colo.
    fn owners(&self, cgroup: &Cgroup, knob: Knob) -> Option<String> {
        match &self.enforcer {
            Some(enforcer) => enforcer.owners(cgroup, knob),
            None => knob.read(cgroup),
        }
    }
}

enum Message {
    /// The sender is dropped once the scene is in force.
    Scene(Box<Scene>, Sender<()>),
    Delays(Sender<BTreeMap<String, Delay>>),
}

/// The engine's end of the loop.
pub(super) struct Control {
    outbox: Sender<Message>,
    report: Arc<Mutex<Report>>,
    scene: Option<Scene>,
    thread: JoinHandle<Vec<String>>,
}

impl Control {
    pub(super) fn start(dry_run: bool, log: &Log) -> Result<Self> {
        let (outbox, inbox) = mpsc::channel();
        let report = Arc::default();
        let state = Loop {
            transient: (!dry_run).then(|| Transient::open(log.clone())).transpose()?,
            log: log.clone(),
            report: Arc::clone(&report),
            intended: Knobs::new(),
        };
        let thread =
            thread::Builder::new().name("control".into()).spawn(move || state.run(&inbox))?;
        Ok(Self { outbox, report, scene: None, thread })
    }

    /// Returns once the scene is in force.
    pub(super) fn set(&mut self, scene: Scene) {
        if self.scene.as_ref() != Some(&scene) {
            self.ask(|done| Message::Scene(Box::new(scene.clone()), done));
            self.scene = Some(scene);
        }
    }

    /// Each workload's run-queue delay, by path.
    pub(super) fn delays(&self) -> BTreeMap<String, Delay> {
        self.ask(Message::Delays).unwrap_or_default()
    }

    pub(super) fn report(&self) -> Report {
        self.report.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub(super) fn has_died(&self) -> bool {
        self.thread.is_finished()
    }

    /// Lifts every measure, and returns what could not be lifted.
    pub(super) fn stop(self) -> Vec<String> {
        drop(self.outbox);
        self.thread.join().unwrap_or_else(|_| vec!["the control loop had crashed".into()])
    }

    fn ask<T>(&self, message: impl FnOnce(Sender<T>) -> Message) -> Option<T> {
        let (reply, answer) = mpsc::channel();
        self.outbox.send(message(reply)).ok()?;
        answer.recv_timeout(PATIENCE).ok()
    }
}

#[derive(Default)]
struct Parts {
    delay: delay::Delays,
    incidents: incidents::Incidents,
    eviction: eviction::Evictions,
    boost: boost::Boosts,
}

struct Loop {
    /// `None` in a dry run.
    transient: Option<Transient>,
    log: Log,
    report: Arc<Mutex<Report>>,
    /// What a dry run has said that it would do.
    intended: Knobs,
}

impl Loop {
    fn run(mut self, inbox: &Receiver<Message>) -> Vec<String> {
        let (start, mut parts) = (Instant::now(), Parts::default());
        let (mut scene, mut next) = (None, Duration::MAX);
        loop {
            let mut done = None;
            match inbox.recv_timeout(next.saturating_sub(start.elapsed())) {
                Ok(Message::Scene(new, sender)) => (scene, done) = (Some(new), Some(sender)),
                Ok(Message::Delays(reply)) => {
                    drop(reply.send(parts.delay.watch.delays()));
                    if start.elapsed() < next {
                        continue;
                    }
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
            if let Some(scene) = &scene {
                next = self.turn(&mut parts, scene, done.is_some(), start.elapsed());
            }
        }
        drop(parts);
        self.transient.map(Transient::lift).unwrap_or_default()
    }

    /// Returns when the next turn is due.
    fn turn(
        &mut self,
        parts: &mut Parts,
        scene: &Scene,
        is_new_scene: bool,
        now: Duration,
    ) -> Duration {
        let enforcer = self.transient.as_mut().map(|transient| &mut transient.enforcer);
        let mut tick =
            Tick { now, scene, is_new_scene, log: &self.log, enforcer, next: now + TICK };
        let mut measures = Measures::default();
        parts.delay.tick(&tick, &mut measures);
        parts.incidents.tick(&mut tick, parts.delay.watch.has_probe(), &mut measures);
        parts.eviction.tick(&mut tick, &mut measures);
        let mut knobs = measures.knobs(&scene.members, |cgroup, knob| tick.owners(cgroup, knob));
        knobs.extend(parts.boost.tick(&mut tick));
        let next = tick.next;

        let (failed, mut problems) = self.apply(&knobs);
        let mut report = Report {
            at: Some(Instant::now()),
            nudges: parts.delay.watch.nudges(),
            ..Report::default()
        };
        for setting in knobs.into_values().filter(|it| !failed.contains_key(&it.workload)) {
            report.measures.entry(setting.workload).or_default().push(setting.action);
        }
        problems.extend(failed.iter().map(|(path, why)| format!("a measure on {path} is {why}")));
        let features = [
            ("interference", parts.delay.health()),
            ("cpi", parts.incidents.health()),
            ("eviction", parts.eviction.health()),
            ("burst", parts.boost.health()),
        ];
        let features = features.map(|(name, health)| Feature { name: name.into(), health }).into();
        *self.report.lock().unwrap_or_else(PoisonError::into_inner) =
            Report { features, culprits: measures.culprits, problems, ..report };
        next
    }

    /// Returns what failed, by workload, and what could not be lifted.
    fn apply(&mut self, knobs: &Knobs) -> (BTreeMap<String, Health>, Vec<String>) {
        let Some(transient) = &mut self.transient else {
            for (key, setting) in knobs {
                if self.intended.get(key).is_none_or(|old| old.value != setting.value) {
                    let event = Event::action(format!("would have {}", setting.action));
                    self.log.record(event.about(&setting.workload).because(&setting.evidence));
                }
            }
            self.intended.clone_from(knobs);
            return <_>::default();
        };
        let guarded = if knobs.is_empty() { Ok(()) } else { transient.post_guard() };
        let failed = match guarded {
            Ok(()) => transient.enforcer.apply_knobs(knobs),
            Err(error) => {
                transient.enforcer.apply_knobs(&Knobs::new());
                knobs.values().map(|it| (it.workload.clone(), Health::failed(&error))).collect()
            }
        };
        (failed, transient.enforcer.finish_pass())
    }
}
