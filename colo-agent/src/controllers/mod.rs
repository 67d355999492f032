//! The controllers: a module for each feature, and the one list of them.

mod cache;
mod cpu;
mod eviction;
mod forecast;
mod interface;
mod interference;
mod io;
mod kubernetes;
mod latency;
mod memory;
mod network;
mod report;
mod tick;

use self::{
    interface::{Controller, register},
    report::NetworkReport,
};
pub(crate) use self::{
    interface::{Registered, Status, Survey},
    latency::{SharedLatency, Verify},
    network::survey as survey_links,
    report::{FastReport, SlowReport, Summary},
    tick::{Cadence, Fast, FastNews, Slow, SlowNews, TICK, Tick},
};

pub(crate) struct Controllers {
    pub slow: Vec<Box<dyn Registered<Slow>>>,
    pub fast: Vec<Box<dyn Registered<Fast>>>,
}

/// Each loop runs its controllers in this order. A starting pod waits for those up to the scheduler.
/// Latency comes first in the fast loop, so that interference and the disk know of its plan.
pub(crate) fn all() -> Controllers {
    Controllers {
        slow: vec![
            register::<_, kubernetes::PodLimits>(),
            register::<_, network::Tenants>(),
            register::<_, cpu::Ranks>(),
            register::<_, cpu::SchedExt>(),
            register::<_, memory::OomScores>(),
            register::<_, memory::Protection>(),
            register::<_, cache::Cache>(),
            register::<_, io::Weights>(),
            register::<_, network::Network>(),
        ],
        fast: vec![
            register::<_, latency::Latency>(),
            register::<_, interference::Interference>(),
            register::<_, kubernetes::PodLimits>(),
            register::<_, kubernetes::Watermarks>(),
            register::<_, forecast::PeakThrottle>(),
            register::<_, memory::Memory>(),
            register::<_, eviction::Eviction>(),
            register::<_, cpu::Parents>(),
            register::<_, cpu::Boosts>(),
            register::<_, io::Limits>(),
        ],
    }
}
