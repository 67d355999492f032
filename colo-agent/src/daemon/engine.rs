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
    cgroup::Hierarchies,
    config::Config,
    enforce::{Enforcer, Heap},
    lock::NodeLock,
    overrides::Overrides,
    paths::{self, BATCH_SLICE},
    profile::baseline::Exchange,
    report::{
        api::{Feature, FeatureName, Health, State},
        events::{Event, Log},
    },
    sense::links::Change,
    workload::{self, Containers, Inventory, Rules, Source, Tree, Vitals, Watcher},
};

/// How often batch's files are compared with the plan.
const TICK: Duration = Duration::from_secs(1);
/// How often everything is read afresh, for the changes that nothing announces.
const FULL_PASS: Duration = Duration::from_secs(5);
const VITALS: Duration = Duration::from_secs(15);
/// How long pacing outlasts the last job in the batch slice, so that frequent short jobs do not
/// have the qdisc replaced each time.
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
    pub inventory: Inventory,
    last_job: Option<Instant>,
    /// Whether there is anything to protect online work from.
    pub armed: bool,

    pub cpu: super::cpu::Cpu,
    pub network: Network,
    pub cache: super::cache::Cache,
    pub io: super::io::Io,
    pub memory: super::memory::Memory,
    pub profiler: Profiler,
    pub control: Control,
    pub sweep: super::sweep::Sweep,
    pub census: super::usage::Census,
    pub exporter: Exporter,
    pub baselines: Arc<Mutex<Exchange>>,
    /// The control loop's, as of the last pass.
    pub report: Report,
    /// What could not be put back, by the kind of pass that found it.
    problems: BTreeMap<bool, Vec<String>>,
    /// Why the config file is not the one in force.
    pub bad_config: Option<String>,
    /// What has been said already, and is still true.
    announced: BTreeSet<String>,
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
        let overrides = Overrides::load(&options.state_dir)?;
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
            sweep: <_>::default(),
            census: <_>::default(),
            exporter,
            cache: <_>::default(),
            io: <_>::default(),
            memory: super::memory::Memory::new(),
            options,
            config,
            overrides,
            log,
            tree: Tree::new(hierarchies.clone(), watcher),
            hierarchies,
            containers,
            vitals: (Instant::now(), Vitals::default()),
            inventory: Inventory::default(),
            last_job: None,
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
                    Ok(Wake::Pod(pod, _held)) => {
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
                next_full = now + FULL_PASS;
                heap.trim();
            }
            self.reconcile(std::mem::take(&mut stale));
            if now >= next_tick {
                self.sample_traffic();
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
        let undo = if keep { Enforcer::undo_transient } else { Enforcer::undo_all };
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
        let (armed, limited) = (self.armed, Direction::BOTH.map(|it| self.has_limits(it)));
        let changed = stale.cgroups && (self.discover() | self.find_tenants());
        let untold = changed
            && self
                .enforcer
                .as_mut()
                .is_some_and(|enforcer| enforcer.set_tenants(&self.network.tenants).is_err());
        if armed != self.armed || untold || limited != Direction::BOTH.map(|it| self.has_limits(it))
        {
            stale.network = Some(Change::DefaultRoute);
        }
        if let Some(enforcer) = &mut self.enforcer {
            enforcer.reap_jobs(self.armed);
        }
        if stale.cgroups {
            self.reconcile_profiles();
        }
        // Transient measures rest on controllers that the pass below may disable, so they go first.
        let scene = self.scene();
        self.control.set_outlook(self.profiler.outlook());
        self.control.set(&scene);
        self.report = self.control.report();
        self.advance_sweep(&scene.members);
        self.reconcile_limits(&scene.members);
        self.reconcile_cpu();
        self.reconcile_memory(&scene.members);
        self.reconcile_cache(&self.report.culprits.clone());
        self.reconcile_io(&scene.members);
        self.finish_pass(false);
        if let Some(change) = stale.network {
            self.reconcile_network(change);
            self.finish_pass(true);
        }
        self.reconcile_metrics();
        self.tell_cluster();
        self.announce();
    }

    fn finish_pass(&mut self, of_network: bool) {
        let problems = self.enforcer.as_mut().map(Enforcer::finish_pass);
        self.problems.insert(of_network, problems.unwrap_or_default());
    }

    /// Returns whether the workloads have changed.
    fn discover(&mut self) -> bool {
        self.tree.forget_removed();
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
        std::mem::replace(&mut self.inventory, found).workloads != self.inventory.workloads
    }

    pub(super) fn rescan_vitals(&mut self) {
        self.vitals = (Instant::now(), Vitals::scan());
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
        workload::classify(&rules, |path| self.tree.list(path))
    }

    /// Why a feature is to change nothing, if it is.
    pub(super) fn why_off(&self, feature: FeatureName, enabled: bool) -> Option<Health> {
        let fix = match self.kubernetes {
            Some(_) => "make the node lend: see `kubernetes`",
            None => "add a [[workload]] rule to the config, or use `colo run` or `colo class set`",
        };
        let idle =
            || (!self.armed).then(|| Health::off("nothing is batch, so nothing is changed", fix));
        self.why_switched_off(feature, enabled).or_else(idle)
    }

    pub(super) fn features(&self) -> Vec<Feature> {
        let own = [
            ("network", self.network.health()),
            ("ingress", self.network.ingress_health()),
            ("cpu", self.cpu.health.clone()),
            ("cache", self.cache.health()),
            ("io", self.report.io.iter().cloned().fold(self.io.health(), Health::or_worse)),
            ("memory", self.memory.health(self.report.memory.as_ref())),
            ("forecast", self.profiler.health()),
        ];
        let own =
            own.into_iter().chain(self.kubernetes.as_ref().map(|it| ("kubernetes", it.health())));
        let all = own
            .map(|(name, health)| Feature { name: name.into(), health })
            .chain(self.report.features.clone());
        all.map(|feature| Feature { health: self.in_this_mode(feature.health), ..feature })
            .chain(self.exporter.feature())
            .collect()
    }

    /// In a dry run nothing is enforced, and no report may say that it is.
    pub(super) fn in_this_mode(&self, health: Health) -> Health {
        if !self.options.dry_run || health.state > State::Degraded {
            return health;
        }
        let fix = self.kubernetes.as_ref().and_then(Kubernetes::dry_run_fix);
        let reason = health.reason.map(|reason| format!(": {reason}")).unwrap_or_default();
        Health::off(
            format!("this is a dry run; it would be {}{reason}", health.state.as_str()),
            health.fix.unwrap_or(fix.unwrap_or("start the agent without --dry-run").into()),
        )
    }

    pub(super) fn warnings(&self) -> Vec<String> {
        let refused = self.inventory.refused.iter().map(|(_, why)| why);
        let all = self
            .bad_config
            .iter()
            .chain(&self.config.warnings)
            .chain(refused)
            .chain(&self.inventory.warnings)
            .chain(&self.io.plan.warnings)
            .chain(&self.network.warnings);
        all.cloned()
            .chain(self.profiler.warnings())
            .chain(self.slice_warning())
            .chain(self.exporter.warning())
            .chain(self.not_undone())
            .collect()
    }

    pub(super) fn not_undone(&self) -> impl Iterator<Item = String> {
        self.problems
            .values()
            .flatten()
            .chain(&self.report.problems)
            .chain(&self.mode_problems)
            .cloned()
            .chain(self.cpu.not_lifted())
    }

    /// Logs each state, warning and, in a dry run, intention once, when it becomes true.
    fn announce(&mut self) {
        let mut current = BTreeSet::new();
        let mut is_news =
            |text: &String| current.insert(text.clone()) && !self.announced.contains(text);
        let features = self.features();
        let states = features.iter().map(|f| format!("{} {}", f.name, f.health.state.as_str()));
        let states = states.collect::<Vec<_>>().join(", ");
        if is_news(&states) {
            notify(&[NotifyState::Status(&states)]);
        }
        for Feature { name, health } in features {
            let text = format!("{name} is {health}");
            if is_news(&text) {
                self.log.record(Event::state(text));
            }
        }
        for warning in self.warnings().into_iter().filter(&mut is_news) {
            self.log.record(Event::warning(warning));
        }
        if self.options.dry_run {
            for intention in self
                .cpu
                .intentions()
                .chain(self.network.intentions())
                .chain(self.cache.intentions())
                .chain(self.io.intentions())
                .chain(self.memory.intentions())
                .chain(self.kubernetes.iter().flat_map(Kubernetes::intentions))
            {
                if is_news(&intention.summary()) {
                    self.log.record(intention);
                }
            }
        }
        self.announced = current;
    }
}

/// Does nothing unless systemd started the agent.
fn notify(states: &[NotifyState]) {
    let _ = sd_notify::notify(states);
}
