//! Kernel tests on hosts as operators have them: under systemd, with containers, on hybrid cgroups.

mod containers;
mod hybrid;
mod jobs;
mod logins;
pub mod server;
mod service;
pub(crate) mod systemd;
mod units;
