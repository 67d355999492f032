//! The engine: finds the workloads, tells both loops of them, and runs the slow one.

use std::{
    collections::BTreeSet,
    sync::{
        Arc, Mutex,
        mpsc::{Receiver, RecvTimeoutError},
    },
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use colo_common::kernel::Congestion;
use colo_core::{
    config::Config,
    model::{BATCH_SLICE, Event, Health, Inventory, Members, Overrides, Source},
    policy::limits::Tenant,
    profile::baseline::Exchange,
};
use sd_notify::NotifyState;

use super::{
    Options, fast_loop::FastLoop, jobs::Jobs, kubernetes::Kubernetes, metrics::Exporter, wake::Wake,
};
use crate::{
    actuator::{self, Heap, SlowActuator},
    api::events::Log,
    controllers::{FastReport, Registered, SharedLatency, Slow, SlowReport},
    discovery::{self, Containers, Rules, Tree, Vitals, Watcher},
    history::Profiler,
    kernel::{
        cgroup::Hierarchies,
        links::Change,
        traffic::{Meter, Totals},
    },
    lock::NodeLock,
    overrides_file, paths,
};

/// How often batch's files are compared with the plan, and traffic is sampled. On a crowded node
/// this and the next are [stretched](Members::stretch).
const TICK: Duration = Duration::from_secs(1);
/// How often everything is read afresh, for the changes that nothing announces.
const FULL_PASS: Duration = Duration::from_secs(5);
const VITALS: Duration = Duration::from_secs(15);
/// How long protection outlasts the last job in the batch slice, so that frequent short jobs do
/// not have it set up each time.
const LINGER: Duration = Duration::from_secs(300);

/// What must be read again in the next pass.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Stale {
    pub cgroups: bool,
    pub network: Option<Change>,
}

impl Stale {
    pub(super) const ALL: Self = Self { cgroups: true, network: Some(Change::DefaultRoute) };
}

pub(super) struct Engine {
    pub options: Options,
    pub config: Config,
    /// How many configs have been loaded since the start.
    pub reloads: u64,
    pub started: Instant,
    pub overrides: Overrides,
    /// The paths with an override that were transient units at the last look.
    pub transient_units: BTreeSet<String>,
    pub log: Log,
    pub actuator: SlowActuator,
    pub mode_problem: Option<String>,
    pub kubernetes: Option<Kubernetes>,

    pub hierarchies: Hierarchies,
    pub tree: Tree,
    pub containers: Containers,
    vitals: (Instant, Vitals),
    pub service_in_root: Option<String>,
    pub inventory: Inventory,
    /// The inventory's workloads that are on cgroup v2.
    pub members: Members,
    /// The same, as of the last pass over their files.
    pub ranked: Members,
    pub last_job: Option<Instant>,
    pub jobs: Jobs,
    /// When batch's files were last compared with the plan, and when traffic was last sampled.
    compared: Instant,
    sampled: Instant,
    /// When the workloads last changed. A new one may not be ready for its rank at once.
    changed: Instant,
    /// Whether there is anything to protect online work from.
    pub armed: bool,

    /// The workloads, and any other cgroup that has a network limit.
    pub tenants: Vec<Tenant>,
    pub are_tenants_new: bool,
    pub meter: Meter,

    pub controllers: Vec<Box<dyn Registered<Slow>>>,
    pub slow: SlowReport,
    pub fast_loop: FastLoop,
    pub profiler: Profiler,
    /// Whether the agent's own memory is locked.
    pub residence: Health,
    pub census: super::usage::Census,
    pub exporter: Exporter,
    pub baselines: Arc<Mutex<Exchange>>,
    pub latency: SharedLatency,
    /// The fast loop's, as of the last pass.
    pub report: FastReport,
    /// Why the config file is not the one in force.
    pub bad_config: Option<String>,
    /// What has been said already, and is still true.
    pub announced: BTreeSet<String>,
}

impl Engine {
    pub(super) fn new(
        lock: Arc<NodeLock>,
        options: Options,
        config: Config,
        watcher: Option<Watcher>,
        containers: Containers,
        kubernetes: Option<Kubernetes>,
        exporter: Exporter,
    ) -> Result<Self> {
        let overrides = overrides_file::load(&options.state_dir)?;
        let log = Log::open(&options.state_dir);
        let actuator = SlowActuator::open(lock, &options.state_dir, options.dry_run, &log)?;
        let hierarchies = Hierarchies::find()?;
        let (baselines, latency) = (Arc::default(), SharedLatency::default());
        Ok(Self {
            actuator,
            fast_loop: FastLoop::start(
                options.dry_run,
                &log,
                Arc::clone(&baselines),
                latency.clone(),
                kubernetes.as_ref().map(Kubernetes::api),
            )?,
            profiler: Profiler::start(
                &options.state_dir,
                &hierarchies,
                Arc::clone(&baselines),
                &log,
            )?,
            baselines,
            latency,
            mode_problem: None,
            reloads: 0,
            started: Instant::now(),
            kubernetes,
            report: FastReport::default(),
            census: <_>::default(),
            exporter,
            residence: actuator::stay_resident(),
            controllers: crate::controllers::all().slow,
            slow: SlowReport::default(),
            options,
            config,
            overrides,
            transient_units: BTreeSet::new(),
            log,
            tree: Tree::new(hierarchies.clone(), watcher),
            hierarchies,
            containers,
            vitals: (Instant::now(), Vitals::default()),
            service_in_root: None,
            inventory: Inventory::default(),
            members: Members::default(),
            ranked: Members::default(),
            last_job: None,
            jobs: Jobs::load(),
            compared: Instant::now(),
            sampled: Instant::now(),
            changed: Instant::now(),
            armed: false,
            tenants: Vec::new(),
            are_tenants_new: false,
            meter: Meter::default(),
            bad_config: None,
            announced: BTreeSet::new(),
        })
    }

