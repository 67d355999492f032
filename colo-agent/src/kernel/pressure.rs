//! Pressure stall information: how long a cgroup's tasks have waited for a resource.

use std::{
    fs::File,
    io::{self, PipeWriter, Write},
    os::fd::AsFd,
    thread,
    time::Duration,
};

use colo_core::model::{Cgroup, Health};
use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
};

use crate::kernel::cgroup::ReadCgroup;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Resource {
    Cpu,
    Memory,
    Io,
}

impl Resource {
    fn file(self) -> &'static str {
        match self {
            Self::Cpu => "cpu.pressure",
            Self::Memory => "memory.pressure",
            Self::Io => "io.pressure",
        }
    }
}

/// Totals since the cgroup was made. The kernel's own averages lag by seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pressure {
    /// The time in which at least one task was stalled.
    pub some: Duration,
    /// The time in which all that had work to do were.
    pub full: Duration,
}

impl Pressure {
    /// `None` if the cgroup is gone, or PSI is off.
    pub(crate) fn read(cgroup: &impl ReadCgroup, resource: Resource) -> Option<Self> {
        Self::parse(&cgroup.read(resource.file())?)
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        let total = |kind| {
            let line = text.lines().find_map(|line| line.strip_prefix(kind))?;
            let micros = line.split(' ').find_map(|field| field.strip_prefix("total="))?;
            micros.parse().ok().map(Duration::from_micros)
        };
        Some(Self { some: total("some ")?, full: total("full ")? })
    }
}

/// The kernel's word that tasks have stalled. Dropping it ends its thread.
pub(crate) struct Trigger {
    _wanted: PipeWriter,
}

impl Trigger {
    /// Calls `wake` when the node's tasks have waited 10 ms for memory, twice a second at most.
    pub(crate) fn on_memory(wake: impl Fn() + Send + 'static) -> io::Result<Self> {
        let mut file = File::options().read(true).write(true).open("/proc/pressure/memory")?;
        // The kernel drops the last byte.
        file.write_all(b"some 10000 500000\0")?;
        let (unwanted, wanted) = io::pipe()?;
        thread::Builder::new().name("pressure".into()).spawn(move || {
            loop {
                let mut fds = [
                    PollFd::new(file.as_fd(), PollFlags::POLLPRI),
                    PollFd::new(unwanted.as_fd(), PollFlags::POLLIN),
                ];
                match (poll(&mut fds, PollTimeout::NONE), fds.map(|fd| fd.revents())) {
                    (Err(Errno::EINTR), _) => {}
                    (Ok(1), [Some(PollFlags::POLLPRI), _]) => wake(),
                    _ => break,
                }
            }
        })?;
        Ok(Self { _wanted: wanted })
    }
}

/// `root` is that of cgroup v2.
pub(crate) fn support(root: &Cgroup) -> Health {
    match Pressure::read(root, Resource::Memory) {
        Some(_) => Health::ENFORCED,
        None => Health::unsupported(
            "this kernel keeps no pressure stall information (PSI) for cgroups",
            "boot with psi=1, and without cgroup_disable=pressure",
        ),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_file_that_lacks_a_total_is_no_reading() {
        for text in ["", "some total=1", "some total=-1\nfull total=1", "some x=1\nfull total=1"] {
            assert_eq!(Pressure::parse(text), None, "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn totals_are_found_among_other_fields(some: u64, full: u64, new in "( [a-s]{1,6}=[0-9])*") {
            let text = format!(
                "some avg10=0.31 avg60=0.00 avg300=0.00 total={some}{new}\n\
                 full avg10=0.00{new} total={full}\n"
            );
            let [some, full] = [some, full].map(Duration::from_micros);
            prop_assert_eq!(Pressure::parse(&text), Some(Pressure { some, full }));
        }
    }
}
