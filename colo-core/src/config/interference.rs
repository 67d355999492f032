//! `[interference]`: how much harm batch may do before it is suppressed.

use colo_common::units::{Share, Span};
use serde::{Deserialize, Serialize};

use super::de;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Interference {
    pub enabled: bool,
    /// How long an online workload may wait behind batch, as a share of the time that it runs.
    pub tolerance: Share,
    /// The share of one CPU below which no batch workload is throttled. It is never zero, since a
    /// starved task can hold a lock that online work needs.
    #[serde(deserialize_with = "de::percent::<_, 1, 100>")]
    pub floor: Share,
    /// How much of the usual headroom is kept free for online work.
    pub headroom: Share,
    /// Whether `NO_SIS_UTIL` may be set for the whole host.
    pub idle_search: bool,
    /// Whether writeback and khugepaged are kept off the headroom too.
    pub confine_kernel_threads: bool,
    /// How much healthy running an application's baseline needs before it can raise an incident.
    #[serde(deserialize_with = "de::seconds::<_, 5, 43_200>")]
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
