//! One agent a node.

use std::{
    fs::{self, File, TryLockError},
    io::Write,
    os::unix::fs::OpenOptionsExt,
    path::Path,
};

use anyhow::{Context, Result, bail};

use crate::paths;

/// The right to change this machine. The kernel releases it however its holder ends.
pub(crate) struct NodeLock(#[expect(dead_code, reason = "held, never read")] File);

impl NodeLock {
    /// `what` names the caller, for the errors.
    pub(crate) fn take(what: &str) -> Result<Self> {
        if !nix::unistd::geteuid().is_root() {
            bail!("{what} changes the kernel's settings, so it needs root: run it with sudo");
        }
        let path = Path::new(paths::LOCK);
        let open = || {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            File::options().create(true).append(true).mode(0o600).open(path)
        };
        let mut file = open().with_context(|| format!("cannot open {}", path.display()))?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                let holder = fs::read_to_string(path).unwrap_or_default();
                bail!(
                    "an agent is already running (pid {}, which holds {}): stop it before you \
                     run {what}",
                    holder.trim(),
                    path.display()
                );
            }
            Err(TryLockError::Error(error)) => bail!("cannot lock {}: {error}", path.display()),
        }
        // The pid only improves the message above.
        let _ = file.set_len(0).and_then(|()| write!(file, "{}", std::process::id()));
        Ok(Self(file))
    }
}
