//! Answers the control socket. A change is checked, then stored, then put in force, then answered.

use colo_common::units::{Class, Level};
use colo_core::{
    config::{self, Limits},
    model::{
        BATCH_SLICE, Cgroup, Event, FeatureName, Overrides, State, Workload, cgroup,
        latency::Standing,
        names,
        overrides::{self, MAX_CLASSES, shell_word},
    },
    text::plain,
};

use super::engine::{Engine, Stale};
use crate::{
    api::{
        protocol::{Mode, ObjectiveStatus, Request, Response, Status, WorkloadStatus},
        server::{Call, Caller},
    },
    controllers::FastReport,
    kernel::cgroup::ReadCgroup,
    overrides_file,
};

/// The answer to a change: its notes, or its refusal.
pub(super) type Outcome = Result<Vec<String>, Refusal>;

pub(super) enum Refusal {
    Invalid(String),
    Failed(anyhow::Error),
}

impl From<String> for Refusal {
    fn from(message: String) -> Self {
        Self::Invalid(message)
    }
}

impl From<anyhow::Error> for Refusal {
    fn from(error: anyhow::Error) -> Self {
        Self::Failed(error)
    }
}

impl From<Refusal> for Response {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Invalid(message) => Self::Invalid { message },
            Refusal::Failed(error) => Self::Failed { message: format!("{error:#}") },
        }
    }
}

impl Engine {
    pub(super) fn handle(&mut self, call: Call) {
        if call.is_abandoned() {
            return;
        }
        let shows_latency = call.request.is_read_only() && call.may_see_latency();
        let Call { request, caller, reply, .. } = call;
        let outcome = match request {
            Request::Status => {
                return drop(reply.send(Response::Status(self.status(shows_latency))));
            }
            Request::Recent { cgroup } => {
                return drop(reply.send(Response::Recent(self.recent(&cgroup, shows_latency))));
            }
            Request::Verify { length, workloads } => self.start_verify(length, &workloads, caller),
            Request::VerifyProgress => return drop(reply.send(self.verify_progress(caller))),
            Request::NetShow => return drop(reply.send(Response::Net(self.net_report()))),
            Request::Usage => return drop(reply.send(Response::Usage(self.usage().into()))),
            Request::Profile { application } => return self.profiler.query(application, reply),
            Request::Off { feature } => self.turn_off(feature, false, caller),
            Request::OffAndEvict { feature } => self.turn_off(feature, true, caller),
            Request::On { feature } => self.turn_on(feature, caller),
            Request::Reload => self.reload(Some(caller)),
            Request::Run(run) => {
                let outcome = self.run_job(*run, caller);
                self.log.flush();
                return drop(reply.send(outcome.unwrap_or_else(Into::into)));
            }
            Request::StartJob => {
                return drop(reply.send(self.start_job(caller).unwrap_or_else(Into::into)));
            }
            Request::Jobs => return drop(reply.send(Response::Jobs(self.list_jobs(caller)))),
            Request::StopJob { cgroup, is_forced } => self.stop_job(&cgroup, is_forced, caller),
            Request::Level { workload, level } => self.set_level(&workload, level, caller),
            Request::ClassSet { cgroup, class, level } => {
                self.set_class(&cgroup, class, level, caller)
            }
            Request::ClassReset { cgroup } => self.reset_class(&cgroup, caller),
            Request::NetSet { interface, limits } => {
                self.set_limits(interface.as_deref(), limits, caller)
            }
            Request::NetReset { interface } => self.reset_limits(interface.as_deref(), caller),
            Request::NetLimit { workload, caps } => self.set_caps(&workload, caps, caller),
            Request::NetLimitReset { workload } => self.reset_caps(&workload, caller),
            Request::IoModel { disk, model } => self.set_model(disk, model, caller),
            Request::IoReset => self.reset_models(caller),
        };
        self.log.flush();
        drop(reply.send(outcome.map_or_else(Into::into, |notes| Response::Done { notes })));
    }

