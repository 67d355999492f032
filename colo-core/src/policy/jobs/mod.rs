//! The jobs of `colo run`: who may start one, when it fits, and what became of it.

pub mod admission;
pub mod ledger;
pub mod permission;
