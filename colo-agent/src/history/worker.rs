//! The profiler's thread.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{
        Arc, Mutex, PoisonError,
        mpsc::{Receiver, RecvTimeoutError},
    },
    time::{Duration, Instant},
};

use colo_core::{
    model::{Event, Health},
    policy::lend::{CPU_MEAN, Lender, Outlook, Supply},
    profile::{
        baseline::{self, Exchange, Lines},
        history::{History, MAX_APPLICATIONS},
    },
};
use jiff::Timestamp;

use super::{
    Digest, Message, ProfilerInput, Shared,
    archive::Archive,
    forecasts::{Forecasts, RESOURCES},
    sampler::{Sample, Sampler},
};
use crate::{
    api::{events::Log, protocol::Response},
    kernel::cgroup::Hierarchies,
};

const TICK: Duration = Duration::from_secs(1);
/// However fast workloads come and go, passes are this far apart.
const REST: Duration = Duration::from_millis(200);
/// How often the profiles for the cluster are worked out, and the least that each one adds to that.
const SUMMARY: Duration = Duration::from_secs(5);
const PER_PROFILE: Duration = Duration::from_millis(100);

pub(super) struct Worker {
    pub state_dir: PathBuf,
    pub hierarchies: Hierarchies,
    pub board: Shared,
    pub baselines: Arc<Mutex<Exchange>>,
}

/// What exists only while the config enables the feature.
pub(super) struct Live {
    pub input: ProfilerInput,
    pub history: History,
    pub sampler: Sampler,
    /// `None` while the feature is off.
    pub forecasts: Option<Forecasts>,
    pub outlook: Option<Outlook>,
    archive: Archive,
    lender: Lender,
    /// Online's recent mean. One sample is too short to lend by.
    online_cpu: Option<f64>,
    began: Instant,
    summarised: Instant,
    /// Whether the node's last finished step is recent, and no relic of an earlier agent's.
    is_current: bool,
}

impl Worker {
    pub(super) fn run(self, inbox: &Receiver<Message>, log: Log) {
        let mut live: Option<Live> = None;
        let (mut last, mut next) = (Instant::now(), Instant::now() + TICK);
        loop {
            let input = self.board.lock().input.take();
            match input {
                Some(input) if input.config.enabled => {
                    next = if live.is_some() { next.min(last + REST) } else { Instant::now() };
                    let live = live.get_or_insert_with(|| Live::open(&self));
                    live.set(input, &self.baselines);
                    self.publish(live);
                }
                Some(_) => self.close(live.take(), &log),
                None => {}
            }
            if Instant::now() >= next {
                (last, next) = (Instant::now(), Instant::now() + TICK);
                self.pass(live.as_mut(), last);
            }
            match inbox.recv_timeout(next.saturating_duration_since(Instant::now())) {
                Ok(Message::Query(application, reply)) => {
                    let message = "the config disables profiles: set `enabled = true` under \
                                   [forecast], and run `colo reload`";
                    let disabled = || Response::Failed { message: message.into() };
                    let answer = |live: &Live| live.answer(application.as_deref());
                    drop(reply.send(live.as_ref().map_or_else(disabled, answer)));
                }
                Ok(Message::NewInput) | Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return self.close(live, &log),
            }
        }
    }

    fn pass(&self, live: Option<&mut Live>, now: Instant) {
        let paced = self.board.lock().paced.take();
        let Some(live) = live else { return self.board.lock().digest.at = now };
        if let Some(paced) = paced {
            live.sampler.paced = paced;
        }
        live.sample(now);
        live.keep_baselines(&self.baselines);
        live.archive.tick(&live.history);
        let count = u32::try_from(live.history.applications.len()).unwrap_or(u32::MAX);
        if now >= live.summarised + SUMMARY.max(PER_PROFILE * count) {
            live.summarised = now;
            let summary = (live.cluster_profiles(), live.namespaces());
            self.board.lock().profiles = summary;
        }
        self.publish(live);
    }

    fn publish(&self, live: &Live) {
        let (health, warnings) = (live.health(), live.warnings());
        let digest = Digest { at: Instant::now(), outlook: live.outlook, health, warnings };
        self.board.lock().digest = digest;
    }

    fn close(&self, live: Option<Live>, log: &Log) {
        let Some(mut live) = live else { return };
        live.forecasts = None;
        live.keep_baselines(&self.baselines);
        if let Some(failure) = live.archive.close(&live.history) {
            log.record(Event::warning(failure));
        }
        let digest = &mut self.board.lock().digest;
        (digest.outlook, digest.warnings) = (None, Vec::new());
    }
}

impl Live {
    fn open(worker: &Worker) -> Self {
        let (archive, mut history) = Archive::open(&worker.state_dir);
        history.advance(Timestamp::now().as_second());
        let newest = history.node.online.after(0).last();
        Self {
            is_current: newest.is_some_and(|it| it.number.abs_diff(history.step()) <= 2),
            input: ProfilerInput::default(),
            history,
            sampler: Sampler::new(worker.hierarchies.clone()),
            forecasts: None,
            outlook: None,
            archive,
            lender: Lender::default(),
            online_cpu: None,
            began: Instant::now(),
            summarised: Instant::now(),
        }
    }

