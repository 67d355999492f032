//! Who is on this node: which cgroups are workloads, and the class of each.

mod classify;
pub(crate) mod cluster;
mod command;
mod containers;
pub(crate) mod nri;
mod root_cgroup;
mod tree;
mod vital;

pub(crate) use self::{
    classify::{Kubelet, Rules, classify},
    command::{is_runner, program_of, script_of},
    containers::{Containers, stop_signal},
    root_cgroup::service_in_root,
    tree::{Tree, Watcher},
    vital::Vitals,
};
