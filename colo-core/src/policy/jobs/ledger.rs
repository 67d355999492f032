//! What each job has used and gone through, and the login sessions that batch work has opened.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::model::{
    cgroup,
    jobs::{Job, JobState, Place, Usage},
};

/// How many of each user's jobs are remembered once they have ended.
pub const KEPT: usize = 32;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ledger {
    /// By path.
    pub jobs: BTreeMap<String, Record>,
    /// By the path of a session: its cgroup's id, and the batch workload that opened it.
    pub sessions: BTreeMap<String, (u64, String)>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    /// In Unix seconds.
    pub started: i64,
    pub ended: Option<i64>,
    /// The pid and start time of its main process.
    pub main: Option<(i32, u64)>,
    /// The id of its first cgroup. Those of later cgroups are higher.
    pub first_id: u64,
    /// By cgroup id: its own, and its sessions'.
    present: BTreeMap<u64, Usage>,
    /// Of its earlier tries and sessions.
    past: Usage,
    pub held_back_seconds: f64,
    pub evictions: u32,
    /// Why its latest try was evicted, if it was.
    pub evicted: Option<String>,
    pub is_stopped: bool,
    pub exit_code: Option<i32>,
}

/// What the fast loop has done to one batch workload, since the ledger last heard.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Restraint {
    pub seconds: f64,
    pub evicted: Option<String>,
}

impl Record {
    pub fn started_at(started: i64) -> Self {
        Self { started, ..Self::default() }
    }

    pub fn usage(&self) -> Usage {
        self.present.values().fold(self.past, add)
    }

    pub fn state(&self) -> JobState {
        match (self.ended, self.exit_code) {
            (None, _) => JobState::Running,
            _ if self.is_stopped => JobState::Stopped,
            _ if self.evicted.is_some() => JobState::Evicted,
            (_, Some(0)) => JobState::Done,
            (_, Some(_)) => JobState::Failed,
            (_, None) => JobState::Ended,
        }
    }

    /// `present` has the use of each of its cgroups that holds a process, by id.
    pub fn observe(&mut self, now: i64, present: BTreeMap<u64, Usage>) {
        let gone = self.present.iter().filter(|(id, _)| !present.contains_key(id));
        self.past = gone
            .fold(self.past, |past, (_, usage)| add(past, &Usage { memory_bytes: 0, ..*usage }));
        self.ended = present.is_empty().then(|| self.ended.unwrap_or(now));
        self.present = present;
        let Usage { memory_bytes, peak_memory_bytes, .. } = self.usage();
        self.past.peak_memory_bytes = peak_memory_bytes.max(memory_bytes);
    }
}

fn add(sum: Usage, part: &Usage) -> Usage {
    Usage {
        cpu_seconds: sum.cpu_seconds + part.cpu_seconds,
        memory_bytes: sum.memory_bytes + part.memory_bytes,
        peak_memory_bytes: sum.peak_memory_bytes.max(part.peak_memory_bytes),
        waited_seconds: sum.waited_seconds + part.waited_seconds,
    }
}

impl Ledger {
    /// The record of the job at `path`, whose cgroup has this id. It is made if need be.
    pub fn open(&mut self, now: i64, path: &str, id: u64) -> &mut Record {
        // A name that a user chose could give any process, such as sshd, and so claim its sessions.
        let main = Job::at(path)
            .filter(|job| !job.is_service && !matches!(job.place, Place::UserManager(_)))
            .map(|job| (job.pid, job.start_ticks));
        let new = || Record { main, first_id: id, ..Record::started_at(now) };
        self.jobs.entry(path.into()).or_insert_with(new)
    }

    /// The job's own path, and those of its sessions.
    pub fn cgroups_of<'a>(&'a self, job: &'a str) -> impl Iterator<Item = &'a str> {
        let sessions = self.sessions.iter().filter(move |(_, (_, origin))| origin == job);
        [job].into_iter().chain(sessions.map(|(path, _)| path.as_str()))
    }

