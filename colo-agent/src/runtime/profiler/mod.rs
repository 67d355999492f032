//! The profiler: on a thread of its own it samples use, keeps the history, and says what can be lent.
//!
//! The engine never waits for it, but for a moment at a stop. It in turn leaves the disk and the
//! training to other threads.

mod archive;
mod forecasts;
mod sampler;
mod view;
mod worker;

use std::{
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        mpsc::{self, Receiver, RecvTimeoutError, SyncSender, TrySendError},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::Result;
use colo_common::cluster::AppProfile;
use colo_core::{
    config,
    model::{FeatureName, Health},
    policy::lend::Outlook,
    profile::{application, baseline::Exchange},
};
use tokio::sync::oneshot;

pub(super) use self::archive::path;
use self::{sampler::Subject, worker::Worker};
use super::{Options, engine::Engine};
use crate::{
    api::{events::Log, protocol::Response},
    kernel::{cgroup::Hierarchies, usage::Paced},
};

/// An outlook older than this is withdrawn.
const SILENCE: Duration = Duration::from_secs(30);
/// How long a stop waits for the history to be saved.
const SAVE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_WAITING: usize = 32;
const FIRST_OUTLOOK: Duration = Duration::from_secs(5);

/// What the engine tells the profiler.
#[derive(Clone, Debug, Default, PartialEq)]
struct ProfilerInput {
    config: config::Forecast,
    /// Why nothing is to be forecast, if so.
    off: Option<Health>,
    subjects: Vec<Subject>,
}

/// What the profiler tells the engine.
#[derive(Clone)]
struct Digest {
    at: Instant,
    outlook: Option<Outlook>,
    health: Health,
    warnings: Vec<String>,
}

/// Only the latest of each counts. The lock is held for no longer than a copy takes.
struct Board {
    input: Option<ProfilerInput>,
    paced: Option<Paced>,
    digest: Digest,
    /// Of the applications of pods.
    profiles: Vec<AppProfile>,
}

#[derive(Clone)]
struct Shared(Arc<Mutex<Board>>);

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Board> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

enum Message {
    NewInput,
    Query(Option<String>, oneshot::Sender<Response>),
}

/// The engine's end.
pub(super) struct Profiler {
    outbox: SyncSender<Message>,
    board: Shared,
    input: Option<ProfilerInput>,
    thread: JoinHandle<()>,
    started: Instant,
    /// Closes when the thread ends.
    ended: Receiver<()>,
}

impl Profiler {
    /// Reads and writes nothing before its first input.
    pub(super) fn start(
        options: &Options,
        hierarchies: &Hierarchies,
        baselines: Arc<Mutex<Exchange>>,
        log: &Log,
    ) -> Result<Self> {
        let ((outbox, inbox), (running, ended)) =
            (mpsc::sync_channel(MAX_WAITING), mpsc::channel());
        let (at, health) = (Instant::now(), Health::ENFORCED);
        let digest = Digest { at, outlook: None, health, warnings: Vec::new() };
        let board = Shared(Arc::new(Mutex::new(Board {
            input: None,
            paced: None,
            digest,
            profiles: Vec::new(),
        })));
        let worker = Worker {
            state_dir: options.state_dir.clone(),
            hierarchies: hierarchies.clone(),
            board: board.clone(),
            baselines,
        };
        let log = log.clone();
        let thread = thread::Builder::new().name("profiler".into()).spawn(move || {
            worker.run(&inbox, log);
            drop(running);
        })?;
        Ok(Self { outbox, board, input: None, thread, started: at, ended })
    }

    pub(super) fn set_traffic(&self, paced: Paced) {
        self.board.lock().paced = Some(paced);
    }

    /// The answer goes straight to the caller.
    pub(super) fn query(&self, application: Option<String>, reply: oneshot::Sender<Response>) {
        if let Err(TrySendError::Full(unsent) | TrySendError::Disconnected(unsent)) =
            self.outbox.try_send(Message::Query(application, reply))
            && let Message::Query(_, reply) = unsent
        {
            let message = "the profiler is not answering: see `forecast` in `colo status`".into();
            drop(reply.send(Response::Failed { message }));
        }
    }

    pub(super) fn health(&self) -> Health {
        self.fault().unwrap_or_else(|| self.board.lock().digest.health.clone())
    }

    pub(super) fn warnings(&self) -> Vec<String> {
        self.board.lock().digest.warnings.clone()
    }

    /// Whether an outlook is to be expected in a moment.
    pub(super) fn is_starting(&self) -> bool {
        self.fault().is_none() && self.started.elapsed() < FIRST_OUTLOOK
    }

    pub(super) fn profiles(&self) -> Vec<AppProfile> {
        self.board.lock().profiles.clone()
    }

    /// Why there is no outlook, if that is certain.
    fn fault(&self) -> Option<Health> {
        let at = self.board.lock().digest.at;
        if let Some(off) = self.input.as_ref().and_then(|input| input.off.clone()) {
            Some(off)
        } else if self.thread.is_finished() {
            Some(Health::unsupported("the profiler has crashed", "restart the agent"))
        } else {
            let fix = "see whether the state directory's disk, or a read under /proc, hangs";
            (at.elapsed() > SILENCE).then(|| Health::unsupported("the profiler is silent", fix))
        }
    }

    /// Saves the history. Returns whether that ended in time.
    pub(super) fn stop(self) -> bool {
        drop(self.outbox);
        self.ended.recv_timeout(SAVE_TIMEOUT) != Err(RecvTimeoutError::Timeout)
    }

    /// `None` while there is no forecast.
    pub(super) fn outlook(&self) -> Option<Outlook> {
        let outlook = self.board.lock().digest.outlook;
        outlook.filter(|_| self.fault().is_none())
    }
}

impl Engine {
    pub(super) fn reconcile_profiles(&mut self) {
        let input = Some(self.profiler_input());
        let profiler = &mut self.profiler;
        if input != profiler.input {
            profiler.input = input.clone();
            profiler.board.lock().input = input;
            drop(profiler.outbox.try_send(Message::NewInput));
        }
    }

    fn profiler_input(&self) -> ProfilerInput {
        let (config, catalog) = (self.config.forecast.clone(), self.containers.current());
        let subjects = self.inventory.workloads.iter().map(|workload| {
            let container = catalog.name_of(&workload.path);
            Subject {
                path: workload.path.clone(),
                id: workload.id,
                application: workload.pod.as_deref().map_or_else(
                    || application::name(&workload.path, container),
                    application::of_pod,
                ),
                container: container.map(Into::into).or(workload.pod.as_ref().map(|it| it.title())),
                is_batch: workload.level.is_some(),
            }
        });
        ProfilerInput {
            off: self.why_switched_off(FeatureName::Forecast, config.enabled),
            subjects: subjects.collect(),
            config,
        }
    }
}
