//! Keeps the agent in memory and out of the OOM killer's sight. It is needed most when memory is short.

use std::{fs, io};

use caps::{CapSet, Capability};
use colo_core::model::Health;
use procfs::process::{LimitValue, MMPermissions, MMapPath, Process};

const FIX: &str = "give the agent CAP_IPC_LOCK and CAP_SYS_RESOURCE";

/// Says how far it succeeded. The guard inherits the score, but not the locks.
pub(crate) fn stay_resident() -> Health {
    let spared = fs::write("/proc/self/oom_score_adj", "-1000");
    match (lock(), spared) {
        (Err(error), _) => Health::degraded(format!("the agent can be paged out ({error})"), FIX),
        (_, Err(error)) => {
            Health::degraded(format!("the OOM killer could choose the agent ({error})"), FIX)
        }
        _ => Health::ENFORCED,
    }
}

fn lock() -> io::Result<()> {
    let myself = Process::myself().map_err(io::Error::other)?;
    let limit = myself.limits().map_err(io::Error::other)?.max_locked_memory.soft_limit;
    let may_lock = caps::has_cap(None, CapSet::Effective, Capability::CAP_IPC_LOCK);
    // Under a limit, locking future memory would make some later allocation fail.
    if !matches!(limit, LimitValue::Unlimited) && !may_lock.unwrap_or(false) {
        return Err(io::Error::other("it may lock only a little memory"));
    }
    lock_as_touched()?;

    // The code that evicts may first run when no page can be read in, so it is all read now.
    let maps = myself.maps().map_err(io::Error::other)?;
    let is_file = |map: &&procfs::process::MemoryMap| matches!(map.pathname, MMapPath::Path(_));
    for map in maps.iter().filter(is_file).filter(|map| map.perms.contains(MMPermissions::READ)) {
        let (start, end) = map.address;
        // SAFETY: locking changes no memory, and fails for a range that is not mapped.
        check(unsafe { libc::mlock(start as _, (end - start).try_into().unwrap_or(0)) })?;
    }
    Ok(())
}

/// The kernel takes back no page that is locked. All but the heap stays locked throughout.
pub(super) fn with_heap_unlocked(work: impl FnOnce()) {
    let is_locked = |it: &Process| it.status().is_ok_and(|it| it.vmlck.is_some_and(|kib| kib > 0));
    let Some(maps) = Process::myself().ok().filter(is_locked).and_then(|it| it.maps().ok()) else {
        return work();
    };
    for map in maps.iter().filter(|map| map.pathname == MMapPath::Heap) {
        let (start, end) = map.address;
        // SAFETY: unlocking changes no memory, and fails for a range that is not mapped.
        unsafe { libc::munlock(start as _, (end - start).try_into().unwrap_or(0)) };
    }
    work();
    if let Err(error) = lock_as_touched() {
        tracing::warn!("the agent's heap can now be swapped out: {error}");
    }
}

/// Pages are locked as they are touched, so stacks stay small.
fn lock_as_touched() -> io::Result<()> {
    // SAFETY: the call takes no pointer.
    check(unsafe { libc::mlockall(libc::MCL_CURRENT | libc::MCL_FUTURE | libc::MCL_ONFAULT) })
}

fn check(result: libc::c_int) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