    pub(super) fn run(mut self, inbox: &Receiver<Wake>) -> Result<()> {
        let mode = if self.options.dry_run { ", in a dry run" } else { "" };
        let started = format!("colo-agent {} started{mode}", env!("CARGO_PKG_VERSION"));
        self.log.record_quietly(Event::state(&started));
        Log::set_running(&self.options.state_dir, true);
        self.reconcile(Stale::ALL);
        tracing::info!("{started}: {}", self.states());
        notify(&[NotifyState::Ready]);

        let (mut stale, mut heap) = (Stale::default(), Heap::default());
        let (mut next_tick, mut next_full) = (Instant::now() + TICK, Instant::now() + FULL_PASS);
        let mut rest_until = Instant::now();
        loop {
            let due = if stale == Stale::default() { next_tick } else { rest_until.min(next_tick) };
            let now = Instant::now();
            if now < due {
                match inbox.recv_timeout(due - now) {
                    Ok(Wake::Cgroups) => stale.cgroups = true,
                    Ok(Wake::Network(change)) => stale.network = stale.network.max(Some(change)),
                    Ok(Wake::Call(call)) => self.handle(call),
                    Ok(Wake::Scrape(reply)) => self.answer_scrape(reply),
                    Ok(Wake::Pod(pod)) => {
                        self.expect_pod(*pod);
                        self.reconcile(Stale { cgroups: true, network: None });
                    }
                    Ok(Wake::Reload) => drop(self.reload(None)),
                    Ok(Wake::Stop) | Err(RecvTimeoutError::Disconnected) => return self.stop(),
                    Err(RecvTimeoutError::Timeout) => {}
                }
                continue;
            }
            if now >= next_full {
                stale = Stale { cgroups: true, network: stale.network.max(Some(Change::Device)) };
                next_full = now + self.members.stretch(FULL_PASS);
                heap.trim();
            }
            let mut traffic = None;
            if now >= next_tick && self.is_due(self.sampled) {
                (self.sampled, traffic) = (now, self.sample_traffic());
            }
            self.pass(std::mem::take(&mut stale), traffic.as_ref());
            if now >= next_tick {
                ensure!(!self.fast_loop.has_died(), "the fast loop has crashed");
                if self.report.at.is_some_and(|at| at.elapsed() < FULL_PASS) {
                    notify(&[NotifyState::Watchdog]);
                }
                next_tick = Instant::now() + TICK;
            }
            self.log.count(|tally| tally.engine.add(now.elapsed()));
            // However fast things change, most of the time is left for calls, and for others' work.
            rest_until = Instant::now() + now.elapsed() * 4;
        }
    }

    fn stop(mut self) -> Result<()> {
        notify(&[NotifyState::Stopping]);
        let keep = std::fs::remove_file(paths::KEEP_ON_EXIT).is_ok() || self.options.keep_on_exit;
        let removal =
            self.kubernetes.as_ref().and_then(|it| Some((it, it.why_removed(&self.options)?)));
        if let Some((kubernetes, why)) = removal {
            self.log.record(Event::state("Colo is being removed from the node").because(why));
            kubernetes.withdraw(&self.log);
        }
        let keep = keep && removal.is_none();
        self.release_escaped(&self.members.clone());
        self.jobs.save(true);
        let mut problems = self.fast_loop.stop();
        problems.extend(self.actuator.stop(keep));
        if !self.profiler.stop() {
            self.log
                .record(Event::warning("the latest profiles are not saved: the disk is too slow"));
        }
        let how = if keep { ", leaving protection in force" } else { "" };
        self.log.record(Event::state(format!("colo-agent stopped{how}")));
        Log::set_running(&self.options.state_dir, false);
        problems.extend(self.mode_problem);
        if let Some(it) = self.kubernetes.filter(|_| problems.is_empty()) {
            drop(self.log);
            it.forget_all_if_restored(&self.options.state_dir);
        }
        ensure!(
            problems.is_empty(),
            "not everything was put back; run `colo restore` to try again: {}",
            problems.join("; ")
        );
        Ok(())
    }

    pub(super) fn reconcile(&mut self, stale: Stale) {
        self.pass(stale, None);
    }

