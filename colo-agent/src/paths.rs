//! Where Colo keeps things by default.

pub(crate) const SOCKET: &str = "/run/colo/agent.sock";
pub(crate) const STATE_DIR: &str = "/var/lib/colo";
/// No flag moves the lock: two agents would fight over one kernel wherever they kept their state.
pub(crate) const LOCK: &str = "/run/colo/agent.lock";
pub(crate) const BPFFS: &str = "/sys/fs/bpf";
/// The top-level cgroup whose children are all batch. `colo run` puts its jobs here.
pub(crate) const BATCH_SLICE: &str = "colo.slice";
