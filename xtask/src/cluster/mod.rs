//! Runs the lab's cluster jobs natively, each in network, process and mount namespaces of its own.

pub mod tools;

use std::{
    env,
    fmt::Write,
    fs,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use colo_lab::{
    cluster::{Sandbox, node::Parts},
    fixture::{Process, children},
    harness::{Job, Kernel, Outcome, tail},
};
use nix::sys::{prctl, signal::Signal};
use tempfile::TempDir;

use crate::{
    guest::{self, Lab, Profile},
    host,
};

const EXTENDER: &str = "colo-extender";
const SANDBOX_FILE: &str = "sandbox.json";
const OUTCOME_FILE: &str = "outcome.json";
const SHOWN_LINES: usize = 12;

pub fn set_up() -> Result<()> {
    tools::control_plane()?;
    tools::runtime()?;
    tools::jvm().map(drop)
}

/// A freshly built extender, and the means to run jobs beside a control plane.
pub struct Cluster {
    /// Copies, so that a build during a long run does not change what is measured.
    binaries: TempDir,
    tools: [PathBuf; 3],
    parts: Option<Parts>,
}

impl Cluster {
    pub fn prepare(profile: Profile) -> Result<Self> {
        host::install(&["iproute2"])?;
        let tools = tools::control_plane()?;
        let extender = guest::extender(profile)?;
        let binaries = tempfile::Builder::new().prefix("cluster-").tempdir_in(host::target())?;
        fs::copy(extender, binaries.path().join(EXTENDER))?;
        // A build replaces the file of the running xtask.
        fs::copy("/proc/self/exe", binaries.path().join("xtask"))?;
        Ok(Self { binaries, tools, parts: None })
    }

    /// Also builds the agent, and fetches what a node is made of.
    pub fn with_node(profile: Profile) -> Result<Self> {
        let lab = Lab::prepare(profile, &[Kernel::V6_12, Kernel::V7_3])?;
        guest::disk::DEBIAN_12.fetch()?;
        let cluster = Self::prepare(profile)?;
        let binaries = cluster.binaries.path().to_owned();
        for binary in children(lab.binaries())? {
            fs::rename(&binary, binaries.join(binary.strip_prefix(lab.binaries())?))?;
        }
        let parts = Parts {
            binaries,
            kubernetes: tools::kubernetes()?,
            runtime: tools::runtime()?,
            jvm: tools::jvm()?,
        };
        Ok(Self { parts: Some(parts), ..cluster })
    }

    /// The extender, or one of the control plane's tools.
    pub fn program(&self, name: &str) -> Command {
        let directory = if name == EXTENDER { self.binaries.path() } else { &self.tools[0] };
        Command::new(directory.join(name))
    }

    /// The job prints to the terminal. Its logs stay in `target/cluster/` until it runs again.
    pub fn run(&self, job: &Job) -> Result<Outcome> {
        let logs = host::target().join("cluster").join(job.name.replace("::", "."));
        if logs.exists() {
            fs::remove_dir_all(&logs)?;
        }
        fs::create_dir_all(&logs)?;
        let outcome = self.supervise(job, &logs);
        Ok(match outcome.unwrap_or_else(|error| Outcome::Failed(format!("{error:#}"))) {
            Outcome::Failed(error) => Outcome::Failed(error + &ends_of(&logs)?),
            outcome => outcome,
        })
    }

    fn supervise(&self, job: &Job, logs: &Path) -> Result<Outcome> {
        let work = tempfile::tempdir_in(self.binaries.path())?;
        let sandbox = Sandbox {
            job: job.clone(),
            root: host::root().into(),
            logs: logs.into(),
            scratch: work.path().join("scratch"),
            parts: self.parts.clone(),
        };
        fs::create_dir(&sandbox.scratch)?;
        fs::write(work.path().join(SANDBOX_FILE), serde_json::to_vec(&sandbox)?)?;

        let mut process = Process::spawn(self.unshare()?.arg("cluster-job").arg(work.path()))?;
        let deadline = Instant::now() + job.timeout;
        while process.0.try_wait()?.is_none() {
            ensure!(Instant::now() < deadline, "timed out after {:?}", job.timeout);
            thread::sleep(Duration::from_millis(50));
        }
        let status = process.0.wait()?;
        ensure!(status.success(), "the job ended with {status}");
        Ok(serde_json::from_slice(&fs::read(work.path().join(OUTCOME_FILE))?)?)
    }

    /// xtask as the first process of new namespaces. When that ends, the kernel kills the rest.
    fn unshare(&self) -> Result<Command> {
        let path = env::var_os("PATH").unwrap_or_default();
        let path = [self.binaries.path().to_owned()]
            .into_iter()
            .chain(self.tools.clone())
            .chain(env::split_paths(&path))
            .chain(["/usr/sbin".into(), "/sbin".into()]);
        let mut command = Command::new("unshare");
        command
            .args((!nix::unistd::geteuid().is_root()).then_some("--map-root-user"))
            .args(["--net", "--pid", "--mount-proc", "--kill-child"])
            .arg(self.binaries.path().join("xtask"))
            // The user's own cluster, proxy and Helm settings stay outside.
            .env_clear()
            .envs(env::vars_os().filter(|(name, _)| name == "CARGO_TARGET_DIR"))
            .env("PATH", env::join_paths(path)?)
            .stdin(Stdio::null());
        // SAFETY: the closure makes one system call, which ties the sandbox's life to xtask's.
        unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)) };
        Ok(command)
    }
}

/// The sandbox's first process.
pub fn job(work: &Path) -> Result<()> {
    let sandbox: Sandbox = serde_json::from_slice(&fs::read(work.join(SANDBOX_FILE))?)?;
    Ok(fs::write(work.join(OUTCOME_FILE), serde_json::to_vec(&sandbox.run(guest::command)?)?)?)
}

fn ends_of(logs: &Path) -> Result<String> {
    let mut report = format!("\nThe logs are in {}", logs.display());
    for path in children(logs)?.iter().filter(|path| path.is_file()) {
        let name = path.file_name().context("a log has no name")?.to_string_lossy();
        // These are long, and seldom the cause.
        if !name.starts_with("kube") && !name.starts_with("etcd") {
            write!(report, "\n--- {name}\n{}", tail(&fs::read(path)?, SHOWN_LINES))?;
        }
    }
    Ok(report)
}
