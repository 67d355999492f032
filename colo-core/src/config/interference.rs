//! `[interference]`: how much harm batch may do before it is suppressed.

use colo_common::units::{Share, Span};
use serde::Serialize;

use super::{ConfigError, Section};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Interference {
    pub enabled: bool,
    /// How long an online workload may wait behind batch, as a share of the time that it runs.
    pub tolerance: Share,
    /// The share of one CPU below which no batch workload is throttled.
    pub floor: Share,
    /// How much of the usual headroom is kept free for online work.
    pub headroom: Share,
    /// Whether `NO_SIS_UTIL` may be set for the whole host.
    pub idle_search: bool,
    /// Whether writeback and khugepaged are kept off the headroom too.
    pub confine_kernel_threads: bool,
    /// How much healthy running an application's baseline needs before it can raise an incident.
    pub learn: Span,
}

impl Default for Interference {
    fn default() -> Self {
        Self {
            enabled: true,
            tolerance: Share::percent(2),
            floor: Share::percent(10),
            headroom: Share::WHOLE,
            idle_search: true,
            confine_kernel_threads: false,
            learn: Span::seconds(600),
        }
    }
}

impl Interference {
    pub(super) fn read(section: &mut Section) -> Result<Self, ConfigError> {
        let default = Self::default();
        Ok(Self {
            enabled: section.enabled()?,
            tolerance: section.get("tolerance")?.unwrap_or(default.tolerance),
            // A starved task can hold a lock that online work needs.
            floor: section
                .within("floor", Share::percent(1)..=Share::WHOLE)?
                .unwrap_or(default.floor),
            headroom: section.get("headroom")?.unwrap_or(default.headroom),
            idle_search: section.flag("idle_search")?.unwrap_or(default.idle_search),
            confine_kernel_threads: section
                .flag("confine_kernel_threads")?
                .unwrap_or(default.confine_kernel_threads),
            learn: section
                .within("learn", Span::seconds(5)..=Span::seconds(43_200))?
                .unwrap_or(default.learn),
        })
    }
}
