//! The real agent on this machine, with files of its own and every other feature off.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
    thread,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use colo_lab::fixture::{Process, agent::STATE_DIR, wait_until};
use nix::sys::signal::Signal;
use serde_json::Value;
use tempfile::TempDir;

use super::{RESCTRL, cores::stay_on};
use crate::{guest::Profile, host};

const OTHER_FEATURES: [&str; 4] = ["network", "cpu", "interference", "eviction"];

/// The suite's agent would adopt what another has left, and undo it when it stops.
pub fn check_that_colo_is_not_in_use() -> Result<()> {
    let traces = [format!("{STATE_DIR}/journal.json"), "/run/colo/agent.sock".into()];
    let slices = ["", "/unified"].map(|hybrid| format!("/sys/fs/cgroup{hybrid}/colo.slice"));
    let groups = (1..=5).map(|level| format!("{RESCTRL}/colo-level{level}"));
    match traces.into_iter().chain(slices).chain(groups).find(|path| Path::new(path).exists()) {
        Some(path) => bail!(
            "Colo is in use on this machine ({path} exists): stop the agent and colo.slice, and \
             run `colo restore`"
        ),
        None => Ok(()),
    }
}

/// The directory that holds `colo` and `colo-agent`.
pub fn binaries(profile: Profile) -> Result<PathBuf> {
    if let Some(given) = env::var_os("COLO_BINARIES") {
        return Ok(given.into());
    }
    let (name, directory) = profile.names();
    host::run(host::cargo().args(["build", "--profile", name, "--package", "colo-agent"]))?;
    Ok(host::target().join(directory))
}

/// Dropping it stops it cleanly.
pub struct Agent {
    process: Process,
    cli: PathBuf,
    files: TempDir,
}

impl Agent {
    /// Makes the cgroup of process `hog` batch, and waits until that process is limited. The
    /// agent runs on `cpu`, or it would inherit the service's.
    pub fn start(binaries: &Path, cache_keys: &str, hog: u32, cpu: usize) -> Result<Self> {
        let cgroups = fs::read_to_string(format!("/proc/{hog}/cgroup"))?;
        let cgroup = cgroups.lines().find_map(|line| line.strip_prefix("0::/"));
        let files = tempfile::tempdir()?;
        let file = |name: &str| files.path().join(name);
        fs::write(file("config"), config(cache_keys, cgroup.context("the hog has no cgroup")?))?;
        let mut command = Command::new(binaries.join("colo-agent"));
        for flag in ["config", "socket", "state-dir"] {
            command.arg(format!("--{flag}")).arg(file(flag));
        }
        let log = file("log");
        command.stderr(fs::File::create(&log)?);
        let spawner =
            thread::spawn(move || stay_on(cpu).and_then(|()| Process::spawn(&mut command)));
        let process = spawner.join().map_err(|_| anyhow!("cannot start the agent"))??;

        let mut agent = Self { process, cli: binaries.join("colo"), files };
        let limited = wait_until("the hog is in Colo's resctrl group", || {
            ensure!(agent.process.0.try_wait()?.is_none(), "the agent has ended");
            Ok(fs::read_to_string(format!("/proc/{hog}/cpu_resctrl_groups"))?.contains("res:colo-"))
        });
        limited.with_context(|| fs::read_to_string(&log).unwrap_or_default())?;
        Ok(agent)
    }

    /// The cache feature's entry in `colo status`.
    pub fn state(&self) -> Result<Value> {
        let mut command = Command::new(&self.cli);
        command.arg("--socket").arg(self.files.path().join("socket")).args(["--json", "status"]);
        let status: Value = serde_json::from_str(&host::output(&mut command)?)?;
        let mut features = status["features"].as_array().into_iter().flatten();
        features.find(|it| it["name"] == "cache").cloned().context("`colo status` omits cache")
    }

    pub fn stop(mut self) -> Result<()> {
        self.terminate()
    }

    fn terminate(&mut self) -> Result<()> {
        self.process.signal(Signal::SIGTERM)?;
        let status = self.process.exit_status()?;
        ensure!(status.success(), "it ended with {status}; run `colo restore`");
        Ok(())
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        if matches!(self.process.0.try_wait(), Ok(None))
            && let Err(error) = self.terminate()
        {
            eprintln!("cannot stop the agent: {error:#}");
        }
    }
}

fn config(cache_keys: &str, cgroup: &str) -> String {
    let off = OTHER_FEATURES.map(|feature| format!("[{feature}]\nenabled = false\n")).concat();
    format!("{off}[cache]\n{cache_keys}\n[[workload]]\ncgroup = '{cgroup}'\nclass = 'batch'\n")
}
