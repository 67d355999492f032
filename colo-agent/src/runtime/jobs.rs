//! Keeps the ledger of jobs: their use and their ends, the sessions that they open, and cron's jobs.

mod commands;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use colo_core::{
    model::{
        Cgroup, Event, FeatureName,
        jobs::{JOB_DAEMON_PROGRAMS, JOB_DAEMONS, Job, cron_job},
    },
    policy::jobs::{
        admission::Queue,
        ledger::{Ledger, Record},
    },
};
use procfs::process::Stat;

use super::engine::Engine;
use crate::{
    actuator::{Launch, Originals},
    discovery::script_of,
    kernel::{
        cgroup::ReadCgroup,
        jobs::{self, Found},
        process::{self, Task},
        threads::workload_of,
    },
    paths, store,
};

const FORMAT: u32 = 1;
/// How often a ledger in which only figures have changed is stored.
const SAVE_PERIOD: Duration = Duration::from_secs(10);
/// How long the parent of a job that has ended has to reap it.
const REAP_SECONDS: i64 = 5;
/// How many jobs are moved out of cron in one pass, since each move waits for systemd.
const MAX_MOVES: usize = 8;
/// How many of one user's may be out of cron at once. Any more stay under cron's limits.
const MAX_CRON_JOBS: usize = 64;

pub(super) struct Jobs {
    pub ledger: Ledger,
    queue: Queue,
    /// By path: the main process of each plain job, until its exit code is known.
    mains: BTreeMap<String, Task>,
    /// The ids of the sessions whose origin has been looked for.
    examined: BTreeSet<u64>,
    /// The pids and start times of cron's processes that could not be moved.
    unmoved: BTreeSet<(i32, u64)>,
    saved: (Instant, Ledger),
    pub tracked: Option<Instant>,
}

fn file() -> PathBuf {
    Path::new(paths::RUN_DIR).join("jobs.json")
}

impl Jobs {
    /// The file lasts until the next boot, as the jobs do. Without it their figures start again.
    pub(super) fn load() -> Self {
        let ledger: Ledger = store::load(&file(), FORMAT).ok().flatten().unwrap_or_default();
        let (queue, mains, examined, unmoved) = <_>::default();
        Self {
            saved: (Instant::now(), ledger.clone()),
            ledger,
            queue,
            mains,
            examined,
            unmoved,
            tracked: None,
        }
    }

    pub(super) fn save(&mut self, is_due: bool) {
        let (at, saved) = &self.saved;
        let outline = |ledger: &Ledger| {
            Vec::from_iter(ledger.jobs.values().map(|record| (record.main, record.state())))
        };
        let is_news =
            saved.sessions != self.ledger.sessions || outline(saved) != outline(&self.ledger);
        if is_news || ((is_due || at.elapsed() >= SAVE_PERIOD) && *saved != self.ledger) {
            if let Err(error) = store::save(&file(), FORMAT, &self.ledger) {
                tracing::warn!("{error:#}");
            }
            self.saved = (Instant::now(), self.ledger.clone());
        }
    }

    fn note_exits(&mut self) {
        let now = jiff::Timestamp::now().as_second();
        self.mains.retain(|path, _| self.ledger.jobs.contains_key(path));
        for (path, record) in &mut self.ledger.jobs {
            if let Some(task) = self.mains.get(path) {
                record.exit_code = task.exit_code();
                if record.exit_code.is_some()
                    || record.ended.is_some_and(|at| now > at + REAP_SECONDS)
                {
                    self.mains.remove(path);
                }
            } else if let Some((pid, start)) = record.main.filter(|_| {
                record.ended.is_none() && record.exit_code.is_none() && path.ends_with(".scope")
            }) {
                self.mains.extend(
                    Task::open(pid)
                        .ok()
                        .filter(|task| task.stat.starttime == start)
                        .map(|task| (path.clone(), task)),
                );
            }
        }
    }
}

impl Engine {
    /// Returns whether some cgroup's class may have changed.
    pub(super) fn track_jobs(&mut self) -> bool {
        self.jobs.tracked = Some(Instant::now());
        self.jobs.queue.forget_silent(self.started.elapsed());
        self.jobs.ledger.note(&self.log.count(|tally| std::mem::take(&mut tally.restraints)));
        let has_moved = self.take_cron_jobs();
        let found = jobs::find(&self.hierarchies, self.config.jobs.per_user);
        self.actuator.adopt_jobs(&self.hierarchies, found.jobs.keys());
        let has_followed = self.follow_sessions(&found);
        jobs::observe(&self.hierarchies, &found, &mut self.jobs.ledger);
        self.jobs.note_exits();
        self.jobs.save(false);
        has_moved || has_followed
    }

