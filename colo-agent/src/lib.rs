//! Colo's node agent and CLI.
//!
//! This library is internal to Colo and has no stable API.

pub mod config;
pub mod text;
