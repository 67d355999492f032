//! The jobs of `colo run`. A job's path says all that an agent needs in order to adopt it.

use std::fmt;

use colo_common::units::Level;
use serde::{Deserialize, Serialize};

use super::{BATCH_SLICE, cgroup};
use crate::config::Evict;

const PREFIX: &str = "colo-run-level";
/// Matches the units of the jobs that systemd runs.
pub const SERVICES: &str = "colo-run-level*.service";
pub const MAX_PROGRAM: usize = 64;
pub const USERS: &str = "user.slice";
/// Where a user's own systemd puts a scope.
pub const APP_SLICE: &str = "app.slice";
/// The services that start other people's jobs, and the names of their own processes.
pub const JOB_DAEMONS: [&str; 4] =
    ["cron.service", "crond.service", "cronie.service", "atd.service"];
pub const JOB_DAEMON_PROGRAMS: [&str; 3] = ["cron", "crond", "atd"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Job {
    pub place: Place,
    pub level: Level,
    pub evict: Option<Evict>,
    /// Its limit, and the room that is kept for it.
    pub memory_mib: Option<u64>,
    /// Of the process that began it. The pid alone could name a job whose children outlived it.
    pub pid: i32,
    pub start_ticks: u64,
    /// The name that it was given, or else what it runs.
    pub program: Option<String>,
    /// Whether systemd runs it, as a transient service.
    pub is_service: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// Root's jobs.
    BatchSlice,
    /// Those that the agent has put in this user's slice.
    UserSlice(u32),
    /// Those that this user's own systemd has made. The user chose all of the name.
    UserManager(u32),
}

impl Place {
    pub fn of_user(uid: u32) -> Self {
        if uid == 0 { Self::BatchSlice } else { Self::UserSlice(uid) }
    }

    pub fn owner(self) -> u32 {
        match self {
            Self::BatchSlice => 0,
            Self::UserSlice(uid) | Self::UserManager(uid) => uid,
        }
    }

    pub fn path(self) -> String {
        match self {
            Self::BatchSlice => BATCH_SLICE.into(),
            Self::UserSlice(uid) => format!("{USERS}/user-{uid}.slice"),
            Self::UserManager(uid) => {
                format!("{USERS}/user-{uid}.slice/user@{uid}.service/{APP_SLICE}")
            }
        }
    }

    fn at(path: &str) -> Option<Self> {
        if path == BATCH_SLICE {
            return Some(Self::BatchSlice);
        }
        let uid = user_of(path).filter(|uid| *uid != 0)?;
        [Self::UserSlice(uid), Self::UserManager(uid)]
            .into_iter()
            .find(|place| place.path() == path)
    }

    /// Whether a walk must go on below `path` to find every job.
    pub fn is_at_or_below(path: &str) -> bool {
        [BATCH_SLICE, USERS].contains(&path)
            || user_of(path)
                .is_some_and(|uid| cgroup::is_within(&Self::UserManager(uid).path(), path))
    }
}

/// The user in whose slice `path` is.
pub fn user_of(path: &str) -> Option<u32> {
    let slice = path.strip_prefix("user.slice/user-")?.split('/').next()?;
    slice.strip_suffix(".slice")?.parse().ok()
}

impl Job {
    pub fn at(path: &str) -> Option<Self> {
        let name = cgroup::name(path).strip_prefix(PREFIX)?;
        let place = Place::at(cgroup::parent(path))?;
        let (stem, kind) =
            name.rsplit_once('.').filter(|(_, kind)| ["scope", "service"].contains(kind))?;
        let mut fields = stem.splitn(4, '-');
        let mut settings = fields.next()?.split('_');
        let mut job = Self {
            place,
            level: settings.next()?.parse().ok()?,
            evict: None,
            memory_mib: None,
            pid: fields.next()?.parse().ok()?,
            start_ticks: fields.next()?.parse().ok()?,
            program: fields.next().map(Into::into),
            is_service: kind == "service",
        };
        for setting in settings {
            match setting.strip_suffix("Mi") {
                Some(mib) => job.memory_mib = Some(mib.parse().ok()?),
                None => job.evict = Some(setting.parse().ok()?),
            }
        }
        if let Place::UserManager(_) = place {
            job.evict.take_if(|evict| *evict == Evict::Never);
            job.is_service = false;
        }
        Some(job)
    }

    /// What a process of cron's becomes when a rule makes it batch.
    pub fn of_cron(uid: u32, (pid, start_ticks): (i32, u64), program: &str) -> Self {
        let (place, program) = (Place::BatchSlice, Some(format!("cron:{uid}:{program}")));
        Self {
            place,
            level: Level::default(),
            evict: None,
            memory_mib: None,
            pid,
            start_ticks,
            program,
            is_service: false,
        }
    }

    /// The job that `path` is, or is inside, with its path.
    pub fn around(path: &str) -> Option<(&str, Self)> {
        [path]
            .into_iter()
            .chain(cgroup::ancestors(path))
            .find_map(|path| Some((path, Self::at(path)?)))
    }

    /// Of `program`, only what systemd allows in a name is kept.
    pub fn unit(&self) -> String {
        let Self { level, pid, start_ticks, .. } = self;
        let evict = String::from_iter(self.evict.map(|evict| format!("_{evict}")));
        let memory = String::from_iter(self.memory_mib.map(|mib| format!("_{mib}Mi")));
        let program = self.program.as_deref().filter(|program| !program.is_empty());
        let program = String::from_iter(program.map(|program| format!("-{}", as_name(program))));
        let kind = if self.is_service { "service" } else { "scope" };
        format!("{PREFIX}{level}{evict}{memory}-{pid}-{start_ticks}{program}.{kind}")
    }

    pub fn path(&self) -> String {
        format!("{}/{}", self.place.path(), self.unit())
    }

    pub fn memory_bytes(&self) -> Option<u64> {
        self.memory_mib.map(|mib| mib.saturating_mul(1 << 20))
    }
}

/// `text` as it stands in a job's name.
pub fn as_name(text: &str) -> String {
    let allowed = |c: char| if c.is_ascii_alphanumeric() || "-_.:".contains(c) { c } else { '_' };
    text.chars().take(MAX_PROGRAM).map(allowed).collect()
}

/// Whether a cgroup of this name, wherever it is, looks like a job's.
pub fn is_job_name(name: &str) -> bool {
    name.starts_with(PREFIX)
}

pub fn job_program(name: &str) -> Option<&str> {
    name.strip_prefix(PREFIX)?.rsplit_once('.')?.0.splitn(4, '-').nth(3)
}

/// The uid and the program of a job that was taken out of cron.
pub fn cron_job(path: &str) -> Option<(&str, &str)> {
    job_program(path.strip_prefix("colo.slice/")?)?.strip_prefix("cron:")?.split_once(':')
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub cpu_seconds: f64,
    /// The working set: now, and the most that was seen.
    pub memory_bytes: u64,
    pub peak_memory_bytes: u64,
    /// How long all of it that could run was waiting for a CPU.
    pub waited_seconds: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum JobState {
    /// For room.
    Waiting,
    Running,
    Paused,
    /// Between two tries.
    Retrying,
    Done,
    Failed,
    Evicted,
    Stopped,
    /// With an exit code that is not known.
    Ended,
}

impl JobState {
    pub fn has_ended(self) -> bool {
        !matches!(self, Self::Waiting | Self::Running | Self::Paused | Self::Retrying)
    }
}

impl fmt::Display for JobState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

#[cfg(test)]
impl Job {
    pub(crate) fn sample(uid: u32, pid: i32) -> Self {
        let (place, level, program) = (Place::of_user(uid), Level::default(), Some("make".into()));
        Self {
            place,
            level,
            evict: None,
            memory_mib: None,
            pid,
            start_ticks: 99,
            program,
            is_service: false,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_job_is_known_only_in_its_places_and_a_user_cannot_name_it_safe_from_eviction() {
        let at = |parent: &str| Job::at(&format!("{parent}/colo-run-level2_never-7-99-make.scope"));
        assert_eq!(at("colo.slice").unwrap().evict, Some(Evict::Never));
        let own = at("user.slice/user-7.slice/user@7.service/app.slice").unwrap();
        assert_eq!((own.place.owner(), own.evict), (7, None));
        for parent in [
            "system.slice",
            "user.slice/user-0.slice",
            "user.slice/user-7.slice/user@7.service/colo.slice",
        ] {
            assert_eq!(at(parent), None, "{parent}");
        }
        let released = Job::at("colo.slice/colo-run-level3-7-99-make.scope");
        assert_eq!(released, Some(Job::sample(0, 7)));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_job_has_one_valid_name_that_reads_back(
            program in prop::option::of("(?s).{1,300}"),
            memory_mib in prop::option::of(any::<u64>()),
            evict in prop::option::of(prop::sample::select(vec![Evict::Never, Evict::Always])),
            (uid, is_service) in (0..3_u32, any::<bool>()),
        ) {
            let job = Job { program, memory_mib, evict, is_service, ..Job::sample(uid, 7) };
            let unit = job.unit();
            prop_assert!(unit.len() < 200 && unit.is_ascii() && !unit.contains(['/', '@', ' ', '\n']));
            let program = job.program.as_deref().map(as_name);
            prop_assert_eq!(job_program(&unit), program.as_deref());
            prop_assert_eq!(Job::at(&job.path()), Some(Job { program, ..job }));
        }
    }
}