    /// `restraints` are by workload path. What holds back a cgroup holds back the jobs in it.
    pub fn note(&mut self, restraints: &BTreeMap<String, Restraint>) {
        let running = self.jobs.iter().filter(|(_, record)| record.ended.is_none());
        for path in Vec::from_iter(running.map(|(path, _)| path.clone())) {
            let own = BTreeSet::from_iter(self.cgroups_of(&path));
            let around = own.iter().flat_map(|path| cgroup::ancestors(path).chain([*path]));
            let seconds = around
                .filter_map(|path| restraints.get(path))
                .map(|held| held.seconds)
                .fold(0.0, f64::max);
            let evicted = own.iter().find_map(|path| restraints.get(*path)?.evicted.clone());
            let Some(record) = self.jobs.get_mut(&path) else { continue };
            record.held_back_seconds += seconds;
            record.evictions += u32::from(evicted.is_some() && record.evicted.is_none());
            record.evicted = evicted.or(record.evicted.take());
        }
    }

    pub fn forget_old(&mut self) {
        let ended =
            self.jobs.iter().filter_map(|(path, record)| Some((record.ended?, path.clone())));
        let mut counts = BTreeMap::<_, usize>::new();
        for (_, path) in BTreeSet::from_iter(ended).into_iter().rev() {
            // Frequent plain jobs are not to push out those that somebody may still wait for.
            let count = counts
                .entry(Job::at(&path).map(|job| (job.place.owner(), job.is_service)))
                .or_default();
            *count += 1;
            if *count > KEPT {
                self.jobs.remove(&path);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn usage(cpu_seconds: f64, memory_bytes: u64) -> Usage {
        Usage { cpu_seconds, memory_bytes, ..Usage::default() }
    }

    #[test]
    fn use_adds_up_over_sessions_and_tries() {
        let mut record = Record::default();
        record.observe(1, [(1, usage(1.0, 10)), (2, usage(2.0, 20))].into());
        record.observe(2, [].into());
        assert_eq!((record.state(), record.usage().memory_bytes), (JobState::Ended, 0));
        record.observe(3, [(3, usage(4.0, 5))].into());
        assert_eq!(record.usage(), Usage { peak_memory_bytes: 30, ..usage(7.0, 5) });
        assert_eq!(record.state(), JobState::Running);
    }

    #[test]
    fn a_job_is_held_back_with_its_slice_and_evicted_with_its_session() {
        let (mut ledger, path) = (Ledger::default(), Job::sample(0, 7).path());
        ledger.open(0, &path, 1);
        ledger.sessions.insert("session".into(), (2, path.clone()));
        let held = |seconds, evicted: Option<&str>| Restraint {
            seconds,
            evicted: evicted.map(Into::into),
        };
        let restraints =
            [("colo.slice".into(), held(1.0, None)), ("session".into(), held(0.5, Some("memory")))];
        ledger.note(&restraints.into());
        ledger.open(0, &path, 1).observe(1, [].into());
        let record = &ledger.jobs[&path];
        assert_eq!(
            (record.held_back_seconds, record.evictions, record.state()),
            (1.0, 1, JobState::Evicted)
        );
    }

    #[test]
    fn a_name_that_a_user_chose_claims_no_process() {
        let main =
            |place| Ledger::default().open(0, &Job { place, ..Job::sample(7, 1) }.path(), 1).main;
        assert_eq!([Place::UserSlice(7), Place::UserManager(7)].map(main), [Some((1, 99)), None]);
    }

    #[test]
    fn one_users_jobs_do_not_push_out_anothers() {
        let mut ledger = Ledger::default();
        for pid in 0..100 {
            let path = Job::sample(u32::from(pid > 0), pid).path();
            ledger.open(0, &path, 1).observe(pid.into(), [].into());
        }
        ledger.forget_old();
        assert_eq!(ledger.jobs.len(), KEPT + 1);
        assert!(
            [Job::sample(0, 0), Job::sample(1, 99)]
                .iter()
                .all(|job| ledger.jobs.contains_key(&job.path()))
        );
    }
}
