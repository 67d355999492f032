//! `colo-agent`: wires the sources of wake-ups to the engine.

mod commands;
mod engine;
mod fast_loop;
mod health;
mod input;
mod jobs;
pub(crate) mod kubernetes;
mod latency;
mod limits;
mod metrics;
mod slow_loop;
mod traffic;
mod transient_units;
mod usage;
mod wake;

use std::{
    fs,
    net::SocketAddr,
    path::PathBuf,
    process::ExitCode,
    sync::{Arc, mpsc},
};

use anyhow::{Context, Result};
use clap::Parser;
use colo_core::{
    config::{self, Config, ConfigError, Labels},
    text::plain,
};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, prelude::*};

use self::{engine::Engine, kubernetes::Kubernetes, metrics::Exporter};
use crate::{
    actuator::{self, GUARD_FLAG, TornJournal},
    api::server,
    config_file,
    discovery::{Containers, Watcher},
    lock::NodeLock,
    paths,
};

/// Lets batch work use what online services leave idle, and takes it back when they want it.
///
/// SIGHUP reloads the config. SIGTERM puts the machine back as it was, and exits.
#[derive(Debug, Parser)]
#[command(name = "colo-agent", version)]
pub(crate) struct Options {
    /// The config file [default: /etc/colo/colo.toml, which need not exist]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where to listen for `colo`
    #[arg(long, value_name = "PATH", default_value = paths::SOCKET)]
    socket: PathBuf,
    /// Where to keep the journal and run-time changes
    #[arg(long, value_name = "DIR", default_value = paths::STATE_DIR)]
    state_dir: PathBuf,
    /// Say what would be done, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// At a stop, leave pacing and priorities in force for the next agent to adopt
    #[arg(long)]
    keep_on_exit: bool,
    /// Serve the metrics here, whatever `listen` the config gives
    #[arg(long, value_name = "ADDR", value_parser = config::listen_address)]
    metrics_listen: Option<SocketAddr>,
    /// Be the agent of this Kubernetes node
    #[arg(long, value_name = "NAME", value_parser = object_name)]
    node: Option<String>,
    /// Take the config from the key colo.toml of this ConfigMap, and follow its changes
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = namespaced, requires = "node", conflicts_with = "config")]
    config_map: Option<(String, String)>,
    /// How to reach the API server [default: as the pod that the agent runs in]
    #[arg(long, value_name = "FILE", requires = "node")]
    kubeconfig: Option<PathBuf>,
    /// List and watch pods by impersonating the node, which may read only its own
    #[arg(long, requires = "node")]
    read_pods_as_node: bool,
    /// The agent's DaemonSet. At a stop, put the node back if that no longer wants an agent here
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = namespaced, requires = "node")]
    daemon_set: Option<(String, String)>,
    #[arg(long = GUARD_FLAG, hide = true)]
    guard: bool,
}

fn object_name(text: &str) -> Result<String, &'static str> {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.".contains(c);
    let is_valid = (1..=253).contains(&text.len()) && text.chars().all(is_allowed);
    is_valid.then(|| text.into()).ok_or("give the name as kubectl shows it, in lower case")
}

fn namespaced(text: &str) -> Result<(String, String), &'static str> {
    let (namespace, name) =
        text.split_once('/').ok_or("put its namespace and a slash before it")?;
    Ok((object_name(namespace)?, object_name(name)?))
}

impl Options {
    fn load_config(&self, labels: Option<&Labels>) -> Result<Config, ConfigError> {
        match &self.config {
            _ if self.config_map.is_some() => Ok(Config::default()),
            Some(path) => config_file::load(path, labels),
            None => config_file::load_default(labels),
        }
    }
}

/// Runs the agent until it is told to stop.
pub fn main() -> ExitCode {
    let options = Options::parse();
    if options.guard {
        return guard();
    }
    let config = match options.load_config(None) {
        Ok(config) => config,
        Err(error) => return fail(&error.to_string(), 2),
    };
    start_logging();
    match run(options, config) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<TornJournal>() => fail(&error.to_string(), 1),
        Err(error) => fail(&format!("{error:#}"), 1),
    }
}

fn guard() -> ExitCode {
    start_logging();
    match actuator::guard() {
        Ok(problems) if problems.is_empty() => ExitCode::SUCCESS,
        Ok(problems) => fail(&problems.join("\n"), 1),
        Err(error) => fail(&format!("{error:#}"), 1),
    }
}

fn fail(message: &str, code: u8) -> ExitCode {
    let lines: Vec<_> = message.lines().map(plain).collect();
    eprintln!("colo-agent: {}", lines.join("\n"));
    code.into()
}

fn start_logging() {
    let logger = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    // The API client would tell of every retry. The agent tells of an outage once.
    let filter =
        Targets::new().with_default(LevelFilter::INFO).with_target("kube", LevelFilter::OFF);
    // journald stamps each line itself.
    if std::env::var_os("JOURNAL_STREAM").is_some() {
        logger.without_time().finish().with(filter).init();
    } else {
        logger.finish().with(filter).init();
    }
}

fn run(mut options: Options, config: Config) -> Result<()> {
    actuator::Heap::share_between_threads();
    actuator::AgentAffinity::set_sched_slice();
    let lock = Arc::new(NodeLock::take("colo-agent")?);
    // Now, while little else is resident.
    drop(crate::kernel::bpf::loader());
    options.state_dir = std::path::absolute(&options.state_dir)?;
    // Without it nothing can be journaled, and each feature then says so. That beats not starting.
    if let Err(error) = fs::create_dir_all(&options.state_dir) {
        tracing::warn!("cannot make {}: {error}", options.state_dir.display());
    }
    let watcher = Watcher::new()
        .inspect_err(|error| {
            tracing::warn!("new cgroups will take seconds to notice: no inotify ({error})")
        })
        .ok();
    let socket = options.socket.clone();
    let (sender, inbox) = mpsc::channel();
    let waker = sender.clone();
    let containers = Containers::start(move || drop(waker.send(wake::Wake::Cgroups)))?;
    let kubernetes = Kubernetes::start(&options, sender.clone())?;
    let config = kubernetes.as_ref().and_then(|it| it.last_config(&options)).unwrap_or(config);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let exporter = Exporter::new(runtime.handle().clone(), sender.clone());
    let engine = Engine::new(
        Arc::clone(&lock),
        options,
        config,
        watcher.clone(),
        containers,
        kubernetes,
        exporter,
    )?;

    {
        let _entered = runtime.enter();
        wake::on_signals(&sender)?;
        wake::on_kernel_changes(watcher, &sender).context("cannot watch the network devices")?;
        let submit = move |call| drop(sender.send(wake::Wake::Call(call)));
        runtime.spawn(server::serve(server::bind(&socket)?, submit));
    }
    // The engine blocks on the kernel and the disk, so the runtime gets a thread of its own.
    std::thread::Builder::new()
        .name("io".into())
        .spawn(move || runtime.block_on(std::future::pending::<()>()))?;

    let outcome = engine.run(&inbox);
    let _ = fs::remove_file(&socket);
    outcome
}
