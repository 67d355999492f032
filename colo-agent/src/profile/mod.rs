//! What history says of each application. Pure: no I/O and no clock.

pub(crate) mod application;
pub(crate) mod baseline;
pub(crate) mod forecast;
pub(crate) mod history;
pub(crate) mod intensity;
pub(crate) mod signal;
pub(crate) mod usage;
