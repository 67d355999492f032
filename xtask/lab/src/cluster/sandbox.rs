//! The inside of the namespaces that a cluster test runs in.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use anyhow::{Context, Result, ensure};
use nix::mount::{MsFlags, mount};
use serde::{Deserialize, Serialize};

use super::node::{Emulator, Parts};
use crate::{
    fixture::sh,
    harness::{Job, Outcome},
};

/// The sandbox's own address, by which a node reaches it.
pub const ADDRESS: &str = "10.77.0.1";
/// The Service `kubernetes`. The sandbox answers there itself, so a node needs no kube-proxy.
pub(super) const API_SERVICE: &str = "10.96.0.1";

static SANDBOX: OnceLock<Sandbox> = OnceLock::new();
static EMULATOR: OnceLock<Emulator> = OnceLock::new();

/// What xtask tells the sandbox's first process.
#[derive(Serialize, Deserialize)]
pub struct Sandbox {
    pub job: Job,
    pub root: PathBuf,
    /// Outlives the test.
    pub logs: PathBuf,
    /// Becomes a tmpfs.
    pub scratch: PathBuf,
    /// For a job that boots a node.
    pub parts: Option<Parts>,
}

impl Sandbox {
    /// Furnishes the namespaces, and runs the job.
    pub fn run(self, emulator: Emulator) -> Result<Outcome> {
        ensure!(
            std::process::id() == 1 && sh("ip -oneline address")?.is_empty(),
            "cluster tests run only in namespaces of their own: use `cargo xtask test`"
        );
        mount(Some("tmpfs"), &self.scratch, Some("tmpfs"), MsFlags::empty(), Some("mode=700"))
            .context("cannot mount the test's tmpfs")?;
        sh(format!(
            "ip link set lo up; ip address add {ADDRESS} dev lo; ip address add {API_SERVICE} dev lo"
        ))?;
        EMULATOR.get_or_init(|| emulator);
        Ok(Outcome::of(SANDBOX.get_or_init(|| self).job.clone()))
    }
}

pub(super) fn get() -> &'static Sandbox {
    SANDBOX.get().expect("register a test that uses a cluster with `cluster_test!`")
}

pub(super) fn emulator() -> Emulator {
    *EMULATOR.get().expect("it is set along with the sandbox")
}

/// The checkout.
pub fn root() -> &'static Path {
    &get().root
}

/// A path on the test's own tmpfs.
pub fn scratch(name: &str) -> PathBuf {
    get().scratch.join(name)
}

/// Makes a file on the test's own tmpfs.
pub fn write(name: &str, text: &str) -> Result<PathBuf> {
    let path = scratch(name);
    fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
    Ok(path)
}