    /// `su` and `sudo -i` open a login session, into which logind moves them.
    fn follow_sessions(&mut self, found: &Found) -> bool {
        let id_of = |path: &str| found.sessions.get(path).map(|session| session.id);
        self.jobs.ledger.sessions.retain(|path, (id, _)| id_of(path) == Some(*id));
        let ids = BTreeSet::from_iter(found.sessions.values().map(|session| session.id));
        self.jobs.examined.retain(|id| ids.contains(id));
        // The first pass knows no workload yet.
        if !self.slow.has_run {
            return false;
        }
        // In the order of their making, so that a session that another has opened comes after it.
        let new =
            found.sessions.iter().filter(|(_, session)| !self.jobs.examined.contains(&session.id));
        let new = BTreeMap::from_iter(new.map(|(path, session)| (session.id, (path, session))));
        let before = self.jobs.ledger.sessions.len();
        for (id, (path, session)) in new {
            let lineage = jobs::lineage(session);
            self.jobs.examined.extend((!lineage.is_empty()).then_some(id));
            let origin =
                lineage.iter().find_map(|stat| self.batch_of(stat.pid, stat.starttime, id));
            if let Some(origin) = origin.filter(|_| !self.jobs.ledger.sessions.contains_key(path)) {
                self.log.record(
                    Event::state(format!("opened the login session {path}, which is batch too"))
                        .about(&origin),
                );
                self.jobs.ledger.sessions.insert(path.clone(), (id, origin));
            }
        }
        self.jobs.ledger.sessions.len() > before
    }

    /// The batch workload that a process is in or has led, if that is older than the cgroup `session`.
    fn batch_of(&self, pid: i32, start_ticks: u64, session: u64) -> Option<String> {
        let Ledger { jobs, sessions } = &self.jobs.ledger;
        let own = process::cgroup_of(pid).unwrap_or_default();
        let around = Job::around(&own).map(|(path, _)| path);
        let is_its = |(path, record): &(&String, &Record)| {
            (record.main == Some((pid, start_ticks)) || around == Some(path))
                && record.first_id < session
        };
        let of_job = jobs.iter().find(is_its).map(|(path, _)| path.clone());
        let of_rule = || {
            let member = self.members.get_batch(&workload_of(pid, &self.members)?)?;
            (member.cgroup.id < session).then(|| member.path.clone())
        };
        of_job.or_else(|| Some(sessions.get(&own)?.1.clone())).or_else(of_rule)
    }

    /// Moves each job of cron's that a rule makes batch into a cgroup of its own.
    fn take_cron_jobs(&mut self) -> bool {
        let rules = Vec::from_iter(
            self.config.workloads.iter().filter(|rule| rule.selector.takes_cron_jobs()),
        );
        let is_off =
            self.actuator.is_dry_run() || self.why_switched_off(FeatureName::Cpu).is_some();
        let Some(root) = self.hierarchies.unified.as_ref().filter(|_| !rules.is_empty() && !is_off)
        else {
            return false;
        };
        let services = JOB_DAEMONS.map(|unit| format!("system.slice/{unit}"));
        let pids = services
            .iter()
            .filter_map(|path| Cgroup::at(root.join(path)))
            .flat_map(|cgroup| cgroup.processes());
        let mut tasks = Vec::from_iter(pids.filter_map(|pid| Task::open(pid).ok()));
        tasks.sort_by_key(|task| (task.stat.starttime, task.stat.pid));
        let key = |task: &Task| (task.stat.pid, task.stat.starttime);
        self.jobs.unmoved.retain(|unmoved| tasks.iter().any(|task| key(task) == *unmoved));
        let is_in_cron = |task: &Task| {
            let own = task.credentials().ok()?;
            let is_the_daemons = own.uids[0] == 0 && (own.is_vital || is_from_systemd(&task.stat));
            (services.contains(&own.cgroup) && !is_the_daemons).then_some(own)
        };
        let running = self.jobs.ledger.jobs.iter().filter(|(_, record)| record.ended.is_none());
        let mut owners =
            Vec::<u32>::from_iter(running.filter_map(|(path, _)| cron_job(path)?.0.parse().ok()));
        let (mut has_moved, mut moves) = (false, 0);
        for task in tasks.iter().filter(|task| !JOB_DAEMON_PROGRAMS.contains(&&*task.stat.comm)) {
            let Some(own) = is_in_cron(task).filter(|_| !self.jobs.unmoved.contains(&key(task)))
            else {
                continue;
            };
            let job =
                Job::of_cron(own.uids[0], key(task), &script_of(&process::command(task.stat.pid)));
            let rule = rules.iter().find(|rule| rule.selector.matches(&job.path(), None));
            let Some((rule, level)) = rule.and_then(|rule| Some((rule, rule.batch_level()?)))
            else {
                continue;
            };
            let uid = own.uids[0];
            if moves == MAX_MOVES {
                break;
            } else if uid != 0
                && owners.iter().filter(|owner| **owner == uid).count() >= MAX_CRON_JOBS
            {
                continue;
            }
            moves += 1;
            owners.push(uid);
            let job = Job { level, ..job };
            let launch =
                Launch { hierarchies: &self.hierarchies, job: &job, millicores: None, task };
            match self.actuator.start_job(&launch, &|task| is_in_cron(task).is_some()) {
                Ok(()) => {
                    has_moved = true;
                    self.log.record(
                        Event::action("moved it out of cron")
                            .about(&job.path())
                            .because(rule.describe()),
                    );
                }
                Err(error) if task.lives() => {
                    self.jobs.unmoved.insert(key(task));
                    self.log.record(
                        Event::warning(format!("cannot move a job out of cron: {error:#}"))
                            .about(&own.cgroup),
                    );
                }
                Err(_) => {}
            }
        }
        has_moved
    }
}

/// Whether systemd may have started this process for a unit. Until the daemon's own `exec`, its name
/// does not tell it from a job. It is in PID 1's session at first, and then leads one.
fn is_from_systemd(process: &Stat) -> bool {
    process.ppid == 1 && [0, 1, process.pid].contains(&process.session)
}