    fn set(&mut self, input: ProfilerInput, baselines: &Mutex<Exchange>) {
        let miss_rate = input.config.miss_rate;
        if input.off.is_some() {
            (self.forecasts, self.outlook, self.lender) = (None, None, Lender::default());
        } else if self.forecasts.is_none() || miss_rate != self.input.config.miss_rate {
            self.forecasts = Some(Forecasts::new(miss_rate.fraction()));
        }
        self.keep_baselines(baselines);
        let new = self.sampler.follow(&input.subjects, Instant::now());
        let mut exchange = baselines.lock().unwrap_or_else(PoisonError::into_inner);
        exchange.stored.retain(|path, _| self.sampler.get(path).is_some());
        for subject in new {
            if let Some(application) = self.history.applications.get(&subject.application) {
                exchange.learnt.remove(&subject.path);
                exchange.stored.insert(subject.path.clone(), application.baselines.clone());
            }
        }
        self.input = input;
    }

    fn sample(&mut self, now: Instant) {
        if self.history.advance(Timestamp::now().as_second()) > 0 {
            self.is_current |= self.sampler.usage.online.cpu.is_some();
        }
        let samples = self.sampler.workloads(now);
        let span = self.sampler.read_node(now);
        let running = self.sampler.applications();
        // Asked once, or each application that has no place would search all the places in vain.
        let is_full = self.history.is_full(|name| running.contains(name));
        for Sample { application, is_batch, usage, span } in samples {
            if !is_full || self.history.applications.contains_key(&application) {
                self.history.add(&application, &usage, span, |name| running.contains(name));
            }
            let mut instances = self.sampler.running().map(|it| &it.subject);
            let is_batch =
                is_batch && instances.all(|it| it.is_batch || it.application != application);
            if self.history.set_class(&application, is_batch) && self.forecasts.is_some() {
                self.forecasts = Some(Forecasts::new(self.input.config.miss_rate.fraction()));
            }
        }
        if let (Some(forecasts), Some(node)) = (&mut self.forecasts, self.sampler.node) {
            forecasts.tick(&self.history, &running, [node.cores, node.memory]);
        }
        if let Some(span) = span {
            self.history.add_node(&self.sampler.usage, span);
            let weight = span.div_duration_f64(CPU_MEAN).min(1.0);
            let mean = |now: f64| self.online_cpu.map_or(now, |mean| mean + weight * (now - mean));
            self.online_cpu = self.sampler.usage.online.cpu.map(|now| mean(now.value));
            if let Some([cpu, memory]) = self.supplies() {
                let config = &self.input.config;
                self.outlook = Some(self.lender.update(self.began.elapsed(), config, cpu, memory));
            }
        } else if self.sampler.node.is_none() {
            self.outlook = None;
        }
    }

    fn supplies(&self) -> Option<[Supply; 2]> {
        let (forecasts, node) = (self.forecasts.as_ref()?, self.sampler.node?);
        // An allowance rises slowly, so a cold moment at each restart would cost batch many minutes.
        if self.is_current && forecasts.is_starting() {
            return None;
        }
        let (series, usage) = (&self.history.node.online, &self.sampler.usage);
        let latest = forecasts.of(None, series);
        let supply = |index: usize, capacity: f64| {
            let resource = RESOURCES[index];
            let online =
                self.online_cpu.filter(|_| index == 0).unwrap_or(usage.online[resource]?.value);
            let cold = || forecasts.cold(series.so_far()[resource].unwrap_or(online), capacity);
            Some(Supply {
                capacity,
                online,
                batch: usage.batch[resource].map_or(0.0, |batch| batch.value),
                forecast: latest[index].filter(|_| self.is_current).unwrap_or_else(cold),
            })
        };
        Some([supply(0, node.cores)?, supply(1, node.memory)?])
    }

    /// Of an application's instances, the one that has learnt longest speaks for it.
    fn keep_baselines(&mut self, baselines: &Mutex<Exchange>) {
        let learnt =
            std::mem::take(&mut baselines.lock().unwrap_or_else(PoisonError::into_inner).learnt);
        let mut best = BTreeMap::<&str, Lines>::new();
        for (path, lines) in learnt {
            if let Some(followed) = self.sampler.get(&path) {
                baseline::keep_longer(
                    best.entry(&followed.subject.application).or_default(),
                    lines,
                );
            }
        }
        for (name, lines) in best {
            if let Some(application) = self.history.applications.get_mut(name) {
                application.baselines.extend(lines);
            }
        }
    }

    pub(super) fn health(&self) -> Health {
        let Some(forecasts) = &self.forecasts else {
            return self.input.off.clone().unwrap_or(Health::ENFORCED);
        };
        if self.sampler.node.is_none() && self.began.elapsed() > 5 * TICK {
            Health::unsupported("cannot read /proc/stat or /proc/meminfo", "mount all of /proc")
        } else if forecasts.is_behind(&self.history.node.online) {
            Health::degraded(
                "training has failed or gets no CPU time, so the forecast is that of a cold node",
                "see the agent's log, and leave it some CPU time",
            )
        } else {
            Health::ENFORCED
        }
    }

    pub(super) fn warnings(&self) -> Vec<String> {
        let is_crowded = self.history.applications.len() >= MAX_APPLICATIONS
            && self.sampler.applications().len() > MAX_APPLICATIONS;
        let crowded = is_crowded.then(|| {
            format!(
                "more than {MAX_APPLICATIONS} applications run, and the rest have no profile: use \
                 rules that name their parents"
            )
        });
        self.archive.warnings().chain(crowded).collect()
    }
}
