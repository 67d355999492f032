//! The command line's grammar. The doc comments here are the text of `--help`.

use std::path::PathBuf;

use clap::{ArgGroup, Parser, Subcommand};
use colo_common::units::{Bandwidth, Class, Level, Rate};
use colo_core::{
    config::{cgroup_path, check_interface_name},
    model::{FeatureName, overrides::Cap},
};

use super::{events::Filter, explain, manual::Shell, replay, run, suggest, verify};
use crate::paths;

const AFTER_HELP: &str = "\
Examples:
  colo doctor                          see what this machine supports
  colo suggest                         find the batch work
  colo run -- make -j32                run a job on what is idle
  colo class set backup batch          make a running service batch
  colo net set eth0 --batch-max 2Gbit  cap batch on one link
  colo top                             watch who uses what, and who waits
  colo events --since 2h               see what Colo did, and why
  colo verify                          measure what batch costs each service
  colo explain nginx                   ask what happened to one workload
  colo off                             lift all enforcement, until `colo on`

Exit codes: 0 done, 1 failed, 2 wrong usage or input.";

const GLOBAL: &str = "Global options";

/// Lets batch work borrow a machine's idle resources, and online services take them back
#[derive(Parser)]
#[command(name = "colo", version, after_help = AFTER_HELP)]
pub(super) struct Args {
    #[command(subcommand)]
    pub command: Command,

    /// Print JSON in place of text
    #[arg(long, global = true, help_heading = GLOBAL)]
    pub json: bool,

    /// The agent's control socket
    #[arg(long, global = true, help_heading = GLOBAL, value_name = "PATH", default_value = paths::SOCKET)]
    pub socket: PathBuf,

    /// The agent's state, for `restore`, `events`, `explain` and `top`
    #[arg(long, global = true, help_heading = GLOBAL, value_name = "DIR", default_value = paths::STATE_DIR)]
    pub state_dir: PathBuf,
}

#[derive(Subcommand)]
pub(super) enum Command {
    /// Show what this machine supports, with fixes; needs no agent
    Doctor,

    /// Validate a config file, and print it as understood; needs no agent
    Check {
        /// The file to validate [default: /etc/colo/colo.toml, which need not exist]
        file: Option<PathBuf>,
    },

    /// Say whether all is well, and what is enforced on which workloads
    Status {
        /// Also give every feature's reason and fix, and every workload
        #[arg(short, long)]
        verbose: bool,
    },

    /// Watch each resource by class, who delays whom, and recent actions
    ///
    /// q, Esc or Ctrl-C leaves. Without a terminal, or with --json, it measures for a second and
    /// prints once.
    Top,

    /// Show use by application, the forecast, and what can be lent
    Profile {
        /// An application, or a workload's cgroup, unit or container [default: all]
        application: Option<String>,
    },

    /// Show what was done, why and by whom, oldest first; needs no agent
    Events(Filter),

    /// Tell what one service or job went through, and why
    Explain(explain::Options),

    /// Measure how much batch slows each service
    ///
    /// Batch is held back for half a second in about every second, and each service's requests
    /// with and without it are compared. Ctrl-C ends the experiment within five seconds.
    Verify(verify::Options),

    /// Lift enforcement until `colo on`; it outlasts agent restarts
    Off {
        /// The feature to turn off [default: all]
        feature: Option<FeatureName>,
        /// Also evict every batch workload, but for those with evict = "never"
        #[arg(long)]
        evict_batch: bool,
    },

    /// Undo `colo off`
    On {
        /// The feature to turn on [default: all]
        feature: Option<FeatureName>,
    },

    /// Run a command as batch
    ///
    /// The command takes this process's place, so it keeps the terminal and the environment, gets
    /// signals directly, and its exit code is the exit code. If it cannot be made batch, it is
    /// not started. With --detach or --retry, systemd runs it instead, and it has no input.
    Run(run::Options),

    /// List your jobs, or as root everyone's; needs no agent
    Jobs,

    /// Wait for a job to end, and exit as it did
    Wait {
        /// A job's name or id
        job: String,
    },

    /// Print a detached job's output
    Logs {
        /// A job's name or id
        job: String,
        /// Go on until the job ends
        #[arg(short, long)]
        follow: bool,
    },

    /// End a job, with SIGTERM and ten seconds later SIGKILL
    Stop {
        /// A job's name or id
        job: String,
    },

    /// Change a job's level; only root may raise it
    Level {
        /// A job's name or id, or for root any batch workload
        job: String,
        /// From 1 (yields first) to 5
        #[arg(allow_negative_numbers = true)]
        level: Level,
    },

    /// Begin a detached job; systemd runs this
    #[command(hide = true)]
    StartJob,

    /// Watch the machine, and print rules for the work that looks like batch
    Suggest(suggest::Options),

    /// Apply the config file again; a bad file changes nothing
    Reload,

