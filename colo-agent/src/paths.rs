//! Where Colo keeps things by default.

pub(crate) const SOCKET: &str = "/run/colo/agent.sock";
pub(crate) const STATE_DIR: &str = "/var/lib/colo";
/// Holds the journal of transient measures, which no flag moves either.
pub(crate) const RUN_DIR: &str = "/run/colo";
/// No flag moves the lock: two agents would fight over one kernel wherever they kept their state.
pub(crate) const LOCK: &str = "/run/colo/agent.lock";
/// If this file exists when the agent stops, that one stop is as with `--keep-on-exit`.
pub(crate) const KEEP_ON_EXIT: &str = "/run/colo/keep-on-exit";
pub(crate) const BPFFS: &str = "/sys/fs/bpf";
