//! What kind of guest a scenario needs. Jobs with equal specs share a boot.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::package::Format;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum,
)]
pub enum Kernel {
    /// The oldest supported. It has CFS, and no tcx.
    #[value(name = "6.1")]
    #[serde(rename = "6.1")]
    V6_1,
    #[value(name = "6.12")]
    #[serde(rename = "6.12")]
    V6_12,
    /// The first here with lazy preemption and sched_ext.
    #[value(name = "6.18")]
    #[serde(rename = "6.18")]
    V6_18,
    /// The newest. It picks among the tasks of all cgroups in one queue.
    #[value(name = "7.3")]
    #[serde(rename = "7.3")]
    V7_3,
}

impl Kernel {
    pub const ALL: [Self; 4] = [Self::V6_1, Self::V6_12, Self::V6_18, Self::V7_3];
    /// Tests run on the others only under `--long`, unless they name no other.
    pub const IN_CI: [Self; 2] = [Self::V6_1, Self::V7_3];
}

/// For tests of what Colo decides by itself, whatever the kernel.
pub const NEWEST: &[Kernel] = &[Kernel::V7_3];

/// Those that have sched_ext.
pub const SCHED_EXT: &[Kernel] = &[Kernel::V6_18, Kernel::V7_3];

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::V6_1 => "6.1",
            Self::V6_12 => "6.12",
            Self::V6_18 => "6.18",
            Self::V7_3 => "7.3",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Clock {
    /// The host's time: right for behaviour and races, noisy for timing.
    Real,
    /// One nanosecond an instruction, whatever else the host is doing.
    Virtual,
}

/// What the guest boots into.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Flavour {
    /// The host's programs under a throw-away overlay, with cgroup v2 and no service manager.
    Plain,
    /// The same, with the cpu and cpuset controllers on cgroup v1, and cgroup v2 at `unified`.
    /// Of Debian's kernels, only 6.1 has both there.
    Hybrid,
    /// A Debian 12 system of its own under systemd and D-Bus. Docker and Podman are there, stopped.
    Systemd,
    /// The same, with every controller on cgroup v1.
    HybridSystemd,
    /// Debian 13 under its own systemd, with logind, cron and sudo, and no container runtime.
    Debian13,
    /// The same, with PostgreSQL, nginx and Docker, all stopped.
    Server,
}

impl Flavour {
    pub fn has_systemd(self) -> bool {
        matches!(self, Self::Systemd | Self::HybridSystemd | Self::Debian13 | Self::Server)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Spec {
    pub kernel: Kernel,
    pub clock: Clock,
    pub cpus: u32,
    /// How QEMU lays those out, such as `sockets=2,threads=2`. If empty, they are one socket's cores.
    pub topology: &'static str,
    pub memory_mib: u32,
    pub flavour: Flavour,
    /// Added to the kernel's command line.
    pub boot_args: &'static str,
    /// With any, the guest is given Colo in these formats, and does not have it installed.
    pub packages: &'static [Format],
}

impl Spec {
    /// Two CPUs and 1 GiB on the real clock.
    pub const fn new(kernel: Kernel) -> Self {
        Self {
            kernel,
            clock: Clock::Real,
            cpus: 2,
            topology: "",
            memory_mib: 1024,
            flavour: Flavour::Plain,
            boot_args: "",
            packages: &[],
        }
    }

    /// On the virtual clock, with one CPU unless more are asked for afterwards.
    pub const fn virtual_clock(self) -> Self {
        Self { clock: Clock::Virtual, cpus: 1, ..self }
    }
}

impl fmt::Display for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kernel, clock, cpus, flavour, boot_args, .. } = self;
        let clock = match clock {
            Clock::Real => "real",
            Clock::Virtual => "virtual",
        };
        write!(f, "Linux {kernel}, {clock} clock, {cpus} CPU")?;
        f.write_str(match flavour {
            Flavour::Plain => "",
            Flavour::Hybrid => ", hybrid cgroups",
            Flavour::Systemd => ", systemd",
            Flavour::HybridSystemd => ", systemd, hybrid cgroups",
            Flavour::Debian13 => ", Debian 13",
            Flavour::Server => ", a Debian 13 server",
        })?;
        [self.topology, boot_args]
            .iter()
            .filter(|text| !text.is_empty())
            .try_for_each(|text| write!(f, ", {text}"))
    }
}
