//! The fast loop: every 100 ms, on a thread of its own, its controllers measure harm and answer it.
//!
//! The engine may wait for a disk, netlink or systemd. This loop waits for none of them: it is told
//! who is on the node, and all that it does is transient.

use std::{
    sync::{
        Arc, Mutex, PoisonError,
        mpsc::{self, Receiver, RecvTimeoutError, Sender},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::Result;
use colo_core::{model::Member, policy::lend::Outlook, profile::baseline::Exchange};

use crate::{
    actuator::{ApiServer, Context, FastActuator, TransientPlan},
    api::events::Log,
    controllers::{
        self, Fast, FastNews, FastReport, Registered, SharedLatency, Summary, TICK, Tick,
    },
    input::Input,
    kernel::NodeView,
};

/// How long the engine waits for an answer, before it goes on without.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

enum Message {
    /// The sender is dropped once the input is in force.
    Input(Box<Input>, Sender<()>),
    Outlook(Option<Box<Outlook>>),
    /// Some task has waited for memory.
    Stall,
    /// `colo off --evict-batch`.
    Drain(Vec<Member>),
    Stop,
}

/// The engine's end of the loop.
pub(super) struct FastLoop {
    outbox: Sender<Message>,
    report: Arc<Mutex<FastReport>>,
    input: Option<Input>,
    thread: JoinHandle<Vec<String>>,
    echo: JoinHandle<()>,
}

impl FastLoop {
    pub(super) fn start(
        dry_run: bool,
        log: &Log,
        baselines: Arc<Mutex<Exchange>>,
        latency: SharedLatency,
        api: Option<ApiServer>,
    ) -> Result<Self> {
        let (log, echo) = log.detached()?;
        let ((outbox, inbox), report) = (mpsc::channel(), Arc::default());
        let (actuator, waker, shared) =
            (FastActuator::open(dry_run, &log, api)?, outbox.clone(), Arc::clone(&report));
        let wake = Arc::new(move || drop(waker.send(Message::Stall)));
        let news =
            FastNews { on_memory_stall: Some(wake), baselines, latency, ..FastNews::default() };
        let run = move || {
            Loop { controllers: controllers::all().fast, actuator, news, log }.run(&inbox, &shared)
        };
        let thread = thread::Builder::new().name("control".into()).spawn(run)?;
        Ok(Self { outbox, report, input: None, thread, echo })
    }

    pub(super) fn drain(&self, victims: Vec<Member>) {
        let _ = self.outbox.send(Message::Drain(victims));
    }

    /// Returns once the input is in force.
    pub(super) fn set(&mut self, input: &Input) {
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

    pub(super) fn report(&self) -> FastReport {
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
        outcome.unwrap_or_else(|_| vec!["the fast loop had crashed".into()])
    }
}

struct Loop {
    controllers: Vec<Box<dyn Registered<Fast>>>,
    actuator: FastActuator,
    news: FastNews,
    log: Log,
}

impl Loop {
    fn run(mut self, inbox: &Receiver<Message>, shared: &Mutex<FastReport>) -> Vec<String> {
        let start = Instant::now();
        let (mut input, mut next) = (None, Duration::MAX);
        loop {
            let (mut done, mut has_memory_stall) = (None, false);
            match inbox.recv_timeout(next.saturating_sub(start.elapsed())) {
                Ok(Message::Input(new, sender)) => (input, done) = (Some(new), Some(sender)),
                Ok(Message::Outlook(outlook)) => {
                    self.news.outlook = outlook.map(|outlook| *outlook);
                    continue;
                }
                Ok(Message::Stall) => has_memory_stall = true,
                Ok(Message::Drain(victims)) => self.actuator.drain(victims),
                Err(RecvTimeoutError::Timeout) => {}
                Ok(Message::Stop) | Err(RecvTimeoutError::Disconnected) => break,
            }
            (self.news.is_new_input, self.news.has_memory_stall) =
                (done.is_some(), has_memory_stall);
            if let Some(input) = &input {
                let (now, mut report) = (start.elapsed(), FastReport::default());
                next = self.tick(now, input, &mut report);
                *shared.lock().unwrap_or_else(PoisonError::into_inner) = report;
                self.log.count(|tally| tally.control.add(start.elapsed() - now));
            }
        }
        drop(self.controllers);
        self.actuator.lift()
    }

    /// Returns when the next tick is due.
    fn tick(&mut self, now: Duration, input: &Input, report: &mut FastReport) -> Duration {
        let Self { controllers, actuator, news, log } = self;
        let (node, mut plan) = (&NodeView::default(), TransientPlan::default());
        let context = Context { now, input, is_new_input: news.is_new_input, node, log };
        actuator.collect(&context);

        let mut tick = Tick::new(now, input, node, actuator, log, &*news);
        controllers.iter_mut().for_each(|controller| _ = controller.plan(&mut tick, &mut plan));
        log.set_victims(std::mem::take(&mut plan.victims));
        let next = tick
            .next
            .min(now + TICK)
            .min(actuator.evict(&context, &mut plan).unwrap_or(Duration::MAX));
        let mut tick = Tick { next, ..Tick::new(now, input, node, actuator, log, &*news) };
        controllers.iter_mut().for_each(|controller| controller.revise(&mut tick, &mut plan));
        let next = tick.next;
        report.culprits = std::mem::take(&mut plan.culprits);
        actuator.apply(&context, plan);

        controllers.iter_mut().for_each(|controller| controller.report(actuator.outcome(), report));
        report.summary = Summary::of(controllers);
        for (feature, health) in actuator.failures(&input.members) {
            report.summary.add(feature, health);
        }
        report.summary.not_undone.extend_from_slice(&actuator.problems);
        (report.measures, report.at) = (actuator.measures(), Some(Instant::now()));
        next
    }
}
