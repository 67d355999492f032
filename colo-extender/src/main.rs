//! `colo-extender`: the cluster's side of Colo. It advises the stock scheduler, and admits batch pods.

mod admit;
mod cache;
#[cfg(test)]
mod fuzz;
mod gang;
mod http;
mod metrics;
mod plugin;
mod print;
mod schedule;
mod serve;
mod tls;
mod uninstall;
mod wake;

use std::{
    io::{self, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result};
use clap::{Parser, Subcommand};
use kube::{
    Config,
    config::{KubeConfigOptions, Kubeconfig},
};
use tokio::runtime::Runtime;

/// Colo's scheduler extender and admission webhook
#[derive(Parser)]
#[command(version)]
struct Options {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Answer the scheduler and the API server until stopped
    Serve(Box<serve::Options>),
    /// Print the CustomResourceDefinitions
    Crds,
    /// Print a KubeSchedulerConfiguration for the profile `colo`
    SchedulerConfig {
        /// Where the scheduler reaches the extender, such as http://127.0.0.1:8888
        #[arg(long, value_parser = print::parse_url)]
        url: String,
        /// The scheduler's kubeconfig [default: its service account]
        #[arg(long, value_name = "FILE")]
        kubeconfig: Option<PathBuf>,
    },
    /// Stop lending and restore the nodes, so that Colo's objects can be deleted
    Uninstall(uninstall::Args),
    /// Show lent capacity and the pods that wait for it, as `kubectl colo` does
    Show(plugin::Args),
}

/// A failure that the user's input caused, which exits with 2.
#[derive(Debug)]
struct BadInput(String);

impl std::fmt::Display for BadInput {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

fn main() -> ExitCode {
    // kubectl finds a plugin by its name.
    let is_plugin = std::env::args_os()
        .next()
        .is_some_and(|program| Path::new(&program).ends_with(plugin::NAME));
    let command =
        if is_plugin { Command::Show(plugin::Args::parse()) } else { Options::parse().command };
    let logger = tracing_subscriber::fmt().with_writer(io::stderr).with_target(false);
    logger.log_internal_errors(false).init();
    let Err(error) = run(command) else { return ExitCode::SUCCESS };
    let _ = writeln!(
        io::stderr(),
        "{}: {error:#}",
        if is_plugin { "kubectl colo" } else { "colo-extender" }
    );
    ExitCode::from(if error.is::<BadInput>() { 2 } else { 1 })
}

fn run(command: Command) -> Result<()> {
    match command {
        Command::Serve(options) => runtime()?.block_on(serve::run(*options)),
        Command::Uninstall(args) => runtime()?.block_on(uninstall::run(args)),
        Command::Show(args) => print::text(&runtime()?.block_on(plugin::run(args))?),
        Command::Crds => print::yaml(&print::crds()),
        Command::SchedulerConfig { url, kubeconfig } => {
            print::yaml(&[print::scheduler_config(&url, kubeconfig.as_deref())])
        }
    }
}

/// The scheduler asks one thing at a time, so threads for every core would only cost memory.
fn runtime() -> io::Result<Runtime> {
    tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()
}

async fn find_cluster(kubeconfig: Option<&Path>, context: Option<String>) -> Result<Config> {
    let options = KubeConfigOptions { context, ..KubeConfigOptions::default() };
    match kubeconfig {
        Some(path) => {
            let unusable = || BadInput(format!("cannot use the kubeconfig {}", path.display()));
            let file = Kubeconfig::read_from(path).with_context(unusable)?;
            Config::from_custom_kubeconfig(file, &options).await.with_context(unusable)
        }
        None if options.context.is_some() => Config::from_kubeconfig(&options)
            .await
            .context(BadInput("cannot use that --context".into())),
        None => Config::infer()
            .await
            .context(BadInput("found no cluster; run in a pod, or pass --kubeconfig".into())),
    }
}

/// Whether it is safe as a part of a path at the API server.
fn is_object_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.bytes().all(|c| c.is_ascii_alphanumeric() || b"-.".contains(&c))
}