    fn pass(&mut self, mut stale: Stale, traffic: Option<&(Totals, Congestion)>) {
        // A pod, a label or a config is news that comes as stale cgroups.
        if (stale.cgroups && self.hear_cluster()) | self.follow_mode() {
            stale = Stale::ALL;
        }
        self.decide_lending();
        if stale.cgroups
            || (self.armed
                && self.jobs.tracked.is_none_or(|at| self.is_due(at) && at.elapsed() > TICK / 2))
        {
            stale.cgroups |= self.track_jobs();
        }
        if stale.cgroups {
            self.discover();
            self.find_tenants();
            let input = self.profiler_input();
            self.profiler.set(input);
        }
        self.actuator.reap_jobs(self.armed);
        // Transient measures rest on controllers that the pass below may disable, so they go first.
        let input = self.input();
        self.fast_loop.set_outlook(self.profiler.outlook());
        self.fast_loop.set(&input);
        let last = std::mem::replace(&mut self.report, self.fast_loop.report());
        let is_news = self.changed.elapsed() < FULL_PASS
            || last.culprits != self.report.culprits
            || last.expects_peak != self.report.expects_peak;
        let is_due = stale.cgroups || is_news || self.is_due(self.compared);
        if is_due {
            self.compared = Instant::now();
            self.release_escaped(&input.members);
        }
        self.run_controllers(&input, stale, is_due, traffic);
        if self.slow.scheduler != input.scheduler {
            // The other controllers go by it.
            return self.pass(Stale { cgroups: true, network: None }, None);
        }
        self.reconcile_metrics();
        self.tell_cluster();
        self.announce();
    }

    /// Whether this tick is the one for what was `last` done then. With few workloads, each is.
    fn is_due(&self, last: Instant) -> bool {
        let pause = self.members.stretch(TICK);
        pause == TICK || last.elapsed() >= pause
    }

    /// Runs before a workload that has ended is forgotten, as its originals are needed.
    fn release_escaped(&mut self, members: &Members) {
        let earlier = std::mem::replace(&mut self.ranked, members.clone());
        if let Some(escaped) = &self.report.escaped {
            self.actuator.release_escaped(escaped, [&earlier, members]);
        }
    }

    fn discover(&mut self) {
        self.tree.forget_removed();
        self.drop_overrides_of_ended_units();
        let mut found = self.classify(None);
        let has_rules = self.config.workloads.iter().any(|rule| rule.selector.needs_containers());
        if has_rules || !self.config.forecast.enabled {
            self.containers.refresh(&found.containers);
        } else {
            self.containers.learn_names(found.workloads.iter().map(|it| it.path.as_str()));
        }
        if has_rules && self.containers.await_first(&found.containers) {
            found = self.classify(None);
        }
        let known: BTreeSet<_> = self.inventory.batch().map(|(w, _)| (&w.path, w.id)).collect();
        let is_new = found.batch().any(|(w, _)| !known.contains(&(&w.path, w.id)));
        let matters = !known.is_empty() || !found.refused.is_empty();
        if is_new || (matters && self.vitals.0.elapsed() >= VITALS) {
            self.rescan_vitals();
            found = self.classify(None);
        }

        if found.batch().any(|(workload, _)| {
            matches!(workload.source, Source::BatchSlice | Source::Job | Source::Session)
                && workload.path != BATCH_SLICE
        }) {
            self.last_job = Some(Instant::now());
        }
        self.armed = self.last_job.is_some_and(|at| at.elapsed() < LINGER)
            || self.kubernetes.as_ref().is_some_and(|it| it.has_batch(&self.config.kubernetes))
            || self.overrides.classes.values().any(Option::is_some)
            || self.config.workloads.iter().any(|rule| rule.batch_level().is_some());
        found
            .changes_since(&self.inventory, &self.config.workloads)
            .into_iter()
            .for_each(|event| self.log.record(event));
        let changed =
            std::mem::replace(&mut self.inventory, found).workloads != self.inventory.workloads;
        if let Some(root) = self.hierarchies.unified.as_ref().filter(|_| changed) {
            (self.members, self.changed) = (Members::of(&self.inventory, root), Instant::now());
        }
        self.are_tenants_new |= changed;
    }

    pub(super) fn rescan_vitals(&mut self) {
        self.vitals = (Instant::now(), Vitals::scan());
        self.service_in_root =
            self.hierarchies.root().as_ref().and_then(discovery::service_in_root);
    }

    /// Classifies under the overrides in force, or under others to see what they would do.
    pub(super) fn classify(&mut self, overrides: Option<&Overrides>) -> Inventory {
        let rules = Rules {
            overrides: &overrides.unwrap_or(&self.overrides).classes,
            config: &self.config.workloads,
            vitals: &self.vitals.1,
            sessions: &self.jobs.ledger.sessions,
            jobs_per_user: self.config.jobs.per_user,
            is_installed: crate::kernel::systemd::is_installed,
            containers: &self.containers.current(),
            kubelet: self.kubernetes.as_ref().and_then(|it| it.kubelet(&self.config)),
        };
        discovery::classify(&rules, |path| self.tree.list(path))
    }
}

/// Does nothing unless systemd started the agent.
pub(super) fn notify(states: &[NotifyState]) {
    let _ = sd_notify::notify(states);
}
