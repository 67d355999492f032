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
}

impl Kernel {
    pub const ALL: [Self; 2] = [Self::V6_1, Self::V6_12];
}

/// For tests of what Colo decides by itself, whatever the kernel.
pub const NEWEST: &[Kernel] = &[Kernel::V6_12];

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::V6_1 => "6.1",
            Self::V6_12 => "6.12",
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
    /// The same, with the cpu controller on cgroup v1, and cgroup v2 at `unified`.
    Hybrid,
    /// A Debian system of its own under systemd and D-Bus. Docker and Podman are there, stopped.
    Systemd,
    /// The same, with every controller on cgroup v1.
    HybridSystemd,
}

impl Flavour {
    pub fn has_systemd(self) -> bool {
        matches!(self, Self::Systemd | Self::HybridSystemd)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Spec {
    pub kernel: Kernel,
    pub clock: Clock,
    pub cpus: u32,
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
            memory_mib: 1024,
            flavour: Flavour::Plain,
            boot_args: "",
            packages: &[],
        }
    }

    /// One CPU on the virtual clock.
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
        })?;
        if !boot_args.is_empty() {
            write!(f, ", {boot_args}")?;
        }
        Ok(())
    }
}