    fn status(&self, shows_latency: bool) -> Status {
        let FastReport { delays, mut measures, mut behind, objectives, .. } =
            self.fast_loop.report();
        let latency = |workload: &Workload| {
            let is_shown = shows_latency && workload.level.is_none() && workload.options.is_timed();
            is_shown.then(|| self.latency.lock().history.latest(&workload.path)).flatten()
        };
        let throttled =
            self.slow.scheduler.as_ref().map(|scheduler| scheduler.throttled()).unwrap_or_default();
        let workloads = self.inventory.workloads.iter().map(|workload| WorkloadStatus {
            cgroup: workload.path.clone(),
            name: workload.name.clone(),
            class: workload.class(),
            level: workload.level,
            source: workload.source.describe(&self.config.workloads),
            cpu: workload.level.map(|_| self.rank_health(&workload.path)),
            measures: measures.remove(&workload.path).unwrap_or_default(),
            delay: delays.as_ref().zip(workload.id).and_then(|(delays, id)| delays.of(id)),
            latency: latency(workload),
            objective: workload.options.objective().filter(|_| workload.level.is_none()).map(
                |objective| {
                    let state = objectives
                        .get(&workload.path)
                        .map_or(Standing::NotEnforced, |(_, state)| *state);
                    ObjectiveStatus { objective, state }
                },
            ),
            throttled: workload.id.and_then(|id| throttled.get(&id).copied()),
            behind: behind.remove(&workload.path).unwrap_or_default(),
        });
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            mode: if self.options.dry_run { Mode::DryRun } else { Mode::Enforcing },
            features: self.features(),
            workloads: workloads.collect(),
            overrides: self.overrides.describe(),
            warnings: self.warnings(),
            delay_seconds: delays.as_ref().map(|delays| delays.since.elapsed().as_secs()),
            hides_latency: !shows_latency,
        }
    }

    pub(super) fn reload(&mut self, caller: Option<Caller>) -> Outcome {
        self.take_config(Some(Event::command("reloaded the config").by(caller)))?;
        self.reconcile(Stale::ALL);
        Ok(self.warnings())
    }

    /// Reads the config anew. With no `command` to record, one that is the same is no news.
    pub(super) fn take_config(&mut self, command: Option<Event>) -> Result<(), String> {
        let config = self.read_config().map_err(|error| {
            let message = format!("the config was not reloaded, and the old one stays: {error}");
            if command.is_some() {
                tracing::warn!("{}", plain(&message));
            }
            self.bad_config.insert(message).clone()
        })?;
        self.bad_config = None;
        if command.is_none() && config == self.config {
            return Ok(());
        }
        self.config = config;
        self.reloads += 1;
        self.log.record(command.unwrap_or(Event::state("took a new config from the cluster")));
        self.actuator.forget_refusals();
        Ok(())
    }

    /// The one change that goes ahead when it cannot be stored: the disk may be the incident.
    fn turn_off(&mut self, feature: Option<FeatureName>, evict: bool, caller: Caller) -> Outcome {
        self.overrides.switch(feature, true);
        let verb = if evict { "off --evict-batch" } else { "off" };
        self.log.record(Event::command(switch_command(verb, feature)).by(Some(caller)));
        self.reconcile(Stale::ALL);
        let evictions = if evict { self.drain() } else { Vec::new() };
        let unsaved = overrides_file::save(&self.overrides, &self.options.state_dir).err();
        let unsaved =
            unsaved.map(|error| format!("it is off only until the agent restarts: {error:#}"));
        Ok(unsaved.into_iter().chain(self.not_undone()).chain(evictions).collect())
    }

    /// `colo off --evict-batch`. Gives notes for the caller.
    fn drain(&mut self) -> Vec<String> {
        if self.options.dry_run {
            return vec!["the agent is in a dry run, so nothing is evicted".into()];
        }
        let jobs = self.members.batch().map(|(job, _)| job.clone());
        let (spared, victims): (Vec<_>, Vec<_>) = jobs
            .filter(|job| {
                !job.holds_others && crate::kernel::victim::Target::all(&job.cgroup).is_populated()
            })
            .partition(|job| job.options.evict() == config::Evict::Never);
        let spared =
            spared.iter().map(|job| format!("{} stays: it has evict = \"never\"", job.path));
        let begun = format!("evicting {} workloads; `colo events` shows each end", victims.len());
        self.fast_loop.drain(victims);
        spared.chain([begun]).collect()
    }

    fn turn_on(&mut self, feature: Option<FeatureName>, caller: Caller) -> Outcome {
        let mut overrides = self.overrides.clone();
        overrides.switch(feature, false);
        self.actuator.forget_refusals();
        self.commit(overrides, Event::command(switch_command("on", feature)), caller)?;
        Ok(Vec::new())
    }

    /// The path of a cgroup, or of the one workload of this name.
    pub(super) fn find_workload(&self, name: &str) -> Result<String, String> {
        let path = config::cgroup_path(name)?;
        if self.hierarchies.roots().any(|root| Cgroup::at(root.join(&path)).is_some()) {
            return Ok(path);
        }
        let all = self.inventory.workloads.iter();
        let found = names::find(
            &path,
            all.map(|workload| (workload.path.as_str(), workload.name.as_deref())),
        );
        found
            .map(Into::into)
            .map_err(|why| format!("{why}. For one that is yet to come, use a rule in the config"))
    }

    /// The same, but first among `stored`, since what was set outlasts its cgroup.
    pub(super) fn find_stored<'a>(
        &self,
        name: &str,
        stored: impl Iterator<Item = &'a String> + Clone,
    ) -> Result<String, String> {
        let path = config::cgroup_path(name)?;
        names::find(&path, stored.map(|path| (path.as_str(), None)))
            .map(Into::into)
            .or_else(|_| self.find_workload(name))
    }

    pub(super) fn set_class(
        &mut self,
        cgroup: &str,
        class: Class,
        level: Option<Level>,
        caller: Caller,
    ) -> Outcome {
        let path = self.find_workload(cgroup)?;
        let level = match (class, level) {
            (Class::Batch, level) => Some(level.unwrap_or_default()),
            (Class::Online, None) if path == BATCH_SLICE => {
                return Err(format!(
                    "{BATCH_SLICE} is always batch: move the work out of it, or use `colo off`"
                )
                .into());
            }
            (Class::Online, None) => None,
            (Class::Online, Some(_)) => {
                return Err("only batch has a level: drop --level".to_owned().into());
            }
        };
        let mut overrides = self.overrides.clone();
        overrides.classes.insert(path.clone(), level);
        if overrides.classes.len() > MAX_CLASSES {
            return Err(format!(
                "{MAX_CLASSES} cgroups already have a class set at run time: drop some with \
                 `colo class reset`, or use a rule with a glob"
            )
            .into());
        }
        self.rescan_vitals();
        let experiment = self.classify(Some(&overrides));
        if let Some((_, why)) = experiment.refused.into_iter().find(|refusal| {
            refusal.0 == path
                || (cgroup::is_within(&refusal.0, &path)
                    && !self.inventory.refused.contains(refusal))
        }) {
            return Err(why.into());
        }
        let split =
            experiment.split.into_iter().find_map(|(it, note)| (it == path).then_some(note));
        if split.is_none()
            && !experiment
                .workloads
                .iter()
                .any(|workload| workload.path == path && workload.level == level)
        {
            let limit = colo_common::kernel::MAX_DEPTH;
            return Err(
                format!("{path} is over {limit} levels deep: classify a cgroup above it").into()
            );
        }
        let event = Event::command(overrides::class_command(&path, level)).about(&path);
        self.commit(overrides, event, caller)?;
        let shortfalls = level.map(|_| self.shortfalls(Some(&path)));
        Ok(split.into_iter().chain(shortfalls.unwrap_or_default()).collect())
    }

    fn reset_class(&mut self, cgroup: &str, caller: Caller) -> Outcome {
        let path = self
            .find_stored(cgroup, self.overrides.classes.keys())
            .or_else(|_| config::cgroup_path(cgroup))?;
        let mut overrides = self.overrides.clone();
        if overrides.classes.remove(&path).is_none() {
            return Ok(vec![format!("{path} had no class set at run time")]);
        }
        let event = Event::command(format!("colo class reset {}", shell_word(&path))).about(&path);
        self.commit(overrides, event, caller)?;
        Ok(Vec::new())
    }

    fn set_limits(&mut self, interface: Option<&str>, limits: Limits, caller: Caller) -> Outcome {
        let mut overrides = self.overrides.clone();
        if let Some(name) = interface {
            let own = overrides.links.entry(name.into()).or_default();
            *own = limits.or(*own);
        } else {
            overrides.all_links = limits.or(overrides.all_links);
            // The later command wins, so one for all links replaces the same keys set for one.
            for own in overrides.links.values_mut() {
                own.capacity = own.capacity.filter(|_| limits.capacity.is_none());
                own.batch_min = own.batch_min.filter(|_| limits.batch_min.is_none());
                own.batch_max = own.batch_max.filter(|_| limits.batch_max.is_none());
            }
            overrides.links.retain(|_, own| *own != Limits::default());
        }
        let (_, links) = crate::controllers::survey_links(&self.config, &overrides)?;
        let mut uplinks: Vec<&str> = links.iter().map(|link| link.uplink.as_str()).collect();
        uplinks.dedup();
        if let Some(name) = interface.filter(|name| !uplinks.contains(name)) {
            return Err(format!(
                "{name} is not an uplink (these are: {}): add it to `interfaces` under [network]",
                uplinks.join(", ")
            )
            .into());
        }
        limits.validate()?;
        for uplink in uplinks {
            let merged = overrides.limits(&self.config.network, uplink);
            merged.validate().map_err(|error| format!("on {uplink}, {error}"))?;
        }
        self.commit(overrides, Event::command(overrides::net_command(interface, &limits)), caller)?;
        let unused = self.shortfalls(None).into_iter();
        Ok(unused.map(|why| format!("the setting is saved, but for now {why}")).collect())
    }

    fn reset_limits(&mut self, interface: Option<&str>, caller: Caller) -> Outcome {
        let mut overrides = self.overrides.clone();
        let mut command = "colo net reset".to_owned();
        if let Some(name) = interface {
            if overrides.links.remove(name).is_none() {
                let note = format!(
                    "nothing was set for {name} alone; `colo net reset` also drops what was set for all links"
                );
                return Ok(vec![note]);
            }
            command += &format!(" {}", shell_word(name));
        } else {
            overrides.all_links = Limits::default();
            overrides.links.clear();
            overrides.caps.clear();
        }
        self.commit(overrides, Event::command(command), caller)?;
        Ok(Vec::new())
    }

    fn set_model(&mut self, disk: String, model: config::CostModel, caller: Caller) -> Outcome {
        if !crate::kernel::disks::find(crate::kernel::disks::SYS_BLOCK.as_ref())
            .iter()
            .any(|it| it.name == disk)
        {
            return Err(format!("the agent sees no disk {disk}: `colo doctor` lists them").into());
        }
        let (mut overrides, command) =
            (self.overrides.clone(), overrides::model_command(&disk, model));
        overrides.models.insert(disk.clone(), (model, crate::kernel::disks::identity(&disk)));
        self.commit(overrides, Event::command(command), caller)?;
        let health = self.health_of("io");
        Ok(Vec::from_iter((health.state != State::Enforced).then(|| format!("io is {health}"))))
    }

    fn reset_models(&mut self, caller: Caller) -> Outcome {
        let mut overrides = self.overrides.clone();
        overrides.models.clear();
        self.commit(overrides, Event::command("colo io reset"), caller)?;
        Ok(Vec::new())
    }

    pub(super) fn commit(
        &mut self,
        overrides: Overrides,
        event: Event,
        caller: Caller,
    ) -> anyhow::Result<()> {
        use anyhow::Context;
        overrides_file::save(&overrides, &self.options.state_dir).context("nothing was changed")?;
        self.overrides = overrides;
        self.log.record(event.by(Some(caller)));
        self.reconcile(Stale::ALL);
        Ok(())
    }

    /// What falls short of enforced: of the network, and of one workload's CPU priority.
    pub(super) fn shortfalls(&self, workload: Option<&str>) -> Vec<String> {
        let cpu = workload.map(|path| ("cpu", self.rank_health(path)));
        [("network", self.health_of("network"))]
            .into_iter()
            .chain(cpu)
            .filter(|(_, health)| health.state != State::Enforced)
            .map(|(name, health)| format!("{name} is {health}"))
            .collect()
    }
}

fn switch_command(verb: &str, feature: Option<FeatureName>) -> String {
    feature.map_or(format!("colo {verb}"), |feature| format!("colo {verb} {feature}"))
}
