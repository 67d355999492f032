//! What `colo profile` is told. The field names are a promise to users, as in [`super::api`].

use colo_common::cluster::Kind;
use colo_core::{
    model::Health,
    policy::lend::Outlook,
    profile::{
        forecast::Forecast,
        intensity::Intensity,
        signal::Signal,
        usage::{Classes, Each},
    },
};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// The length of every history in a report.
pub(crate) const POINTS: usize = 48;
pub(crate) const MAX_WORKLOADS: usize = 64;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Profiles {
    /// The state of the feature.
    pub forecast: Health,
    pub time: Timestamp,
    pub seconds_per_point: u64,
    pub node: Classes<Each<Use>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub outlook: Option<Outlook>,
    /// Those that run first, and then the most intense.
    pub applications: Vec<Profile>,
    pub warnings: Vec<String>,
}

/// Of one resource. `None` is unknown.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Use {
    pub now: Option<f64>,
    pub estimated: bool,
    /// The peak step of each point, oldest first.
    pub history: Vec<Option<f64>>,
}

/// Its amounts are those of one instance.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Profile {
    pub name: String,
    /// How many run now.
    pub instances: usize,
    /// The cgroups of the first few, if this application alone was asked for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub workloads: Vec<String>,
    /// How many finished steps are held.
    pub steps: usize,
    #[serde(rename = "use")]
    pub usage: Each<Use>,
    pub intensity: Intensity,
    pub dominant: Option<Kind>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cpu_forecast: Option<Forecast>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub memory_forecast: Option<Forecast>,
    pub baselines: Vec<Normal>,
}

/// What is healthy for one signal, as far as it has been learnt.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Normal {
    pub signal: Signal,
    pub mean: f64,
    /// Above this it is being harmed.
    pub line: f64,
    pub learnt_seconds: u64,
}
