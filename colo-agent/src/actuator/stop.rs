//! Asks a victim to stop the way that its owner would, and tells systemd why.

use std::{
    ffi::{CStr, CString},
    os::unix::{ffi::OsStrExt, net::UnixDatagram},
    time::Duration,
};

use anyhow::Result;
use colo_core::model::Cgroup;
use nix::time::ClockId;

use super::Enforcer;
use crate::{
    discovery,
    kernel::{
        cgroup::ReadCgroup,
        systemd::{self, Manager},
        victim::Target,
    },
};

const MARK: &CStr = c"user.oomd_ooms";
const JOURNAL: &str = "/run/systemd/journal/socket";

/// What is left to do for a victim to stop.
#[derive(Clone, Copy)]
pub(super) enum Signal {
    /// systemd is stopping it.
    None,
    ToAll(i32),
    /// To its main process, which stops the rest.
    ToMain(i32),
}

impl Enforcer {
    /// Writes to the journal of the victim's unit, if it has one.
    pub(super) fn tell_unit(&self, target: &Target, why: &str) {
        let Some(unit) = unit_of(&target.cgroup) else { return };
        let message = format!("Colo is evicting batch work from {unit}: {why}").replace('\n', " ");
        let entry = format!(
            "PRIORITY=4\nSYSLOG_IDENTIFIER=colo-agent\nOBJECT_SYSTEMD_UNIT={unit}\nMESSAGE={message}\n"
        );
        // The event log has it too, so a journal that is busy is not waited for.
        let _ = UnixDatagram::unbound().and_then(|socket| {
            socket.set_nonblocking(true)?;
            socket.send_to(entry.as_bytes(), JOURNAL)
        });
    }
}

fn unit_of(cgroup: &Cgroup) -> Option<String> {
    let root = cgroup.ancestors().into_iter().next()?;
    systemd::unit_of(&root.dir, &cgroup.path_from(&root)).map(Into::into)
}

/// May wait for systemd, or for a container's runtime. If neither answers, SIGTERM will do.
pub(super) fn begin(target: &Target) -> Signal {
    let name = target.cgroup.dir.file_name().unwrap_or_default().to_string_lossy();
    let own = if !target.is_whole_cgroup() {
        None
    } else if let Some(unit) = unit_of(&target.cgroup).filter(|it| it.ends_with(".service")) {
        mark_killed(&target.cgroup);
        Manager::connect().and_then(|manager| begin_service(&manager, &unit).ok())
    } else {
        discovery::stop_signal(&name).map(Signal::ToMain)
    };
    own.unwrap_or(Signal::ToAll(libc::SIGTERM))
}

fn begin_service(manager: &Manager, unit: &str) -> Result<Signal> {
    let service = manager.stopping(unit)?;
    // A stop job would cancel a restart, and would stop the units that require this one.
    Ok(if service.has_exec_stop && !service.restarts && !service.has_dependants {
        manager.stop_unit(unit)?;
        Signal::None
    } else if service.signals_all {
        Signal::ToAll(service.signal)
    } else {
        Signal::ToMain(service.signal)
    })
}

/// systemd counts an exit on the stop signal as success, and `Restart=on-failure` would not retry.
/// This is how a userspace OOM killer tells it otherwise. Any rise in the number counts.
fn mark_killed(cgroup: &Cgroup) {
    let count = ClockId::CLOCK_BOOTTIME.now().map(Duration::from).unwrap_or_default();
    let count = count.as_millis().to_string();
    let Ok(dir) = CString::new(cgroup.dir.as_os_str().as_bytes()) else { return };
    let (name, value) = (MARK, count.as_ptr().cast());
    // SAFETY: both strings are terminated, and the value has that length.
    unsafe { libc::setxattr(dir.as_ptr(), name.as_ptr(), value, count.len(), 0) };
}

/// For a victim that is to live after all.
pub(super) fn unmark(cgroup: &Cgroup) {
    let Ok(dir) = CString::new(cgroup.dir.as_os_str().as_bytes()) else { return };
    // SAFETY: both strings are terminated.
    unsafe { libc::removexattr(dir.as_ptr(), MARK.as_ptr()) };
}
