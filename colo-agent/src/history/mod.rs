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
    path::Path,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        mpsc::{self, Receiver, RecvTimeoutError, SyncSender, TrySendError},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::Result;
use colo_common::cluster::{AppProfile, NamespaceUse};
use colo_core::{config, model::Health, policy::lend::Outlook, profile::baseline::Exchange};
use tokio::sync::oneshot;

use self::worker::Worker;
pub(crate) use self::{archive::path, sampler::Subject};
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
pub(crate) struct ProfilerInput {
    pub config: config::Forecast,
    /// Why nothing is to be forecast, if so.
    pub off: Option<Health>,
    pub subjects: Vec<Subject>,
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
    /// Of the applications of pods, and of their namespaces.
    profiles: (Vec<AppProfile>, Vec<NamespaceUse>),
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
pub(crate) struct Profiler {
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
    pub(crate) fn start(
        state_dir: &Path,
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
            profiles: <_>::default(),
        })));
        let worker = Worker {
            state_dir: state_dir.into(),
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

    pub(crate) fn set(&mut self, input: ProfilerInput) {
        if self.input.as_ref() != Some(&input) {
            self.board.lock().input = Some(self.input.insert(input).clone());
            drop(self.outbox.try_send(Message::NewInput));
        }
    }

    pub(crate) fn set_traffic(&self, paced: Paced) {
        self.board.lock().paced = Some(paced);
    }

    /// The answer goes straight to the caller.
    pub(crate) fn query(&self, application: Option<String>, reply: oneshot::Sender<Response>) {
        if let Err(TrySendError::Full(unsent) | TrySendError::Disconnected(unsent)) =
            self.outbox.try_send(Message::Query(application, reply))
            && let Message::Query(_, reply) = unsent
        {
            let message = "the profiler is not answering: see `forecast` in `colo status`".into();
            drop(reply.send(Response::Failed { message }));
        }
    }

    pub(crate) fn health(&self) -> Health {
        self.fault().unwrap_or_else(|| self.board.lock().digest.health.clone())
    }

    pub(crate) fn warnings(&self) -> Vec<String> {
        self.board.lock().digest.warnings.clone()
    }

    /// Whether an outlook is to be expected in a moment.
    pub(crate) fn is_starting(&self) -> bool {
        self.fault().is_none() && self.started.elapsed() < FIRST_OUTLOOK
    }

    pub(crate) fn profiles(&self) -> (Vec<AppProfile>, Vec<NamespaceUse>) {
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
    pub(crate) fn stop(self) -> bool {
        drop(self.outbox);
        self.ended.recv_timeout(SAVE_TIMEOUT) != Err(RecvTimeoutError::Timeout)
    }

    /// `None` while there is no forecast.
    pub(crate) fn outlook(&self) -> Option<Outlook> {
        let outlook = self.board.lock().digest.outlook;
        outlook.filter(|_| self.fault().is_none())
    }
}
