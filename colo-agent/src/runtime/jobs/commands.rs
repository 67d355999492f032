//! `colo run`, `jobs`, `stop` and `level`. Any user may send these, so each checks its caller.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Context;
use colo_common::units::{Class, Level};
use colo_core::{
    model::{
        Cgroup, Event,
        jobs::{Job, JobState, Place, cron_job, user_of},
    },
    policy::jobs::{admission::Verdict, ledger::Record, permission},
};

use crate::{
    actuator::{self, Launch, Originals},
    api::{
        jobs::{JobStatus, MAX_RETRIES, MILLICORES, Run},
        protocol::Response,
        server::Caller,
    },
    kernel::{
        cgroup::ReadCgroup,
        process::{self, Task},
        systemd,
        threads::workload_of,
    },
    runtime::{
        commands::{Outcome, Refusal},
        engine::{Engine, Stale},
    },
};

const NOT_YOURS: &str = "that is not a running job of yours: `colo jobs` lists them";
const NEW_CGROUP: Stale = Stale { cgroups: true, network: None };

fn task_of(caller: Caller) -> anyhow::Result<Task> {
    Task::open(
        caller.pid.context("the agent cannot see this process: run `colo` in its pid namespace")?,
    )
}

fn denied(why: impl Into<String>) -> Refusal {
    Refusal::Failed(anyhow::Error::msg(why.into()))
}

fn may_touch(caller: Caller, job: &Job) -> bool {
    [0, job.place.owner()].contains(&caller.uid)
}

impl Engine {
    pub(in crate::runtime) fn run_job(
        &mut self,
        mut run: Run,
        caller: Caller,
    ) -> Result<Response, Refusal> {
        let retries = run.service.as_ref().map_or(0, |service| service.retries);
        if retries > MAX_RETRIES || run.millicores.is_some_and(|quota| !MILLICORES.contains(&quota))
        {
            return Err("--retry or --cpus is out of range: see `colo run --help`"
                .to_owned()
                .into());
        }
        // Root's `colo` asks systemd itself, so that this socket never runs a command as root.
        if run.service.is_some() && (caller.uid == 0 || run.pid.is_some()) {
            return Err("the agent starts services only for users other than root"
                .to_owned()
                .into());
        }
        let own = task_of(caller)?;
        if run.pid.is_some() && own.credentials()?.has_own_namespace {
            return Err(denied(
                "a pid from a container means another process to the agent: run this on the host",
            ));
        }
        let task = run.pid.map_or(Ok(own), Task::open).map_err(|error| error.to_string())?;
        let (credentials, has_systemd) = (task.credentials()?, systemd::is_booted());
        let refuse =
            |why| denied(format!("cannot make process {} batch, since {why}", task.stat.pid));
        let around = Job::around(&credentials.cgroup)
            .map(|(path, _)| path)
            .filter(|path| self.members.is_batch(path));
        let around = around.or(self
            .jobs
            .ledger
            .sessions
            .get(&credentials.cgroup)
            .map(|(_, job)| job.as_str()));
        if let Some(job) = around.filter(|_| caller.uid != 0 || run.pid.is_some()) {
            if let Run {
                level: None,
                evict: None,
                memory_mib: None,
                millicores: None,
                pid: None,
                service: None,
                ..
            } = run
            {
                return Ok(Response::Started { cgroup: None, notes: Vec::new() });
            }
            // A new job would shed the limits of the one that it is in. One from cron has none.
            if cron_job(job).is_none() {
                return Err(refuse(format!(
                    "it is in the job {job} already: change that with `colo level`"
                )));
            }
        }
        if caller.uid != 0 || run.pid.is_some() {
            credentials.check(caller.uid, has_systemd).map_err(refuse)?;
        }
        if caller.uid != 0 {
            permission::check_users_evict(run.evict).map_err(denied)?;
            let present = workload_of(task.stat.pid, &self.members)
                .and_then(|path| self.members.get(&path)?.level);
            run.level = Some(permission::users_level(run.level, present).map_err(denied)?);
            if run.service.is_some() && task.is_sandboxed()? {
                return Err(denied(
                    "a detached job would leave this process's sandbox: run it without --detach and --retry",
                ));
            }
        }
        if run.pid.is_some() {
            run.program = Some(crate::discovery::program_of(&process::command(task.stat.pid)));
        }
        let owner = if caller.uid == 0 {
            run.pid.and(user_of(&credentials.cgroup)).unwrap_or(0)
        } else {
            caller.uid
        };
        let job = run.job(Place::of_user(owner), &task);
        if self.actuator.is_dry_run() && !job.is_service {
            let note = "the agent is in a dry run, so the command runs as it would without Colo";
            return Ok(Response::Started { cgroup: None, notes: vec![note.into()] });
        }
        if caller.uid != 0 {
            self.check_count(&job)?;
        }
        // A service waits in its own cgroup, before each try.
        match self.admit(&job)? {
            Some(waiting) if !job.is_service => return Ok(waiting),
            _ => {}
        }

        let hierarchies = self.hierarchies.clone();
        let (launch, path) = (
            Launch {
                hierarchies: &hierarchies,
                job: &job,
                millicores: run.millicores,
                task: &task,
            },
            job.path(),
        );
        let may_move = |child: &Task| {
            let is_alike = |own: permission::Credentials| {
                own.cgroup == credentials.cgroup && own.check(caller.uid, has_systemd).is_ok()
            };
            run.pid.is_some() && child.credentials().is_ok_and(is_alike)
        };
        match &run.service {
            Some(service) => {
                self.actuator.start_service(&launch, service, (caller.uid, credentials.gids[1]))?
            }
            None => self.actuator.start_job(&launch, &may_move)?,
        }
        let command =
            run.pid.map_or("colo run".into(), |pid| format!("colo class set --pid {pid}"));
        self.log.record(
            Event::command(format!("{command} --level {}", job.level))
                .about(&path)
                .by(Some(caller)),
        );
        self.reconcile(NEW_CGROUP);
        self.actuator.limit_job(&launch)?;
        // A user can mend none of them.
        let notes = if caller.uid == 0 { self.shortfalls(Some(&path)) } else { Vec::new() };
        Ok(Response::Started { cgroup: Some(path), notes })
    }

