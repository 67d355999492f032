//! Which processes may be moved into a job, and by whom.

use colo_common::units::Level;

use crate::{
    config::{Evict, is_user_manager},
    model::{
        cgroup,
        jobs::{JOB_DAEMONS, cron_job, user_of},
    },
    policy::cpu::is_container,
};

/// What the kernel says of a process.
#[derive(Clone, Debug, Default)]
pub struct Credentials {
    /// Real, effective, saved and for files.
    pub uids: [u32; 4],
    pub gids: [u32; 4],
    /// False for one that has gained privileges, or that guards its memory.
    pub is_dumpable: bool,
    /// Whether its pid or user namespace is not the agent's.
    pub has_own_namespace: bool,
    /// Whether it is PID 1, a kernel thread, the agent, or a daemon such as sshd.
    pub is_vital: bool,
    pub cgroup: String,
}

impl Credentials {
    /// Whether the user `caller` may make it batch. Says why not, of "it".
    pub fn check(&self, caller: u32, has_systemd: bool) -> Result<(), String> {
        let (path, unit) = (self.cgroup.as_str(), cgroup::name(&self.cgroup));
        let is_set = |ids: [u32; 4]| ids.iter().any(|id| *id != ids[0]);
        let is_manager =
            unit == "init.scope" && is_user_manager(cgroup::name(cgroup::parent(path)));
        let is_free = user_of(path).is_some()
            || path.is_empty()
            || cron_job(path).is_some()
            || (cgroup::parent(path) == "system.slice" && JOB_DAEMONS.contains(&unit))
            || (caller == 0 && !has_systemd);
        Err(if caller != 0 && self.uids[0] != caller {
            "it belongs to another user: use sudo".into()
        } else if caller != 0 && (is_set(self.uids) || is_set(self.gids) || !self.is_dumpable) {
            "it is setuid, or otherwise privileged: use sudo".into()
        } else if self.is_vital || is_manager {
            "the machine or a login depends on it: name the batch work's own process".into()
        } else if self.has_own_namespace || path.split('/').any(is_container) {
            "it is in a container: root can make all of that batch, with `colo class set NAME batch`".into()
        } else if !is_free {
            format!(
                "it is in the system service {unit}: root can make all of that batch, with `colo class set {unit} batch`"
            )
        } else {
            return Ok(());
        })
    }
}

/// The level of a user's new job. `present` is that of the batch workload that it is in, if any.
pub fn users_level(asked: Option<Level>, present: Option<Level>) -> Result<Level, String> {
    match (asked, present) {
        (Some(asked), Some(present)) if asked > present => {
            Err(format!("it is at level {present}, and only root may raise that: use sudo"))
        }
        _ => Ok(asked.unwrap_or(present.unwrap_or_default().min(Level::default()))),
    }
}

pub fn check_users_evict(evict: Option<Evict>) -> Result<(), String> {
    match evict {
        Some(Evict::Never) => {
            Err("only root may set --evict never: leave it out, or use sudo".into())
        }
        _ => Ok(()),
    }
}

#[test]
fn a_user_moves_only_a_plain_process_of_their_own_from_a_login_or_from_cron() {
    let login = "user.slice/user-7.slice/session-1.scope";
    let own = |cgroup: &str| Credentials {
        uids: [7; 4],
        gids: [9; 4],
        is_dumpable: true,
        cgroup: cgroup.into(),
        ..<_>::default()
    };
    for cgroup in
        [login, "", "system.slice/cron.service", "colo.slice/colo-run-level3-1-1-cron:7:a.scope"]
    {
        assert_eq!(own(cgroup).check(7, true), Ok(()), "{cgroup}");
    }
    let rootless =
        format!("user.slice/user-7.slice/user@7.service/libpod-{}.scope/x", "a".repeat(64));
    for (process, caller, why) in [
        (own(login), 8, "another user"),
        (Credentials { uids: [7, 0, 0, 0], ..own(login) }, 7, "setuid"),
        (Credentials { uids: [7, 7, 0, 7], ..own(login) }, 7, "setuid"),
        (Credentials { gids: [9, 5, 5, 5], ..own(login) }, 7, "setuid"),
        (Credentials { is_dumpable: false, ..own(login) }, 7, "privileged"),
        (Credentials { has_own_namespace: true, ..own(login) }, 0, "container"),
        (own(&rootless), 7, "container"),
        (own("system.slice/web.service"), 7, "system service"),
        (own("system.slice/web.service/cron.service"), 7, "system service"),
        (own("system.slice/web.service"), 0, "system service"),
        (own("user.slice/user-7.slice/user@7.service/init.scope"), 7, "depends on it"),
    ] {
        assert!(process.check(caller, true).unwrap_err().contains(why), "{process:?}");
    }
}

#[test]
fn a_user_never_raises_a_level() {
    let level =
        |asked, present| users_level(Level::new(asked), Level::new(present)).ok().map(Level::get);
    assert_eq!(
        [level(0, 0), level(5, 0), level(0, 1), level(0, 5), level(2, 1)],
        [Some(3), Some(5), Some(1), Some(3), None]
    );
}
