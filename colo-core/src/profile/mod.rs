//! What history says of each application. Pure: no I/O and no clock.

pub mod application;
pub mod baseline;
pub mod forecast;
pub mod history;
pub mod intensity;
pub mod signal;
pub mod usage;
