//! Reads the kernel, and does nothing else.

pub(crate) mod bpf;
pub(crate) mod cgroup;
pub(crate) mod cores;
pub(crate) mod cpu;
pub(crate) mod delay;
pub(crate) mod disks;
mod ethtool;
pub(crate) mod file;
pub(crate) mod host;
pub(crate) mod io;
pub(crate) mod jobs;
pub(crate) mod knob_reader;
pub(crate) mod latency;
pub(crate) mod links;
pub(crate) mod locks;
pub(crate) mod memory;
pub(crate) mod netlink;
pub(crate) mod occupancy;
pub(crate) mod perf;
pub(crate) mod pressure;
pub(crate) mod process;
pub(crate) mod quota;
pub(crate) mod resctrl;
pub(crate) mod routes;
pub(crate) mod sched_ext;
pub(crate) mod senders;
pub(crate) mod shared_pool;
pub(crate) mod sockets;
pub(crate) mod systemd;
pub(crate) mod tc;
pub(crate) mod threads;
pub(crate) mod traffic;
pub(crate) mod usage;
pub(crate) mod victim;
mod view;

pub(crate) use self::view::NodeView;
