//! The reconcile loop: find the workloads, then sense, plan and enforce each feature.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc, Mutex,
        mpsc::{Receiver, RecvTimeoutError},
    },
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use colo_common::kernel::Direction;
use colo_core::{
    config::Config,
    model::{BATCH_SLICE, Event, Inventory, Members, Overrides, Source},
    profile::baseline::Exchange,
};
use sd_notify::NotifyState;

use super::{
    Options,
    control::{Control, Report},
    kubernetes::Kubernetes,
    metrics::Exporter,
    network::Network,
    profiler::Profiler,
    wake::Wake,
};
use crate::{
    actuator::{Enforcer, Heap},
    api::events::Log,
    discovery::{self, Containers, Rules, Tree, Vitals, Watcher},
    kernel::{cgroup::Hierarchies, links::Change},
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
    pub lock: Arc<NodeLock>,
    pub options: Options,
    pub config: Config,
    pub overrides: Overrides,
    /// The paths with an override that were transient units at the last look.
    pub transient_units: BTreeSet<String>,
    pub log: Log,
    /// `None` in a dry run.
    pub enforcer: Option<Enforcer>,
    /// The enforcer from before a dry run, until it has put everything back.
    pub retiring: Option<Enforcer>,
    pub mode_problems: Vec<String>,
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
    /// When batch's files were last compared with the plan, and when traffic was last sampled.
    compared: Instant,
    sampled: Instant,
    /// When the workloads last changed. A new one may not be ready for its rank at once.
    changed: Instant,
    /// Whether there is anything to protect online work from.
    pub armed: bool,

    pub cpu: super::cpu::Cpu,
    pub network: Network,
    pub cache: super::cache::Cache,
    pub io: super::io::Io,
    pub memory: super::memory::Memory,
    pub profiler: Profiler,
    pub control: Control,
    pub drain: super::drain::Drain,
    pub census: super::usage::Census,
    pub exporter: Exporter,
    pub baselines: Arc<Mutex<Exchange>>,
    /// The control loop's, as of the last pass.
    pub report: Report,
    /// What could not be put back, by the kind of pass that found it.
    pub problems: BTreeMap<bool, Vec<String>>,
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
        let enforcer =
            (!options.dry_run).then(|| Enforcer::open(&lock, &options.state_dir, log.clone()));
        let hierarchies = Hierarchies::find()?;
        let baselines = Arc::default();
        Ok(Self {
            enforcer: enforcer.transpose()?,
            control: Control::start(
                options.dry_run,
                &log,
                Arc::clone(&baselines),
                kubernetes.as_ref().map(Kubernetes::api),
            )?,
            profiler: Profiler::start(&options, &hierarchies, Arc::clone(&baselines), &log)?,
            baselines,
            lock,
            retiring: None,
            mode_problems: Vec::new(),
            kubernetes,
            report: Report::default(),
            drain: <_>::default(),
            census: <_>::default(),
            exporter,
            cache: <_>::default(),
            io: <_>::default(),
            memory: super::memory::Memory::new(),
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
            compared: Instant::now(),
            sampled: Instant::now(),
            changed: Instant::now(),
            armed: false,
            cpu: <_>::default(),
            network: <_>::default(),
            problems: BTreeMap::new(),
            bad_config: None,
            announced: BTreeSet::new(),
        })
    }

    pub(super) fn run(mut self, inbox: &Receiver<Wake>) -> Result<()> {
        let mode = if self.options.dry_run { ", in a dry run" } else { "" };
        self.log.record(Event::state(format!(
            "colo-agent {} started{mode}",
            env!("CARGO_PKG_VERSION")
        )));
        self.reconcile(Stale::ALL);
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
            self.reconcile(std::mem::take(&mut stale));
            if now >= next_tick {
                if self.is_due(self.sampled) {
                    self.sampled = now;
                    self.sample_traffic();
                }
                ensure!(!self.control.has_died(), "the control loop has crashed");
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
        let undo = if keep { Enforcer::undo_transient } else { Enforcer::undo_all };
        self.release_escaped(&self.members.clone());
        let mut problems = self.control.stop();
        problems.extend(self.enforcer.as_mut().map(undo).unwrap_or_default());
        if !self.profiler.stop() {
            self.log
                .record(Event::warning("the latest profiles are not saved: the disk is too slow"));
        }
        let how = if keep { ", leaving protection in force" } else { "" };
        self.log.record(Event::state(format!("colo-agent stopped{how}")));
        problems.append(&mut self.mode_problems);
        if let Some(it) = self.kubernetes.filter(|_| problems.is_empty()) {
            drop((self.log, self.enforcer, self.retiring));
            it.forget_all_if_restored(&self.options.state_dir);
        }
        ensure!(
            problems.is_empty(),
            "not everything was put back; run `colo restore` to try again: {}",
            problems.join("; ")
        );
        Ok(())
    }

    pub(super) fn reconcile(&mut self, mut stale: Stale) {
        // A pod, a label or a config is news that comes as stale cgroups.
        if (stale.cgroups && self.hear_cluster()) | self.follow_mode() {
            stale = Stale::ALL;
        }
        self.decide_lending();
        let (batch, limited) =
            (self.network_batch(), Direction::BOTH.map(|it| self.has_limits(it)));
        let changed = stale.cgroups && (self.discover() | self.find_tenants());
        let untold = changed
            && self
                .enforcer
                .as_mut()
                .is_some_and(|enforcer| enforcer.set_tenants(&self.network.tenants).is_err());
        if batch != self.network_batch()
            || untold
            || limited != Direction::BOTH.map(|it| self.has_limits(it))
        {
            stale.network = Some(Change::DefaultRoute);
        } else if self.network.awaits_veths() {
            stale.network = stale.network.max(Some(Change::Device));
        }
        if let Some(enforcer) = &mut self.enforcer {
            enforcer.reap_jobs(self.armed);
        }
        if stale.cgroups {
            self.reconcile_profiles();
        }
        // Transient measures rest on controllers that the pass below may disable, so they go first.
        let input = self.control_input();
        self.control.set_outlook(self.profiler.outlook());
        self.control.set(&input);
        let last = std::mem::replace(&mut self.report, self.control.report());
        let is_news = self.changed.elapsed() < FULL_PASS
            || last.culprits != self.report.culprits
            || last.expects_peak != self.report.expects_peak;
        self.advance_drain(&input.members);
        if stale.cgroups || is_news || self.is_due(self.compared) {
            self.reconcile_files(&input.members);
        }
        if let Some(change) = stale.network {
            self.reconcile_network(change);
            self.finish_pass(true);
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

    fn reconcile_files(&mut self, members: &Members) {
        self.compared = Instant::now();
        self.release_escaped(members);
        self.reconcile_limits(members);
        self.reconcile_cpu();
        self.kubernetes.iter().for_each(|it| it.release_pods(members));
        self.reconcile_memory(members);
        self.reconcile_cache(&self.report.culprits.clone());
        self.reconcile_io(members);
        self.finish_pass(false);
    }

    fn finish_pass(&mut self, of_network: bool) {
        let problems = self.enforcer.as_mut().map(Enforcer::finish_pass);
        self.problems.insert(of_network, problems.unwrap_or_default());
    }

    /// Returns whether the workloads have changed.
    fn discover(&mut self) -> bool {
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

        if found.batch().any(|(w, _)| w.source == Source::BatchSlice && w.path != BATCH_SLICE) {
            self.last_job = Some(Instant::now());
        }
        self.armed = self.last_job.is_some_and(|at| at.elapsed() < LINGER)
            || self.kubernetes.as_ref().is_some_and(|it| it.has_batch(&self.config.kubernetes))
            || self.overrides.classes.values().any(Option::is_some)
            || self.config.workloads.iter().any(|rule| rule.batch_level().is_some());
        found.changes_since(&self.inventory).into_iter().for_each(|event| self.log.record(event));
        let changed =
            std::mem::replace(&mut self.inventory, found).workloads != self.inventory.workloads;
        if let Some(root) = self.hierarchies.unified.as_ref().filter(|_| changed) {
            (self.members, self.changed) = (Members::of(&self.inventory, root), Instant::now());
        }
        changed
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
            containers: &self.containers.current(),
            kubelet: self.kubernetes.as_ref().and_then(|it| it.kubelet(&self.config.kubernetes)),
        };
        discovery::classify(&rules, |path| self.tree.list(path))
    }
}

/// Does nothing unless systemd started the agent.
pub(super) fn notify(states: &[NotifyState]) {
    let _ = sd_notify::notify(states);
}