    fn check_count(&mut self, job: &Job) -> Result<(), Refusal> {
        self.track_jobs();
        let running = self.jobs.ledger.jobs.iter().filter(|(_, record)| record.ended.is_none());
        let mut paths = BTreeSet::from_iter(running.map(|(path, _)| path.clone()));
        paths.extend(self.jobs.queue.waiting().map(|(path, _)| path.to_owned()));
        // A service has no cgroup before its start, or between two tries.
        let units = job
            .is_service
            .then(systemd::Manager::connect)
            .flatten()
            .and_then(|manager| manager.job_units(None).ok());
        paths.extend(
            units.into_iter().flatten().filter(|unit| !unit.has_ended).map(|unit| unit.path),
        );
        paths.remove(&job.path());
        let (owner, most) = (job.place.owner(), self.config.jobs.per_user);
        if paths.iter().filter(|path| user_of(path) == Some(owner)).count() >= most {
            return Err(denied(format!(
                "a user may have {most} jobs at once: wait for one to end, or have root raise `per_user` under [jobs]"
            )));
        }
        Ok(())
    }

    /// `None` if it may start. With no forecast, nothing is known not to fit.
    fn admit(&mut self, job: &Job) -> Result<Option<Response>, Refusal> {
        if job.memory_mib.is_none() {
            return Ok(None);
        }
        let Some(outlook) = self.profiler.outlook() else {
            let reason = "the agent has no forecast yet".into();
            return Ok(self.profiler.is_starting().then_some(Response::Waiting { reason }));
        };
        let running = self.jobs.ledger.jobs.iter().filter(|(_, record)| record.ended.is_none());
        let running = Vec::from_iter(
            running
                .filter_map(|(path, record)| Some((Job::at(path)?, record.usage().memory_bytes))),
        );
        // Its name as its cgroup will have it.
        let job = Job::at(&job.path()).context("the job's name is not valid")?;
        match self.jobs.queue.ask(self.started.elapsed(), &job, &outlook.memory, &running) {
            Verdict::Start => Ok(None),
            Verdict::Wait(reason) => Ok(Some(Response::Waiting { reason })),
            Verdict::Never(why) => Err(why.into()),
        }
    }

    /// Answers a detached job that is about to run its command.
    pub(in crate::runtime) fn start_job(&mut self, caller: Caller) -> Result<Response, Refusal> {
        let task = task_of(caller)?;
        let path = task.credentials()?.cgroup;
        let job = Job::at(&path).filter(|job| job.is_service && task.stat.ppid == 1);
        let job = job.ok_or("only systemd runs this, for `colo run --detach`".to_owned())?;
        let main = Some((task.stat.pid, task.stat.starttime));
        if self.jobs.ledger.jobs.get(&path).is_none_or(|record| record.main != main) {
            self.reconcile(NEW_CGROUP);
        }
        if let Some(record) = self.jobs.ledger.jobs.get_mut(&path) {
            (record.main, record.evicted) = (main, None);
        }
        Ok(self.admit(&job)?.unwrap_or(Response::Started { cgroup: Some(path), notes: Vec::new() }))
    }

