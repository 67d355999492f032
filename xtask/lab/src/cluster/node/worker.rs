//! What runs in the lab's pods: a server of roles, and the roles that only pods play.

use std::{
    env, fs,
    hint::black_box,
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use nix::sys::signal::{SigHandler, Signal, signal};
use serde::{Deserialize, Serialize};

use super::remote;
use crate::fixture::{actor, children};

/// Where a batch pod has the node's cgroups mounted.
pub const NODE_CGROUPS: &str = "/node-cgroups";
/// The variable in which a batch pod has its UID.
pub const UID_VARIABLE: &str = "POD_UID";
const START_FILE: &str = "/dev/shm/start.json";
const START_PATIENCE: Duration = Duration::from_secs(5);

/// When a pod's program found the pod idle and limited.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Classed {
    AtOnce,
    After(Duration),
    Never,
}

/// A container's first process.
pub fn main() -> Result<()> {
    if let Ok(uid) = env::var(UID_VARIABLE) {
        fs::write(START_FILE, serde_json::to_vec(&await_class(&uid)?)?)?;
    }
    extern "C" fn leave(_: libc::c_int) {
        // SAFETY: `_exit` may be called from a signal handler.
        unsafe { libc::_exit(0) }
    }
    // SAFETY: the handler makes that one call. A first process has no default action for SIGTERM.
    unsafe { signal(Signal::SIGTERM, SigHandler::Handler(leave)) }?;
    remote::serve(&remote::listen()?)
}

fn await_class(uid: &str) -> Result<Classed> {
    let started = Instant::now();
    let cgroup = find_cgroup(Path::new(NODE_CGROUPS), uid).context("the pod has no cgroup")?;
    let read = |file| fs::read_to_string(cgroup.join(file));
    let is_classed = || anyhow::Ok(read("cpu.idle")? == "1\n" && read("memory.max")? != "max\n");
    if is_classed()? {
        return Ok(Classed::AtOnce);
    }
    while started.elapsed() < START_PATIENCE {
        thread::sleep(Duration::from_millis(2));
        if is_classed()? {
            return Ok(Classed::After(started.elapsed()));
        }
    }
    Ok(Classed::Never)
}

/// Walks the kubelet's part of the tree. The systemd driver writes a UID with underscores.
pub fn find_cgroup(directory: &Path, uid: &str) -> Option<PathBuf> {
    children(directory).ok()?.into_iter().find_map(|path| {
        let name = path.file_name()?.to_string_lossy().replace('_', "-");
        if name.contains(uid) {
            return Some(path);
        }
        let may_hold_it =
            name.starts_with("kubepods") || name == "besteffort" || name == "burstable";
        may_hold_it.then(|| find_cgroup(&path, uid))?
    })
}

pub fn classed((): ()) -> Result<Classed> {
    Ok(serde_json::from_slice(&fs::read(START_FILE)?)?)
}
crate::role!(classed);

/// Holds this many mebibytes until it is stopped.
pub fn hoard(mebibytes: usize) -> Result<()> {
    let mut memory = vec![0u8; mebibytes << 20];
    memory.iter_mut().step_by(4096).for_each(|byte| *byte = 1);
    actor::ready();
    while !actor::stopping() {
        thread::sleep(Duration::from_millis(100));
    }
    black_box(memory);
    Ok(())
}
crate::role!(hoard);