    /// Classify a workload or a process at run time
    #[command(subcommand)]
    Class(ClassCommand),

    /// Show or tune what batch may send, and what each workload may send and receive
    #[command(subcommand)]
    Net(NetCommand),

    /// Measure a disk, so that batch can be given a weight there
    #[command(subcommand)]
    Io(IoCommand),

    /// Show what would be lent over a recorded trace; needs no agent
    #[command(after_help = replay::AFTER_HELP)]
    Replay(replay::Options),

    /// Undo every change that an agent left behind; refuses while one runs
    Restore {
        /// Lift only the measures that must not outlive an agent, and keep the protection
        #[arg(long)]
        transient: bool,
    },

    /// Print a shell's completion script; needs no agent
    Completions {
        /// The shell to write it for
        shell: Shell,
    },

    /// Write the man pages of colo and colo-agent, for a package
    #[command(hide = true)]
    Manual {
        /// Where to write them; it is made if need be
        dir: PathBuf,
    },
}

#[derive(Subcommand)]
pub(super) enum ClassCommand {
    /// Make a workload and all below it batch or online; it outranks the config
    Set {
        /// A workload's name, such as backup, or any cgroup
        #[arg(value_parser = cgroup_path, required_unless_present = "pid")]
        workload: Option<String>,

        /// batch (borrows) or online (is protected)
        #[arg(required_unless_present = "pid")]
        class: Option<Class>,

        /// In place of both: make this process and its descendants a job; any user may, for their own
        #[arg(long, conflicts_with = "class", value_parser = clap::value_parser!(i32).range(1..))]
        pid: Option<i32>,

        /// For batch: from 1 (yields first) to 5 [default: 3]
        #[arg(long, value_name = "N", allow_negative_numbers = true)]
        level: Option<Level>,
    },

    /// Undo `class set`; the config applies again
    Reset {
        /// The workload that was given to `class set`
        #[arg(value_parser = cgroup_path)]
        workload: String,
    },
}

#[derive(Subcommand)]
pub(super) enum IoCommand {
    /// Print the io.cost model of the disk that a directory is on
    ///
    /// It loads the disk for about ten seconds through a scratch file of 256 MiB, writes at most
    /// 4 GiB, and stops if other work uses the disk.
    Measure {
        /// A directory on that disk
        dir: PathBuf,

        /// Also give the model to the agent; it outlasts agent restarts, until `io reset`
        #[arg(long)]
        write: bool,
    },

    /// Undo `io measure --write`; the config applies again
    Reset,
}

#[derive(Subcommand)]
pub(super) enum NetCommand {
    /// Show each link's and workload's limits, rate, marks and drops
    Show,

    /// Change a link's limits; they outlast agent restarts, until `net reset`
    ///
    /// Write a rate like 100Mbit, 1.5Gbit/s or 12MB/s, and a share of the capacity like 10%.
    #[command(group = ArgGroup::new("limits").required(true).multiple(true))]
    Set {
        /// The interface to change [default: all]
        #[arg(value_name = "IFACE", value_parser = interface)]
        interface: Option<String>,

        /// What the link can carry
        #[arg(long, value_name = "RATE", group = "limits", allow_hyphen_values = true)]
        capacity: Option<Rate>,

        /// What batch may send even when online wants everything
        #[arg(long, value_name = "RATE|SHARE", group = "limits", allow_hyphen_values = true)]
        batch_min: Option<Bandwidth>,

        /// The most that batch may send, even on an idle link
        #[arg(long, value_name = "RATE|SHARE", group = "limits", allow_hyphen_values = true)]
        batch_max: Option<Bandwidth>,
    },

    /// Limit one workload, online or batch; it outlasts agent restarts, until `net reset`
    ///
    /// Write a rate like 100Mbit, 1.5Gbit/s or 12MB/s. `none` lifts a limit, even a rule's.
    #[command(group = ArgGroup::new("limits").required(true).multiple(true))]
    Limit {
        /// A workload's name, such as backup, or any cgroup
        #[arg(value_parser = cgroup_path)]
        workload: String,

        /// The most that it may send
        #[arg(long, value_name = "RATE|none", group = "limits", allow_hyphen_values = true)]
        egress: Option<Cap>,

        /// The most that it may receive
        #[arg(long, value_name = "RATE|none", group = "limits", allow_hyphen_values = true)]
        ingress: Option<Cap>,
    },

    /// Undo `net set` and `net limit`; the config applies again
    Reset {
        /// The interface to reset [default: all, and all workloads]
        #[arg(value_name = "IFACE", value_parser = interface)]
        interface: Option<String>,

        /// Reset only what `net limit` gave this workload
        #[arg(long, value_parser = cgroup_path, conflicts_with = "interface")]
        workload: Option<String>,
    },
}

fn interface(name: &str) -> Result<String, String> {
    check_interface_name(name).map(|()| name.to_owned())
}
