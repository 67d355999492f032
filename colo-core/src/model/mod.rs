//! The values that every other part of the agent shares.

pub mod cgroup;
mod cpuset;
mod device;
mod event;
mod feature;
mod health;
mod host;
pub mod jobs;
mod knob;
pub mod latency;
mod members;
pub mod names;
pub mod overrides;
pub mod pod;
mod quota;
mod totals;
mod workload;

pub use self::{
    cgroup::{BATCH_SLICE, Cgroup, Rank},
    cpuset::CpuSet,
    device::Device,
    event::{Event, Kind},
    feature::{Feature, FeatureName},
    health::{Health, State},
    host::HostKnob,
    knob::{IoLimit, Knob, Knobs, NO_MODEL, NO_QOS, Setting},
    members::{Member, Members},
    overrides::Overrides,
    pod::{Pod, Pods},
    quota::Quota,
    totals::{ByClass, Delay, Throttled, Traffic, Waits},
    workload::{Inventory, Running, Runtime, Source, Workload},
};
