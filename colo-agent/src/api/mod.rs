//! What the agent tells its users, and how they reach it.

pub(crate) mod client;
pub(crate) mod events;
pub(crate) mod jobs;
pub(crate) mod metrics;
pub(crate) mod profile;
pub(crate) mod protocol;
pub(crate) mod server;
pub(crate) mod tally;
pub(crate) mod usage;