    pub(in crate::runtime) fn list_jobs(&mut self, caller: Caller) -> Vec<JobStatus> {
        if self.jobs.tracked.is_none_or(|at| at.elapsed().as_millis() > 100) && self.track_jobs() {
            self.reconcile(NEW_CGROUP);
        }
        let (ledger, mut jobs) = (&self.jobs.ledger, Vec::new());
        let waiting = BTreeMap::from_iter(self.jobs.queue.waiting());
        let new = Record::started_at(jiff::Timestamp::now().as_second());
        let unstarted = waiting
            .keys()
            .filter(|path| !ledger.jobs.contains_key(**path))
            .map(|path| (*path, &new));
        for (path, record) in
            ledger.jobs.iter().map(|(path, record)| (path.as_str(), record)).chain(unstarted)
        {
            let Some(mut job) =
                JobStatus::of(path, record).filter(|job| [0, job.uid].contains(&caller.uid))
            else {
                continue;
            };
            let members =
                Vec::from_iter(ledger.cgroups_of(path).filter_map(|path| self.members.get(path)));
            job.level = members.iter().find_map(|member| member.level).unwrap_or(job.level);
            job.sessions = ledger.cgroups_of(path).skip(1).map(Into::into).collect();
            let is_frozen = |cgroup: &Cgroup| cgroup.stat("cgroup.events", "frozen") == Some(1);
            if let Some(reason) = waiting.get(path).filter(|_| record.ended.is_none()) {
                (job.state, job.reason) = (JobState::Waiting, Some((*reason).into()));
            } else if record.ended.is_none()
                && members.iter().any(|member| is_frozen(&member.cgroup))
            {
                job.state = JobState::Paused;
            }
            jobs.push(job);
        }
        jobs
    }

    pub(in crate::runtime) fn stop_job(
        &mut self,
        path: &str,
        is_forced: bool,
        caller: Caller,
    ) -> Outcome {
        let job = Job::at(path).filter(|job| may_touch(caller, job) && job.path() == path);
        let job = job.ok_or_else(|| denied(NOT_YOURS))?;
        if !job.is_service && !self.jobs.ledger.jobs.contains_key(path) {
            return Err(denied(format!(
                "it has not started yet: interrupt its `colo run`, which is process {}",
                job.pid
            )));
        }
        actuator::stop_job(&self.hierarchies, &job, self.jobs.ledger.cgroups_of(path), is_forced)?;
        if let Some(record) =
            self.jobs.ledger.jobs.get_mut(path).filter(|record| !record.is_stopped)
        {
            record.is_stopped = record.ended.is_none() || job.is_service;
            self.log.record(Event::command("colo stop").about(path).by(Some(caller)));
        }
        Ok(Vec::new())
    }

    pub(in crate::runtime) fn set_level(
        &mut self,
        name: &str,
        level: Level,
        caller: Caller,
    ) -> Outcome {
        let job = self
            .list_jobs(caller)
            .into_iter()
            .find(|job| job.cgroup == name && !job.state.has_ended());
        let Some(job) = job else {
            if caller.uid != 0 {
                return Err(denied(NOT_YOURS));
            }
            let path = self.find_workload(name)?;
            if !self.inventory.batch().any(|(workload, _)| workload.path == path) {
                return Err(
                    format!("{path} is online, and has no level: use `colo class set`").into()
                );
            }
            return self.set_class(&path, Class::Batch, Some(level), caller);
        };
        // Until it is a workload, its level is only what its name claims.
        if !self.jobs.ledger.cgroups_of(name).any(|path| self.members.is_batch(path)) {
            return Err(denied(
                "it is not running now: try again once `colo jobs` says that it is",
            ));
        }
        if caller.uid != 0 {
            permission::users_level(Some(level), Some(job.level)).map_err(denied)?;
        }
        let mut overrides = self.overrides.clone();
        overrides.classes.insert(name.into(), Some(level));
        self.commit(overrides, Event::command(format!("colo level {level}")).about(name), caller)?;
        Ok(Vec::new())
    }
}
